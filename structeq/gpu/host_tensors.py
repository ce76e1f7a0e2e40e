"""In code for a GPU, the tensors that a real run would have on the CPU: made without a device, or moved there."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal

import torch

from structeq.runtime import private
from structeq.runtime.source import Frame, Site, is_own, users_frame

Destination = Literal["gpu", "cpu"] | None

_ACROSS_DEVICES = ("copy_", "__getitem__", "__setitem__", "expand_as", "view_as", "reshape_as")
_MOVES = ("cuda", "to", "type_as")


class HostTensors:
    def __init__(self) -> None:
        self._made_at: dict[int, tuple[torch.Tensor, Frame]] = {}
        self.needs: dict[str, Site] = {}  # what must be so for a real GPU to run the call, and the line that needs it

    def origin_of(self, tensor: object) -> Frame | None:
        return self._made_at[id(tensor)][1] if id(tensor) in self._made_at else None

    def note(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any, destination: Destination) -> None:
        """One call of torch's has given this result."""
        name = getattr(function, "__name__", "")
        tensors = [leaf for leaf in private.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        origins = [self.origin_of(tensor) for tensor in tensors]
        if name == "pin_memory" and origins == [None] and _own_frame():
            self.need("only a tensor on the CPU is pinned")
        if destination == "cpu":
            self._add(result, _own_frame())
        elif name in _MOVES and (destination == "gpu" or None in origins):
            self._made_at.pop(id(result), None)
        elif origins and None not in origins:
            self._add(result, origins[0])
        elif not tensors and destination is None and function in private.factories():
            self._add(result, _own_frame())
        elif name not in _ACROSS_DEVICES and isinstance(result, torch.Tensor):
            for tensor, origin in zip(tensors, origins):
                if origin and tensor.dim():  # a GPU's op takes a CPU's scalar
                    self.need(f"the tensor that {origin} puts on the CPU is on the GPU, like the others")

    def need(self, words: str) -> None:
        if frame := users_frame():
            self.needs.setdefault(words, Site((frame,)))

    def _add(self, result: Any, origin: Frame | None) -> None:
        if origin is not None and isinstance(result, torch.Tensor):
            self._made_at[id(result)] = result, origin


def _own_frame() -> Frame | None:
    frame = users_frame()
    return frame if frame and is_own(frame.file) else None


_current: ContextVar[HostTensors | None] = ContextVar("host_tensors", default=None)


def current() -> HostTensors | None:
    return _current.get()


@contextmanager
def followed() -> Iterator[HostTensors]:
    token = _current.set(tensors := HostTensors())
    try:
        yield tensors
    finally:
        _current.reset(token)
