"""A sorting order is a bijection, and the values that it picks are the greatest first.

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
from structeq.logic.algebra.ring import ONE, add, as_factor, as_number, atom, number, scaled, subtract
from structeq.logic.algebra.sums import Sums
from structeq.logic.algebra.terms import Args, Head, Monomial, Poly, Var, size_of, variables_in

# ("argmax",), ("topk", k, largest, sorted) or ("argsort", descending, stable). A selection adds its k, or "median".
Ranking = tuple[Any, ...]

_STABLE_DESCENDING: Ranking = ("argsort", True, True)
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
        ranks = [rank for rank in self._ranks_in({monomial: 1}) if self._is_outermost(rank, monomial)]
        for rank, var in itertools.product(ranks, bound):
            other, terms = self.fresh(rank.length), None
            if self._permutes(rank, var):
                terms = self._reindexed(monomial, rank, var, other)
            elif self.is_thorough and not any(self._permutes(own, var) for own in ranks):
                terms = self._over_all_positions(monomial, rank, var, other)
            if terms is not None:
                return self.sum(terms, [other if own == var else own for own in bound])
        return super()._sum_monomial(monomial, bound, is_prepared)

    def _reindexed(self, monomial: Monomial, rank: Rank, var: Var, other: Var) -> Poly | None:
        """The terms of a sum over `var`, by `other`: sum_i f(order(i), i) = sum_j f(j, inverse(j)).

        A sum goes by index. Thoroughly, one with a threshold on the positions goes by position.
        """
        position = self.rank(rank) if rank.is_inverse else rank.position
        goes_by_position = self.is_thorough and self._has_a_threshold_on(position, monomial)
        if goes_by_position != rank.is_inverse:
            return None
        return self.replace_index({monomial: 1}, var, self.rank(rank.inverse._replace(position=self.iota(other))))

    def _has_a_threshold_on(self, position: Poly, monomial: Monomial) -> bool:
        for index, args, _ in monomial:
            subject = self.difference(self.heads[index], args) if self.heads[index].kind == "gt" else {}
            rest = {term: coefficient for term, coefficient in subject.items() if term not in position}
            if len(rest) < len(subject) and is_affine(self, rest):
                return True
        return False

    def _over_all_positions(self, monomial: Monomial, rank: Rank, var: Var, other: Var) -> Poly | None:
        """For an index that runs along a stretch of the positions, in either direction: all, with a mask."""
        if rank.is_inverse or not rank.is_a_permutation or var in variables_in([rank.score]):
            return None
        start = number(rank.position.get((), 0))
        for step in (1, -1):
            if rank.position == add(start, scaled(self.iota(var), step)) and self._is_in_range(rank):
                index = scaled(subtract(self.iota(other), start), step)
                beyond = self.is_positive(add(index, number(1 - size_of(var))))
                inside = subtract(self.is_positive(add(index, ONE)), beyond)
                return self.multiply(inside, self.replace_index({monomial: 1}, var, index))
        return None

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
                if (
                    is_an_index
                    and not self._ranks_a_mask(rank)
                    and self._is_in_range(ranked)
                    and self._is_in_range(rank)
                ):
                    return super().is_zero(subtract(self.rank(ranked), rank.position))
        return super().is_zero(poly)

    def _may_be_solved(self, subject: Head) -> bool:
        """Two slots may yet turn out to be of one ranking."""
        ranks = [self._as_rank({monomial: 1}) for monomial in subject.bodies[0]]
        are_slots = len(ranks) == 2 and all(rank and rank.is_inverse and self._ranks_a_mask(rank) for rank in ranks)
        return are_slots or super()._may_be_solved(subject)

    def _ranks_a_mask(self, rank: Rank) -> bool:
        """Its positions are slots, and sums are better taken over what fills them."""
        return all(self.heads[index].kind in ("gt", "eq") for monomial in rank.score for index, _, _ in monomial)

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
