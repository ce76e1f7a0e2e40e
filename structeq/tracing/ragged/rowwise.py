"""The ops that treat all rows alike. They run on the whole bound, with masks where they reduce over it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from structeq.ir.dimensions import Dimensions, dimensions_of
from structeq.runtime import private
from structeq.tracing.ragged.shapes import Shapes, refusal
from structeq.tracing.ragged.sizes import ZERO
from structeq.tracing.ragged.tensor import Extent, size_of, whole

aten = torch.ops.aten


def tensors_in(arguments: Any) -> list[torch.Tensor]:
    if type(arguments) in (list, tuple, dict):
        items = arguments.values() if type(arguments) is dict else arguments
        return [tensor for item in items if type(item) is not int for tensor in tensors_in(item)]
    return [arguments] if isinstance(arguments, torch.Tensor) else []


def with_tensors(arguments: Any, tensors: Sequence[Any]) -> Any:
    remaining = iter(tensors)

    def replaced(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: replaced(item) for name, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(replaced, value))
        return next(remaining) if isinstance(value, torch.Tensor) else value

    return replaced(arguments)


def row_by_row(shapes: Shapes, op: private.Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    tensors = tensors_in((args, kwargs))
    dimensions = dimensions_of(op, *with_tensors((args, kwargs), list(map(shapes.meta_of, tensors))))
    if dimensions is None:
        raise refusal(op)
    operands, extents = aligned_operands(shapes, op, tensors, dimensions)
    if reduced := [extent for label, extent in extents.items() if label in dimensions.reduced]:
        if dimensions.overwrites or not dimensions.neutrals:
            raise refusal(op)
        if (extents.keys() & dimensions.reduced).difference(*(dimensions.operands[own] for own in dimensions.neutrals)):
            if op is not aten.index_put.default or args[2].dim() >= sum(map(torch.Tensor.dim, tensors[:-1])):
                raise refusal(op)
            return row_by_row(shapes, op, (*args[:2], args[2][None], *args[3:]), kwargs)  # so that it can be masked
        if math.isinf(dimensions.neutrals.get(0, 0)) and op.overloadpacket is not aten.logsumexp:
            for extent in reduced:  # an extreme of no elements raises
                shapes.require(shapes.compared(aten.gt, size_of(extent), ZERO))
    for position, neutral in dimensions.neutrals.items():
        own = _along(dimensions.operands[position], extents, operands[position], only=dimensions.reduced)
        operands[position] = shapes.masked(operands[position], own, neutral)
    with_safe_indices(shapes, operands, extents, dimensions, skips=set(dimensions.neutrals) if reduced else set())
    args, kwargs = with_tensors((args, kwargs), operands)
    results, base = op(*args, **kwargs), tensors[0] if op.is_view else None

    def wrapped(position: int, result: torch.Tensor) -> Any:
        return shapes.wrapped(result, _along(dimensions.of_result(position), extents, result), base)

    return (
        wrapped(0, results) if torch.is_tensor(results) else type(results)(map(wrapped, range(len(results)), results))
    )


def aligned_operands(
    shapes: Shapes, op: private.Op, tensors: Sequence[torch.Tensor], dimensions: Dimensions
) -> tuple[list[torch.Tensor], dict[int | None, Extent]]:
    """The padded operands, with one extent for each label."""
    extents: dict[int | None, Extent] = {}
    for has_a_layout in (True, False):  # rows that are all equal fit anywhere
        for tensor, labels in zip(tensors, dimensions.operands, strict=True):
            padded, own = shapes.parts(tensor)
            for dim, extent in own.items():
                if labels[dim] is None:
                    raise refusal(op, dim)
                if bool(padded.stride(dim)) == has_a_layout:
                    extents.setdefault(labels[dim], extent)
    operands = []
    for tensor, labels in zip(tensors, dimensions.operands):
        padded, own = shapes.parts(tensor)
        for dim, label in enumerate(labels):
            may_broadcast = padded.shape[dim] == 1 and (label not in dimensions.reduced or bool(dimensions.indices))
            if label in extents and (dim in own or not may_broadcast):
                padded = shapes.aligned(padded, dim, own.get(dim) or whole(padded.shape[dim]), extents[label])
        operands.append(padded)
    return operands, extents


def _along(
    labels: Sequence[int | None], extents: dict[int | None, Extent], padded: torch.Tensor, only: Any = None
) -> dict[int, Extent]:
    return {
        dim: extents[label] for dim, label in enumerate(labels) if label in extents and (only is None or label in only)
    }


def with_safe_indices(
    shapes: Shapes,
    operands: list[torch.Tensor],
    extents: dict[int | None, Extent],
    dimensions: Dimensions,
    skips: set[int],
) -> None:
    """A dead index must not raise."""
    for position, dim in dimensions.indices.items():
        index, own = operands[position], _along(dimensions.operands[position], extents, operands[position])
        low, high = shapes.integers().range_of(shapes.recorder.read(index))
        if position not in skips and not 0 <= low <= high < (operands[0].shape[dim:] or [0])[0]:
            operands[position] = shapes.masked(index, own, 0)
            if not own:
                shapes.recorder.skips.give_up()
