"""Elementwise ops."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from structeq.ir.primitives import FUNCTIONS, TRUNCATIONS
from structeq.normalise.rules.registry import Context, NoRule, rule
from structeq.normalise.value import Number, Value

Operand = Value | Number


def _unary(op: str, c: Context, x: Value) -> Value:
    if op in TRUNCATIONS and not c.dtype.is_floating_point:
        return x
    if c.dtype == torch.bool:
        raise NoRule
    return c.operand(x).apply(op)


for _name in sorted(FUNCTIONS):
    rule(f"{_name} prims::{_name}")(functools.partial(_unary, _name))
rule("sgn")(functools.partial(_unary, "sign"))


def _binary(op: str, c: Context, x: Operand, y: Operand) -> Value:
    if c.dtype == torch.bool:
        op = {"maximum": "or", "minimum": "and"}[op]
    if op not in ("maximum", "minimum") and not c.dtype.is_floating_point:  # dividing an integer by zero raises
        c.builder.use_as_index(c.operand(y).equals(0), 0, 1)
    return c.operand(x).apply(op, c.operand(y))


rule("maximum clamp_min clamp_min.Tensor prims::maximum")(functools.partial(_binary, "maximum"))
rule("minimum clamp_max clamp_max.Tensor prims::minimum")(functools.partial(_binary, "minimum"))
rule("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor prims::remainder")(
    functools.partial(_binary, "remainder")
)
rule("fmod.Tensor fmod.Scalar prims::fmod")(functools.partial(_binary, "fmod"))
rule("hypot")(functools.partial(_binary, "hypot"))
rule("atan2")(functools.partial(_binary, "atan2"))
rule("floor_divide floor_divide.Scalar")(functools.partial(_binary, "floordiv"))


def _scaled(c: Context, x: Operand, alpha: Number) -> Value:
    return c.operand(x) if alpha == 1 else c.operand(x).widened() * alpha


@rule("add.Tensor add.Scalar prims::add")
def add(c: Context, x: Operand, y: Operand, alpha: Number = 1) -> Value:
    return c.operand(x) + _scaled(c, y, alpha)


@rule("sub.Tensor sub.Scalar prims::sub")
def sub(c: Context, x: Operand, y: Operand, alpha: Number = 1) -> Value:
    return c.operand(x) - _scaled(c, y, alpha)


@rule("rsub.Tensor rsub.Scalar")
def rsub(c: Context, x: Operand, y: Operand, alpha: Number = 1) -> Value:
    return sub(c, y, x, alpha)


@rule("mul.Tensor mul.Scalar prims::mul")
def mul(c: Context, x: Operand, y: Operand) -> Value:
    return c.operand(x) * c.operand(y)


@rule("div.Tensor div.Scalar div.Tensor_mode div.Scalar_mode")
def div(c: Context, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    return _binary(f"{rounding_mode or ''}div", c, x, y)


@rule("prims::div")
def prims_div(c: Context, x: Operand, y: Operand) -> Value:
    return div(c, x, y, None if c.dtype.is_floating_point else "trunc")


@rule("reciprocal prims::reciprocal")
def reciprocal(c: Context, x: Value) -> Value:
    return 1 / c.operand(x)


@rule("pow.Tensor_Scalar pow.Tensor_Tensor pow.Scalar prims::pow")
def power(c: Context, x: Operand, exponent: Operand) -> Value:
    if c.dtype == torch.bool:
        raise NoRule
    base = c.operand(x)
    if isinstance(exponent, Value):
        return base.apply("pow", c.operand(exponent))
    if exponent == 0:
        return c.full(c.shape, 1, c.dtype)
    if exponent == 2:
        return base * base
    special = {0.5: "sqrt", -0.5: "rsqrt"}.get(exponent)
    return base.apply(special) if special else base.apply("pow", c.operand(exponent))


@rule("addcmul")
def addcmul(c: Context, x: Value, y: Value, z: Value, *, value: Number = 1) -> Value:
    return c.operand(x) + c.operand(y).widened() * value * c.operand(z)


@rule("addcdiv")
def addcdiv(c: Context, x: Value, y: Value, z: Value, *, value: Number = 1) -> Value:
    return c.operand(x) + c.operand(y).widened() * value / c.operand(z)


@rule("lerp.Scalar lerp.Tensor")
def lerp(c: Context, start: Value, end: Value, weight: Operand) -> Value:
    start = start.widened()
    if not isinstance(weight, Value | complex) and abs(weight) >= 0.5:  # from the nearer end, as the kernel does it
        return end - (end - start) + (end - start) * weight
    return start + (end - start) * weight


@rule("relu")
def relu(c: Context, x: Value) -> Value:
    return x.apply("maximum", 0)


@rule("clamp clamp.Tensor")
def clamp(c: Context, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = c.operand(x) if min is None else _binary("maximum", c, x, min)
    return x if max is None else _binary("minimum", c, x, max)


@rule("hardtanh")
def hardtanh(c: Context, x: Value, low: Number = -1, high: Number = 1) -> Value:
    return clamp(c, x, low, high)


@rule("where.self prims::where")
def where(c: Context, condition: Value, chosen: Operand, other: Operand) -> Value:
    return condition.to(torch.bool).where(c.operand(chosen), c.operand(other))


@rule("masked_fill.Scalar masked_fill.Tensor")
def masked_fill(c: Context, x: Value, mask: Value, value: Operand) -> Value:
    return where(c, mask, value if isinstance(value, Value) else c.full([], value, c.dtype), x)


@rule("hardshrink_backward softshrink_backward")
def shrink_backward(c: Context, grad: Value, x: Value, threshold: Number) -> Value:
    return ((x >= -threshold) & (x <= threshold)).where(0, grad)


def stabiliser(amount: Value) -> Value:
    """For an amount on which the rule's results do not depend, over the reals."""
    return amount.apply("shift")


