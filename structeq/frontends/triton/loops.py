"""Running the body of a long loop once, with its trips along an axis.

That is right if no trip touches memory that another writes. A loop for which this or anything else fails raises a
`CaptureError`, and is then unrolled.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
import torch

from structeq.errors import CaptureError
from structeq.frontends.triton import arithmetic, block_ops, known, moments, trips
from structeq.frontends.triton.block_ops import KernelValue
from structeq.frontends.triton.buffers import Buffers, Pointer
from structeq.frontends.triton.carrying import Carrying
from structeq.frontends.triton.known import GRID_RANK, PROGRAM_RANK, Known
from structeq.frontends.triton.loaded_bounds import Bounds
from structeq.frontends.triton.operations import Operations, Scope, Unusable, for_lanes
from structeq.frontends.triton.races import may_meet_across_trips
from structeq.frontends.triton.trips import Trips
from structeq.frontends.triton.ttir import WRITES, Body, Op, entry_of, ops_in, variable_name
from structeq.index import enumeration
from structeq.index.expressions import Array, Expression
from structeq.runtime import generated
from structeq.runtime.patching import patched
from structeq.tracing.bodies import CarriedVariable
from structeq.tracing.recorder import Recorder

MAX_UNROLLED_TRIPS = 10  # of all parts of the grid together. So few are proved sooner one by one
_MAX_CUTS = 2  # of the grid, for its parts to have one trip count each, as they do around a ragged end
_ON_INTEGERS = block_ops.RESHAPING | {"arith.constant", "tt.addptr", "tt.make_range", "tt.get_program_id"}

RunRegion = Callable[[Body, Scope], list[KernelValue]]


def is_long(counts: Array) -> bool:
    """`counts` has the number of trips for each program, and for each trip of the loops around."""
    differs_by_trip = any(size > 1 for size in enumeration.compact(counts).shape[PROGRAM_RANK:])
    return differs_by_trip or (counts.max() > 1 and int(np.unique(counts).sum()) > MAX_UNROLLED_TRIPS)


def is_generated(op: Op) -> bool:
    """A compiler's tiles have no counterpart in the reference, and one by one they would cut its axes to pieces."""
    return any(generated.is_inductors(place.file) for place in op.places)


def _is_uniform_in_few_parts(counts: Array) -> bool:
    changes = [
        np.diff(np.moveaxis(counts, axis, 0).reshape(size, -1), axis=0) for axis, size in enumerate(counts.shape)
    ]
    cuts = [int(change.any(axis=1).sum()) for change in changes]
    return sum(cuts) <= _MAX_CUTS and not any(cuts[PROGRAM_RANK:])


