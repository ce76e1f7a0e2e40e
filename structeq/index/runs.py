"""Cutting a set of points into boxes, on each of which an address is affine.

`offset % 768` is the column of a box whose rows are 768 long. So axes that make one flat offset are joined, and then
cut into rows by each divisor, and at the edge of each condition. Tables are enumerated, as is what takes too many cuts.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from structeq.errors import CaptureError
from structeq.index import enumeration
from structeq.index.expressions import (
    NEVER,
    Array,
    Axis,
    Conditions,
    Division,
    Expression,
    all_of,
    groups_of,
    position,
)
from structeq.index.strided import Box, Split, split_at_carry, split_at_edge

MAX_RUNS = 256
_MAX_CUTS = 2048
_MAX_CUTS_OF_A_SMALL_SET = 96  # beyond which enumerating it is faster

Step = tuple[int, int, int]  # a size, and the strides of the place and of the address


class TooManyRuns(CaptureError):
    def __init__(self) -> None:
        super().__init__(f"one access needs more than {MAX_RUNS} strided boxes")


class Run(NamedTuple):
    """A box of places, and the box of their addresses."""

    place: int
    address: int
    steps: tuple[Step, ...]


class _Points(NamedTuple):
    """Those of the place's axes at which the conditions hold."""

    place: Expression
    address: Expression
    conditions: Conditions

    @property
    def axes(self) -> list[Axis]:
        """From the outermost."""
        return sorted(self.place.axes, key=lambda axis: -self.place.terms[axis])

    @property
    def has_tables(self) -> bool:
        return any(own.has_tables for own in (self.address, *self.conditions))

    def parts(self) -> Iterator[Expression]:
        return (part for own in (self.place, self.address, *self.conditions) for part in own.parts())

    def substituted(self, positions: dict[Axis, Expression]) -> _Points:
        conditions = all_of(condition.substituted(positions) for condition in self.conditions)
        return _Points(self.place.substituted(positions), self.address.substituted(positions), conditions)


def runs_of(place: Expression, address: Expression, conditions: Conditions) -> list[Run]:
    """Each point at which the conditions hold is in one run. `place` numbers the points, as in a contiguous tensor."""
    conditions, choices = all_of(conditions), []
    if conditions == (NEVER,):
        return []
    for group in groups_of([place, address], conditions):
        sums = (total.with_terms(group.issuperset) for total in (place, address))
        points = _Points(next(sums), next(sums), tuple(own for own in conditions if own.axes <= group))
        choices.append(_runs_of_a_group(points) if points.has_tables else _remembered_runs(points))
    if math.prod(map(len, choices)) > MAX_RUNS:
        raise TooManyRuns
    return [
        Run(
            place.constant + sum(run.place for run in runs),
            address.constant + sum(run.address for run in runs),
            tuple(step for run in runs for step in run.steps),
        )
        for runs in itertools.product(*choices)
    ]


def runs_within(max_cuts: int, place: Expression, address: Expression, conditions: Conditions) -> list[Run] | None:
    """Likewise, but None if that takes more cuts. A table is enumerated only along the axes that it ends up with."""
    try:
        return _by_cutting(_Points(place, address, conditions), max_cuts)
    except TooManyRuns:
        return None


def runs_of_a_table(addresses: Array) -> list[Run]:
    """For the addresses of the places 0, 1, 2 and so on."""
    starts = np.stack([np.arange(len(addresses)), addresses], axis=1)
    return _compressed(starts, np.zeros(len(addresses), dtype=int), [()])


def _runs_of_a_group(points: _Points) -> list[Run]:
    if not enumeration.can_enumerate(points.axes):
        runs = _by_cutting(points, _MAX_CUTS)
    else:
        runs = None if points.has_tables else _by_cutting(points, _MAX_CUTS_OF_A_SMALL_SET)
    runs = _by_enumeration(points) if runs is None else runs
    return runs[: MAX_RUNS + 1]  # which are too many already


_remembered_runs = functools.lru_cache(maxsize=1 << 10)(_runs_of_a_group)  # the trips of a loop ask alike


def _by_cutting(whole: _Points, max_cuts: int) -> list[Run] | None:
    pending, runs = [whole], list[Run]()
    for _ in range(max_cuts):
        if not pending:
            return _with_neighbours_joined(runs)
        points = pending.pop()
        if points.conditions == (NEVER,):
            continue
        if not points.conditions and points.address.is_affine:
            steps = [(axis.size, points.place.terms[axis], points.address.terms.get(axis, 0)) for axis in points.axes]
            runs.append(Run(points.place.constant, points.address.constant, _in_order(steps)))
        elif parts := _with_two_axes_joined(points) or _cut_in_parts(points):
            pending += parts
        elif len(groups_of([points.place, points.address], points.conditions)) > 1:  # only tables are left
            runs += runs_of(*points)
        else:
            runs += _by_enumeration(points)
    return None


def _with_two_axes_joined(points: _Points) -> list[_Points]:
    """Where they occur only as `outer * inner.size + inner`."""
    for outer, inner in itertools.pairwise(points.axes):
        if all(part.terms.get(outer, 0) == part.terms.get(inner, 0) * inner.size for part in points.parts()):
            return [points.substituted({outer: Expression(), inner: position(inner.number, outer.size * inner.size)})]
    return []


