"""Integer expressions of the positions along some axes: sums, multiples, and `//` and `%` by constants.

Those are quasi-affine, and cost the same at any size. Any other function is a table that is looked up at some of them.
Integers are unbounded, and `//` rounds down. An expression that serves as a condition holds where it is not negative.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]
Bounds = tuple[int, int]  # inclusive


@dataclass(frozen=True, order=True)
class Axis:
    """The position along it, from 0. Axes that are used together have different numbers."""

    number: int
    size: int


@dataclass(frozen=True)
class Division:
    dividend: Expression
    divisor: int  # above 1
    gives_remainder: bool


class Lookup:
    """An element of a table, which has an index for each of its axes. No index leaves its axis."""

    def __init__(self, table: Array, indices: Sequence[Expression], bounds: Bounds | None = None) -> None:
        self.table, self.indices = table, tuple(indices)
        self.bounds = bounds or (int(table.min()), int(table.max()))

    def __hash__(self) -> int:
        return hash((self.indices, self.bounds, int(self.table.flat[0]), int(self.table.flat[-1])))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Lookup) or self.indices != other.indices:
            return False
        return self.table is other.table or np.array_equal(self.table, other.table)


Atom = Axis | Division | Lookup


class Expression:
    """`constant + sum(factor * atom)`. It is never changed."""

    def __init__(self, constant: int = 0, terms: Mapping[Atom, int] | None = None) -> None:
        self.constant = constant
        self.terms = {atom: factor for atom, factor in terms.items() if factor} if terms else {}

    def __repr__(self) -> str:
        return f"Expression({self.constant}, {self.terms})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expression) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.constant, frozenset(self.terms.items())))

    def __add__(self, other: Expression | int) -> Expression:
        if isinstance(other, int):
            return Expression(self.constant + other, self.terms)
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
        return Expression(self.constant + other.constant, terms)

    def __mul__(self, factor: int) -> Expression:
        return Expression(self.constant * factor, {atom: own * factor for atom, own in self.terms.items()})

    def __neg__(self) -> Expression:
        return self * -1

    def __sub__(self, other: Expression | int) -> Expression:
        return self + -other

    def __floordiv__(self, divisor: int) -> Expression:
        """By a positive number."""
        whole, rest = self._in_units_of(divisor)
        low, high = rest.envelope
        if low // divisor == high // divisor:
            return whole + low // divisor
        if (digits := rest._as_two_digits(divisor)) is not None:
            unit, upper, _ = digits
            return whole + upper // (divisor // unit)
        return whole + Expression(0, {Division(rest, divisor, gives_remainder=False): 1})

    def __mod__(self, divisor: int) -> Expression:
        """By a positive number."""
        _, rest = self._in_units_of(divisor)
        low, high = rest.envelope
        if low // divisor == high // divisor:
            return rest - low // divisor * divisor
        if (digits := rest._as_two_digits(divisor)) is not None:
            unit, upper, lower = digits
            return upper % (divisor // unit) * unit + lower
        return Expression(0, {Division(rest, divisor, gives_remainder=True): 1})

    def _in_units_of(self, unit: int) -> tuple[Expression, Expression]:
        """It is `unit * whole + rest`, where no factor of the rest is a multiple of the unit."""
        whole = {atom: factor // unit for atom, factor in self.terms.items() if factor % unit == 0}
        rest = {atom: factor for atom, factor in self.terms.items() if factor % unit}
        return Expression(self.constant // unit, whole), Expression(self.constant % unit, rest)

    def _as_two_digits(self, multiple: int) -> tuple[int, Expression, Expression] | None:
        """As `unit * upper + lower` with `0 <= lower < unit`, for the largest such unit that divides `multiple`."""
        unit = multiple
        for factor in sorted(map(abs, self.terms.values()), reverse=True):
            unit = math.gcd(unit, factor)
            if unit == 1:
                break
            upper, lower = self._in_units_of(unit)
            low, high = lower.envelope
            if low // unit == high // unit:
                return unit, upper + low // unit, lower - low // unit * unit
        return None

    def as_a_condition(self) -> Expression:
        """A simpler one, which is negative at the same places."""
        low, high = self.envelope
        if low >= 0 or high < 0:
            return ALWAYS if low >= 0 else NEVER
        if (digits := self._as_two_digits(0)) is not None:
            return digits[1].as_a_condition()
        (atom, sign), *others = self.terms.items()
        if others or not isinstance(atom, Division) or atom.gives_remainder:
            return self
        dividend = atom.dividend if sign > 0 else -atom.dividend + (atom.divisor - 1)
        return (dividend + self.constant * atom.divisor).as_a_condition()

    @functools.cached_property
    def envelope(self) -> Bounds:
        """No value lies outside this. For an affine expression, both ends are reached."""
        low = high = self.constant
        for atom, factor in self.terms.items():
            first, last = (factor * end for end in envelope_of(atom))
            low, high = low + min(first, last), high + max(first, last)
        return low, high

    @functools.cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset().union(*map(axes_of, self.terms))

    @functools.cached_property
    def is_affine(self) -> bool:
        return all(isinstance(atom, Axis) for atom in self.terms)

    @functools.cached_property
    def has_tables(self) -> bool:
        return any(isinstance(atom, Lookup) for part in self.parts() for atom in part.terms)

    @functools.cached_property
    def length(self) -> int:
        """How many atoms it has, if it is written out."""
        return sum(1 + sum(operand.length for operand in _operands_of(atom)) for atom in self.terms)

    def parts(self) -> Iterator[Expression]:
        """Itself, and all dividends and indices within it."""
        yield self
        for atom in self.terms:
            for operand in _operands_of(atom):
                yield from operand.parts()

    def with_terms(self, is_kept: Callable[[frozenset[Axis]], bool]) -> Expression:
        """The sum of some terms, chosen by their axes, without the constant."""
        return Expression(0, {atom: factor for atom, factor in self.terms.items() if is_kept(axes_of(atom))})

    def substituted(self, positions: Mapping[Axis, Expression]) -> Expression:
        """Each new position must stay within the axis that it replaces."""
        if self.axes.isdisjoint(positions):
            return self
        total = Expression(self.constant)
        for atom, factor in self.terms.items():
            if isinstance(atom, Axis):
                value = positions[atom] if atom in positions else Expression(0, {atom: 1})
            elif isinstance(atom, Division):
                dividend = atom.dividend.substituted(positions)
                value = dividend % atom.divisor if atom.gives_remainder else dividend // atom.divisor
            else:
                value = looked_up(atom.table, [index.substituted(positions) for index in atom.indices], atom.bounds)
            total += value * factor
        return total

    def at(self, point: Mapping[Axis, int]) -> int:
        """Axes that the point lacks are at 0."""
        return self.substituted({axis: Expression(point.get(axis, 0)) for axis in self.axes}).constant

    def evaluated(self, values: Mapping[Any, Array]) -> Array:
        """Given the values of its axes, or of other atoms, as arrays that broadcast. It is right modulo 2^64."""
        total = np.array(_in_64_bits(self.constant))
        for atom, factor in self.terms.items():
            if atom in values or isinstance(atom, Axis):
                value = values[atom]
            elif isinstance(atom, Division):
                divide = np.mod if atom.gives_remainder else np.floor_divide
                value = divide(atom.dividend.evaluated(values), atom.divisor)
            else:
                value = atom.table[tuple(index.evaluated(values) for index in atom.indices)]
            total = np.add(total, np.multiply(value, _in_64_bits(factor)))
        return np.asarray(total)


ALWAYS, NEVER = Expression(0), Expression(-1)

Conditions = tuple[Expression, ...]  # which must all hold


def position(number: int, size: int) -> Expression:
    return Expression(0, {Axis(number, size): 1}) if size > 1 else Expression()


def flat_position(numbers: Iterable[int], sizes: Iterable[int]) -> Expression:
    """In a contiguous tensor with these axes."""
    total = Expression()
    for number, size in zip(numbers, sizes):
        total = total * size + position(number, size)
    return total


def looked_up(table: Array, indices: Sequence[Expression], bounds: Bounds | None = None) -> Expression:
    varying = [index for index in indices if index.terms]
    if len(varying) < len(indices):
        table, bounds = table[tuple(slice(None) if index.terms else index.constant for index in indices)], None
    return Expression(0, {Lookup(table, varying, bounds): 1}) if varying else Expression(int(table))


def tabulated(table: Array, indices: Sequence[Expression]) -> Expression:
    """The table's element at the indices. It stays a table only along the axes where it is not affine."""
    total, rest = Expression(), list(indices)
    table = np.asarray(table, dtype=np.int64)
    is_small = max(-int(table.min()), int(table.max())) < 1 << 62  # so that no difference wraps
    for axis, size in enumerate(table.shape):
        first, step = table.take([0], axis), 0
        if size > 1 and is_small:
            step = int(table.take([1], axis).flat[0] - first.flat[0])
        steps = np.arange(size).reshape(-1, *[1] * (table.ndim - axis - 1)) * step
        if (table == first + steps).all():
            table, total, rest[axis] = first, total + indices[axis] * step, Expression()
    return total + looked_up(table, rest)


