"""The elementwise primitives, each with the torch function that defines it."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

UNARY_FLOAT = (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sigmoid", "tanh"),
    *("sin", "cos", "tan", "sinh", "cosh", "asin", "acos", "atan", "asinh", "atanh", "erf", "erfc", "erfinv"),
)
UNARY_EXACT = ("neg", "abs", "sign", "floor", "ceil", "trunc", "round")

ELEMENTWISE: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in (*UNARY_FLOAT, *UNARY_EXACT)},
    **{name: getattr(torch, name) for name in ("mul", "div", "pow", "maximum", "minimum", "remainder", "fmod")},
    "add": lambda *terms: functools.reduce(torch.add, terms),
    "floordiv": functools.partial(torch.div, rounding_mode="floor"),
    "truncdiv": functools.partial(torch.div, rounding_mode="trunc"),
    "gt": torch.gt,
    "ge": torch.ge,
    "eq": torch.eq,
    "not": torch.logical_not,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "xor": torch.logical_xor,
    "where": lambda condition, chosen, other: torch.where(condition.bool(), chosen, other),
    "shift": lambda amount: torch.where(amount.isinf(), 0, amount),
}
