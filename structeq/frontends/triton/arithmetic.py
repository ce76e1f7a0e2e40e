"""Triton's elementwise ops: on tensors, and on known integers without giving up their form."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from structeq.errors import CaptureError
from structeq.frontends.triton import digits, known, quasi_affine
from structeq.frontends.triton.known import Deferred, Known, Widening
from structeq.frontends.triton.ttir import Op
from structeq.gpu.libdevice import LIBDEVICE
from structeq.index import enumeration, solving
from structeq.index.expressions import Array, Expression
from structeq.ir.precision import saturates

Function = Callable[..., Any]

_SHARED: dict[str, Function] = {  # these mean the same on arrays and on tensors
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "neg": operator.neg, "abs": abs},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "shl": operator.lshift, "shr": operator.rshift},
    **{name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}
_ON_TABLES: dict[str, Function] = {
    **_SHARED,
    "max": np.maximum,
    "min": np.minimum,
    "rem": np.fmod,
    "select": np.where,
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
}
_ON_TENSORS: dict[str, Function] = {  # the IR's `math` dialect names its functions as libdevice does
    **LIBDEVICE,
    **_SHARED,
    **{"max": torch.maximum, "min": torch.minimum, "rem": torch.fmod, "select": torch.where, "div": torch.div},
    **{"clamp": torch.clamp, "finite": torch.isfinite},
    "quotient": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "fma": lambda a, b, c: a * b + c,
    "uno": lambda a, b: a.isnan() | b.isnan(),
}
_SPELLINGS = {
    **{
        f"{name}{kind}": name
        for name in ("add", "sub", "mul", "neg", "abs", "and", "or", "xor", "shl")
        for kind in "if"
    },
    **{f"{name}{kind}": name for name in ("max", "min") for kind in ("si", "ui", "numf", "imumf")},
    **{"divsi": "quotient", "divui": "quotient", "remsi": "rem", "remui": "rem", "remf": "rem", "clampf": "clamp"},
    **{"shrsi": "shr", "shrui": "shr", "divf": "div", "precise_divf": "div", "precise_sqrt": "sqrt"},
    **{"signbitd": "signbit", "isnand": "isnan", "isinfd": "isinf", "isfinited": "finite", "powi": "pow"},
    **{"fabs": "abs", "fmax": "max", "fmin": "min", "divide": "div", "fdivide": "div", "fast_fdividef": "div"},
}
_CASTS = frozenset({"extf", "truncf", "extsi", "extui", "trunci", "sitofp", "uitofp", "fptosi", "fptoui", "fp_to_fp"})
_ON_ONE_BIT = {"add": "xor", "sub": "xor", "mul": "and"}
_ON_BITS = frozenset({"and", "or", "xor", "shl", "shr"})
_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)
_MANY_LANES = 1024  # from which on a digit is recorded as views, which the prover follows at any size
_MAX_LENGTH = 48  # of an expression, beyond which a table is cheaper


def function_name(op: Op) -> str | None:
    """None for an op that is not elementwise, or not known."""
    name = op.name.partition(".")[2]
    if name in ("cmpi", "cmpf"):
        name = op.word if op.word in ("eq", "ne", "uno") else op.word[1:]
        if op.name == "arith.cmpf" and op.word[0] == "u" and name not in ("ne", "uno"):
            return None
    elif name == "extern_elementwise":
        symbol = op.attributes["symbol"].removeprefix("__nv_")
        spellings = symbol, symbol.removesuffix("f"), re.sub(r"^[fd](?=\w+_rn$)", "", symbol)
        name = next((n for n in spellings if n in _ON_TENSORS or n in _SPELLINGS), symbol)
    name = _SPELLINGS.get(name, name)
    if name in _ON_ONE_BIT and op.types[-1].dtype == torch.bool:
        return _ON_ONE_BIT[name]
    return "cast" if name in _CASTS else name if name in _ON_TENSORS else None


def _is_unsigned(op: Op) -> bool:
    return op.name.endswith("ui") or op.name == "arith.uitofp" or (op.name == "arith.cmpi" and op.word[0] == "u")


def _is_signed(op: Op) -> bool:
    is_comparison = op.name == "arith.cmpi" and op.word[0] == "s"
    return op.name.endswith("si") or op.name in ("arith.sitofp", "math.absi") or is_comparison


def as_read_by(op: Op, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The IR's integers have no sign: each op says how it reads their bits."""
    integers = {t.dtype for t in operands if not t.is_floating_point()} - {torch.bool}
    is_cast = function_name(op) == "cast"
    if integers and op.types[0 if is_cast else -1].dtype == torch.int8:
        is_unsigned = _is_unsigned(op) or (torch.uint8 in integers and not _is_signed(op))
        return [t.to(torch.uint8 if is_unsigned else torch.int8) if t.dtype in integers else t for t in operands]
    width = op.types[0 if is_cast else -1].dtype
    if not integers or width is None or width.is_floating_point or width == torch.bool:
        return list(operands)
    if _is_unsigned(op) and width == torch.int64:
        if op.name != "arith.shrui":
            raise CaptureError(f"{op.name} takes loaded integers of 64 bits as unsigned")
    elif _is_unsigned(op):
        return [t.long() & (2 ** (8 * width.itemsize) - 1) if t.dtype in integers else t for t in operands]
    if function_name(op) in _ON_BITS or integers.intersection(_WIDE_UNSIGNED):
        return [t.to(width) if t.dtype in integers else t for t in operands]
    return list(operands)


