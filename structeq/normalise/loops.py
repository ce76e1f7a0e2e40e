"""Index arithmetic on views: readdressing them, and choosing the canonical loops of an op.

A view gives each of its dimensions as a tuple of (size, stride) factors, most significant first. So reshaping a
transposed tensor is still a view, where torch would copy.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from structeq.index.strided import Affine, Box, Split, compose, locate, merge_contiguous
from structeq.ir.graph import contiguous_strides

Dim = tuple[tuple[int, int], ...]
Dims = tuple[Dim, ...]


def dims_of(shape: Sequence[int], strides: Sequence[int]) -> Dims:
    return tuple(() if size == 1 else ((size, stride),) for size, stride in zip(shape, strides))


def box_of(offset: int, dims: Dims) -> Box:
    factors = [factor for dim in dims for factor in dim]
    return Box(offset, tuple(size for size, _ in factors), tuple(stride for _, stride in factors))


def flattened(offset: int, dims: Dims) -> Box:
    """The addresses in row-major order, with as few axes as possible."""
    return box_of(offset, (merge_contiguous([factor for dim in dims for factor in dim]),))


class View(NamedTuple):
    offset: int
    dims: Dims


@functools.lru_cache(maxsize=1 << 16)
def readdress(offset: int, dims: Dims, outer: Box, source: Affine) -> View | Split | None:
    """A view into `outer`, as a view into the buffer that `outer` is filled from.

    None if the view misses `outer`, and a `Split` if no single view will do.
    """
    owners = [position for position, dim in enumerate(dims) for _ in dim]
    box = box_of(offset, dims)
    while isinstance(found := locate(box, outer), Split) and found.into_rows:
        box = split_into_rows(box, found.axis, found.at)
        owners.insert(found.axis, owners[found.axis])
    if found is None or isinstance(found, Split):
        return found
    address = compose(found, source.offset, source.strides, len(owners))
    factors = list(zip(owners, box.sizes, address.strides))
    grouped = ([(size, stride) for owner, size, stride in factors if owner == dim] for dim in range(len(dims)))
    return View(address.offset, tuple(merge_contiguous(dim) for dim in grouped))


def split_into_rows(box: Box, axis: int, row: int) -> Box:
    size, stride = box.sizes[axis], box.strides[axis]
    return Box(
        box.offset,
        (*box.sizes[:axis], size // row, row, *box.sizes[axis + 1 :]),
        (*box.strides[:axis], stride * row, stride, *box.strides[axis + 1 :]),
    )


class Loop(NamedTuple):
    dim: int
    size: int
    strides: tuple[int, ...]  # one for each operand


def common_loops(operands: Sequence[Dims]) -> list[Loop] | int:
    """Loops that every operand steps through with one stride, or the position of an operand that allows none."""
    loops: list[Loop] = []
    for dim in range(len(operands[0])):
        places = {1}
        for position, dims in enumerate(operands):
            places |= {math.prod(size for size, _ in dims[dim][start:]) for start in range(len(dims[dim]))}
            ordered = sorted(places, reverse=True)
            if any(outer % inner for outer, inner in itertools.pairwise(ordered)):
                return position
        for outer, place in itertools.pairwise(ordered):
            loops.append(Loop(dim, outer // place, tuple(_stride_at(dims[dim], place) for dims in operands)))
    return loops


def _stride_at(dim: Dim, place: int) -> int:
    """The step in memory when the dimension's index grows by `place`."""
    for size, stride in reversed(dim):
        if place < size:
            return stride * place
        place //= size
    raise AssertionError("the place lies outside the dimension")


class LoopOrder(NamedTuple):
    sizes: tuple[int, ...]
    inner: tuple[int, ...]
    operands: tuple[Affine, ...]  # each offset is relative to the operand's own
    result_offset: int
    result_dims: Dims


@functools.lru_cache(maxsize=1 << 14)
def plan(operands: tuple[Dims, ...], reduced: tuple[int, ...], directing: int) -> LoopOrder | int:
    """The loops of an op, in an order that depends on the operands' buffers and not on how they were viewed.

    Earlier operands have more say, and the first `directing` of them are read forwards. Loops along which nothing
    moves are left out, so broadcasting commutes with the op. A reduced dimension keeps size 1. An integer result is
    the position of an operand to copy first.
    """
    loops = common_loops(operands)
    if isinstance(loops, int):
        return loops
    offsets, reversed_loops = [0] * len(operands), set()
    for position, loop in enumerate(loops):
        if next(filter(None, loop.strides[:directing]), 0) < 0:
            offsets = [offset + (loop.size - 1) * stride for offset, stride in zip(offsets, loop.strides)]
            loops[position] = loop._replace(strides=tuple(-stride for stride in loop.strides))
            reversed_loops.add(position)

    order = sorted(
        range(len(loops)), key=lambda position: (loops[position].strides, loops[position].size), reverse=True
    )
    outer = [position for position in order if loops[position].dim not in reduced and any(loops[position].strides)]
    steps = dict(zip(outer, contiguous_strides(tuple(loops[position].size for position in outer))))
    result_offset = 0
    factors: list[list[tuple[int, int]]] = [[] for _ in operands[0]]
    for position, loop in enumerate(loops):
        if loop.dim not in reduced:
            step = steps.get(position, 0)
            if position in reversed_loops:
                result_offset, step = result_offset + (loop.size - 1) * step, -step
            factors[loop.dim].append((loop.size, step))

    kept = merged_loops([loops[position] for position in outer])
    inner = merged_loops([loops[position] for position in order if loops[position].dim in reduced])
    return LoopOrder(
        tuple(loop.size for loop in kept),
        tuple(loop.size for loop in inner),
        tuple(Affine(offset, tuple(loop.strides[k] for loop in kept + inner)) for k, offset in enumerate(offsets)),
        result_offset,
        tuple(merge_contiguous(dim) for dim in factors),
    )


def merged_loops(loops: Sequence[Loop]) -> list[Loop]:
    merged: list[Loop] = []
    for loop in loops:
        if merged and merged[-1].strides == tuple(stride * loop.size for stride in loop.strides):
            loop = loop._replace(size=merged.pop().size * loop.size)
        merged.append(loop)
    return merged
