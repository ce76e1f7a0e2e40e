"""Functionalisation: a tensor is a window on a piece of memory, and a write gives that memory a new value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import torch

from structeq.errors import CaptureError
from structeq.index.strided import Box
from structeq.ir.graph import Meta, Node

aten = torch.ops.aten


class Emit(Protocol):
    def __call__(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], meta: Meta, /) -> Node: ...


def box_of(meta: Meta) -> Box:
    return Box(meta.offset, meta.shape, meta.strides)


def fills(meta: Meta, size: int) -> bool:
    """Whether the window shows each of `size` elements exactly once."""
    return meta.numel == size == meta.span and box_of(meta).is_nested


def same_window(first: Meta, second: Meta) -> bool:
    if (first.shape, first.offset, first.dtype) != (second.shape, second.offset, second.dtype):
        return False
    return all(size == 1 or a == b for size, a, b in zip(first.shape, first.strides, second.strides))


class Memory:
    """A storage. `node` is the value of the window `layout`; whatever lies outside it is uninitialised."""

    __slots__ = ("__weakref__", "_flat", "layout", "node", "size", "version")

    def __init__(self, node: Node, layout: Meta) -> None:
        self.node, self.layout, self.size, self.version = node, layout, layout.span, 0
        self._flat: Node | None = None

    def read(self, window: Meta, emit: Emit) -> Node:
        if same_window(window, self.layout):
            return self.node
        arguments = (self.flat(emit), list(window.shape), list(window.strides), window.offset)
        return emit(aten.as_strided.default, arguments, {}, window)

    def write(self, window: Meta, value: Node, emit: Emit) -> None:
        if not window.numel:
            return
        if fills(window, self.size):
            self.node, self.layout, self._flat = value, window, None
        else:
            self.node = self._flat = _scatter(self.flat(emit), value, window, emit)
            self.layout = self.node.meta
        self.version += 1

    def saved(self) -> tuple[Node, Meta]:
        return self.node, self.layout

    def restore(self, saved: tuple[Node, Meta]) -> None:
        if saved[0] is not self.node:
            (self.node, self.layout), self._flat = saved, None
            self.version += 1

    def flat(self, emit: Emit) -> Node:
        """The whole storage as a vector."""
        if self._flat is None:
            layout, value = self.layout, self.node
            vector = Meta.contiguous([self.size], layout.dtype)
            if fills(layout, self.size):
                order = sorted(range(len(layout.shape)), key=lambda axis: -layout.strides[axis])
                ordered = Meta.contiguous([layout.shape[axis] for axis in order], layout.dtype)
                if order != sorted(order):
                    value = emit(aten.permute.default, (value, order), {}, ordered)
                value = emit(aten.clone.default, (value,), {"memory_format": torch.contiguous_format}, ordered)
                self._flat = emit(aten.view.default, (value, [self.size]), {}, vector)
            else:
                blank = emit(aten.empty.memory_format, ([self.size],), {"dtype": layout.dtype}, vector)
                self._flat = _scatter(blank, value, layout, emit) if layout.numel else blank
        return self._flat


def _scatter(flat: Node, value: Node, window: Meta, emit: Emit) -> Node:
    for axis, (size, stride) in enumerate(zip(window.shape, window.strides)):
        if size > 1 and not stride:  # an expanded axis holds one element
            window = window._replace(shape=(*window.shape[:axis], 1, *window.shape[axis + 1 :]))
            value = emit(aten.slice.Tensor, (value, axis, 0, 1), {}, window)
    if not box_of(window).is_nested:
        raise CaptureError("a write to a tensor whose elements overlap in memory cannot be captured")
    arguments = (flat, value, list(window.shape), list(window.strides), window.offset)
    return emit(aten.as_strided_scatter.default, arguments, {}, flat.meta)


class Window:
    """What the recorder knows about one tensor: its place in memory, and its value as of some version."""

    __slots__ = ("memory", "meta", "node", "replay", "version")

    def __init__(self, memory: Memory, meta: Meta, node: Node | None, replay: Callable[[], Node] | None = None) -> None:
        self.memory, self.meta, self.node, self.version = memory, meta, node, memory.version
        self.replay = replay  # set for views that are more than strides, such as `view(dtype)`

    @staticmethod
    def fresh(node: Node, meta: Meta) -> Window:
        return Window(Memory(node, meta), meta, node)

    def read(self, emit: Emit) -> Node:
        if self.node is None or self.version != self.memory.version:
            self.node = self.replay() if self.replay else self.memory.read(self.meta, emit)
            self.version = self.memory.version
        return self.node

    def write(self, value: Node, emit: Emit) -> None:
        if self.replay:
            raise CaptureError(
                "a write through a view of another dtype, or at an index from data, cannot be captured",
                fix="write to a copy of the view",
            )
        self.memory.write(self.meta, value, emit)
        self.node, self.version = value, self.memory.version
