"""What one call knows of its sizes from data, and the steps that all rules for ragged tensors are made of."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from structeq.errors import CaptureError
from structeq.ir.graph import Meta, Node, presumed
from structeq.ir.integers import NO_OVERFLOW, Integers, learn, learn_from
from structeq.runtime import private
from structeq.tracing.ragged import sizes
from structeq.tracing.ragged.numbers import Integer
from structeq.tracing.ragged.sizes import ZERO, Size, Sizes, constant
from structeq.tracing.ragged.tensor import (
    UNBOUNDED,
    Allocated,
    Extent,
    Extents,
    Layout,
    Piece,
    Ragged,
    bound_of,
    size_of,
    whole,
)
from structeq.tracing.schemas import NeedsData

if TYPE_CHECKING:
    from structeq.tracing.recorder import Recorder

aten = torch.ops.aten

_MAX_BOUND = 1 << 32


class Shapes:
    def __init__(self, recorder: Recorder, rows: Callable[[Ragged], Iterator[torch.Tensor]]) -> None:
        self.recorder, self._rows = recorder, rows
        self.sizes = Sizes(recorder.emit, self.integers)
        self.selections: dict[int, tuple[torch.Tensor, torch.Tensor, Extent]] = {}  # by a mask's value number
        self.used: list[Extent] = []  # by the ops so far
        self._integers: Integers | None = None
        self._learnt = 0  # of the path's decisions
        self._by_size: dict[Size, Extent] = {}
        self._live: dict[Extent, torch.Tensor] = {}
        self._presumed: set[int] = set()

    @property
    def are_in_use(self) -> bool:
        return self._integers is not None

    def integers(self) -> Integers:
        """With all that the reference requires, and all that has been decided on this path."""
        if self._integers is None:
            self._integers = Integers()
            for requirement in self.recorder.facts:
                learn_from(self._integers, requirement)
        if not self.recorder.path.is_skipping:
            for decision in self.recorder.path.decisions[self._learnt :]:
                learn(self._integers, *decision)
                self._learnt += 1
                self.sizes.forget()
        if self._integers.ignored_overflow:
            self.recorder.assumptions[NO_OVERFLOW] = None
        return self._integers

    # Numbers.

    def decide(self, condition: Node) -> bool:
        return self.recorder.skips.decide(condition)

    def presume(self, condition: Node) -> None:
        if (number := self.integers().numbering.of(condition)) not in self._presumed:
            self.require(self.sizes.apply(presumed, condition, dtype=torch.bool))
            self._presumed |= set() if self.recorder.path.is_skipping else {number}

    def require(self, condition: Node) -> None:
        """The program raises otherwise."""
        if self.integers().range_of(condition.inputs[0] if condition.op is presumed else condition)[0] < 1:
            self.recorder.requirements.append(condition)
            if not self.recorder.path.is_skipping:
                learn_from(self.integers(), condition)
                self.sizes.forget()

    def compared(self, op: Any, left: Size, right: Size) -> Node:
        return self.sizes.apply(op.Tensor, self.sizes.node_of(left), self.sizes.node_of(right), dtype=torch.bool)

    def presume_equal(self, left: Size, right: Size) -> None:
        if not self.sizes.are_equal(left, right):
            if sizes.as_a_number(left) is not None and sizes.as_a_number(right) is not None:
                raise RuntimeError(f"sizes {left[0][1] if left else 0} and {right[0][1] if right else 0} must match")
            self.presume(self.compared(aten.eq, left, right))

    def value_of(self, node: Node) -> Any:
        with self.recorder:
            value = self.recorder.value_of(self.recorder.tensor(node), "a Python int or float")
        with private.outside_modes():
            return value.item()

    def size(self, number: int | torch.SymInt) -> Size:
        return number.node.size if issubclass(type(number), torch.SymInt) else constant(number)  # type: ignore[union-attr, arg-type]

    def integer_in(self, scalar: torch.Tensor) -> Callable[[], Integer]:
        self.integers()
        return lambda: Integer(self, self.sizes.of(self.recorder.read(scalar)))

    def number(self, size: Size) -> Any:
        known = sizes.as_a_number(size)
        return torch.SymInt(Integer(self, size)) if known is None else known

    def tensor(self, size: Size) -> Any:
        """A scalar, or a Python number."""
        known = sizes.as_a_number(size)
        return self.recorder.tensor(self.sizes.node_of(size)) if known is None else known

    # Extents.

    def piece(self, bound: int, start: Size, size: Size) -> Extent:
        extent = (Piece(bound, self.sizes.simplest(start), self.sizes.simplest(size)),)
        self._by_size[extent[0].size] = extent
        return extent

    def joined(self, extents: Sequence[Extent]) -> Extent:
        extent = tuple(piece for own in extents for piece in own)
        self._by_size[self.sizes.simplest(size_of(extent))] = extent
        return extent

    def extent_for(self, size: Size) -> Extent:
        """For a new axis: like the last one of its size, which it is likely to meet."""
        if (known := self._by_size.get(size := self.sizes.simplest(size))) is not None:
            return known
        low, high = self.sizes.range_of(size)
        if low < 0 and high <= _MAX_BOUND:
            self.require(self.compared(aten.ge, size, ZERO))
        return (Piece(max(int(high), 2) if high <= _MAX_BOUND else UNBOUNDED, ZERO, size),)

    def live(self, extent: Extent) -> torch.Tensor:
        if extent not in self._live:
            self._live[extent] = torch.cat(list(map(self._live_in, extent))) if extent[1:] else self._live_in(*extent)
        return self._live[extent]

    def mask_of(self, extent: Extent) -> Node | None:
        """If any op has needed it."""
        return self.recorder.read(self._live[extent]) if extent in self._live else None

    def _live_in(self, piece: Piece) -> torch.Tensor:
        positions, end = torch.arange(piece.bound), self.sizes.simplest(sizes.plus(piece.start, piece.size))
        tests = [] if piece.start == ZERO else [positions >= self.tensor(piece.start)]
        tests += [] if tests and end == constant(piece.bound) else [positions < self.tensor(end)]
        live: torch.Tensor = functools.reduce(torch.logical_and, tests)
        return live

    def masked(self, padded: torch.Tensor, extents: Extents, other: Any) -> torch.Tensor:
        """With `other` in the place of its dead elements."""
        if type(other) in (int, float):
            dtype = padded.dtype
            limits: tuple[int, int] | None = (False, True) if dtype == torch.bool else None
            limits = limits or (None if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max))
            other = torch.full((), limits[other > 0] if limits and math.isinf(other) else other, dtype=dtype)
        for dim, extent in extents.items():
            padded = torch.where(self.live(extent).view(-1, *[1] * (padded.dim() - 1 - dim)), padded, other)
        return padded

    # Tensors.

    def parts(self, tensor: torch.Tensor) -> tuple[torch.Tensor, dict[int, Extent]]:
        if type(tensor) is not Ragged:
            return tensor, {}
        extents = dict(tensor.padding.extents)
        if tensor.padding.is_unbounded:
            fix = "bound it with RANGES, or with an assert in the reference"
            raise NeedsData("a tensor has a size from data, and no bound on that is known", fix=fix)
        self.used += extents.values()
        return tensor.padding.padded, extents

    def extent_along(self, tensor: torch.Tensor, dim: int) -> Extent:
        padded, extents = self.parts(tensor)
        return extents.get(dim) or whole(padded.shape[dim])

    def wrapped(
        self, padded: torch.Tensor, extents: Extents, base: torch.Tensor | None = None, is_a_part: bool = False
    ) -> Any:
        """`base` is the tensor that it is a view of."""
        if not extents:
            return padded
        if base is None:
            allocated = tuple(
                Allocated(padded.stride(dim), bound_of(own), size_of(own)) for dim, own in extents.items()
            )
        else:
            allocated = base.padding.allocated if type(base) is Ragged else ()
            is_a_part |= type(base) is Ragged and base.padding.is_a_part
        layout = Layout(padded, extents, allocated, is_a_part, self._rows)
        shape, strides = (
            [self.number(self.sizes.simplest(own)) for own in layout.shape],
            map(self.number, layout.strides),
        )
        tensor = private.wrapper_tensor(Ragged, shape, list(strides), int(padded.storage_offset()), padded.dtype)
        tensor.padding = layout
        self.used += extents.values()
        return tensor

    def aligned(self, padded: torch.Tensor, dim: int, own: Extent, wanted: Extent) -> torch.Tensor:
        """The same elements, where the wanted extent has its live ones."""
        if own == wanted:
            return padded
        self.presume_equal(size_of(own), size_of(wanted))
        if not padded.stride(dim) or padded.shape[dim] == 1:
            return padded.narrow(dim, 0, 1).expand(*padded.shape[:dim], bound_of(wanted), *padded.shape[dim + 1 :])
        if len(own) == len(wanted) and all(self.sizes.are_equal(a.size, b.size) for a, b in zip(own, wanted)):
            pieces = zip(_by_piece(padded, dim, own), own, wanted)
            moved = [self._moved(part, dim, piece.start, other) for part, piece, other in pieces]
        elif len(own) == 1:
            moved = [
                self._moved(padded, dim, start, other) for start, other in zip(_starts(wanted, own[0].start), wanted)
            ]
        elif len(wanted) > 1:
            compact = self.compact_extent(own)
            return self.aligned(self.aligned(padded, dim, own, compact), dim, compact, wanted)
        else:
            (bound, first, _), total = (
                wanted[0],
                padded.new_zeros(*padded.shape[:dim], wanted[0].bound, *padded.shape[dim + 1 :]),
            )
            for part, piece, start in zip(_by_piece(padded, dim, own), own, _starts(own, first)):
                place = self.piece(bound, start, piece.size)
                total = self.masked(self._moved(part, dim, piece.start, *place), {dim: place}, total)
            return total
        return torch.cat(moved, dim) if moved[1:] else moved[0]

    def _moved(self, padded: torch.Tensor, dim: int, start: Size, target: Piece) -> torch.Tensor:
        shift, length = self.sizes.simplest(sizes.minus(start, target.start)), padded.shape[dim]
        if shift == ZERO and target.bound <= length:
            return padded.narrow(dim, 0, target.bound) if target.bound < length else padded
        if not length:
            return padded.new_zeros(*padded.shape[:dim], target.bound, *padded.shape[dim + 1 :])
        return padded.index_select(dim, (torch.arange(target.bound) + self.tensor(shift)).clamp(0, length - 1))

    def compact_extent(self, extent: Extent) -> Extent:
        size = self.sizes.simplest(size_of(extent))
        return (Piece(bound_of(extent), ZERO, size),) if (length := sizes.as_a_number(size)) is None else whole(length)

    def compact(self, tensor: torch.Tensor, dim: int) -> tuple[torch.Tensor, dict[int, Extent]]:
        """With the live elements first. Where their number is known after all, the dimension is static."""
        padded, extents = self.parts(tensor)
        if (own := extents.pop(dim, None)) is not None:
            padded = self.aligned(padded, dim, own, wanted := self.compact_extent(own))
            extents |= {} if wanted == whole(padded.shape[dim]) else {dim: wanted}
        return padded, extents

    def settled(self, tensor: torch.Tensor) -> torch.Tensor:
        """With no extent whose size is known. It need not be a view."""
        for dim, extent in self.parts(tensor)[1].items():
            if sizes.as_a_number(self.sizes.simplest(size_of(extent))) is not None:
                tensor = self.wrapped(*self.compact(tensor, dim))
        return tensor

    def meta_of(self, tensor: torch.Tensor) -> Meta:
        """For the table of dimensions. No ragged dimension is taken to be broadcast."""
        padded, extents = self.parts(tensor)
        shape = [max(size, 2) if dim in extents else size for dim, size in enumerate(padded.shape)]
        return Meta.contiguous(shape, padded.dtype)


def _by_piece(padded: torch.Tensor, dim: int, extent: Extent) -> list[torch.Tensor]:
    if len(extent) == 1:
        return [padded]
    return [padded.narrow(dim, bound_of(extent[:place]), piece.bound) for place, piece in enumerate(extent)]


def _starts(extent: Extent, first: Size) -> list[Size]:
    return functools.reduce(lambda starts, piece: [*starts, sizes.plus(starts[-1], piece.size)], extent[:-1], [first])


def refusal(op: private.Op, dim: int | None = None) -> CaptureError:
    name = str(op.overloadpacket).removeprefix("aten.")
    problem = "a tensor whose shape" if dim is None else f"the positions along dimension {dim}, whose size"
    return NeedsData(
        f"{name} has no rule for {problem} depends on data",
        fix="keep the full size and use a mask with torch.where, or register a reference for the function around it",
    )
