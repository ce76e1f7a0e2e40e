"""Rewrites of elementwise ops that change no bit of any result, but for the sign of a zero."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction

import torch

from structeq.index.strided import Affine
from structeq.ir.primitives import PRIMITIVES
from structeq.normalise import loops
from structeq.normalise.value import Number, Value
from structeq.runtime import private

_RATIONAL: dict[str, Callable[..., Fraction]] = {"add": operator.add, "mul": operator.mul, "div": operator.truediv}
_NEUTRAL = {name: primitive.neutral for name, primitive in PRIMITIVES.items() if primitive.neutral is not None}


def operands_of(value: Value) -> list[Value] | None:
    """The operands of the elementwise op that made the value, viewed as the value is."""
    operands = []
    for source in value.node.operands:
        found = loops.readdress(value.offset, value.dims, value.node.box, Affine(source.offset, source.strides))
        if not isinstance(found, loops.View):
            return None
        operands.append(Value(value.factory, source.node, found.offset, found.dims, value.dtype))
    return operands


def fold(op: str, operands: Sequence[Value], dtype: torch.dtype) -> Value | None:
    """A simpler value for the op, if there is one. The operands all have the result's shape."""
    first, numbers = operands[0], [operand.number for operand in operands]
    if op in PRIMITIVES and None not in numbers and (folded := _compute(op, numbers, dtype)) is not None:
        return first.factory.constant(folded, dtype, first.shape)
    if op in _NEUTRAL and len(operands) == 2 and _NEUTRAL[op] in numbers:  # x + 0 = x * 1 = x
        return operands[1 - numbers.index(_NEUTRAL[op])]
    if op in ("and", "or") and (not _NEUTRAL[op]) in numbers:  # x & False = False, x | True = True
        return operands[numbers.index(not _NEUTRAL[op])]
    if op == "mul" and -1 in numbers:  # x * -1 = -x
        return -operands[1 - numbers.index(-1)]
    if op in ("div", "pow") and numbers[1] == 1:  # x / 1 = x ** 1 = x
        return first
    if op in ("neg", "not") and first.node.op == op and first.node.dtype == dtype:  # --x = ~~x = x
        return next(iter(operands_of(first) or ()), None)
    if op == "where" and (operands[1].region, operands[1].dims) == (operands[2].region, operands[2].dims):
        return operands[1]
    if op == "where" and numbers[0] is not None:
        return operands[1 if numbers[0] else 2]
    if op == "where" and first.node.op == "not" and (inner := operands_of(first)):  # where(~c, a, b) = where(c, b, a)
        return inner[0].where(operands[2], operands[1])
    if op == "where" and dtype == torch.bool:
        return (first & operands[1]) | (~first & operands[2])
    return None


def _compute(op: str, numbers: list[Number | None], dtype: torch.dtype) -> Number | None:
    kinds = {bool: torch.bool, int: torch.int64, float: torch.float64}
    if op in ("floordiv", "truncdiv", "remainder", "fmod") and not numbers[1]:
        return None
    with private.outside_modes():
        tensors = [torch.tensor(number, dtype=kinds[type(number)], device="cpu") for number in numbers]
        result: Number = PRIMITIVES[op].function(*tensors).item()
    if op in _RATIONAL and isinstance(result, float) and math.isfinite(result):
        exact = [Fraction(number) for number in numbers if number is not None and math.isfinite(number)]
        if len(exact) != 2 or _RATIONAL[op](*exact) != result:
            return None  # the prover does this arithmetic exactly
    if dtype.is_floating_point and dtype.itemsize < 4 and not is_representable(result, dtype):
        return None
    return result


def is_representable(number: Number, dtype: torch.dtype) -> bool:
    if number in (0, 1, -1):
        return True
    with private.outside_modes():
        return bool(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype).item() == number)


def embeds(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether every value of one dtype is a value of the other."""
    if source in (target, torch.bool):
        return True
    if target == torch.bool or source.is_floating_point != target.is_floating_point:
        return False
    if source.is_floating_point:
        return target.itemsize > source.itemsize
    return torch.iinfo(target).min <= torch.iinfo(source).min and torch.iinfo(source).max <= torch.iinfo(target).max
