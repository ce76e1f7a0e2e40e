"""Loads, stores and atomics, as strided views of the tensors' memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from structeq.core.graph import Meta
from structeq.core.source import Frame, Site
from structeq.core.strided import Box
from structeq.errors import CaptureError, Fault
from structeq.tracing.kernels import known
from structeq.tracing.kernels.known import GRID_RANK, Known, Table
from structeq.tracing.kernels.pieces import Piece, are_distinct, overlap, pieces_of
from structeq.tracing.kernels.races import Access, Grid, Kind, find_race
from structeq.tracing.memory import Window
from structeq.tracing.symbolic import Symbolic


class Buffer:
    """The memory beneath one or more arguments. Writing it does not count for autograd, as in a real launch."""

    def __init__(self, window: Window, name: str) -> None:
        if window.replay is not None:
            raise CaptureError(f"{name} is a view of another dtype")
        self.memory, self.name, self.before = window.memory, name, window.memory.node
        self.flat = Symbolic.over(Window(self.memory, Meta.contiguous([self.memory.size], window.meta.dtype), None))
        self.accesses: list[Access] = []


@dataclass(frozen=True)
class Pointer:
    buffer: Buffer
    argument: Meta  # of the tensor that it started from
    offsets: Known


class OutOfBounds(Fault):
    def __init__(self, problem: str, pointer: Pointer, access: Access) -> None:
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
    def __init__(self, sizes: Sequence[int]) -> None:
        self.sizes = tuple(sizes)
        self.grid: Grid = tuple(map(range, sizes))  # the programs that are running
        self.all: list[Buffer] = []
        self.recent_stores: list[tuple[Buffer, list[Piece]]] = []  # since the last barrier
        self.unordered_loads: dict[Frame | None, None] = {}  # of what other lanes of the program have just stored

    def restart(self, sizes: Sequence[int]) -> None:
        """On another grid, before anything has been written."""
        self.sizes = tuple(sizes)
        for buffer in self.all:
            buffer.accesses.clear()

    def pointer_to(self, window: Window, name: str) -> Pointer:
        if not any(buffer.memory is window.memory for buffer in self.all):
            self.all.append(Buffer(window, name))
        buffer = next(buffer for buffer in self.all if buffer.memory is window.memory)
        return Pointer(buffer, window.meta, known.constant(window.meta.offset, 0))

    def load(
        self, pointer: Pointer, mask: Known, active: Known, other: torch.Tensor | None, site: Site
    ) -> torch.Tensor:
        """`active` leaves out the programs that take another branch too. What they would get is never used."""
        flat = pointer.buffer.flat
        shapes = [] if other is None or pointer.offsets.data is not None else [other.shape]
        plan = self._plan("reads", pointer, active, shapes, site)
        for buffer, stored in self.recent_stores:
            if buffer is pointer.buffer and stored != plan.pieces and overlap(stored, plan.pieces):
                self.unordered_loads[site.frame] = None
        fill = flat.new_empty(()) if other is None else other.to(flat.dtype)
        if plan.position is None:
            value = _gathered(flat, plan, fill)
        else:
            rows = _gathered(flat, plan, flat.new_zeros(()))
            shape = np.broadcast_shapes(rows.shape[:-1], plan.position.shape)
            picked = rows.expand(*shape, -1).gather(-1, plan.position.expand(shape)[..., None]).squeeze(-1)
            return picked if mask.number else torch.where(mask.as_tensor(), picked, fill)
        return value if mask.data is None else torch.where(mask.data, value, fill)

    def store(
        self, kind: Kind, pointer: Pointer, mask: Known, value: torch.Tensor, lanes: Sequence[int], site: Site
    ) -> None:
        flat, atomic = pointer.buffer.flat, _ATOMICS.get(kind)
        extents = [value.shape, (*map(len, self.grid), *(lanes if atomic else [1] * len(lanes)))]
        plan = self._plan(kind, pointer, mask, extents, site)
        self.recent_stores.append((pointer.buffer, plan.pieces))
        value, guard = value.to(flat.dtype), plan.guard
        if plan.position is not None:
            hit = plan.position[..., None] == torch.arange(plan.shape[-1])
            value, guard = value[..., None], hit if guard is None else hit & guard[..., None]
        if guard is not None:
            value = torch.where(guard, value, 0 if kind == "adds to" else _gathered(flat, plan, flat.new_zeros(())))
        if not atomic and not are_distinct([piece.memory for piece in plan.pieces]):
            self.check_races()
            if not _are_distinct_by_enumeration([piece.memory for piece in plan.pieces]):
                raise CaptureError(f"several lanes of one program store to the same element of {pointer.buffer.name}")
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

    def _plan(self, kind: Kind, pointer: Pointer, mask: Known, shapes: Sequence[Sequence[int]], site: Site) -> _Plan:
        offsets, index = pointer.offsets, None
        addresses, masks = offsets.terms, mask.terms
        if kind != "reads":
            shapes = [*shapes, *(part.shape for part in (offsets.data, mask.data) if part is not None)]
        shape = np.broadcast_shapes(*shapes, *(table.shape for table in (*addresses, *masks)))
        if offsets.data is not None:
            extent = self._extent(pointer, pieces_of(shape, addresses, masks))
            if extent * offsets.narrow_scale > 1 << 31:
                name = pointer.buffer.name
                raise CaptureError(f"a loaded index times a stride of {name} may wrap: cast the index to tl.int64")
            index = offsets.data if mask.number else torch.where(mask.as_tensor(), offsets.data, 0)
            if kind != "reads":
                torch._assert_async(((index >= 0) & (index < extent)).all())
            steps = (np.arange(extent) * offsets.scale).reshape(*[1] * len(shape), extent)
            addresses, masks = (*(t[..., None] for t in addresses), steps), tuple(t[..., None] for t in masks)
            shape, index = (*shape, extent), index.long()
        is_certain = mask.data is None and index is None
        plan = _Plan(shape, pieces_of(shape, addresses, masks), mask.data, index)
        pointer.buffer.accesses.append(Access(kind, self.grid, addresses, masks, site, is_certain, shape, plan.pieces))
        self._check_bounds(pointer, plan, pointer.buffer.accesses[-1])
        return plan

    def _extent(self, pointer: Pointer, pieces: list[Piece]) -> int:
        """An offset that was loaded is taken as an index along the argument's axis with that stride."""
        scale, meta = pointer.offsets.scale, pointer.argument
        sizes = [size for size, stride in zip(meta.shape, meta.strides) if stride == scale > 0]
        if not sizes:
            raise CaptureError(f"an offset into {pointer.buffer.name} depends on data, and follows none of its axes")
        room = pointer.buffer.memory.size - 1 - max((piece.memory.bounds[1] for piece in pieces), default=0)
        return max(min(max(sizes), room // scale + 1), 1)

    def _check_bounds(self, pointer: Pointer, plan: _Plan, access: Access) -> None:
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
            if buffer.accesses and (race := find_race(buffer.accesses, self.sizes)):
                (first, one), (second, another) = race.first, race.second
                programs = [self.name_program(np.unravel_index(number, self.sizes)) for number in (one, another)]
                elsewhere = "" if second.site.frame == first.site.frame else f" at {second.site.frame}"
                problem = f"{programs[0]} {first.kind} {buffer.name} at offset {race.address:,}, "
                problem += f"which {programs[1]} {second.kind}{elsewhere or ' too'}"
                if first.is_certain and second.is_certain:
                    raise Fault(f"a race: {problem}", first.site)
                raise CaptureError(f"there may be a race, depending on data: {problem}")

    def name_program(self, position: Sequence[int | np.integer]) -> str:
        rank = max((axis + 1 for axis, size in enumerate(self.sizes) if size > 1), default=1)
        return f"program {position[0]}" if rank == 1 else f"program ({', '.join(map(str, position[:rank]))})"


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


def _are_distinct_by_enumeration(boxes: Sequence[Box]) -> bool:
    if not all(box.is_nested for box in boxes):
        return False
    addresses = np.concatenate([addresses_in(box).reshape(-1) for box in boxes])
    return len(np.unique(addresses)) == len(addresses)


def addresses_in(box: Box) -> Table:
    known.check_size([(math.prod(box.sizes),)])
    total = np.array(box.offset)
    for size, stride in zip(box.sizes, box.strides):
        total = total[..., None] + stride * np.arange(size)
    return total
