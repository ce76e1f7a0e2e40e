"""How much the prover may do. Budgets count work and not seconds, so that verdicts repeat."""

from __future__ import annotations

from typing import NamedTuple


class Budget(NamedTuple):
    amount: int
    unit: str  # a step of algebra is roughly one product of monomials

    def __str__(self) -> str:
        return f"{self.amount:,} {self.unit}"


class Budgets(NamedTuple):
    # Lowering.
    pieces: Budget = Budget(8192, "pieces for one result or reduction")
    blocks: Budget = Budget(150_000, "blocks")
    blocks_per_node: int = 200  # where that comes to more

    # One attempt at a lemma.
    lemma: Budget = Budget(120_000, "steps of algebra for one lemma")
    result: Budget = Budget(60_000, "steps of algebra for a last try at a result")
    multiple: Budget = Budget(40_000, "steps of algebra to show one value a multiple of another")
    condition: Budget = Budget(8_000, "steps of algebra for a condition or a discrete value")
    decision: Budget = Budget(20_000, "steps of algebra to decide a condition on integers")
    window: Budget = Budget(600, "blocks in the window of one lemma")
    power: Budget = Budget(16, "factors in a power of a sum that is multiplied out")
    orders: Budget = Budget(720, "orders of the indices of one atom")
    nesting: Budget = Budget(64, "levels of nested functions and cases")
    blocks_per_piece: int = 4  # of the widest reduction, where that comes to more than the window's budget
    windows: int = 5  # ever wider ones
    candidates: int = 3  # earlier blocks that one block is tried against

    # The attempts that fail, all together.
    patience: int = 480_000  # steps, after which a pair whose samples agree is assumed, to see what else holds
    waste: Budget = Budget(1_440_000, "steps of algebra on lemmas that failed")
    last_tries: int = 3  # at results whose samples disagree


BUDGETS = Budgets()
