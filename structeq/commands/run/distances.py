"""How far apart two tensors are."""

from __future__ import annotations

import math

import torch

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """A vector of integers of the elements' width."""
    flat = _real(tensor).reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(_INTEGERS[flat.element_size()]).long()


def _real(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def unequal_elements(first: torch.Tensor, second: torch.Tensor) -> int:
    """Any two NaNs count as the same bits."""
    both_nan = (_real(first).double().isnan() & _real(second).double().isnan()).reshape(-1)
    return int(((bits_of(first) != bits_of(second)) & ~both_nan).sum())


def ulps_between(first: torch.Tensor, second: torch.Tensor) -> float:
    """The largest count of steps from an element to its partner, through the numbers of their dtype."""
    if not (first.is_floating_point() or first.is_complex()):
        return float((first.double() - second.double()).abs().max())
    first_nan, second_nan = (_real(tensor).double().isnan().reshape(-1) for tensor in (first, second))
    if not torch.equal(first_nan, second_nan):
        return math.inf
    magnitude = (1 << (8 * _real(first).element_size() - 1)) - 1
    left, right = (torch.where(bits < 0, -(bits & magnitude), bits) for bits in (bits_of(first), bits_of(second)))
    steps = torch.where((left < 0) == (right < 0), (left - right).double(), left.double() - right.double())
    return float(steps.abs().masked_fill(first_nan, 0).max())


def largest_error(value: torch.Tensor, truth: torch.Tensor) -> float:
    """Infinite where only one of them is NaN or infinite."""
    value, truth = (_real(tensor).double() for tensor in (value, truth))
    agree = (value == truth) | (value.isnan() & truth.isnan())
    errors = (value - truth).abs().masked_fill(agree, 0).nan_to_num(math.inf, math.inf)
    return float(errors.max()) if errors.numel() else 0.0


def last_place(value: torch.Tensor) -> float:
    """The size of one rounding of the tensor's largest finite element."""
    if not (value.is_floating_point() or value.is_complex()) or not value.numel():
        return 0.0
    return float(_real(value).double().nan_to_num(0, 0, 0).abs().max()) * torch.finfo(value.dtype).eps
