"""A masked access as strided boxes, so that it becomes a few `as_strided` views."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from structeq.index.expressions import Conditions, Expression, flat_position
from structeq.index.runs import runs_of
from structeq.index.strided import Box, are_disjoint


class Piece(NamedTuple):
    lanes: Box  # in a contiguous tensor of the access's shape
    memory: Box


def pieces_of(shape: Sequence[int], address: Expression, conditions: Conditions) -> list[Piece]:
    """The active lanes of an access."""
    pieces = []
    for run in runs_of(flat_position(range(len(shape)), shape), address, conditions):
        sizes, lane_steps, memory_steps = list(zip(*run.steps)) or [(), (), ()]
        pieces.append(Piece(Box(run.place, sizes, lane_steps), Box(run.address, sizes, memory_steps)))
    return pieces


def overlap(first: Sequence[Piece], second: Sequence[Piece]) -> bool:
    """False only if the strides show that they share no address."""
    return not all(are_disjoint(one.memory, other.memory) for one in first for other in second)


def are_distinct(boxes: Sequence[Box]) -> bool:
    """Whether the strides alone show that no address occurs twice."""
    if not all(box.is_nested for box in boxes):
        return False
    return all(are_disjoint(box, other) for position, box in enumerate(boxes) for other in boxes[:position])


def view_of(flat: torch.Tensor, box: Box) -> torch.Tensor:
    """It runs forwards along every axis."""
    return flat.as_strided(box.sizes, [abs(stride) for stride in box.strides], box.bounds[0])


def flipped(part: torch.Tensor, box: Box) -> torch.Tensor:
    backwards = [axis for axis, stride in enumerate(box.strides) if stride < 0]
    return part.flip(backwards) if backwards else part


def gathered(flat: torch.Tensor, shape: Sequence[int], pieces: Sequence[Piece], fill: torch.Tensor) -> torch.Tensor:
    value = fill.expand(shape).clone(memory_format=torch.contiguous_format)
    for piece in pieces:
        target = value.as_strided(piece.lanes.sizes, piece.lanes.strides, piece.lanes.offset)
        target.copy_(flipped(view_of(flat, piece.memory), piece.memory))
    return value
