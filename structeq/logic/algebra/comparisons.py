"""Comparisons, as polynomials in the atoms `[subject > c]` and `[subject == c]`. They are exact at kinks."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from fractions import Fraction

from structeq.ir import intervals
from structeq.logic.algebra.dependence import Dependences
from structeq.logic.algebra.functions import Functions, Unit
from structeq.logic.algebra.integer_sets import bounds_of, has_a_floor, is_affine
from structeq.logic.algebra.ring import ONE, Domain, add, as_number, atom, scaled, subtract
from structeq.logic.algebra.terms import Args, Head, Poly, Rational, simplest


class Comparisons(Functions):
    def __init__(self, ignore_kinks: bool = False) -> None:
        super().__init__()
        self.ignore_kinks = ignore_kinks
        self.ignored_a_kink = False
        self.keeps_equations = False  # of integers. That is no normal form, but is short for one that picks a case
        self.dependences = Dependences(self)

    def describe(self, head: Head) -> None:
        super().describe(head)
        if head.kind == "subject" and has_a_floor(self, head.bodies[0]) and is_affine(self, head.bodies[0]):
            head.range = bounds_of(self, head.bodies[0])

    def irreducible(self, function: Hashable, arguments: Sequence[Poly]) -> Poly:
        if function in ("gt", "eq"):
            return self._compare(arguments[0], str(function))
        return super().irreducible(function, arguments)

    def _compare(self, poly: Poly, relation: str) -> Poly:
        """The comparison of a canonical subject with a threshold."""
        varying = {monomial: coefficient for monomial, coefficient in poly.items() if monomial}
        if self.has_integer_atoms(varying):
            units = self._integer_units(varying)
        else:
            leaders = {m: c for m, c in varying.items() if not all(self.heads[f[0]].is_constant for f in m)}
            units = self.units("subject", varying, keep_sign=False, leaders=leaders)
            if rational := [unit for unit in units if () in unit.scale]:
                units = rational
            else:  # the irrational factor is positive
                return self.rewrite(relation, [self.divided(poly, next(iter(units[0].scale)))])
        unit, scale = units[0], as_number(units[0].scale)
        assert scale is not None
        twin = next((other for other in units[1:] if other.head is unit.head and other.scale == {(): -scale}), None)
        if twin and len(set(unit.args)) == len(unit.args):
            unit.head.mirror = tuple(unit.args.index(var) for var in twin.args)
        threshold = -Fraction(poly.get((), 0)) / scale
        if relation == "eq":
            return self.equals(unit.head, unit.args, threshold)
        return (
            self.exceeds(unit.head, unit.args, threshold)
            if scale > 0
            else self._is_below(unit.head, unit.args, threshold)
        )

    def _integer_units(self, poly: Poly) -> list[Unit]:
        """The subject of an integer comparison has coprime integer coefficients."""
        fractions = [Fraction(coefficient) for coefficient in poly.values()]
        scale = Fraction(math.gcd(*(f.numerator for f in fractions)), math.lcm(*(f.denominator for f in fractions)))
        signs = sorted({1 if coefficient > 0 else -1 for _, coefficient in self.leading(poly)})
        units = [Unit({(): s * scale}, *self.close("subject", None, [scaled(poly, s / scale)])) for s in signs]
        return sorted(units, key=lambda unit: (unit.head.id, unit.args))

    def _is_below(self, subject: Head, args: Args, threshold: Rational) -> Poly:
        if subject.is_integer:
            return subtract(ONE, self.exceeds(subject, args, math.ceil(threshold) - 1))
        return subtract(ONE, add(self.exceeds(subject, args, threshold), self.equals(subject, args, threshold)))

    def exceeds(self, subject: Head, args: Args, threshold: Rational) -> Poly:
        if subject.is_integer:
            threshold = math.floor(threshold)
            domain = self._domain(subject)
            if threshold < domain[0][0] or threshold >= domain[-1][1]:
                return ONE if threshold < domain[0][0] else {}
            threshold = int(max(min(high, threshold) for low, high in domain if low <= threshold))
        elif threshold == subject.range.low:
            return subtract(ONE, self.equals(subject, args, threshold))
        if subject.mirror and threshold < 0:  # of `i - j > -1` and `j - i > 0`, the second is canonical
            return self._is_below(subject, self._mirrored(subject, args), -threshold)
        return self._condition("gt", subject, args, threshold)

    def equals(self, subject: Head, args: Args, threshold: Rational) -> Poly:
        if subject.is_integer:
            if threshold.denominator != 1 or not subject.range.low <= threshold <= subject.range.high:
                return {}
            if not self._may_be_solved(subject):  # steps alone are a basis for the functions of one integer
                return subtract(self.exceeds(subject, args, threshold - 1), self.exceeds(subject, args, threshold))
        elif self.ignore_kinks and self.dependences.of(subject.bodies[0]).drivers:
            self.ignored_a_kink = True
            return {}
        if subject.mirror and threshold < 0:
            args, threshold = self._mirrored(subject, args), -threshold
        return self._condition("eq", subject, args, threshold)

    def _may_be_solved(self, subject: Head) -> bool:
        return self.keeps_equations or self.has_index(subject)

    def has_index(self, subject: Head) -> bool:
        return any(self.heads[index].kind == "iota" for monomial in subject.bodies[0] for index, _, _ in monomial)

    def _mirrored(self, subject: Head, args: Args) -> Args:
        assert subject.mirror is not None
        return self.canonical_args(subject.id, tuple(args[position] for position in subject.mirror))

    def _domain(self, subject: Head) -> Domain:
        (monomial, coefficient), *rest = subject.bodies[0].items()
        if not rest and len(monomial) == 1 and monomial[0][2] == 1 and coefficient == 1:
            return self.domain_of(self.heads[monomial[0][0]]) or [subject.range.ends]
        return [subject.range.ends]

    def _condition(self, kind: str, subject: Head, args: Args, threshold: Rational) -> Poly:
        symmetries = set(subject.symmetries)
        if kind == "eq" and subject.mirror and threshold == 0:
            symmetries = symmetries or {tuple(range(len(args)))}
            symmetries |= {tuple(subject.mirror[position] for position in order) for order in symmetries}
        head = self.head(
            kind,
            (subject, simplest(threshold)),
            range=intervals.UNIT,
            is_integer=True,
            symmetries=tuple(sorted(symmetries)),
            contains=subject.contains,
            depth=subject.depth,
        )
        return atom(head, self.canonical_args(head.id, args))