def _cut_in_parts(points: _Points) -> list[_Points]:
    """For one condition or division. Those on a single axis come first, as that may let axes be joined."""
    edges = [(condition, 0) for condition in points.conditions]
    divisions = [atom for part in points.parts() for atom in part.terms if isinstance(atom, Division)]
    obstacles = [*edges, *sorted(((own.dividend, own.divisor) for own in divisions), key=lambda own: own[1])]
    obstacles = [(subject, divisor) for subject, divisor in obstacles if subject.is_affine]
    if not obstacles:
        return []
    subject, divisor = min(obstacles, key=lambda obstacle: len(obstacle[0].axes) > 1)
    axes = [axis for axis in points.axes if axis in subject.axes]
    box = Box(subject.constant, tuple(axis.size for axis in axes), tuple(subject.terms[axis] for axis in axes))
    split = _split_for_a_division(box, divisor) if divisor else split_at_edge(box, 0)
    axis = axes[split.axis]
    if split.into_rows:
        row = position(max(points.axes).number + 1, axis.size // split.at)
        return [points.substituted({axis: row * split.at + position(axis.number, split.at)})]
    halves = position(axis.number, split.at), position(axis.number, axis.size - split.at) + split.at
    return [points.substituted({axis: half}) for half in halves]


def _split_for_a_division(box: Box, divisor: int) -> Split:
    """Rows start where the quotient changes, unless the widest stride does not divide the divisor."""
    axis = max(range(len(box.sizes)), key=lambda own: abs(box.strides[own]))
    size, stride = box.sizes[axis], box.strides[axis]
    row = divisor // math.gcd(divisor, stride)
    is_aligned = (box.offset if stride > 0 else ~box.offset) % divisor < abs(stride)
    if size > 2 * row and size % row and (is_aligned or divisor % stride or len(box.sizes) > 1):
        return Split(axis, size // row * row, into_rows=False)
    return split_at_carry(box, divisor)


def _in_order(steps: Sequence[Step]) -> tuple[Step, ...]:
    """From the outermost, with those that go on from one another joined."""
    joined: list[Step] = []
    for size, place, address in sorted(steps, key=lambda step: -step[1]):
        if joined and joined[-1][1:] == (size * place, size * address):
            size *= joined.pop()[0]
        joined.append((size, place, address))
    return tuple(joined)


def _with_neighbours_joined(runs: list[Run]) -> list[Run]:
    """The points of a diagonal, say, which were cut off one by one."""
    runs = sorted(runs)
    if len(runs) < 2 or any(abs(run.address) >= 1 << 62 for run in runs):
        return runs
    shapes = list(dict.fromkeys(run.steps for run in runs))
    kinds = np.array([shapes.index(run.steps) for run in runs])
    joined = _compressed(np.array([run[:2] for run in runs]), kinds, shapes)
    places = (Box(0, tuple(step[0] for step in run.steps), tuple(step[1] for step in run.steps)) for run in joined)
    return [run._replace(steps=_in_order(run.steps)) for run in joined] if all(b.is_nested for b in places) else runs


def _by_enumeration(points: _Points) -> list[Run]:
    grid, shape = enumeration.grid_of(points.axes), [axis.size for axis in points.axes]
    is_active = np.broadcast_to(enumeration.holding(points.conditions, grid), shape)
    columns = [np.broadcast_to(own.evaluated(grid), shape)[is_active] for own in (points.place, points.address)]
    return _compressed(np.stack(columns, axis=1), np.zeros(len(columns[0]), dtype=int), [()])


def _compressed(starts: Array, kinds: Array, shapes: list[tuple[Step, ...]]) -> list[Run]:
    """Join evenly spaced runs of one shape, again and again. Each run's kind is the number of its shape."""
    while len(starts) > 1:
        found = _even_stretches(starts, kinds)
        if len(found) == len(starts):
            break
        numbers: dict[tuple[Step, ...], int] = {}
        new_kinds = []
        for first, length in found:
            places, addresses = (starts[first + 1] - starts[first]).tolist() if length > 1 else (0, 0)
            step = [(length, places, addresses)] if length > 1 else []
            new_kinds.append(numbers.setdefault((*step, *shapes[kinds[first]]), len(numbers)))
        starts, kinds, shapes = starts[[first for first, _ in found]], np.array(new_kinds), list(numbers)
    return [Run(place, address, shapes[kind]) for (place, address), kind in zip(starts.tolist(), kinds)]


def _even_stretches(starts: Array, kinds: Array) -> list[tuple[int, int]]:
    gaps, continues = np.diff(starts, axis=0), kinds[1:] == kinds[:-1]
    repeats = continues[1:] & (gaps[1:] == gaps[:-1]).all(axis=1)
    breaks = np.append(np.flatnonzero(~repeats), len(repeats))
    found, first = [], 0
    while first < len(starts):
        is_single = first == len(starts) - 1 or not continues[first]
        length = 1 if is_single else int(breaks[np.searchsorted(breaks, first)]) - first + 2
        found.append((first, length))
        first += length
    return found
