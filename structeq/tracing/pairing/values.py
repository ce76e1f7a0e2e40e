"""Finding the reference's tensors in one of production's by value, where no constructor shows how they got there."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import torch

from structeq.programs.moves import Move, Source

aten = torch.ops.aten

_MAX_AXES = 5  # of a tensor whose permutations are tried


def move_found_in(value: torch.Tensor, candidates: Mapping[str, torch.Tensor]) -> tuple[Move, list[str]] | None:
    """The value as permuted and reshaped candidates, side by side along one axis. Earlier ones are preferred."""
    if not value.numel() or not candidates:
        return None
    whole = value if value.dim() else value[None]
    for axis in range(whole.dim()):
        move, parts, names, start = Move(Source("")), [], list[str](), 0
        while start < whole.shape[axis]:
            rest = whole.narrow(axis, start, whole.shape[axis] - start)
            unused = ((name, tensor) for name, tensor in candidates.items() if name not in names)
            found = next(((name, fit) for name, tensor in unused if (fit := _at_the_start(rest, axis, tensor))), None)
            if found is None:
                break
            name, (order, shape) = found
            parts.append(move.then(aten.reshape.default, move.then(aten.permute.default, Source(name), order), shape))
            names.append(name)
            start += shape[axis]
        else:
            joined = move.then(aten.cat.default, parts, axis) if len(parts) > 1 else parts[0]
            move.then(aten.reshape.default, joined, list(value.shape))
            return move, names
    return None


def _at_the_start(value: torch.Tensor, axis: int, candidate: torch.Tensor) -> tuple[list[int], list[int]] | None:
    """The order of its axes, and then the shape, with which the candidate is the value's first slices."""
    length, remainder = divmod(candidate.numel() * value.shape[axis], value.numel())
    if remainder or not 0 < length <= value.shape[axis]:
        return None
    part = value.narrow(axis, 0, length)
    if not _are_alike(part[(0,) * part.dim()], candidate[(0,) * candidate.dim()]):
        return None
    orders = itertools.permutations(range(candidate.dim()))
    for order in orders if candidate.dim() <= _MAX_AXES else itertools.islice(orders, 1):
        if _are_alike(part, candidate.permute(order).reshape(part.shape)):
            return list(order), list(part.shape)
    return None


def _are_alike(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not all(side.is_floating_point() and side.dtype.itemsize > 1 for side in (first, second)):
        return first.dtype == second.dtype and torch.equal(first, second)
    limits = max(map(torch.finfo, (first.dtype, second.dtype)), key=lambda limits: limits.eps)
    return torch.allclose(first.double(), second.double(), rtol=2 * limits.eps, atol=limits.eps * limits.tiny)
