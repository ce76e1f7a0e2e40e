"""A position against a bound from data, as the number of its segment against a fixed number.

If the bounds rise, `position >= bounds[b]` says just that `segment(position) > b`. Where they count the keys below each
value, the segment of a position is the key that a sort puts there.
"""

from __future__ import annotations

import collections
import operator
from typing import NamedTuple

import numpy as np
import torch

from structeq.ir.dimensions import dimensions_of_a_node
from structeq.ir.graph import Node
from structeq.ir.integers import Base, Integers, Linear
from structeq.ir.integers.analysis import is_integral
from structeq.ir.integers.counts import is_descending
from structeq.ir.integers.linear import Array, Parts
from structeq.ir.integers.ranges import COMPARISONS
from structeq.normalise.routing.making import made, numbers
from structeq.runtime import private


class _Sort(NamedTuple):
    node: Node
    levels: Array  # for each value of the key that is counted: what is sorted in rising order


class Threshold(NamedTuple):
    """`segments >= least`, or the opposite."""

    segments: Node
    least: Array
    holds_above: bool


class Thresholds:
    def __init__(self, integers: Integers) -> None:
        self._integers = integers
        self._sorts: dict[Base, list[_Sort]] = collections.defaultdict(list)

    def note_a_sort(self, sort: Node) -> None:
        (key,) = sort.inputs
        if len(key.meta.shape) == 1 and is_integral(key) and (by_key := self._integers.keys.of(key)):
            with private.outside_modes():
                levels = by_key.table.long().reshape(-1).numpy() * (-1 if is_descending(sort) else 1)
            self._sorts[self._integers.counts_of(by_key)].append(_Sort(sort, levels))

    def found_in(self, comparison: Node) -> Threshold | None:
        (sign, least), (left, right) = COMPARISONS[comparison.name], comparison.args[:2]
        if len(comparison.inputs) != 2 or left.varies == right.varies:
            return None
        positions, bound, sign = (right, left, -sign) if left.varies else (left, right, sign)
        low, high = self._integers.range_of(positions)
        if low < 0 or positions.meta.numel < 2 or (form := self._integers.form_of(bound)) is None:
            return None
        if len(form.weights) != 1 or (
            not bound.meta.shape and positions.meta.dtype.itemsize < bound.meta.dtype.itemsize
        ):
            return None
        form, (base,) = form + (least if sign > 0 else 1 - least), form.weights
        found = (
            self._among_sorted(positions, form, base)
            if base.node is None
            else self._among_parts(positions, high, form, base)
        )
        return found and Threshold(*found, holds_above=sign > 0)

    def _among_sorted(self, positions: Node, form: Linear, base: Base) -> tuple[Node, Array] | None:
        total, value = int(base.total[0]), self._integers.value_of(positions)
        with private.outside_modes():
            if (
                value is None
                or not torch.equal(value.long().reshape(-1), torch.arange(total))
                or (form.constant % total).any()
            ):
                return None
        weights = form.weights[base] + form.constant[..., None] // total
        for sort, levels in reversed(self._sorts[base]):
            least = np.where(weights == 0, levels, levels.max() + 1).min(-1)
            if (weights == (levels < least[..., None])).all():
                keys, sign = (
                    Node(operator.getitem, (sort, 0), {}, sort.meta[0], sort.site),
                    -1 if is_descending(sort) else 1,
                )
                return made(sort.site, _signed, keys, sign, positions.meta.shape), least
        return None

    def _among_parts(self, positions: Node, last: float, form: Linear, base: Base) -> tuple[Node, Array] | None:
        for parts in (parts for parts in base.parts if (parts.low >= 0).all()):
            elements = np.eye(base.length, dtype=np.int64)
            ends = Linear(np.zeros(base.length, np.int64), {base: elements if parts.are_steps else elements.cumsum(0)})
            least = _parts_before(form, base, parts)
            if (gap := (form - ends.taken(np.maximum(least - 1, 0)) * (least > 0)).value) is None or gap.any():
                continue
            low, high = ends.ends
            first, stop = int((high <= 0).sum()), int((low <= last).sum())  # the others are always below, or never
            assert base.node is not None
            segments = made(positions.site, _segments, positions, base.node, parts.are_steps, first, max(first, stop))
            return segments, least - first
        return None


