"""Views and joins along an axis, at places that come from data. A slice keeps its memory, and narrows what is live."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from structeq.ir.dimensions import Dimensions
from structeq.tracing.memory import Window
from structeq.tracing.ragged import sizes
from structeq.tracing.ragged.rowwise import aligned_operands
from structeq.tracing.ragged.rules import rule
from structeq.tracing.ragged.shapes import Shapes, refusal
from structeq.tracing.ragged.sizes import ZERO, Size, constant, minus, plus
from structeq.tracing.ragged.tensor import Extent, Piece, bound_of, size_of, whole
from structeq.tracing.symbolic import Symbolic

aten = torch.ops.aten


def _is_static(shapes: Shapes, x: torch.Tensor, dim: int, *numbers: Any) -> bool:
    return dim not in shapes.parts(x)[1] and not any(issubclass(type(own), torch.SymInt) for own in numbers)


def _from_the_start(shapes: Shapes, place: Size, length: Size) -> Size:
    """A negative place counts from the end."""
    low, high = shapes.sizes.range_of(place)
    if low >= 0 or high < 0:
        return place if low >= 0 else plus(place, length)
    options = map(shapes.sizes.node_of, (plus(place, length), place))
    return shapes.sizes.of(shapes.sizes.apply(aten.where.self, shapes.compared(aten.lt, place, ZERO), *options))


@rule("slice.Tensor")
def slice_(shapes: Shapes, x: torch.Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1) -> Any:
    if _is_static(shapes, x, dim := dim % x.dim(), start, end, step):
        return NotImplemented
    if type(step) is not int or step != 1:
        raise refusal(aten.slice.Tensor, dim)
    length, known = size_of(shapes.extent_along(x, dim)), shapes.sizes

    def inside(place: Any, least: Size) -> Size:
        return known.smaller(known.larger(_from_the_start(shapes, shapes.size(place), length), least), length)

    first = ZERO if start is None else inside(start, ZERO)
    stop = length if end is None or (type(end) is int and end >= 2**62) else inside(end, first)
    return _stretch(shapes, x, dim, first, minus(stop, first))


def _stretch(shapes: Shapes, x: torch.Tensor, dim: int, first: Size, size: Size) -> Any:
    (padded, extents), extent, known = shapes.parts(x), shapes.extent_along(x, dim), shapes.sizes
    if len(extent) == 1:
        own = shapes.piece(extent[0].bound, plus(extent[0].start, first), size)
        if own == whole(padded.shape[dim]):
            extents.pop(dim, None)
            return shapes.wrapped(aten.alias(padded), extents, x)
        return shapes.wrapped(aten.alias(padded), extents | {dim: own}, x, is_a_part=own != extent)
    ends = list(itertools.accumulate((piece.size for piece in extent), plus, initial=ZERO))
    for low, high in itertools.combinations(range(len(ends)), 2):
        if known.are_equal(ends[low], first) and known.are_equal(minus(ends[high], first), size):
            part = padded.narrow(dim, bound_of(extent[:low]), bound_of(extent[low:high]))
            return shapes.wrapped(part, extents | {dim: shapes.joined([extent[low:high]])}, x)
    raise refusal(aten.slice.Tensor, dim)


@rule("split_with_sizes unsafe_split_with_sizes")
def split(shapes: Shapes, x: torch.Tensor, lengths: Sequence[Any], dim: int = 0) -> Any:
    if _is_static(shapes, x, dim := dim % x.dim(), *lengths):
        return NotImplemented
    parts, length = list(map(shapes.size, lengths)), size_of(shapes.extent_along(x, dim))
    *starts, total = itertools.accumulate(parts, plus, initial=ZERO)
    for part in parts:
        shapes.require(shapes.compared(aten.ge, part, ZERO))
    shapes.require(shapes.compared(aten.eq, total, length))
    if not shapes.sizes.are_equal(total, length):
        parts[-1] = minus(length, starts[-1])
    return [_stretch(shapes, x, dim, start, part) for start, part in zip(starts, parts)]


@rule("select.int")
def select(shapes: Shapes, x: torch.Tensor, dim: int, index: Any) -> Any:
    if _is_static(shapes, x, dim := dim % x.dim(), index):
        return NotImplemented
    (padded, extents), (piece, *others) = shapes.parts(x), shapes.extent_along(x, dim)
    if others:
        raise refusal(aten.select.int, dim)
    place = _from_the_start(shapes, shapes.size(index), piece.size)
    shapes.require(shapes.compared(aten.ge, place, ZERO))
    shapes.require(shapes.compared(aten.lt, place, piece.size))
    recorder, position = shapes.recorder, shapes.sizes.node_of(plus(piece.start, place))

    def read() -> Any:
        with recorder:
            inside = recorder.tensor(position).clamp(0, piece.bound - 1).reshape(1)
            return recorder.read(padded.index_select(dim, inside).squeeze(dim))

    view = recorder.window(padded.select(dim, 0))
    row = Symbolic.over(Window(view.memory, view.meta, read(), read))
    return shapes.wrapped(row, {own - (own > dim): extent for own, extent in extents.items() if own != dim}, x)


@rule("slice_backward")
def slice_backward(shapes: Shapes, grad: torch.Tensor, shape: Sequence[Any], *place: Any) -> torch.Tensor:
    whole_gradient = grad.new_zeros(shape)
    aten.slice.Tensor(whole_gradient, *place).copy_(grad)
    return whole_gradient


@rule("select_backward")
def select_backward(shapes: Shapes, grad: torch.Tensor, shape: Sequence[Any], dim: int, index: Any) -> torch.Tensor:
    place = shapes.number(_from_the_start(shapes, shapes.size(index), shapes.size(shape[dim])))
    return slice_backward(shapes, grad.unsqueeze(dim % len(shape)), shape, dim, place, place + 1)


@rule("cat")
def cat(shapes: Shapes, tensors: Sequence[torch.Tensor], dim: int = 0) -> Any:
    tensors = [own for own in tensors if shapes.parts(own)[0].shape != (0,)]
    dim, rank = dim % tensors[0].dim(), tensors[0].dim()
    if all(_is_static(shapes, own, dim) for own in tensors):
        return NotImplemented
    labels = [tuple(rank + place if own == dim else own for own in range(rank)) for place in range(len(tensors))]
    operands, extents = aligned_operands(shapes, aten.cat.default, tensors, Dimensions(labels, labels))
    along = shapes.joined([shapes.extent_along(own, dim) for own in tensors])
    others = {own: extents[own] for own in range(rank) if own in extents}
    return shapes.settled(shapes.wrapped(torch.cat(operands, dim), others | {dim: along}))


@rule("flip")
def flip(shapes: Shapes, x: torch.Tensor, dims: Sequence[int]) -> Any:
    padded, extents = shapes.parts(x)
    for dim in extents.keys() & {own % x.dim() for own in dims}:
        starts = (minus(constant(piece.bound), plus(piece.start, piece.size)) for piece in extents[dim])
        extents[dim] = tuple(piece._replace(start=start) for piece, start in zip(extents[dim], starts))[::-1]
    return shapes.wrapped(padded.flip(list(dims)), extents)


@rule("constant_pad_nd")
def pad(shapes: Shapes, x: torch.Tensor, widths: Sequence[Any], value: Any = 0) -> Any:
    for place, width in enumerate(widths):
        dim, is_at_the_end = x.dim() - 1 - place // 2, place % 2
        low, high = shapes.sizes.range_of(shapes.size(width))
        if low < 0 < high:
            raise refusal(aten.constant_pad_nd.default)
        if high > 0:
            parts = [x.new_full([*x.shape[:dim], width, *x.shape[dim + 1 :]], value), x]
            x = torch.cat(parts[::-1] if is_at_the_end else parts, dim)
        elif low < 0:
            shapes.require(shapes.compared(aten.ge, shapes.size(x.shape[dim] + width), ZERO))
            x = aten.slice.Tensor(x, dim, *((0, x.shape[dim] + width) if is_at_the_end else (-width, None)))
    return shapes.settled(x.clone())


@rule("squeeze")
def squeeze(shapes: Shapes, x: torch.Tensor, dims: int | Sequence[int] | None = None) -> Any:
    named = range(x.dim()) if dims is None else [dims] if isinstance(dims, int) else dims
    for dim in sorted({own % x.dim() for own in named}, reverse=True):
        x = x.select(dim, 0) if x.shape[dim] == 1 else aten.alias(x)  # a branch, where the size is from data
    return x


@rule("expand")
def expand(shapes: Shapes, x: torch.Tensor, shape: Sequence[Any], *, implicit: bool = False) -> Any:
    (padded, own), added = shapes.parts(x), len(shape) - x.dim()
    bounds, extents = [], dict[int, Extent]()
    for dim, size in enumerate(map(shapes.size, shape)):
        present = shapes.extent_along(x, dim - added) if dim >= added else whole(1)
        if present != whole(1):
            shapes.presume_equal(size_of(present), size if size != constant(-1) else size_of(present))
            extents |= {dim: present} if dim - added in own else {}
        elif sizes.as_a_number(size) is None:
            extents[dim] = shapes.extent_for(size)
        bounds.append(bound_of(extents[dim]) if dim in extents else shape[dim] if present == whole(1) else -1)
    return shapes.wrapped(padded.expand(bounds), extents, x)


@rule("view.default _unsafe_view _reshape_alias")
def view(shapes: Shapes, x: torch.Tensor, shape: Sequence[Any], *strides: Any) -> Any:
    """A ragged dimension stays one, though static ones after it may join it or leave it."""
    padded, extents = shapes.parts(x)
    before = [size_of(shapes.extent_along(x, dim)) for dim in range(x.dim())]
    after, total = list(map(shapes.size, shape)), functools.reduce(sizes.times, before, constant(1))
    if constant(-1) in after:
        others = functools.reduce(sizes.times, (own for own in after if own != constant(-1)), constant(1))
        if sizes.as_a_number(others) is None:  # torch cannot infer a size beside one of 0
            shapes.require(shapes.compared(aten.ne, others, ZERO))
        if (rest := sizes.exact_quotient(total, others)) is None:
            raise refusal(aten.view.default)
        after[after.index(constant(-1))] = rest
    numbers: list[Any] = [sizes.as_a_number(shapes.sizes.simplest(own)) for own in after]
    places = [dim for dim, number in enumerate(numbers) if number is None]
    if len(places) != len(extents):
        if len(places) < len(extents) and (settled := shapes.settled(x)) is not x:
            return _read_only(shapes, aten.reshape(settled, shape))
        if len(places) != 1 or extents:
            raise refusal(aten.view.default)
        known = math.prod(own for own in numbers if own is not None)
        shapes.presume_equal(sizes.times(after[places[0]], constant(known)), total)
        return x.view([-1 if number is None else number for number in numbers])
    new: dict[int, Extent] = {}
    rows, columns = (_between(list(padded.shape), sorted(extents)), _between(numbers, places))
    for position, (dim, place) in enumerate(zip(sorted(extents), places)):
        new[place] = _scaled(shapes, extents[dim], rows[position + 1], columns[position + 1], after[place])
        numbers[place] = bound_of(new[place])
    if rows[0] != columns[0] or (len(extents) > 1 and rows != columns):
        raise refusal(aten.view.default)
    return shapes.wrapped(padded.reshape(numbers), new, x)


def _read_only(shapes: Shapes, copy: torch.Tensor) -> Any:
    """For what should have been a view."""
    padded, extents = shapes.parts(copy)
    window, node = shapes.recorder.window(padded), shapes.recorder.read(padded)
    return shapes.wrapped(Symbolic.over(Window(window.memory, window.meta, node, lambda: node)), extents, copy)


def _between(shape: Sequence[Any], ragged: Sequence[int]) -> list[int]:
    """How many elements the static dimensions have: before the first ragged one, and after each."""
    return [math.prod(shape[start + 1 : end]) for start, end in itertools.pairwise([-1, *ragged, len(shape)])]


def _scaled(shapes: Shapes, extent: Extent, before: int, after: int, size: Size) -> Extent:
    """For rows of so many elements."""
    if before != after:
        parts = [
            [
                sizes.exact_quotient(sizes.times(own, constant(before)), constant(after))
                for own in (constant(piece.bound), *piece[1:])
            ]
            for piece in extent
        ]
        if any(None in own for own in parts):
            raise refusal(aten.view.default)
        extent = shapes.joined([(Piece(own[0][0][1], own[1], own[2]),) for own in parts])  # type: ignore[index, arg-type]
    shapes.presume_equal(size_of(extent), size)
    return extent
