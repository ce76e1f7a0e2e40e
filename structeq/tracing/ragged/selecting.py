"""Selecting by a mask, repeating by counts, and indexing that has to do with either.

A mask's positions are the first of a stable sort that puts its true elements before the others.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from structeq.ir.graph import Meta
from structeq.tracing.ragged.making import positions_in
from structeq.tracing.ragged.rowwise import row_by_row, tensors_in
from structeq.tracing.ragged.rules import rule
from structeq.tracing.ragged.shapes import Shapes, refusal
from structeq.tracing.ragged.sizes import ZERO
from structeq.tracing.ragged.tensor import UNBOUNDED, Extent, bound_of, size_of

aten = torch.ops.aten

Indices = Sequence[torch.Tensor | None]


def is_a_mask(index: Any) -> bool:
    return isinstance(index, torch.Tensor) and index.dtype in (torch.bool, torch.uint8)


def _coordinates(shapes: Shapes, mask: torch.Tensor) -> tuple[list[torch.Tensor], Extent]:
    padded, extents = shapes.parts(mask)
    flat = shapes.masked(padded.bool(), extents, 0).reshape(-1)
    if (number := shapes.integers().numbering.of(shapes.recorder.read(flat))) not in shapes.selections:
        order = flat.sort(descending=True, stable=True).indices
        extent = shapes.piece(len(flat), ZERO, shapes.sizes.of(shapes.recorder.read(flat.sum())))
        shapes.selections[number] = flat, order, extent
        shapes.live(extent)
    _, order, extent = shapes.selections[number]
    found = []
    for dim, length in enumerate(padded.shape):
        stride = math.prod(padded.shape[dim + 1 :])
        along = order // stride if stride > 1 else order
        along = along % length if stride * length < len(flat) else along
        found.append(positions_in(shapes, extents[dim]).index_select(0, along) if dim in extents else along)
    return found, extent


@rule("nonzero")
def nonzero(shapes: Shapes, x: torch.Tensor) -> Any:
    if not x.dim() or not shapes.parts(x)[0].numel():
        raise refusal(aten.nonzero.default)
    coordinates, extent = _coordinates(shapes, x)
    return shapes.wrapped(torch.stack(coordinates, 1), {0: extent})


def _without_masks(shapes: Shapes, x: torch.Tensor, indices: Indices) -> list[torch.Tensor | None]:
    found: list[torch.Tensor | None] = []
    for index in indices:
        if index is None or not is_a_mask(index):
            found.append(index)
            continue
        if not index.dim() or len(found) + index.dim() > x.dim():
            raise refusal(aten.index.Tensor)
        for own, theirs in zip(index.shape, x.shape[len(found) :]):
            shapes.presume_equal(shapes.size(own), shapes.size(theirs))
        coordinates, extent = _coordinates(shapes, index)
        found += [shapes.wrapped(along, {0: extent}) for along in coordinates]
    return found


def _addressable(
    shapes: Shapes, x: torch.Tensor, indices: Indices, wraps: bool
) -> tuple[Any, list[Any], dict[int, Extent]]:
    """With the live elements of each indexed dimension first, and that dimension static. Also gives their extents."""
    indices, hidden = list(indices), {}
    for dim, index in enumerate(indices):
        if index is not None and dim in shapes.parts(x)[1]:
            padded, extents = shapes.compact(x, dim)
            if dim in extents:
                hidden[dim], length = extents[dim], shapes.tensor(size_of(extents.pop(dim)))
                indices[dim] = index = torch.where(index < 0, index + length, index) if wraps else index
                shapes.require(shapes.recorder.read(((index >= 0) & (index < length)).all()))
            x = shapes.wrapped(padded, extents)
    return x, indices, hidden


def _with_extents(shapes: Shapes, result: torch.Tensor, hidden: dict[int, Extent]) -> Any:
    padded, extents = shapes.parts(result)
    return shapes.wrapped(padded, extents | hidden) if hidden else result


@rule("index.Tensor")
def index_(shapes: Shapes, x: torch.Tensor, indices: Indices) -> Any:
    x, given, _ = _addressable(shapes, x, _without_masks(shapes, x, indices), wraps=True)
    return row_by_row(shapes, aten.index.Tensor, (x, given), {})


@rule("index_select")
def index_select(shapes: Shapes, x: torch.Tensor, dim: int, index: torch.Tensor) -> Any:
    x, given, _ = _addressable(shapes, x, [*[None] * (dim % x.dim()), index], wraps=False)
    return row_by_row(shapes, aten.index_select.default, (x, dim, given[-1]), {})


@rule("index_add")
def index_add(shapes: Shapes, x: torch.Tensor, dim: int, index: torch.Tensor, source: Any, **options: Any) -> Any:
    x, given, hidden = _addressable(shapes, x, [*[None] * (dim % x.dim()), index], wraps=False)
    return _with_extents(
        shapes, row_by_row(shapes, aten.index_add.default, (x, dim, given[-1], source), options), hidden
    )


@rule("index_copy")
def index_copy(shapes: Shapes, x: torch.Tensor, dim: int, index: torch.Tensor, source: torch.Tensor) -> Any:
    shapes.require(shapes.recorder.read((index >= 0).all()))
    return index_put(shapes, x, [*[None] * (dim % x.dim()), index], source)


@rule("index_fill.int_Scalar")
def index_fill(shapes: Shapes, x: torch.Tensor, dim: int, index: torch.Tensor, value: Any) -> Any:
    return index_put(shapes, x, [*[None] * (dim % x.dim()), index], x.new_full((), value))


@rule("index_put _index_put_impl")
def index_put(shapes: Shapes, x: Any, indices: Indices, source: torch.Tensor, adds: bool = False, *unsafe: bool) -> Any:
    x, given, hidden = _addressable(shapes, x, _without_masks(shapes, x, indices), wraps=True)
    arguments, op = (x, given, source), aten.index_put.default
    if adds or not any(shapes.parts(index)[1] for index in tensors_in(given)):
        return _with_extents(shapes, row_by_row(shapes, op, (*arguments, adds), {}), hidden)
    is_one_value, are_masks = (
        not shapes.parts(source)[1] and source.numel() == 1,
        all(map(is_a_mask, tensors_in(indices))),
    )
    dims = [dim for dim, index in enumerate(given) if index is not None]
    counted = [x.shape[dim] if dim in dims else 1 for dim in range(x.dim())]
    hits = row_by_row(
        shapes, op, (torch.zeros(counted, dtype=torch.int64), given, torch.ones((), dtype=torch.int64), True), {}
    )
    if is_one_value:
        return _with_extents(shapes, torch.where(hits > 0, source.reshape(()).to(x.dtype), x), hidden)
    if not (
        are_masks and len(tensors_in(indices)) == 1
    ):  # which of several writes to one place wins is up to the kernel
        shapes.presume(shapes.recorder.read((hits <= 1).all()))
    written = row_by_row(shapes, op, (torch.zeros_like(x), given, source, True), {})
    return _with_extents(shapes, torch.where(hits > 0, written, x), hidden)


@rule("masked_select")
def masked_select(shapes: Shapes, x: torch.Tensor, mask: torch.Tensor) -> Any:
    x, wide = (own if own.dim() else own[None] for own in torch.broadcast_tensors(x, mask))
    alike = len(list(itertools.takewhile(lambda size: type(size) is int and size == 1, mask.shape[::-1])))
    if 0 < alike < mask.dim() and not shapes.parts(x)[1] and x.numel():  # it selects whole rows
        return index_(shapes, x, [wide[(..., *[0] * alike)]]).reshape(-1)
    return index_(shapes, x, [wide])


@rule("masked_scatter")
def masked_scatter(shapes: Shapes, x: torch.Tensor, mask: torch.Tensor, source: torch.Tensor) -> Any:
    x, mask = (own if own.dim() else own[None] for own in torch.broadcast_tensors(x, mask))
    count, flat = size_of(_coordinates(shapes, mask)[1]), source.reshape(-1)
    shapes.require(shapes.compared(aten.le, count, shapes.size(flat.shape[0])))
    return index_put(shapes, x, [mask], aten.slice.Tensor(flat, 0, 0, shapes.number(count)))


@rule("repeat_interleave.Tensor")
def repeat_interleave(shapes: Shapes, counts: torch.Tensor, *, output_size: Any = None) -> Any:
    if shapes.parts(counts)[1] or counts.dim() != 1 or counts.dtype not in (torch.int32, torch.int64):
        raise refusal(aten.repeat_interleave.Tensor)
    shapes.require(shapes.recorder.read((counts >= 0).all()))
    total = shapes.sizes.of(shapes.recorder.read(counts.sum()))
    if output_size is not None:
        shapes.require(shapes.compared(aten.eq, total, total := shapes.size(output_size)))
    bound = shapes.sizes.range_of(total)[1]
    extent = shapes.piece(int(bound) if bound < 2**32 else UNBOUNDED, ZERO, total)
    rows = (torch.arange(bound_of(extent))[:, None] >= counts.cumsum(0)).sum(1).clamp(max=len(counts) - 1)
    return shapes.settled(shapes.wrapped(rows.to(counts.dtype), {0: extent}))


@rule("bincount")
def bincount(shapes: Shapes, x: torch.Tensor, weights: torch.Tensor | None = None, length: Any = 0) -> Any:
    """No value may make the result longer than `minlength`."""
    recorder = shapes.recorder
    if type(length) is not int or not length or x.dim() != 1 or x.is_floating_point() or x.dtype == torch.bool:
        raise refusal(aten.bincount.default)
    shapes.presume(recorder.read((x < length).all()))
    shapes.require(recorder.read((x >= 0).all()))
    dtype = torch.int64 if weights is None else torch.float32 if weights.dtype == torch.float32 else torch.float64
    if shapes.parts(x)[1] or weights is not None:
        terms = torch.ones_like(x, dtype=dtype) if weights is None else weights.to(dtype)
        return torch.zeros(length, dtype=dtype).index_add(0, x.long(), terms)
    meta = Meta.contiguous([length], dtype)
    return recorder.tensor(recorder.emit(aten.bincount.default, (recorder.read(x), None, length), {}, meta))
