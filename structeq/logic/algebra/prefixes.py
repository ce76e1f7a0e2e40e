"""Every sum over a stretch of an axis, in terms of its suffix sums.

That gives `exp(x[j + 1 : i + 1].sum())` and `exp(c[i]) / exp(c[j])`, for `c = x.cumsum(0)`, one form where `i >= j`.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from structeq.logic.algebra.bounds import Bounds
from structeq.logic.algebra.integer_sets import is_affine_condition
from structeq.logic.algebra.ring import ONE, accumulate, add, as_number, number, scaled, subtract, without
from structeq.logic.algebra.terms import Factor, Monomial, Poly, Var, size_of, variables_in

_MAX_SHIFT = 4  # of a threshold, for the positions in between to be taken one by one


class _Threshold(NamedTuple):
    """A condition that says `var > value`, or the opposite."""

    var: Var
    value: Poly
    is_negated: bool


class Prefixes(Bounds):
    def _sum_monomial(self, monomial: Monomial, bound: list[Var], is_prepared: bool) -> Poly:
        found = {f: t for f in monomial if self.is_thorough and (t := self._threshold_on_one_of(bound, f))}
        if not found:
            return super()._sum_monomial(monomial, bound, is_prepared)
        var = max(threshold.var for threshold in found.values())
        rest, suffixes = monomial, [(ONE, number(-1))]  # each with its weight, and the index after which it starts
        for factor, threshold in found.items():
            if threshold.var == var:
                rest, above = without(rest, factor), self._also_above(suffixes, threshold.value)
                suffixes = suffixes + [(scaled(w, -1), start) for w, start in above] if threshold.is_negated else above
        total: Poly = {}
        for weight, start in suffixes:
            for term, coefficient in self.multiply({rest: 1}, self._step(var, start)).items():
                accumulate(total, self.multiply(weight, super()._sum_monomial(term, bound, is_prepared)), coefficient)
        return total

    def _also_above(self, suffixes: list[tuple[Poly, Poly]], value: Poly) -> list[tuple[Poly, Poly]]:
        """[v > a] * [v > b] = [v > max(a, b)]."""
        cases = []
        for weight, start in suffixes:
            is_later = {} if start == number(-1) else self.multiply(weight, self.is_positive(subtract(start, value)))
            cases += [(is_later, start), (subtract(weight, is_later), value)]
        return [case for case in cases if case[0]]

    def _threshold_on_one_of(self, bound: Collection[Var], condition: Factor) -> _Threshold | None:
        own = {var for var in condition[1] if var in bound} if self.heads[condition[0]].kind == "gt" else set()
        if len(own) != 1 or not is_affine_condition(self, condition):
            return None
        (var,), difference = own, self.difference(self.heads[condition[0]], condition[1])
        (index,) = self.iota(var)
        sign, rest = difference.get(index), {m: c for m, c in difference.items() if m != index}
        if sign not in (1, -1) or var in variables_in([rest]) or not self.is_integer(rest):
            return None
        return _Threshold(var, scaled(rest, -1), False) if sign == 1 else _Threshold(var, subtract(rest, ONE), True)

    def _step(self, var: Var, value: Poly) -> Poly:
        """[v > t + 2] = [v > t] - [v == t + 1] - [v == t + 2], so that thresholds that are nearly equal meet."""
        shift = int(value.get((), 0))
        if as_number(value) is not None:
            shift = min(shift + 1, shift + 1 - size_of(var), key=abs)
        shift = shift if abs(shift) <= _MAX_SHIFT else 0
        gap = add(self.iota(var), scaled(value, -1), number(shift))
        between = (self.is_zero(subtract(gap, number(k + 1))) for k in range(min(shift, 0), max(shift, 0)))
        return accumulate(dict(self.is_positive(gap)), add(*between), -1 if shift > 0 else 1)

    def with_thresholds_alike(self, poly: Poly) -> Poly:
        """The same for the conditions outside all sums, which leaves equations where two masks differ."""
        total: Poly = {}
        for monomial, coefficient in poly.items():
            factors = []
            for factor in monomial:
                threshold = self._threshold_on_one_of(sorted(factor[1])[-1:], factor)
                step: Poly = {(factor,): 1} if threshold is None else self._step(threshold.var, threshold.value)
                factors.append(subtract(ONE, step) if threshold and threshold.is_negated else step)
            accumulate(total, self.multiply_all(factors), coefficient)
        return total
