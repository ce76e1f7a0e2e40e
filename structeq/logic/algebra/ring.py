"""Sums and products of polynomials."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from fractions import Fraction

from structeq.ir import intervals
from structeq.ir.intervals import Interval
from structeq.logic.algebra.terms import (
    Args,
    Atom,
    Factor,
    Head,
    Heads,
    Monomial,
    Poly,
    Rational,
    Var,
    simplest,
    size_of,
)

ONE: Poly = {(): 1}

Domain = Sequence[tuple[float, float]]
"""The values that an integer can take, as inclusive ranges in rising order."""


def number(value: Rational) -> Poly:
    return {(): simplest(value)} if value else {}


def atom(head: Head, args: Args = (), exponent: Rational = 1) -> Poly:
    return {((head.id, args, exponent),): 1}


def as_number(poly: Poly) -> Rational | None:
    return poly.get((), 0) if len(poly) == (() in poly) else None


def as_factor(poly: Poly) -> Factor | None:
    """The power of one atom that the polynomial is, if it is one."""
    if len(poly) != 1:
        return None
    ((monomial, coefficient),) = poly.items()
    return monomial[0] if len(monomial) == 1 and coefficient == 1 else None


def accumulate(total: Poly, poly: Poly, scale: Rational = 1) -> Poly:
    for monomial, coefficient in poly.items():
        value = total.get(monomial, 0) + (coefficient if scale == 1 else coefficient * scale)
        if value:
            total[monomial] = value if type(value) is int else simplest(value)
        else:
            total.pop(monomial, None)
    return total


def add(*polys: Poly) -> Poly:
    total = dict(polys[0]) if polys else {}
    for poly in polys[1:]:
        accumulate(total, poly)
    return total


def subtract(left: Poly, right: Poly) -> Poly:
    return accumulate(dict(left), right, -1)


def scaled(poly: Poly, scale: Rational) -> Poly:
    return accumulate({}, poly, scale)


def without(monomial: Monomial, factor: Factor) -> Monomial:
    return tuple(other for other in monomial if other != factor)


class Ring(Heads):
    def __init__(self) -> None:
        super().__init__()
        self._products: dict[tuple[Monomial, Monomial], Poly] = {}
        self.domains: dict[int, Domain] = {}  # of the leaves whose ranges have gaps

    def domain_of(self, head: Head) -> Domain | None:
        return self.domains.get(head.payload if head.kind == "at" else head.id)

    def iota(self, var: Var) -> Poly:
        size = size_of(var)
        return atom(self.head("iota", None, [size], range=Interval(0, size - 1), is_integer=True), (var,))

    def multiply(self, left: Poly, right: Poly) -> Poly:
        self.spend(len(left) * len(right))
        total: Poly = {}
        for first, a in left.items():
            for second, b in right.items():
                if first and second:
                    product = self._products.get((first, second))
                    if product is None:
                        product = self._products[first, second] = self.product_of(first + second)
                else:
                    product = {first or second: 1}
                accumulate(total, product, a * b)
        return total

    def multiply_all(self, polys: Iterable[Poly]) -> Poly:
        total = ONE
        for poly in polys:
            total = self.multiply(total, poly)
        return total

    def product_of(self, factors: Iterable[Factor]) -> Poly:
        """The normal form of a product of atoms."""
        exponents: dict[Atom, Rational] = {}
        for index, args, exponent in factors:
            exponents[index, args] = exponents.get((index, args), 0) + exponent
        coefficient: Rational = self._merge_negations(exponents)
        kept, conditions, expansions = [], [], []
        for (index, args), exponent in exponents.items():
            head = self.heads[index]
            if head.kind in ("gt", "eq"):  # b * b = b
                conditions.append((index, args))
                continue
            if head.kind == "constant" and head.payload[0] == "root":  # p ** 1.5 = p * p ** 0.5
                coefficient *= Fraction(head.payload[1]) ** math.floor(exponent)
                exponent %= 1
            elif head.kind == "base" and exponent >= 1:  # base(p) = p
                expansions += [self.body(head, args)] * math.floor(exponent)
                exponent %= 1
            elif head.kind == "fn" and exponent >= 2 and (square := self.reduced_square(head, args)) is not None:
                expansions += [square] * (exponent // 2)
                exponent %= 2
            if exponent:
                kept.append((index, args, simplest(exponent)))
        self.spend(1 + len(exponents) // 2 + len(conditions) ** 2 // 4)
        for first, second in itertools.permutations(list(conditions), 2):
            implied = self.implied(first, True, second)
            if implied is False:
                return {}
            if implied and first in conditions and second in conditions:
                conditions.remove(second)
        monomial = tuple(sorted([*kept, *((index, args, 1) for index, args in conditions)]))
        product = {monomial: simplest(coefficient)}
        return self.multiply_all([product, *expansions]) if expansions else product

    def reduced_square(self, head: Head, args: Args) -> Poly | None:
        """What an identity puts in place of the square of a function."""
        raise NotImplementedError

    def content(self, poly: Poly, may_pull: Callable[[Head, Rational], bool]) -> Monomial:
        """The least power of each atom among the monomials."""
        rows = [{(index, args): exponent for index, args, exponent in monomial} for monomial in poly]
        atoms: dict[Atom, None] = {key: None for row in rows for key in row if not self.heads[key[0]].is_constant}
        least = ((*key, min(row.get(key, 0) for row in rows)) for key in atoms)
        return tuple(sorted(factor for factor in least if factor[2] and may_pull(self.heads[factor[0]], factor[2])))

    def divided(self, poly: Poly, monomial: Monomial) -> Poly:
        inverse = [(index, args, -exponent) for index, args, exponent in monomial]
        self.spend(len(poly))
        total: Poly = {}
        for term, coefficient in poly.items():
            accumulate(total, self.product_of([*term, *inverse]), coefficient)
        return total

    def leading(self, poly: Poly) -> list[tuple[Monomial, Rational]]:
        """The constant parts of the monomials that come first by a measure that ignores the names of indices."""

        def shape(monomial: Monomial) -> list[tuple[int, Rational]]:
            return sorted((index, exponent) for index, _, exponent in monomial if not self.heads[index].is_constant)

        least = min(map(shape, poly))
        leaders = ((m, coefficient) for m, coefficient in poly.items() if shape(m) == least)
        return list(dict.fromkeys((tuple(f for f in m if self.heads[f[0]].is_constant), c) for m, c in leaders))

    def _merge_negations(self, exponents: dict[Atom, Rational]) -> int:
        """base(p) ** k * base(-p) ** e = (-1) ** k * base(-p) ** (k + e), for an integer k."""
        sign = 1
        for (index, args), exponent in list(exponents.items()):
            negation = self.heads[index].negation
            if negation is not None and exponent.denominator == 1:
                body = scaled(self.body(self.heads[index], args), -1)
                other = (negation, self.close("base", None, [body])[1])
                if other != (index, args) and exponents.get(other, 0).denominator != 1:
                    exponents[other] += exponents.pop((index, args))
                    sign *= -1 if exponent % 2 else 1
        return sign

    def implied(self, known: Atom, truth: bool, other: Atom) -> bool | None:
        """The truth of one comparison, where that of another on the same subject decides it."""
        first, second = self.heads[known[0]], self.heads[other[0]]
        if known == other:
            return truth
        subject = first.payload[0]
        if second.payload[0] is not subject:
            return None
        held, wanted = _solutions(first), _solutions(second)
        if other[1] not in self._spellings(first, known[1]) and known[1] not in self._spellings(second, other[1]):
            if (
                subject.mirror is None
                or self.canonical_args(subject.id, tuple(known[1][i] for i in subject.mirror)) != other[1]
            ):
                return None
            wanted = wanted.negated()
        if not truth:
            return False if wanted.lies_in(held) else None
        if held.lies_in(wanted):
            return True
        below, above = (
            Interval(-math.inf, wanted.low, False, not wanted.open_low),
            Interval(wanted.high, math.inf, not wanted.open_high),
        )
        is_outside = (wanted.low > -math.inf and held.lies_in(below)) or (
            wanted.high < math.inf and held.lies_in(above)
        )
        return False if is_outside else None

    def _spellings(self, head: Head, args: Args) -> list[Args]:
        return [tuple(args[i] for i in order) for order in head.symmetries] or [args]

    def difference(self, condition: Head, args: Args) -> Poly:
        """The polynomial that a comparison tests against zero."""
        subject, threshold = condition.payload
        return subtract(self.body(subject, args), {(): threshold} if threshold else {})

    def conditions_in(self, polys: Iterable[Poly]) -> Iterator[Atom]:
        for poly in polys:
            for monomial in poly:
                yield from ((index, args) for index, args, _ in monomial if self.heads[index].kind in ("gt", "eq"))

    def assuming(self, poly: Poly, condition: Atom, truth: bool) -> Poly:
        self.spend(len(poly))
        total: Poly = {}
        for monomial, coefficient in poly.items():
            truths = [
                self.implied(condition, truth, (index, args)) if self.heads[index].kind in ("gt", "eq") else None
                for index, args, _ in monomial
            ]
            if False not in truths:
                accumulate(total, {tuple(f for f, known in zip(monomial, truths) if known is None): coefficient})
        return total

    def choose(self, condition: Poly, chosen: Poly, other: Poly) -> Poly:
        return add(other, self.multiply(condition, subtract(chosen, other)))

    def range_of(self, poly: Poly) -> Interval:
        total = intervals.point(0)
        for monomial, coefficient in poly.items():
            product = intervals.point(coefficient)
            for index, _, exponent in monomial:
                product = intervals.times(product, intervals.power(self.heads[index].range, exponent))
            total = intervals.plus(total, product)
        return total

    def has_integer_atoms(self, poly: Poly) -> bool:
        factors = (factor for monomial in poly for factor in monomial)
        return all(self.heads[index].is_integer and type(power) is int and power > 0 for index, _, power in factors)

    def is_integer(self, poly: Poly) -> bool:
        return all(coefficient.denominator == 1 for coefficient in poly.values()) and self.has_integer_atoms(poly)


def _solutions(condition: Head) -> Interval:
    threshold = condition.payload[1]
    return Interval(threshold, math.inf, open_low=True) if condition.kind == "gt" else Interval(threshold, threshold)
