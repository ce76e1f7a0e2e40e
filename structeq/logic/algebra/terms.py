"""The data of the normal form.

A polynomial maps monomials to rational coefficients. A monomial is a sorted tuple of factors
`(head, index arguments, exponent)`. A head is a closed function of its indices, interned up to renaming, so bound
names never escape and equal atoms are equal tuples. An index variable's only type is its size.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from structeq.ir.intervals import ANY, Interval
from structeq.logic.budgets import BUDGETS, Budget

Rational = int | Fraction
Var = int
Args = tuple[Var, ...]
Atom = tuple[int, Args]
Factor = tuple[int, Args, Rational]
Monomial = tuple[Factor, ...]
Poly = dict[Monomial, Rational]

_ORDINAL_BITS = 40


class OutOfBudget(Exception):
    def __init__(self, budget: Budget | None = None) -> None:
        """Without one, it is the lemma's steps that are used up."""
        self.budget = budget


def variable(size: int, ordinal: int) -> Var:
    return size << _ORDINAL_BITS | ordinal


def size_of(var: Var) -> int:
    return var >> _ORDINAL_BITS


def simplest(value: Rational) -> Rational:
    """Integers hash and multiply far faster than the fractions that equal them."""
    return value.numerator if value.denominator == 1 else value


def variables_in(polys: Iterable[Poly]) -> list[Var]:
    return list(dict.fromkeys(var for poly in polys for monomial in poly for _, args, _ in monomial for var in args))


@dataclass(eq=False, slots=True)
class Head:
    """
    | kind | the atom |
    | --- | --- |
    | `leaf`, `iota` | an unknown array; the value of an index |
    | `at` | a leaf at computed indices |
    | `constant` | a prime, under a fractional exponent; pi; the logarithm of a prime |
    | `base` | a polynomial that is divided by, or is under a root |
    | `exp`, `log`, `floor`, `fn` | a function of the bodies |
    | `subject` | what `gt` and `eq`, whose payload is (subject, threshold), compare |
    | `sum`, `sup` | a sum or maximum over the bound variables |
    | `rank` | the index at a position of a row's ranking, or the inverse of that |
    | `item`, `greatest` | a polynomial that is kept whole, and the greatest of several |
    """

    id: int
    kind: str
    payload: Any
    params: Args
    bound: Args = ()
    bodies: tuple[Poly, ...] = ()
    symmetries: tuple[tuple[int, ...], ...] = ()  # the permutations of the arguments that change nothing
    range: Interval = ANY
    is_integer: bool = False
    is_constant: bool = False
    contains: frozenset[int] = frozenset()
    depth: int = 0  # how many heads are nested in it
    mirror: tuple[int, ...] | None = None  # for a subject: the permutation of the arguments that negates it
    negation: int | None = None  # for a base: the base of the negated polynomial

    @property
    def parameters(self) -> Args:
        """A comparison has those of its subject."""
        return tuple((self.payload[0] if self.kind in ("gt", "eq") else self).params)

    @property
    def function(self) -> Any:
        """The name of the function, if the atom is one."""
        return self.payload if self.kind == "fn" else self.kind


