"""Drawing instances of a claim: positions on its axes, and values for its unknowns, generic and at thresholds."""

from __future__ import annotations

import itertools
import math
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from structeq.index.strided import Box
from structeq.ir.intervals import ANY, Interval
from structeq.logic.blocks import BOOLEAN, REAL, Block
from structeq.logic.polynomials import Unknown
from structeq.logic.second_opinion.axes import Axes, Axis
from structeq.logic.second_opinion.claims import Claim
from structeq.logic.second_opinion.thresholds import Thresholds

Array = NDArray[Any]
"""Its last axis runs over instances."""

_LARGEST_INTEGER = 1 << 40  # floats hold sums of these exactly
_REACH = 1 << 20  # of integers that are drawn at random
_PALETTE = 3  # thresholds in one instance. They are few, so that values tie


class _Style(NamedTuple):
    at_thresholds: float  # the share of elements
    is_positive: bool  # so that roots and logarithms are defined
    scale: float
    shrinking: float  # the power of the longest sum's length that values are divided by, so that it saturates nothing


_STYLES = np.array(
    [
        _Style(0.0, False, 1.0, 0.5),
        _Style(1.0, False, 1.0, 0.0),
        _Style(0.0, True, 1.0, 1.0),
        _Style(0.5, False, 1.0, 0.0),
        _Style(0.0, False, 1.0, 0.0),
        _Style(0.9, True, 0.5, 0.0),
        _Style(0.0, False, 12.0, 0.0),
        _Style(0.0, False, 1e-7, 0.0),  # where an epsilon counts
        _Style(0.0, True, 1.5, 0.0),
        _Style(1.0, False, 300.0, 0.0),
        _Style(0.1, False, 300.0, 0.0),
    ]
).T


class Instances(NamedTuple):
    size: int  # how many
    positions: dict[Axis, Array]  # on the axes where they matter. That of a run is its middle
    weights: dict[Axis, Array]  # how many elements each stands for, on the reduced axes that are not computed in full
    values: dict[Block, Array]
    meanings: dict[float, Fraction]  # of the floats that stand for thresholds

    def only(self, index: int) -> Instances:
        def picked(arrays: dict[Any, Array]) -> dict[Any, Array]:
            return {key: array[..., min(index, array.shape[-1] - 1), None] for key, array in arrays.items()}

        return Instances(1, picked(self.positions), picked(self.weights), picked(self.values), self.meanings)


