"""Loads, stores and atomics, as strided views of the tensors' memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from structeq.errors import CaptureError, Fault
from structeq.frontends.triton import known, wrapping
from structeq.frontends.triton.element_hashes import ElementHashes
from structeq.frontends.triton.known import GRID_RANK, Known, Lanes
from structeq.frontends.triton.pieces import Piece, TooManyPieces, are_distinct, pieces_of
from structeq.frontends.triton.races import Grid, Kind, Race, Touch, find_race
from structeq.frontends.triton.ttir import Op
from structeq.index.strided import Box
from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.graph import Meta, Node
from structeq.runtime.source import Site
from structeq.tracing.memory import Window
from structeq.tracing.symbolic import Symbolic


class Buffer:
    """The memory beneath one or more arguments. Writing it does not count for autograd, as in a real launch."""

    def __init__(self, window: Window, name: str) -> None:
        self.memory, self.name, self.before = window.memory, name, window.memory.node
        whole = Meta.contiguous([self.memory.size], self.memory.layout.dtype)
        self.flat, self.at_the_start = Symbolic.over(Window(self.memory, whole, None)), self.memory.saved()
        self.accesses: list[Touch] = []


@dataclass(frozen=True)
class Pointer:
    buffer: Buffer
    argument: Meta  # of the tensor that it started from
    offsets: Known
    dtype: torch.dtype  # of what it points to, which has the size of the memory's elements


class OutOfBounds(Fault):
    def __init__(self, problem: str, pointer: Pointer, access: Touch) -> None:
        super().__init__(problem, access.site)
        self.pointer, self.access = pointer, access


class _Plan(NamedTuple):
    shape: tuple[int, ...]
    pieces: list[Piece]
    guard: torch.Tensor | None  # the part of the mask that depends on data
    position: torch.Tensor | None  # where the address depends on data: the index along one more, last axis


class _Atomic(NamedTuple):
    among_lanes: Callable[..., torch.Tensor]
    into_memory: Callable[[torch.Tensor, torch.Tensor], object]


_ATOMICS: dict[Kind, _Atomic] = {
    "adds to": _Atomic(torch.sum, lambda target, part: target.add_(part)),
    "takes a maximum in": _Atomic(torch.amax, lambda target, part: target.copy_(torch.maximum(target, part))),
    "takes a minimum in": _Atomic(torch.amin, lambda target, part: target.copy_(torch.minimum(target, part))),
}


class Buffers:
    def __init__(self, sizes: Sequence[int], read: Callable[[torch.Tensor], Node]) -> None:
        self.sizes, self._read = tuple(sizes), read
        self.grid: Grid = tuple(map(range, sizes))  # the programs that are running
        self.all: list[Buffer] = []
        self.timeline: list[Op] = []  # the barriers, reductions, trips of loops and branches that have run
        self.assumptions: dict[Assumption, None] = {}
        self._fingerprints = ElementHashes()

    def assume(self, topic: Topic, text: str) -> None:
        self.assumptions[Assumption(topic, text)] = None

    def elements_written(self) -> int:
        writes = [(buffer, access) for buffer in self.all for access in buffer.accesses if access.kind != "reads"]
        boxes = {(buffer, piece.memory.canonical()) for buffer, access in writes for piece in access.pieces}
        return sum(box.numel for _, box in boxes)

    def stored(self, access: Touch) -> Lanes:
        """Lanes with the same number store the same value."""
        assert access.value is not None
        return self._fingerprints.of(access.value)

    def restart(self, sizes: Sequence[int]) -> None:
        """On another grid, before anything has been written."""
        self.sizes = tuple(sizes)
        for buffer in self.all:
            buffer.accesses.clear()

    def pointer_to(self, window: Window, name: str) -> Pointer:
        own, stored = window.meta.dtype, window.memory.layout.dtype
        if window.replay is not None and (own == stored or own.itemsize != stored.itemsize):
            raise CaptureError(f"{name} is a view of a dtype of another size")
        if not any(buffer.memory is window.memory for buffer in self.all):
            self.all.append(Buffer(window, name))
            self._fingerprints.start_at(window.memory.node)
        buffer = next(buffer for buffer in self.all if buffer.memory is window.memory)
        return Pointer(buffer, window.meta, known.constant(window.meta.offset, 0), own)

    def load(
        self, pointer: Pointer, mask: Known, active: Known, other: torch.Tensor | None, op: Op, site: Site
    ) -> torch.Tensor:
        """`active` leaves out the programs that take another branch too. What they would get is never used."""
        if (dtype := _reinterpreted(pointer)) is not None:
            bits = self._load(pointer, mask, active, None, op, site).view(dtype).clone()
            return bits if mask.number or other is None else torch.where(mask.as_tensor(), bits, other.to(dtype))
        return self._load(pointer, mask, active, other, op, site)

    def _load(
        self, pointer: Pointer, mask: Known, active: Known, other: torch.Tensor | None, op: Op, site: Site
    ) -> torch.Tensor:
        flat = pointer.buffer.flat
        shapes = [] if other is None or pointer.offsets.data is not None else [other.shape]
        fill = flat.new_zeros(()) if other is None else other.to(flat.dtype)
        try:
            plan = self._plan("reads", pointer, active, shapes, op, site)
        except TooManyPieces:
            if pointer.offsets.data is not None or pointer.offsets.has_wrapped:
                raise
            value = self._looked_up(pointer, active, op, site)
            return value if mask.number else torch.where(mask.as_tensor(), value, fill)
        if plan.position is None:
            value = _gathered(flat, plan, fill)
        else:
            rows = _gathered(flat, plan, flat.new_zeros(()))
            shape = np.broadcast_shapes(rows.shape[:-1], plan.position.shape)
            picked = rows.expand(*shape, -1).gather(-1, plan.position.expand(shape)[..., None]).squeeze(-1)
            return picked if mask.number else torch.where(mask.as_tensor(), picked, fill)
        return value if mask.data is None else torch.where(mask.data, value, fill)

    def _looked_up(self, pointer: Pointer, active: Known, op: Op, site: Site) -> torch.Tensor:
        """A load whose addresses are too irregular for strides, through a table of them."""
        offsets, is_active = np.broadcast_arrays(pointer.offsets.table, active.table)
        low, high = int(offsets[is_active].min()), int(offsets[is_active].max())
        if low < 0 or high >= pointer.buffer.memory.size:
            stray = is_active & (offsets == (low if low < 0 else high))
            stray.flat[np.flatnonzero(stray)[1:]] = False
            self._plan("reads", pointer, dataclasses.replace(active, terms=(stray,)), [], op, site)  # which raises
        span = [Piece(Box(0, (), ()), Box(low, (high - low + 1,), (1,)))]
        terms, is_certain, moment = (pointer.offsets.terms, active.terms), active.data is None, len(self.timeline)
        pointer.buffer.accesses.append(
            Touch("reads", self.grid, *terms, site, is_certain, offsets.shape, span, op, moment)
        )
        return pointer.buffer.flat[torch.from_numpy(np.where(is_active, offsets, low))]

    def store(self, kind: Kind, pointer: Pointer, mask: Known, value: torch.Tensor, op: Op, site: Site) -> None:
        flat, atomic, lanes = pointer.buffer.flat, _ATOMICS.get(kind), op.types[0].shape
        if (dtype := _reinterpreted(pointer)) is not None:
            if atomic:
                raise CaptureError(f"it has an atomic on the bits of {pointer.buffer.name}")
            value = value.to(dtype).view(flat.dtype).clone()
        extents = [value.shape, (*map(len, self.grid), *(lanes if atomic else [1] * len(lanes)))]
        plan = self._plan(kind, pointer, mask, extents, op, site)
        value, guard = value.to(flat.dtype), plan.guard
        if plan.position is not None:
            hit = plan.position[..., None] == torch.arange(plan.shape[-1])
            value, guard = value[..., None], hit if guard is None else hit & guard[..., None]
        if guard is not None:
            value = torch.where(guard, value, 0 if kind == "adds to" else _gathered(flat, plan, flat.new_zeros(())))
        if not atomic:
            pointer.buffer.accesses[-1] = pointer.buffer.accesses[-1]._replace(value=self._read(value))
            if not are_distinct([piece.memory for piece in plan.pieces]):
                plan = plan._replace(pieces=self._without_repeats(pointer.buffer))
        source = value.expand(plan.shape).contiguous()
        for piece in plan.pieces:
            part = source.as_strided(
                piece.lanes.sizes, piece.lanes.strides, source.storage_offset() + piece.lanes.offset
            )
            part, target = _flipped(part, piece.memory), _view(flat, piece.memory)
            if atomic is None:
                target.copy_(part)
                continue
            if repeated := [axis for axis, stride in enumerate(piece.memory.strides) if not stride]:
                part = atomic.among_lanes(part, repeated, keepdim=True)
                target = target[tuple(slice(None if stride else 1) for stride in piece.memory.strides)]
            atomic.into_memory(target, part)

    def _without_repeats(self, buffer: Buffer) -> list[Piece]:
        """The pieces of the latest store, with one lane for each address."""
        self.check_races()
        access = buffer.accesses[-1]
        addresses, _ = access.enumerated(self.sizes)
        _, firsts, groups = np.unique(addresses, return_index=True, return_inverse=True)
        if len(firsts) == len(addresses) and all(piece.memory.is_nested for piece in access.pieces):
            return list(access.pieces)
        values = access.at_active_lanes(self.stored(access))
        if not access.is_certain or (values != values[firsts][groups]).any():
            verb = "store" if access.is_certain else "may, depending on data, store"
            raise CaptureError(f"several lanes of one program {verb} to the same element of {buffer.name}")
        self._assume_harmless(access)
        is_kept = np.zeros(access.shape, dtype=bool)
        is_kept.flat[access.at_active_lanes(np.arange(is_kept.size).reshape(access.shape))[firsts]] = True
        return pieces_of(access.lanes, access.addresses, [known.compact(is_kept)])

    def _assume_harmless(self, store: Touch) -> None:
        self.assume(Topic.HARDWARE, f"the stores at {store.site.frame} race, and do no harm, as their values are equal")

    def _plan(
        self, kind: Kind, pointer: Pointer, mask: Known, shapes: Sequence[Sequence[int]], op: Op, site: Site
    ) -> _Plan:
        offsets, index = pointer.offsets, None
        addresses, masks = offsets.terms, mask.terms
        if kind != "reads":
            shapes = [*shapes, *(part.shape for part in (offsets.data, mask.data) if part is not None)]
        shape = np.broadcast_shapes(*shapes, *(table.shape for table in (*addresses, *masks)))
        if offsets.data is not None:
            extent = self._extent(pointer, pieces_of(shape, addresses, masks))
            indexing = wrapping.Indexing(offsets, mask, shape, extent, pointer.buffer.name, site)
            if wrapping.may_wrap(indexing, self._read, self.assume):  # then the whole offset is the index
                offsets, extent = known.from_data(offsets.as_tensor()), pointer.buffer.memory.size
                addresses, shape = offsets.terms, np.broadcast_shapes(shape, offsets.as_tensor().shape)
                known.check_size([(*shape, extent)])
            assert offsets.data is not None
            index = offsets.data if mask.number else torch.where(mask.as_tensor(), offsets.data, 0)
            if kind != "reads":
                torch._assert_async(((index >= 0) & (index < extent)).all())
            steps = (np.arange(extent) * offsets.scale).reshape(*[1] * len(shape), extent)
            addresses, masks = (*(t[..., None] for t in addresses), steps), tuple(t[..., None] for t in masks)
            shape, index = (*shape, extent), index.long()
        is_certain = mask.data is None and index is None
        plan = _Plan(shape, pieces_of(shape, addresses, masks), mask.data, index)
        access = Touch(kind, self.grid, addresses, masks, site, is_certain, shape, plan.pieces, op, len(self.timeline))
        pointer.buffer.accesses.append(access)
        self._check_bounds(pointer, plan, access)
        return plan

    def _extent(self, pointer: Pointer, pieces: list[Piece]) -> int:
        """An offset that was loaded is taken as an index along the argument's axis with that stride."""
        scale, meta = pointer.offsets.scale, pointer.argument
        sizes = [size for size, stride in zip(meta.shape, meta.strides) if stride == scale > 0]
        if not sizes:
            raise CaptureError(f"an offset into {pointer.buffer.name} depends on data, and follows none of its axes")
        room = pointer.buffer.memory.size - 1 - max((piece.memory.bounds[1] for piece in pieces), default=0)
        return max(min(max(sizes), room // scale + 1), 1)

    def _check_bounds(self, pointer: Pointer, plan: _Plan, access: Touch) -> None:
        size, name = pointer.buffer.memory.size, pointer.buffer.name
        for piece in plan.pieces:
            low, high = piece.memory.bounds
            if low >= 0 and high < size and not pointer.offsets.has_wrapped:
                continue
            if pointer.offsets.has_wrapped and all(
                0 <= own.memory.bounds[1] < min(size, 1 << 31) for own in plan.pieces
            ):
                raise CaptureError(f"an offset into {name} wraps its 32 bits, though perhaps only in masked lanes")
            sign = -1 if low < 0 else 1
            corner = sum(
                (n - 1) * lane for n, lane, step in zip(*piece.lanes[1:], piece.memory.strides) if sign * step > 0
            )
            position = np.unravel_index(piece.lanes.offset + corner, plan.shape)[:GRID_RANK]
            program = self.name_program([axis[int(k)] for axis, k in zip(self.grid, position)])
            problem = f"{program} {access.kind} {name} at offset {low if low < 0 else high:,}"
            if pointer.offsets.has_wrapped:
                problem += ", but computes that in 32 bits, which wrap: cast the program id to tl.int64"
            else:
                problem += f", outside its {size:,} elements"
            if not access.is_certain:
                raise CaptureError(f"unless data masks it, {problem}")
            raise OutOfBounds(problem, pointer, access)

    def check_races(self) -> None:
        for buffer in self.all:
            race = find_race(buffer.accesses, self.sizes) if buffer.accesses else None
            if race is None:
                continue
            is_certain = race.first[0].is_certain and race.second[0].is_certain
            if not is_certain:
                raise CaptureError(f"there may be a race, depending on data: {self._described(buffer, race)}")
            if not race.is_between_stores:
                raise Fault(f"a race: {self._described(buffer, race)}", race.first[0].site)
            self._check_racing_stores(buffer, race.first[0])

    def _check_racing_stores(self, buffer: Buffer, store: Touch) -> None:
        accesses = buffer.accesses
        race = find_race(accesses, self.sizes, self.stored)
        if race is None and all(access.is_certain for access in accesses):
            return self._assume_harmless(store)
        if race is None or not (race.first[0].is_certain and race.second[0].is_certain):
            raise CaptureError(f"there may be a race on {buffer.name}, depending on data")
        problem = self._described(buffer, race)
        if race.is_between_stores and self._fingerprints.gave_up:
            fix = "check the pair at smaller sizes, with --set"
            raise CaptureError(f"there is a race, unless the values are equal: {problem}", fix=fix)
        if not race.is_between_stores and accesses[0].kind == "writes":  # it may read back what it has stored itself
            stores = [access for access in accesses if access.kind == "writes"]
            if (race := find_race(stores, self.sizes, self.stored)) is None:
                raise CaptureError(f"there may be a race, although the stored values are equal: {problem}")
        raise Fault(f"a race: {self._described(buffer, race)}", race.first[0].site)

    def _described(self, buffer: Buffer, race: Race) -> str:
        (first, one), (second, another) = race.first, race.second
        programs = [self.name_program(np.unravel_index(number, self.sizes)) for number in (one, another)]
        elsewhere = "" if second.site.frame == first.site.frame else f" at {second.site.frame}"
        problem = f"{programs[0]} {first.kind} {buffer.name} at offset {race.address:,}, "
        return problem + f"which {programs[1]} {second.kind}{elsewhere or ' too'}"

    def name_program(self, position: Sequence[int | np.integer]) -> str:
        rank = max((axis + 1 for axis, size in enumerate(self.sizes) if size > 1), default=1)
        return f"program {position[0]}" if rank == 1 else f"program ({', '.join(map(str, position[:rank]))})"


def _reinterpreted(pointer: Pointer) -> torch.dtype | None:
    """The dtype that is read or written through it, unless it is the memory's. The IR's integers have no sign."""
    own, stored = pointer.dtype, pointer.buffer.flat.dtype
    return own if own != stored and (own.is_floating_point or stored.is_floating_point) else None


def _view(flat: torch.Tensor, box: Box) -> torch.Tensor:
    return flat.as_strided(box.sizes, [abs(stride) for stride in box.strides], box.bounds[0])


def _flipped(part: torch.Tensor, box: Box) -> torch.Tensor:
    backwards = [axis for axis, stride in enumerate(box.strides) if stride < 0]
    return part.flip(backwards) if backwards else part


def _gathered(flat: torch.Tensor, plan: _Plan, fill: torch.Tensor) -> torch.Tensor:
    value = fill.expand(plan.shape).clone(memory_format=torch.contiguous_format)
    for piece in plan.pieces:
        target = value.as_strided(piece.lanes.sizes, piece.lanes.strides, piece.lanes.offset)
        target.copy_(_flipped(_view(flat, piece.memory), piece.memory))
    return value


def addresses_in(box: Box) -> Lanes:
    known.check_size([(math.prod(box.sizes),)])
    total = np.array(box.offset)
    for size, stride in zip(box.sizes, box.strides):
        total = total[..., None] + stride * np.arange(size)
    return total
