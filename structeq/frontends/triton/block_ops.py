"""Triton's ops on whole blocks: changes of shape, reductions, scans and `dot`."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import torch

from structeq.errors import NotReplayable
from structeq.frontends.triton.buffers import Pointer
from structeq.frontends.triton.known import GRID_RANK, Deferred, Known
from structeq.frontends.triton.ttir import Op
from structeq.index.expressions import Axis, Expression, all_of, axes_in, flat_position, position

KernelValue = Known | Pointer | torch.Tensor

RESHAPING = frozenset({"tt.splat", "tt.broadcast", "tt.expand_dims", "tt.trans", "tt.reshape", "tt.unsplat"})


def reshaped(op: Op, value: KernelValue) -> KernelValue:
    if op.name == "tt.broadcast":  # axes of size 1 broadcast anyway
        return value
    if isinstance(value, Pointer):
        return dataclasses.replace(value, offsets=reshaped(op, value.offsets))  # type: ignore[arg-type]
    if isinstance(value, torch.Tensor):
        return _moved(op, value)
    starts = [own.start for own in value.widenings]
    is_spread = any(axis.number >= GRID_RANK for axis in axes_in([value.expression, *value.conditions, *starts]))
    moves = _positions_before(op) if is_spread else {}
    return dataclasses.replace(
        value,
        rank=0 if op.name == "tt.unsplat" else len(op.types[-1].shape),
        expression=value.expression.substituted(moves),
        conditions=all_of(condition.substituted(moves) for condition in value.conditions),
        as_tensor=Deferred(lambda: _moved(op, value.as_tensor()), [value]),
        data=None if value.data is None else _moved(op, value.data),
        widenings=tuple(own._replace(start=own.start.substituted(moves)) for own in value.widenings),
    )


def _positions_before(op: Op) -> dict[Axis, Expression]:
    """Where each lane of the result comes from."""
    before, after = op.types[0].shape, op.types[-1].shape
    axes = [Axis(GRID_RANK + axis, size) for axis, size in enumerate(before)]
    if op.name == "tt.trans":
        return {axes[old]: position(GRID_RANK + new, before[old]) for new, old in enumerate(op.attributes["order"])}
    _check_order(op)
    flat, positions = flat_position(range(GRID_RANK, GRID_RANK + len(after)), after), {}
    for axis in reversed(axes):
        flat, positions[axis] = flat // axis.size, flat % axis.size
    return positions


def _check_order(op: Op) -> None:
    if "allow_reorder" in op.keywords and not _keeps_axes(op):
        raise NotReplayable("a reshape may reorder its elements")


def _keeps_axes(op: Op) -> bool:
    before, after = ([size for size in kind.shape if size > 1] for kind in (op.types[0], op.types[-1]))
    return before == after


def _moved(op: Op, tensor: torch.Tensor) -> torch.Tensor:
    grid, lanes = tuple(tensor.shape[:GRID_RANK]), tuple(tensor.shape[GRID_RANK:])
    before, after = op.types[0].shape, op.types[-1].shape
    if op.name == "tt.trans":
        return tensor.permute([*range(GRID_RANK), *(GRID_RANK + axis for axis in op.attributes["order"])])
    if op.name == "tt.expand_dims":
        return tensor.unsqueeze(GRID_RANK + op.axis)
    if all(size == 1 for size in lanes):
        return tensor.reshape(*grid, *[1] * (0 if op.name == "tt.unsplat" else len(after)))
    if _keeps_axes(op):
        own = iter([size for size, full in zip(lanes, before) if full > 1])
        return tensor.reshape(*grid, *(next(own) if size > 1 else 1 for size in after))
    _check_order(op)
    return in_full(tensor, before).reshape(*grid, *after)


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