class RolledLoop:
    def __init__(
        self, op: Op, scope: Scope, bounds: Bounds, ops: Operations, buffers: Buffers, recorder: Recorder
    ) -> None:
        self._op, self._ops, self._buffers, self._recorder, self._site = op, ops, buffers, recorder, ops.site
        self._scope, self._block = scope, entry_of(op.regions[0])
        self._counter, *self._names = self._block.parameters
        (self._start, self._stop), step = bounds, ops.as_known(scope[op.operands[2]])
        self._initials = {self._counter: self._start} | dict(zip(self._names, map(scope.__getitem__, op.operands[3:])))
        self._steps = {self._counter: step.as_an_integer.constant}  # of the integers and pointers that grow evenly
        self._integers = [value for value in scope.values() if type(value) is Known]

    def run(self, counts: Array, run_region: RunRegion) -> list[KernelValue]:
        if _is_uniform_in_few_parts(counts):
            counts = np.full([1] * GRID_RANK, self._ops.agreed(counts))
        if counts.max() < 2 or self._ops.depth == GRID_RANK - PROGRAM_RANK:
            raise CaptureError("a loop has no axis for its trips")
        axis = self._choose_the_axis(counts)
        scope = self._scope | self._after(axis.number)
        tensors = [name for name in self._names if name not in self._steps]
        has_writes = any(op.name in WRITES for op in ops_in(self._op.regions[0]))
        finals: Scope = {}
        with self._along(axis, scope) as runs:
            if roles := moments.roles_in_a_loop(self._op, self._ops.constants):
                finals = self._merge_moments(roles, axis, scope, runs, run_region)
            elif tensors:
                undo = self._buffers.checkpoint()
                finals, befores = self._carry(tensors, axis, scope, runs, run_region, collects=has_writes)
                scope |= befores
                if has_writes:
                    undo()
            if not tensors or (has_writes and not self._ops.carrying and not roles):
                self._run_for_all_trips(axis, scope, run_region, follows_a_scan=bool(tensors))
        self._tell_invariants(finals)
        finals |= self._after(known.from_table(counts).expression)
        return [finals[name] for name in self._names]

    def _tell_invariants(self, finals: Scope) -> None:
        recorder, grid = self._recorder, self._buffers.sizes[:PROGRAM_RANK]
        for name, final in finals.items():
            if not self._ops.depth and (loops := recorder.watched_variables.get(variable_name(name))) is not None:
                node, programs = recorder.read(self._ops.as_tensor(final)), self._buffers.grid[: len(grid)]
                loops.append(CarriedVariable(node, grid, programs, node.meta.shape[GRID_RANK:]))

    # Integers and pointers.

    def _choose_the_axis(self, counts: Array) -> Trips:
        """Also finds what grows evenly: the first trip gives each step, and the same step in any trip is induction."""
        candidates = {name: value for name, value in self._initials.items() if type(value) in (Known, Pointer)}
        self._steps |= self._steps_from(candidates)[0]
        axis = trips.in_order(PROGRAM_RANK + self._ops.depth, counts)
        steps, values = self._steps_from(self._after(axis.number))
        if any(steps.get(name) != step for name, step in self._steps.items() if name != self._counter):
            raise CaptureError("an integer that a loop carries grows unevenly")
        pointers = (values.get(op.operands[0]) for op in self._block.ops if op.name == "tt.load")
        loads = ((own.offsets.expression, own.buffer.memory.size) for own in pointers if isinstance(own, Pointer))
        return trips.by_tiles(axis, counts, loads)

    def _steps_from(self, before: Scope) -> tuple[dict[str, int], Scope]:
        """What one trip adds to each value, where that is a number. Only its ops on integers run."""
        scope = self._scope | before
        for op in self._block.ops:
            kind = op.types[-1] if op.types else None
            is_a_float = kind and not kind.is_pointer and (kind.dtype is None or kind.dtype.is_floating_point)
            is_pure = op.name in _ON_INTEGERS or arithmetic.function_name(op)
            if is_pure and not is_a_float and all(name in scope for name in op.operands):
                self._ops.site = self._ops.site_of(op)
                scope.update(zip(op.results, self._ops.apply(op, scope)))
        updates = self._block.ops[-1].operands if self._names else []
        steps = {name: _step(before.get(name), scope.get(update)) for name, update in zip(self._names, updates)}
        return {name: step for name, step in steps.items() if step is not None}, scope

    def _after(self, count: Expression) -> Scope:
        """Those that grow evenly, after so many trips."""
        values: Scope = {}
        for name, step in self._steps.items():
            value = self._initials[name]
            if isinstance(value, Pointer):
                offsets = trips.advanced(value.offsets, count * step, self._integers)
                values[name] = dataclasses.replace(value, offsets=offsets)
            else:
                values[name] = trips.advanced(self._ops.as_known(value), count * step, self._integers)
        return values

    @contextmanager
    def _along(self, axis: Trips, scope: Scope) -> Iterator[Known]:
        """Gives the positions at which a program makes a trip."""
        counter, grid = self._ops.as_known(scope[self._counter]), self._buffers.grid
        tests = [(counter, self._start, 0), (self._stop, counter, 1)]
        runs = known.conjunction([arithmetic.is_at_least(*test) for test in tests])
        with ExitStack() as stack:
            grid = (*grid[: axis.axis], range(axis.length), *grid[axis.axis + 1 :])
            stack.enter_context(patched(self._buffers, grid=grid))
            stack.enter_context(patched(self._ops, depth=self._ops.depth + 1))
            stack.enter_context(self._ops.only_where(runs))
            yield runs

    # The body.

    def _carry(
        self, names: Sequence[str], axis: Trips, scope: Scope, runs: Known, run_region: RunRegion, collects: bool
    ) -> tuple[Scope, Scope]:
        """The tensors after the loop, and with `collects`, before each trip. Nothing is stored meanwhile."""
        ops, outer = self._ops, self._ops.carrying
        carrying = Carrying(self._recorder, axis.axis, axis.length, self._site, outer)
        sizes = [*map(len, self._buffers.grid)]
        for own in (*outer, carrying):
            sizes[own.axis] = 1
        befores = {}
        for name, kind in zip(self._names, self._op.attributes["carried"], strict=True):
            if name in names:
                initial = self._initials[name]
                for own in outer:
                    initial = own.in_one_trip(initial)
                befores[name] = carrying.carried(ops.as_tensor(initial).to(kind.dtype).expand(*sizes, *kind.shape))
        with patched(ops, carrying=[*outer, carrying]):
            results = dict(zip(self._names, run_region(self._op.regions[0], scope | befores)))
            updates = []
            for name, before in befores.items():
                holds, update, _ = map(ops.as_tensor, ops.in_the_same_trips([runs, results[name], before]))
                update = update.to(before.dtype)
                updates.append(update if runs.number else torch.where(for_lanes(holds, before.dim()), update, before))
        with self._recorder.pinned(self._site):
            finals, collected = carrying.closed(updates, collects)
        return dict(zip(names, finals)), dict(zip(names, collected))

    def _merge_moments(
        self, roles: moments.Roles, axis: Trips, scope: Scope, runs: Known, run_region: RunRegion
    ) -> Scope:
        """Each trip starts from zeros, so none waits for another."""
        if self._ops.carrying or not runs.number:
            raise CaptureError("the trips of a loop go different ways")
        zeros = {name: self._initials[name] for name in self._names}
        terms = map(self._ops.as_tensor, self._run_for_all_trips(axis, scope | zeros, run_region, follows_a_scan=False))
        wholes = [block_ops.in_full(term, kind.shape) for term, kind in zip(terms, self._op.attributes["carried"])]
        along = [
            whole.expand(*whole.shape[: axis.axis], axis.length, *whole.shape[axis.axis + 1 :]) for whole in wholes
        ]
        with self._recorder.pinned(self._site):
            along[roles.squares] = along[roles.squares].new_zeros(())
            return dict(zip(self._names, moments.merged(roles, along, axis.axis)))

    def _run_for_all_trips(
        self, axis: Trips, scope: Scope, run_region: RunRegion, follows_a_scan: bool
    ) -> list[KernelValue]:
        starts = {buffer: len(buffer.accesses) for buffer in self._buffers.all}
        results = run_region(self._op.regions[0], scope)
        for buffer in self._buffers.all:
            accesses = buffer.accesses[starts.get(buffer, 0) :]
            for first, second in itertools.combinations_with_replacement(accesses, 2):
                if first.kind == second.kind != "writes":
                    continue
                is_read_back = follows_a_scan and second.kind == "reads"  # the scan has read it without the store
                if may_meet_across_trips(first, second, self._buffers.sizes, None if is_read_back else axis.axis):
                    raise CaptureError(f"the trips of a loop depend on each other through {buffer.name}")
        return results


def _step(before: KernelValue | None, after: KernelValue | None) -> int | None:
    if isinstance(before, Pointer) and isinstance(after, Pointer):
        is_alike = before.buffer is after.buffer and before.dtype == after.dtype
        return _step(before.offsets, after.offsets) if is_alike else None
    if not (isinstance(before, Known) and isinstance(after, Known)) or isinstance(after, Unusable):
        return None
    if after.is_mask or after.has_wrapped or after.data is not before.data or after.widenings != before.widenings:
        return None
    gap = after.expression - before.expression
    return None if gap.terms or (after.data is not None and after.scale != before.scale) else gap.constant
