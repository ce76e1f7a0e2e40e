"""The numbers at which a window may change from one formula to another."""

from __future__ import annotations

import itertools
from fractions import Fraction
from typing import NamedTuple

from structeq.ir.primitives import NOWHERE_CONSTANT
from structeq.logic.blocks import Block
from structeq.logic.second_opinion.claims import Claim

_DECIDING = frozenset({"gt", "eq", "maximum", "greatest", "max", "any", "row", "where", "not", "and", "or"})
_MAX_PAIRED = 6  # constants whose ratios and differences count too
_LARGEST = 1 << 40


class Thresholds(NamedTuple):
    """Without their signs."""

    has_cases: bool
    reals: list[Fraction]
    integers: list[int]


def thresholds_of(claim: Claim) -> Thresholds:
    """The constants beneath each comparison or step, and what `a * x > b` and `i + a > b` make of two of them."""
    compared, has_cases = set[Block](), False
    constants, offsets, strides = set[Fraction](), set[int](), set[int]()
    for block in reversed(claim.opened):
        decides = _decides(block)
        has_cases |= decides
        if block not in compared:
            if decides:
                compared.update(operand for operand, _ in block.operands[: 1 if block.op == "where" else None])
        elif block.op == "const":
            constants.add(abs(block.attr.rational))
        elif block.op == "affine":
            offsets.add(abs(block.attr[0]))
            strides.update(abs(stride) for stride in block.attr[1] if abs(stride) > 1)
        else:
            compared.update(operand for operand, _ in block.operands)
    reals = sorted(value for value in constants if value and 1e-30 < value < 1e30)
    ratios = {a / b for a, b in itertools.permutations(reals[-_MAX_PAIRED:], 2)}
    periods = (value.denominator for value in reals if value.numerator == 1)
    whole = sorted(value for value in {0, *offsets, *map(int, reals), *periods} if value < _LARGEST)
    gaps = {b + sign * a for a, b in itertools.combinations(whole[-_MAX_PAIRED:], 2) for sign in (1, -1)}
    steps = {value // stride for value in whole for stride in strides}
    return Thresholds(has_cases, [*reals, *reals, *sorted(ratios)], [*whole, *sorted(gaps | steps)])


def _decides(block: Block) -> bool:
    if block.op == "fn":
        return block.attr == "abs" or block.attr not in NOWHERE_CONSTANT
    return block.op in _DECIDING
