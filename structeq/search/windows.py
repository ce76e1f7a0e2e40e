"""Choosing the windows in which a lemma is tried: the smallest that the samples allow, then ever wider ones."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from structeq.logic.algebra import OutOfBudget
from structeq.logic.blocks import BOOLEAN, REAL, Block, Ref, is_opaque
from structeq.logic.budgets import BUDGETS, Budget
from structeq.logic.lemmas import Equation, Lemmas, Style
from structeq.logic.polynomials import is_a_maximum
from structeq.search.candidates import agree
from structeq.search.fingerprints import Array, Fingerprints, aligned

_MAX_SPLIT_LINKS = 2
_MAX_PROBED_LINKS = 64  # of a long accumulation. Each probe computes all the later ones again
_LEFT, _RIGHT, _BOTH = 1, 2, 3


@dataclass
class _Window:
    opened: list[Block] = field(default_factory=list)  # newest first
    cuts: dict[Block, None] = field(default_factory=dict)

    def styles(self) -> list[Style]:
        """Equations are kept first where an integer picks one of several cases, as an expert's number does."""
        equations = (
            sorted((own for own, _ in block.operands), key=_is_constant) for block in self.opened if block.op == "eq"
        )
        cases = collections.Counter(own for own, other in equations if own.kind != REAL and _is_constant(other))
        ways = self._ways_to_take_maxima()
        return [Style(ways[0], True)] * (max(cases.values(), default=0) > 1) + list(map(Style, ways))

    def _ways_to_take_maxima(self) -> list[bool]:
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


def _is_constant(block: Block) -> bool:
    return block.op == "const"


def _may_be_cut(block: Block) -> bool:
    """Conditions, indices and scaled copies are always opened: they are cheap, and carry facts that a cut loses."""
    if is_opaque(block):
        return True
    if not block.operands or block.kind == BOOLEAN or (block.kind != REAL and block.op not in ("sum", "add")):
        return False
    if block.kind != REAL:
        is_count = all(operand.op == "sum" or operand.kind == BOOLEAN for operand, _ in block.operands)
        return block.varies and (block.op == "sum" or is_count)
    return not (block.op == "mul" and any(operand.op == "const" for operand, _ in block.operands))


class Windows:
    def __init__(self, lemmas: Lemmas, fingerprints: Fingerprints, pieces: int) -> None:
        """`pieces` are those of the widest reduction. A loop that accumulates them must fit in one window."""
        self._lemmas, self._algebra, self._fingerprints = lemmas, lemmas.algebra, fingerprints
        self._limit = BUDGETS.window._replace(
            amount=max(BUDGETS.window.amount, BUDGETS.blocks_per_piece * (pieces - 1))
        )
        self.ran_out: Budget | None = None  # in the last attempt

    def prove(self, left: Ref, right: Ref, budget: Budget, scale: float = 1.0, probe: bool = True) -> Equation | None:
        """With `probe`, the fingerprints are trusted to say where a window may end."""
        self.ran_out = None
        try:
            with self._algebra.within(budget):
                for window in self._windows(left, right, scale, probe):
                    for style in window.styles():
                        if equation := self._lemmas.prove(left, right, scale, window.cuts, style):
                            return equation
        except OutOfBudget as error:
            self.ran_out = error.budget or budget
        return None

    def _windows(self, left: Ref, right: Ref, scale: float, probe: bool) -> Iterator[_Window]:
        accepts = _Probe(self._fingerprints, left, right, scale, self._algebra.spend).accepts if probe else None
        window = self._walk(left[0], right[0], set(), accepts)
        # Functions of labels and masks often agree by chance, and their first window already opens the conditions.
        is_discrete = left[0].varies and not left[0].continuous and right[0].varies
        count = BUDGETS.windows if probe else BUDGETS.windows + 2
        for _ in range(1 if is_discrete else count):
            yield window
            if all(map(is_opaque, window.cuts)):
                return
            window = self._walk(left[0], right[0], {*window.opened, *window.cuts}, None)

    def _walk(
        self, left: Block, right: Block, opened: set[Block], accepts: Callable[[Block, _Window], bool] | None
    ) -> _Window:
        """Walk back from both blocks, newest first. One that both reach is cut, and so is one that cancels."""
        are_apart = left is not right and (right.operands or is_opaque(right))
        sides = {left: _LEFT, right: _RIGHT} if are_apart else {left: _BOTH, right: _BOTH}
        heap, window = [(-block.serial, block) for block in sides], _Window()
        heapq.heapify(heap)
        uses: collections.Counter[Block] = collections.Counter()
        while heap:
            _, block = heapq.heappop(heap)
            if self._limit != BUDGETS.window and len(window.opened) > _MAX_PROBED_LINKS:
                accepts = None
            is_shared = sides[block] == _BOTH and block is not left
            is_candidate = (
                _may_be_cut(block) and block not in opened and (is_shared or (accepts is not None and uses[block] > 1))
            )
            if is_opaque(block) or (is_candidate and (accepts is None or accepts(block, window))):
                window.cuts[block] = None
                continue
            window.opened.append(block)
            self._algebra.spend(5)
            if len(window.opened) > self._limit.amount:
                raise OutOfBudget(self._limit)
            for operand, _ in block.operands:
                if operand not in sides:
                    heapq.heappush(heap, (-operand.serial, operand))
                sides[operand] = sides.get(operand, 0) | sides[block]
                uses[operand] += 1
        return window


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
            if of in fresh:
                return fresh[of]
            return self._changed[of] if of in self._changed else fingerprints[of]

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
