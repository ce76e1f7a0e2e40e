"""The product of a row, from the sum of its logarithms and the counts of its zeros and of its negative factors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

from structeq.ir.intervals import UNIT
from structeq.logic.blocks import REAL, Block, Ref, renamed
from structeq.logic.infinities import Extended, Infinities
from structeq.logic.integers import Integers


class _Tallies(NamedTuple):
    """Each of these is, for a product, the sum of what it is for the factors."""

    logarithm: Ref  # of the magnitude, with the zeros left out
    zeros: Ref
    negatives: Ref


class Products:
    def __init__(self, infinities: Infinities) -> None:
        self._infinities, self._blocks = infinities, infinities.blocks
        self._known: dict[Block, _Tallies] = {}  # so that a product of products is one product

    def of(self, pieces: Sequence[tuple[Extended, dict[int, int]]]) -> Extended:
        """Each piece is a factor, and the size of each index that it runs over."""
        blocks, infinities, zero = self._blocks, self._infinities, self._blocks.zero
        # An infinity counts as its sign, and then makes the whole product infinite, or NaN if another factor is zero.
        finite = functools.reduce(blocks.mul, [self._over(infinities.or_its_sign(v), bound) for v, bound in pieces])
        is_infinite = blocks.or_(*(blocks.reduce("any", None, [end], bound) for v, bound in pieces for end in v[1:]))
        if is_infinite == zero:
            return infinities.real(finite)
        return Extended(
            blocks.require("true", finite, blocks.not_(blocks.and_(is_infinite, blocks.equal(finite, zero)))),
            blocks.and_(is_infinite, blocks.greater(zero, finite)),
            blocks.and_(is_infinite, blocks.greater(finite, zero)),
        )

    def _over(self, factor: Ref, bound: dict[int, int]) -> Ref:
        if not bound:
            return factor
        blocks, zero = self._blocks, self._blocks.zero
        tallies = _Tallies(*(blocks.reduce("sum", None, [tally], bound) for tally in self._tallies(factor)))
        magnitude = blocks.one if tallies.logarithm == zero else blocks.make("fn", "exp", [tallies.logarithm])
        is_odd = Integers(blocks).modulo(tallies.negatives, 2)
        signed = blocks.mul(magnitude, blocks.add(blocks.one, blocks.mul(blocks.number(-2), is_odd)))
        block, args = result = blocks.where(blocks.greater(tallies.zeros, zero), zero, signed)
        if block.op == "where" and all(var in args for _, own in tallies for var in own):
            self._known[block] = _Tallies(*((tally, tuple(map(args.index, own))) for tally, own in tallies))
        return result

    def _tallies(self, factor: Ref) -> _Tallies:
        blocks, zero, (block, args) = self._blocks, self._blocks.zero, factor
        if block in self._known:
            return _Tallies(*(renamed(tally, args) for tally in self._known[block]))
        if block.range.is_positive:
            return _Tallies(blocks.make("fn", "log", [factor]), zero, zero)
        is_zero = blocks.equal(factor, zero)
        if block.kind != REAL and block.range.lies_in(UNIT):
            return _Tallies(zero, is_zero, zero)
        is_signed = block.range.low < 0
        magnitude = blocks.where(is_zero, blocks.one, blocks.make("fn", "abs", [factor]) if is_signed else factor)
        negatives = blocks.greater(zero, factor) if is_signed else zero
        return _Tallies(blocks.make("fn", "log", [magnitude]), is_zero, negatives)
