"""Proving that one block is a multiple of another, inside a window whose edge is treated as unknown.

Any window is sound, so the search chooses it. A proved window is kept as a pattern, and every later layer of a model is
matched rather than proved. What the algebra proves counts only once a second opinion has not refuted it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Container, Hashable, Mapping
from typing import Any, NamedTuple

from structeq.logic.algebra import OutOfBudget, Poly
from structeq.logic.blocks import Block, Blocks, Ref, whole
from structeq.logic.budgets import BUDGETS
from structeq.logic.conditions import Conditions
from structeq.logic.domains import Domains
from structeq.logic.literals import Exact, exact
from structeq.logic.polynomials import Polynomials, Unknown
from structeq.logic.second_opinion import Claim, SecondOpinion
from structeq.runtime.patching import patched

_ONE = exact(1)


class Equation(NamedTuple):
    """`left = ratio * right`, wherever both are defined."""

    left: Ref
    ratio: Exact
    right: Ref


class Style(NamedTuple):
    """Choices between forms that are all right, of which either may be the one that works."""

    splits_maxima: bool = True
    keeps_equations: bool = False


class _Opened(NamedTuple):
    op: str
    attr: Any
    sizes: tuple[int, ...]
    inner: tuple[int, ...]
    edges: tuple[tuple[int, tuple[int, ...]], ...]  # each operand's place in the pattern, and its indices


class _Pattern(NamedTuple):
    """Blocks in an order in which each is first named by an earlier one. The roots come first."""

    entries: tuple[Unknown | _Opened, ...]
    ratio: Exact
    relations: Hashable  # between the unknowns
    uses_addresses: bool


class Lemmas:
    def __init__(self, polynomials: Polynomials, second_opinion: SecondOpinion) -> None:
        self._polynomials, self._second_opinion = polynomials, second_opinion
        self.algebra = polynomials.algebra
        self._patterns: dict[Any, list[_Pattern]] = {}
        self._last: Equation | None = None

    def vouches_for(self, equation: Equation) -> bool:
        """Whether it is the one that was proved or recalled last. Nobody else can make an equation count."""
        return equation is self._last

    def recall(self, left: Ref, right: Ref, scale: float = 1.0) -> Equation | None:
        """By a lemma of this shape. `scale` estimates the ratio, and if it is 1, the ratio must be."""
        if left[0] is right[0]:
            return None
        for pattern in self._patterns.get(_shape(left, right), ()):
            fits = pattern.ratio == _ONE if scale == 1.0 else math.isclose(pattern.ratio, scale, rel_tol=1e-6)
            if fits and self._matches(pattern, left[0], right[0]):
                self._last = Equation(left, pattern.ratio, right)
                return self._last
        return None

    def prove(self, left: Ref, right: Ref, scale: float, cuts: Container[Block], style: Style) -> Equation | None:
        """By algebra, on the blocks above `cuts`. Raises `OutOfBudget`."""
        ratio = _ratio(self._polynomials, left, right, scale, cuts, style)
        if ratio is None:
            return None
        claim = Claim.above(cuts, left, ratio, right, self._polynomials.unknown, self.algebra.ignore_kinks)
        claim = claim.with_addresses() if self.algebra.used_addresses else claim
        if not self._second_opinion.accepts(claim, functools.partial(_is_proved, style=style)):
            return None
        if left[0] is not right[0]:
            self._patterns.setdefault(_shape(left, right), []).insert(0, self._pattern(left, right, cuts, ratio))
        self._last = Equation(left, ratio, right)
        return self._last

    def _pattern(self, left: Ref, right: Ref, cuts: Container[Block], ratio: Exact) -> _Pattern:
        order, entries = [left[0], right[0]], list[Unknown | _Opened]()
        places = {block: place for place, block in enumerate(order)}
        for block in order:
            if block in cuts:
                entries.append(self._polynomials.unknown(block))
                continue
            for operand, _ in block.operands:
                if operand not in places:
                    places[operand] = len(order)
                    order.append(operand)
            edges = tuple((places[operand], args) for operand, args in block.operands)
            entries.append(_Opened(block.op, block.attr, block.sizes, block.inner, edges))
        uses_addresses = self.algebra.used_addresses
        relations = self._polynomials.relations([block for block in order if block in cuts], uses_addresses)
        return _Pattern(tuple(entries), ratio, relations, uses_addresses)

    def _matches(self, pattern: _Pattern, left: Block, right: Block) -> bool:
        bound = [left, right]
        for entry, block in zip(pattern.entries, bound):
            if isinstance(entry, Unknown):
                known = self._polynomials.unknown(block)
                if known != entry and (
                    known._replace(range=entry.range) != entry or not block.range.lies_in(entry.range)
                ):
                    return False
                continue
            op, attr, sizes, inner, edges = entry
            if (
                block.op != op
                or block.sizes != sizes
                or block.inner != inner
                or len(block.operands) != len(edges)
                or block.attr != attr
            ):
                return False
            for (place, args), (operand, own) in zip(edges, block.operands):
                if place == len(bound):
                    bound.append(operand)
                if bound[place] is not operand or args != own:
                    return False
        if pattern.relations is None:
            return True
        cuts = [block for entry, block in zip(pattern.entries, bound) if isinstance(entry, Unknown)]
        return self._polynomials.relations(cuts, pattern.uses_addresses) == pattern.relations


class Simplifier:
    """For conditions on integers alone: their truth, if it is the same for all of them, or else a simpler form."""

    def __init__(self, polynomials: Polynomials, second_opinion: SecondOpinion) -> None:
        self._polynomials, self._second_opinion, self._conditions = polynomials, second_opinion, Conditions()

    def __call__(self, blocks: Blocks, condition: Block) -> Ref | None:
        is_compound = condition.op in ("and", "or", "any") and not condition.varies
        simpler = self._conditions.simplest(blocks, condition) if is_compound else None
        if simpler is None and not (is_compound and self._conditions.covers(condition)):
            truth = self._polynomials.decide(condition)
            simpler = None if truth is None else blocks.number(int(truth))
        if simpler is None:
            return None
        ratio, right = (exact(0), blocks.one) if simpler == blocks.zero else (_ONE, simpler)
        waives_ties = self._polynomials.algebra.ignore_kinks
        claim = Claim.above((), whole(condition), ratio, right, self._polynomials.unknown, waives_ties)
        return simpler if self._second_opinion.accepts(claim, _is_decided) else None


def _ratio(
    polynomials: Polynomials, left: Ref, right: Ref, scale: float, cuts: Container[Block], style: Style
) -> Exact | None:
    terms, algebra = dict[Block, Poly](), polynomials.algebra
    with patched(algebra, keeps_equations=style.keeps_equations):
        polynomials.translate([left[0], right[0]], cuts, terms, style.splits_maxima)
        first, second = (polynomials.term(ref, (), terms) for ref in (left, right))
        if scale == 1.0:
            return _ONE if algebra.are_equal(first, second) else None
        return algebra.ratio(first, second, scale)


class _Afresh(Polynomials):
    """For a window that is part of no program."""

    def __init__(self, unknowns: Mapping[Block, Unknown], ignore_kinks: bool) -> None:
        super().__init__(Domains(), ignore_kinks)
        self._given = unknowns

    def unknown(self, block: Block) -> Unknown:
        return self._given.get(block) or super().unknown(block)


def _is_proved(claim: Claim, style: Style) -> bool:
    polynomials = _Afresh(claim.unknowns, claim.waives_ties)
    try:
        with polynomials.algebra.within(BUDGETS.lemma):
            ratio = _ratio(polynomials, claim.left, claim.right, float(claim.ratio), claim.unknowns, style)
    except OutOfBudget:
        return False
    return ratio == claim.ratio


def _is_decided(claim: Claim) -> bool:
    if claim.right[0].op != "const":
        return _is_proved(claim, Style())
    return _Afresh(claim.unknowns, claim.waives_ties).decide(claim.left[0]) == bool(claim.ratio.rational)


def _shape(left: Ref, right: Ref) -> tuple[Any, ...]:
    return tuple((block.op, args, block.sizes, block.inner, len(block.operands)) for block, args in (left, right))
