"""Proving two blocks equal inside a small window, whose edge is treated as unknown.

A proved window is kept as a pattern, so every later layer of a model is matched rather than proved.
"""

from __future__ import annotations

import collections
import heapq
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from structeq.logic.algebra import OutOfBudget, Poly
from structeq.logic.blocks import BOOLEAN, REAL, UNINTERPRETED, Block, Ref
from structeq.logic.literals import Exact, exact
from structeq.logic.polynomials import Polynomials, Unknown, is_a_maximum
from structeq.search.fingerprints import Array, Fingerprints, aligned

BUDGET = 120_000
"""The work that one lemma may use: roughly, products of monomials."""

_MAX_WINDOW = 600
_MAX_REOPENINGS = 5
_MAX_SPLIT_LINKS = 2
_BOTH = 3
_ONE = exact(1)


def agree(first: Array, second: Array) -> bool:
    return bool(np.abs(first - second).max() <= 1e-11 * np.abs(first).max())


@dataclass
class _Window:
    opened: list[Block] = field(default_factory=list)  # newest first
    cuts: dict[Block, None] = field(default_factory=dict)

    def ways_to_take_maxima(self) -> list[bool]:
        """For each attempt, whether it splits them. A long chain has too many cases for that."""
        links = [
            (outer.op, inner.op)
            for outer in self.opened
            if outer.op in ("max", "maximum", "greatest")
            for inner, _ in outer.operands
            if is_a_maximum(inner) and inner not in self.cuts
        ]
        if not links:
            return [True]
        return [False] if links.count(("maximum", "maximum")) > _MAX_SPLIT_LINKS else [False, True]


class _Pattern(NamedTuple):
    """Blocks in an order in which each is first named by an earlier one. The roots come first."""

    entries: tuple[
        Unknown | tuple[str, Any, tuple[int, ...], tuple[int, ...], tuple[tuple[int, tuple[int, ...]], ...]], ...
    ]
    ratio: Exact
    relations: Hashable  # between the unknowns


def _may_be_cut(block: Block) -> bool:
    """Conditions, indices and scaled copies are always opened: they are cheap, and carry facts that a cut loses."""
    if block.op in UNINTERPRETED:
        return True
    if not block.operands or block.kind == BOOLEAN or (block.kind != REAL and block.op not in ("sum", "add")):
        return False
    if block.kind != REAL:
        is_count = all(operand.op == "sum" or operand.kind == BOOLEAN for operand, _ in block.operands)
        return block.varies and (block.op == "sum" or is_count)
    return not (block.op == "mul" and any(operand.op == "const" for operand, _ in block.operands))


