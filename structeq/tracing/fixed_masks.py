"""Selecting by a mask that is the same in every call. Its positions are known, and so is the result's shape."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

from structeq.runtime import private

aten = torch.ops.aten

_PUTTING = (aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default)

OPS = frozenset({aten.index.Tensor, aten.masked_select.default, *_PUTTING})


def by_positions(
    op: private.Op, args: tuple[Any, ...], value_of: Callable[[torch.Tensor], torch.Tensor | None]
) -> tuple[private.Op, tuple[Any, ...]] | None:
    """The same call with positions in place of its masks. None unless it has masks, and all are fixed."""
    if op is aten.masked_select.default:
        if value_of(args[1]) is None:
            return None
        source, mask = torch.broadcast_tensors(*args)
        return by_positions(aten.index.Tensor, (source, [mask]), value_of) if mask.dim() else None
    source, indices, *rest = args
    if op in _PUTTING and rest[0].numel() == 1:  # which is a `where`
        return None
    positions: list[torch.Tensor | None] = []
    for index in indices:
        if index is None or index.dtype != torch.bool:
            positions.append(index)
            continue
        covered = source.shape[len(positions) : len(positions) + index.dim()]
        if not index.dim() or index.shape != covered or (fixed := value_of(index)) is None:
            return None
        with private.outside_modes():
            axes = [axis.tolist() for axis in fixed.nonzero(as_tuple=True)]
        positions += map(_as_tensor, axes)
    has_masks = any(index is not None and index.dtype == torch.bool for index in indices)
    return (op, (source, positions, *rest)) if has_masks else None


def _as_tensor(numbers: list[int]) -> torch.Tensor:
    """Evenly spaced positions are spelled so, since they then are a view."""
    steps = {second - first for first, second in itertools.pairwise(numbers)}
    if len(steps) == 1 and (step := steps.pop()) > 0:
        return torch.arange(numbers[0], numbers[-1] + 1, step)
    return torch.tensor(numbers, dtype=torch.int64)