def _softplus(x: Value) -> Value:
    shift = stabiliser(x.apply("maximum", 0))
    return shift + ((x - shift).apply("exp") + (-shift).apply("expm1")).apply("log1p")


@rule("log_sigmoid_forward")
def log_sigmoid(c: Context, x: Value) -> tuple[Value, Value]:
    """The second result is what the kernel saves for its backward."""
    return -_softplus(-x.widened()), (-x.widened().apply("abs")).apply("exp")


def _logaddexp(exp: str, log: str, c: Context, x: Value, y: Value) -> Value:
    x, y = c.operand(x).widened(), c.operand(y).widened()
    shift = stabiliser(x.apply("maximum", y))
    return shift + ((x - shift).apply(exp) + (y - shift).apply(exp)).apply(log)


rule("logaddexp")(functools.partial(_logaddexp, "exp", "log"))
rule("logaddexp2")(functools.partial(_logaddexp, "exp2", "log2"))


def _common_dtype(*operands: Operand) -> torch.dtype:
    """Torch's promotion: a number or a 0-d tensor counts only where its kind (bool, int, float) is higher."""

    def kind(dtype: torch.dtype) -> int:
        return 2 if dtype.is_floating_point else int(dtype != torch.bool)

    ranked = []
    for operand in operands:
        if isinstance(operand, Value):
            ranked.append((kind(operand.dtype), 2 if operand.ndim else 1, operand.dtype))
        else:
            dtype = {bool: torch.bool, int: torch.int64}.get(type(operand), torch.float32)
            ranked.append((kind(dtype), 0, dtype))
    top = max(entry[:2] for entry in ranked)
    return functools.reduce(torch.promote_types, [entry[2] for entry in ranked if entry[:2] == top])


def _compare(relation: Callable[[Value, Value], Value], c: Context, x: Operand, y: Operand) -> Value:
    dtype = _common_dtype(x, y)
    return relation(c.operand(x, dtype), c.operand(y, dtype))


_RELATIONS: dict[str, Callable[[Any, Any], Any]] = {
    **{name: getattr(operator, name) for name in ("gt", "ge", "lt", "le")},
    "eq": Value.equals,
    "ne": lambda x, y: ~x.equals(y),
}
for _name, _relation in _RELATIONS.items():
    rule(f"{_name}.Tensor {_name}.Scalar prims::{_name}")(functools.partial(_compare, _relation))


