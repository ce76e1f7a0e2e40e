"""In code for a GPU, the tensors that a call makes without naming a device. A real run would leave them on the CPU."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from structeq.runtime import private
from structeq.runtime.source import Frame, Site, is_own, users_frame

_ACROSS_DEVICES = ("copy_", "__getitem__", "__setitem__", "expand_as", "view_as", "reshape_as")
_MOVES = ("cuda", "to", "type_as")


class HostTensors:
    def __init__(self) -> None:
        self._made_at: dict[int, tuple[torch.Tensor, Frame]] = {}
        self.mixed: dict[Frame, Site] = {}  # where each was made that an op takes together with a GPU's, and that op

    def origin_of(self, tensor: object) -> Frame | None:
        return self._made_at[id(tensor)][1] if id(tensor) in self._made_at else None

    def note(self, function: Any, args: Any, kwargs: dict[str, Any], result: Any, names_a_gpu: bool) -> None:
        """One call of torch's has given this result."""
        name = getattr(function, "__name__", "")
        tensors = [leaf for leaf in private.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        origins = [self.origin_of(tensor) for tensor in tensors]
        if name in _MOVES and (names_a_gpu or None in origins):
            self._made_at.pop(id(result), None)
        elif origins and None not in origins:
            self._add(result, origins[0])
        elif not tensors and not names_a_gpu and function in private.factories():
            frame = users_frame()
            self._add(result, frame if frame and is_own(frame.file) else None)
        elif name not in _ACROSS_DEVICES and isinstance(result, torch.Tensor):
            for tensor, origin in zip(tensors, origins):
                if origin and tensor.dim() and (frame := users_frame()):  # a GPU's op takes a CPU's scalar
                    self.mixed.setdefault(origin, Site((frame,)))

    def _add(self, result: Any, origin: Frame | None) -> None:
        if origin is not None and isinstance(result, torch.Tensor):
            self._made_at[id(result)] = result, origin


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
