"""How much work each lemma may have, so that one which is hopeless costs no other its turn.

Failures are held only against what rests on them: a block that is proved equal to the reference's starts afresh.
"""

from __future__ import annotations

import collections

from structeq.logic.blocks import Block
from structeq.logic.budgets import BUDGETS, Budget


class Allowances:
    def __init__(self, size: int) -> None:
        """`size` is the number of blocks of both programs."""
        self.waste = BUDGETS.waste._replace(amount=max(BUDGETS.waste.amount, BUDGETS.waste_per_block * size))
        self._wasted = {True: 0, False: 0}  # by whether the lemmas were needed
        self._failures: dict[Block, dict[Block, int]] = {}  # those at and beneath a block, with their steps

    @property
    def is_spent(self) -> bool:
        """After that, only lemmas that are already proved are used."""
        return self._wasted[True] >= self.waste.amount

    def for_a_lemma(self, budget: Budget, is_needed: bool) -> Budget | None:
        """A lemma within one program, or about a multiple, is seldom needed. Those have an account of their own."""
        if is_needed:
            return budget
        if self._wasted[False] >= self.waste.amount:
            return None
        return min(budget, BUDGETS.multiple if self._wasted[False] < BUDGETS.patience else BUDGETS.glance)

    def note_failure(self, steps: int, is_needed: bool) -> None:
        self._wasted[is_needed] += steps

    def inherit(self, block: Block) -> None:
        inherited = [own for operand, _ in block.operands if (own := self._failures.get(operand))]
        if inherited:
            self._failures[block] = inherited[0] if len(inherited) == 1 else dict(collections.ChainMap(*inherited))

    def is_patient_with(self, block: Block, steps: int) -> bool:
        """Notes that it was not proved. False if so much has failed beneath it that a later lemma will hardly hold."""
        self._failures[block] = self._failures.get(block, {}) | {block: steps}
        return not self.is_spent and sum(self._failures[block].values()) <= BUDGETS.patience
