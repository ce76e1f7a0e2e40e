"""Showing that a value equals a given number only on a set of inputs of measure zero, which makes that a kink.

A real input *drives* a value if, with all other inputs fixed at almost any point, the value takes each number for
almost no choice of that input. The rules only ever trust an input that enters a sum or a product once: in
`x - x.clamp(-1, 1)` it enters twice, and the value is 0 on a whole region.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from structeq.ir.intervals import Interval
from structeq.ir.primitives import NOWHERE_CONSTANT
from structeq.logic.algebra.terms import Args, Head, Heads, Monomial, Poly


class Dependence(NamedTuple):
    """Each box of a real input is a mask of bits. The masks of boxes that overlap have a bit in common."""

    sources: int = 0  # all that the value may depend on
    drivers: Mapping[int, frozenset[int]] = {}  # each with the indices along which elements share none of its elements
    is_nonzero: bool = False  # almost everywhere

    def renamed(self, names: Sequence[int] | Mapping[int, int]) -> Dependence:
        drivers = {bits: frozenset(names[index] for index in apart) for bits, apart in self.drivers.items()}
        return self._replace(drivers=drivers)

    def within(self, bounds: Interval) -> Dependence:
        return self._replace(is_nonzero=self.is_nonzero or bounds.is_positive or bounds.is_negative)


def _driven(sources: int, drivers: Mapping[int, frozenset[int]]) -> Dependence:
    return Dependence(sources, drivers, bool(drivers))


def of_any_function(parts: Sequence[Dependence]) -> Dependence:
    return Dependence(functools.reduce(operator.or_, (part.sources for part in parts), 0))


def of_nowhere_constant(part: Dependence) -> Dependence:
    return _driven(part.sources, part.drivers)


def of_sum(parts: Sequence[Dependence]) -> Dependence:
    if len(parts) == 1:
        return parts[0]
    seen = repeated = 0
    for part in parts:
        repeated |= seen & part.sources
        seen |= part.sources
    return _driven(seen, {bits: apart for part in parts for bits, apart in part.drivers.items() if not bits & repeated})


def of_product(parts: Sequence[Dependence]) -> Dependence:
    if all(part.is_nonzero for part in parts):
        return of_sum(parts)._replace(is_nonzero=True)
    return of_any_function(parts)


def of_choice(options: Sequence[Dependence], conditions: Sequence[Dependence] = ()) -> Dependence:
    """For a value that is always one of the options, or of their elements."""
    drivers = {
        bits: frozenset[int]() for bits in options[0].drivers if all(bits in option.drivers for option in options)
    }
    sources = of_any_function([*options, *conditions]).sources
    return Dependence(sources, drivers, all(option.is_nonzero for option in options))


def of_reduction(term: Dependence, bound: Collection[int]) -> Dependence:
    """Terms cannot cancel each other if each has elements of its own."""
    indices = frozenset(bound)
    return _driven(term.sources, {bits: apart - indices for bits, apart in term.drivers.items() if indices <= apart})


class Dependences:
    """Of polynomials, given those of their leaves."""

    def __init__(self, heads: Heads) -> None:
        self._heads = heads.heads
        self.known: dict[int, Dependence] = {}  # by head, over the positions of its arguments

    def of(self, poly: Poly) -> Dependence:
        return of_sum([self._of_monomial(monomial) for monomial in poly])

    def _of_monomial(self, monomial: Monomial) -> Dependence:
        return of_product([self._of_atom(self._heads[index], args) for index, args, _ in monomial])

    def _of_atom(self, head: Head, args: Args) -> Dependence:
        if head.id not in self.known:
            positions = {var: position for position, var in enumerate(head.params)}
            self.known[head.id] = self._describe(head).renamed(positions).within(head.range)
        return self.known[head.id].renamed(args)

    def _describe(self, head: Head) -> Dependence:
        kind = head.kind
        parts = [self.of(body) for body in (head.payload[0] if kind in ("gt", "eq") else head).bodies]
        if kind == "at":
            return of_choice([self.known.get(head.payload, Dependence())], parts)
        if kind == "sum":
            return of_reduction(parts[0], head.bound)
        if kind == "sup":
            return of_choice(parts)
        if kind == "base":
            return parts[0]
        if (head.payload if kind == "fn" else kind) in NOWHERE_CONSTANT:
            return of_nowhere_constant(parts[0])
        return of_any_function(parts)
