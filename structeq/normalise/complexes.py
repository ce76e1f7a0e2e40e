"""A complex tensor is a pair of real ones. That is enough for rotations, as in RoPE. Other ops stay uninterpreted."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from structeq.ir.graph import Meta, op_names
from structeq.normalise.builder import Builder
from structeq.normalise.nest import Placeholder, Uninterpreted
from structeq.normalise.rules import RULES, Context, NoRule
from structeq.normalise.value import Value
from structeq.runtime import private

aten = torch.ops.aten

_LINEAR = op_names("""
    alias clone reshape view squeeze unsqueeze expand permute t transpose select slice as_strided as_strided_scatter
    flip cat stack roll slice_backward select_backward zeros zeros_like new_zeros neg sum mean index index_select
    slice_scatter select_scatter
""")


class Complex(NamedTuple):
    real: Value
    imaginary: Value


def _real_meta(meta: Meta) -> Meta:
    return meta._replace(dtype=meta.dtype.to_real())


def _parts_of(pairs: Value) -> Complex:
    return Complex(pairs.select(-1, 0), pairs.select(-1, 1))


def side_by_side(builder: Builder, value: Complex) -> Value:
    meta = Meta.contiguous([*value.real.shape, 2], value.real.dtype)
    stacked: Value = RULES[aten.stack.default](Context(builder, meta), list(value), value.real.ndim)
    return stacked


def split(builder: Builder, value: Any) -> Any:
    """Whatever complex values an uninterpreted op or a leaf gives, as pairs."""
    if type(value) in (list, tuple):
        return [split(builder, item) for item in value]
    if not isinstance(value, Value) or not value.dtype.is_complex:
        return value
    call = Uninterpreted(_as_real, (Placeholder(0, Meta.contiguous(value.shape, value.dtype)),), ())
    return _parts_of(builder.call(call, [value], [*value.shape, 2], value.dtype.to_real()))


def merged(builder: Builder, value: Any) -> Any:
    """The reverse, for the arguments of an uninterpreted op."""
    if isinstance(value, Complex):
        meta = Meta.contiguous(value.real.shape, value.real.dtype)
        call = Uninterpreted(aten.complex.default, (Placeholder(0, meta), Placeholder(1, meta)), ())
        return builder.call(call, value, meta.shape, meta.dtype.to_complex())
    if type(value) is dict:
        return {name: merged(builder, item) for name, item in value.items()}
    return [merged(builder, item) for item in value] if type(value) in (list, tuple) else value


def _as_real(value: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(value.resolve_conj())


def translate(builder: Builder, op: private.Op, meta: Any, args: Any, kwargs: dict[str, Any]) -> Value | Complex:
    """Raises `NoRule` for an op that is not covered."""
    name = op.overloadpacket.__name__
    if not isinstance(meta, Meta) or not meta.numel:
        raise NoRule
    if name == "view_as_real":
        return side_by_side(builder, args[0])
    if not meta.dtype.is_complex:
        raise NoRule
    context = Context(builder, _real_meta(meta))
    if name in _LINEAR and op in RULES and "dtype" not in kwargs:
        parts = [RULES[op](context, *_part(context, args, which), **kwargs) for which in (0, 1)]
    elif name in _RULES and set(kwargs) <= {"dtype", "layout", "memory_format", "device", "pin_memory"}:
        parts = _RULES[name](context, *args)
    else:
        raise NoRule
    real, imaginary = (
        part.reshape(meta.shape) if part.numel == meta.numel else part.expand(meta.shape) for part in parts
    )
    return Complex(real.to(context.dtype), imaginary.to(context.dtype))


def _part(context: Context, value: Any, which: int) -> Any:
    if isinstance(value, Complex):
        return value[which]
    if isinstance(value, Value) and value.dtype.is_floating_point:
        raise NoRule  # real among complex, as in a `cat` of both
    return [_part(context, item, which) for item in value] if type(value) in (list, tuple) else value


def _operand(c: Context, value: Any) -> Complex:
    if isinstance(value, Complex):
        return Complex(*map(c.operand, value))
    return (
        Complex(c.operand(value.real), c.operand(value.imag))
        if isinstance(value, complex)
        else Complex(c.operand(value), c.operand(0))
    )


def _product(c: Context, left: Any, right: Any) -> Complex:
    (a, b), (x, y) = _operand(c, left), _operand(c, right)
    return Complex(a * x - b * y, a * y + b * x)


def _sum(c: Context, left: Any, right: Any, sign: int) -> Complex:
    (a, b), (x, y) = _operand(c, left), _operand(c, right)
    return Complex(a + x * sign, b + y * sign)


def _polar(length: Value, angle: Value) -> Complex:
    return Complex(length * angle.apply("cos"), length * angle.apply("sin"))


_RULES: dict[str, Callable[..., Any]] = {
    "view_as_complex": lambda c, pairs: _parts_of(pairs),
    "complex": lambda c, real, imaginary: Complex(real, imaginary),
    "polar": lambda c, length, angle: _polar(length, angle),
    "exp": lambda c, z: _polar(z.real.apply("exp"), z.imaginary),
    "_conj_physical": lambda c, z: Complex(z.real, -z.imaginary),
    "_to_copy": _operand,
    "convert_element_type": lambda c, z, dtype: _operand(c, z),
    "copy": lambda c, target, source, *options: _operand(c, source),
    "full": lambda c, shape, number: _operand(c, number),
    "mul": _product,
    "add": lambda c, left, right, alpha=1: _sum(c, left, _product(c, right, alpha) if alpha != 1 else right, 1),
    "sub": lambda c, left, right, alpha=1: _sum(c, left, _product(c, right, alpha) if alpha != 1 else right, -1),
}
