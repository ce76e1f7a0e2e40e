"""Pairing the ranks' calls with each other, and checking that every rank gets to its end."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from structeq.errors import Fault
from structeq.frontends.distributed.collectives import TRANSFERS, Contribution
from structeq.ir.graph import Node
from structeq.ir.mesh import Mesh, Ranks, name_ranks
from structeq.runtime.source import Site


@dataclass(eq=False)
class Operation:
    """A call that a rank has started."""

    call: Contribution  # its inputs are as they were then
    rank: int
    site: Site
    number: int  # among the rank's calls on this channel
    arrivals: list[Node]  # these stand for what it receives
    is_batched: bool = False  # with other transfers, so that their order does not matter to NCCL

    @property
    def key(self) -> tuple[Hashable, int]:
        return channel_of(self.call), self.number


class Event(NamedTuple):
    operation: Operation
    is_a_wait: bool  # or else its start


def channel_of(call: Contribution) -> Hashable:
    """The calls on one channel pair up in order."""
    return call.group, call.twin, (call.within, call.option) if call.kind in TRANSFERS else None


def describe(operation: Operation, mesh: Mesh) -> str:
    call = operation.call
    if call.kind in TRANSFERS:
        return f"send to rank {call.group[1]}" if call.kind == "send" else f"recv from rank {call.group[0]}"
    option = f" ({call.option})" if call.option not in (None, "sum") else ""
    root = "" if call.root is None else f" with root {call.group[call.root]}"
    return f"{call.kind}{option}{root} over {mesh.name_group(call.group)}"


def paired(events: Mapping[int, Sequence[Event]], mesh: Mesh) -> list[list[Operation]]:
    """The members of each collective, in its group's order. Raises a `Fault` where a real job would fail or hang."""
    by_key: dict[Hashable, dict[int, Operation]] = collections.defaultdict(dict)
    for operation, _ in (event for own in events.values() for event in own):
        by_key[operation.key][operation.rank] = operation
    for members in by_key.values():
        first, *others = members.values()
        if first.call.kind in TRANSFERS:
            continue
        for other in others:
            if describe(other, mesh) != describe(first, mesh):
                theirs = f"rank {other.rank} calls {describe(other, mesh)}, at {other.site.frame}"
                raise Fault(f"rank {first.rank} calls {describe(first, mesh)} where {theirs}", first.site)
    for members in by_key.values():
        first = next(iter(members.values()))
        if absent := set(mesh.traced_among(first.call.group)) - members.keys():
            problem = f"the {describe(first, mesh)} on {name_ranks(members)} has no counterpart on {name_ranks(absent)}"
            raise Fault(problem, first.site)
    _check_progress(events, mesh)
    groups = (mesh.traced_among(next(iter(members.values())).call.group) for members in by_key.values())
    return [[members[rank] for rank in group] for members, group in zip(by_key.values(), groups)]


def _check_progress(events: Mapping[int, Sequence[Event]], mesh: Mesh) -> None:
    """A wait returns once every member has started the call. A blocking send is taken to wait for its receiver."""
    started: collections.Counter[Hashable] = collections.Counter()
    queues = {rank: collections.deque(own) for rank, own in events.items()}

    @functools.cache
    def size_of(group: Ranks) -> int:
        return len(set(mesh.traced_among(group)))

    def can_go_on(queue: collections.deque[Event]) -> bool:
        if not queue:
            return False
        operation, is_a_wait = queue[0]
        return not is_a_wait or started[operation.key] >= size_of(operation.call.group)

    while running := [queue for queue in queues.values() if can_go_on(queue)]:
        for queue in running:
            while can_go_on(queue):
                operation, is_a_wait = queue.popleft()
                started[operation.key] += not is_a_wait
    if stuck := [queue[0].operation for queue in queues.values() if queue]:
        waits = (f"rank {op.rank} waits for its {describe(op, mesh)}, at {op.site.frame}" for op in stuck[:4])
        raise Fault(f"deadlock: {'; '.join(waits)}", stuck[0].site)
