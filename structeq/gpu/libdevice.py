"""What the functions of Triton's `libdevice` mean, by their names there."""

from __future__ import annotations

from collections.abc import Callable

import torch

from structeq.ir.primitives import PRIMITIVES

LIBDEVICE: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in ("atan2", "copysign", "lgamma")},
    **{name: primitive.function for primitive in PRIMITIVES.values() for name in primitive.libdevice},
    "fast_dividef": torch.div,
    "div_rn": torch.div,
    "fast_powf": lambda base, exponent: torch.exp2(exponent * torch.log2(base)),  # so NaN for a negative base
}
