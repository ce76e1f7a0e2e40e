"""Sorted values rise, a maximum bounds its terms, and so does a sum of terms that are never negative."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from structeq.logic.algebra.order import Order
from structeq.logic.algebra.ring import ONE, accumulate, as_factor, atom, number, scaled, subtract
from structeq.logic.algebra.terms import Args, Factor, Head, Poly, size_of, variables_in

_MAX_WITNESSES = 16


class Bounds(Order):
    def is_positive(self, poly: Poly) -> Poly:
        known = self._by_bounds("gt", poly) if self.is_thorough else None
        return super().is_positive(poly) if known is None else known

    def with_bounds_applied(self, poly: Poly) -> Poly:
        """To the comparisons outside all sums and functions."""
        known = {}
        for index, args in set(self.conditions_in([poly])):
            head = self.heads[index]
            if (truth := self._by_bounds(head.kind, self.difference(head, args))) is not None:
                known[index, args] = truth

        def replaced(factor: Factor) -> Poly:
            return known.get(factor[:2], {(factor,): 1})

        total: Poly = {}
        for monomial, coefficient in poly.items() if known else ():
            accumulate(total, self.multiply_all(map(replaced, monomial)), coefficient)
        return total if known else poly

    def _by_bounds(self, relation: str, poly: Poly) -> Poly | None:
        """The comparison of a polynomial with zero, if it has one sign."""
        if any(self.conditions_in([poly])):  # one may guard a division, and give it any value where the divisor is 0
            return None
        divisors = self.content(poly, lambda head, exponent: exponent < 0 and self._is_never_negative(head))
        numerator = self.divided(poly, divisors)  # of the same sign, wherever the polynomial is defined
        for gap, sign in itertools.product(self._gaps(numerator), (1, -1)):
            rest = subtract(scaled(numerator, sign), gap)
            if not super().is_positive(scaled(rest, -1)):
                is_zero = {} if super().is_positive(rest) == ONE else self.is_zero(poly)
                return is_zero if relation == "eq" else subtract(ONE, is_zero) if sign > 0 else {}
        return None

    def _is_never_negative(self, head: Head) -> bool:
        """Intervals do not show that for a maximum of magnitudes."""
        if head.range.low >= 0 or head.kind not in ("sup", "base"):
            return head.range.low >= 0
        (body,) = self.open(head, head.parameters)[0]
        if head.kind == "sup":
            return not super().is_positive(scaled(body, -1))
        return all(c > 0 and all(self._is_never_negative(self.heads[f[0]]) for f in m) for m, c in body.items())

    def _gaps(self, poly: Poly) -> Iterator[Poly]:
        """Differences that are never negative, and that the polynomial may be made of."""
        atoms = [(m[0], max(c, -c)) for m, c in poly.items() if len(m) == 1 and m[0][2] == 1]
        sorted_values = []
        for (index, args, _), size in atoms:
            head = self.heads[index]
            yield from (scaled(subtract(atom(head, args), low), size) for low in self._lower_bounds(head, args, poly))
            if head.kind == "at" and (found := self._as_sorted(self.heads[head.payload], self.open(head, args)[0])):
                sorted_values.append((scaled(atom(head, args), size), size, found[1]))
        for (high, size, first), (low, other, second) in itertools.permutations(sorted_values, 2):
            comes_first = self.range_of(subtract(second.position, first.position)).low >= 0
            are_in_range = self._is_in_range(first) and self._is_in_range(second)
            if size == other and comes_first and are_in_range and self._rank_alike(first, second):
                yield subtract(high, low)

    def _lower_bounds(self, head: Head, args: Args, poly: Poly) -> Iterator[Poly]:
        if head.kind == "sup" or (head.kind == "sum" and head.range.low >= 0):
            yield from self._terms_of(head, args, poly)
        if head.kind == "log" and (factor := as_factor(self.body(head, args))) and factor[2] == 1:
            lows = self._lower_bounds(self.heads[factor[0]], factor[1], poly)
            yield from (self.apply("log", low) for low in lows if self.range_of(low).is_positive)
        for item in self._items(head.id, args) if head.kind == "greatest" else ():
            yield item
            if (factor := as_factor(item)) and factor[2] == 1:
                yield from self._lower_bounds(self.heads[factor[0]], factor[1], poly)

    def _terms_of(self, reduction: Head, args: Args, poly: Poly) -> Iterator[Poly]:
        """Those at the indices, and the ranked indices, that the polynomial has."""
        (body,), bound = self.open(reduction, args)
        indices = [*map(self.iota, variables_in([poly])), *map(self.rank, self._ranks_in(poly)), number(0)]
        known = {*variables_in([poly])}
        choices = [
            [i for i in indices if self.range_of(i).high < size_of(var) and known.issuperset(variables_in([i]))]
            for var in bound
        ]
        for witnesses in itertools.islice(itertools.product(*choices), _MAX_WITNESSES):
            term = body
            for var, witness in zip(bound, witnesses):
                term = self.replace_index(term, var, witness)
            yield term
