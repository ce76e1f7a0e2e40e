"""What each elementwise op of the normal form means over the reals, and where it is defined."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from fractions import Fraction

import torch

from structeq.ir.intervals import UNIT, Interval
from structeq.ir.precision import saturates
from structeq.ir.primitives import PRIMITIVES, Trend
from structeq.logic.blocks import BOOLEAN, INTEGER, REAL, Block, Blocks, Ref, Traits, renamed
from structeq.logic.infinities import Extended, Infinities
from structeq.logic.integers import Integers, as_integer
from structeq.logic.literals import exact, logarithm
from structeq.logic.masks import Masks
from structeq.normalise.nest import Nest

_MAX_EXPONENT_HEIGHT = 10**4
_LINEAR_SOFTPLUS = 20
_LOWEST_FLOAT32 = -3.402823e38


def traits_of(dtype: torch.dtype) -> Traits:
    if dtype == torch.bool:
        return Traits(BOOLEAN, UNIT)
    if dtype.is_floating_point or dtype.is_complex:
        return Traits()
    return Traits(INTEGER, Interval(torch.iinfo(dtype).min, torch.iinfo(dtype).max))


def _computes_in_float64(node: Nest) -> bool:
    tensors = (operand.node for operand in node.operands if operand.node.op != "const")
    return any(part.dtype == torch.float64 for part in (node, *tensors))


def _hides_softplus_above(op: str, threshold: float) -> bool:
    """Whether the function is at its limit from there on, to 16 digits. `softplus(x) - x` adds 8 more."""
    primitive = PRIMITIVES[op]
    if threshold < _LINEAR_SOFTPLUS or primitive.trend is not Trend.RISING or primitive.limits is None:
        return False
    assert primitive.sample is not None, op
    return math.isfinite(primitive.limits[1]) and bool(primitive.sample(threshold) == primitive.limits[1])


class RealOps:
    def __init__(self, blocks: Blocks, smooths_softplus: bool) -> None:
        self.blocks, self.infinities = blocks, Infinities(blocks)
        self.masks, self._integers = Masks(blocks), Integers(blocks)
        self.assumes_no_overflow = False
        self._smooths_softplus, self.smoothed_a_softplus = smooths_softplus, False
        self._exponentials: dict[Block, Ref] = {}  # of the log-sums that may hold a mask

    def apply(self, node: Nest, operands: Sequence[Extended]) -> Extended:
        op, blocks, infinities = node.op, self.blocks, self.infinities
        if op == "copy":
            return operands[0]
        if op == "shift":
            return self._shift(operands[0])
        if op == "cast":
            return self._cast(node, operands[0])
        if op == "fn" and node.attr.function is torch.ops.aten.signbit.default:
            return self._sign_bit(node, operands[0])
        if op == "fn":
            return self._opaque(node.attr, operands, node.dtype)
        if op in ("not", "and", "or"):
            return infinities.real(blocks.apply(op, None, [operand.finite for operand in operands]))
        if op == "xor":
            return infinities.real(
                blocks.where(operands[0].finite, blocks.not_(operands[1].finite), operands[1].finite)
            )
        if op in ("ge", "maximum") and not _computes_in_float64(node):
            for value, floor in (operands, operands[::-1]) if op == "maximum" else (operands,):
                if self._is_never_below(value, floor):
                    return value if op == "maximum" else infinities.real(blocks.one)
        if op in ("gt", "eq"):
            return infinities.real(infinities.compare(op, *operands))
        if op == "ge" and any(operand.finite[0].may_be_undefined for operand in operands):
            # A NaN is neither below nor above.
            return infinities.real(blocks.or_(*(infinities.compare(part, *operands) for part in ("gt", "eq"))))
        if op == "ge":
            return infinities.real(blocks.not_(infinities.compare("gt", operands[1], operands[0])))
        if op == "where":
            return self._where(operands[0].finite, operands[1], operands[2])
        return self.wrapped(self._arithmetic(op, operands, node.dtype), node.dtype)

    def _shift(self, amount: Extended) -> Extended:
        """Its users do not depend on it, unless it may be as low as a mask."""
        infinities, zero = self.infinities, self.blocks.zero
        is_moderate = self.masks.is_masked(infinities.canonical(amount).finite) == zero
        is_moderate = is_moderate and (infinities.is_finite(amount) or not amount.finite[0].may_be_huge)
        return infinities.real(zero if is_moderate else infinities.canonical(amount).finite)

    def log_sum_exp(self, pieces: Sequence[tuple[Extended, dict[int, int]]]) -> Extended:
        """Each piece is a term, and the size of each index that it runs over."""
        infinities = self.infinities

        def total(shift: Extended) -> Extended:
            terms = ((infinities.add([term, infinities.negative(shift)]), bound) for term, bound in pieces)
            return infinities.add([infinities.sum(self._function("exp", term), bound) for term, bound in terms])

        shift = unshifted = infinities.real(self.blocks.zero)
        if any(term.finite[0].may_be_huge for term, _ in pieces):
            shift = self._shift(infinities.maximum([infinities.max(term, bound) for term, bound in pieces]))
        result = infinities.add([self._function("log", total(shift)), shift])
        if shift != unshifted and infinities.is_finite(result):
            (block, args), (plain, own) = result.finite, total(unshifted).finite
            self._exponentials[block] = plain, tuple(args.index(var) for var in own)
        return result

    def _exp(self, x: Ref) -> Ref:
        """`exp(a + logsumexp(v))` is `exp(a) * sum(exp(v))`. In that form a row of `v` may be masked entirely.

        Autograd's formula for the gradient of `logcumsumexp` has such rows.
        """
        if x[0].op == "add" and x[0].may_be_huge:
            terms = [renamed(operand, x[1]) for operand in x[0].operands]
            (block, args), *others = sorted(terms, key=lambda term: not term[0].may_be_huge)
            if block in self._exponentials and not any(other.may_be_huge for other, _ in others):
                return self.blocks.mul(renamed(self._exponentials[block], args), self._exp(self.blocks.add(*others)))
        return self.masks.exp(x)

    def _function(self, op: str, operand: Extended) -> Extended:
        return self.infinities.function(op, operand, functools.partial(self._unary, op))

    def _is_never_below(self, value: Extended, floor: Extended) -> bool:
        """`logits.clamp(min=finfo.min)` changes nothing, unless the logits hold a mask or are computed to be as low."""
        own, lowest = value.finite[0], floor.finite[0]
        if (
            lowest.op != "const"
            or lowest.range.high > _LOWEST_FLOAT32
            or own.may_be_nan
            or own.may_be_undefined
            or own.may_be_huge
        ):
            return False
        if not (self.infinities.is_finite(value) and self.infinities.is_finite(floor)):
            return False
        self.masks.were_used |= own.op != "leaf" and own.range.low < _LOWEST_FLOAT32
        return True

    def wrapped(self, value: Extended, dtype: torch.dtype) -> Extended:
        """Integers wrap. For int64 that is assumed not to happen, and the proof says so."""
        traits = traits_of(dtype)
        if traits.kind != INTEGER or value.finite[0].range.lies_in(traits.range):
            return value
        if dtype == torch.int64:
            self.assumes_no_overflow = True
            return value
        return self.infinities.real(self._integers.wrapped(value.finite, dtype))

    def _cast(self, node: Nest, value: Extended) -> Extended:
        """A cast to a float of 16 bits or more only rounds. Any other is an operation."""
        source, target = node.operands[0].node.dtype, node.dtype
        if target.is_floating_point and target.itemsize > 1:
            return value
        if not target.is_floating_point and not source.is_floating_point:
            return self.wrapped(value, target)
        if target.is_floating_point and saturates(target):  # so a clamp to its range before it changes nothing
            infinities = self.infinities
            lowest = infinities.real(self.blocks.constant(exact(int(torch.finfo(target).min))))
            raised = infinities.maximum([value, lowest])
            value = infinities.negative(infinities.maximum([infinities.negative(raised), lowest]))
        if target.is_floating_point or not self.infinities.is_finite(value):
            return self._opaque(("cast", target), [value], target, is_total=True)
        return self.wrapped(self.infinities.real(self._unary("trunc", value.finite)), target)

    def _opaque(
        self, name: object, operands: Sequence[Extended], dtype: torch.dtype, is_total: bool = False
    ) -> Extended:
        traits = traits_of(dtype)
        if not all(map(self.infinities.is_finite, operands)):
            return self.infinities.uninterpreted(name, operands, traits)
        parts = [operand.finite for operand in operands]
        value = self.blocks.make("fn", (name, traits), parts)
        if traits.kind == REAL and not is_total:
            value = self.blocks.require(
                "finite", value, self.blocks.make("fn", (name, "is defined", Traits(BOOLEAN, UNIT)), parts)
            )
        return self.infinities.real(value)

    def _sign_bit(self, node: Nest, value: Extended) -> Extended:
        """That of a zero, or of a NaN, is unknown."""
        blocks, x, unknown = self.blocks, value.finite, self._opaque(node.attr, [value], node.dtype)
        if not self.infinities.is_finite(value) or x[0].may_be_nan or x[0].may_be_undefined:
            return unknown
        is_negative = blocks.greater(blocks.zero, x)
        return self.infinities.real(blocks.where(blocks.equal(x, blocks.zero), unknown.finite, is_negative))

    def _where(self, condition: Ref, chosen: Extended, other: Extended) -> Extended:
        blocks, infinities = self.blocks, self.infinities
        is_plain = all(
            infinities.is_finite(value) and not value.finite[0].may_be_undefined for value in (chosen, other)
        )
        if condition[0].kind == BOOLEAN or not is_plain or condition in (blocks.zero, blocks.one):
            return infinities.where(condition, chosen, other)
        rest = blocks.add(blocks.one, blocks.negative(condition))  # a count of hits that is known to be 0 or 1
        return infinities.real(blocks.add(blocks.mul(condition, chosen.finite), blocks.mul(rest, other.finite)))

    def _arithmetic(self, op: str, operands: Sequence[Extended], dtype: torch.dtype) -> Extended:
        infinities, first = self.infinities, operands[0]
        if op == "add":
            return infinities.add(operands)
        if op == "neg":
            return infinities.negative(first)
        if op == "mul":
            return infinities.mul(first, operands[1])
        if op == "maximum":
            return infinities.maximum(operands)
        if op == "minimum":
            return infinities.negative(infinities.maximum([infinities.negative(operand) for operand in operands]))
        if op == "div" and infinities.is_finite(operands[1]):
            return infinities.mul(first, infinities.real(self._power(operands[1].finite, Fraction(-1))))
        if len(operands) == 1 and PRIMITIVES[op].domain is None:
            return self._opaque(op, operands, dtype)
        if len(operands) == 1:
            return self._function(op, first)
        are_finite = all(map(infinities.is_finite, operands))
        if are_finite and (result := self._binary(op, first.finite, operands[1].finite, dtype)) is not None:
            return infinities.real(result)
        return self._opaque(op, operands, dtype)

    def _power(self, base: Ref, exponent: Fraction) -> Ref:
        is_root = exponent.denominator != 1
        value = self.blocks.power(base, exponent if is_root else int(exponent))
        if is_root:
            value = self.blocks.require("nonnegative", value, base)
        return self.blocks.require("nonzero", value, base) if exponent < 0 else value

    def _unary(self, op: str, x: Ref) -> Ref:
        """A function is written in terms of others where it can be, so that fewer reach the algebra."""
        blocks = self.blocks
        match op:
            case "sqrt":
                return self._power(x, Fraction(1, 2))
            case "rsqrt":
                return self._power(x, Fraction(-1, 2))
            case "exp":
                return self._exp(x)
            case "exp2":
                return self._unary("exp", blocks.mul(x, blocks.constant(logarithm(2))))
            case "log2" | "log10":
                base = int(op.removeprefix("log"))
                return blocks.mul(self._unary("log", x), blocks.power(blocks.constant(logarithm(base)), -1))
            case "erfc":
                return blocks.add(blocks.one, blocks.negative(self._unary("erf", x)))
            case "tan":
                return blocks.mul(self._unary("sin", x), blocks.power(self._unary("cos", x), -1))
            case "ceil":
                return blocks.negative(self._unary("floor", blocks.negative(x)))
            case "trunc":
                return blocks.where(blocks.greater(blocks.zero, x), self._unary("ceil", x), self._unary("floor", x))
        if self._smooths_softplus:
            x = self._without_threshold(op, x)
        return self._on_its_domain(op, x)

    def _on_its_domain(self, op: str, x: Ref) -> Ref:
        blocks, domain = self.blocks, PRIMITIVES[op].domain
        assert domain is not None, op
        value = blocks.make("fn", op, [x])
        for end, is_open, side in ((domain.low, domain.open_low, 1), (domain.high, domain.open_high, -1)):
            if math.isfinite(end):
                margin = blocks.mul(blocks.number(side), blocks.add(x, blocks.number(-Fraction(end))))
                value = blocks.require("nonnegative", value, margin)
                if is_open:
                    value = blocks.require("nonzero", value, margin)
        return value

    def _without_threshold(self, op: str, value: Ref) -> Ref:
        """The operand of `op`, with a softplus that turns linear only where `op` has levelled off left curved.

        `F.softplus` is linear above 20, and the one under the tanh in `F.mish` is not.
        """
        if value[0].op != "where":
            return value
        condition, linear, curved = (renamed(operand, value[1]) for operand in value[0].operands)
        if condition[0].op != "gt":
            return value
        subject, threshold = (renamed(operand, condition[1]) for operand in condition[0].operands)
        if subject != linear or not _hides_softplus_above(op, threshold[0].range.ends[0]):
            return value
        blocks, power = self.blocks, self._unary("exp", linear)
        if curved not in (self._unary("log1p", power), self._unary("log", blocks.add(blocks.one, power))):
            return value
        self.smoothed_a_softplus = True
        return curved

    def _binary(self, op: str, x: Ref, y: Ref, dtype: torch.dtype) -> Ref | None:
        blocks = self.blocks
        if op == "pow":
            if y[0].op == "const" and not y[0].attr.symbols and (dtype.is_floating_point or y[0].attr.rational >= 0):
                exponent = y[0].attr.rational
                if abs(exponent.numerator) * exponent.denominator <= _MAX_EXPONENT_HEIGHT:
                    return self._power(x, exponent) if exponent else blocks.one
            is_positive = x[0].range.is_positive and dtype.is_floating_point
            return self._unary("exp", blocks.mul(y, self._unary("log", x))) if is_positive else None
        if op == "hypot":
            return self._power(blocks.add(blocks.mul(x, x), blocks.mul(y, y)), Fraction(1, 2))
        if op == "atan2":  # elsewhere it depends on the sign of a zero
            is_right = y[0].range.is_positive and not (x[0].may_be_undefined or y[0].may_be_undefined)
            return self._unary("atan", blocks.mul(x, blocks.power(y, -1))) if is_right else None
        if op.startswith("bitwise_"):
            return self._on_bits(op, x, y, dtype)
        if op == "remainder" and not dtype.is_floating_point and (period := as_integer(y) or 0) > 0:
            return self._integers.modulo(x, period)
        if op in ("floordiv", "remainder"):
            quotient = blocks.make("fn", "floordiv", [x, y])
        elif op in ("truncdiv", "fmod") and not dtype.is_floating_point:
            quotient = self._unary("trunc", blocks.mul(x, blocks.power(y, -1)))
        elif op in ("truncdiv", "fmod"):
            quotient = self._unary("trunc", blocks.mul(x, self._power(y, Fraction(-1))))
        else:
            return None
        if dtype.is_floating_point:  # integers raise instead, which is a condition on the whole program
            quotient = blocks.require("nonzero", quotient, y)
        return quotient if op.endswith("div") else blocks.add(x, blocks.negative(blocks.mul(quotient, y)))

    def _on_bits(self, op: str, x: Ref, y: Ref, dtype: torch.dtype) -> Ref | None:
        if PRIMITIVES[op].commutes and as_integer(x) is not None:
            x, y = y, x
        if (number := as_integer(y)) is None:
            return None if op.endswith("shift") else self._integers.combined(op, x, y)
        if op.endswith("shift"):
            return self._integers.shifted(op, x, number, dtype)
        return self._integers.masked(op, x, number)

    def literal(self, value: float, finite: Ref) -> Extended:
        blocks = self.blocks
        if math.isnan(value):
            return self.infinities.real(blocks.require("true", blocks.zero, blocks.zero))
        return Extended(finite, *(blocks.one if value == end else blocks.zero for end in (-math.inf, math.inf)))
