"""Strided boxes: sets of addresses `offset + sum(stride * index)`, and how one lies within another."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple


class Box(NamedTuple):
    offset: int
    sizes: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest address."""
        reaches = [(size - 1) * stride for size, stride in zip(self.sizes, self.strides)]
        return self.offset + sum(r for r in reaches if r < 0), self.offset + sum(r for r in reaches if r > 0)

    def canonical(self) -> Box:
        """The same set of addresses, with positive strides in falling order and contiguous axes merged."""
        axes = sorted(((abs(stride), size) for size, stride in zip(self.sizes, self.strides) if stride), reverse=True)
        merged = merge_contiguous([(size, stride) for stride, size in axes])
        return Box(self.bounds[0], tuple(size for size, _ in merged), tuple(stride for _, stride in merged))

    @property
    def is_nested(self) -> bool:
        """Whether each stride steps over all the smaller ones, so that no address is reached twice."""
        reach = 0
        for stride, size in sorted((abs(stride), size) for size, stride in zip(self.sizes, self.strides) if size > 1):
            if stride <= reach:
                return False
            reach += (size - 1) * stride
        return True


def merge_contiguous(axes: Sequence[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    """Drop (size, stride) axes of size 1, and join neighbours that step through memory as one."""
    merged: list[tuple[int, int]] = []
    for size, stride in axes:
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        else:
            merged.append((size, stride))
    return tuple(merged)


class Affine(NamedTuple):
    """`offset + sum(stride * index)` over the axes of some box."""

    offset: int
    strides: tuple[int, ...]


class Split(NamedTuple):
    """An axis must be divided: into rows of length `at` if `into_rows`, else at position `at`."""

    axis: int
    at: int
    into_rows: bool


@functools.lru_cache(maxsize=1 << 16)
def locate(inner: Box, outer: Box) -> tuple[Affine, ...] | Split | None:
    """The coordinates in `outer` of the addresses of `inner`, each an affine function of `inner`'s indices.

    `outer` is nested, with positive strides in falling order. The answer is None if the boxes share no address,
    and a `Split` of `inner` if it is partly inside, or if some coordinate carries into the next.
    """
    (low, high), (first, last) = inner.bounds, outer.bounds
    if high < first or low > last:
        return None
    coordinates, straddle = [], None
    base, corner = _corner(outer)
    rest = inner._replace(offset=inner.offset - base)
    for size, stride, origin in zip((*outer.sizes, 1), (*outer.strides, 1), corner):
        steps = tuple(abs(step) // stride * (1 if step > 0 else -1) for step in rest.strides)
        rest = rest._replace(strides=tuple(old - step * stride for old, step in zip(rest.strides, steps)))
        low, high = rest.bounds
        start = low // stride
        if high // stride != start:
            return split_at_carry(rest, stride)
        rest = rest._replace(offset=rest.offset - start * stride)
        coordinate = Box(start - origin, inner.sizes, steps)
        low, high = coordinate.bounds
        if high < 0 or low >= size:
            return None
        if straddle is None and (low < 0 or high >= size):  # a later coordinate may still rule the whole box out
            straddle = split_at_edge(coordinate, 0 if low < 0 else size)
        coordinates.append(Affine(start - origin, steps))
    return straddle or tuple(coordinates[:-1])


def _corner(box: Box) -> tuple[int, list[int]]:
    """An address to count from, and the box's first coordinates from there.

    Counting from 0 keeps a neighbour that starts before the box from borrowing across rows. That works unless the
    box itself runs over the end of a row.
    """
    corner, rest = [], box.offset
    for axis, stride in enumerate(box.strides):
        digit, rest = divmod(rest, stride)
        corner.append(digit)
        if Box(rest, box.sizes[axis + 1 :], box.strides[axis + 1 :]).bounds[1] >= stride:
            return box.offset, [0] * (len(box.sizes) + 1)
    return 0, [*corner, rest]


def _widest_axis(box: Box) -> int:
    moving = (axis for axis, size in enumerate(box.sizes) if size > 1 and box.strides[axis])
    return max(moving, key=lambda axis: abs(box.strides[axis]))


def split_at_carry(box: Box, period: int) -> Split:
    """A step towards parts that each lie within one period. The box does not."""
    axis = _widest_axis(box)
    size, stride = box.sizes[axis], box.strides[axis]
    row = period // math.gcd(period, stride)
    if size > row and size % row == 0:
        return Split(axis, row, into_rows=True)
    low, high = _first_slice(box, axis).bounds
    if stride > 0 and low % period < stride and size > 2 * row:
        return Split(axis, size // row * row, into_rows=False)
    return split_at_edge(box, (low // period + 1) * period if stride > 0 else high // period * period)


def split_at_edge(box: Box, edge: int) -> Split:
    """Cut where the addresses cross from below `edge` to at least `edge`, or back."""
    axis = _widest_axis(box)
    stride = box.strides[axis]
    low, high = _first_slice(box, axis).bounds
    room = edge - 1 - high if stride > 0 else low - edge
    return Split(axis, min(max(room // abs(stride) + 1, 1), box.sizes[axis] - 1), into_rows=False)


def _first_slice(box: Box, axis: int) -> Box:
    return box._replace(sizes=(*box.sizes[:axis], 1, *box.sizes[axis + 1 :]))


def compose(coordinates: Sequence[Affine], offset: int, strides: Sequence[int], rank: int) -> Affine:
    """The address `offset + sum(stride * coordinate)`, as a function of the `rank` indices of the coordinates."""
    total = [0] * rank
    for coordinate, stride in zip(coordinates, strides):
        if stride:
            offset += coordinate.offset * stride
            for axis, step in enumerate(coordinate.strides):
                total[axis] += step * stride
    return Affine(offset, tuple(total))


def are_disjoint(first: Box, second: Box) -> bool:
    """True only if the boxes certainly share no address."""
    if not first.numel or not second.numel:
        return True
    first, second = first.canonical(), second.canonical()
    return any(outer.is_nested and locate(inner, outer) is None for inner, outer in ((first, second), (second, first)))
