"""Which indices of a window run along the same axis, and how few elements can stand for each axis."""

from __future__ import annotations

import collections
import math
from dataclasses import dataclass

from structeq.logic.blocks import REAL, Block
from structeq.logic.second_opinion.claims import Claim

_REPRESENTATIVES = 2


@dataclass(eq=False)
class Axis:
    size: int
    is_reduced: bool = False
    is_positional: bool = False  # its elements cannot be exchanged or repeated
    most_indices: int = 1  # of one block

    @property
    def length(self) -> int:
        """How many of its elements are computed.

        Without a reduction, each element of a result needs one for each index. Under a reduction, an input that repeats
        a few values is computed exactly by weighing each, unless positions matter.
        """
        if not self.is_reduced:
            return min(self.size, self.most_indices)
        return self.size if self.is_positional else min(self.size, _REPRESENTATIVES)


class Axes:
    def __init__(self, claim: Claim) -> None:
        self._merged: dict[Axis, Axis] = {}
        self.of: dict[Block, list[Axis]] = {}  # for the block's own indices, then for those that it reduces over
        sides = (claim.left, claim.right)
        outer = {var: Axis(size) for block, args in sides for var, size in zip(args, block.sizes)}
        for block, args in sides:
            self._join(block, [outer[var] for var in args])
        for block in reversed(claim.opened):
            own = self.of[block]
            own += [Axis(size) for size in block.inner]
            for operand, args in block.operands:
                self._join(operand, [own[var] for var in args])
        if self._merged:
            self.of = {block: [self._root(axis) for axis in own] for block, own in self.of.items()}
        self.all = list({axis: None for own in self.of.values() for axis in own})
        for own in ([self._root(axis) for axis in outer.values()], *self.of.values()):
            if len(set(own)) < len(own):
                for axis, count in collections.Counter(own).items():
                    axis.most_indices = max(axis.most_indices, count)
        self._mark(claim)

    @property
    def elements(self) -> int:
        """How many are computed for one instance."""
        lengths = {axis: axis.length for axis in self.all}
        return sum(math.prod([lengths[axis] for axis in own]) for own in self.of.values())

    def _mark(self, claim: Claim) -> None:
        sees_ties = any(block.op in ("gt", "eq") and _has_a_real_operand(block) for block in claim.opened)
        for block in claim.opened:
            if block.op == "affine":
                for axis in self.of[block]:
                    axis.is_positional = True
            elif block.inner:
                must_not_tie = claim.waives_ties and sees_ties and block.op == "max" and block.kind == REAL
                for axis in self.of[block][len(block.sizes) :]:
                    axis.is_reduced = True
                    axis.is_positional |= must_not_tie or block.op == "row"

    def _join(self, block: Block, axes: list[Axis]) -> None:
        known = self.of.setdefault(block, axes)
        if known is not axes:
            for first, second in zip(known, axes):
                if first is not second and (first := self._root(first)) is not (second := self._root(second)):
                    self._merged[second] = first

    def _root(self, axis: Axis) -> Axis:
        while axis in self._merged:
            axis = self._merged[axis]
        return axis


def _has_a_real_operand(block: Block) -> bool:
    return any(operand.kind == REAL for operand, _ in block.operands)
