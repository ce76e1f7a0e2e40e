"""Checks for the kernels that trust their indices, and corrupt memory when the search tries one out of range."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch


def _ctc_loss(
    log_probs: torch.Tensor, targets: torch.Tensor, input_lengths: Any, target_lengths: Any, *_: Any, **__: Any
) -> None:
    lengths = torch.as_tensor(target_lengths, device=targets.device).reshape(-1, 1)
    if targets.ndim == 2:
        labels = targets[torch.arange(targets.shape[1], device=targets.device) < lengths]
    else:
        labels = targets[: int(lengths.sum())]
    if ((labels < 0) | (labels >= log_probs.shape[-1])).any():
        raise IndexError("a target of ctc_loss is out of range")


def _segment_reduce(
    data: torch.Tensor,
    reduce: str,
    lengths: torch.Tensor | None = None,
    offsets: torch.Tensor | None = None,
    axis: int = 0,
    **_: Any,
) -> None:
    ends = offsets if lengths is None else lengths.cumsum(-1)
    if ends is not None and ((ends < 0).any() or (ends > data.shape[axis]).any() or (ends.diff() < 0).any()):
        raise IndexError("a segment of segment_reduce is out of range")


GUARDS: dict[str, Callable[..., None]] = {"_ctc_loss": _ctc_loss, "segment_reduce": _segment_reduce}
"""By the op's name. Each takes the op's arguments, and raises where the kernel should."""