class Lemmas:
    def __init__(self, polynomials: Polynomials, fingerprints: Fingerprints) -> None:
        self._polynomials, self._fingerprints = polynomials, fingerprints
        self._patterns: dict[Any, list[_Pattern]] = {}
        self.proved = self.reused = self.wasted = 0
        self.ran_out = False  # in the last attempt

    def recall(self, left: Ref, right: Ref, scale: float = 1.0) -> Exact | None:
        """The constant k with left = k * right, if a lemma of this shape has been proved."""
        if left[0] is not right[0]:
            for pattern in self._patterns.get(_shape(left, right), ()):
                fits = pattern.ratio == _ONE if scale == 1.0 else math.isclose(pattern.ratio, scale, rel_tol=1e-6)
                if fits and self._matches(pattern, left[0], right[0]):
                    self.reused += 1
                    return pattern.ratio
        return None

    def prove(
        self, left: Ref, right: Ref, scale: float = 1.0, probe: bool = True, budget: int = BUDGET
    ) -> Exact | None:
        """Likewise, by algebra. `scale` estimates k, and if it is 1, k must be. `probe` trusts the fingerprints."""
        algebra, self.ran_out = self._polynomials.algebra, False
        algebra.budget = budget
        try:
            for window in self._windows(left, right, scale, probe):
                attempts = (self._attempt(left, right, scale, window, way) for way in window.ways_to_take_maxima())
                if (ratio := next((ratio for ratio in attempts if ratio is not None), None)) is not None:
                    self.proved += 1
                    if left[0] is not right[0]:
                        self._patterns.setdefault(_shape(left, right), []).insert(
                            0, self._pattern(left, right, window, ratio)
                        )
                    return ratio
        except (OutOfBudget, RecursionError):
            self.ran_out = True
        self.wasted += budget - int(algebra.budget)
        return None

    def _attempt(self, left: Ref, right: Ref, scale: float, window: _Window, splits_maxima: bool) -> Exact | None:
        polynomials, terms = self._polynomials, dict[Block, Poly]()
        polynomials.translate([left[0], right[0]], window.cuts, terms, splits_maxima)
        first, second = (polynomials.term(ref, (), terms) for ref in (left, right))
        if scale == 1.0:
            return _ONE if polynomials.algebra.are_equal(first, second) else None
        return polynomials.algebra.ratio(first, second, scale)

    # Windows.

    def _windows(self, left: Ref, right: Ref, scale: float, probe: bool) -> Iterator[_Window]:
        """The smallest window that the samples allow, then ever wider ones."""
        accepts = (
            _Probe(self._fingerprints, left, right, scale, self._polynomials.algebra.spend).accepts if probe else None
        )
        window = self._walk(left[0], right[0], set(), accepts)
        # Functions of labels and masks often agree by chance, and their first window already opens the conditions.
        is_discrete = left[0].varies and not left[0].continuous and right[0].varies
        for _ in range(1 if is_discrete else _MAX_REOPENINGS + 2 * (not probe)):
            yield window
            if all(cut.op in UNINTERPRETED for cut in window.cuts):
                return
            window = self._walk(left[0], right[0], {*window.opened, *window.cuts}, None)

    def _walk(
        self, left: Block, right: Block, opened: set[Block], accepts: Callable[[Block, _Window], bool] | None
    ) -> _Window:
        """Walk back from both blocks, newest first. One that both reach is cut, and so is one that cancels."""
        sides = {left: 1, right: 2} if right.operands and left is not right else {left: _BOTH, right: _BOTH}
        if right.op in UNINTERPRETED and left is not right:
            sides = {left: 1, right: 2}
        heap, window = [(-block.serial, block) for block in sides], _Window()
        heapq.heapify(heap)
        uses: collections.Counter[Block] = collections.Counter()
        while heap:
            _, block = heapq.heappop(heap)
            is_shared = sides[block] == _BOTH and block is not left
            is_candidate = (
                _may_be_cut(block) and block not in opened and (is_shared or (accepts is not None and uses[block] > 1))
            )
            if block.op in UNINTERPRETED or (is_candidate and (accepts is None or accepts(block, window))):
                window.cuts[block] = None
                continue
            window.opened.append(block)
            self._polynomials.algebra.spend(5)
            if len(window.opened) > _MAX_WINDOW:
                raise OutOfBudget
            for operand, _ in block.operands:
                if operand not in sides:
                    heapq.heappush(heap, (-operand.serial, operand))
                sides[operand] = sides.get(operand, 0) | sides[block]
                uses[operand] += 1
        return window

    # Patterns.

    def _pattern(self, left: Ref, right: Ref, window: _Window, ratio: Exact) -> _Pattern:
        order, entries = [left[0], right[0]], []
        places = {block: place for place, block in enumerate(order)}
        for block in order:
            if block in window.cuts:
                entries.append(self._polynomials.unknown(block))
                continue
            for operand, _ in block.operands:
                if operand not in places:
                    places[operand] = len(order)
                    order.append(operand)
            edges = tuple((places[operand], args) for operand, args in block.operands)
            entries.append((block.op, block.attr, block.sizes, block.inner, edges))  # type: ignore[arg-type]
        cuts = [block for block in order if block in window.cuts]
        return _Pattern(tuple(entries), ratio, self._polynomials.relations(cuts))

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
        return self._polynomials.relations(cuts) == pattern.relations


def _shape(left: Ref, right: Ref) -> tuple[Any, ...]:
    return tuple((block.op, args, block.sizes, block.inner, len(block.operands)) for block, args in (left, right))


class _Probe:
    """Tests whether a block can be cut: the pair must still agree when that block is given arbitrary values."""

    def __init__(
        self, fingerprints: Fingerprints, left: Ref, right: Ref, scale: float, spend: Callable[[int], None]
    ) -> None:
        self._fingerprints, self._left, self._right, self._scale, self._spend = fingerprints, left, right, scale, spend
        self._changed: dict[Block, Array] = {}

    def accepts(self, block: Block, window: _Window) -> bool:
        fingerprints = self._fingerprints
        fresh = {block: fingerprints.arbitrary(block)}

        def array(of: Block) -> Array:
            return fresh[of] if of in fresh else self._changed[of] if of in self._changed else fingerprints[of]

        for user in reversed(window.opened):
            if any(operand in fresh for operand, _ in user.operands):
                fresh[user] = fingerprints.compute(user, [array(operand) for operand, _ in user.operands])
        self._spend(len(fresh))
        rank = max((*self._left[1], *self._right[1], -1)) + 1
        left, right = (aligned(array(root), args, rank) for root, args in (self._left, self._right))
        if not agree(left, right * self._scale):
            return False
        self._changed |= fresh
        return True
