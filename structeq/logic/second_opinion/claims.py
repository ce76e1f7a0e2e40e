"""What the algebra says of one window."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Hashable, Sequence
from typing import NamedTuple

from structeq.index.strided import Box, are_disjoint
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
    arrays: Sequence[dict[Block, Box]] = ()  # unknowns that have one value at each address

    def with_addresses(self) -> Claim:
        """The weaker claim, in which unknowns that are boxes of one array agree where they overlap."""
        arrays = collections.defaultdict[Hashable, dict[Block, Box]](dict)
        for block in self.unknowns:
            if view := view_of(block):
                arrays[view.array][block] = view.box
        return self._replace(arrays=[found for boxes in arrays.values() if (found := _overlapping(boxes))])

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


def _overlapping(boxes: dict[Block, Box]) -> dict[Block, Box]:
    return {
        block: box
        for block, box in boxes.items()
        if not box.is_nested or not all(own is block or are_disjoint(box, other) for own, other in boxes.items())
    }
