"""Where gloo and NCCL part. A job runs under either, so a proof has to hold for both, or say which it needs.

A call that one of them rejects is loud there, and becomes an assumption. One that they read differently is refused.
"""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Literal

import torch

from structeq.errors import Fault, NotReplayable
from structeq.frontends.distributed.collectives import TRANSFERS, Contribution
from structeq.frontends.distributed.pairing import Event, Operation, describe
from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.mesh import Mesh

Backend = Literal["gloo", "NCCL"]

_UNKNOWN_TO_BOTH = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_TYPED_IN_GLOO = ("all_reduce", "reduce", "reduce_scatter", "broadcast", "all_gather")  # the others move bytes


def rejections(call: Contribution) -> dict[Backend, str]:
    """For each backend that raises on the call, what it does not take."""
    tensors = [*call.inputs, *call.outputs]
    if not tensors:
        return {}
    found: dict[Backend, str] = {}
    dtype = tensors[0].dtype
    is_float8 = dtype.is_floating_point and dtype.itemsize == 1
    if call.is_strided:
        found["NCCL"] = "a tensor that is not contiguous"
    if call.has_unlike_shapes:
        found["gloo"] = "tensors of different shapes"
    if dtype in _UNKNOWN_TO_BOTH:
        found["NCCL"] = str(dtype)
    if (dtype in _UNKNOWN_TO_BOTH or is_float8) and call.kind in _TYPED_IN_GLOO:
        found["gloo"] = str(dtype)
    if call.option == "avg" and not (dtype.is_floating_point or dtype.is_complex):
        found["gloo"] = f"an average of {dtype}"
        if dtype == torch.bool:
            found["NCCL"] = found["gloo"]
    return found


def needs_of(operation: Operation, call: Contribution, mesh: Mesh) -> Iterator[Assumption]:
    """`call` has the tensors as the rank gave them."""
    rejected, name = rejections(call), describe(operation, mesh)
    if len(rejected) > 1:
        problem = f"no backend runs the {name}: gloo rejects {rejected['gloo']}, and NCCL {rejected['NCCL']}"
        raise Fault(problem, operation.site)
    for backend, reason in rejected.items():
        text = f"the backend is not {backend}, which rejects {reason} in the {call.kind} at {operation.site.frame}"
        yield Assumption(Topic.HARDWARE, text)


def _transfers(events: Mapping[int, Sequence[Event]]) -> Iterator[Operation]:
    for own in events.values():
        yield from (operation for operation, is_a_wait in own if not is_a_wait and operation.call.kind in TRANSFERS)


def check_tags(events: Mapping[int, Sequence[Event]]) -> None:
    """gloo pairs the transfers from one rank to another by their tags, and NCCL in order."""
    routes: dict[Hashable, list[Operation]] = collections.defaultdict(list)
    for operation in _transfers(events):
        call = operation.call
        routes[call.group, call.within, call.twin].append(operation)
    for operations in routes.values():
        sends, receives = ([op for op in operations if op.call.kind == kind] for kind in TRANSFERS)
        if len(sends) != len(receives):  # no backend pairs these
            continue
        for send, receive in zip(sends, receives):
            if send.call.option != receive.call.option:
                raise NotReplayable(
                    f"rank {receive.rank} receives tag {receive.call.option} where rank {send.rank} sends tag "
                    f"{send.call.option}: gloo pairs transfers by their tags, and NCCL in order",
                    where=receive.site.frame.excerpt() if receive.site.frame else None,
                    fix="receive in the order of sending, with the same tags",
                )


def crossing_transfers(events: Mapping[int, Sequence[Event]]) -> Iterator[Assumption]:
    """Outside a batch, NCCL runs the transfers between two ranks one after another, in both directions together."""
    queues: dict[Hashable, dict[int, list[Operation]]] = collections.defaultdict(lambda: collections.defaultdict(list))
    for operation in _transfers(events):
        call = operation.call
        if not operation.is_batched:
            queues[frozenset(call.group), call.within, call.twin][operation.rank].append(operation)
    for own, theirs in (ranks.values() for ranks in queues.values() if len(ranks) == 2):
        if crossing := next((first for first, second in zip(own, theirs) if first.call.kind == second.call.kind), None):
            kind, frame = crossing.call.kind, crossing.site.frame
            yield Assumption(
                Topic.HARDWARE,
                f"the backend is not NCCL, which can hang where two ranks both {kind} first, as at {frame}, "
                "outside batch_isend_irecv",
            )
