"""Whether two programs of one launch touch the same address, when at least one of them writes.

Strides settle most kernels, and isl the rest. Lanes are enumerated for tables, and to compare what racing stores write.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from structeq.frontends.triton.known import PROGRAM_RANK, is_of_lanes, is_of_programs
from structeq.frontends.triton.pieces import are_distinct, overlap
from structeq.frontends.triton.touches import Meeting, Touch
from structeq.index import enumeration, solving
from structeq.index.expressions import Array, Expression, position
from structeq.index.overlaps import Overlaps
from structeq.index.strided import are_disjoint

_FAR = 1 << 60
_MAX_PAIRS = 1024  # that isl is asked about, for one buffer


class Race(NamedTuple):
    address: int
    first: tuple[Touch, int]  # with the program's number
    second: tuple[Touch, int]

    @property
    def is_between_stores(self) -> bool:
        return self.first[0].kind == self.second[0].kind == "writes"


def find_race(accesses: Sequence[Touch], sizes: Sequence[int]) -> Race | None:
    kinds = {access.kind for access in accesses}
    if (len(kinds) == 1 and "writes" not in kinds) or _keep_apart(accesses, sizes):
        return None
    try:
        for count, pair in enumerate(_suspects(accesses)):
            if count >= _MAX_PAIRS:
                raise solving.Unsolved
            if (race := _race_between(*pair, sizes)) is not None:
                return race
    except solving.Unsolved:
        return _Lanes.of(accesses, sizes).race(between_stores=True)
    return None


def find_harmful_race(accesses: Sequence[Touch], sizes: Sequence[int], stored: Callable[[Touch], Array]) -> Race | None:
    """Two stores are no race if `stored`, which numbers the values of an access's lanes, says that they agree."""
    lanes = _Lanes.of(accesses, sizes)
    return lanes.race(between_stores=False) or lanes.race_of_unequal_stores(stored)


def may_meet_across_trips(first: Touch, second: Touch, sizes: Sequence[int], axis: int | None) -> bool:
    """Whether one program may touch an address in both, at different positions along the axis, if one is given."""
    if not overlap(first.pieces, second.pieces):
        return False
    is_alike = (first.shape, first.lanes, first.pieces) == (second.shape, second.shape, second.pieces)
    if axis is not None and is_alike and are_distinct([piece.memory for piece in first.pieces]):
        return False
    meeting, gaps = Meeting(first, second), [Expression(1)]
    if axis is not None:
        trip = position(axis, first.shape[axis])
        gaps = [trip - meeting.of_the_second(trip), meeting.of_the_second(trip) - trip]
    return any(solving.find_point((*meeting.in_one_program(sizes), gap - 1)) is not None for gap in gaps)


def _keep_apart(accesses: Sequence[Touch], sizes: Sequence[int]) -> bool:
    """Whether each program stays within a stretch of memory of its own, as in a row-wise kernel."""
    if math.prod(sizes) > enumeration.MAX_ENUMERATED:
        return False
    lows, highs = np.full(sizes, _FAR), np.full(sizes, -_FAR)
    for access in (access for access in accesses if access.pieces):
        start = access.address.with_terms(is_of_programs)
        programs = tuple(slice(ids.start, ids.stop) for ids in access.grid[:PROGRAM_RANK])
        reach = access.address - start
        if not is_of_lanes(reach.axes):
            return False
        of_lanes, of_programs = (
            tuple(own for own in access.conditions if is_of(own.axes)) for is_of in (is_of_lanes, is_of_programs)
        )
        low, high = solving.bounds_of(reach, of_lanes) or reach.envelope
        starts = enumeration.table_of(start, PROGRAM_RANK)
        is_active = enumeration.truth_table_of(of_programs, PROGRAM_RANK)
        lows[programs] = np.minimum(lows[programs], np.where(is_active, starts + low, _FAR))
        highs[programs] = np.maximum(highs[programs], np.where(is_active, starts + high, -_FAR))
    order = np.argsort(lows[lows <= highs])
    return bool((highs[lows <= highs][order][:-1] < lows[lows <= highs][order][1:]).all())


