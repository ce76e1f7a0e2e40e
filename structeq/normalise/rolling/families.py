"""The nests that one line makes in the trips of a loop."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from structeq.normalise.nest import COMMUTATIVE, Access, Nest


@dataclass(eq=False)
class Family:
    members: list[Nest]  # one for each trip
    operands: list[Sequence[Access]]  # of each member, in an order that suits the others

    @property
    def columns(self) -> list[tuple[Access, ...]]:
        """What each operand is, trip by trip."""
        return list(zip(*self.operands, strict=True))

    @property
    def is_sound(self) -> bool:
        form = form_of(self.members[0])
        pairs = zip(self.members, self.operands, strict=True)
        return all(form_of(member) == form and _may_be_ordered(member, operands) for member, operands in pairs)


Loop = Sequence[Family]
"""They have the same number of trips."""


def form_of(node: Nest) -> tuple[Hashable, ...]:
    """All but its operands."""
    return node.op, node.attr, node.dtype, node.sizes, node.inner, len(node.operands)


def _may_be_ordered(node: Nest, operands: Sequence[Access]) -> bool:
    if operands == node.operands:
        return True
    return node.op in COMMUTATIVE and collections.Counter(operands) == collections.Counter(node.operands)
