"""Which calls have to do with sizes from data, and how each kind is recorded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from structeq.errors import CaptureError
from structeq.ir.graph import op_names
from structeq.runtime import private
from structeq.tracing.ragged import making, selecting, slicing
from structeq.tracing.ragged.numbers import SYMBOLIC
from structeq.tracing.ragged.rowwise import row_by_row, tensors_in, with_tensors
from structeq.tracing.ragged.rules import RULES
from structeq.tracing.ragged.shapes import Shapes, refusal
from structeq.tracing.ragged.tensor import Ragged, whole
from structeq.tracing.schemas import Kind, info_of

__all__ = ["MAKING", "dispatched", "has_sizes_from_data", "makes_a_size_from_data", "making", "selecting", "slicing"]

aten = torch.ops.aten

_DECOMPOSED = op_names("""
    mse_loss mse_loss_backward huber_loss smooth_l1_loss binary_cross_entropy_with_logits
""")


_READING = {aten.index.Tensor, aten.masked_select.default}
_WRITING = {aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
MAKING = {aten.nonzero.default, aten.bincount.default, aten.repeat_interleave.Tensor}


def makes_a_size_from_data(op: private.Op, args: Sequence[Any], varies: Callable[[torch.Tensor], bool]) -> bool:
    """From static tensors. To write one value through a mask takes none."""
    if op in MAKING:
        return varies(args[0])
    is_indexing = op in _READING or (op in _WRITING and args[2].numel() != 1)
    return is_indexing and any(selecting.is_a_mask(index) and varies(index) for index in tensors_in(args[1]))


def has_sizes_from_data(values: Sequence[Any], among: tuple[type, ...] = (Ragged, *SYMBOLIC)) -> bool:
    for value in values:
        kind = type(value)
        if issubclass(kind, among) or ((kind is list or kind is tuple) and has_sizes_from_data(value, among)):
            return True
    return False


def dispatched(shapes: Shapes, op: private.Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """The recorder is active, so each op that a rule calls is recorded, or comes here again."""
    info, name = info_of(op), op.overloadpacket.__name__
    if info.is_library or info.is_random or (info.kind is Kind.RESHAPING and name != "detach_"):
        raise refusal(op)
    if info.kind is Kind.COMPOSITE:
        return private.run_composite(op, args, kwargs)
    if info.kind in (Kind.MUTATING, Kind.RESHAPING):
        return args[0] if name == "detach_" else _mutated(shapes, op, args, kwargs)
    if name in _DECOMPOSED and (decomposition := private.torch_decomposition(op)):
        return decomposition(*args, **kwargs)
    kwargs = {key: value for key, value in kwargs.items() if key not in ("device", "pin_memory", "layout")}
    if info.kind is Kind.PURE and not name.endswith("_like") and not name.startswith("new_"):
        args = with_tensors(args, list(map(shapes.settled, tensors_in(args))))
    rule = RULES.get(str(op).removeprefix("aten.")) or RULES.get(name)
    if rule and (result := rule(shapes, *args, **kwargs)) is not NotImplemented:
        return result
    if has_sizes_from_data((*args, *kwargs.values()), among=SYMBOLIC):
        return _with_tensors_for_numbers(shapes, op, list(args), kwargs)
    return row_by_row(shapes, op, args, kwargs) if has_sizes_from_data(args) else op(*args, **kwargs)


def _with_tensors_for_numbers(shapes: Shapes, op: private.Op, args: list[Any], kwargs: dict[str, Any]) -> Any:
    name, tensors = op.overloadpacket.__name__, tensors_in(args)
    if not tensors or (torch.Tag.pointwise not in op.tags and name not in ("fill", "masked_fill", "floor_divide")):
        raise refusal(op)

    def as_a_tensor(value: Any) -> Any:
        if not issubclass(type(value), SYMBOLIC):
            return torch.tensor(value) if name == "clamp" and type(value) in (int, float) else value
        number, peer = shapes.recorder.tensor(value.node.node), tensors[-1]
        is_alike = peer.is_floating_point() == number.is_floating_point() and peer.dtype != torch.bool
        return number.to(peer.dtype) if is_alike and not peer.dim() else number  # it must not widen a scalar

    for key in [key for key in ("alpha", "value") if issubclass(type(kwargs.get(key)), SYMBOLIC)]:
        args[1] = args[1] * kwargs.pop(key)
    return op.overloadpacket(*map(as_a_tensor, args), **kwargs)


def _mutated(shapes: Shapes, op: private.Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    info = info_of(op)
    twin = aten.index_put.default if op is aten._index_put_impl_.default else info.twin
    if twin is None or len(info.written) != 1:
        raise refusal(op)
    target = kwargs[info.written[0]] if info.is_out else args[0]
    if op is aten.copy_.default:
        value = args[1]
    elif op is aten.zero_.default:
        value = torch.zeros((), dtype=target.dtype)
    else:
        value = twin(
            *args[: 4 if twin is aten.index_put.default else None],
            **{key: own for key, own in kwargs.items() if key not in info.written},
        )
        if not torch.can_cast(value.dtype, target.dtype):
            raise RuntimeError(f"{op}: a result of {value.dtype} cannot be written to {target.dtype}")
    write(shapes, target, value)
    return target


def write(shapes: Shapes, target: torch.Tensor, value: torch.Tensor) -> None:
    if type(target) is Ragged and target.padding.is_unbounded and target.dim() == value.dim():
        for lengths in zip(target.shape, value.shape):
            shapes.presume_equal(*map(shapes.size, lengths))
        if type(copy := value.to(target.dtype, copy=True).contiguous()) is Ragged:  # no view of the target exists
            target.padding = copy.padding
            return
    (padded, extents), (source, own) = shapes.parts(target), shapes.parts(value)
    if (added := padded.dim() - source.dim()) < 0:
        raise CaptureError("a write of a tensor with more dimensions than its target cannot be captured")
    for dim in range(source.dim()):
        if dim in own or (dim + added in extents and source.shape[dim] != 1):
            wanted = shapes.extent_along(target, dim + added)
            source = shapes.aligned(source, dim, own.get(dim) or whole(source.shape[dim]), wanted)
    if type(target) is Ragged and target.padding.is_a_part:
        source = shapes.masked(source.to(padded.dtype).expand(padded.shape), extents, padded)
    padded.copy_(source)
