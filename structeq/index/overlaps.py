"""Finding, among many boxes, the few that may share an address with another, without looking at each."""

from __future__ import annotations

import bisect
import collections
from collections.abc import Sequence

from structeq.index.strided import Box

_FEW = 8  # boxes, which are not worth sorting


def _reach(box: Box, period: int) -> int:
    """Modulo the period, no address lies further than this beyond the least one."""
    return sum((size - 1) * (abs(stride) % period) for size, stride in zip(box.sizes, box.strides))


class _Residues:
    """Boxes by where they start within a period. Tiles of one row differ in that, however many rows they span."""

    def __init__(self, starts: dict[int, int], largest: Box, period: int) -> None:
        self._period, self._reach = period, _reach(largest, period)
        self._numbers = sorted(starts, key=lambda number: starts[number] % period)
        self._starts = [starts[number] % period for number in self._numbers]

    def near(self, box: Box) -> list[int]:
        length = self._reach + _reach(box, self._period)
        if length + 1 >= self._period:
            return self._numbers
        low = (box.bounds[0] - self._reach) % self._period
        first, end = bisect.bisect_left(self._starts, low), bisect.bisect_right(self._starts, low + length)
        return (
            self._numbers[first:end] + self._numbers[: bisect.bisect_right(self._starts, low + length - self._period)]
        )


class Overlaps:
    def __init__(self, boxes: Sequence[Box]) -> None:
        alike = collections.defaultdict(list)
        for number, box in enumerate(boxes):
            alike[box.strides, tuple([size.bit_length() for size in box.sizes])].append(number)
        self._unsorted = [number for numbers in alike.values() if len(numbers) <= _FEW for number in numbers]
        self._families = [_by_residues(boxes, numbers) for numbers in alike.values() if len(numbers) > _FEW]

    def near(self, box: Box) -> list[int]:
        """The numbers of some of the boxes, in rising order. The others certainly share no address with this one."""
        found = list(self._unsorted)
        for family in self._families:
            fewest = min((residues.near(box) for residues in family), key=len)
            found += fewest
        return sorted(found)


def _by_residues(boxes: Sequence[Box], numbers: list[int]) -> list[_Residues]:
    """For boxes with the same strides. Each of those is a period, and so is one that holds all the addresses."""
    strides = boxes[numbers[0]].strides
    largest = Box(0, tuple(map(max, zip(*(boxes[number].sizes for number in numbers)))), strides)
    are_rising = all(stride >= 0 for stride in strides)
    starts = {number: boxes[number].offset if are_rising else boxes[number].bounds[0] for number in numbers}
    low, high = largest.bounds
    whole = max(starts.values()) - min(starts.values()) + high - low + 1
    return [_Residues(starts, largest, period) for period in {whole, *(abs(s) for s in strides if abs(s) > 1)}]
