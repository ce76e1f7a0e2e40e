"""The ranges of constants, and the sizes within them that are worth a comparison."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from structeq.errors import LoadError
from structeq.programs.loading import FilePair

Point = tuple[int, ...]
"""A value for each name, in the order of the ranges."""

_LIMITS = (1 << 15, 1 << 16, 1 << 24)  # of 16-bit integers and a grid's later axes, and of whole numbers in float32
_MAX_LANDMARKS = 5  # for one name, at a time
_FIX = 'map names to inclusive bounds, and perhaps a step, as in {"T": (1, 4096), "D": (64, 1024, 64)}'


class Range(NamedTuple):
    """The multiples of `step` from `low` to `high`, which are two of them."""

    low: int
    high: int
    step: int = 1

    def __str__(self) -> str:
        return f"{self.low}..{self.high}" + (f":{self.step}" if self.step > 1 else "")

    @property
    def values(self) -> range:
        return range(self.low, self.high + 1, self.step)

    def nearest(self, size: int) -> int:
        return min(max(size // self.step * self.step, self.low), self.high)

    def around(self, size: int) -> list[int]:
        """The size, or the last before it, and those on each side."""
        return [own for shift in (0, 1, -1) if (own := (size // self.step + shift) * self.step) in self.values]

    def between(self, first: int, second: int) -> int | None:
        middle = (first + second) // 2 // self.step * self.step
        return middle if min(first, second) < middle < max(first, second) else None


def checked_ranges(pair: FilePair, given: Any) -> dict[str, Range]:
    """The reference's `VARY` counts for each name that is neither given nor set."""
    script, declared = pair.scripts.get("reference"), {}
    if script and "VARY" in script.constants and (declared := script.literal("VARY")) is None:
        raise LoadError("VARY is not written out in numbers", fix=_FIX)
    for ranges in (declared, given or {}):
        if not isinstance(ranges, Mapping):
            raise LoadError(f"the sizes to vary are a {type(ranges).__name__}", fix=_FIX)
    wanted = {name: bounds for name, bounds in declared.items() if name not in pair.overrides} | dict(given or {})
    checked = {name: _checked(name, bounds) for name, bounds in wanted.items()}
    if checked:
        pair.with_overrides({name: own.low for name, own in checked.items()})  # which knows the names that exist
    return checked


def _checked(name: Any, bounds: Any) -> Range:
    is_a_range = isinstance(bounds, list | tuple) and len(bounds) in (2, 3) and all(type(end) is int for end in bounds)
    if not isinstance(name, str) or not is_a_range or min(bounds) < 0 or 0 in bounds[2:]:
        raise LoadError(f"{name!r} is to vary over {bounds!r}", fix=_FIX)
    low, high, step = (*bounds, 1)[:3]
    checked = Range(-(-low // step) * step, high // step * step, step)
    if checked.low > checked.high:
        raise LoadError(
            f"{name} is to vary over {Range(low, high, step)}, which is empty", fix="put the lower bound first"
        )
    return checked


def usual_sizes(own: Range) -> list[int]:
    """The least and the greatest, a power of two and an odd size in the middle, and the first beyond each limit."""
    middle = 1 << (own.high.bit_length() + own.low.bit_length()) // 2
    beyond = (own.nearest(limit) + own.step for limit in _LIMITS if limit < own.high)
    sizes = (*own.values[:3], own.high, own.nearest(middle), own.nearest(own.high * 3 // 4 | 1), *beyond)
    return [size for size in dict.fromkeys(sizes) if size in own.values]


def sizes_around(own: Range, landmarks: Collection[int]) -> list[int]:
    """Each side of the first few, and a size of two whole tiles and a part."""
    near = list(itertools.islice((mark for mark in landmarks if own.low < mark <= own.high), _MAX_LANDMARKS))
    several = [own.nearest(2 * max(near) + 3)] if near else []
    return [*(size for mark in near for size in own.around(mark)), *several]


def corners(ranges: Mapping[str, Range], base: Point) -> Iterator[Point]:
    """Where names meet: all at their greatest, all odd, all equal, and two at a time at their ends."""
    own = list(ranges.values())
    if len(own) < 2:
        return
    yield tuple(each.high for each in own)
    yield tuple(each.low for each in own)
    yield tuple(each.nearest(size | 1) for each, size in zip(own, base))
    yield tuple(each.nearest(min(base)) for each in own)
    for first, second in itertools.permutations(range(len(own)), 2):
        yield moved(moved(base, first, own[first].low), second, own[second].high)


def moved(point: Point, axis: int, size: int) -> Point:
    return (*point[:axis], size, *point[axis + 1 :])
