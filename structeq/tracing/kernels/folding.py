"""Reductions and scans with a combining function of their own, taken lane by lane."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch

from structeq.core import private
from structeq.errors import CaptureError
from structeq.tracing.kernels.blocks import in_full
from structeq.tracing.kernels.ir import Op
from structeq.tracing.kernels.known import GRID_RANK

Tensors = Sequence[torch.Tensor]
Combine = Callable[[Tensors, Tensors], Tensors]

_MAX_LANES = 256
_TRIALS = 256


def laws_of(op: Op, combine: Combine, operands: Tensors) -> str:
    """What makes the order of lanes immaterial. It is tested on samples, and so remains an assumption."""
    with private.outside_modes():
        generator = torch.Generator().manual_seed(0)
        a, b, c = ([_sample(operand.dtype, generator) for operand in operands] for _ in range(3))
        laws = {"associative": (combine(combine(a, b), c), combine(a, combine(b, c)))}
        if op.name == "tt.reduce":
            laws["commutative"] = combine(a, b), combine(b, a)
        for law, sides in laws.items():
            for left, right in zip(*sides):
                slack = 100 * torch.finfo(left.dtype).eps if left.is_floating_point() else 0
                if not torch.allclose(left.double(), right.double(), slack, slack):
                    raise CaptureError(f"a combining function is not {law}, so its result depends on the hardware")
    return " and ".join(laws)


def _sample(dtype: torch.dtype, generator: torch.Generator) -> torch.Tensor:
    """Positive, since some operands are counts or weights."""
    if dtype.is_floating_point:
        return (0.5 + torch.rand(_TRIALS, generator=generator)).to(dtype)
    return torch.randint(2 if dtype == torch.bool else 4, [_TRIALS], generator=generator).to(dtype)


def folded(op: Op, combine: Combine, operands: Tensors) -> list[torch.Tensor]:
    axis = GRID_RANK + int(op.attribute("axis") or 0)
    wholes = torch.broadcast_tensors(*(in_full(operand, op.types[0].shape) for operand in operands))
    if wholes[0].shape[axis] > _MAX_LANES:
        raise CaptureError(f"a combining function of its own runs over more than {_MAX_LANES} lanes")
    lanes: list[Tensors] = list(zip(*(whole.unbind(axis) for whole in wholes)))
    step = -1 if op.attribute("reverse") == "true" else 1
    totals = [
        [part.expand(lanes[0][0].shape) for part in total] for total in itertools.accumulate(lanes[::step], combine)
    ]
    return totals[-1] if op.name == "tt.reduce" else [torch.stack(parts, axis) for parts in zip(*totals[::step])]
