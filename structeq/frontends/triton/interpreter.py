"""Running a kernel's body. Where programs disagree on a loop's length or a branch, the grid is cut and run in parts."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from structeq.errors import CaptureError
from structeq.frontends.triton import arithmetic, block_ops, combiners, known, locks, pointers, whole_ops
from structeq.frontends.triton.block_ops import KernelValue
from structeq.frontends.triton.buffers import Buffers, Pointer
from structeq.frontends.triton.flow import Flow
from structeq.frontends.triton.known import GRID_RANK, Known
from structeq.frontends.triton.locks import Holder, Locks, Target
from structeq.frontends.triton.races import Grid, Kind
from structeq.frontends.triton.ttir import BARRIERS, BasicBlock, Body, Op, Place, entry_of
from structeq.ir.assumptions import Topic
from structeq.ir.fixed import fixed_value
from structeq.runtime import private
from structeq.runtime.patching import patched
from structeq.runtime.source import Frame, Site, Span, is_users
from structeq.runtime.statements import statement_at
from structeq.tracing.recorder import Recorder

MAX_STEPS = 200_000  # ops of the IR, in one launch
_IGNORED = frozenset({"tt.print", "tt.assert", "llvm.intr.assume", "tt.return"})
_HINTS = ("tt.divisibility", "tt.contiguity", "tt.constancy")  # prefixes of attributes
_CONSTRUCTS = {
    "tt.mulhiui": "tl.rand or tl.umulhi",
    "tt.atomic_cas": "an atomic compare-and-swap other than to wait for a lock",
    "tt.ptr_to_int": "a pointer as an integer",
    "tt.elementwise_inline_asm": "inline assembly",
    "tt.call": "a call that is not inlined",
}
_ATOMICS: dict[str, Kind | None] = {"fadd": "adds to", "add": "adds to", "exch": None}
_ATOMICS |= {"max": "takes a maximum in", "min": "takes a minimum in"}
_ENTRY = Op("scf.entry")  # into a trip of a loop, or a side of a branch

Scope = dict[str, KernelValue]


class _Disagreement(Exception):
    def __init__(self, parts: list[Grid]) -> None:
        self.parts = parts


class Interpreter:
    def __init__(self, recorder: Recorder, buffers: Buffers, launch: Site) -> None:
        self._recorder, self._buffers, self._launch = recorder, buffers, launch
        self._sizes, self._steps = [len(axis) for axis in buffers.grid], 0
        self._guard: torch.Tensor | None = None  # the programs that take this branch on data
        self._constants: dict[str, Op] = {}
        self._sites: dict[int, Site] = {}
        self.site = launch  # of the op that is running
        self.executed: dict[int, tuple[Op, Site]] = {}
        self._holder: Holder | None = None  # while a lock is held
        self._flow: Flow
        self._locks: Locks

    def run(self, body: Body, arguments: Sequence[KernelValue]) -> None:
        pending, buffers, entry = [self._buffers.grid], self._buffers, entry_of(body)
        leading = itertools.takewhile(lambda op: op.name == "arith.constant", entry.ops)
        self._flow, self._locks = Flow(body), Locks(self._recorder, buffers)
        self._constants = {op.results[0]: op for op in leading}
        growing: list[list[Any]] = [self._recorder.requirements, self._locks.effects, self._locks.accesses]
        while pending:
            buffers.grid, self._guard, self._holder = pending.pop(0), None, None
            saved = {buffer: (buffer.memory.saved(), len(buffer.accesses)) for buffer in buffers.all}
            lengths = list(map(len, growing))
            try:
                self._jump(body, entry, dict(zip(entry.parameters, arguments, strict=True)))
            except _Disagreement as disagreement:
                for buffer in buffers.all:  # an address may have led to more
                    contents, count = saved.get(buffer, (buffer.at_the_start, 0))
                    buffer.memory.restore(contents)
                    del buffer.accesses[count:]
                for entries, length in zip(growing, lengths):
                    del entries[length:]
                pending[:0] = disagreement.parts
        self._locks.finish()

    # Control flow.

    def _jump(self, body: Body, block: BasicBlock, scope: Scope) -> None:
        """An early `return` makes several blocks. No jump leads backwards."""
        self._run_ops(block.ops[:-1], scope)
        last = block.ops[-1]
        self.site = self._site_of(last)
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
            self.site = self._site_of(op)
            self.executed[id(op)] = op, self.site
            if op.name == "llvm.intr.assume" or any(name.startswith(_HINTS) for name in op.attributes):
                self._assume(f"the hint to Triton's compiler at {self.site.frame} is true")
            with self._recorder.pinned(self.site):
                if locks.is_a_spin(op):
                    self._run_under_lock(op, remaining, scope)
                else:
                    scope.update(zip(op.results, self._apply(op, scope)))
            if op.regions or op.name in BARRIERS:
                self._buffers.timeline.append(op)

    def _assume(self, text: str) -> None:
        self._buffers.assume(Topic.HARDWARE, text)

    def _loop(self, op: Op, scope: Scope) -> list[KernelValue]:
        counter, *carried = entry_of(op.regions[0]).parameters
        start, stop, step = (self._as_known(scope[name]) for name in op.operands[:3])
        values = [scope[name] for name in op.operands[3:]]
        if any(bound.data is not None for bound in (start, stop, step)):
            raise CaptureError("the bounds of a loop are loaded from memory")
        if not step.number or step.number < 0:
            raise CaptureError("the step of a loop is not one positive number")
        for trip in range(self._agreed(np.maximum(-((start.table - stop.table) // step.number), 0))):
            position = arithmetic.total(start, known.constant(trip * step.number, 0))
            values = self._run_region(op.regions[0], scope | {counter: position} | dict(zip(carried, values)))
        return values

    def _while(self, op: Op, scope: Scope) -> list[KernelValue]:
        (test,), (body,) = (region.values() for region in op.regions)
        values = [scope[name] for name in op.operands]
        while True:
            inner = scope | dict(zip(test.parameters, values))
            self._run_ops(test.ops[:-1], inner)
            condition, *values = (inner[name] for name in test.ops[-1].operands)
            if (truth := self._as_known(condition)).data is not None:
                raise CaptureError("the condition of a loop is loaded from memory")
            if not self._agreed(truth.table):
                return values
            self._steps += 1
            values = self._run_region(op.regions[1], scope | dict(zip(body.parameters, values)))

    def _branch(self, condition: KernelValue, side: Callable[[int], list[KernelValue]]) -> list[KernelValue]:
        truth = self._as_known(condition)
        if not self._agreed(truth.table):
            return side(1)
        if truth.data is None:
            return side(0)
        outer, sides = self._guard, []
        for position, holds in enumerate((truth.data, ~truth.data)):
            self._guard = holds if outer is None else outer & holds
            sides.append(side(position))
        self._guard = outer
        pairs = ((self._as_tensor(chosen), self._as_tensor(other)) for chosen, other in zip(*sides))
        return [torch.where(_for_lanes(truth.data, chosen.dim()), chosen, other) for chosen, other in pairs]

    def _agreed(self, table: known.Lanes) -> int:
        """The value that all running programs have."""
        table, grid = known.compact(table), self._buffers.grid
        if table.size == 1:
            return int(table.item())
        axis = min(known.axes_of(table))
        rows = np.moveaxis(table, axis, 0).reshape(table.shape[axis], -1)
        edges = [0, *(np.flatnonzero((rows[1:] != rows[:-1]).any(axis=1)) + 1).tolist(), len(rows)]
        raise _Disagreement([(*grid[:axis], grid[axis][a:b], *grid[axis + 1 :]) for a, b in itertools.pairwise(edges)])

    # Locks.

    def _run_under_lock(self, spin: Op, remaining: Iterator[Op], scope: Scope) -> None:
        """Takes the ops up to the lock's release out of `remaining`."""
        if self._holder is not None or self._guard is not None:
            raise CaptureError("it takes a lock under another, or on one side of a branch on data")
        lock, free = self._acquired(spin, scope)
        section: list[Op] = []
        holders, scopes = [first := Holder(self._recorder), Holder(self._recorder, first)], [dict(scope), dict(scope)]
        counts = {buffer: len(buffer.accesses) for buffer in self._buffers.all}
        with patched(self, _holder=first):
            for op in remaining:
                if self._releases(op, lock, free, scopes[0]):
                    break
                section.append(op)
                self._run_ops([op], scopes[0])
            else:
                raise CaptureError("it does not release a lock with an atomic exchange, in the block that takes it")
        with patched(self, _holder=holders[1]):
            self._run_ops(section, scopes[1])
        for buffer in {store.target.pointer.buffer for holder in holders for store in holder.stores}:
            self._locks.set_aside(buffer, counts.get(buffer, 0))
        self._locks.add(lock, *holders)
        for name in (name for done in (*section, op) for name in done.results):
            values = [own.get(name) for own in scopes]
            scope[name] = scopes[0][name] if _are_the_same(*values) else _FROM_UNDER_A_LOCK
        last_store = max((k for k, own in enumerate(section) if own.regions or own.name == "tt.store"), default=0)
        if not any(own.name in BARRIERS for own in section[last_store:]):
            self._assume(f"all warps have stored when {self._site_of(op).frame} releases the lock, with no barrier")

    def _acquired(self, spin: Op, scope: Scope) -> tuple[Pointer, Known]:
        """The lock, and its value when it is free. The loop must do nothing but wait for that."""
        test, body = map(entry_of, spin.regions)
        position, swap = next(((k, op) for k, op in enumerate(test.ops) if op.name == "tt.atomic_cas"), (0, spin))
        rest = [op for op in test.ops[:-1] if op is not swap]
        is_plain = all(arithmetic.function_name(op) or op.name == "arith.constant" for op in rest)
        if swap is spin or len(body.ops) > 1 or spin.results or not is_plain or not _orders(swap, "acquire"):
            raise CaptureError("it uses an atomic compare-and-swap other than to wait for a lock")
        inner = dict(scope)
        self._run_ops(test.ops[:position], inner)
        lock, free, taken = (self._operand(name, inner) for name in swap.operands)
        assert isinstance(lock, Pointer)
        waits, count = [], len(lock.buffer.accesses)
        for found in (free, taken):
            inner[swap.results[0]] = found
            self._run_ops(test.ops[position + 1 : -1], inner)
            waits.append(self._as_known(inner[test.ops[-1].operands[0]]).number)
        always = known.constant(True, 0)
        initial = self._as_known(self._buffers.load(lock, always, always, None, swap, self.site))
        self._locks.set_aside(lock.buffer, count)
        if waits != [0, 1] or swap.types[-1].shape or not known.are_equal(initial, free):
            raise CaptureError(f"it waits for {lock.buffer.name}, which is not known to be a free lock")
        return lock, self._as_known(free)

    def _releases(self, op: Op, lock: Pointer, free: Known, scope: Scope) -> bool:
        if op.name != "tt.atomic_rmw" or op.word != "exch" or not _orders(op, "release"):
            return False
        pointer, value, *mask = (self._operand(name, scope) for name in op.operands)
        return _are_the_same(pointer, lock) and known.are_equal(value, free) and self._mask(mask, op).number == 1

    # Single ops.

    def _apply(self, op: Op, scope: Scope) -> Sequence[KernelValue]:
        if op.name == "scf.for":
            return self._loop(op, scope)
        if op.name == "scf.while":
            return self._while(op, scope)
        operands, tensor = [self._operand(name, scope) for name in op.operands], self._as_tensor
        for unusable in (operand for operand in operands if isinstance(operand, _Unusable)):
            unusable.as_tensor()
        if op.name in block_ops.RESHAPING:
            return [self._at_this_line(block_ops.reshaped(op, operands[0]))]
        if name := arithmetic.function_name(op):
            return [self._elementwise(op, name, operands)]
        if whole_ops.is_a_permutation(op):
            return [whole_ops.permuted(op, block_ops.in_full(tensor(operands[0]), op.types[0].shape))]
        match op.name, operands:
            case "scf.if", [condition]:
                regions = [*op.regions, {"entry": BasicBlock()}]
                return self._branch(condition, lambda side: self._run_region(regions[side], dict(scope)))
            case "arith.constant" | "ub.poison", _:
                return [self._constant(op)]
            case "tt.get_program_id", _:
                axis = "xyz".index(op.word)
                programs = self._buffers.grid[axis]
                return [self._at_this_line(known.progression(programs.start, programs.stop, axis, 0))]
            case "tt.get_num_programs", _:
                return [known.constant(self._sizes["xyz".index(op.word)], 0)]
            case "tt.make_range", _:
                start, end = op.attributes["start"], op.attributes["end"]
                return [self._at_this_line(known.progression(start, end, GRID_RANK, 1))]
            case "tt.addptr", [Pointer() as pointer, offset]:
                step = arithmetic.widened(self._as_known(offset), op.types[-1].dtype)
                return [dataclasses.replace(pointer, offsets=arithmetic.total(pointer.offsets, step))]
            case "tt.bitcast", [Pointer() as pointer]:
                return [pointers.retyped(op, pointer)]
            case "tt.bitcast" | "arith.bitcast", [value]:
                source, target = op.types[0].dtype, op.types[-1].dtype
                return [value if source == target else arithmetic.bitcast(tensor(value), source, target)]
            case "tt.int_to_ptr", [address]:
                book = self._recorder.addresses
                return [pointers.at_address(op, self._as_known(address), book, self._buffers, self._agreed)]
            case "tt.load", [Pointer() as pointer, *rest]:
                return [self._load(op, pointer, rest)]
            case "tt.store", [Pointer() as pointer, value, *rest]:
                self._store("writes", op, pointer, value, rest)
                return []
            case "tt.atomic_rmw", [Pointer() as pointer, value, *rest] if op.word in _ATOMICS:
                self._store(_ATOMICS[op.word], op, pointer, value, rest)
                return [_FROM_AN_ATOMIC]
            case "tt.reduce" | "tt.scan", _:
                return self._combined(op, operands, scope)
            case "tt.histogram", _:
                return [block_ops.histogram(op, *map(tensor, operands))]
            case "tt.elementwise_inline_asm", [] if op.attributes["assembly"].startswith("griddepcontrol"):
                self._assume("a kernel that is launched early waits for the one before it, before it touches memory")
                return [_FROM_ASSEMBLY]
            case "tt.gather", [source, positions]:
                return [block_ops.gathered(op, tensor(source), tensor(positions))]
            case "tt.dot", [left, right, accumulator]:
                return [block_ops.product(op, tensor(left), tensor(right), tensor(accumulator))]
            case "tt.join", _:
                return [torch.stack(torch.broadcast_tensors(*map(tensor, operands)), -1)]
            case "tt.split", [value]:
                return block_ops.in_full(tensor(value), op.types[0].shape).unbind(-1)
        if op.name not in _IGNORED | BARRIERS:
            raise CaptureError(f"it uses {_construct(op)}")
        return []

    def _combined(self, op: Op, given: list[KernelValue], scope: Scope) -> list[torch.Tensor]:
        (body,), site, operands = op.regions[0].values(), self.site, list(map(self._as_tensor, given))

        def combine(left: Sequence[torch.Tensor], right: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            values = scope | dict(zip(body.parameters, (*left, *right), strict=True))
            for inner in body.ops[:-1]:
                arguments = [self._as_tensor(self._operand(name, values)) for name in inner.operands]
                with self._recorder.pinned(self._site_of(inner)):
                    if inner.name == "arith.constant":
                        values[inner.results[0]] = self._constant(inner)
                    elif name := arithmetic.function_name(inner):
                        values[inner.results[0]] = arithmetic.on_tensors(inner, name, arguments)
                    else:
                        raise CaptureError(f"a combining function uses {_construct(inner)}")
            return [self._as_tensor(self._operand(name, values)) for name in body.ops[-1].operands]

        labels_rise = isinstance(given[-1], Known) and known.rises_along(given[-1], GRID_RANK + op.axis)
        if results := combiners.as_torchs(op, operands) or combiners.as_an_argmax(op, combine, operands, labels_rise):
            return results
        laws = combiners.laws_of(op, combine, operands, [self._is_a_count(operand) for operand in operands])
        self._assume(f"the combining function at {site.frame} is {laws}, as Triton requires")
        return combiners.folded(op, combine, operands)

    def _is_a_count(self, tensor: torch.Tensor) -> bool:
        """Whether it is fixed and never negative, as the weights of Welford's algorithm and positions are."""
        fixed = fixed_value(self._recorder.read(tensor))
        with private.outside_modes():
            return fixed is not None and bool((fixed >= 0).all())

    def _operand(self, name: str, scope: Scope) -> KernelValue:
        """Triton shares equal constants among lines. Each use gets its own, so that a wrong one has the right line."""
        return self._constant(self._constants[name]) if name in self._constants else scope[name]

    def _elementwise(self, op: Op, name: str, operands: list[KernelValue]) -> KernelValue:
        if name == "select" and isinstance(operands[0], Known) and operands[0].number is not None:
            return operands[1 if operands[0].number else 2]
        if name == "select" and isinstance(operands[1], Pointer) and isinstance(operands[2], Pointer):
            return pointers.selected(self._as_known(operands[0]), operands[1], operands[2], self._agreed)
        are_integers = all(not isinstance(o, torch.Tensor) or not o.is_floating_point() for o in operands)
        if are_integers and any(isinstance(operand, Known) for operand in operands):
            integers = [self._as_known(operand) for operand in operands]
            if (outcomes := arithmetic.outcomes_by_program(name, integers)) is not None:
                self._agreed(outcomes)  # so that the one program whose mask is ragged runs alone
            if (result := arithmetic.on_known(op, name, integers, self._here)) is not None:
                if result.is_mask and not result.has_wrapped:
                    result.as_tensor()  # so that blame can try it where a mask is missing
                return result
        return arithmetic.on_tensors(op, name, [self._as_tensor(operand) for operand in operands])

    def _constant(self, op: Op) -> KernelValue:
        rank, dtype = (len(op.types[-1].shape), op.types[-1].dtype) if op.types else (0, torch.bool)
        shape = [1] * (GRID_RANK + rank)
        if op.name == "ub.poison":
            return torch.empty(shape, dtype=dtype)
        number = op.constant
        return torch.full(shape, number, dtype=dtype) if isinstance(number, float) else known.constant(number, rank)

    def _load(self, op: Op, pointer: Pointer, rest: Sequence[KernelValue]) -> KernelValue:
        mask, other = self._mask(rest[:1], op), self._as_tensor(rest[1]) if len(rest) > 1 else None
        if other is None and not mask.number and self._flow.uses_masked_lanes(op):
            self._assume(f"the load at {self.site.frame} has no `other`, and its masked lanes read as zero")
        active = self._guarded(mask, op)
        value = self._buffers.load(pointer, mask, active, other, op, self.site)
        return value if self._holder is None else self._holder.load(Target(pointer, active), value)

    def _store(
        self, kind: Kind | None, op: Op, pointer: Pointer, value: KernelValue, mask: Sequence[KernelValue]
    ) -> None:
        """An exchange has no kind."""
        active, tensor = self._guarded(self._mask(mask, op), op), self._as_tensor(value)
        if self._holder is not None and kind in ("writes", None):
            self._holder.store(Target(pointer, active), value if isinstance(value, Known) else tensor, op, self.site)
        elif self._holder is not None or kind is None:
            raise CaptureError(f"it uses an atomic {op.word}{' under a lock' if self._holder else ''}")
        else:
            self._buffers.store(kind, pointer, active, tensor, op, self.site)

    def _mask(self, given: Sequence[KernelValue], op: Op) -> Known:
        return self._as_known(given[0]) if given else known.constant(True, len(op.types[0].shape))

    def _guarded(self, mask: Known, op: Op) -> Known:
        if self._guard is None:
            return mask
        guard = _for_lanes(self._guard, GRID_RANK + len(op.types[0].shape))
        data = guard if mask.data is None else guard & mask.data
        return Known(mask.terms, lambda: mask.as_tensor() & guard, data)

    # Between the kinds of value.

    def _as_tensor(self, value: KernelValue) -> torch.Tensor:
        if isinstance(value, Pointer):
            raise CaptureError("it computes with a pointer")
        if isinstance(value, Known) and value.has_wrapped:
            raise CaptureError("an integer overflows its 32 bits")
        return value.as_tensor() if isinstance(value, Known) else value

    def _as_known(self, value: KernelValue) -> Known:
        if isinstance(value, Known) and not isinstance(value, _Unusable):
            return value
        tensor = self._as_tensor(value)
        fixed = fixed_value(self._recorder.read(tensor)) if tensor.numel() <= known.MAX_ENUMERATED else None
        if fixed is None:
            return known.from_data(tensor)
        with private.outside_modes():
            table = known.compact(fixed.numpy())
        return Known((table if tensor.dtype == torch.bool else table.astype(np.int64),), lambda: tensor)

    def _here(self, compute: Callable[[], Any]) -> Callable[[], Any]:
        site = self.site

        def at_its_line() -> Any:
            with self._recorder.pinned(site):
                return compute()

        return at_its_line

    def _at_this_line(self, value: KernelValue) -> KernelValue:
        if not isinstance(value, Known):
            return value
        return dataclasses.replace(value, as_tensor=known.Deferred(self._here(value.as_tensor), []))

    def _site_of(self, op: Op) -> Site:
        if id(op) not in self._sites:
            places = [place for place in op.places if is_users(place.file)]
            frames = [_frame_at(place) for place in places]
            span = Span(places[0].line, places[0].line, places[0].column, places[0].column) if places else None
            self._sites[id(op)] = self._launch._replace(stack=(*frames, *self._launch.stack), expression=span)
        return self._sites[id(op)]


def _frame_at(place: Place) -> Frame:
    frame = Frame(place.file, place.line, "")
    statement = statement_at(frame)
    return frame._replace(function=statement.frame.function) if statement else frame


def _construct(op: Op) -> str:
    if op.name == "tt.extern_elementwise":
        return f"libdevice's {op.attributes['symbol']}"
    return f"an atomic {op.word}" if op.name == "tt.atomic_rmw" else _CONSTRUCTS.get(op.name, op.name)


class _Unusable(Known):
    """A value that must not be used."""

    @staticmethod
    def because(problem: str) -> _Unusable:
        def refuse() -> torch.Tensor:
            raise CaptureError(problem)

        return _Unusable((np.zeros(()),), refuse)


_FROM_AN_ATOMIC = _Unusable.because("it uses the result of an atomic")
_FROM_UNDER_A_LOCK = _Unusable.because("after it releases a lock, it uses a value that it computed under it")
_FROM_ASSEMBLY = _Unusable.because("it uses inline assembly")


def _are_the_same(first: KernelValue | None, second: KernelValue | None) -> bool:
    if isinstance(first, Pointer) and isinstance(second, Pointer):
        return first.buffer is second.buffer and known.are_equal(first.offsets, second.offsets)
    return not isinstance(first, _Unusable) and known.are_equal(first, second)


def _orders(atomic: Op, semantics: str) -> bool:
    """Whether other programs' accesses are ordered by it."""
    return not {semantics, "acq_rel"}.isdisjoint(atomic.keywords) and "cta" not in atomic.keywords


def _for_lanes(per_program: torch.Tensor, rank: int) -> torch.Tensor:
    return per_program.reshape(*per_program.shape, *[1] * (rank - GRID_RANK))
