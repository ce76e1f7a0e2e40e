"""The tensor that a program sees, and where its live elements lie."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from structeq.errors import CaptureError
from structeq.programs.traced_number import NO_VALUE
from structeq.runtime import private
from structeq.tracing.indexing import get_item, set_item
from structeq.tracing.ragged import sizes
from structeq.tracing.ragged.sizes import Size

UNBOUNDED = 0
"""As the bound of a new tensor's piece. Nothing can be done with that tensor but to copy another into it."""


class Piece(NamedTuple):
    """`size` live elements from `start` on, among `bound`."""

    bound: int
    start: Size
    size: Size


Extent = tuple[Piece, ...]
"""The pieces of one axis. They lie end to end, in memory and for the program."""

Extents = Mapping[int, Extent]  # by dimension


def size_of(extent: Extent) -> Size:
    return functools.reduce(sizes.plus, (piece.size for piece in extent))


def bound_of(extent: Extent) -> int:
    return sum(piece.bound for piece in extent)


def whole(length: int) -> Extent:
    return (Piece(length, sizes.ZERO, sizes.constant(length)),)


class Allocated(NamedTuple):
    """An axis of some memory, which really is only as long as its live part."""

    stride: int
    bound: int
    size: Size


@dataclass(frozen=True)
class Layout:
    padded: torch.Tensor
    extents: Extents
    allocated: tuple[Allocated, ...]
    is_a_part: bool  # of its memory, so that dead elements belong to someone else
    rows: Callable[[Ragged], Iterator[torch.Tensor]]

    @property
    def is_unbounded(self) -> bool:
        return any(bound_of(extent) == UNBOUNDED for extent in self.extents.values())

    @property
    def shape(self) -> list[Size]:
        extents = self.extents
        return [
            size_of(extents[dim]) if dim in extents else sizes.constant(own)
            for dim, own in enumerate(self.padded.shape)
        ]

    @property
    def strides(self) -> list[Size]:
        return list(map(self._real_stride, self.padded.stride()))

    def _real_stride(self, stride: int) -> Size:
        factors, rest = sizes.constant(1), stride
        for axis in self.allocated:
            if axis.bound > 1 and stride >= axis.stride * axis.bound:
                factors, rest = sizes.times(factors, axis.size), rest // axis.bound
        return sizes.times(factors, sizes.constant(rest))


class Ragged(torch.Tensor):
    padding: Layout
    __torch_function__ = private.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise CaptureError("a tensor from an earlier trace was kept in a cache and used again")

    __getitem__, __setitem__ = get_item, set_item

    def __iter__(self) -> Iterator[torch.Tensor]:
        return self.padding.rows(self)

    def tolist(self) -> Any:
        return _Listed(self) if 0 in self.padding.extents else [row.tolist() for row in self]

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a tensor with a shape {NO_VALUE}>"

    def __format__(self, format_spec: str) -> str:
        return repr(self)


Ragged.__name__ = "Tensor"  # in the messages of the errors that a program raises


class _Listed:
    """What `tolist` gives. It can only be looped over."""

    def __init__(self, tensor: Ragged) -> None:
        self._tensor = tensor.clone()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return list

    def __iter__(self) -> Iterator[Any]:
        return map(torch.Tensor.tolist, self._tensor)

    def __len__(self) -> int:
        return len(self._tensor)

    def __getitem__(self, index: Any) -> Any:
        return self._tensor[index].tolist()

    def _refuse(self, *other: Any) -> Any:
        raise CaptureError(f"a list of a length {NO_VALUE} can only be looped over or indexed")

    __getattr__ = __eq__ = __ne__ = __add__ = __radd__ = __mul__ = _refuse