class Heads:
    """The table of heads, and the canonical naming of their variables."""

    def __init__(self) -> None:
        self.heads: list[Head] = []
        self.budget = math.inf
        self.spent = 0  # steps, within all the budgets so far
        self._by_key: dict[Hashable, Head] = {}
        self._closed: dict[Hashable, tuple[Head, tuple[int, ...]]] = {}
        self._ordinals = itertools.count(1 << 10)

    def spend(self, work: int) -> None:
        self.budget -= work
        if self.budget < 0:
            raise OutOfBudget

    @contextmanager
    def within(self, budget: Budget) -> Iterator[None]:
        """Allow this many steps. Work that outgrows them, or Python's stack, raises `OutOfBudget`."""
        outer, self.budget = self.budget, budget.amount
        try:
            yield
        except RecursionError:
            raise OutOfBudget(BUDGETS.nesting) from None
        finally:
            self.spent += budget.amount - int(min(self.budget, budget.amount))
            self.budget = outer

    def fresh(self, size: int) -> Var:
        return variable(size, next(self._ordinals))

    def head(self, kind: str, payload: Hashable, sizes: Sequence[int] = (), **traits: Any) -> Head:
        """A head without a body."""
        key = (kind, payload, tuple(sizes))
        if key not in self._by_key:
            params = tuple(variable(size, ordinal) for ordinal, size in enumerate(sizes))
            self._by_key[key] = Head(len(self.heads), kind, payload, params, **traits)
            self.heads.append(self._by_key[key])
        return self._by_key[key]

    def heads_in(self, poly: Poly) -> list[Head]:
        """At any depth."""
        outer = {index for monomial in poly for index, _, _ in monomial}
        return [self.heads[index] for index in sorted(outer.union(*(self.heads[index].contains for index in outer)))]

    def canonical_args(self, head: int, args: Args) -> Args:
        symmetries = self.heads[head].symmetries
        return min(tuple(args[i] for i in order) for order in symmetries) if symmetries else args

    def rename_monomial(self, monomial: Monomial, names: Mapping[Var, Var]) -> Monomial:
        """`names` must be one-to-one, and cover every variable."""
        heads, factors = self.heads, []
        for head, args, exponent in monomial:
            args = tuple([names[var] for var in args])
            factors.append((head, self.canonical_args(head, args) if heads[head].symmetries else args, exponent))
        factors.sort()
        return tuple(factors)

    def rename(self, poly: Poly, names: Mapping[Var, Var]) -> Poly:
        self.spend(len(poly))
        return {self.rename_monomial(monomial, names): coefficient for monomial, coefficient in poly.items()}

    def open(self, head: Head, args: Args) -> tuple[list[Poly], list[Var]]:
        """The bodies at the given arguments, and the fresh variables that stand for the bound ones."""
        bound = [self.fresh(size_of(var)) for var in head.bound]
        names = dict(zip(head.params + head.bound, (*args, *bound)))
        return [self.rename(body, names) for body in head.bodies], bound

    def body(self, head: Head, args: Args) -> Poly:
        return self.open(head, args)[0][0]

    def close(
        self, kind: str, payload: Hashable, bodies: Sequence[Poly], bound: Sequence[Var] = ()
    ) -> tuple[Head, Args]:
        """The head that abstracts the bodies over their free variables, and those variables as its arguments."""
        names = variables_in(bodies)
        by_position = {var: variable(size_of(var), position) for position, var in enumerate(names)}
        renamed = [self.rename(body, by_position) for body in bodies]
        binders = frozenset(by_position[var] for var in bound)
        key = (kind, payload, binders, *(frozenset(body.items()) for body in renamed))
        if key not in self._closed:
            head, args = self._intern(kind, payload, renamed, list(by_position.values()), binders)
            self._closed[key] = head, tuple(var - variable(size_of(var), 0) for var in args)
        head, positions = self._closed[key]
        return head, self.canonical_args(head.id, tuple(names[position] for position in positions))

    def _intern(
        self, kind: str, payload: Hashable, bodies: list[Poly], names: list[Var], bound: frozenset[Var]
    ) -> tuple[Head, Args]:
        best: Any = None
        winners: list[Args] = []
        for order in self._orders(bodies, names, bound):
            canonical = {var: variable(size_of(var), ordinal) for ordinal, var in enumerate(order)}
            form = tuple(tuple(sorted(self.rename(body, canonical).items())) for body in bodies)
            if best is None or form < best:
                best, winners = form, [order]
            elif form == best:
                winners.append(order)
        count = len(names) - len(bound)
        args, key = winners[0][:count], (kind, payload, count, best)
        if key not in self._by_key:
            variables = tuple(variable(size_of(var), ordinal) for ordinal, var in enumerate(winners[0]))
            symmetries = {tuple(args.index(var) for var in order[:count]) for order in winners}
            head = Head(len(self.heads), kind, payload, variables[:count], variables[count:], tuple(map(dict, best)))
            head.symmetries = tuple(sorted(symmetries)) if len(symmetries) > 1 else ()
            inner = [self.heads[h] for h in {h for body in bodies for monomial in body for h, _, _ in monomial}]
            head.contains = frozenset(h.id for h in inner).union(*(h.contains for h in inner))
            head.depth = 1 + max((h.depth for h in inner), default=0)
            if head.depth > BUDGETS.nesting.amount:
                raise OutOfBudget(BUDGETS.nesting)
            self.heads.append(head)
            self._by_key[key] = head
            self.describe(head)
        return self._by_key[key], args

    def describe(self, head: Head) -> None:
        """Work out a new head's range, and whether it is an integer."""
        raise NotImplementedError

    def _orders(self, bodies: list[Poly], names: list[Var], bound: frozenset[Var]) -> Iterator[Args]:
        """The orders of the variables that colour refinement cannot tell apart, with the free ones first."""
        colours = {var: hash((var in bound, size_of(var))) for var in names}
        for _ in range(3):
            if len(set(colours.values())) == len(names):
                break
            seen: dict[Var, list[int]] = {var: [] for var in names}
            for position, body in enumerate(bodies):
                for monomial, coefficient in body.items():
                    marks = [self._mark(factor, colours) for factor in monomial]
                    context = hash((position, coefficient, *sorted(marks)))
                    for (head, args, _), mark in zip(monomial, marks):
                        for place, var in enumerate(args):
                            seen[var].append(hash((context, mark, 0 if self.heads[head].symmetries else place)))
            colours = {var: hash((colours[var], *sorted(seen[var]))) for var in names}

        def rank(var: Var) -> tuple[bool, int, int]:
            return var in bound, size_of(var), colours[var]

        classes = [list(group) for _, group in itertools.groupby(sorted(names, key=rank), rank)]
        if math.prod(math.factorial(len(group)) for group in classes) > BUDGETS.orders.amount:
            raise OutOfBudget(BUDGETS.orders)
        for choice in itertools.product(*map(itertools.permutations, classes)):
            yield tuple(itertools.chain.from_iterable(choice))

    def _mark(self, factor: Factor, colours: dict[Var, int]) -> int:
        head, args, exponent = factor
        marks = [colours[var] for var in args]
        return hash((head, exponent, *(sorted(marks) if self.heads[head].symmetries else marks)))
