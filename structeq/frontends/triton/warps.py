"""Races within one program: two accesses to one address, by different warps, with no barrier between them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from structeq.errors import Fault
from structeq.frontends.triton.buffers import Buffer, Buffers
from structeq.frontends.triton.compiling import Build
from structeq.frontends.triton.flow import Flow
from structeq.frontends.triton.known import GRID_RANK, PROGRAM_RANK, is_of_programs
from structeq.frontends.triton.layouts import Lowered, may_wait, waits
from structeq.frontends.triton.pieces import overlap
from structeq.frontends.triton.touches import Meeting, Touch
from structeq.frontends.triton.ttir import BARRIERS, Op
from structeq.index import enumeration, solving
from structeq.index.expressions import Array, Axis, flat_position
from structeq.ir.assumptions import Topic

_MAX_LANES = 1 << 18  # that are enumerated for one access


class _Lanes(NamedTuple):
    """The active ones, in the first few programs."""

    programs: Array
    addresses: Array
    trips: Array
    positions: Array  # in the block


def check(buffers: Buffers, build: Build) -> None:
    """Raises a `Fault` for a race that the compiled code has, and lists one that it may have as an assumption."""
    flow = Flow(build.front.body)
    for buffer in buffers.all:
        for first, second in _neighbours(buffer, buffers.timeline):
            is_shared = first.kind == "reads" and flow.is_broadcast(first.op)
            if _are_lane_for_lane(first, second, buffers.sizes) and not is_shared:
                continue
            if not overlap(first.pieces, second.pieces) or _are_apart(first, second, buffer, buffers.sizes):
                continue
            is_ordered = _is_ordered(first, second, buffers.timeline[first.moment : second.moment], build.lowered)
            if is_ordered is False and first.is_certain and second.is_certain and build.options["num_ctas"] == 1:
                _refuse_a_race(first, second, buffer, buffers, build, flow)
            if not is_ordered:
                buffers.assume(
                    Topic.HARDWARE,
                    f"the access to {buffer.name} at {first.site.frame} comes before other lanes' at "
                    f"{second.site.frame}, although no tl.debug_barrier() orders them",
                )


def _neighbours(buffer: Buffer, timeline: Sequence[Op]) -> Iterator[tuple[Touch, Touch]]:
    """Pairs that the same programs make between two barriers, whose spans of addresses meet, and which conflict."""
    barriers = np.cumsum([0, *(op.name in BARRIERS for op in timeline)])
    for _, group in itertools.groupby(buffer.accesses, lambda own: (own.grid[:PROGRAM_RANK], barriers[own.moment])):
        accesses = [access for access in group if access.pieces]
        kinds = {access.kind for access in accesses}
        if len(accesses) < 2 or (len(kinds) == 1 and "writes" not in kinds):
            continue
        origin = accesses[0].address.with_terms(is_of_programs)
        lows, highs = np.array([(access.address - origin).envelope for access in accesses]).T
        is_latest, latest = np.zeros(len(accesses), dtype=bool), dict[object, int]()  # of the repeats of an access
        for position, second in enumerate(accesses):
            for earlier in np.flatnonzero(is_latest & (lows <= highs[position]) & (lows[position] <= highs)):
                if accesses[earlier].kind != second.kind or second.kind == "writes":
                    yield accesses[earlier], second
            key = id(second.op), tuple(second.pieces)
            is_latest[latest.get(key, position)] = False
            is_latest[position], latest[key] = True, position


def _are_lane_for_lane(first: Touch, second: Touch, sizes: Sequence[int]) -> bool:
    """Triton lays equal blocks of pointers out alike, so that each address stays with one thread."""
    block = first.op.types[0].shape
    if block != second.op.types[0].shape:
        return False
    for access in (first, second):
        shape = enumeration.shape_of([access.address], len(access.lanes))[GRID_RANK:]
        if len(shape) > len(block) and shape[:-1] != block:  # each lane has loaded an index of its own
            return False
    if (first.lanes, first.pieces) == (second.lanes, second.pieces):
        return True
    if solving.is_always_zero(first.address - second.address):
        return True
    if math.prod(first.trips + second.trips) == 1:
        return False
    meeting, lane = Meeting(first, second), flat_position(range(GRID_RANK, GRID_RANK + len(block)), block)
    gaps = lane - meeting.of_the_second(lane), meeting.of_the_second(lane) - lane
    try:  # two loops may take the same blocks in another order
        return all(solving.find_point((*meeting.in_one_program(sizes), gap - 1)) is None for gap in gaps)
    except solving.Unsolved:
        return False


def _programs_of(access: Touch) -> tuple[int, ...]:
    return tuple(map(len, access.grid[:PROGRAM_RANK]))


def _count_enumerated(first: Touch, second: Touch) -> int:
    lanes = max(math.prod(access.trips + access.op.types[0].shape) for access in (first, second))
    return min(math.prod(_programs_of(first)), max(_MAX_LANES // lanes, 1))


def _lanes(access: Touch, count: int) -> _Lanes:
    sizes, block = _programs_of(access), access.trips + access.op.types[0].shape
    enumeration.check_count(math.prod(block))
    ids = [own.reshape(count, *[1] * len(block)) for own in np.unravel_index(np.arange(count), sizes)]
    positions = [*ids, *np.indices(block, sparse=True)]
    values = {Axis(*axis): own for axis, own in zip(enumerate(sizes + block), positions)}
    is_active, addresses = (
        np.broadcast_to(table, (count, *block)).reshape(count, math.prod(access.trips), -1)
        for table in (enumeration.holding(access.conditions, values), access.address.evaluated(values))
    )
    active = is_active.nonzero()
    return _Lanes(active[0], addresses[active], *active[1:])


def _meetings(first: Touch, second: Touch, buffer: Buffer) -> tuple[_Lanes, _Lanes]:
    """Lanes of each that have the same program and address, side by side."""
    one, other = (_lanes(access, _count_enumerated(first, second)) for access in (first, second))
    keys = [lanes.programs * buffer.memory.size + lanes.addresses for lanes in (one, other)]
    _, left, right = np.intersect1d(*keys, return_indices=True)
    return _Lanes(*(column[left] for column in one)), _Lanes(*(column[right] for column in other))


def _are_apart(first: Touch, second: Touch, buffer: Buffer, sizes: Sequence[int]) -> bool:
    """Whether no program touches one address in both."""
    if not (first.is_certain and second.is_certain):
        return False
    try:
        return solving.find_point(Meeting(first, second).in_one_program(sizes)) is None
    except solving.Unsolved:
        is_whole = _count_enumerated(first, second) == math.prod(_programs_of(first))
        return is_whole and not len(_meetings(first, second, buffer)[0].programs)


def _is_ordered(first: Touch, second: Touch, between: Sequence[Op], lowered: Lowered) -> bool | None:
    """Whether the compiler has put a barrier of its own between them. None where that is not clear."""
    reductions = {id(op): op for op in between if op.name in ("tt.reduce", "tt.scan")}
    if any(map(lowered.always_waits_in, reductions.values())):
        return True
    starts, ends = lowered.positions_of(first.op), lowered.positions_of(second.op)
    if not starts or not ends:
        return None
    if not all(id(op) in reductions for op in between):  # control has jumped
        return None if any(map(may_wait, lowered.ops)) else False
    if any(map(waits, lowered.ops[max(starts) + 1 : min(ends)])):
        return True
    return None if any(map(may_wait, lowered.ops[min(starts + ends) : max(starts + ends)])) else False


def _refuse_a_race(first: Touch, second: Touch, buffer: Buffer, buffers: Buffers, build: Build, flow: Flow) -> None:
    meetings, warps = _meetings(first, second, buffer), build.options["num_warps"]
    owners = [_owners(access, build) for access in (first, second)]
    if owners[0] is None or owners[1] is None:
        return
    one, other = owners[0][meetings[0].positions], owners[1][meetings[1].positions]
    load, loaders = (first, owners[0]) if first.kind == "reads" else (second, owners[1])
    if load.kind == "reads" and len(np.unique(loaders)) < warps:  # several warps load each lane, perhaps in vain
        users = _warps_that_use(load, buffers, build, flow)
        if len(users) < 2:
            return
        if not load.op.types[0].shape:  # all do, so name one that does not store it
            rivals = np.where((other if load is first else one) == users[0], users[1], users[0])
            one, other = (rivals, other) if load is first else (one, rivals)
    clashes = one != other
    if first.kind == second.kind == "writes":
        clashes &= _values(first, meetings[0], buffers) != _values(second, meetings[1], buffers)
    if clashes.any():
        clash = np.flatnonzero(clashes)[0]
        position = np.unravel_index(meetings[0].programs[clash], _programs_of(first))
        program = buffers.name_program([axis[int(k)] for axis, k in zip(first.grid, position)])
        raise Fault(
            f"a race between the {warps} warps of {program}: warp {other[clash]} {second.kind} {buffer.name} at offset "
            f"{meetings[0].addresses[clash]:,}, which warp {one[clash]} {first.kind} at {first.site.frame}, "
            "with no tl.debug_barrier() between them",
            second.site,
        )


def _owners(access: Touch, build: Build) -> Array | None:
    """The warp of each position in the block."""
    layout, block = build.lowered.layout_of(access.op), access.op.types[0].shape
    return None if layout is None else np.broadcast_to(layout.owners(block), block).reshape(-1)


def _warps_that_use(load: Touch, buffers: Buffers, build: Build, flow: Flow) -> list[int]:
    """Those that surely store something which they compute from a broadcast of it."""
    fed = {id(op) for op in flow.stores_fed_by(load.op)} if flow.is_broadcast(load.op) else set()
    accesses = (own for buffer in buffers.all for own in buffer.accesses)
    stores = {id(own.op): own for own in accesses if own.grid[:PROGRAM_RANK] == load.grid[:PROGRAM_RANK]}
    users: set[int] = set()
    for store in (store for key, store in stores.items() if key in fed and store.is_certain):
        if (owners := _owners(store, build)) is not None:
            users.update(owners[_lanes(store, 1).positions].tolist())
    return sorted(users)


def _values(store: Touch, lanes: _Lanes, buffers: Buffers) -> Array:
    sizes, block = tuple(map(len, store.grid)), store.op.types[0].shape
    places = lanes.programs * math.prod(store.trips) + lanes.trips
    index = (*np.unravel_index(places, sizes), *(np.unravel_index(lanes.positions, block) if block else ()))
    values: Array = np.broadcast_to(buffers.stored(store), sizes + block)[index]
    return values