def envelope_of(atom: Atom) -> Bounds:
    if isinstance(atom, Axis):
        return 0, atom.size - 1
    if isinstance(atom, Lookup):
        return atom.bounds
    low, high = atom.dividend.envelope
    return (0, atom.divisor - 1) if atom.gives_remainder else (low // atom.divisor, high // atom.divisor)


def axes_of(atom: Atom) -> frozenset[Axis]:
    return frozenset([atom]) if isinstance(atom, Axis) else axes_in(_operands_of(atom))


def axes_in(expressions: Iterable[Expression]) -> frozenset[Axis]:
    return frozenset().union(*(expression.axes for expression in expressions))


def _operands_of(atom: Atom) -> tuple[Expression, ...]:
    if isinstance(atom, Axis):
        return ()
    return atom.indices if isinstance(atom, Lookup) else (atom.dividend,)


def _in_64_bits(number: int) -> np.int64:
    return np.int64((number + (1 << 63)) % (1 << 64) - (1 << 63))


# Conditions.


def all_of(conditions: Iterable[Expression]) -> Conditions:
    """Simplified. Of those that differ only in their constants, the strictest is kept."""
    strictest: dict[Expression, Expression] = {}
    for condition in map(Expression.as_a_condition, conditions):
        if condition == NEVER:
            return (NEVER,)
        subject = condition - condition.constant
        if condition.terms and condition.constant <= strictest.get(subject, condition).constant:
            strictest[subject] = condition
    return tuple(strictest.values())


def indicator(conditions: Conditions) -> Expression:
    """1 where they all hold, and 0 elsewhere."""
    if len(conditions) != 1:
        return indicator((_count(conditions) - len(conditions),))
    low, high = conditions[0].envelope
    return conditions[0] // max(-low, high + 1) + 1


def negation(conditions: Conditions) -> Conditions:
    if len(conditions) == 1:
        return all_of([-conditions[0] - 1])
    return all_of([-_count(conditions) + (len(conditions) - 1)])


def either(first: Conditions, second: Conditions) -> Conditions:
    return negation(all_of(negation(first) + negation(second)))


def _count(conditions: Conditions) -> Expression:
    return sum((indicator((condition,)) for condition in conditions), Expression())


def groups_of(sums: Iterable[Expression], conditions: Conditions = ()) -> list[frozenset[Axis]]:
    """The sets of axes that the terms of the sums, and the conditions, tie together. Each can be studied alone."""
    groups: list[frozenset[Axis]] = []
    ties = [*(axes_of(atom) for total in sums for atom in total.terms), *(own.axes for own in conditions)]
    for axes in filter(None, ties):
        groups = [group for group in groups if not group & axes] + [axes.union(*(g for g in groups if g & axes))]
    return sorted(groups, key=min)
