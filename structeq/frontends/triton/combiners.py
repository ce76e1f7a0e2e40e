"""Reductions and scans with a combining function of their own, taken lane by lane."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import torch

from structeq.errors import CaptureError
from structeq.frontends.triton.block_ops import in_full
from structeq.frontends.triton.known import GRID_RANK
from structeq.frontends.triton.ttir import Op
from structeq.runtime import private

Tensors = Sequence[torch.Tensor]
Combine = Callable[[Tensors, Tensors], Tensors]

_MAX_LANES = 256
_TRIALS = 4096


def laws_of(op: Op, combine: Combine, operands: Tensors, are_counts: Sequence[bool]) -> str:
    """What makes the order of lanes immaterial. It is tested on samples, and so remains an assumption."""
    with private.outside_modes():
        generator = torch.Generator().manual_seed(0)
        kinds = list(zip((operand.dtype for operand in operands), are_counts))
        a, b, c = ([_sample(dtype, is_count, generator) for dtype, is_count in kinds] for _ in range(3))
        try:
            laws = {"associative": (combine(combine(a, b), c), combine(a, combine(b, c)))}
            if op.name == "tt.reduce":
                laws["commutative"] = combine(a, b), combine(b, a)
        except RuntimeError as error:
            raise CaptureError(f"a combining function fails on small numbers: {error}") from None
        for law, sides in laws.items():
            if not all(map(_agree, *sides)):
                raise CaptureError(f"a combining function is not {law}, so its result depends on the hardware")
    return " and ".join(laws)


def _sample(dtype: torch.dtype, is_count: bool, generator: torch.Generator) -> torch.Tensor:
    """Small numbers, on a grid that is coarse enough for ties and zeros."""
    if dtype == torch.bool:
        return torch.randint(2, [_TRIALS], generator=generator).bool()
    step = 1 if is_count or not dtype.is_floating_point else 0.25
    if is_count:
        lowest = 1
    elif dtype.is_signed:
        lowest = -6
    else:
        lowest = 0
    return (torch.randint(lowest, 7, [_TRIALS], generator=generator) * step).to(dtype)


def _agree(left: torch.Tensor, right: torch.Tensor) -> bool:
    slack = max(4 * torch.finfo(left.dtype).eps, 1e-4) if left.is_floating_point() else 0
    left, right = left.double(), right.double()
    return bool((torch.isclose(left, right, slack, slack) | ~(left + right).isfinite()).all())


def folded(op: Op, combine: Combine, operands: Tensors) -> list[torch.Tensor]:
    axis = GRID_RANK + op.axis
    wholes = torch.broadcast_tensors(*(in_full(operand, op.types[0].shape) for operand in operands))
    if wholes[0].shape[axis] > _MAX_LANES:
        raise CaptureError(f"a combining function of its own runs over more than {_MAX_LANES} lanes")
    lanes: list[Tensors] = list(zip(*(whole.unbind(axis) for whole in wholes)))
    step = -1 if op.attributes.get("reverse") else 1
    totals = [
        [part.expand(lanes[0][0].shape) for part in total] for total in itertools.accumulate(lanes[::step], combine)
    ]
    return totals[-1] if op.name == "tt.reduce" else [torch.stack(parts, axis) for parts in zip(*totals[::step])]
