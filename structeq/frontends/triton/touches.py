"""The record of one load, store or atomic, and the pairs of lanes in which two of them touch one address."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from structeq.frontends.triton.known import GRID_RANK, PROGRAM_RANK
from structeq.frontends.triton.pieces import Piece
from structeq.frontends.triton.ttir import Op
from structeq.index import enumeration, solving
from structeq.index.expressions import Array, Axis, Conditions, Expression, flat_position, position
from structeq.ir.graph import Node
from structeq.runtime.source import Site

Grid = tuple[range, ...]
Kind = Literal["reads", "writes", "adds to", "takes a maximum in", "takes a minimum in"]


class Touch(NamedTuple):
    kind: Kind
    grid: Grid  # the programs that make it, and their trips
    address: Expression
    conditions: Conditions  # under which a lane is active
    site: Site
    is_certain: bool  # no data decides whether or where it happens
    lanes: tuple[int, ...]  # the shape that the pieces are cut from. For a write, it spans the grid
    pieces: Sequence[Piece]
    op: Op
    moment: int  # how many entries the launch's timeline had
    value: Node | None = None  # what a plain store writes

    @property
    def shape(self) -> tuple[int, ...]:
        return *map(len, self.grid), *self.lanes[GRID_RANK:]

    @property
    def trips(self) -> tuple[int, ...]:
        return tuple(map(len, self.grid[PROGRAM_RANK:]))

    def by_trip(self) -> Iterator[Touch]:
        """As the unrolled loops would make it, but for the pieces."""
        axes = [Axis(*axis) for axis in enumerate(self.trips, PROGRAM_RANK)]
        grid = (*self.grid[:PROGRAM_RANK], *[range(1)] * len(axes))
        for trip in np.ndindex(self.trips):
            fixed = dict(zip(axes, map(Expression, trip)))
            conditions = tuple(condition.substituted(fixed) for condition in self.conditions)
            yield self._replace(grid=grid, address=self.address.substituted(fixed), conditions=conditions)

    def program(self, sizes: Sequence[int]) -> Expression:
        """Its number, in a grid of those sizes."""
        number = Expression()
        for axis, (programs, size) in enumerate(zip(self.grid, sizes)):
            number = number * size + position(axis, len(programs)) + programs.start
        return number

    def at_active_lanes(self, table: Array) -> Array:
        """In the order of `enumerated`."""
        is_active = enumeration.truth_table_of(self.conditions, len(self.shape))
        picked: Array = np.broadcast_to(table, self.shape)[np.broadcast_to(is_active, self.shape)]
        return picked

    def enumerated(self, sizes: Sequence[int]) -> tuple[Array, Array]:
        """The address and the program's number for each active lane."""
        enumeration.check_count(math.prod(self.shape))
        addresses, programs = (enumeration.table_of(e, len(self.shape)) for e in (self.address, self.program(sizes)))
        return self.at_active_lanes(addresses), self.at_active_lanes(programs)

    def may_repeat_an_address(self) -> bool:
        meeting, place = Meeting(self, self), flat_position(range(len(self.shape)), self.shape)
        try:
            return solving.find_point((*meeting.conditions, meeting.of_the_second(place) - place - 1)) is not None
        except solving.Unsolved:
            return True


class Meeting:
    """Pairs of active lanes with one address. The axes of the second access are numbered after those of the first."""

    def __init__(self, first: Touch, second: Touch) -> None:
        self._first, self._second, start = first, second, len(first.shape)
        self._moves = {Axis(axis, size): position(start + axis, size) for axis, size in enumerate(second.shape)}
        gap = first.address - self.of_the_second(second.address)
        self.conditions = (*first.conditions, *map(self.of_the_second, second.conditions), gap, -gap)

    def of_the_second(self, expression: Expression) -> Expression:
        return expression.substituted(self._moves)

    def programs(self, sizes: Sequence[int]) -> tuple[Expression, Expression]:
        return self._first.program(sizes), self.of_the_second(self._second.program(sizes))

    def in_one_program(self, sizes: Sequence[int]) -> Conditions:
        one, other = self.programs(sizes)
        return *self.conditions, one - other, other - one
