"""Loops, grids and masks whose bounds come from memory. They get the widest that the data allows, and a guard."""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

import torch

from structeq.errors import CaptureError
from structeq.frontends.triton import arithmetic, known
from structeq.frontends.triton.known import Known
from structeq.ir.integers.ranges import COMPARISONS
from structeq.tracing.recorder import Recorder

_MAX_BOUND = 1 << 24
_FIX = "bound it in the reference, with RANGES or an assert"


class Bounds(NamedTuple):
    start: Known
    stop: Known

    def hold(self, counter: Known) -> torch.Tensor:
        """As far as they come from data."""
        tests = ((self.start, torch.ge), (self.stop, torch.lt))
        first, *others = (test(counter.as_tensor(), end.as_tensor()) for end, test in tests if end.data is not None)
        return first & others[0] if others else first


def range_of(value: Known, recorder: Recorder) -> tuple[float, float]:
    return recorder.shapes.integers().range_of(recorder.read(value.as_tensor()))


def widest(bounds: Bounds, step: int, recorder: Recorder) -> Bounds:
    """A loop from a loaded start runs over the positions themselves, so that its loads need no lookup."""
    start, stop = bounds
    if start.data is not None:
        multiples = [start.scale, start.expression.constant, *start.expression.terms.values()]
        if any(number % step for number in multiples):
            raise CaptureError("a loop over tiles starts at an offset that is loaded from memory")
        start = _bounded(range_of(start, recorder)[0] // step * step)
    return Bounds(start, stop if stop.data is None else _bounded(range_of(stop, recorder)[1]))


def _bounded(end: float) -> Known:
    if not abs(end) <= _MAX_BOUND:
        raise CaptureError("a bound of a loop is loaded from memory, and nothing limits it", fix=_FIX)
    return known.constant(int(end), 0)


def most_programs(size: int | torch.SymInt, recorder: Recorder) -> int:
    if type(size) is int:
        return size
    shapes = recorder.shapes
    low, high = shapes.sizes.range_of(shapes.size(size))
    if low < 0 or high > _MAX_BOUND:
        raise CaptureError("the grid of a kernel depends on data, and nothing limits it", fix=_FIX)
    return int(high)


def compared(name: str, operands: list[Known], result: torch.Tensor, recorder: Recorder) -> Known | torch.Tensor:
    """A lane below a loaded bound is below the greatest such bound, which may keep it inside a tensor."""
    sign, least = COMPARISONS[name]
    larger, smaller = operands[::sign]
    if smaller.data is not None or larger.data is None or larger.is_mask or smaller.is_mask:
        return result
    if math.isinf(high := range_of(larger, recorder)[1]) or high - least >= smaller.expression.envelope[1]:
        return result
    implied = arithmetic.is_at_least(known.constant(int(high), smaller.rank), smaller, least)
    return dataclasses.replace(implied, data=result, as_tensor=lambda: result)
