"""Exact answers about index expressions at any size: from a few boxes where those will do, and otherwise from isl.

isl is imported when it is first asked.
"""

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
    flat_position,
    groups_of,
)
from structeq.index.runs import Run, runs_within

MAX_OPERATIONS = 50_000  # of isl's, for one question. They count work and not seconds, so answers repeat
_CUTS_FOR_EACH_ATOM = 8  # that are tried before isl is asked for extremes

Point = dict[Axis, int]
Ends = tuple[Point, Point] | None  # where a value is least and greatest, unless there is no point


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


def extreme_points(expression: Expression, conditions: Conditions = ()) -> Ends:
    """Where the expression is least and greatest while the conditions hold, or None if they never do.

    Tables are enumerated, and so is what isl gives up on. Raises `TooManyPoints` if they are too large for that.
    """
    conditions, lowest, highest = all_of(conditions), Point(), Point()
    if conditions == (NEVER,):
        return None
    for group in groups_of([expression], conditions):
        part, own = expression.with_terms(group.issuperset), tuple(c for c in conditions if c.axes <= group)
        has_tables = any(each.has_tables for each in (part, *own))
        if (ends := (_with_tables if has_tables else _quasi_affine)(part, own)) is None:
            return None
        lowest, highest = lowest | ends[0], highest | ends[1]
    return lowest, highest


def extremes(expression: Expression, conditions: Conditions = ()) -> Bounds | None:
    """The values at those points."""
    if expression.is_affine and not conditions:
        return expression.envelope
    points = extreme_points(expression, conditions)
    return points and (expression.at(points[0]), expression.at(points[1]))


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
    are_axes_apart = len({axis.number for axis in expression.axes}) == len(expression.axes)
    return are_axes_apart and expression.at({}) == 0 and bounds_of(expression) == (0, 0)


@functools.lru_cache(maxsize=1 << 12)
def _quasi_affine(expression: Expression, conditions: Conditions) -> Ends:
    with suppress(Unsolved):
        return _by_boxes(expression, conditions)
    with suppress(Unsolved):
        return _by_isl(expression, conditions)
    return _by_enumeration(expression, conditions)


def _with_tables(expression: Expression, conditions: Conditions) -> Ends:
    if not enumeration.can_enumerate(axes_in([expression, *conditions])):
        with suppress(Unsolved):
            return _by_boxes(expression, conditions)
    return _by_enumeration(expression, conditions)


def _by_boxes(expression: Expression, conditions: Conditions) -> Ends:
    axes = sorted(axes_in([expression, *conditions]))
    place = flat_position([axis.number for axis in axes], [axis.size for axis in axes])
    max_cuts = _CUTS_FOR_EACH_ATOM * sum(own.length for own in (expression, *conditions))
    if (runs := runs_within(max_cuts, place, expression, conditions)) is None:
        raise Unsolved
    if not runs:
        return None
    least, greatest = (min(_corner(run, sign) for run in runs)[1] for sign in (1, -1))
    return _point_at(least, axes), _point_at(greatest, axes)


def _corner(run: Run, sign: int) -> tuple[int, int]:
    """The least of its addresses times the sign, and the first place that has it."""
    falling = [(size - 1, place, address) for size, place, address in run.steps if sign * address < 0]
    address = run.address + sum(last * step for last, _, step in falling)
    return sign * address, run.place + sum(last * step for last, step, _ in falling)


def _point_at(place: int, axes: list[Axis]) -> Point:
    point = {}
    for axis in reversed(axes):
        place, point[axis] = divmod(place, axis.size)
    return point


def _by_isl(expression: Expression, conditions: Conditions) -> Ends:
    if (point := find_point(conditions)) is None:
        return None
    system = _System(conditions)
    value, last, points = system.written(expression), len(system.variables), []
    for sign in (1, -1):
        with bounded_isl() as context:
            least = int(system.as_a_set(context, f"{sign} * {value}").dim_min_val(last).to_str())
        points.append(find_point((*conditions, -expression * sign + least)) if expression.terms else point)
    assert points[0] is not None and points[1] is not None
    return points[0], points[1]


def _by_enumeration(expression: Expression, conditions: Conditions) -> Ends:
    axes, (low, high) = sorted(axes_in([expression, *conditions])), expression.envelope
    grid, shape = enumeration.grid_of(axes), [axis.size for axis in axes]
    if max(-low, high) >= 1 << 63:  # too large for NumPy's integers
        terms = (Expression(0, {atom: 1}).evaluated(grid).astype(object) * k for atom, k in expression.terms.items())
        table = np.asarray(sum(terms))
    else:
        table = expression.evaluated(grid)
    places = np.flatnonzero(np.broadcast_to(enumeration.holding(conditions, grid), shape))
    if not len(places):
        return None
    values = np.broadcast_to(table, shape).reshape(-1)[places]
    return _point_at(int(places[values.argmin()]), axes), _point_at(int(places[values.argmax()]), axes)
