"""The bits of integers, in terms of `floordiv`. A number has the same bits in every dtype that holds it."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from structeq.ir.intervals import UNIT, Interval
from structeq.logic.blocks import INTEGER, REAL, Block, Blocks, Ref, Traits

_MAX_EDGES = 8  # between the zeros and the ones of a mask
_MAX_DEPTH = 6  # of the sums and products in which factors of two are looked for
_WIDEST = 64  # bits


def _bounded(value: Ref, low: int, high: int) -> Ref:
    """The caller knows more of this formula than the bounds of its terms say."""
    known = value[0].range
    value[0].range = Interval(max(known.low, low), min(known.high, high))
    return value


def _no_wider_than(result: Ref, operands: Sequence[Interval]) -> Ref:
    """The result of `&`, `|` or `^` has no bit above those of its operands."""
    ends = [end for operand in operands for end in operand.ends]
    if not all(map(math.isfinite, ends)):
        return result
    span = 1 << math.ceil(max(max(ends), -1 - min(ends))).bit_length()
    return _bounded(result, -span if min(ends) < 0 else 0, span - 1)


def as_integer(value: Ref) -> int | None:
    block = value[0]
    is_whole = block.op == "const" and not block.attr.symbols and block.attr.rational.denominator == 1
    return int(block.attr.rational) if is_whole else None


def _low_zeros(block: Block, depth: int = 0) -> int:
    """How many of an integer's lowest bits are sure to be zero."""
    if (number := as_integer((block, ()))) is not None:
        return (number & -number).bit_length() - 1 if number else _WIDEST
    if block.op not in ("add", "mul") or block.kind == REAL or depth == _MAX_DEPTH:
        return 0
    counts = [_low_zeros(operand, depth + 1) for operand, _ in block.operands]
    return min(counts) if block.op == "add" else sum(counts)


def _lies_below(low: Block, high: Block) -> bool:
    """Whether every one in the first lies below every one in the second, as when two fields are packed."""
    return low.range.lies_in(Interval(0, (1 << _low_zeros(high)) - 1))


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
        return self._from_common_bits(op, value, blocks.number(mask), common)

    def combined(self, op: str, x: Ref, y: Ref) -> Ref:
        """`x & y`, `x | y` or `x ^ y`. All three follow from the bits that the two have in common."""
        blocks = self._blocks
        if x == y:
            common = x
        elif all(value[0].range.lies_in(UNIT) for value in (x, y)):
            common = blocks.mul(x, y)
        elif _lies_below(x[0], y[0]) or _lies_below(y[0], x[0]):
            common = blocks.mul(blocks.zero, blocks.add(x, y))  # which keeps what may be undefined
        else:  # an unknown function of their sum and their product, so that their order does not count
            common = blocks.make("fn", ("bitwise_and", Traits(INTEGER)), [blocks.add(x, y), blocks.mul(x, y)])
        return self._from_common_bits(op, x, y, common)

    def _from_common_bits(self, op: str, x: Ref, y: Ref, common: Ref) -> Ref:
        ranges = x[0].range, y[0].range
        if limits := [own.high for own in ranges if own.low >= 0 and math.isfinite(own.high)]:
            _bounded(common, 0, math.ceil(min(limits)))
        common = _no_wider_than(common, ranges)
        if op == "bitwise_and":
            return common
        return _no_wider_than(self._blocks.add(x, y, self._times(common, -1 if op == "bitwise_or" else -2)), ranges)
