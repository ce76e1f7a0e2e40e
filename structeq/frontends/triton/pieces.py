"""Cutting a masked access into strided boxes, so that it becomes a few `as_strided` views."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from structeq.errors import CaptureError
from structeq.frontends.triton.known import Lanes, axes_of, check_size
from structeq.index.strided import Box, are_disjoint
from structeq.ir.graph import contiguous_strides

MAX_PIECES = 256

Step = tuple[int, int, int]  # a size, and the strides in the block and in memory


class TooManyPieces(CaptureError):
    pass


class Piece(NamedTuple):
    lanes: Box  # in a contiguous tensor of the access's shape
    memory: Box


class _Run(NamedTuple):
    lane: int
    address: int
    steps: tuple[Step, ...]


def groups_of(shape: Sequence[int], tables: Sequence[Lanes]) -> list[set[int]]:
    """The sets of axes that the tables tie together."""
    groups = [{axis} for axis, size in enumerate(shape) if size > 1]
    for axes in filter(None, map(axes_of, tables)):
        groups = [group for group in groups if not group & axes] + [axes.union(*(g for g in groups if g & axes))]
    return sorted(groups, key=min)


def restricted(tables: Sequence[Lanes], group: set[int], shape: Sequence[int], neutral: int | bool) -> Lanes:
    """The sum or the conjunction of the tables that vary within the group, over all of the group's axes."""
    own = [size if axis in group else 1 for axis, size in enumerate(shape)]
    check_size([own])
    total = np.full(own, neutral)
    for table in (table for table in tables if axes_of(table) & group):
        total = total & table if neutral is True else total + table
    return total


def pieces_of(shape: Sequence[int], addresses: Sequence[Lanes], masks: Sequence[Lanes]) -> list[Piece]:
    """The active lanes of an access. Its address is the sum of some tables, and its mask the conjunction of others."""
    if not all(mask.any() for mask in masks):
        return []
    strides, choices = np.array(contiguous_strides(tuple(shape))), []
    for group in groups_of(shape, [*addresses, *masks]):
        active = restricted(masks, group, shape, True).nonzero()
        points = np.stack([strides @ np.array(active), restricted(addresses, group, shape, 0)[active]], axis=1)
        choices.append(_compressed(points))
    if math.prod(map(len, choices)) > MAX_PIECES:
        raise TooManyPieces(f"one access needs more than {MAX_PIECES} strided boxes")
    start, pieces = sum(int(table.item()) for table in addresses if table.size == 1), []
    for runs in itertools.product(*choices):
        sizes, lane_steps, memory_steps = list(zip(*(step for run in runs for step in run.steps))) or [(), (), ()]
        lanes = Box(sum(run.lane for run in runs), sizes, lane_steps)
        pieces.append(Piece(lanes, Box(start + sum(run.address for run in runs), sizes, memory_steps)))
    return pieces


def _compressed(points: Lanes) -> list[_Run]:
    """Join evenly spaced points into runs, then evenly spaced runs of one shape, and so on."""
    kinds, shapes = np.zeros(len(points), dtype=int), [tuple[Step, ...]()]
    while len(points) > 1:
        found = _even_stretches(points, kinds)
        if len(found) == len(points):
            break
        numbers: dict[tuple[Step, ...], int] = {}
        new_kinds = []
        for start, length in found:
            lanes, addresses = (points[start + 1] - points[start]).tolist() if length > 1 else (0, 0)
            step = [(length, lanes, addresses)] if length > 1 else []
            new_kinds.append(numbers.setdefault((*step, *shapes[kinds[start]]), len(numbers)))
        points, kinds, shapes = points[[start for start, _ in found]], np.array(new_kinds), list(numbers)
    return [_Run(lane, address, shapes[kind]) for (lane, address), kind in zip(points.tolist(), kinds)]


def _even_stretches(points: Lanes, kinds: Lanes) -> list[tuple[int, int]]:
    gaps, continues = np.diff(points, axis=0), kinds[1:] == kinds[:-1]
    repeats = continues[1:] & (gaps[1:] == gaps[:-1]).all(axis=1)
    breaks = np.append(np.flatnonzero(~repeats), len(repeats))
    found, start = [], 0
    while start < len(points):
        is_single = start == len(points) - 1 or not continues[start]
        length = 1 if is_single else int(breaks[np.searchsorted(breaks, start)]) - start + 2
        found.append((start, length))
        start += length
    return found


def overlap(first: Sequence[Piece], second: Sequence[Piece]) -> bool:
    return not all(are_disjoint(one.memory, other.memory) for one in first for other in second)


def are_distinct(boxes: Sequence[Box]) -> bool:
    """Whether the strides alone show that no address occurs twice."""
    if not all(box.is_nested for box in boxes):
        return False
    return all(are_disjoint(box, other) for position, box in enumerate(boxes) for other in boxes[:position])
