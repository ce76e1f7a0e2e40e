"""What each op of a kernel does, other than to steer: on known integers, on pointers and on tensors."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch

from structeq.errors import CaptureError
from structeq.frontends.triton import (
    arithmetic,
    block_ops,
    combiners,
    digits,
    few_values,
    known,
    loaded_bounds,
    moments,
    pointers,
    trips,
    whole_ops,
)
from structeq.frontends.triton.block_ops import KernelValue
from structeq.frontends.triton.buffers import Buffers, Pointer
from structeq.frontends.triton.carrying import Carrying
from structeq.frontends.triton.flow import Flow
from structeq.frontends.triton.known import GRID_RANK, PROGRAM_RANK, Known
from structeq.frontends.triton.locks import Holder, Target
from structeq.frontends.triton.touches import Grid, Kind
from structeq.frontends.triton.ttir import BARRIERS, WRITES, Body, Op, Place, entry_of
from structeq.gpu import ptx
from structeq.index import enumeration
from structeq.index.expressions import Array
from structeq.ir.assumptions import Topic
from structeq.ir.fixed import fixed_value
from structeq.ir.graph import Node
from structeq.runtime import private
from structeq.runtime.patching import patched
from structeq.runtime.source import Frame, Site, Span, is_users, origin_of_line
from structeq.runtime.statements import statement_at
from structeq.tracing.recorder import Recorder

_MAX_TESTED_IN_A_TABLE = 1 << 16
_IGNORED = frozenset({"tt.print", "tt.assert", "llvm.intr.assume", "tt.return"})
_CONSTRUCTS = {
    "tt.mulhiui": "tl.rand or tl.umulhi",
    "tt.atomic_cas": "an atomic compare-and-swap other than to wait for a lock",
    "tt.ptr_to_int": "a pointer into an empty tensor as an integer",
    "tt.elementwise_inline_asm": "inline assembly that is not on one float32 at a time",
    "tt.cat": "tl.cat with can_reorder",
    "tt.call": "a call that is not inlined",
}
_ATOMICS: dict[str, Kind | None] = {"fadd": "adds to", "add": "adds to", "exch": None}
_ATOMICS |= {"max": "takes a maximum in", "min": "takes a minimum in"}

Scope = dict[str, KernelValue]


class Disagreement(Exception):
    """The running programs go different ways, and must run in these parts."""

    def __init__(self, parts: list[Grid]) -> None:
        self.parts = parts


class Operations:
    def __init__(self, recorder: Recorder, buffers: Buffers, launch: Site) -> None:
        self._recorder, self._buffers, self._launch = recorder, buffers, launch
        self.grid_sizes: list[Known] = []
        self.constants: dict[str, Op] = {}
        self.exercised: dict[tuple[Frame, str], bool] = {}
        self._sites: dict[int, Site] = {}
        self._large_integers: dict[Node, Known] = {}  # that have become tensors
        self._flow: Flow
        self.site = launch  # of the op that is running
        self.guard: torch.Tensor | None = None  # the programs that take this branch on data
        self.holder: Holder | None = None  # while a lock is held
        self.depth = 0  # how many loops around this op have their trips along an axis
        self.running = known.constant(True, 0)  # the programs and trips that get here, as far as no data decides that
        self.carrying: list[Carrying] = []  # the loops whose scans are being recorded, from the outermost

    def prepare(self, body: Body) -> None:
        leading = itertools.takewhile(lambda op: op.name == "arith.constant", entry_of(body).ops)
        self._flow, self.constants = Flow(body), {op.results[0]: op for op in leading}

    def assume(self, text: str) -> None:
        self._buffers.assume(Topic.HARDWARE, text)

    def agreed(self, table: Array) -> int:
        """The value that all running programs have."""
        table, grid = enumeration.compact(table), self._buffers.grid
        if table.size == 1:
            return int(table.item())
        if any(size > 1 for size in table.shape[PROGRAM_RANK:]):
            raise CaptureError("the trips of a loop go different ways")
        axis = next(axis for axis, size in enumerate(table.shape) if size > 1)
        rows = np.moveaxis(table, axis, 0).reshape(table.shape[axis], -1)
        edges = [0, *(np.flatnonzero((rows[1:] != rows[:-1]).any(axis=1)) + 1).tolist(), len(rows)]
        raise Disagreement([(*grid[:axis], grid[axis][a:b], *grid[axis + 1 :]) for a, b in itertools.pairwise(edges)])

    def only_where(self, condition: Known) -> AbstractContextManager[None]:
        return patched(self, running=known.conjunction([self.running, condition]))

    def in_the_same_trips(self, values: list[KernelValue]) -> list[KernelValue]:
        """If one of them depends on what a loop carries, all are those of a single trip."""
        for loop in self.carrying:
            if any(map(loop.reaches, values)):
                values = list(map(loop.in_one_trip, values))
        return values

    def apply(self, op: Op, scope: Scope) -> Sequence[KernelValue]:
        if self.carrying and op.name in WRITES:  # it is done once the scan is known
            return [_FROM_AN_ATOMIC] * len(op.results)
        operands, tensor = [self.operand(name, scope) for name in op.operands], self.as_tensor
        if op.name == "arith.cmpi" and op.word in ("eq", "ne") and _compares_an_address_with_zero(operands):
            return [known.constant(op.word == "ne", len(op.types[0].shape))]
        for unusable in (operand for operand in operands if isinstance(operand, Unusable)):
            unusable.as_tensor()
        operands = self.in_the_same_trips(operands)
        if op.name in block_ops.RESHAPING:
            return [self._at_this_line(block_ops.reshaped(op, operands[0]))]
        if name := arithmetic.function_name(op):
            return [self._elementwise(op, name, operands)]
        if whole_ops.is_a_permutation(op):
            return [whole_ops.permuted(op, block_ops.in_full(tensor(operands[0]), op.types[0].shape))]
        match op.name, operands:
            case "arith.constant" | "ub.poison", _:
                return [self._constant(op)]
            case "tt.get_program_id", _:
                axis = "xyz".index(op.word)
                programs = self._buffers.grid[axis]
                return [self._at_this_line(known.progression(programs.start, programs.stop, axis, 0))]
            case "tt.get_num_programs", _:
                return [self.grid_sizes["xyz".index(op.word)]]
            case "tt.make_range", _:
                start, end = op.attributes["start"], op.attributes["end"]
                return [self._at_this_line(known.progression(start, end, GRID_RANK, 1))]
            case "tt.addptr", [Pointer() as pointer, offset]:
                step = arithmetic.widened(self.as_known(offset), op.types[-1].dtype)
                offsets = self._simplified(arithmetic.total(pointer.offsets, step), [pointer.offsets, step])
                return [dataclasses.replace(pointer, offsets=offsets)]
            case "tt.bitcast", [Pointer() as pointer]:
                return [pointers.retyped(op.types[-1].dtype, pointer)]
            case "tt.bitcast" | "arith.bitcast", [value]:
                source, target = op.types[0].dtype, op.types[-1].dtype
                return [value if source == target else arithmetic.bitcast(tensor(value), source, target)]
            case "tt.ptr_to_int", [Pointer() as pointer] if pointer.argument.numel:
                return [_AN_ADDRESS]
            case "tt.int_to_ptr", [address]:
                book = self._recorder.addresses
                return [pointers.at_address(op, self.as_known(address), book, self._buffers, self.agreed)]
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
                self.assume("a kernel that is launched early waits for the one before it, before it touches memory")
                return [_FROM_ASSEMBLY]
            case "tt.elementwise_inline_asm", _ if _is_on_single_floats(op):
                assembly, constraints = op.attributes["assembly"], op.attributes["constraints"]
                blocks = torch.broadcast_tensors(*map(tensor, operands))
                return [ptx.result_of(assembly, constraints, blocks).expand(blocks[0].shape)]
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
        (body,), site, operands = op.regions[0].values(), self.site, list(map(self.as_tensor, given))

        def combine(left: Sequence[torch.Tensor], right: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            values = scope | dict(zip(body.parameters, (*left, *right), strict=True))
            for inner in body.ops[:-1]:
                arguments = [self.as_tensor(self.operand(name, values)) for name in inner.operands]
                with self._recorder.pinned(self.site_of(inner)):
                    if inner.name == "arith.constant":
                        values[inner.results[0]] = self._constant(inner)
                    elif name := arithmetic.function_name(inner):
                        values[inner.results[0]] = arithmetic.on_tensors(inner, name, arguments)
                    else:
                        raise CaptureError(f"a combining function uses {_construct(inner)}")
            return [self.as_tensor(self.operand(name, values)) for name in body.ops[-1].operands]

        labels_rise = isinstance(given[-1], Known) and known.rises_along(given[-1], GRID_RANK + op.axis)
        if results := combiners.as_torchs(op, operands):
            return results
        if results := combiners.as_an_argmax(op, combine, operands, labels_rise, self.constants):
            return results
        least_counts = [self._least_count(operand) for operand in operands]
        are_counts = [least is not None for least in least_counts]
        if roles := moments.roles_in_a_reduction(op, self.constants, least_counts):
            wholes = [block_ops.in_full(operand, op.types[0].shape) for operand in operands]
            return moments.reduced(roles, wholes, GRID_RANK + op.axis)
        if moments.roles_in_a_reduction(op, self.constants, [0] * len(operands)) and not any(are_counts):
            raise CaptureError("it merges means and variances whose counts are not known")
        laws = combiners.laws_of(op, combine, operands, are_counts)
        self.assume(f"the combining function at {site.frame} is {laws}, as Triton requires")
        return combiners.folded(op, combine, operands)

    def _least_count(self, tensor: torch.Tensor) -> float | None:
        """Its least positive element, if it is fixed and never negative, as positions and Welford's weights are."""
        fixed = fixed_value(self._recorder.read(tensor))
        with private.outside_modes():
            if fixed is None or not (fixed >= 0).all():
                return None
            return float(fixed.double().where(fixed > 0, torch.inf).min())

    def operand(self, name: str, scope: Scope) -> KernelValue:
        """Triton shares equal constants among lines. Each use gets its own, so that a wrong one has the right line."""
        return self._constant(self.constants[name]) if name in self.constants else scope[name]

    def _elementwise(self, op: Op, name: str, operands: list[KernelValue]) -> KernelValue:
        if name == "select" and isinstance(operands[0], Known) and operands[0].number is not None:
            return operands[1 if operands[0].number else 2]
        if name == "select" and isinstance(operands[1], Pointer) and isinstance(operands[2], Pointer):
            return pointers.selected(self.as_known(operands[0]), operands[1], operands[2], self.agreed)
        if op.name == "arith.fptoui":
            self.assume(f"what {self.site.frame} casts to an unsigned type fits it: a GPU clamps, and torch wraps")
        are_integers = all(not isinstance(o, torch.Tensor) or not o.is_floating_point() for o in operands)
        if are_integers and any(isinstance(operand, Known) for operand in operands) and not _tests_many(op, operands):
            integers = [self.as_known(operand) for operand in operands]
            if (result := arithmetic.on_known(op, name, integers, self._here)) is not None:
                if result.is_mask and not result.has_wrapped:
                    result.as_tensor()  # so that blame can try it where a mask is missing
                return self._simplified(result, integers)
            if op.name == "arith.cmpi" and op.word[0] == "s":
                tensor = arithmetic.on_tensors(op, name, list(map(self.as_tensor, operands)))
                return loaded_bounds.compared(name, integers, tensor, self._recorder)
        return arithmetic.on_tensors(op, name, [self.as_tensor(operand) for operand in operands])

    def _simplified(self, value: Known, operands: Sequence[Known]) -> Known:
        return trips.simplified(value, operands) if self.depth else value

    def _constant(self, op: Op) -> KernelValue:
        rank, dtype = (len(op.types[-1].shape), op.types[-1].dtype) if op.types else (0, torch.bool)
        shape = [1] * (GRID_RANK + rank)
        if op.name == "ub.poison":
            return torch.empty(shape, dtype=dtype)
        number = op.constant
        return torch.full(shape, number, dtype=dtype) if isinstance(number, float) else known.constant(number, rank)

    def _load(self, op: Op, pointer: Pointer, rest: Sequence[KernelValue]) -> KernelValue:
        mask, other = self.mask(rest[:1], op), self.as_tensor(rest[1]) if len(rest) > 1 else None
        if other is None and not mask.number and self._flow.uses_masked_lanes(op):
            self.assume(f"the load at {self.site.frame} has no `other`, and its masked lanes read as zero")
        active = self._guarded(mask, op)
        value = self._buffers.load(pointer, mask, active, other, op, self.site)
        return value if self.holder is None else self.holder.load(Target(pointer, active), value)

    def _store(
        self, kind: Kind | None, op: Op, pointer: Pointer, value: KernelValue, mask: Sequence[KernelValue]
    ) -> None:
        """An exchange has no kind."""
        own = self.mask(mask, op)
        active, tensor = self._guarded(own, op), self.as_tensor(value)
        if self.holder is not None and kind in ("writes", None):
            self.holder.store(Target(pointer, active), value if isinstance(value, Known) else tensor, op, self.site)
        elif self.holder is not None or kind is None:
            raise CaptureError(f"it uses an atomic {op.word}{' under a lock' if self.holder else ''}")
        elif kind == "adds to" and (cases := few_values.accesses(pointer, active, self._recorder)):
            for place, holds in cases:
                self._buffers.store(kind, place, holds, tensor, op, self.site)
        else:
            self._buffers.store(kind, pointer, active, tensor, op, self.site, own)

    def mask(self, given: Sequence[KernelValue], op: Op) -> Known:
        if not given:
            return known.constant(True, len(op.types[0].shape))
        mask = self.as_known(given[0])
        if op.operands[1 if op.name == "tt.load" else 2] not in self.constants:
            self.note("mask", was_used=not mask.number)
        return mask

    def note(self, what: str, was_used: bool) -> None:
        """Of the line that is running."""
        if frame := self.site.frame:
            self.exercised[frame, what] = was_used or self.exercised.get((frame, what), False)

    def _guarded(self, mask: Known, op: Op) -> Known:
        rank = GRID_RANK + len(op.types[0].shape)
        if not (running := self.running).number:
            own, conditions = mask, known.mask(mask.conditions + running.conditions, mask.rank).conditions
            both = known.Deferred(lambda: own.as_tensor() & for_lanes(running.as_tensor(), rank), [own, running])
            mask = dataclasses.replace(mask, conditions=conditions, as_tensor=both)
        if self.guard is None:
            return mask
        guard = for_lanes(self.guard, rank)
        data = guard if mask.data is None else guard & mask.data
        return dataclasses.replace(mask, as_tensor=lambda: mask.as_tensor() & guard, data=data)

    # Between the kinds of value.

    def as_tensor(self, value: KernelValue) -> torch.Tensor:
        if isinstance(value, Pointer):
            raise CaptureError("it computes with a pointer")
        if isinstance(value, Known) and value.has_wrapped:
            raise CaptureError("an integer overflows its 32 bits")
        if not isinstance(value, Known):
            return value
        tensor = value.as_tensor()
        if value.data is None and tensor.numel() > enumeration.MAX_ENUMERATED:
            self._large_integers[self._recorder.read(tensor)] = value
        return tensor

    def as_known(self, value: KernelValue) -> Known:
        if isinstance(value, Known) and not isinstance(value, Unusable):
            return value
        tensor = self.as_tensor(value)
        node = self._recorder.read(tensor)
        if tensor.numel() > enumeration.MAX_ENUMERATED:
            return digits.as_a_table(tensor, node, self._large_integers) or known.from_data(tensor)
        if (fixed := fixed_value(node)) is None:
            return known.from_data(tensor)
        with private.outside_modes():
            return dataclasses.replace(known.from_table(fixed.numpy()), as_tensor=lambda: tensor)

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

    def site_of(self, op: Op) -> Site:
        if id(op) not in self._sites:
            places = [place for place in op.places if is_users(place.file)]
            frames, callers = [_frame_at(place) for place in places], self._launch.stack
            if places and origin_of_line(places[-1].file, places[-1].line):  # the launch is in the same function
                places, callers = [], callers[1:]
            span = Span(places[0].line, places[0].line, places[0].column, places[0].column) if places else None
            self._sites[id(op)] = self._launch._replace(stack=(*frames, *callers), expression=span)
        return self._sites[id(op)]


