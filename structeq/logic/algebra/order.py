"""A sorting order is a bijection, sorted values rise, and a maximum bounds its terms and is attained.

Which of several equal values an unstable ranking puts first is unknown, so each kind of ranking is an atom of its own.
The values that they pick are the same.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from structeq.ir.intervals import Interval
from structeq.logic.algebra.integer_sets import is_affine
from structeq.logic.algebra.ring import ONE, as_factor, as_number, atom, number, scaled, subtract
from structeq.logic.algebra.sums import Sums
from structeq.logic.algebra.terms import Args, Head, Monomial, Poly, Var, size_of, variables_in

# ("argmax",), ("topk", k, largest, sorted) or ("argsort", descending, stable). `kthvalue` adds its k to the last.
Ranking = tuple[Any, ...]

_STABLE_DESCENDING: Ranking = ("argsort", True, True)
_MAX_WITNESSES = 16
_MAX_CASES = 3  # values, for the greatest of them to be split into cases


def is_descending(ranking: Ranking) -> bool:
    return ranking[0] == "argmax" or bool(ranking[2 if ranking[0] == "topk" else 1])


class Rank(NamedTuple):
    """The index `var` that comes at `position` in the ranking of `score`. The inverse gives an index's position."""

    ranking: Ranking
    is_inverse: bool
    position: Poly
    score: Poly
    var: Var

    @property
    def length(self) -> int:
        return int(self.ranking[1]) if self.ranking[0] == "topk" else size_of(self.var)

    @property
    def is_a_permutation(self) -> bool:
        return self.length == size_of(self.var)

    @property
    def inverse(self) -> Rank:
        return self._replace(is_inverse=not self.is_inverse)


