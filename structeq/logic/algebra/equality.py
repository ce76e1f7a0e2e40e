"""Deciding that two polynomials are equal."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable
from fractions import Fraction

from structeq.logic.algebra.congruence import vanishes_by_congruence
from structeq.logic.algebra.prefixes import Prefixes
from structeq.logic.algebra.residues import reads_bits, vanishes
from structeq.logic.algebra.ring import accumulate, subtract, without
from structeq.logic.algebra.templates import Templates
from structeq.logic.algebra.terms import Atom, Head, Monomial, OutOfBudget, Poly, Rational
from structeq.logic.budgets import BUDGETS
from structeq.logic.literals import Exact


def _is_a_base(head: Head) -> bool:
    return head.kind == "base"


class Algebra(Prefixes):
    def __init__(self, ignore_kinks: bool = False) -> None:
        super().__init__(ignore_kinks)
        self.templates = Templates(self)
        self.used_addresses = False  # of unknowns that are boxes of one array, in the last proof of an equality

    def are_equal(self, left: Poly, right: Poly) -> bool:
        """True only if they are equal wherever both are defined."""
        self.used_addresses = False
        difference = subtract(left, right)
        if self._is_formally_zero(difference):
            return True
        try:  # with steps of its own, so that a wider window still gets its turn
            with self.within(BUDGETS.indices):
                return self._vanishes_by_indices(difference) or self._vanishes_thoroughly(difference)
        except OutOfBudget:
            return False

    def _vanishes_thoroughly(self, poly: Poly) -> bool:
        heads = self.heads_in(poly)
        may_bound = any(head.kind == "sum" and head.range.low >= 0 for head in heads) and any(
            self.conditions_in([poly])
        )
        if not may_bound and not any(head.kind in ("iota", "sup", "greatest") for head in heads):
            return False
        if (bounded := self.with_bounds_applied(poly)) != poly and self._is_formally_zero(bounded):
            return True
        rebuilt = self.with_thresholds_alike(self.thoroughly(poly))
        if rebuilt == poly:
            return False
        return self._is_formally_zero(rebuilt) or self._vanishes_by_indices(self._use_all_equations(rebuilt))

    def _is_formally_zero(self, poly: Poly) -> bool:
        # Equations come first: once a denominator is multiplied out, `[d == 0] * d` must not count as zero.
        steps = (self._use_all_equations, self.partial_fractions, self._clear_denominators, self._equations_as_steps)
        for step in steps:
            poly = step(poly) if poly else poly
        return not poly

    def _vanishes_by_indices(self, poly: Poly) -> bool:
        """A denominator that may be zero stays: at the indices where it is, it would hide any difference."""
        heads = self.heads_in(poly)
        leaves = {head.payload if head.kind == "at" else head.id for head in heads}
        views = [self.templates.views[leaf] for leaf in leaves if leaf in self.templates.views]
        may_overlap = len({view.array for view in views}) < len(views) or not all(view.box.is_nested for view in views)
        if not may_overlap and not any(head.kind in ("iota", "at") for head in heads) and not reads_bits(self, poly):
            return False
        poly = self.partial_fractions(poly)
        by_indices = functools.partial(vanishes, self, self.templates)
        if not by_indices(poly) and not vanishes_by_congruence(self, poly, by_indices):
            cleared = self._clear_denominators(poly, lambda head: head.range.is_positive or head.range.is_negative)
            if cleared == poly or not by_indices(cleared):
                return False
        self.used_addresses = may_overlap
        return True

    def ratio(self, left: Poly, right: Poly, estimate: float) -> Exact | None:
        """The constant k with left = k * right, given roughly what it is."""

        def atoms(monomial: Monomial) -> Hashable:
            return tuple(factor for factor in monomial if not self.heads[factor[0]].is_constant)

        def kinds(monomial: Monomial) -> Hashable:
            """Sums over other stretches may yet add up alike."""
            return frozenset((self.heads[f[0]].kind, f[2]) for f in monomial if not self.heads[f[0]].is_constant)

        for shape in (atoms, kinds):
            by_shape = {shape(monomial): (monomial, coefficient) for monomial, coefficient in right.items()}
            for monomial, coefficient in left.items():
                if (match := by_shape.get(shape(monomial))) is None:
                    continue
                own, theirs = (tuple(f for f in m if self.heads[f[0]].is_constant) for m in (monomial, match[0]))
                ((symbols, value),) = self.divided({own: Fraction(coefficient) / match[1]}, theirs).items()
                constant = self.as_constant(symbols, value)
                if constant is not None and math.isclose(float(constant), estimate, rel_tol=1e-6):
                    return constant if self.are_equal(left, self.multiply({symbols: value}, right)) else None
        return None

    def _use_all_equations(self, poly: Poly) -> Poly:
        return self.use_equations(poly, solve_for_indices=True)

    def _clear_denominators(self, poly: Poly, may_clear: Callable[[Head], bool] = _is_a_base) -> Poly:
        """Multiply by each atom that is divided by, the outermost first."""
        while poly:
            lowest: dict[Atom, Rational] = {}
            for monomial in poly:
                for index, args, exponent in monomial:
                    if exponent < 0 and self.heads[index].kind in ("base", "sum") and may_clear(self.heads[index]):
                        lowest[index, args] = min(exponent, lowest.get((index, args), 0))
            if not lowest:
                break
            base = max(lowest)
            poly = self.divided(poly, ((*base, math.floor(lowest[base])),))
        return poly

    def _equations_as_steps(self, poly: Poly) -> Poly:
        """For integers, [p == c] = [p > c - 1] - [p > c]."""
        total: Poly = {}
        for monomial, coefficient in poly.items():
            result = {monomial: coefficient}
            for factor in monomial:
                head = self.heads[factor[0]]
                if head.kind == "eq" and head.payload[0].is_integer:
                    subject, threshold = head.payload
                    steps = subtract(*(self.exceeds(subject, factor[1], threshold - k) for k in (1, 0)))
                    holding = {without(m, factor): c for m, c in result.items() if factor in m}
                    result = accumulate(
                        self.multiply(holding, steps), {m: c for m, c in result.items() if factor not in m}
                    )
            accumulate(total, result)
        return total