def bitcast(value: torch.Tensor, source: torch.dtype | None, target: torch.dtype | None) -> torch.Tensor:
    if source is None or target is None or source.itemsize != target.itemsize:
        raise CaptureError("it casts bits to a type of another size, or to one that torch does not have")
    if source.is_floating_point or target.is_floating_point:
        is_alike = value.dtype.itemsize == source.itemsize  # integers have no sign in the IR
        return (value if is_alike else value.to(source)).view(target).clone()
    return value


def on_tensors(op: Op, name: str, operands: Sequence[torch.Tensor]) -> torch.Tensor:
    dtype = op.types[-1].dtype
    if dtype is None:
        raise CaptureError(f"{op.name} makes a type that torch does not have")
    if op.attributes.get("rounding") == "rtz" and dtype.itemsize == 1:
        raise CaptureError("a cast to float8 rounds towards zero")
    operands = as_read_by(op, operands)
    if op.name == "arith.fptoui":
        return operands[0].to(torch.uint8) if dtype == torch.int8 else operands[0].long().to(dtype)
    if name == "cast" and dtype.is_floating_point and dtype.itemsize == 1 and not saturates(dtype):  # as Triton's does
        return operands[0].clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    if name == "cast":
        return operands[0].to(dtype)
    if op.name == "arith.shrui" and dtype == torch.int64:
        return torch.where(operands[1] > 0, (operands[0] >> operands[1]) & ~(-1 << (64 - operands[1])), operands[0])
    result: torch.Tensor = _ON_TENSORS[name](*operands)
    return result if result.dtype in (torch.bool, torch.uint8) else result.to(dtype)


def on_known(op: Op, name: str, operands: Sequence[Known], here: Callable[[Function], Function]) -> Known | None:
    """None where the result is no known integer. `here` makes a function run at this op's line."""
    dtype = op.types[-1].dtype
    if dtype is None or dtype.is_floating_point or (name != "cast" and name not in _ON_TABLES):
        return None
    if _is_unsigned(op) and not _are_never_negative(operands):
        return None
    if any(operand.has_wrapped for operand in operands) and name not in ("add", "sub", "mul", "cast"):
        raise CaptureError("an integer overflows its 32 bits")

    def as_tensor() -> torch.Tensor:
        tensors = [operand.as_tensor() for operand in operands]
        if any(operand.data is not None for operand in operands):
            return on_tensors(op, name, tensors)
        if name in ("quotient", "rem") and _are_never_negative(operands):
            return tensors[0] // tensors[1] if name == "quotient" else tensors[0] % tensors[1]
        return tensors[0].long() if name == "cast" else _ON_TENSORS[name](*tensors)

    bits = 8 * dtype.itemsize
    result = _linear(op, name, operands) or _without_data(name, operands, bits)
    if result is None:
        return None
    if result.data is None and result.as_an_integer.length > _MAX_LENGTH:
        result = _shortened(result)
    overflows = not _fits(result.expression, bits)
    if overflows and (dtype != torch.int32 or name == "cast"):
        return None
    record, needs = as_tensor, operands
    if (number := result.number) is not None and not overflows:
        record, needs = known.constant(bool(number) if result.is_mask else number, result.rank).as_tensor, ()
    elif _is_a_digit_of_many_lanes(name, operands, result):
        record = functools.partial(_as_a_digit, result, as_tensor)
        needs = ()
    has_wrapped = overflows or any(operand.has_wrapped for operand in operands)
    return dataclasses.replace(result, as_tensor=Deferred(here(record), needs), has_wrapped=has_wrapped)


def _are_never_negative(operands: Sequence[Known]) -> bool:
    return all(solving.is_never_negative(operand.expression) for operand in operands)


