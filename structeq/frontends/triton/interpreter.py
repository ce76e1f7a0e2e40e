"""Running a kernel's body. Where programs disagree on a branch or a short loop, the grid is cut and run in parts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from structeq.errors import CaptureError, Fault
from structeq.frontends.triton import arithmetic, known, loaded_bounds, locks, loops
from structeq.frontends.triton.block_ops import KernelValue
from structeq.frontends.triton.buffers import Buffers, OutOfBounds, Pointer
from structeq.frontends.triton.flow import may_read_back_an_address
from structeq.frontends.triton.known import GRID_RANK, PROGRAM_RANK, Known
from structeq.frontends.triton.loaded_bounds import Bounds
from structeq.frontends.triton.locks import Holder, Locks
from structeq.frontends.triton.operations import Disagreement, Operations, Scope, Unusable, for_lanes
from structeq.frontends.triton.ttir import BARRIERS, BasicBlock, Body, Op, entry_of, ops_in, variable_name
from structeq.index.expressions import Array, axes_in
from structeq.programs.traced_number import as_a_scalar
from structeq.runtime.patching import patched
from structeq.runtime.source import Site
from structeq.tracing.recorder import Recorder

MAX_STEPS = 200_000  # ops of the IR, in one launch
_HINTS = ("tt.divisibility", "tt.contiguity", "tt.constancy")  # prefixes of attributes
_ENTRY = Op("scf.entry")  # into a trip of a loop, or a side of a branch

_FROM_UNDER_A_LOCK = Unusable.because("after it releases a lock, it uses a value that it computed under it")
_AFTER_A_LOADED_BOUND = Unusable.because("it uses a counter or a pointer after a loop whose bound it loaded")


class Interpreter:
    def __init__(self, recorder: Recorder, buffers: Buffers, launch: Site) -> None:
        self._recorder, self._buffers, self._steps = recorder, buffers, 0
        self.ops = Operations(recorder, buffers, launch)
        self.executed: dict[int, tuple[Op, Site]] = {}
        self._locks: Locks

    def run(self, body: Body, arguments: Sequence[KernelValue], grid: Sequence[int | torch.SymInt]) -> None:
        self.ops.grid_sizes = [
            known.constant(size, 0)
            if type(size) is int
            else known.from_data(as_a_scalar(size).tensor.view([1] * GRID_RANK))
            for size in grid
        ]
        pending, buffers, entry = [self._buffers.grid], self._buffers, entry_of(body)
        self.ops.prepare(body)
        self._locks = Locks(self._recorder, buffers)
        while pending:
            buffers.grid, self.ops.holder = pending.pop(0), None
            self.ops.guard = self._launched()
            undo = self._checkpoint()
            try:
                self._jump(body, entry, dict(zip(entry.parameters, arguments, strict=True)))
            except Disagreement as disagreement:
                undo()
                pending[:0] = disagreement.parts
        self._locks.finish()

    def _launched(self) -> torch.Tensor | None:
        """The programs that a grid from data has."""
        tests = [
            known.progression(programs.start, programs.stop, axis, 0).as_tensor() < size.data
            for axis, (programs, size) in enumerate(zip(self._buffers.grid, self.ops.grid_sizes))
            if size.data is not None
        ]
        return functools.reduce(torch.logical_and, tests) if tests else None

    def _checkpoint(self) -> Callable[[], None]:
        growing: list[list[Any]] = [self._recorder.requirements, self._locks.effects, self._locks.accesses]
        lengths, undo_accesses, guard = list(map(len, growing)), self._buffers.checkpoint(), self.ops.guard

        def undo() -> None:
            undo_accesses()
            self.ops.guard = guard
            for entries, length in zip(growing, lengths):
                del entries[length:]

        return undo

    # Control flow.

    def _jump(self, body: Body, block: BasicBlock, scope: Scope) -> None:
        """An early `return` makes several blocks. No jump leads backwards."""
        self._run_ops(block.ops[:-1], scope)
        last = block.ops[-1]
        self.ops.site = self.ops.site_of(last)
        self._buffers.timeline.append(last)

        def follow(position: int) -> list[KernelValue]:
            label, passed = last.jumps[position]
            target = body[label]
            self._jump(body, target, scope | {name: scope[value] for name, value in zip(target.parameters, passed)})
            return []

        if last.name == "cf.cond_br":
            self._branch(scope[last.operands[0]], follow)
        elif last.jumps:
            follow(0)

    def _run_region(self, region: Body, scope: Scope) -> list[KernelValue]:
        (block,) = region.values()
        self._buffers.timeline.append(_ENTRY)
        if not block.ops or block.ops[-1].name != "scf.yield":
            self._run_ops(block.ops, scope)
            return []
        self._run_ops(block.ops[:-1], scope)
        return [scope[name] for name in block.ops[-1].operands]

    def _run_ops(self, ops: Sequence[Op], scope: Scope) -> None:
        remaining = iter(ops)
        for op in remaining:
            if self._steps >= MAX_STEPS:
                raise CaptureError(f"its loops unroll to more than {MAX_STEPS:,} ops")
            self._steps += 1
            self.ops.site = self.ops.site_of(op)
            self.executed[id(op)] = op, self.ops.site
            if op.name == "llvm.intr.assume" or any(name.startswith(_HINTS) for name in op.attributes):
                self.ops.assume(f"the hint to Triton's compiler at {self.ops.site.frame} is true")
            with self._recorder.pinned(self.ops.site):
                if locks.is_a_spin(op):
                    self._run_under_lock(op, remaining, scope)
                else:
                    scope.update(zip(op.results, self._results_of(op, scope)))
            if op.regions or (op.name in BARRIERS and self.ops.running.number):
                self._buffers.timeline.append(op)

    def _results_of(self, op: Op, scope: Scope) -> Sequence[KernelValue]:
        if op.name == "scf.for":
            return self._loop(op, scope)
        if op.name == "scf.while":
            return self._while(op, scope)
        if op.name == "scf.if":
            condition, regions = self.ops.operand(op.operands[0], scope), [*op.regions, {"entry": BasicBlock()}]
            return self._branch(condition, lambda side: self._run_region(regions[side], dict(scope)))
        return self.ops.apply(op, scope)

    def _loop(self, op: Op, scope: Scope) -> list[KernelValue]:
        start, stop, step = (self.ops.as_known(scope[name]) for name in op.operands[:3])
        if not step.number or step.number < 0:
            raise CaptureError("the step of a loop is not one positive number")
        if start.data is None and stop.data is None:
            return self._fixed_loop(op, scope, Bounds(start, stop), step.number, self._run_region)
        bounds, (counter, *carried) = Bounds(start, stop), entry_of(op.regions[0]).parameters
        unguarded: set[str] = set()  # they are right in the trips that a program makes, but go on after its last

        def run_if_inside(region: Body, inner: Scope) -> list[KernelValue]:
            runs, outer = bounds.hold(self.ops.as_known(inner[counter])), self.ops.guard
            with patched(self.ops, guard=runs if outer is None else outer & runs):
                results = dict(zip(carried, self._run_region(region, inner)))
            for name, after in results.items():
                if start.data is None and _is_a_counter(inner[name], after):
                    unguarded.add(name)
                else:
                    (results[name],) = self._merged(runs, [after], [inner[name]])
            return list(results.values())

        if start.data is not None:  # nothing grows evenly from the first position on
            scope = scope | {name: self.ops.as_tensor(scope[name]) for name in op.operands[3:]}
        widest = loaded_bounds.widest(bounds, step.number, self._recorder)
        finals = self._fixed_loop(op, scope, widest, step.number, run_if_inside)
        return [_AFTER_A_LOADED_BOUND if name in unguarded else final for name, final in zip(carried, finals)]

    def _fixed_loop(self, op: Op, scope: Scope, bounds: Bounds, step: int, run: loops.RunRegion) -> list[KernelValue]:
        counter, *carried = entry_of(op.regions[0]).parameters
        values = [scope[name] for name in op.operands[3:]]
        counts = np.maximum(-((bounds.start.table - bounds.stop.table) // step), 0)
        self.ops.note("second trip of the loop", was_used=bool(counts.max() > 1))
        is_watched = any(variable_name(name) in self._recorder.watched_variables for name in carried)
        is_guarded = run != self._run_region
        if (is_watched or is_guarded or loops.is_long(counts) or loops.is_generated(op)) and (
            results := self._rolled(op, scope, bounds, counts, run)
        ) is not None:
            return results
        for trip in range(self.ops.agreed(counts)):
            position = arithmetic.total(bounds.start, known.constant(trip * step, 0))
            values = run(op.regions[0], scope | {counter: position} | dict(zip(carried, values)))
        return values

    def _rolled(
        self, op: Op, scope: Scope, bounds: Bounds, counts: Array, run: loops.RunRegion
    ) -> list[KernelValue] | None:
        """None if the loop has to be unrolled."""
        if self.ops.holder is not None or any(map(locks.is_a_spin, ops_in(op.regions[0]))):
            return None
        undo, history, site = self._checkpoint(), self._recorder.history, self.ops.site
        nodes, writes = len(history.nodes), len(history.writes)
        try:
            loop = loops.RolledLoop(op, scope, bounds, self.ops, self._buffers, self._recorder)
            return loop.run(counts, run)
        except OutOfBounds as fault:
            if not fault.pointer.offsets.has_wrapped and not may_read_back_an_address(op):
                raise
        except (CaptureError, Fault):
            pass
        undo()
        self.ops.site = site
        del history.nodes[nodes:], history.writes[writes:]
        return None

    def _while(self, op: Op, scope: Scope) -> list[KernelValue]:
        (test,), (body,) = (region.values() for region in op.regions)
        values = [scope[name] for name in op.operands]
        while True:
            inner = scope | dict(zip(test.parameters, values))
            self._run_ops(test.ops[:-1], inner)
            condition, *values = (inner[name] for name in test.ops[-1].operands)
            if (truth := self.ops.as_known(condition)).data is not None:
                raise CaptureError("the condition of a loop is loaded from memory")
            if not self.ops.agreed(truth.table):
                return values
            self._steps += 1
            values = self._run_region(op.regions[1], scope | dict(zip(body.parameters, values)))

    def _branch(self, condition: KernelValue, side: Callable[[int], list[KernelValue]]) -> list[KernelValue]:
        truth = self.ops.as_known(condition)
        if any(axis.number >= PROGRAM_RANK for axis in axes_in(truth.conditions)):
            if truth.data is None:
                return self._branch_by_trip(truth, side)
            truth = known.from_data(truth.as_tensor())
        if not self.ops.agreed(truth.table):
            return side(1)
        if truth.data is None:
            return side(0)
        outer, sides = self.ops.guard, []
        for position, holds in enumerate((truth.data, ~truth.data)):
            self.ops.guard = holds if outer is None else outer & holds
            sides.append(side(position))
        self.ops.guard = outer
        return self._merged(truth.data, *sides)

    def _branch_by_trip(self, truth: Known, side: Callable[[int], list[KernelValue]]) -> list[KernelValue]:
        sides = []
        for position, holds in enumerate((truth, known.negation(truth))):
            with self.ops.only_where(holds):
                sides.append(side(position))
        return self._merged(truth, *sides)

    def _merged(self, condition: KernelValue, chosen: list[KernelValue], other: list[KernelValue]) -> list[KernelValue]:
        merged: list[KernelValue] = []
        for pair in zip(chosen, other):
            holds, first, second = map(self.ops.as_tensor, self.ops.in_the_same_trips([condition, *pair]))
            merged.append(torch.where(for_lanes(holds, first.dim()), first, second))
        return merged

    # Locks.

    def _run_under_lock(self, spin: Op, remaining: Iterator[Op], scope: Scope) -> None:
        """Takes the ops up to the lock's release out of `remaining`."""
        if self.ops.holder is not None or self.ops.guard is not None:
            raise CaptureError("it takes a lock under another, or on one side of a branch on data")
        lock, free = self._acquired(spin, scope)
        section: list[Op] = []
        holders, scopes = [first := Holder(self._recorder), Holder(self._recorder, first)], [dict(scope), dict(scope)]
        counts = {buffer: len(buffer.accesses) for buffer in self._buffers.all}
        with patched(self.ops, holder=first):
            for op in remaining:
                if self._releases(op, lock, free, scopes[0]):
                    break
                section.append(op)
                self._run_ops([op], scopes[0])
            else:
                raise CaptureError("it does not release a lock with an atomic exchange, in the block that takes it")
        with patched(self.ops, holder=holders[1]):
            self._run_ops(section, scopes[1])
        for buffer in {store.target.pointer.buffer for holder in holders for store in holder.stores}:
            self._locks.set_aside(buffer, counts.get(buffer, 0))
        self._locks.add(lock, *holders)
        for name in (name for done in (*section, op) for name in done.results):
            values = [own.get(name) for own in scopes]
            scope[name] = scopes[0][name] if _are_the_same(*values) else _FROM_UNDER_A_LOCK
        last_store = max((k for k, own in enumerate(section) if own.regions or own.name == "tt.store"), default=0)
        if not any(own.name in BARRIERS for own in section[last_store:]):
            self.ops.assume(
                f"all warps have stored when {self.ops.site_of(op).frame} releases the lock, with no barrier"
            )

    def _acquired(self, spin: Op, scope: Scope) -> tuple[Pointer, Known]:
        """The lock, and its value when it is free. The loop must do nothing but wait for that."""
        test, body = map(entry_of, spin.regions)
        position, swap = next(((k, op) for k, op in enumerate(test.ops) if op.name == "tt.atomic_cas"), (0, spin))
        rest = [op for op in test.ops[:-1] if op is not swap]
        is_plain = all(arithmetic.function_name(op) or op.name in ("arith.constant", "tt.addptr") for op in rest)
        if swap is spin or len(body.ops) > 1 or spin.results or not is_plain or not _orders(swap, "acquire"):
            raise CaptureError("it uses an atomic compare-and-swap other than to wait for a lock")
        inner = dict(scope)
        self._run_ops(test.ops[:position], inner)
        lock, free, taken = (self.ops.operand(name, inner) for name in swap.operands)
        assert isinstance(lock, Pointer)
        waits, count = [], len(lock.buffer.accesses)
        for found in (free, taken):
            inner[swap.results[0]] = found
            self._run_ops(test.ops[position + 1 : -1], inner)
            waits.append(self.ops.as_known(inner[test.ops[-1].operands[0]]).number)
        always = known.constant(True, 0)
        initial = self.ops.as_known(self._buffers.load(lock, always, always, None, swap, self.ops.site))
        self._locks.set_aside(lock.buffer, count)
        if waits != [0, 1] or swap.types[-1].shape or not known.are_equal(initial, free):
            raise CaptureError(f"it waits for {lock.buffer.name}, which is not known to be a free lock")
        return lock, self.ops.as_known(free)

    def _releases(self, op: Op, lock: Pointer, free: Known, scope: Scope) -> bool:
        if op.name != "tt.atomic_rmw" or op.word != "exch" or not _orders(op, "release"):
            return False
        pointer, value, *mask = (self.ops.operand(name, scope) for name in op.operands)
        return _are_the_same(pointer, lock) and known.are_equal(value, free) and self.ops.mask(mask, op).number == 1


def _is_a_counter(before: KernelValue, after: KernelValue) -> bool:
    return isinstance(after, Pointer) or (
        type(after) is Known and after.data is (before.data if type(before) is Known else None)
    )


def _are_the_same(first: KernelValue | None, second: KernelValue | None) -> bool:
    if isinstance(first, Pointer) and isinstance(second, Pointer):
        return first.buffer is second.buffer and known.are_equal(first.offsets, second.offsets)
    return not isinstance(first, Unusable) and known.are_equal(first, second)


def _orders(atomic: Op, semantics: str) -> bool:
    """Whether other programs' accesses are ordered by it."""
    return not {semantics, "acq_rel"}.isdisjoint(atomic.keywords) and "cta" not in atomic.keywords
