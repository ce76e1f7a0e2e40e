"""Where an axis is cut into boxes. The search chooses, and whatever it chooses, the boxes hold each position once."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Protocol

from structeq.index.strided import Box
from structeq.normalise.nest import Nest, Region


@dataclass(frozen=True, eq=False)
class Cut:
    """The positions below `size`: whole, as rows times columns, or as parts that lie end to end."""

    size: int
    parts: tuple[Cut, ...] = ()
    is_product: bool = False
    is_reversed: bool = False  # each box is walked from its end

    def boxes(self, size: int) -> list[Box]:
        """`size` is that of the axis which the caller means to cut."""
        if size != self.size:
            raise AssertionError(f"a cut of {self.size} positions was proposed for {size}")
        return self._boxes

    @functools.cached_property
    def _boxes(self) -> list[Box]:
        """Parts nest as deep as a loop is long. Products do not, since each factor at least halves the size."""
        boxes, pending = [], [(0, self)]
        while pending:
            start, cut = pending.pop()
            if not cut.parts:
                boxes.append(Box(start, (cut.size,), (1,)) if cut.size > 1 else Box(start, (), ()))
            elif cut.is_product:
                rows, columns = cut.parts
                cut._check(rows.size * columns.size)
                pairs = itertools.product(rows._boxes, columns._boxes)
                boxes += [_by_rows(start, row, column, columns.size) for row, column in pairs]
            else:
                *starts, end = itertools.accumulate([start, *(part.size for part in cut.parts)])
                cut._check(end - start)
                pending += reversed(list(zip(starts, cut.parts)))
        return list(map(_from_its_end, boxes)) if self.is_reversed else boxes

    @functools.cached_property
    def count(self) -> int:
        """Of its boxes."""
        count, pending = 0, [self]
        while pending:
            if (cut := pending.pop()).is_product or not cut.parts:
                count += math.prod(part.count for part in cut.parts)
            else:
                pending += cut.parts
        return count

    def _check(self, covered: int) -> None:
        if covered != self.size:
            raise AssertionError(f"the parts of a cut hold {covered} positions of {self.size}")


def _from_its_end(box: Box) -> Box:
    return Box(box.bounds[1], box.sizes, tuple(-stride for stride in box.strides))


def _by_rows(start: int, rows: Box, columns: Box, width: int) -> Box:
    strides = (*(stride * width for stride in rows.strides), *columns.strides)
    return Box(start + rows.offset * width + columns.offset, rows.sizes + columns.sizes, strides)


class Cutter(Protocol):
    def cut_of_result(self, region: Region) -> Cut: ...

    def cut_of_buffer(self, node: Nest) -> Cut: ...

    def cuts_of_inner_loops(self, node: Nest) -> list[Cut]: ...

    def tiles_of_row(self, node: Nest) -> list[int]:
        """For an `argmax`: the positions at which a loop that carries it would begin another tile."""
