"""Collectives while the ranks are traced one after another: what a rank receives is a stand-in, defined later."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import operator
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from structeq.errors import CaptureError, Fault, NotReplayable
from structeq.frontends.distributed import backends, turns
from structeq.frontends.distributed.alike import AlikeRanks
from structeq.frontends.distributed.collectives import TRANSFERS, Contribution, received, senders_to
from structeq.frontends.distributed.handles import Calls
from structeq.frontends.distributed.pairing import Event, Operation, channel_of, describe, paired
from structeq.frontends.distributed.uneven import exchanged, uneven_splits_taken
from structeq.gpu import streams
from structeq.ir.assumptions import Assumption
from structeq.ir.graph import Arrival, Meta, Node, Reduction
from structeq.ir.integers.analysis import is_integral
from structeq.ir.mesh import Mesh
from structeq.programs import ranks, reducer
from structeq.runtime import private
from structeq.runtime.patching import patched
from structeq.runtime.source import Site
from structeq.tracing.claims import Claim
from structeq.tracing.ragged.dispatch import has_sizes_from_data
from structeq.tracing.ragged.shapes import refusal
from structeq.tracing.recorder import Recorder

_SAME_FOR_ALL = ("all_reduce", "all_gather", "broadcast")


class Network(Calls[Operation]):
    def __init__(self, recorder: Recorder, mesh: Mesh) -> None:
        self._recorder, self._mesh = recorder, mesh
        self.alike = AlikeRanks(recorder, mesh)
        self.definitions: dict[Node, Node] = {}
        self.assumptions: dict[Assumption, None] = {}  # about the backend
        super().__init__()

    def reset(self) -> None:
        super().reset()
        self._events: dict[int, list[Event]] = collections.defaultdict(list)
        self._counts: collections.Counter[Hashable] = collections.Counter()
        self._shared: dict[Hashable, Arrival] = collections.defaultdict(Arrival)
        self._in_flight: dict[Operation, tuple[Contribution, list[Claim]]] = {}
        self._members: dict[Hashable, dict[int, Contribution]] = collections.defaultdict(dict)
        self._recorder.claims.clear()

    @contextmanager
    def connected(self) -> Iterator[None]:
        with (
            patched(self._recorder, communicate=self.dispatch),
            patched(reducer, listeners=[self._recorder.assume]),
            super().connected(),
            uneven_splits_taken(self._recorder),
        ):
            yield

    def dispatch(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not has_sizes_from_data(args):
            return super().dispatch(op, args, kwargs)
        if op.overloadpacket.__name__ in ("wait_tensor", "_wrap_tensor_autograd"):
            return args[0].detach()
        if op is not torch.ops._c10d_functional.all_to_all_single.default:
            raise refusal(op)
        *arguments, group = args
        return exchanged(self._recorder.shapes, functools.partial(self._exchange, group), *arguments)

    def _exchange(self, handle: Any, parts: list[torch.Tensor]) -> list[torch.Tensor]:
        group, buffers = ranks.ranks_of(handle), [part.new_empty(part.shape) for part in parts]
        if len(parts) != len(group):
            raise ValueError(f"an all_to_all over {len(group)} ranks is given {len(parts)} split sizes")
        call = Contribution("all_to_all", group, parts, buffers, twin=ranks.number_among_twins(handle), is_padded=True)
        self._wait([self._start(call, is_batched=False)], blocks=True)
        return buffers

    def _line(self) -> Hashable:
        return self._recorder.provenance.site().stack

    def _using(self, tensor: torch.Tensor) -> list[Operation]:
        claims = self._recorder.claims.on(self._recorder.window(tensor).memory)
        return [operation for operation, (_, own) in self._in_flight.items() if set(own) & set(claims)]

    def _start(self, call: Contribution, is_batched: bool) -> Operation:
        recorder, rank, site = self._recorder, dist.get_rank(), self._recorder.provenance.site()
        if self._mesh.alike:
            self.alike.check(call)
        number = self._counts[rank, channel_of(call)]
        self._counts[rank, channel_of(call)] += 1
        inputs: list[torch.Tensor] = [recorder.tensor(recorder.read(tensor), _dense(tensor)) for tensor in call.inputs]
        # Ranks that receive the same value share its stand-in, and so take the same way at a branch on it.
        sharer = None if call.kind in _SAME_FOR_ALL else rank
        stand_ins = (self._shared[channel_of(call), number, sharer, k] for k in range(len(call.outputs)))
        arrivals = [recorder.emit(op, (), {}, _dense(tensor)) for op, tensor in zip(stand_ins, call.outputs)]
        operation = Operation(dataclasses.replace(call, inputs=inputs), rank, site, number, arrivals, is_batched)
        self._events[rank].append(Event(operation, is_a_wait=False))
        self._members[operation.key][rank] = operation.call
        owner = f"the {describe(operation, self._mesh)} at {site.frame}"
        self.assumptions |= dict.fromkeys(backends.needs_of(operation, call, self._mesh))
        for tensor in call.outputs:
            recorder.check_claims(tensor, writes=True)
        self._check_overlap(call, owner, site)
        buffers = [*((tensor, False) for tensor in call.inputs), *((tensor, True) for tensor in call.outputs)]
        claims = [Claim(recorder.window(tensor), owner, site, writes) for tensor, writes in buffers]
        recorder.claims.add(claims)
        self._in_flight[operation] = call, claims
        return operation

    def _check_overlap(self, call: Contribution, owner: str, site: Site) -> None:
        """NCCL gathers and scatters in place only where a rank's single tensor is its own part of the whole."""
        if call.kind not in ("all_to_all", "all_gather", "reduce_scatter"):
            return
        position = call.group.index(dist.get_rank())
        own_part = (0, position) if call.kind == "all_gather" else (position, 0)
        inputs, outputs = ([self._recorder.window(t) for t in tensors] for tensors in (call.inputs, call.outputs))
        for (i, given), (j, out) in itertools.product(enumerate(inputs), enumerate(outputs)):
            if given.memory is not out.memory or not Claim(given, owner, site, False).forbids(out, True):
                continue
            if call.kind == "all_to_all":
                raise Fault(f"{owner} receives into the buffer that it sends", site)
            if (i, j) != own_part or given.meta.offset != out.meta.offset:
                raise NotReplayable(
                    f"{owner} works in place on another part than the rank's own, which NCCL leaves undefined",
                    fix="use the rank's own part, or a separate buffer",
                )

    def _wait(self, operations: list[Operation], blocks: bool) -> None:
        for operation in (operation for operation in operations if operation in self._in_flight):
            call, claims = self._in_flight.pop(operation)
            self._recorder.claims.release(claims)
            if blocks:
                self._events[operation.rank].append(Event(operation, is_a_wait=True))
            values = self._fixed_integers_for(operation) or operation.arrivals
            with self._recorder.pinned(operation.site):
                for tensor, value in zip(call.outputs, values):
                    self._recorder.write(tensor, value)
            if (work := streams.Work.on_a_side_stream()) and blocks:
                written = (claim for claim in claims if claim.is_for_writing)
                self._recorder.claims.add(
                    [
                        dataclasses.replace(own, owner=f"the side stream of {own.owner}", on_a_stream=work)
                        for own in written
                    ]
                )

    def _fixed_integers_for(self, operation: Operation) -> list[Node] | None:
        """Ranks tell each other sizes and pickled objects, and then use them in Python. So here a rank really waits."""
        call, members, read = operation.call, self._members[operation.key], self._recorder.read

        def is_fixed(own: Contribution) -> bool:
            return not any(read(tensor).varies for tensor in own.inputs)

        if not call.outputs or not all(map(is_integral, operation.arrivals)) or not is_fixed(call):
            return None
        if self.alike.spans_any(call.group) or not turns.wait_until(lambda: senders_to(call) <= members.keys()):
            return None
        calls = [members.get(rank, call) for rank in call.group]
        if not all(map(is_fixed, calls)) or len({own.kind for own in calls} - set(TRANSFERS)) > 1:
            return None
        with contextlib.suppress(RuntimeError, IndexError), self._recorder, torch.no_grad():  # `settle` names the fault
            values = [read(own) for own in received(calls)[call.group.index(operation.rank)]]
            kinds = ([(node.meta.numel, node.meta.dtype) for node in nodes] for nodes in (values, operation.arrivals))
            return values if operator.eq(*kinds) else None
        return None

    def settle(self) -> None:
        """Once every rank has run, say what each stand-in is."""
        recorder, events = self._recorder, self._events
        self._recorder.claims.clear()
        backends.check_tags(events)
        self.assumptions |= dict.fromkeys(backends.crossing_transfers(events))
        for members in paired(events, self._mesh):
            first = members[0]
            with recorder.pinned(first.site._replace(rank=None)):
                self._check_sizes(members)
                _check_padding(members)
                receive = self.alike.received if self.alike.spans_any(first.call.group) else received
                for member, values in zip(members, receive([member.call for member in members])):
                    for arrival, value in zip(member.arrivals, values):
                        self._define(member, arrival, value)
            if first.call.kind == "all_reduce":
                for member in members:
                    given, call = recorder.read(member.call.inputs[0]), member.call
                    recorder.history.reductions.append(
                        Reduction(given, member.arrivals[0], call.group, str(call.option))
                    )
        self.reset()

    def _check_sizes(self, members: list[Operation]) -> None:
        first, *others = members
        if "reduce" not in first.call.kind:
            return
        for other in others:
            own, theirs = ([(t.numel(), t.dtype) for t in member.call.inputs] for member in (first, other))
            if own != theirs:
                given = (f"{Meta.of(member.call.inputs[0])} on rank {member.rank}" for member in (first, other))
                raise Fault(f"the {describe(first, self._mesh)} is given {' and '.join(given)}", other.site)

    def _define(self, member: Operation, arrival: Node, value: torch.Tensor) -> None:
        if (value.numel(), value.dtype) != (arrival.meta.numel, arrival.meta.dtype):
            problem = f"rank {member.rank} receives {Meta.of(value)} in a buffer of {arrival.meta}"
            raise Fault(f"in its {describe(member, self._mesh)}, {problem}", member.site)
        self.definitions[arrival] = self._recorder.read(value)


def _check_padding(members: list[Operation]) -> None:
    calls = [member.call for member in members]
    if not any(call.is_padded for call in calls):
        return
    shapes = [[part.shape for part in call.inputs] for call in calls]
    if not all(call.is_padded for call in calls) or shapes != list(map(list, zip(*shapes))):
        frame = members[0].site.frame
        raise CaptureError(
            "an all_to_all with split sizes from data cannot be captured where ranks hold different numbers of rows",
            where=frame.excerpt() if frame else None,
        )


def _dense(tensor: torch.Tensor) -> Meta:
    return Meta.contiguous(tensor.shape, tensor.dtype)
