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
    pieces_in_lockstep: Budget = Budget(512, "pieces for what two loops carry")  # more mean a wrong guess at a layout
    blocks: Budget = Budget(150_000, "blocks")
    blocks_per_node: int = 200  # where that comes to more

    # One attempt at a lemma.
    lemma: Budget = Budget(120_000, "steps of algebra for one lemma")
    result: Budget = Budget(60_000, "steps of algebra for a last try at a result")
    multiple: Budget = Budget(40_000, "steps of algebra to show one value a multiple of another")
    condition: Budget = Budget(8_000, "steps of algebra for a condition or a discrete value")
    glance: Budget = Budget(4_000, "steps of algebra for a lemma that is seldom needed")
    decision: Budget = Budget(20_000, "steps of algebra to decide a condition on integers")
    window: Budget = Budget(600, "blocks in the window of one lemma")
    power: Budget = Budget(16, "factors in a power of a sum that is multiplied out")
    orders: Budget = Budget(720, "orders of the indices of one atom")
    nesting: Budget = Budget(64, "levels of nested functions and cases")
    indices: Budget = Budget(40_000, "steps of algebra on the indices and the order in one window")
    residue: Budget = Budget(400, "terms that are left for the theory of indices")
    places: Budget = Budget(48, "distinct places at which one such term reads")
    integer_sets: Budget = Budget(400_000, "operations of isl for one question about indices")
    blocks_per_piece: int = 4  # of the widest reduction, where that comes to more than the window's budget
    windows: int = 5  # ever wider ones
    candidates: int = 3  # earlier blocks that one block is tried against

    # The attempts that fail.
    patience: int = 480_000  # steps beneath one block, after which it is assumed, to see what else holds
    waste: Budget = Budget(1_440_000, "steps of algebra on lemmas that failed")
    waste_per_block: int = 20  # where that comes to more
    last_tries: int = 3  # at results whose samples disagree


BUDGETS = Budgets()
