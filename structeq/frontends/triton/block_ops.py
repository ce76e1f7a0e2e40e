"""Triton's ops on whole blocks: changes of shape, reductions, scans and `dot`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from structeq.errors import CaptureError
from structeq.frontends.triton.buffers import Pointer
from structeq.frontends.triton.known import GRID_RANK, Deferred, Known, Lanes, joined
from structeq.frontends.triton.ttir import Op

KernelValue = Known | Pointer | torch.Tensor

RESHAPING = frozenset({"tt.splat", "tt.broadcast", "tt.expand_dims", "tt.trans", "tt.reshape", "tt.unsplat"})


def reshaped(op: Op, value: KernelValue) -> KernelValue:
    if op.name == "tt.broadcast":  # axes of size 1 broadcast anyway
        return value
    if isinstance(value, Pointer):
        return dataclasses.replace(value, offsets=reshaped(op, value.offsets))  # type: ignore[arg-type]
    if isinstance(value, torch.Tensor):
        result: torch.Tensor = _moved(op, value)
        return result

    def moved(terms: tuple[Lanes, ...]) -> tuple[Lanes, ...]:
        whole = (joined(terms),) if op.name == "tt.reshape" and not _keeps_axes(op) else terms
        return tuple(_moved(op, term) for term in whole)

    return dataclasses.replace(
        value,
        terms=moved(value.terms),
        as_tensor=Deferred(lambda: _moved(op, value.as_tensor()), [value]),
        data=None if value.data is None else _moved(op, value.data),
        widenings=tuple(own._replace(terms=moved(own.terms)) for own in value.widenings),
    )


def _keeps_axes(op: Op) -> bool:
    before, after = ([size for size in kind.shape if size > 1] for kind in (op.types[0], op.types[-1]))
    return before == after


def _moved(op: Op, array: Any) -> Any:
    """For a tensor or a table."""
    grid, lanes = tuple(array.shape[:GRID_RANK]), tuple(array.shape[GRID_RANK:])
    before, after = op.types[0].shape, op.types[-1].shape
    if op.name == "tt.trans":
        order = [*range(GRID_RANK), *(GRID_RANK + axis for axis in op.attributes["order"])]
        return array.permute(order) if isinstance(array, torch.Tensor) else array.transpose(order)
    if op.name == "tt.expand_dims" and isinstance(array, torch.Tensor):
        return array.unsqueeze(GRID_RANK + op.axis)
    if all(size == 1 for size in lanes):
        return array.reshape(*grid, *[1] * (0 if op.name == "tt.unsplat" else len(after)))
    if _keeps_axes(op):
        own = iter([size for size, full in zip(lanes, before) if full > 1])
        return array.reshape(*grid, *(next(own) if size > 1 else 1 for size in after))
    if "allow_reorder" in op.keywords:
        raise CaptureError("a reshape may reorder its elements")
    whole = in_full(array, before) if isinstance(array, torch.Tensor) else np.broadcast_to(array, grid + before)
    return whole.reshape(*grid, *after)


def in_full(tensor: torch.Tensor, lanes: Sequence[int]) -> torch.Tensor:
    return tensor if tensor.shape[GRID_RANK:] == tuple(lanes) else tensor.expand(*tensor.shape[:GRID_RANK], *lanes)


def histogram(op: Op, values: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
    hits = in_full(values, op.types[0].shape)[..., None] == torch.arange(op.types[-1].shape[0])
    return (hits if mask is None else hits & mask[..., None]).sum(GRID_RANK).int()


def gathered(op: Op, source: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    axis = GRID_RANK + op.axis
    grid = np.broadcast_shapes(source.shape[:GRID_RANK], positions.shape[:GRID_RANK])
    return source.expand(*grid, *op.types[0].shape).gather(axis, positions.long().expand(*grid, *op.types[1].shape))


def product(op: Op, left: torch.Tensor, right: torch.Tensor, accumulator: torch.Tensor) -> torch.Tensor:
    left, right = (in_full(side, kind.shape).to(accumulator.dtype) for side, kind in zip((left, right), op.types))
    return accumulator + left @ right
