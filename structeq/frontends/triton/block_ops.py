"""Triton's ops on whole blocks: changes of shape, reductions, scans and `dot`."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from structeq.errors import CaptureError
from structeq.frontends.triton.arithmetic import as_read_by, function_name
from structeq.frontends.triton.buffers import Pointer
from structeq.frontends.triton.known import GRID_RANK, Known, Lanes, joined
from structeq.frontends.triton.ttir import Op

KernelValue = Known | Pointer | torch.Tensor

RESHAPING = frozenset({"tt.splat", "tt.broadcast", "tt.expand_dims", "tt.trans", "tt.reshape", "tt.unsplat"})
_REDUCTIONS: dict[str | None, Callable[..., torch.Tensor]] = {
    "add": torch.sum,
    "mul": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
    "or": torch.any,
    "and": torch.all,
}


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
        as_tensor=lambda: _moved(op, value.as_tensor()),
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


def reduced(op: Op, operands: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    """None where the combining function is not one of torch's reductions."""
    (block,) = op.regions[0].values()
    axis, value = GRID_RANK + op.axis, in_full(operands[0], op.types[0].shape)
    if len(operands) == 2 and op.name == "tt.reduce" and (largest := _is_an_argmax(block.ops)) is not None:
        comparison = next(inner for inner in block.ops if inner.name.startswith("arith.cmp") and inner.word != "eq")
        (value,) = as_read_by(comparison, [value])
        positions = value.argmax(axis, keepdim=True) if largest else value.argmin(axis, keepdim=True)
        labels = operands[1].expand(value.shape).gather(axis, positions).squeeze(axis)
        return [value.amax(axis) if largest else value.amin(axis), labels]
    is_simple = len(block.ops) == 2 and sorted(block.ops[0].operands) == sorted(block.parameters)
    name = function_name(block.ops[0]) if is_simple else None
    (value,) = as_read_by(block.ops[0], [value]) if name else (value,)
    if op.name == "tt.scan" and name in ("add", "mul"):
        flips = [axis] if op.attributes.get("reverse") else []
        return [(torch.cumsum if name == "add" else torch.cumprod)(value.flip(flips), axis).flip(flips).to(value.dtype)]
    if op.name == "tt.scan" or name not in _REDUCTIONS or (name in ("or", "and") and value.dtype != torch.bool):
        return None
    return [_REDUCTIONS[name](value, axis).to(value.dtype)]


def _is_an_argmax(ops: Sequence[Op]) -> bool | None:
    """True for `tl.argmax`, False for `tl.argmin`, each with ties going left, and None for anything else."""
    is_triton_own = all(op.places and op.places[0].file.endswith("standard.py") for op in ops[:-1])
    words = [op.word[1:] for op in ops if op.name in ("arith.cmpf", "arith.cmpi")]
    return words[-1] == "gt" if is_triton_own and len(words) == 3 else None


def gathered(op: Op, source: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    axis = GRID_RANK + op.axis
    grid = np.broadcast_shapes(source.shape[:GRID_RANK], positions.shape[:GRID_RANK])
    return source.expand(*grid, *op.types[0].shape).gather(axis, positions.long().expand(*grid, *op.types[1].shape))


def product(op: Op, left: torch.Tensor, right: torch.Tensor, accumulator: torch.Tensor) -> torch.Tensor:
    left, right = (in_full(side, kind.shape).to(accumulator.dtype) for side, kind in zip((left, right), op.types))
    return accumulator + left @ right