class Drawing:
    def __init__(self, claim: Claim, axes: Axes, thresholds: Thresholds, count: int, rng: np.random.Generator) -> None:
        self._claim, self._axes, self._thresholds, self._count, self._rng = claim, axes, thresholds, count, rng
        self._at_thresholds, self._is_positive, scale, shrinking = _STYLES[:, np.arange(count) % _STYLES.shape[1]]
        longest = max((math.prod(block.inner) for block in claim.opened if block.op == "sum"), default=1)
        self._scale = scale / float(longest) ** shrinking
        self._positions: dict[Axis, Array] = {}
        self._chosen: list[Array] = []  # the free positions so far
        self._meanings: dict[float, Fraction] = {}

    def instances(self) -> Instances:
        weights = {}
        for axis in self._axes.all:
            if axis.runs:
                weights[axis] = np.diff([*axis.runs, axis.size]).astype(float)[:, None]
                self._positions[axis] = np.array(axis.runs)[:, None] + (weights[axis] - 1) / 2
            elif axis.is_positional:
                self._positions[axis] = self._positions_on(axis)
            elif axis.is_reduced and axis.length < axis.size:
                first = 1 + np.floor(self._rng.random(self._count) * (axis.size - 1) * (1 - self._at_thresholds))
                weights[axis] = np.array([first, axis.size - first])
        return Instances(self._count, self._positions, weights, self._values(), self._meanings)

    def _positions_on(self, axis: Axis) -> Array:
        if axis.length == axis.size:
            return np.arange(axis.size, dtype=float)[:, None]
        rows: list[Array] = []
        for _ in range(axis.length):
            anywhere = np.floor(self._rng.random(self._count) * axis.size)
            row = self._either(0.2, anywhere, self._near_thresholds(1, [])[0] % axis.size)
            for earlier in rows * len(rows):  # two values at one position would be no input
                row = (row + (row == earlier)) % axis.size
            rows.append(row)
            self._chosen.append(row)
        return np.array(rows)

    def _near_thresholds(self, rows: int, ends: list[int]) -> Array:
        """Integers at or beside a threshold, or that far from a position. Taken modulo a size, they hit both ends."""
        marks = [sign * mark for mark in self._thresholds.integers for sign in (1, -1)]
        near = self._among(marks + ends, rows) + self._among([-1, 0, 0, 1], rows)
        if not self._chosen:
            return near
        return self._either(0.5, near + self._picked(np.array(self._chosen), rows), near)

    def _values(self) -> dict[Block, Array]:
        """Unknowns of which the same is known are drawn together, which is cheaper and makes them tie."""
        groups: dict[Unknown, list[Block]] = {}
        for block, known in self._claim.unknowns.items():
            groups.setdefault(known._replace(sizes=()), []).append(block)
        values = {}
        for known, blocks in groups.items():
            shapes = [[axis.length for axis in self._axes.of[block]] for block in blocks]
            ends = list(itertools.accumulate(map(math.prod, shapes), initial=0))
            drawn = self._reals(known.range, ends[-1]) if known.kind == REAL else self._integers(known, ends[-1])
            for block, shape, (start, end) in zip(blocks, shapes, itertools.pairwise(ends)):
                values[block] = drawn[start:end].reshape(*shape, self._count)
        for boxes in self._claim.arrays:
            values |= self._one_value_at_each_address(boxes, values)
        return values

    def _one_value_at_each_address(self, boxes: dict[Block, Box], values: dict[Block, Array]) -> dict[Block, Array]:
        keys = []
        for block, box in boxes.items():
            addresses = np.full(self._count, box.offset)
            for axis, stride in zip(self._axes.of[block], box.strides):
                addresses = addresses[..., None, :] + stride * self._positions[axis].astype(np.int64)
            keys.append((addresses * self._count + np.arange(self._count)).reshape(-1))
        _, first, again = np.unique(np.concatenate(keys), return_index=True, return_inverse=True)
        shared = np.concatenate([values[block].reshape(-1) for block in boxes])[first][again]
        parts = np.split(shared, np.cumsum([len(own) for own in keys])[:-1])
        return {block: part.reshape(values[block].shape) for block, part in zip(boxes, parts)}

    def _reals(self, bounds: Interval, rows: int) -> Array:
        generic = self._rng.standard_normal((rows, self._count)) * self._scale
        values: Array = generic
        if self._thresholds.has_cases:
            special = self._picked(self._palette(bounds), rows)
            if self._claim.waives_ties:
                special = special + generic / 64
            values = self._either(self._at_thresholds, special, generic)
        values = np.where(self._is_positive, np.abs(values), values)
        if bounds == ANY:
            return values
        low, high, size = float(bounds.low), float(bounds.high), np.abs(generic)
        if math.isinf(low) and math.isinf(high):
            return values
        inside: Array
        if math.isinf(low) or math.isinf(high):
            inside = high - size if math.isinf(low) else low + size
        else:
            share = self._rng.random(values.shape)
            inside = low * (1 - share) + high * share if low < high else np.full(values.shape, low)
        above = values > low if bounds.open_low else values >= low
        below = values < high if bounds.open_high else values <= high
        return np.where(above & below, values, inside)

    def _palette(self, bounds: Interval) -> Array:
        ends = [Fraction(end) for end in bounds[:2] if math.isfinite(end)]
        exact = {float(value): value for value in (*self._thresholds.reals, *ends)}
        self._meanings |= exact | {-number: -value for number, value in exact.items()}
        marks = [sign * float(mark) for mark in self._thresholds.reals for sign in (1, -1)]
        palette = self._among([*marks, *map(float, ends), 1, -1, 0.5, -0.5, 2], _PALETTE)
        palette[0, ::3] = palette[0, 1::3] = 0
        return palette

    def _integers(self, known: Unknown, rows: int) -> Array:
        pieces = known.domain or ([(0, 1)] if known.kind == BOOLEAN and known.range == ANY else [_whole(known.range)])
        if list(pieces) == [(0, 1)]:
            return (self._rng.random((rows, self._count)) < self._among([0, 0.1, 0.5, 0.5, 0.5, 0.9, 1], 1)) * 1.0
        ends = [int(end) for piece in pieces for end in piece if abs(end) < _LARGEST_INTEGER]
        palette = self._near_thresholds(_PALETTE, [*ends, 2, 3])
        values = self._picked(palette, rows)
        is_inside = np.logical_or.reduce([(values >= low) & (values <= high) for low, high in pieces])
        is_kept = is_inside & (self._rng.random(values.shape) < np.maximum(self._at_thresholds, 0.5))
        piece = self._rng.integers(len(pieces), size=values.shape)
        lows, highs = (np.array(side, dtype=float)[piece] for side in zip(*pieces))
        reach = self._among([4, 300, _REACH], 1)
        centre = np.clip(0, lows, highs)
        lows, highs = np.maximum(lows, centre - reach), np.minimum(highs, centre + reach)
        return np.where(is_kept, values, lows + np.floor(self._rng.random(values.shape) * (highs - lows + 1)))

    def _among(self, options: list[Any], rows: int) -> Array:
        return np.array(options, dtype=float)[self._indices(len(options), rows)]

    def _picked(self, options: Array, rows: int) -> Array:
        """In each instance, among that instance's options."""
        picked: Array = options[self._indices(len(options), rows), np.arange(self._count)]
        return picked

    def _indices(self, limit: int, rows: int) -> NDArray[np.intp]:
        return (self._rng.random((rows, self._count)) * limit).astype(np.intp)

    def _either(self, chance: float | Array, first: Array, second: Array) -> Array:
        return np.where(self._rng.random(first.shape) < chance, first, second)


def _whole(bounds: Interval) -> tuple[float, float]:
    """The least and the greatest integer within the bounds."""
    low, high = bounds.ends
    if math.isfinite(low):
        low = math.floor(bounds.low) + 1 if bounds.open_low else math.ceil(bounds.low)
    if math.isfinite(high):
        high = math.ceil(bounds.high) - 1 if bounds.open_high else math.floor(bounds.high)
    return low, high


def allows(known: Unknown, value: int | Fraction) -> bool:
    """Exactly, whatever rounding did to the draw."""
    is_of_its_kind = known.kind == REAL or (value in (0, 1) if known.kind == BOOLEAN else value.denominator == 1)
    is_in_the_domain = not known.domain or any(low <= value <= high for low, high in known.domain)
    return is_of_its_kind and is_in_the_domain and Interval(value, value).lies_in(known.range)
