"""Which indices of a window run along the same axis, and how few elements can stand for each axis."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from structeq.logic.blocks import REAL, Block
from structeq.logic.second_opinion.claims import Claim

_REPRESENTATIVES = 2
_MAX_THRESHOLDS = 6  # on one axis, beside its ends


@dataclass(eq=False)
class Axis:
    size: int
    is_reduced: bool = False
    is_positional: bool = False  # its elements cannot be exchanged or repeated
    needs_every_element: bool = False  # to rank them, to keep them from tying, or for their addresses
    most_indices: int = 1  # of one block
    runs: Sequence[int] = ()  # where each starts, if it is cut into runs on which every input is constant

    @property
    def length(self) -> int:
        """How many of its elements are computed.

        Without a reduction, each element of a result needs one for each index. Under a reduction, an input that repeats
        a few values is computed exactly by weighing each, and where positions matter, by weighing runs.
        """
        if not self.is_reduced:
            return min(self.size, self.most_indices)
        return (len(self.runs) or self.size) if self.is_positional else min(self.size, _REPRESENTATIVES)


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
        self.elements = self._count()  # that are computed for one instance

    def _count(self) -> int:
        lengths = {axis: axis.length for axis in self.all}
        return sum(math.prod([lengths[axis] for axis in own]) for own in self.of.values())

    def cut_into_runs(self, thresholds: Sequence[int]) -> bool:
        """The long reduced axes, with runs of one at and beside each end and threshold. Whether there are any."""
        marks: dict[Axis, list[int]] = {}
        for block, own in self.of.items():
            if block.op == "affine":
                for axis, stride in zip(own, block.attr[1]):
                    if axis.is_reduced and not axis.needs_every_element:
                        marks.setdefault(axis, []).extend(_reaching(thresholds, block.attr[0], stride, axis.size))
        for axis, positions in marks.items():
            inside = [position for position in dict.fromkeys(positions) if 1 < position < axis.size - 2]
            centres = (1, axis.size - 2, *inside[:_MAX_THRESHOLDS])
            starts = {centre + step for centre in centres for step in (-1, 0, 1, 2)} - {axis.size}
            if 2 * len(starts) < axis.size:
                axis.runs = sorted(starts)
        self.elements = self._count()
        return any(axis.runs for axis in marks)

    def _mark(self, claim: Claim) -> None:
        sees_ties = any(block.op in ("gt", "eq") and _has_a_real_operand(block) for block in claim.opened)
        for axis in (axis for boxes in claim.arrays for block in boxes for axis in self.of[block]):
            axis.is_positional = axis.needs_every_element = True
        for block in claim.opened:
            if block.op == "affine":
                for axis in self.of[block]:
                    axis.is_positional = True
            elif block.inner:
                must_not_tie = claim.waives_ties and sees_ties and block.op == "max" and block.kind == REAL
                for axis in self.of[block][len(block.sizes) :]:
                    axis.is_reduced = True
                    if must_not_tie or block.op == "row":
                        axis.is_positional = axis.needs_every_element = True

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


def _reaching(thresholds: Sequence[int], offset: int, stride: int, size: int) -> Iterator[int]:
    """The positions at which `offset + stride * position` is a threshold, and those that far from an end."""
    for threshold in thresholds:
        if stride:
            yield from ((sign * threshold - offset) // stride for sign in (1, -1))
        yield from (threshold, size - threshold)


def _has_a_real_operand(block: Block) -> bool:
    return any(operand.kind == REAL for operand, _ in block.operands)