def _tests_many(op: Op, operands: Sequence[KernelValue]) -> bool:
    """Whether a large tensor is compared with a number. A table of that is costly, and can be made when needed."""
    first, second = operands[0], operands[-1]
    is_large = isinstance(first, torch.Tensor) and first.numel() > _MAX_TESTED_IN_A_TABLE
    return op.name == "arith.cmpi" and is_large and isinstance(second, Known) and second.number is not None


def _frame_at(place: Place) -> Frame:
    frame = origin_of_line(place.file, place.line) or Frame(place.file, place.line, "")
    statement = statement_at(frame)
    return frame._replace(function=statement.frame.function) if statement else frame


def _is_on_single_floats(op: Op) -> bool:
    is_single = op.attributes["packed_element"] == len(op.results) == 1
    return is_single and bool(op.operands) and all(kind.dtype == torch.float32 for kind in op.types)


def _construct(op: Op) -> str:
    if op.name == "tt.extern_elementwise":
        return f"libdevice's {op.attributes['symbol']}"
    return (
        f"an atomic {op.word}"
        if op.name == "tt.atomic_rmw"
        else _CONSTRUCTS.get(op.name, op.name.replace("tt.", "tl."))
    )


class Unusable(Known):
    """A value that must not be used."""

    @staticmethod
    def because(problem: str) -> Unusable:
        def refuse() -> torch.Tensor:
            raise CaptureError(problem)

        return Unusable(0, refuse)


_FROM_AN_ATOMIC = Unusable.because("it uses the result of an atomic")
_AN_ADDRESS = Unusable.because("it uses a pointer as an integer")
_FROM_ASSEMBLY = Unusable.because("it uses inline assembly")


def for_lanes(per_program: torch.Tensor, rank: int) -> torch.Tensor:
    return per_program.reshape(*per_program.shape, *[1] * (rank - GRID_RANK))


def _compares_an_address_with_zero(operands: Sequence[KernelValue]) -> bool:
    """As `if pointer:` does, for an argument that may be None."""
    others = [operand for operand in operands if operand is not _AN_ADDRESS]
    return len(others) == 1 and type(others[0]) is Known and others[0].number == 0