class Order(Sums):
    def describe(self, head: Head) -> None:
        if head.kind == "rank":
            head.range, head.is_integer = Interval(0, size_of(head.bound[0]) - 1), True
        else:
            super().describe(head)

    def rank(self, rank: Rank) -> Poly:
        if rank.ranking == ("argmax",):  # the first of equals
            rank = rank._replace(ranking=_STABLE_DESCENDING)
        elif rank.ranking == ("argsort", False, True):
            rank = rank._replace(ranking=_STABLE_DESCENDING, score=scaled(rank.score, -1))
        return self.by_cases(lambda position: self._rank_at(rank._replace(position=position)), rank.position)

    def _rank_at(self, rank: Rank) -> Poly:
        inner = self._as_rank(rank.position)
        if inner and self._rank_alike(inner, rank.inverse) and self._is_in_range(inner):
            return inner.position
        if (undone := self._permutation_that_is_sorted(rank)) is not None:
            return self.rank((undone if rank.is_inverse else undone.inverse)._replace(position=rank.position))
        bodies = [rank.position, rank.score, self.iota(rank.var)]
        return atom(*self.close("rank", (rank.ranking, rank.is_inverse), bodies, [rank.var]))

    def _permutation_that_is_sorted(self, rank: Rank) -> Rank | None:
        """Sorting a permutation in rising order gives its inverse."""
        inner = self._as_rank(scaled(rank.score, -1) if is_descending(rank.ranking) else rank.score)
        if inner is None or rank.ranking[0] != "argsort" or not self._permutes(inner, rank.var):
            return None
        return inner

    def _permutes(self, rank: Rank, var: Var) -> bool:
        """Whether it takes each value of the index once, as the index does."""
        return (
            rank.is_a_permutation
            and rank.position == self.iota(var)
            and size_of(var) == rank.length
            and var not in variables_in([rank.score])
        )

    def _as_rank(self, poly: Poly) -> Rank | None:
        factor = as_factor(poly)
        if factor is None or factor[2] != 1 or self.heads[factor[0]].kind != "rank":
            return None
        return self._opened(self.heads[factor[0]], factor[1])

    def _opened(self, head: Head, args: Args) -> Rank:
        (position, score, _), (var,) = self.open(head, args)
        ranking, is_inverse = head.payload
        return Rank(ranking, is_inverse, position, score, var)

    def _rank_alike(self, first: Rank, second: Rank) -> bool:
        """Whether they differ in their positions at most."""
        if first[:2] != second[:2] or size_of(first.var) != size_of(second.var):
            return False
        names = {var: var for var in variables_in([second.score])} | {second.var: first.var}
        return first.score == self.rename(second.score, names)

    def _is_in_range(self, rank: Rank) -> bool:
        return self.range_of(rank.position).lies_in(Interval(0, rank.length - 1))

    def rebuilt(self, head: Head, args: Args, changed: Callable[[Poly], Poly]) -> Poly:
        if head.kind != "rank":
            return super().rebuilt(head, args, changed)
        rank = self._opened(head, args)
        return self.rank(rank._replace(position=changed(rank.position), score=changed(rank.score)))

    # A sorting order is a bijection.

    def _sum_monomial(self, monomial: Monomial, bound: list[Var], is_prepared: bool) -> Poly:
        """sum_i f(order(i), i) = sum_j f(j, inverse(j))."""
        for rank, var in itertools.product(list(self._ranks_in({monomial: 1})), bound):
            if not rank.is_inverse and self._permutes(rank, var) and self._is_outermost(rank, monomial):
                other = self.fresh(size_of(var))
                position = self.rank(rank.inverse._replace(position=self.iota(other)))
                reindexed = self.replace_index({monomial: 1}, var, position)
                return self.sum(reindexed, [other if own == var else own for own in bound])
        return super()._sum_monomial(monomial, bound, is_prepared)

    def _ranks_in(self, poly: Poly) -> Iterator[Rank]:
        for index, args in sorted({factor[:2] for monomial in poly for factor in monomial}):
            head = self.heads[index]
            if head.kind == "rank":
                yield self._opened(head, args)
            if any(self.heads[inner].kind == "rank" for inner in head.contains):
                for body in [self.difference(head, args)] if head.kind in ("gt", "eq") else self.open(head, args)[0]:
                    yield from self._ranks_in(body)

    def _is_outermost(self, rank: Rank, monomial: Monomial) -> bool:
        """A ranking of a row that an inner sum runs over is another permutation in each of its terms."""
        return set(variables_in([rank.score])) <= {rank.var, *variables_in([{monomial: 1}])}

    def is_zero(self, poly: Poly) -> Poly:
        """Two positions hold one index only if they are one, and `inverse(j) == i` says that `order(i) == j`."""
        if len(poly) == 2 and sum(poly.values()) == 0:
            first, second = (self._as_rank({monomial: 1}) for monomial in poly)
            if first and second and self._rank_alike(first, second) and all(map(self._is_in_range, (first, second))):
                return self.is_zero(subtract(first.position, second.position))
        for monomial, coefficient in poly.items():
            if (rank := self._as_rank({monomial: 1})) and rank.is_inverse and abs(coefficient) == 1:
                ranked = rank.inverse._replace(position=subtract({monomial: 1}, scaled(poly, coefficient)))
                is_an_index = is_affine(self, ranked.position) and self.is_integer(ranked.position)
                if is_an_index and self._is_in_range(ranked) and self._is_in_range(rank):
                    return super().is_zero(subtract(self.rank(ranked), rank.position))
        return super().is_zero(poly)

    # Sorted values.

    def _element(self, leaf: Head, indices: Sequence[Poly]) -> Poly:
        """The k-th greatest value has one form, whichever ranking found it. The first is the maximum."""
        found = self._as_sorted(leaf, indices) if self.is_thorough else None
        if found is None:
            return super()._element(leaf, indices)
        axis, rank = found
        if (position := as_number(rank.position)) in (0, rank.length - 1):
            sign = 1 if position == 0 else -1
            return scaled(self.sup(scaled(rank.score, sign), [rank.var]), sign)
        return super()._element(leaf, [*indices[:axis], self.rank(rank), *indices[axis + 1 :]])

    def _as_sorted(self, leaf: Head, indices: Sequence[Poly]) -> tuple[int, Rank] | None:
        """If an element is picked by the ranking of its own row: that axis, and its rank in falling order."""
        for axis, rank in enumerate(map(self._as_rank, indices)):
            if rank is None or rank.is_inverse or len(rank.score) != 1:
                continue
            if rank.ranking[0] == "topk" and not rank.ranking[3] and rank.length > 1:  # in no order
                continue
            row = super()._element(leaf, [*indices[:axis], self.iota(rank.var), *indices[axis + 1 :]])
            if row.keys() == rank.score.keys():
                (scale,) = rank.score.values()
                from_the_end = subtract(number(size_of(rank.var) - 1), rank.position)
                position = rank.position if is_descending(rank.ranking) == (scale > 0) else from_the_end
                return axis, Rank(_STABLE_DESCENDING, False, position, row, rank.var)
        return None

    def greatest(self, polys: Sequence[Poly]) -> Poly:
        if self.is_thorough and len(polys) <= _MAX_CASES:
            return functools.reduce(functools.partial(self.apply, "maximum"), polys)
        return super().greatest(polys)

    def is_positive(self, poly: Poly) -> Poly:
        for gap in self._gaps(poly) if self.is_thorough else ():
            for sign in (1, -1):
                rest = self.range_of(subtract(scaled(poly, sign), gap))
                if rest.low >= 0:
                    return {} if sign < 0 else ONE if rest.is_positive else subtract(ONE, self.is_zero(poly))
        return super().is_positive(poly)

    def _gaps(self, poly: Poly) -> Iterator[Poly]:
        """Differences that are never negative, and that the polynomial may be made of."""
        atoms = [(m[0], max(c, -c)) for m, c in poly.items() if len(m) == 1 and m[0][2] == 1]
        sorted_values = []
        for (index, args, _), size in atoms:
            head = self.heads[index]
            if head.kind == "sup":
                yield from (scaled(subtract(atom(head, args), term), size) for term in self._terms_of(head, args, poly))
            elif head.kind == "at" and (found := self._as_sorted(self.heads[head.payload], self.open(head, args)[0])):
                sorted_values.append((scaled(atom(head, args), size), size, found[1]))
        for (high, size, first), (low, other, second) in itertools.permutations(sorted_values, 2):
            comes_first = self.range_of(subtract(second.position, first.position)).low >= 0
            are_in_range = self._is_in_range(first) and self._is_in_range(second)
            if size == other and comes_first and are_in_range and self._rank_alike(first, second):
                yield subtract(high, low)

    def _terms_of(self, maximum: Head, args: Args, poly: Poly) -> Iterator[Poly]:
        """Those at the indices, and the ranked indices, that the polynomial has."""
        (body,), bound = self.open(maximum, args)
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
