"""What blocks know of a maximum: it commutes with a monotonic function, and one of its terms attains it."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from structeq.ir import intervals
from structeq.ir.intervals import Interval
from structeq.ir.primitives import PRIMITIVES, Trend
from structeq.logic.blocks import REAL, Block, Blocks, Ref, renamed

_MAX_DEPTH = 8  # of the ops that are taken out of a maximum


class _Step(NamedTuple):
    """A block as a monotonic function of the one operand that moves along the reduced indices."""

    block: Block
    operands: list[Ref]
    moving: int
    rises: bool

    @property
    def is_linear(self) -> bool:
        return self.block.op == "add" or (self.block.op == "mul" and self.operands[1 - self.moving][0].op == "const")


def maximum(blocks: Blocks, term: Ref, bound: dict[int, int]) -> Ref:
    """max f(x) = f(max x) if f rises, and f(min x) if it falls. The algebra does that itself for a linear f."""
    steps, inner = list[_Step](), term
    while len(steps) < _MAX_DEPTH and (step := _as_monotonic(inner, bound)):
        steps.append(step)
        inner = step.operands[step.moving]
    while steps and steps[-1].is_linear:
        steps.pop()
    if not steps:
        return blocks.reduce("max", None, [term], bound)
    inner = steps[-1].operands[steps[-1].moving]
    if sum(not step.rises for step in steps) % 2:
        value = blocks.negative(blocks.reduce("max", None, [blocks.negative(inner)], bound))
    else:
        value = blocks.reduce("max", None, [inner], bound)
    for block, operands, moving, _ in reversed(steps):
        value = blocks.apply(block.op, block.attr, [*operands[:moving], value, *operands[moving + 1 :]])
    return value


def _as_monotonic(value: Ref, bound: Collection[int]) -> _Step | None:
    block = value[0]
    if block.inner or block.kind != REAL or block.may_be_undefined or block.may_be_nan or block.may_be_huge:
        return None
    operands = [renamed(operand, value[1]) for operand in block.operands]
    moving = [place for place, (_, args) in enumerate(operands) if any(var in bound for var in args)]
    if len(moving) != 1:
        return None
    rises = _rises(block, moving[0])
    return None if rises is None else _Step(block, operands, moving[0], rises)


def _rises(block: Block, moving: int) -> bool | None:
    """Whether it never falls as that operand rises. False if it never rises, and None if it may do both."""
    if block.op in ("add", "maximum"):
        return True
    if block.op == "mul":
        factor = block.operands[1 - moving][0].range
        return True if factor.low >= 0 else False if factor.high <= 0 else None
    if block.op == "pow":
        base = block.operands[0][0].range
        return bool(block.attr > 0) if base.is_positive or (base.low >= 0 and block.attr > 0) else None
    if block.op == "fn" and isinstance(block.attr, str) and PRIMITIVES[block.attr].is_monotonic:
        return PRIMITIVES[block.attr].trend is Trend.RISING
    return None


def note_attained_maximum(blocks: Blocks, total: Ref) -> None:
    """One term of `sum(exp(x - max(x)))` is 1, and so is one of `sum(x == max(x))`."""
    block = total[0]
    if block.op != "sum" or len(block.operands) != 1 or block.may_be_undefined:
        return
    (pair,), bound = block.operands, dict(enumerate(block.inner, len(block.sizes)))
    is_an_exponential = pair[0].op == "fn" and pair[0].attr == "exp"
    if is_an_exponential:
        pair = renamed(pair[0].operands[0], pair[1])
    if pair[0].op != ("add" if is_an_exponential else "eq") or len(pair[0].operands) != 2:
        return
    operands = [renamed(operand, pair[1]) for operand in pair[0].operands]
    fixed, moving = operands if bound.keys().isdisjoint(operands[0][1]) else operands[::-1]
    if moving[0].may_be_nan or not fixed[0].operands or not bound.keys().isdisjoint(fixed[1]):
        return
    value = blocks.negative(fixed) if is_an_exponential else fixed
    if value == maximum(blocks, moving, bound) or blocks.negative(value) == maximum(
        blocks, blocks.negative(moving), bound
    ):
        block.range = intervals.larger(block.range, Interval(1, 1))
