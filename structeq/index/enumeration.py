"""The values of an expression at every point. This is for tables, of which nothing else can be known."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from structeq.errors import CaptureError
from structeq.index.expressions import Array, Atom, Axis, Conditions, Expression, envelope_of

MAX_ENUMERATED = 1 << 26


class TooManyPoints(CaptureError):
    def __init__(self, count: int) -> None:
        fix = "check the pair at smaller sizes, with --set"
        super().__init__(f"its offsets are not affine, and there are {count:,} of them", fix=fix)


def can_enumerate(axes: Iterable[Axis]) -> bool:
    return math.prod(axis.size for axis in axes) <= MAX_ENUMERATED


def check_count(count: int) -> None:
    if count > MAX_ENUMERATED:
        raise TooManyPoints(count)


def grid_of(atoms: Sequence[Atom]) -> dict[Any, Array]:
    """Each atom's values, along an axis of its own."""
    envelopes = list(map(envelope_of, atoms))
    check_count(math.prod(high - low + 1 for low, high in envelopes))
    return dict(zip(atoms, np.ix_(*(np.arange(low, high + 1) for low, high in envelopes))))


def holding(conditions: Conditions, values: dict[Any, Array]) -> Array:
    holds = np.array(True)
    for condition in conditions:
        holds = holds & (condition.evaluated(values) >= 0)
    return np.asarray(holds)


def shape_of(expressions: Iterable[Expression], rank: int) -> tuple[int, ...]:
    """Each axis is at its number. Where none is, the size is 1."""
    sizes = {axis.number: axis.size for expression in expressions for axis in expression.axes}
    return tuple(sizes.get(number, 1) for number in range(rank))


def table_of(expression: Expression, rank: int) -> Array:
    shape = shape_of([expression], rank)
    return expression.evaluated(grid_of(sorted(expression.axes))).reshape(shape)


def truth_table_of(conditions: Conditions, rank: int) -> Array:
    shape = shape_of(conditions, rank)
    axes = [Axis(number, size) for number, size in enumerate(shape) if size > 1]
    return holding(conditions, grid_of(axes)).reshape(shape)


def compact(table: Array) -> Array:
    """Without the axes along which it does not vary."""
    for axis in range(table.ndim):
        first = table.take([0], axis)
        table = first if (table == first).all() else table
    return table