def _fits(value: Expression, bits: int) -> bool:
    limit, (low, high) = 1 << (bits - 1), value.envelope
    if low < -limit or high >= limit:
        low, high = solving.extremes(value) or (low, high)
    return -limit <= low and high < limit


def _is_a_digit_of_many_lanes(name: str, operands: Sequence[Known], result: Known) -> bool:
    if name not in ("quotient", "rem", "shr", "and") or result.is_mask or result.expression.has_tables:
        return False
    return any(math.prod(axis.size for axis in operand.expression.axes) >= _MANY_LANES for operand in operands)


def _as_a_digit(value: Known, plainly: Callable[[], torch.Tensor]) -> torch.Tensor:
    views = digits.as_views_of_a_range(value)
    return plainly() if views is None else views


def _shortened(value: Known) -> Known:
    """A loop can make an expression grow without end."""
    try:
        return known.tabulated(lambda table: table, [value]) if _fits(value.expression, 64) else value
    except enumeration.TooManyPoints:
        if value.as_an_integer.length > 8 * _MAX_LENGTH:
            raise
        return value


def _linear(op: Op, name: str, operands: Sequence[Known]) -> Known | None:
    """The ops that may have data among their operands."""
    first, last = operands[0], operands[-1]
    if name == "cast":
        if first.is_mask or op.name == "arith.trunci":
            return None
        if first.data is not None and first.data.dtype == torch.int8 and _is_unsigned(op):
            return None
        return widened(first, op.types[0].dtype, _is_unsigned(op))
    if name == "and" and first.is_mask:
        data = [operand.data for operand in operands if operand.data is not None]
        both = data[0] & data[1] if len(data) == 2 else next(iter(data), None)
        return dataclasses.replace(known.mask(first.conditions + last.conditions, first.rank), data=both)
    if name == "sub":
        return total(first, _scaled(last, -1))
    if name == "add":
        return total(first, last)
    if name == "mul" and (first.number, last.number) != (None, None):
        return _scaled(last, first.number) if first.number is not None else _scaled(first, last.number or 0)
    return None


def _without_data(name: str, operands: Sequence[Known], bits: int) -> Known | None:
    if any(operand.data is not None for operand in operands):
        return None

    def on_tables(*tables: Array) -> Array:
        if name in ("quotient", "rem") and not tables[1].all():
            raise CaptureError("an integer is divided by zero")
        table: Array = tables[0].astype(np.int64) if name == "cast" else _ON_TABLES[name](*tables)
        return table

    return quasi_affine.result_of(name, operands, bits) or known.tabulated(on_tables, operands)


def widened(value: Known, dtype: torch.dtype | None, is_unsigned: bool = False) -> Known:
    """Sums and products are right modulo the size of their type, so a wrap shows only here."""
    if value.data is None or value.is_mask or dtype is None or dtype.itemsize == 8:
        return value
    bits, own = 8 * dtype.itemsize, torch.iinfo(value.data.dtype)
    low, high = (0, 2**bits - 1) if is_unsigned else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
    ends = [term + value.scale * end for term in value.expression.envelope for end in (own.min, own.max)]
    if low <= min(ends) and max(ends) <= high:
        return value
    widening = Widening(value.expression, value.scale, bits, (low, high))
    return dataclasses.replace(value, widenings=(*value.widenings, widening))


def total(first: Known, second: Known) -> Known:
    data, scale = (first.data, first.scale) if second.data is None else (second.data, second.scale)
    widenings = first.widenings + second.widenings
    if first.data is not None and second.data is not None:
        data, scale = first.data.long() * first.scale + second.data.long() * second.scale, 1
        widenings = tuple(
            own._replace(data=part.data) if own.data is None else own
            for part in (first, second)
            for own in part.widenings
        )
    return Known(
        max(first.rank, second.rank),
        Deferred(lambda: first.as_tensor() + second.as_tensor(), (first, second)),
        first.expression + second.expression,
        data=data,
        scale=scale,
        has_wrapped=first.has_wrapped or second.has_wrapped,
        widenings=widenings,
    )


def is_at_least(larger: Known, smaller: Known, margin: int) -> Known:
    """The mask `larger - smaller >= margin`, of integers with no data."""
    holds = known.mask((larger.expression - smaller.expression - margin,), larger.rank)
    as_tensor = Deferred(lambda: larger.as_tensor() - smaller.as_tensor() >= margin, (larger, smaller))
    return dataclasses.replace(holds, as_tensor=as_tensor)


def _scaled(value: Known, factor: int) -> Known:
    return dataclasses.replace(value, expression=value.expression * factor, scale=value.scale * factor)
