"""What the algebra says of one window."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import NamedTuple

from structeq.logic.blocks import UNINTERPRETED, Block, Ref
from structeq.logic.literals import Exact
from structeq.logic.polynomials import Unknown


class CannotEvaluate(Exception):
    """The window holds something whose meaning is not known here."""


class Claim(NamedTuple):
    """`left = ratio * right` wherever both are defined, whatever values the unknowns take."""

    left: Ref
    ratio: Exact
    right: Ref
    opened: list[Block]  # each after its operands
    unknowns: dict[Block, Unknown]
    waives_ties: bool  # between real numbers

    @classmethod
    def above(
        cls,
        cuts: Container[Block],
        left: Ref,
        ratio: Exact,
        right: Ref,
        unknown: Callable[[Block], Unknown],
        waives_ties: bool,
    ) -> Claim:
        opened, unknowns = list[Block](), dict[Block, Unknown]()
        pending, seen = [(right[0], False), (left[0], False)], set[Block]()
        while pending:
            block, has_its_operands = pending.pop()
            if has_its_operands:
                opened.append(block)
            elif block not in seen:
                seen.add(block)
                if block in cuts or (block.op in UNINTERPRETED and not _is_a_plain_ranking(block)):
                    unknowns[block] = unknown(block)
                else:
                    pending += [(block, True), *((operand, False) for operand, _ in block.operands)]
        return cls(left, ratio, right, opened, unknowns, waives_ties)


def _is_a_plain_ranking(block: Block) -> bool:
    """Whether it ranks a row that is one finite piece."""
    return block.op == "row" and block.attr[1] == (True,)
