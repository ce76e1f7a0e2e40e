"""The bits of integers, in terms of `floordiv`. A number has the same bits in every dtype that holds it."""

from __future__ import annotations

import itertools
import math

import torch

from structeq.ir.intervals import Interval
from structeq.logic.blocks import Blocks, Ref

_MAX_EDGES = 8  # between the zeros and the ones of a mask


def _bounded(value: Ref, low: int, high: int) -> Ref:
    """The caller knows more of this formula than the bounds of its terms say."""
    known = value[0].range
    value[0].range = Interval(max(known.low, low), min(known.high, high))
    return value


def as_integer(value: Ref) -> int | None:
    block = value[0]
    is_whole = block.op == "const" and not block.attr.symbols and block.attr.rational.denominator == 1
    return int(block.attr.rational) if is_whole else None


class Integers:
    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks

    def _times(self, value: Ref, factor: int) -> Ref:
        return self._blocks.mul(self._blocks.number(factor), value)

    def _quotient(self, value: Ref, divisor: int) -> Ref:
        return value if divisor == 1 else self._blocks.make("fn", "floordiv", [value, self._blocks.number(divisor)])

    def modulo(self, value: Ref, period: int, low: int = 0) -> Ref:
        """The number in `[low, low + period)` that differs from the value by a multiple of the period."""
        blocks, high = self._blocks, low + period - 1
        if value[0].range.lies_in(Interval(low, high)):
            return value
        periods = self._quotient(blocks.add(value, blocks.number(-low)), period)
        return _bounded(blocks.add(value, self._times(periods, -period)), low, high)

    def wrapped(self, value: Ref, dtype: torch.dtype) -> Ref:
        return self.modulo(value, 1 << torch.iinfo(dtype).bits, torch.iinfo(dtype).min)

    def shifted(self, op: str, value: Ref, count: int, dtype: torch.dtype) -> Ref:
        """Torch takes a count that is negative, or too large, for one that shifts every bit out."""
        bits = torch.iinfo(dtype).bits
        is_proper = 0 <= count < bits
        if op == "bitwise_right_shift":
            return self._quotient(value, 1 << (count if is_proper else bits - dtype.is_signed))
        return self.wrapped(self._times(value, 1 << count if is_proper else 0), dtype)

    def masked(self, op: str, value: Ref, mask: int) -> Ref | None:
        """`value & mask`, `value | mask` or `value ^ mask`. None for a mask with many runs of ones."""
        blocks = self._blocks
        bits = [0, *(mask >> place & 1 for place in range(mask.bit_length() + 1))]
        edges = {
            1 << place: bit - before for place, (before, bit) in enumerate(itertools.pairwise(bits)) if bit != before
        }
        if len(edges) > _MAX_EDGES:
            return None
        # Each edge adds, or takes away, all the bits from there upwards.
        common = blocks.add(*(self._times(self._quotient(value, at), sign * at) for at, sign in edges.items()))
        if op == "bitwise_and":
            result = _bounded(common, 0, mask) if mask >= 0 else common
        else:
            result = blocks.add(value, blocks.number(mask), self._times(common, -1 if op == "bitwise_or" else -2))
        ends = value[0].range.low, value[0].range.high, mask
        if not all(map(math.isfinite, ends)):
            return result
        span = 1 << math.ceil(max(max(ends), -1 - min(ends))).bit_length()  # no bit above those of the operands
        return _bounded(result, -span if min(ends) < 0 else 0, span - 1)
