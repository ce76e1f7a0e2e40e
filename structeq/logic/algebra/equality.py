"""Deciding that two polynomials are equal."""

from __future__ import annotations

import math
from fractions import Fraction

from structeq.logic.algebra.ring import accumulate, subtract, without
from structeq.logic.algebra.sums import Sums
from structeq.logic.algebra.terms import Atom, Monomial, Poly, Rational
from structeq.logic.literals import Exact


class Algebra(Sums):
    def are_equal(self, left: Poly, right: Poly) -> bool:
        """True only if they are equal wherever both are defined."""
        difference = subtract(left, right)
        # Equations come first: once a denominator is multiplied out, `[d == 0] * d` must not count as zero.
        steps = (self._use_all_equations, self.partial_fractions, self._clear_denominators, self._equations_as_steps)
        for step in steps:
            difference = step(difference) if difference else difference
        return not difference

    def ratio(self, left: Poly, right: Poly, estimate: float) -> Exact | None:
        """The constant k with left = k * right, given roughly what it is."""

        def varying(monomial: Monomial) -> Monomial:
            return tuple(factor for factor in monomial if not self.heads[factor[0]].is_constant)

        by_shape = {varying(monomial): (monomial, coefficient) for monomial, coefficient in right.items()}
        for monomial, coefficient in left.items():
            if (match := by_shape.get(varying(monomial))) is not None:
                own, theirs = (tuple(f for f in m if self.heads[f[0]].is_constant) for m in (monomial, match[0]))
                ((symbols, value),) = self.divided({own: Fraction(coefficient) / match[1]}, theirs).items()
                constant = self.as_constant(symbols, value)
                if constant is not None and math.isclose(float(constant), estimate, rel_tol=1e-6):
                    return constant if self.are_equal(left, self.multiply({symbols: value}, right)) else None
        return None

    def _use_all_equations(self, poly: Poly) -> Poly:
        return self.use_equations(poly, solve_for_indices=True)

    def _clear_denominators(self, poly: Poly) -> Poly:
        """Multiply by each base that is divided by, the outermost first."""
        while poly:
            lowest: dict[Atom, Rational] = {}
            for monomial in poly:
                for index, args, exponent in monomial:
                    if exponent < 0 and self.heads[index].kind == "base":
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
