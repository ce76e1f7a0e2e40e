"""Exact answers about index expressions at any size, from isl. Affine cases that need no solver do not import it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from structeq.errors import CaptureError, InternalError
from structeq.index import enumeration
from structeq.index.expressions import (
    NEVER,
    Atom,
    Axis,
    Bounds,
    Conditions,
    Expression,
    Lookup,
    all_of,
    axes_in,
    groups_of,
)

MAX_OPERATIONS = 50_000  # of isl's, for one question. They count work and not seconds, so answers repeat

Point = dict[Axis, int]


class Unsolved(CaptureError):
    def __init__(self) -> None:
        super().__init__("its offsets are too hard to solve for", fix="check the pair at smaller sizes, with --set")


@functools.cache
def _context() -> Any:
    import islpy

    return islpy.Context()


@contextmanager
def bounded_isl() -> Iterator[Any]:
    """A context of isl's for one question. Raises `Unsolved` if that takes too much work."""
    import islpy

    context = _context()
    context.reset_operations()
    context.set_max_operations(MAX_OPERATIONS)
    try:
        yield context
    except islpy.Error as error:
        raise Unsolved from error


class _System:
    """Linear constraints, with a variable for each axis and quotient. A table may give any value within its bounds."""

    def __init__(self, conditions: Conditions) -> None:
        self.variables: dict[object, int] = {}
        self._constraints: list[str] = []
        for condition in conditions:
            self._constraints.append(f"{self.written(condition)} >= 0")

    def written(self, expression: Expression) -> str:
        terms = (f" + {factor} * {self._written_atom(atom)}" for atom, factor in expression.terms.items())
        return f"({expression.constant}{''.join(terms)})"

    def _written_atom(self, atom: Atom) -> str:
        if isinstance(atom, Axis | Lookup):
            low, high = (0, atom.size - 1) if isinstance(atom, Axis) else atom.bounds
            name, is_new = self._variable(atom)
            if is_new:
                self._constraints.append(f"{low} <= {name} <= {high}")
            return name
        quotient, is_new = self._variable((atom.dividend, atom.divisor))
        remainder = f"({self.written(atom.dividend)} - {atom.divisor} * {quotient})"
        if is_new:
            self._constraints.append(f"0 <= {remainder} < {atom.divisor}")
        return remainder if atom.gives_remainder else quotient

    def _variable(self, key: object) -> tuple[str, bool]:
        is_new = key not in self.variables
        return f"v{self.variables.setdefault(key, len(self.variables))}", is_new

    def as_a_set(self, context: Any, last: str = "0") -> Any:
        """With one more coordinate, whose value is `last`."""
        import islpy

        names = ", ".join([*(f"v{number}" for number in self.variables.values()), "last"])
        constraints = " and ".join([*self._constraints, f"last = {last}"])
        return islpy.Set.read_from_str(context, f"{{ [{names}] : {constraints} }}")


def find_point(conditions: Conditions) -> Point | None:
    """A point at which all hold, or None if there is none. Where the answer rests on a table, it is `Unsolved`."""
    simplified = all_of(conditions)
    if simplified == (NEVER,):
        return None
    point = _sample(simplified) if simplified else {}
    if point is None or all(condition.at(point) >= 0 for condition in conditions):
        return point
    if any(condition.has_tables for condition in conditions):
        raise Unsolved
    raise InternalError(f"isl gave the point {point}, which does not meet {conditions}")


def _sample(conditions: Conditions) -> Point | None:
    import islpy

    system = _System(conditions)
    with bounded_isl() as context:
        sample = system.as_a_set(context).sample_point()
        if sample.is_void():
            return None
        axes = {key: number for key, number in system.variables.items() if isinstance(key, Axis)}
        return {axis: int(sample.get_coordinate_val(islpy.dim_type.set, k).to_str()) for axis, k in axes.items()}


def lowest_point(expression: Expression, conditions: Conditions, known: Point) -> Point:
    """Given one point at which the conditions hold, one where the expression is as low as isl can find."""
    low, high = expression.envelope[0], expression.at(known)
    middle = low  # which is often reached
    with suppress(Unsolved):
        while low < high:
            if (point := find_point((*conditions, -expression + middle))) is None:
                low = middle + 1
            else:
                known, high = point, expression.at(point)
            middle = (low + high) // 2
    return known


