"""What the functions of Triton's `libdevice` mean, by their names there."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch

from structeq.ir.primitives import PRIMITIVES

LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in ("copysign", "lgamma")},
    **{name: primitive.function for primitive in PRIMITIVES.values() for name in primitive.libdevice},
    "signbit": lambda x: x.signbit().int(),
    "isnan": torch.isnan,
    "isinf": torch.isinf,
    "fast_dividef": torch.div,
    **{f"{name}_rn": getattr(torch, name) for name in ("add", "sub", "mul", "div", "sqrt", "rsqrt")},
    "rcp_rn": torch.reciprocal,
    "fma_rn": lambda a, b, c: a * b + c,
    **dict.fromkeys(("exp10", "fast_exp10f"), lambda x: torch.exp(x * math.log(10))),
    "round": lambda x: torch.where(x.frac().abs() >= 0.5, x.trunc() + x.sign(), x.trunc()),  # halves away from zero
    "saturatef": lambda x: x.clamp(0, 1),
    "normcdf": torch.special.ndtr,
    "fast_powf": lambda base, exponent: torch.exp2(exponent * torch.log2(base)),  # so NaN for a negative base
}
