"""Loads, stores and atomics, as strided views of the tensors' memory."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from structeq.errors import CaptureError, Fault
from structeq.frontends.triton import known, trips, wrapping
from structeq.frontends.triton.element_hashes import ElementHashes
from structeq.frontends.triton.known import GRID_RANK, PROGRAM_RANK, Known
from structeq.frontends.triton.pieces import Piece, are_distinct, flipped, gathered, overlap, pieces_of, view_of
from structeq.frontends.triton.races import Race, find_harmful_race, find_race
from structeq.frontends.triton.touches import Grid, Kind, Touch
from structeq.frontends.triton.ttir import Op
from structeq.index import solving
from structeq.index.enumeration import TooManyPoints, check_count, shape_of
from structeq.index.expressions import Array, Axis, Conditions, Expression, axes_in, position
from structeq.index.runs import TooManyRuns
from structeq.index.strided import Box
from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.graph import Meta, presumed
from structeq.runtime.patching import patched
from structeq.runtime.source import Site
from structeq.tracing.memory import Window
from structeq.tracing.recorder import Recorder
from structeq.tracing.symbolic import Symbolic


class Rows(NamedTuple):
    number: torch.Tensor
    start: int
    length: int


class Buffer:
    """The memory beneath one or more arguments. Writing it does not count for autograd, as in a real launch."""

    def __init__(self, window: Window, name: str) -> None:
        self.memory, self.name, self.before = window.memory, name, window.memory.node
        whole = Meta.contiguous([self.memory.size], self.memory.layout.dtype)
        self.flat, self.at_the_start = Symbolic.over(Window(self.memory, whole, None)), self.memory.saved()
        self.accesses: list[Touch] = []
        self.rows: Rows | None = None  # that it really has, if data decides that
        self.is_shared_out = False  # among the programs, by data. Such a store is recorded as the first program's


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
    guard: torch.Tensor | None  # the part of the mask that the pieces do not follow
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
    def __init__(self, sizes: Sequence[int], recorder: Recorder) -> None:
        self.sizes, self._recorder, self._read = tuple(sizes), recorder, recorder.read
        self.grid: Grid = (*map(range, sizes), *[range(1)] * (GRID_RANK - len(sizes)))  # what is running
        self.all: list[Buffer] = []
        self.timeline: list[Op] = []  # the barriers, reductions, trips of loops and branches that have run
        self.assumptions: dict[Assumption, None] = {}
        self._fingerprints = ElementHashes()

    def assume(self, topic: Topic, text: str) -> None:
        self.assumptions[Assumption(topic, text)] = None

    def checkpoint(self) -> Callable[[], None]:
        """A function that undoes all accesses from now on."""
        saved = {buffer: (buffer.memory.saved(), len(buffer.accesses)) for buffer in self.all}
        moment, assumptions = len(self.timeline), dict(self.assumptions)

        def undo() -> None:
            for buffer in self.all:  # an address may have led to more
                contents, count = saved.get(buffer, (buffer.at_the_start, 0))
                buffer.memory.restore(contents)
                del buffer.accesses[count:]
            del self.timeline[moment:]
            self.assumptions = dict(assumptions)

        return undo

    def elements_written(self) -> int:
        writes = [(buffer, access) for buffer in self.all for access in buffer.accesses if access.kind != "reads"]
        boxes = {(buffer, piece.memory.canonical()) for buffer, access in writes for piece in access.pieces}
        return sum(box.numel for _, box in boxes)

    def stored(self, access: Touch) -> Array:
        """Lanes with the same number store the same value."""
        assert access.value is not None
        return self._fingerprints.of(access.value)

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
            plan = self._plan("reads", pointer, active, mask, shapes, op, site)
        except TooManyRuns:
            if pointer.offsets.data is not None or pointer.offsets.has_wrapped:
                raise
            value = self._looked_up(pointer, active, op, site)
            return value if mask.number else torch.where(mask.as_tensor(), value, fill)
        if plan.position is None:
            value = gathered(flat, plan.shape, plan.pieces, fill)
        else:
            rows = gathered(flat, plan.shape, plan.pieces, flat.new_zeros(()))
            shape = np.broadcast_shapes(rows.shape[:-1], plan.position.shape)
            picked = rows.expand(*shape, -1).gather(-1, plan.position.expand(shape)[..., None]).squeeze(-1)
            return picked if mask.number else torch.where(mask.as_tensor(), picked, fill)
        return value if mask.data is None else torch.where(mask.data, value, fill)

    def _looked_up(self, pointer: Pointer, active: Known, op: Op, site: Site) -> torch.Tensor:
        """A load whose addresses are too irregular for strides, through a table of them. They are within bounds."""
        offsets, is_active = np.broadcast_arrays(pointer.offsets.table, active.table)
        low, high = int(offsets[is_active].min()), int(offsets[is_active].max())
        span = [Piece(Box(0, (), ()), Box(low, (high - low + 1,), (1,)))]
        address, is_certain, moment = pointer.offsets.expression, active.data is None, len(self.timeline)
        pointer.buffer.accesses.append(
            Touch("reads", self.grid, address, active.conditions, site, is_certain, offsets.shape, span, op, moment)
        )
        return pointer.buffer.flat[torch.from_numpy(np.where(is_active, offsets, low))]

    def store(
        self,
        kind: Kind,
        pointer: Pointer,
        mask: Known,
        value: torch.Tensor,
        op: Op,
        site: Site,
        own: Known | None = None,
    ) -> None:
        """`own` is the op's own mask, where `mask` leaves out the trips and the branches that do not run too."""
        flat, atomic, lanes = pointer.buffer.flat, _ATOMICS.get(kind), op.types[0].shape
        if (dtype := _reinterpreted(pointer)) is not None:
            if atomic:
                raise CaptureError(f"it has an atomic on the bits of {pointer.buffer.name}")
            value = value.to(dtype).view(flat.dtype).clone()
        if kind == "writes" and (axes := _axes_that_data_chooses_along(pointer, mask)):
            self._store_for_one_program(pointer, mask, value.to(flat.dtype), axes, op, site)
            return
        extents = [value.shape, (*map(len, self.grid), *(lanes if atomic else [1] * len(lanes)))]
        plan = self._plan(kind, pointer, mask, own if own and kind == "adds to" else mask, extents, op, site)
        value, guard = value.to(flat.dtype), plan.guard
        if plan.position is not None:
            hit = plan.position[..., None] == torch.arange(plan.shape[-1])
            value, guard = value[..., None], hit if guard is None else hit & guard[..., None]
        if guard is not None:
            unchanged = 0 if kind == "adds to" else gathered(flat, plan.shape, plan.pieces, flat.new_zeros(()))
            value = torch.where(guard, value, unchanged)
        if not atomic:
            pointer.buffer.accesses[-1] = pointer.buffer.accesses[-1]._replace(value=self._read(value))
            if not are_distinct([piece.memory for piece in plan.pieces]):
                plan = plan._replace(pieces=self._without_repeats(pointer.buffer))
        source = value.expand(plan.shape).contiguous()
        for piece in plan.pieces:
            part = source.as_strided(
                piece.lanes.sizes, piece.lanes.strides, source.storage_offset() + piece.lanes.offset
            )
            part, target = flipped(part, piece.memory), view_of(flat, piece.memory)
            if atomic is None:
                target.copy_(part)
                continue
            if repeated := [axis for axis, stride in enumerate(piece.memory.strides) if not stride]:
                part = atomic.among_lanes(part, repeated, keepdim=True)
                target = target[tuple(slice(None if stride else 1) for stride in piece.memory.strides)]
            atomic.into_memory(target, part)

    def _store_for_one_program(
        self, pointer: Pointer, mask: Known, value: torch.Tensor, axes: list[int], op: Op, site: Site
    ) -> None:
        """Programs have the same addresses, and data gives each address to one of them. That is left to be proved."""
        hits, recorder = mask.as_tensor(), self._recorder
        is_alone = recorder.read((hits.sum(axes) <= 1).all())
        recorder.requirements.append(recorder.emit(presumed, (is_alone,), {}, is_alone.meta))
        is_hit, chosen = hits.any(axes, keepdim=True), torch.where(hits, value, 0).sum(axes, keepdim=True)
        pointer = dataclasses.replace(pointer, dtype=pointer.buffer.flat.dtype)
        pointer.buffer.is_shared_out = True
        with patched(self, grid=tuple(own[:1] if axis in axes else own for axis, own in enumerate(self.grid))):
            self.store(
                "writes", pointer, dataclasses.replace(mask, data=is_hit, as_tensor=lambda: is_hit), chosen, op, site
            )

    def _without_repeats(self, buffer: Buffer) -> list[Piece]:
        """The pieces of the latest store, with one lane for each address."""
        self.check_races()
        access = buffer.accesses[-1]
        are_nested = all(piece.memory.is_nested for piece in access.pieces)
        if are_nested and not access.may_repeat_an_address():
            return list(access.pieces)
        addresses, _ = access.enumerated(self.sizes)
        _, firsts, groups = np.unique(addresses, return_index=True, return_inverse=True)
        if len(firsts) == len(addresses) and are_nested:
            return list(access.pieces)
        values = access.at_active_lanes(self.stored(access))
        if not access.is_certain or (values != values[firsts][groups]).any():
            verb = "store" if access.is_certain else "may, depending on data, store"
            raise CaptureError(f"several lanes of one program {verb} to the same element of {buffer.name}")
        self._assume_harmless(access)
        is_kept = np.zeros(access.shape, dtype=bool)
        is_kept.flat[access.at_active_lanes(np.arange(is_kept.size).reshape(access.shape))[firsts]] = True
        return pieces_of(access.lanes, access.address, known.from_table(is_kept).conditions)

    def _assume_harmless(self, store: Touch) -> None:
        self.assume(Topic.HARDWARE, f"the stores at {store.site.frame} race, and do no harm, as their values are equal")

    def _plan(
        self,
        kind: Kind,
        pointer: Pointer,
        mask: Known,
        wider: Known,
        shapes: Sequence[Sequence[int]],
        op: Op,
        site: Site,
    ) -> _Plan:
        """The pieces hold the lanes of the `wider` mask if those lie within the memory, since it may need far fewer."""
        self._stay_before_the_end(pointer, mask)
        offsets, index, guard = pointer.offsets, None, mask.data
        address, conditions = offsets.expression, mask.conditions
        covered = conditions
        if wider.conditions != conditions and offsets.data is None and _stays_inside(pointer, wider.conditions):
            covered, guard = wider.conditions, guard if kind == "reads" else mask.as_tensor()
        if kind != "reads":
            shapes = [*shapes, *(part.shape for part in (offsets.data, guard) if part is not None)]
        shape = np.broadcast_shapes(*shapes, shape_of([address, *covered], GRID_RANK + offsets.rank))
        if offsets.data is not None:
            extent = self._extent(pointer, mask)
            indexing = wrapping.Indexing(offsets, mask, extent, pointer.buffer.name, site)
            if wrapping.may_wrap(indexing, self._read, self.assume):  # then the whole offset is the index
                offsets, extent = known.from_data(offsets.as_tensor()), pointer.buffer.memory.size
                address, shape = offsets.expression, np.broadcast_shapes(shape, offsets.as_tensor().shape)
                check_count(math.prod(shape) * extent)
            assert offsets.data is not None
            index = offsets.data if mask.number else torch.where(mask.as_tensor(), offsets.data, 0)
            if kind != "reads":
                torch._assert_async(((index >= 0) & (index < extent)).all())
            address += position(len(shape), extent) * offsets.scale
            shape, index = (*shape, extent), index.long()
        is_certain = mask.data is None and index is None
        access = Touch(kind, self.grid, address, conditions, site, is_certain, shape, [], op, len(self.timeline))
        try:
            pieces = pieces_of(shape, address, covered)
        except (TooManyRuns, TooManyPoints):
            self._check_bounds(pointer, access, None)
            raise
        self._check_bounds(pointer, access, pieces)
        pointer.buffer.accesses.append(access._replace(pieces=pieces))
        return _Plan(shape, pieces, guard, index)

    def _stay_before_the_end(self, pointer: Pointer, mask: Known) -> None:
        """That is left to be proved."""
        if (rows := pointer.buffer.rows) is None:
            return
        offsets, address = pointer.offsets, pointer.offsets.expression - rows.start
        whole = Expression(0, {atom: n // rows.length for atom, n in address.terms.items() if n % rows.length == 0})
        if offsets.data is None:
            _, rest = solving.extremes(address - whole * rows.length, mask.conditions) or (0, 0)
            row = trips.advanced(known.constant(rest // rows.length, offsets.rank), whole, []).as_tensor()
        else:
            row = (offsets.as_tensor() - rows.start) // rows.length
        self._recorder.shapes.presume(self._read((~mask.as_tensor() | (row < rows.number)).all()))

    def _extent(self, pointer: Pointer, mask: Known) -> int:
        """An offset that was loaded is taken as an index along the argument's axis with that stride."""
        scale, meta = pointer.offsets.scale, pointer.argument
        sizes = [size for size, stride in zip(meta.shape, meta.strides) if stride == scale > 0]
        if not sizes:
            raise CaptureError(f"an offset into {pointer.buffer.name} depends on data, and follows none of its axes")
        _, last = solving.extremes(pointer.offsets.expression, mask.conditions) or (0, 0)
        room = pointer.buffer.memory.size - 1 - last
        return max(min(max(sizes), room // scale + 1), 1)

    def _check_bounds(self, pointer: Pointer, access: Touch, pieces: Sequence[Piece] | None) -> None:
        """The pieces, where it has been cut into some, save asking."""
        size, name, has_wrapped = pointer.buffer.memory.size, pointer.buffer.name, pointer.offsets.has_wrapped
        spans = [access.address.envelope] if pieces is None else [piece.memory.bounds for piece in pieces]
        if not has_wrapped and all(low >= 0 and high < size for low, high in spans):
            return
        if (ends := solving.extreme_points(access.address, access.conditions)) is None:
            return
        low, high = map(access.address.at, ends)
        if low >= 0 and high < size and not has_wrapped:
            return
        if has_wrapped and 0 <= high < min(size, 1 << 31):
            raise CaptureError(f"an offset into {name} wraps its 32 bits, though perhaps only in masked lanes")
        lane = ends[0] if low < 0 else ends[1]
        program = self.name_program([ids[lane.get(Axis(axis, len(ids)), 0)] for axis, ids in enumerate(self.grid)])
        problem = f"{program} {access.kind} {name} at offset {low if low < 0 else high:,}"
        if has_wrapped:
            problem += ", but computes that in 32 bits, which wrap: cast the program id to tl.int64"
        else:
            problem += f", outside its {size:,} elements"
        if not access.is_certain:
            raise CaptureError(f"unless data masks it, {problem}")
        raise OutOfBounds(problem, pointer, access)

    def check_races(self) -> None:
        for buffer in self.all:
            pairs = itertools.combinations(buffer.accesses if buffer.is_shared_out else [], 2)
            if any(overlap(first.pieces, second.pieces) for first, second in pairs):
                raise CaptureError(f"there may be a race on {buffer.name}, depending on data")
            race = find_race(buffer.accesses, self.sizes) if buffer.accesses else None
            if race is None:
                continue
            is_certain = race.first[0].is_certain and race.second[0].is_certain
            if not is_certain:
                raise CaptureError(f"there may be a race, depending on data: {self._described(buffer, race)}")
            if not race.is_between_stores:
                raise Fault(f"a race: {self._described(buffer, race)}", race.first[0].site)
            try:
                self._check_racing_stores(buffer, race.first[0])
            except TooManyPoints as error:
                problem = f"there is a race, unless the values are equal: {self._described(buffer, race)}"
                raise CaptureError(problem, fix=error.fix) from None

    def _check_racing_stores(self, buffer: Buffer, store: Touch) -> None:
        accesses = buffer.accesses
        race = find_harmful_race(accesses, self.sizes, self.stored)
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
            if (race := find_harmful_race(stores, self.sizes, self.stored)) is None:
                raise CaptureError(f"there may be a race, although the stored values are equal: {problem}")
        raise Fault(f"a race: {self._described(buffer, race)}", race.first[0].site)

    def _described(self, buffer: Buffer, race: Race) -> str:
        (first, one), (second, another) = race.first, race.second
        programs = [self.name_program(np.unravel_index(number, self.sizes)) for number in (one, another)]
        elsewhere = "" if second.site.frame == first.site.frame else f" at {second.site.frame}"
        problem = f"{programs[0]} {first.kind} {buffer.name} at offset {race.address:,}, "
        return problem + f"which {programs[1]} {second.kind}{elsewhere or ' too'}"

    def name_program(self, ids: Sequence[int | np.integer]) -> str:
        rank = max((axis + 1 for axis, size in enumerate(self.sizes) if size > 1), default=1)
        return f"program {ids[0]}" if rank == 1 else f"program ({', '.join(map(str, ids[:rank]))})"


def _axes_that_data_chooses_along(pointer: Pointer, mask: Known) -> list[int]:
    """Those of the grid along which programs differ in the data of their mask, and not in their addresses."""
    if mask.data is None or pointer.offsets.data is not None:
        return []
    moving = {axis.number for axis in axes_in([pointer.offsets.expression, *mask.conditions])}
    return [axis for axis in range(PROGRAM_RANK) if mask.data.shape[axis] > 1 and axis not in moving]


def _stays_inside(pointer: Pointer, conditions: Conditions) -> bool:
    low, high = solving.bounds_of(pointer.offsets.expression, conditions) or (0, 0)
    return low >= 0 and high < pointer.buffer.memory.size


def _reinterpreted(pointer: Pointer) -> torch.dtype | None:
    """The dtype that is read or written through it, unless it is the memory's. The IR's integers have no sign."""
    own, stored = pointer.dtype, pointer.buffer.flat.dtype
    return own if own != stored and (own.is_floating_point or stored.is_floating_point) else None


def addresses_in(box: Box) -> Array:
    check_count(box.numel)
    total = np.array(box.offset)
    for size, stride in zip(box.sizes, box.strides):
        total = total[..., None] + stride * np.arange(size)
    return total