@rule("isin.Tensor_Tensor isin.Tensor_Scalar")
def isin(c: Context, x: Value, choices: Operand, *, assume_unique: bool = False, invert: bool = False) -> Value:
    if assume_unique:  # the kernel then goes wrong on repeats
        raise NoRule
    dtype = _common_dtype(x, choices)
    choices = c.operand(choices, dtype)
    is_found = x.to(dtype).unsqueeze(-1).equals(choices.reshape([choices.numel])).any([-1])
    return ~is_found if invert else is_found


def _logical(op: str, c: Context, *operands: Operand) -> Value:
    first, *rest = (c.operand(operand, torch.bool) for operand in operands)
    return first.apply(op, *rest)


def _bitwise(op: str, c: Context, *operands: Operand) -> Value:
    if c.dtype == torch.bool:
        return _logical(op, c, *operands)
    first, *rest = (c.operand(operand) for operand in operands)
    if op == "not":
        return first.apply("bitwise_xor", -1)
    for value, mask in ((first, rest[0]), (rest[0], first)):
        ones = mask.number
        if op == "and" and isinstance(ones, int) and 0 <= ones < torch.iinfo(c.dtype).max and not ones & (ones + 1):
            return value.apply("remainder", mask + 1)
    return first.apply(f"bitwise_{op}", *rest)


def _shift(direction: str, c: Context, x: Operand, count: Operand) -> Value:
    """A product in int64 is assumed not to overflow, but a shift is meant to drop bits."""
    if c.dtype == torch.bool or c.dtype.is_floating_point:
        raise NoRule
    x, count = c.operand(x), c.operand(count)
    is_plain = direction == "right" or c.dtype != torch.int64
    if is_plain and isinstance(count.number, int) and 0 <= count.number < 8 * c.dtype.itemsize - 1:
        return x.apply("mul" if direction == "left" else "floordiv", 2**count.number).expand(c.shape)
    return x.apply(f"bitwise_{direction}_shift", count)


for _name, _method in (("left", "__lshift__"), ("right", "__rshift__")):
    _names = [f"bitwise_{_name}_shift.{overload}" for overload in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")]
    rule(" ".join([*_names, f"{_method}.Tensor", f"{_method}.Scalar"]))(functools.partial(_shift, _name))


for _name in ("and", "or", "xor", "not"):
    rule(f"logical_{_name}")(functools.partial(_logical, _name))
    rule(f"bitwise_{_name} bitwise_{_name}.Tensor bitwise_{_name}.Scalar")(functools.partial(_bitwise, _name))
    rule(f"bitwise_{_name}.Scalar_Tensor prims::bitwise_{_name}")(functools.partial(_bitwise, _name))


@rule("isnan")
def isnan(c: Context, x: Value) -> Value:
    return ~x.equals(x)


@rule("signbit")
def signbit(c: Context, x: Value) -> Value:
    """Only a constant is known to be 0.0 or -0.0."""
    if not x.dtype.is_floating_point:
        return x.to(torch.int64) < 0
    if x.number is None or math.isnan(x.number):
        raise NoRule
    return c.full(c.shape, math.copysign(1, x.number) < 0, torch.bool)


def _skipping_nan(op: str, c: Context, x: Value, y: Value) -> Value:
    x, y = c.operand(x), c.operand(y)
    extreme = _binary(op, c, x, y)
    return x.equals(x).where(y.equals(y).where(extreme, x), y) if c.dtype.is_floating_point else extreme


rule("fmax prims::fmax")(functools.partial(_skipping_nan, "maximum"))
rule("fmin prims::fmin")(functools.partial(_skipping_nan, "minimum"))


def _equals_infinity(ends: tuple[float, ...], c: Context, x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return c.full(c.shape, False, torch.bool)
    return functools.reduce(operator.or_, [x.equals(end) for end in ends])


rule("isinf")(functools.partial(_equals_infinity, (math.inf, -math.inf)))
rule("isposinf")(functools.partial(_equals_infinity, (math.inf,)))
rule("isneginf")(functools.partial(_equals_infinity, (-math.inf,)))
