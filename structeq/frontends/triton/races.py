"""Whether two programs of one launch touch the same address, when at least one of them writes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np

from structeq.frontends.triton.known import GRID_RANK, Lanes, check_size, joined
from structeq.frontends.triton.pieces import Piece, are_distinct, groups_of, overlap, restricted
from structeq.frontends.triton.ttir import Op
from structeq.ir.graph import Node
from structeq.runtime.source import Site

Grid = tuple[range, ...]
Kind = Literal["reads", "writes", "adds to", "takes a maximum in", "takes a minimum in"]

_FAR = 1 << 60


class Touch(NamedTuple):
    kind: Kind
    grid: Grid  # the programs that make it
    addresses: tuple[Lanes, ...]
    masks: tuple[Lanes, ...]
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

    def at_active_lanes(self, table: Lanes) -> Lanes:
        """In the order of `enumerated`."""
        picked: Lanes = np.broadcast_to(table, self.shape)[np.broadcast_to(joined(self.masks), self.shape)]
        return picked

    def enumerated(self, sizes: Sequence[int]) -> tuple[Lanes, Lanes]:
        """The address and the program's number for each active lane."""
        check_size([self.shape])
        numbers = np.ravel_multi_index(np.ix_(*self.grid), tuple(sizes))
        numbers = numbers.reshape(numbers.shape + (1,) * (len(self.shape) - GRID_RANK))
        return self.at_active_lanes(joined(self.addresses)), self.at_active_lanes(numbers)


class Race(NamedTuple):
    address: int
    first: tuple[Touch, int]  # with the program's number
    second: tuple[Touch, int]

    @property
    def is_between_stores(self) -> bool:
        return self.first[0].kind == self.second[0].kind == "writes"


def find_race(
    accesses: Sequence[Touch], sizes: Sequence[int], stored: Callable[[Touch], Lanes] | None = None
) -> Race | None:
    """Two stores are no race if `stored`, which numbers the values of an access's lanes, says that they agree."""
    kinds = {access.kind for access in accesses}
    if (len(kinds) == 1 and "writes" not in kinds) or _keep_apart(accesses, sizes) or _have_one_owner(accesses):
        return None
    lanes = [access.enumerated(sizes) for access in accesses]
    addresses, programs = (np.concatenate(column) for column in zip(*lanes))
    sources = np.repeat(np.arange(len(accesses)), [len(own) for own, _ in lanes])
    lane_kinds = np.array([access.kind for access in accesses])[sources]
    for kind in sorted(kinds - {"reads"}, reverse=True):
        own = np.flatnonzero(lane_kinds == kind)
        others = np.flatnonzero(lane_kinds != kind) if kind != "writes" or stored else np.arange(len(addresses))
        for order in (own[np.lexsort((sign * programs[own], addresses[own]))] for sign in (1, -1) if len(own)):
            rivals = order[np.searchsorted(addresses[order], addresses[others]).clip(max=len(order) - 1)]
            clashes = np.flatnonzero((addresses[rivals] == addresses[others]) & (programs[rivals] != programs[others]))
            if len(clashes):
                first, second = (
                    (accesses[sources[k]], int(programs[k])) for k in (rivals[clashes[0]], others[clashes[0]])
                )
                return Race(int(addresses[others[clashes[0]]]), first, second)
    if stored is None:
        return None
    own = np.flatnonzero(lane_kinds == "writes")
    values = np.concatenate([a.at_active_lanes(stored(a)) for a in accesses if a.kind == "writes"])
    order = np.lexsort((programs[own], addresses[own]))
    is_last = np.append((np.diff(addresses[own][order]) != 0) | (np.diff(programs[own][order]) != 0), True)
    own, values = own[order][is_last], values[order][is_last]  # what each program leaves at each address
    clashes = np.flatnonzero((np.diff(addresses[own]) == 0) & (values[1:] != values[:-1]))
    if not len(clashes):
        return None
    clash = clashes[0]
    first, second = ((accesses[sources[k]], int(programs[k])) for k in own[clash : clash + 2])
    return Race(int(addresses[own[clash]]), first, second)


def _have_one_owner(accesses: Sequence[Touch]) -> bool:
    """Whether each written element belongs to one lane of one program, as in a kernel that works tile by tile."""
    return all(
        are_distinct([piece.memory for piece in write.pieces])
        and all(
            (other.grid, other.lanes, other.pieces) == (write.grid, write.lanes, write.pieces)
            or not overlap(other.pieces, write.pieces)
            for other in accesses
        )
        for write in accesses
        if write.kind != "reads"
    )


def _keep_apart(accesses: Sequence[Touch], sizes: Sequence[int]) -> bool:
    """Whether each program stays within a stretch of memory of its own, as in a row-wise kernel."""
    lows, highs = np.full(sizes, _FAR), np.full(sizes, -_FAR)
    for access in accesses:
        shape, programs = access.shape, np.ix_(*access.grid)
        low = high = np.array(sum(int(table.item()) for table in access.addresses if table.size == 1))
        is_active, lanes = np.array(all(mask.any() for mask in access.masks)), tuple(range(GRID_RANK, len(shape)))
        for group in groups_of(shape, [*access.addresses, *access.masks]):
            offsets, active = (
                restricted(access.addresses, group, shape, 0),
                restricted(access.masks, group, shape, True),
            )
            low, high = (
                low + offsets.min(lanes, where=active, initial=_FAR),
                high + offsets.max(lanes, where=active, initial=-_FAR),
            )
            is_active = is_active & active.any(lanes)
        lows[programs] = np.minimum(lows[programs], np.where(is_active, low, _FAR))
        highs[programs] = np.maximum(highs[programs], np.where(is_active, high, -_FAR))
    order = np.argsort(lows[lows <= highs])
    return bool((highs[lows <= highs][order][:-1] < lows[lows <= highs][order][1:]).all())
