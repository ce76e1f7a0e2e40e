"""Ops that write to their arguments, recorded as their functional twins and a write."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from structeq.errors import CaptureError
from structeq.ir.graph import Meta, Node, Opaque
from structeq.runtime import private
from structeq.tracing import draws
from structeq.tracing.memory import Window
from structeq.tracing.overlap import check_overlap
from structeq.tracing.schemas import Kind, OpInfo, info_of
from structeq.tracing.symbolic import Symbolic

if TYPE_CHECKING:
    from structeq.tracing.recorder import Recorder

aten = torch.ops.aten


class Mutations:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def reshape(self, op: private.Op, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensor, name = args[0], op.overloadpacket.__name__
        if name == "detach_":
            return tensor
        if name in ("resize_", "resize_as_"):
            self._resize(tensor, self._recorder.infer(op, args, kwargs))
        elif info.twin is not None and info_of(info.twin).kind is Kind.VIEW:
            self._retarget(tensor, self._recorder.windows(self._recorder.window(tensor), info.twin, args, kwargs))
        else:
            raise CaptureError(f"Tensor.{name} swaps a tensor's memory, which cannot be captured", fix="use copy_")
        return tensor

    def _resize(self, tensor: torch.Tensor, meta: Meta) -> None:
        window = self._recorder.window(tensor)
        if meta.span <= window.memory.size:
            self._retarget(tensor, Window(window.memory, meta, None))
        elif window.memory.size == 0:
            self._retarget(tensor, Window.fresh(self._recorder.blank(meta), meta))
        else:
            raise CaptureError("growing a tensor in place cannot be captured", fix="allocate it at its final size")

    def _retarget(self, tensor: torch.Tensor, window: Window) -> None:
        if type(tensor) is not Symbolic:
            raise CaptureError("changing the shape of a captured tensor in place cannot be captured")
        private.set_layout(tensor, window.meta.shape, window.meta.strides, window.meta.offset, window.meta.span)
        tensor.window = window

    def apply(self, op: private.Op, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        named = dict(zip(info.names, args)) | kwargs
        targets = [named.get(name) for name in info.written]
        check_overlap(op, named, info, self._recorder.window)
        self._recorder.check_dtypes(op, args, kwargs)
        if info.twin is None:
            return self._mutate_opaquely(op, info, args, kwargs, targets)
        if op is aten.copy_.default:
            self._recorder.infer(op, args, kwargs)
            self._recorder.write(args[0], self._broadcast(self._recorder.read(args[1]), args[0]))
        elif info.is_out:
            self._write_out(info, args, {k: v for k, v in kwargs.items() if k not in info.written}, targets)
        else:
            self._write_in_place(op, info.twin, args, kwargs)
        return _returned(op, targets)

    def _broadcast(self, node: Node, like: torch.Tensor) -> Node:
        if node.meta.numel == like.numel():
            return node
        shape = [1] * (like.dim() - len(node.meta.shape)) + list(node.meta.shape[-like.dim() :])
        return self._recorder.emit(aten.reshape.default, (node, shape), {}, Meta.contiguous(shape, node.meta.dtype))

    def _write_in_place(self, op: private.Op, twin: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        target = args[0]
        if op in (aten.bernoulli_.float, aten.uniform_.default):  # these fill memory in order
            order = sorted(range(target.dim()), key=lambda axis: -target.stride(axis))
            target = (
                self._recorder.view(aten.permute.default, (target, order), {}) if order != sorted(order) else target
            )
        elif info_of(op).is_random and Meta.of(target).span - target.storage_offset() > target.numel():
            raise CaptureError(f"{op.overloadpacket} on a tensor with gaps draws in a way of its own")
        if op is aten.bernoulli_.float and len(args) == 1:
            args = (*args, 0.5)
        with self._recorder:
            result = twin(target, *args[1:], **kwargs)
        if result.shape != target.shape or not torch.can_cast(result.dtype, target.dtype):
            raise RuntimeError(f"{op}: a result of {Meta.of(result)} cannot be written to {Meta.of(target)}")
        self._recorder.write(target, self._recorder.read(result))

    def _write_out(self, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], targets: list[Any]) -> None:
        assert info.twin is not None
        if info.is_random and not all(target.is_contiguous() for target in private.tree_leaves(targets)):
            raise CaptureError("a draw into an `out` tensor that is not contiguous cannot be captured")
        lacks_dtype = "dtype" in info_of(info.twin).names and kwargs.get("dtype") is None and len(targets) == 1
        is_factory = not any(isinstance(argument, torch.Tensor) for argument in args)
        if lacks_dtype and (is_factory or targets[0].is_floating_point()):
            kwargs = kwargs | {"dtype": targets[0].dtype}
        with self._recorder:
            results = info.twin(*args, **kwargs)
        for target, result in zip(private.tree_leaves(targets), private.tree_leaves(results), strict=True):
            if target.shape != result.shape:
                self._resize(target, Meta.of(result)._replace(dtype=target.dtype, offset=target.storage_offset()))
            self._recorder.write(target, self._recorder.read(result))

    def _mutate_opaquely(
        self, op: private.Op, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], targets: list[Any]
    ) -> Any:
        if info.is_random and draws.really_draws(op, args, kwargs):
            raise CaptureError(f"{op.overloadpacket} cannot be captured")
        returned = self._recorder.infer(op, args, kwargs)
        meta = (returned, self._recorder.map_arguments(targets, lambda tensor: self._recorder.window(tensor).meta))
        target = Opaque(op, private.implementation_of(op), info.written)
        node_args, node_kwargs = self._recorder.map_arguments((args, kwargs), self._recorder.read_with_strides)
        results, written = self._recorder.unpack(self._recorder.emit(target, node_args, node_kwargs, meta), meta)
        for tensor, node in zip(private.tree_leaves(targets), private.tree_leaves(written)):
            if tensor is not None:
                self._recorder.write(tensor, node)
        returns = private.schema(op).returns
        return _returned(op, targets) if returns and returns[0].alias_info else self._recorder.wrap(results)


def _returned(op: private.Op, targets: list[Any]) -> Any:
    count = len(private.schema(op).returns)
    if count == 0:
        return None
    return targets[0] if count == 1 else tuple(targets)
