"""What the algebra says of one window."""

from __future__ import annotations

from collections.abc import Callable, Container
from typing import NamedTuple

from structeq.logic.algebra.templates import View
from structeq.logic.blocks import Block, Ref, is_opaque
from structeq.logic.literals import Exact
from structeq.logic.polynomials import Unknown, view_of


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
    uses_addresses: bool = False  # unknowns that are boxes of one array have the elements in common that they share

    @property
    def views(self) -> dict[Block, View]:
        return {block: view for block in self.unknowns if self.uses_addresses and (view := view_of(block))}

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
                if block in cuts or is_opaque(block):
                    unknowns[block] = unknown(block)
                else:
                    pending += [(block, True), *((operand, False) for operand, _ in block.operands)]
        return cls(left, ratio, right, opened, unknowns, waives_ties)
