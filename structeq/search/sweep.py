"""Rebuilding both programs as one graph, in order, merging each block into an earlier one that is provably equal.

A lemma says that two blocks are equal wherever both are defined. So each block carries its doubt, the condition
under which it may be undefined, and only a block without one can be merged into.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from structeq.index.strided import Box
from structeq.ir import intervals
from structeq.ir.graph import contiguous_strides
from structeq.ir.primitives import KEEPING_INFINITY
from structeq.logic.blocks import BOOLEAN, REAL, UNINTERPRETED, Block, Blocks, Ref, Traits, blocks_under, renamed, whole
from structeq.runtime.progress import tracked
from structeq.search.candidates import Candidates
from structeq.search.fingerprints import Fingerprints
from structeq.search.lemmas import BUDGET, Lemmas, agree

_PATIENCE = 4 * BUDGET  # of wasted work; after that, a pair whose samples agree is assumed, to see what else holds
_MAX_WASTE = 12 * BUDGET
_SMALL = BUDGET // 15

# What is known of a value where it is undefined.
_ANYTHING, _NOT_FINITE, _NAN = range(3)
_GIVES = {"nonzero": _NOT_FINITE, "finite": _NOT_FINITE, "nonnegative": _NAN, "true": _NAN}


class Doubt(NamedTuple):
    condition: Ref
    origin: Block  # the `require` that it comes from
    gives: int


@dataclass(eq=False)
class OpenPair:
    """Two blocks whose samples agree, but which were not proved equal."""

    new: Block
    old: Block
    ran_out: bool


class Sweep:
    def __init__(self, blocks: Blocks, fingerprints: Fingerprints, lemmas: Lemmas, values: Iterable[Block]) -> None:
        """`values` are both programs' results, other than gradients."""
        self._blocks, self._fingerprints, self._lemmas = blocks, fingerprints, lemmas
        self._in_values = set(blocks_under(values))
        self._ruled_out: set[Block] = set()
        self._candidates = Candidates(fingerprints)
        self.image: dict[Block, Ref] = {}  # from the lowered blocks to the merged ones
        self.doubts: dict[Block, Doubt] = {}
        self.assumed: dict[Block, OpenPair] = {}  # lowered blocks whose image rests on an unproved merge
        self.open_pairs: list[OpenPair] = []
        self.in_reference: set[Block] = set()  # merged blocks
        self._merged: dict[Block, tuple[Ref, OpenPair | None]] = {}
        self._targets: set[Block] = set()
        self._facts: set[Block] = set()  # conditions that hold throughout the domain
        self._is_reference = True
        self._last_tries = 3
        self.excludes_poles = False
        self.passed_poles: set[Block] = set()  # divisions by zero from which the reference goes on

    def add_reference(self, results: list[Block], requirements: list[Block]) -> None:
        shows = _what_shows(results)
        blocks = blocks_under([*requirements, *results], self.image)
        for block in tracked("proving: the reference", blocks, len(blocks)):
            self._visit(block, shows.get(block))
        for block in requirements:
            self._learn(self.image[block])
        self.in_reference = set(self._merged)
        self._is_reference = False

    def add_production(self, roots: list[Block]) -> None:
        blocks = blocks_under(roots, self.image)
        for block in tracked("proving: production", blocks, len(blocks)):
            self._visit(block, shows=None)

    def merged(self, ref: Ref) -> Ref:
        return renamed(self.image[ref[0]], ref[1])

    def holds(self, condition: Ref) -> bool:
        """Whether a merged condition is true throughout the domain."""
        block = condition[0]
        if condition == self._blocks.one or block in self._facts:
            return True
        if block.op == "and":
            return all(map(self.holds, block.operands))
        if block.op == "or" and any(operand in self._facts for operand, _ in block.operands):
            return True
        if not block.operands or self._lemmas.wasted > _MAX_WASTE:
            return False
        return self._is_equal(whole(block), self._blocks.one, probe=False, budget=_SMALL)

    def _learn(self, condition: Ref) -> None:
        block = condition[0]
        if block.op != "const":
            self._facts.add(block)
        for operand in block.operands if block.op == "and" else ():
            self._learn(operand)

    def _visit(self, block: Block, shows: int | None) -> None:
        """`shows` is the least that an undefined value here must give for the reference's results to show it."""
        operands = [renamed(self.image[operand], args) for operand, args in block.operands]
        doubt = self._doubt(block, operands) if block.op in ("require", "call") or self.doubts else None
        if doubt is not None and shows is not None and doubt.gives >= shows:  # such inputs are not in the domain
            self._learn(self._blocks.not_(doubt.condition))
            self.excludes_poles |= doubt.gives == _NOT_FINITE
            if doubt.origin is block and block.attr == "nonnegative":
                operands[1][0].range = intervals.larger(operands[1][0].range, intervals.point(0))
        elif doubt is not None and doubt.gives == _ANYTHING and self._is_reference:
            # The reference goes on from an infinity or a NaN. Only the very same computation is known to agree.
            self.passed_poles.add(doubt.origin)
            box = Box(0, block.sizes, contiguous_strides(block.sizes))
            traits = Traits(block.kind, intervals.UNIT if block.kind == BOOLEAN else intervals.ANY)
            self.image[block] = self._blocks.leaf("leaf", (block, box, "value", traits), block.sizes)
            if block.kind == REAL and shows != _NOT_FINITE:
                self.doubts[block] = doubt
            return
        elif doubt is not None:
            self.doubts[block] = doubt
        if self.assumed and (pair := next((self.assumed[o] for o, _ in block.operands if o in self.assumed), None)):
            self.assumed[block] = pair
        new, args = operands[0] if block.op == "require" else self._blocks.rebuild(block, operands)
        if new.op == "eq" and block not in self._in_values and self._is_ruled_out(new):
            new, args = self._blocks.zero
        if new not in self._merged:
            self._merged[new] = self._merge(new)
        target, pair = self._merged[new]
        if pair is not None:
            self.assumed.setdefault(block, pair)
        elif target[0] is new and new not in self._targets and block not in self.doubts:
            self._targets.add(new)
            self._candidates.add(new, as_multiple=self._is_reference and not _is_scaled(new))
        self.image[block] = renamed(target, args)

    # Definedness.

    def _is_ruled_out(self, equation: Block) -> bool:
        """A norm's backward asks whether the norm is 0. It is not, if the reference has divided by it.

        A test that the reference's gradients lack, or that an output depends on, is there for the sake of that very
        pole, so it stays.
        """
        subjects = [operand for operand in equation.operands if operand != self._blocks.zero]
        if self._is_reference and len(subjects) == 1 and self._blocks.holds("nonzero", subjects[0])[0] in self._facts:
            self._ruled_out.add(equation)
        return equation in self._ruled_out

    def _doubt(self, block: Block, operands: list[Ref]) -> Doubt | None:
        blocks, op = self._blocks, block.op
        inherited = [(self.doubts.get(operand), args) for operand, args in block.operands]
        parts = [renamed(doubt.condition, args) if doubt else blocks.zero for doubt, args in inherited]
        found = [doubt for doubt, _ in inherited if doubt]
        if op == "require" and not self.holds(condition := blocks.holds(block.attr, operands[1])):
            parts.append(blocks.not_(condition))
            found.append(Doubt(parts[-1], block, _ANYTHING if _is_uninitialised(block) else _GIVES[block.attr]))
        if op == "call" and not self._is_reference and blocks.rebuild(block, operands)[0] not in self.in_reference:
            return Doubt(blocks.one, block, _ANYTHING)  # it could cancel out, and hide a NaN
        if not found:
            return None
        condition = blocks.or_(parts[0], blocks.where(operands[0], *parts[1:])) if op == "where" else blocks.or_(*parts)
        condition = blocks.reduce("any", None, [condition], dict(enumerate(block.inner, len(block.sizes))))
        if (
            condition == blocks.zero
            or blocks.not_(condition)[0] in self._facts
            or (op == "where" and self.holds(blocks.not_(condition)))
        ):
            return None
        gives = min(doubt.gives for doubt in found)
        is_kept = not inherited[0][0] if op == "where" else gives >= _passes_on(block)
        return Doubt(condition, found[0].origin, gives if is_kept else _ANYTHING)

    # Merging.

    def _merge(self, block: Block) -> tuple[Ref, OpenPair | None]:
        own = whole(block)
        if not block.operands or block.op in UNINTERPRETED:
            return own, None
        array = self._fingerprints[block]
        if block in self._fingerprints.cancelled:
            return self._settle(block, [self._blocks.zero]) or (own, None)
        is_one = block.kind == REAL and abs(array.item(0) - 1) < 1e-11 and agree(array, np.ones(()))
        if found := self._settle(block, [self._blocks.one] if is_one else list(self._candidates.equal_to(block))):
            return found
        if not self._is_reference and not _is_scaled(block):
            for other, scale, scalar, exponent in itertools.islice(self._candidates.multiples(block), 2):
                if scalar is not None:
                    if exponent < 0 and not self.holds(self._blocks.holds("nonzero", whole(scalar))):
                        continue
                    other = self._blocks.mul(self._blocks.power(whole(scalar), exponent), other)
                ratio = self._lemmas.recall(own, other, scale)
                if ratio is None and self._lemmas.wasted < _PATIENCE:
                    ratio = self._lemmas.prove(own, other, scale, budget=BUDGET // 3)
                if ratio is not None:
                    self._fingerprints.forget(block)
                    return self._blocks.mul(self._blocks.constant(ratio), other), None
        return own, None

    def _settle(self, block: Block, candidates: list[Ref]) -> tuple[Ref, OpenPair | None] | None:
        own, lemmas = whole(block), self._lemmas
        chosen = next((other for other in candidates if lemmas.recall(own, other)), None)
        is_discrete = block.kind != REAL or (block.may_be_constant and len(candidates) > 1)
        if chosen is None and lemmas.wasted < _MAX_WASTE:
            budget = _SMALL if is_discrete else BUDGET
            chosen = next(
                (other for other in candidates if lemmas.prove(own, other, probe=block.kind != BOOLEAN, budget=budget)),
                None,
            )
        if chosen is not None:
            self._fingerprints.forget(block)
            return chosen, None
        if candidates and not self._is_reference and not is_discrete and candidates[0][0] in self.in_reference:
            self.open_pairs.append(OpenPair(block, candidates[0][0], lemmas.ran_out))
            if lemmas.wasted > _PATIENCE:
                return candidates[0], self.open_pairs[-1]
        return None

    def _is_equal(self, left: Ref, right: Ref, probe: bool, budget: int) -> bool:
        return bool(self._lemmas.recall(left, right) or self._lemmas.prove(left, right, probe=probe, budget=budget))

    def are_equal(self, expected: Ref, actual: Ref) -> bool:
        """For two results. Samples miss some equalities, so the algebra gets a last try, whatever they say."""
        left, right = self.merged(actual), self.merged(expected)
        if left == right:
            return True
        is_equal = self._last_tries > 0 and self._is_equal(left, right, probe=False, budget=BUDGET // 2)
        self._last_tries -= not is_equal
        return is_equal


def _is_scaled(block: Block) -> bool:
    return block.op == "mul" and any(not operand.sizes for operand, _ in block.operands)


def _is_uninitialised(require: Block) -> bool:
    value = require.operands[0][0]
    return value.op == "leaf" and require.attr == "true"


def _passes_on(block: Block) -> int:
    """The least that an undefined operand must give for the block to give the same. `exp(-inf)` is an ordinary 0."""
    op, attr = block.op, block.attr
    if op == "require":
        return _NOT_FINITE
    if (
        block.kind != REAL
        or op not in ("add", "mul", "sum", "pow", "fn", "max", "maximum", "greatest")
        or isinstance(attr, tuple)
    ):
        return _NAN + 1
    keeps_infinity = op in ("add", "mul", "sum") or (attr > 0 if op == "pow" else attr in KEEPING_INFINITY)
    return _NOT_FINITE if keeps_infinity else _NAN


def always_shown(results: Iterable[Block]) -> set[Block]:
    """The blocks in which an infinity, as well as a NaN, leaves a result that is not finite."""
    return {block for block, least in _what_shows(results).items() if least == _NOT_FINITE}


def _what_shows(results: Iterable[Block]) -> dict[Block, int]:
    """The blocks in which a NaN anywhere, or even an infinity, leaves a result that is not finite."""
    shows = dict.fromkeys(results, _NOT_FINITE)
    for block in reversed(blocks_under(shows)):
        if block in shows and (needed := max(shows[block], _passes_on(block))) <= _NAN:
            for operand, _ in block.operands[:1] if block.op == "require" else block.operands:
                shows[operand] = min(shows.get(operand, needed), needed)
    return shows