def _suspects(accesses: Sequence[Touch]) -> Iterator[tuple[Touch, Touch]]:
    """Each write with each access that conflicts with it, unless their strides show that they do not race."""
    firsts: dict[object, Touch] = {}
    for access in accesses:
        firsts.setdefault((access.kind, access.grid, access.address, access.conditions, access.is_certain), access)
    distinct = list(firsts.values())
    for kind in sorted({access.kind for access in distinct} - {"reads"}, reverse=True):
        writes = [access for access in distinct if access.kind == kind]
        owners = [number for number, write in enumerate(writes) for _ in write.pieces]
        boxes = [piece.memory.canonical() for write in writes for piece in write.pieces]
        overlaps = Overlaps(boxes)
        for other in (access for access in distinct if access.kind != kind or kind == "writes"):
            own = [piece.memory.canonical() for piece in other.pieces]
            rivals = {owners[k] for box in own for k in overlaps.near(box) if not are_disjoint(box, boxes[k])}
            for write in (writes[number] for number in sorted(rivals)):
                is_alike = (other.grid, other.lanes, other.pieces) == (write.grid, write.lanes, write.pieces)
                if not (is_alike and are_distinct([piece.memory for piece in write.pieces])):
                    yield write, other


def _race_between(first: Touch, second: Touch, sizes: Sequence[int]) -> Race | None:
    """The one at the least address, where isl can find that."""
    meeting = Meeting(first, second)
    one, other = meeting.programs(sizes)
    for gap in itertools.islice((other - one, one - other), 1 if first is second else 2):
        conditions = (*meeting.conditions, gap - 1)
        if (point := solving.find_point(conditions)) is not None:
            point = solving.lowest_point(first.address, conditions, point)
            return Race(first.address.at(point), (first, one.at(point)), (second, other.at(point)))
    return None


class _Lanes(NamedTuple):
    """Every active lane of some accesses."""

    accesses: Sequence[Touch]
    addresses: Array
    programs: Array
    sources: Array  # the number of each one's access

    @staticmethod
    def of(accesses: Sequence[Touch], sizes: Sequence[int]) -> _Lanes:
        lanes = [access.enumerated(sizes) for access in accesses]
        addresses, programs = (np.concatenate(column) for column in zip(*lanes))
        sources = np.repeat(np.arange(len(accesses)), [len(own) for own, _ in lanes])
        return _Lanes(accesses, addresses, programs, sources)

    def _are_of(self, kind: str) -> Array:
        chosen: Array = np.array([access.kind == kind for access in self.accesses])[self.sources]
        return chosen

    def _race(self, one: int, other: int) -> Race:
        first, second = ((self.accesses[self.sources[k]], int(self.programs[k])) for k in (one, other))
        return Race(int(self.addresses[one]), first, second)

    def race(self, between_stores: bool) -> Race | None:
        addresses, programs = self.addresses, self.programs
        for kind in sorted({access.kind for access in self.accesses} - {"reads"}, reverse=True):
            own = np.flatnonzero(is_own := self._are_of(kind))
            others = np.flatnonzero(~is_own | (kind == "writes" and between_stores))
            for order in (own[np.lexsort((sign * programs[own], addresses[own]))] for sign in (1, -1) if len(own)):
                rivals = order[np.searchsorted(addresses[order], addresses[others]).clip(max=len(order) - 1)]
                clashes = (addresses[rivals] == addresses[others]) & (programs[rivals] != programs[others])
                if clashes.any():
                    return self._race(rivals[clashes.argmax()], others[clashes.argmax()])
        return None

    def race_of_unequal_stores(self, stored: Callable[[Touch], Array]) -> Race | None:
        addresses, programs, own = self.addresses, self.programs, np.flatnonzero(self._are_of("writes"))
        values = np.concatenate([a.at_active_lanes(stored(a)) for a in self.accesses if a.kind == "writes"])
        order = np.lexsort((programs[own], addresses[own]))
        is_last = np.append((np.diff(addresses[own][order]) != 0) | (np.diff(programs[own][order]) != 0), True)
        own, values = own[order][is_last], values[order][is_last]  # what each program leaves at each address
        clashes = np.flatnonzero((np.diff(addresses[own]) == 0) & (values[1:] != values[:-1]))
        return self._race(*own[clashes[0] : clashes[0] + 2]) if len(clashes) else None
