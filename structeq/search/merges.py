"""Deciding which lemmas to try as the sweep goes, and how much work each may have."""

from __future__ import annotations

import itertools

import numpy as np

from structeq.logic.blocks import BOOLEAN, REAL, Block, Blocks, Ref, whole
from structeq.logic.budgets import BUDGETS, Budget
from structeq.logic.lemmas import Equation, Lemmas
from structeq.logic.sweep import OpenPair, Sweep
from structeq.search.allowances import Allowances
from structeq.search.candidates import Candidates, agree
from structeq.search.fingerprints import Fingerprints
from structeq.search.windows import Windows


class Merges:
    def __init__(self, blocks: Blocks, lemmas: Lemmas, fingerprints: Fingerprints, pieces: int, size: int) -> None:
        self._blocks, self._lemmas, self._fingerprints = blocks, lemmas, fingerprints
        self._candidates, self._windows = Candidates(fingerprints), Windows(lemmas, fingerprints, pieces)
        self.allowances = Allowances(size)
        self._last_tries = BUDGETS.last_tries
        self.open_pairs: list[OpenPair] = []

    def add_target(self, block: Block, is_in_the_reference: bool) -> None:
        self._candidates.add(block, as_multiple=is_in_the_reference and not _is_scaled(block))

    def for_a_block(self, block: Block, sweep: Sweep) -> Equation | OpenPair | None:
        array = self._fingerprints[block]
        self.allowances.inherit(block)
        if block in self._fingerprints.cancelled:
            found = self._equal(block, [self._blocks.zero], sweep)
        else:
            is_one = block.kind == REAL and abs(array.item(0) - 1) < 1e-11 and agree(array, np.ones(()))
            candidates = [self._blocks.one] if is_one else list(self._candidates.equal_to(block))
            found = self._equal(block, candidates, sweep) or self._multiple(block, sweep)
        if isinstance(found, Equation):
            self._fingerprints.forget(block)
        return found

    def for_a_condition(self, condition: Ref, true: Ref) -> Equation | None:
        return None if self.allowances.is_spent else self._whatever_the_samples(condition, true, BUDGETS.condition)

    def for_a_result(self, actual: Ref, expected: Ref) -> Equation | None:
        """Samples miss some equalities, so the algebra gets a last try."""
        equation = self._whatever_the_samples(actual, expected, BUDGETS.result) if self._last_tries > 0 else None
        if equation is None:
            self._last_tries -= 1
        return equation

    def _whatever_the_samples(self, left: Ref, right: Ref, budget: Budget) -> Equation | None:
        return self._lemmas.recall(left, right) or self._prove(left, right, budget, is_needed=True, probe=False)

    def _prove(
        self, left: Ref, right: Ref, budget: Budget, is_needed: bool, scale: float = 1.0, probe: bool = True
    ) -> Equation | None:
        if (allowed := self.allowances.for_a_lemma(budget, is_needed)) is None:
            return None
        before = self._lemmas.algebra.spent
        equation = self._windows.prove(left, right, allowed, scale, probe)
        if equation is None:
            self.allowances.note_failure(self._lemmas.algebra.spent - before, is_needed)
        return equation

    def _equal(self, block: Block, candidates: list[Ref], sweep: Sweep) -> Equation | OpenPair | None:
        own = whole(block)
        for other in candidates:
            if equation := self._lemmas.recall(own, other):
                return equation
        is_discrete = block.kind != REAL or (block.may_be_constant and len(candidates) > 1)
        ran_out: Budget | None = self.allowances.waste
        before = self._lemmas.algebra.spent
        if not self.allowances.is_spent:
            budget = BUDGETS.condition if is_discrete else BUDGETS.lemma
            for other in candidates:
                is_needed = other[0] in sweep.in_reference and not is_discrete
                if equation := self._prove(own, other, budget, is_needed, probe=block.kind != BOOLEAN):
                    return equation
            ran_out = self._windows.ran_out
        if not candidates or sweep.is_reference or is_discrete or candidates[0][0] not in sweep.in_reference:
            return None
        self.open_pairs.append(OpenPair(block, candidates[0], ran_out))
        return (
            None if self.allowances.is_patient_with(block, self._lemmas.algebra.spent - before) else self.open_pairs[-1]
        )

    def _multiple(self, block: Block, sweep: Sweep) -> Equation | None:
        if sweep.is_reference or _is_scaled(block):
            return None
        own = whole(block)
        for target, scale, scalar, exponent in itertools.islice(self._candidates.multiples(block), 2):
            other = target if scalar is None else sweep.scaled(target, scalar, exponent)
            if other is None:
                continue
            equation = self._lemmas.recall(own, other, scale)
            if equation is None and not self.allowances.is_spent:
                equation = self._prove(own, other, BUDGETS.multiple, False, scale)
            if equation is not None:
                return equation
        return None


def _is_scaled(block: Block) -> bool:
    return block.op == "mul" and any(not operand.sizes for operand, _ in block.operands)
