"""A window like a given one, in which the axes whose positions matter are short.

Sizes, thresholds, ranges of integers and the digits of addresses keep their order, and the small gaps between them.
That is only a likeness: what is false there counts against the algebra only if it claims that too.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator

from structeq.index.strided import Box
from structeq.ir.graph import contiguous_strides
from structeq.ir.intervals import Interval
from structeq.logic.blocks import INTEGER, REAL, Block, Blocks, Ref, Traits, renamed
from structeq.logic.literals import exact
from structeq.logic.polynomials import Unknown
from structeq.logic.second_opinion.axes import Axes
from structeq.logic.second_opinion.claims import Claim

_WIDEST_GAP = 4


def shortened(claim: Claim, axes: Axes) -> Claim:
    return _Shortening(claim, axes).claim()


class _Shortening:
    def __init__(self, claim: Claim, axes: Axes) -> None:
        self._claim, self._axes, self._blocks = claim, axes, Blocks()
        self._images: dict[Block, Ref] = {}
        self._smaller = {0: 0}
        for before, number in itertools.pairwise(sorted({0, *map(abs, self._integers())})):
            self._smaller[number] = self._smaller[before] + min(number - before, _WIDEST_GAP)

    def claim(self) -> Claim:
        claim, unknowns = self._claim, dict[Block, Unknown]()
        places = {
            block: (array, self._box(block, box, _units(boxes.values())))
            for array, boxes in enumerate(claim.arrays)
            for block, box in boxes.items()
        }
        for block, known in claim.unknowns.items():
            known = self._unknown(block, known)
            traits = Traits(known.kind, known.range)
            source, box = places.get(block) or (block, Box(0, known.sizes, contiguous_strides(known.sizes)))
            self._images[block] = self._blocks.leaf("leaf", (source, box, "value", traits), known.sizes)
            unknowns[self._images[block][0]] = known
        for block in claim.opened:
            self._images[block] = self._rebuilt(block)
        left, right = (renamed(self._images[block], args) for block, args in (claim.left, claim.right))
        return Claim.above(unknowns, left, claim.ratio, right, unknowns.__getitem__, claim.waives_ties).with_addresses()

    def _integers(self) -> Iterator[int]:
        yield from (axis.size for axis in self._axes.all if axis.is_positional)
        for boxes in self._claim.arrays:
            units = _units(boxes.values())
            yield from (larger // smaller for smaller, larger in itertools.pairwise(units))
            yield from (digit for box in boxes.values() for digit in _digits(box.offset, units))
        for known in self._claim.unknowns.values():
            if known.kind == INTEGER:
                ends = (*known.range.ends, *itertools.chain(*known.domain))
                yield from (int(end) for end in ends if math.isfinite(end))
        for block in self._claim.opened:
            if block.op == "affine":
                yield from (block.attr[0], *block.attr[1])
            elif _is_on_integers(block):
                yield from (int(operand.attr.rational) for operand, _ in block.operands if operand.op == "const")

    def _small(self, number: int) -> int:
        return self._smaller[number] if number >= 0 else -self._smaller[-number]

    def _end(self, end: float) -> float:
        return self._small(int(end)) if math.isfinite(end) else end

    def _sizes(self, block: Block) -> tuple[int, ...]:
        return tuple(self._small(axis.size) if axis.is_positional else axis.size for axis in self._axes.of[block])

    def _box(self, block: Block, box: Box, units: list[int]) -> Box:
        smaller = {1: 1}
        for unit, larger in itertools.pairwise(units):
            smaller[larger] = smaller[unit] * self._small(larger // unit)
        offset = sum(smaller[unit] * self._small(digit) for unit, digit in zip(units, _digits(box.offset, units)))
        strides = tuple(stride and smaller[abs(stride)] * (1 if stride > 0 else -1) for stride in box.strides)
        return Box(offset, self._sizes(block), strides)

    def _unknown(self, block: Block, known: Unknown) -> Unknown:
        known = known._replace(sizes=self._sizes(block))
        if known.kind != INTEGER:
            return known
        low, high = map(self._end, known.range.ends)
        domain = tuple((self._end(first), self._end(last)) for first, last in known.domain)
        return known._replace(range=known.range._replace(low=low, high=high), domain=domain)

    def _rebuilt(self, block: Block) -> Ref:
        blocks, attr = self._blocks, block.attr
        if block.op == "affine":
            attr = (self._small(attr[0]), tuple(map(self._small, attr[1])))
        if not block.operands:
            return blocks.leaf(block.op, attr, self._sizes(block))
        operands = [
            blocks.constant(exact(self._small(int(operand.attr.rational))))
            if operand.op == "const" and _is_on_integers(block)
            else renamed(self._images[operand], args)
            for operand, args in block.operands
        ]
        if block.op == "row":
            attr = self._ranking(block, *operands[:2])
        return blocks.make(block.op, attr, operands, range(len(block.sizes), len(block.sizes) + len(block.inner)))

    def _ranking(self, block: Block, position: Ref, places: Ref) -> object:
        kind, layout, _ = block.attr
        if kind[0] == "topk":
            kind = ("topk", self._smaller.get(kind[1], int(position[0].range.high) + 1), *kind[2:])
        return kind, layout, Traits(INTEGER, Interval(0, places[0].range.high))


def _units(boxes: Iterable[Box]) -> list[int]:
    """The strides of an array, in rising order."""
    return sorted({1, *(abs(stride) for box in boxes for stride in box.strides if stride)})


def _digits(address: int, units: list[int]) -> list[int]:
    digits = []
    for unit in reversed(units):
        digit, address = divmod(address, unit)
        digits.append(digit)
    return digits[::-1]


def _is_on_integers(block: Block) -> bool:
    return all(operand.kind != REAL for operand, _ in block.operands)
