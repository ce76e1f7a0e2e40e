"""Where an axis is cut into boxes. The search chooses, and whatever it chooses, the boxes hold each position once."""

from __future__ import annotations

import functools
import itertools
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

    def boxes(self, size: int) -> list[Box]:
        """`size` is that of the axis which the caller means to cut."""
        if size != self.size:
            raise AssertionError(f"a cut of {self.size} positions was proposed for {size}")
        return self._boxes

    @functools.cached_property
    def _boxes(self) -> list[Box]:
        if not self.parts:
            return [Box(0, (self.size,), (1,)) if self.size > 1 else Box(0, (), ())]
        if self.is_product:
            rows, columns = self.parts
            self._check(rows.size * columns.size)
            return [_by_rows(row, column, columns.size) for row in rows._boxes for column in columns._boxes]
        *starts, end = itertools.accumulate([0, *(part.size for part in self.parts)])
        self._check(end)
        return [box._replace(offset=box.offset + at) for at, part in zip(starts, self.parts) for box in part._boxes]

    def _check(self, covered: int) -> None:
        if covered != self.size:
            raise AssertionError(f"the parts of a cut hold {covered} positions of {self.size}")


def _by_rows(rows: Box, columns: Box, width: int) -> Box:
    strides = (*(stride * width for stride in rows.strides), *columns.strides)
    return Box(rows.offset * width + columns.offset, rows.sizes + columns.sizes, strides)


class Cutter(Protocol):
    def cut_of_result(self, region: Region) -> Cut: ...

    def cut_of_buffer(self, node: Nest) -> Cut: ...

    def cuts_of_inner_loops(self, node: Nest) -> list[Cut]: ...
