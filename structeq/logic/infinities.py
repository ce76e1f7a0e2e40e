"""Values that may be infinite.

Infinity is no element of a ring: `x + mask * -inf` is NaN, not a masked `x`. So a value is a finite formula and two
conditions, and each op says what it does to all three. Where no rule is exact, the op is uninterpreted.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

from structeq.ir.intervals import UNIT
from structeq.ir.primitives import PRIMITIVES
from structeq.logic import extremes
from structeq.logic.blocks import BOOLEAN, Blocks, Ref, Traits, renamed


class Extended(NamedTuple):
    finite: Ref  # means nothing where the value is infinite
    minus: Ref  # where it is -inf
    plus: Ref

    def renamed(self, names: Sequence[int]) -> Extended:
        if not self.minus[1] and not self.plus[1]:
            return Extended(renamed(self.finite, names), self.minus, self.plus)
        return Extended(*(renamed(part, names) for part in self))


class Infinities:
    def __init__(self, blocks: Blocks) -> None:
        self.blocks = blocks
        self._zero = blocks.zero

    def real(self, ref: Ref) -> Extended:
        return Extended(ref, self._zero, self._zero)

    def is_finite(self, value: Extended) -> bool:
        return value.minus == self._zero == value.plus

    def _is_infinite(self, value: Extended) -> Ref:
        return self.blocks.or_(value.minus, value.plus)

    def canonical(self, value: Extended) -> Extended:
        """Equal values have equal parts."""
        return value._replace(finite=self._unless(self._is_infinite(value), self._zero, value.finite))

    def or_its_sign(self, value: Extended) -> Ref:
        """The value, with -1 and 1 for the infinities."""
        blocks = self.blocks
        return self._unless(value.minus, blocks.minus_one, self._unless(value.plus, blocks.one, value.finite))

    def _unless(self, condition: Ref, special: Ref, usual: Ref) -> Ref:
        """`special` where the value is infinite. A NaN plus an infinity is still a NaN."""
        blocks = self.blocks
        if usual[0].may_be_undefined and condition != self._zero:
            special = blocks.add(special, blocks.mul(self._zero, usual))
        return blocks.where(condition, special, usual)

    def uninterpreted(self, name: Hashable, operands: Sequence[Extended], traits: Traits) -> Extended:
        """The result may be anything, infinite or NaN included, but it is the same for the same operands."""
        blocks, parts = self.blocks, [part for operand in operands for part in self.canonical(operand)]
        finite, minus, plus, is_defined = (
            blocks.make("fn", (name, part, traits if part == 0 else Traits(BOOLEAN, UNIT)), parts) for part in range(4)
        )
        finite = blocks.require("true", finite, is_defined)
        return (
            Extended(finite, minus, blocks.and_(plus, blocks.not_(minus))) if traits == Traits() else self.real(finite)
        )

    def negative(self, value: Extended) -> Extended:
        return Extended(self.blocks.negative(value.finite), value.plus, value.minus)

    def add(self, terms: Sequence[Extended]) -> Extended:
        blocks = self.blocks
        return self._total(
            blocks.add(*(t.finite for t in terms)),
            blocks.or_(*(t.minus for t in terms)),
            blocks.or_(*(t.plus for t in terms)),
        )

    def _total(self, finite: Ref, minus: Ref, plus: Ref) -> Extended:
        blocks = self.blocks
        if self._zero not in (minus, plus):  # inf - inf
            finite = blocks.require("true", finite, blocks.not_(blocks.and_(minus, plus)))
        return Extended(finite, minus, plus)

    def sum(self, term: Extended, bound: dict[int, int]) -> Extended:
        minus, plus = (self.blocks.reduce("any", None, [part], bound) for part in term[1:])
        return self._total(self.blocks.reduce("sum", None, [term.finite], bound), minus, plus)

    def mul(self, left: Extended, right: Extended) -> Extended:
        for value, factor in ((left, right), (right, left)):
            sign = factor.finite[0].range
            if self.is_finite(factor) and (sign.is_positive or sign.is_negative or self.is_finite(value)):
                product = self.blocks.mul(value.finite, factor.finite)
                return Extended(
                    product, *((value.plus, value.minus) if sign.is_negative else (value.minus, value.plus))
                )
        return self.uninterpreted("mul", sorted([left, right], key=lambda value: value.finite[0].serial), Traits())

    def where(self, condition: Ref, chosen: Extended, other: Extended) -> Extended:
        blocks = self.blocks
        if self.is_finite(chosen) and self.is_finite(other):
            extreme = self._as_an_extreme(condition, chosen.finite, other.finite)
            return self.real(extreme or blocks.where(condition, chosen.finite, other.finite))
        minus, plus = (
            blocks.or_(blocks.and_(condition, a), blocks.and_(blocks.not_(condition), b))
            for a, b in zip(chosen[1:], other[1:])
        )
        for infinite, usual in ((chosen, other), (other, chosen)):
            if self._is_infinite(infinite) == blocks.one and not (
                infinite.finite[0].may_be_undefined or usual.finite[0].may_be_undefined
            ):
                return Extended(usual.finite, minus, plus)
        return Extended(blocks.where(condition, chosen.finite, other.finite), minus, plus)

    def _as_an_extreme(self, condition: Ref, chosen: Ref, other: Ref) -> Ref | None:
        """`where(a > b, a, b)` is how a loop over tiles keeps a maximum, and `where(-a > -b, a, b)` a minimum."""
        blocks = self.blocks
        if condition[0].op == "not":
            condition, chosen, other = blocks.not_(condition), other, chosen
        are_plain = all(b.varies and not (b.may_be_nan or b.may_be_undefined) for b, _ in (chosen, other))
        if condition[0].op != "gt" or not are_plain:
            return None
        compared = [renamed(operand, condition[1]) for operand in condition[0].operands]
        if not any(block.op in ("max", "greatest") for block, _ in compared):
            return None
        if compared == [chosen, other]:
            return blocks.make("greatest", None, compared)
        if compared == [blocks.negative(chosen), blocks.negative(other)]:
            return blocks.negative(blocks.make("greatest", None, compared))
        return None

    def function(self, name: str, value: Extended, on_reals: Callable[[Ref], Ref]) -> Extended:
        if self.is_finite(value):
            return self.real(on_reals(value.finite))
        limits = PRIMITIVES[name].limits
        if limits is None:
            return self.uninterpreted(name, [value], Traits())
        blocks, operand = self.blocks, value.finite
        if any(map(math.isnan, limits)):  # what stands in for an infinity must lie in the domain
            operand = self._unless(self._is_infinite(value), blocks.one, operand)
        finite = on_reals(operand)
        infinite = {-math.inf: [self._zero], math.inf: [self._zero]}
        for condition, limit in zip((value.minus, value.plus), limits):
            if math.isnan(limit):
                finite = blocks.require("true", finite, blocks.not_(condition))
            elif math.isinf(limit):
                infinite[limit].append(condition)
            else:
                finite = self._unless(condition, blocks.number(Fraction(limit)), finite)
        return Extended(finite, blocks.or_(*infinite[-math.inf]), blocks.or_(*infinite[math.inf]))

    def _floored(self, value: Extended) -> Ref:
        return self._unless(value.minus, self.blocks.lowest, value.finite)

    def maximum(self, candidates: Sequence[Extended]) -> Extended:
        blocks = self.blocks
        kept = [c for c in candidates if c.minus != blocks.one or c.finite[0].may_be_undefined] or list(candidates[:1])
        kept = [c for c in kept if not any(self._outweighs(other, c) for other in kept)]
        if len(kept) == 1:
            return kept[0]
        if any(candidate.finite[0].op in ("max", "greatest") for candidate in kept):
            finite = blocks.make("greatest", None, [self._floored(candidate) for candidate in kept])
            return Extended(finite, blocks.and_(*(c.minus for c in kept)), blocks.or_(*(c.plus for c in kept)))
        return functools.reduce(self._larger, kept)

    def _outweighs(self, reduced: Extended, constant: Extended) -> bool:
        """As the greatest magnitude in a row does the zeros that pad it, or a softmax's sum a floor of 1."""
        high, low = reduced.finite[0], constant.finite[0]
        is_a_reduction = high.op in ("max", "greatest", "sum") and high.varies
        if not is_a_reduction or low.varies or high.range.low < low.range.high:
            return False
        return (
            self.is_finite(reduced)
            and self.is_finite(constant)
            and not (high.may_be_undefined or high.may_be_nan or low.may_be_undefined)
        )

    def _larger(self, left: Extended, right: Extended) -> Extended:
        blocks = self.blocks
        if left.finite[0].op == "const":
            left, right = right, left
        is_plain = not any(block.may_be_undefined or block.may_be_nan for block, _ in (left.finite, right.finite))
        is_larger = is_plain and left.finite[0].range.low > right.finite[0].range.high
        both = left.finite if is_larger else blocks.make("maximum", None, [left.finite, right.finite])
        finite = self._unless(left.minus, right.finite, self._unless(right.minus, left.finite, both))
        return Extended(finite, blocks.and_(left.minus, right.minus), blocks.or_(left.plus, right.plus))

    def max(self, term: Extended, bound: dict[int, int]) -> Extended:
        blocks = self.blocks
        minus = blocks.not_(blocks.reduce("any", None, [blocks.not_(term.minus)], bound))
        plus = blocks.reduce("any", None, [term.plus], bound)
        return Extended(extremes.maximum(blocks, self._floored(term), bound), minus, plus)

    def compare(self, relation: str, left: Extended, right: Extended) -> Ref:
        blocks = self.blocks
        asks_if_finite = left.finite == right.finite or not (self.is_finite(left) and self.is_finite(right))
        if asks_if_finite and (left.finite[0].may_be_nan or right.finite[0].may_be_nan):
            return self._unknown_comparison(relation, left, right)
        usual = blocks.apply(relation, None, [left.finite, right.finite])
        if self.is_finite(left) and self.is_finite(right):
            return usual
        if relation == "eq":
            special = blocks.or_(blocks.and_(left.minus, right.minus), blocks.and_(left.plus, right.plus))
        else:
            special = blocks.or_(
                blocks.and_(left.plus, blocks.not_(right.plus)), blocks.and_(right.minus, blocks.not_(left.minus))
            )
        are_finite = blocks.not_(blocks.or_(self._is_infinite(left), self._is_infinite(right)))
        at_poles = [
            blocks.and_(self._is_undefined(value.finite), self._unknown_comparison(relation, left, right))
            for value in (left, right)
            if value.finite[0].may_be_undefined
        ]
        return blocks.or_(special, blocks.and_(are_finite, usual), *at_poles)

    def _is_undefined(self, value: Ref) -> Ref:
        """False once the value's doubts are settled. `log(0)` is an infinity that its parts do not show."""
        blocks = self.blocks
        return blocks.not_(blocks.equal(blocks.mul(self._zero, value), self._zero))

    def _unknown_comparison(self, relation: str, left: Extended, right: Extended) -> Ref:
        parts = [*self.canonical(left), *self.canonical(right)]
        return self.blocks.make("fn", (relation, Traits(BOOLEAN, UNIT)), parts)