def where_least(expression: Expression, conditions: Conditions) -> Point:
    """The conditions must hold somewhere. What isl cannot solve is enumerated."""
    point: Point = {}
    for part, own in _in_groups(expression, all_of(conditions)):
        least, _ = extremes(part, own) or (0, 0)
        try:
            found = find_point((*own, -part + least))
        except Unsolved:
            axes = sorted(axes_in([part, *own]))
            holds = enumeration.holding((*own, -part + least), enumeration.grid_of(axes))
            found = dict(zip(axes, map(int, np.unravel_index(holds.argmax(), holds.shape))))
        assert found is not None
        point |= found
    return point


def _in_groups(expression: Expression, conditions: Conditions) -> Iterator[tuple[Expression, Conditions]]:
    for group in groups_of([expression], conditions):
        yield expression.with_terms(group.issuperset), tuple(own for own in conditions if own.axes <= group)


def extremes(expression: Expression, conditions: Conditions = ()) -> Bounds | None:
    """The least and the greatest value where the conditions hold, or None if they never do.

    Tables are enumerated, and so is what isl gives up on. Raises `TooManyPoints` if they are too large for that.
    """
    if expression.is_affine and not conditions:
        return expression.envelope
    conditions, low, high = all_of(conditions), expression.constant, expression.constant
    if conditions == (NEVER,):
        return None
    for part, own in _in_groups(expression, conditions):
        has_tables = any(each.has_tables for each in (part, *own))
        if (ends := _by_enumeration(part, own) if has_tables else _of_a_group(part, own)) is None:
            return None
        low, high = low + ends[0], high + ends[1]
    return low, high


def bounds_of(expression: Expression, conditions: Conditions = ()) -> Bounds | None:
    """The extremes, or else the envelope."""
    try:
        return extremes(expression, conditions)
    except enumeration.TooManyPoints:
        return expression.envelope


def is_never_negative(expression: Expression) -> bool:
    """False too where that cannot be shown."""
    return expression.envelope[0] >= 0 or (bounds_of(expression) or expression.envelope)[0] >= 0


def is_always_zero(expression: Expression) -> bool:
    """False too where that cannot be shown."""
    return expression.at({}) == 0 and bounds_of(expression) == (0, 0)


@functools.lru_cache(maxsize=1 << 12)
def _of_a_group(expression: Expression, conditions: Conditions) -> Bounds | None:
    if expression.is_affine and not conditions:
        return expression.envelope
    axes = axes_in([expression, *conditions])
    if len(axes) == 1 and all(each.is_affine for each in (expression, *conditions)):
        return _along_one_axis(expression, conditions, *axes)
    system = _System(conditions)
    value, last = system.written(expression), len(system.variables)
    try:
        with bounded_isl() as context:
            points = system.as_a_set(context, value)
            if points.is_empty():
                return None
            return int(points.dim_min_val(last).to_str()), int(points.dim_max_val(last).to_str())
    except Unsolved:
        return _by_enumeration(expression, conditions)


def _along_one_axis(expression: Expression, conditions: Conditions, axis: Axis) -> Bounds | None:
    first, last = 0, axis.size - 1
    for condition in conditions:
        if (factor := condition.terms[axis]) > 0:
            first = max(first, -(condition.constant // factor))
        else:
            last = min(last, condition.constant // -factor)
    ends = [expression.terms.get(axis, 0) * end + expression.constant for end in (first, last)]
    return (min(ends), max(ends)) if first <= last else None


def _by_enumeration(expression: Expression, conditions: Conditions) -> Bounds | None:
    low, high = expression.envelope
    grid = enumeration.grid_of(sorted(axes_in([expression, *conditions])))
    if max(-low, high) >= 1 << 63:  # too large for NumPy's integers
        terms = (Expression(0, {atom: 1}).evaluated(grid).astype(object) * k for atom, k in expression.terms.items())
        table = np.asarray(sum(terms, expression.constant))
    else:
        table = expression.evaluated(grid)
    values, holds = np.broadcast_arrays(table, enumeration.holding(conditions, grid))
    values = values[holds]
    return (int(values.min()), int(values.max())) if values.size else None