def _parts_before(form: Linear, base: Base, parts: Parts) -> Array:
    """A guess at how many of the parts each element adds up."""
    weights, constant = parts.weights_for(form.weights[base]), form.constant
    if parts.total[0] == parts.total[1] > 0:
        weights = weights + constant[..., None] // int(parts.total[0])
    count: Array = np.where(weights != 0, np.arange(1, base.length + 1), 0).max(-1)
    return count


def _signed(keys: torch.Tensor, sign: int, shape: tuple[int, ...]) -> torch.Tensor:
    return (keys.long() if sign > 0 else -keys.long()).reshape(shape)


def _segments(positions: torch.Tensor, base: torch.Tensor, are_ends: bool, first: int, stop: int) -> torch.Tensor:
    ends = base.reshape(-1).long() if are_ends else base.reshape(-1).long().cumsum(0)
    return (positions.long().unsqueeze(-1) >= ends[first:stop]).sum(-1)


def compared(threshold: Threshold, node: Node, integers: Integers) -> Node:
    """The first segment and the last are spelled as the others are, by an equation."""
    (segments, least, holds_above), (low, high) = threshold, integers.range_of(threshold.segments)
    if (least == (high if holds_above else low + 1)).all():
        return made(node.site, lambda own: own == numbers(least - (not holds_above)), segments)
    return made(node.site, lambda own: (torch.ge if holds_above else torch.lt)(own, numbers(least)), segments)


def as_an_equation(node: Node, first: Threshold, second: Threshold, integers: Integers) -> Node | None:
    """For both to hold."""
    lower, upper = (first, second) if first.holds_above else (second, first)
    is_one_segment = lower.holds_above and not upper.holds_above and (upper.least == lower.least + 1).all()
    if not is_one_segment or lower.least.shape != upper.least.shape:
        return None
    if integers.numbering.of(lower.segments) != integers.numbering.of(upper.segments):
        return None
    return made(node.site, lambda segments: segments == numbers(lower.least), lower.segments)


def as_a_segment(total: Node, threshold: Threshold, integers: Integers) -> Node | None:
    """For a sum over all the bounds."""
    (terms,), least, dimensions = total.inputs, threshold.least, dimensions_of_a_node(total)
    rank = len(terms.meta.shape)
    bounds, positions = ((1,) * (rank - len(shape)) + shape for shape in (least.shape, threshold.segments.meta.shape))
    axes = {axis for axis in range(rank) if bounds[axis] > 1}
    if dimensions is None or dimensions.reduced != axes or any(positions[axis] > 1 for axis in axes):
        return None
    if not (np.diff(least.reshape(-1)) == 1).all() or total.meta.dtype not in (torch.int32, torch.int64):
        return None

    def counted(segments: torch.Tensor) -> torch.Tensor:
        below = (segments + (1 - int(least.min())) if least.min() != 1 else segments).clamp(0, least.size)
        return (below if threshold.holds_above else least.size - below).reshape(total.meta.shape).to(total.meta.dtype)

    return made(total.site, counted, threshold.segments)


def as_a_count(search: Node, integers: Integers) -> Node | None:
    """A search among bounds that rise counts those before each value."""
    (bounds, *values), options = search.inputs, search.kwargs
    form = integers.form_of(bounds) if len(bounds.meta.shape) == len(values) == 1 else None
    if form is None or not is_integral(values[0]):
        return None
    places = np.arange(bounds.meta.numel)
    if len(places) > 1 and ((form.taken(places[1:]) - form.taken(places[:-1])).ends[0] < 0).any():
        return None
    is_before = torch.ge if options.get("right") or options.get("side") == "right" else torch.gt
    return made(
        search.site, lambda ends, at: is_before(at[..., None], ends).sum(-1).to(search.meta.dtype), *search.inputs
    )
