"""A job on real tensors, in one process: each rank's own code runs in a thread, and the threads take turns."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from structeq.errors import NotReplayable
from structeq.frontends.distributed import turns
from structeq.frontends.distributed.collectives import Contribution, received, senders_to
from structeq.frontends.distributed.handles import Calls
from structeq.frontends.distributed.pairing import channel_of
from structeq.frontends.distributed.shared_state import SharedState
from structeq.frontends.distributed.whole_program import Job, RankProgram
from structeq.ir.mesh import MAX_REPLAYED_RANKS, Ranks
from structeq.programs.program import Instance, Program
from structeq.programs.ranks import local_part
from structeq.runtime import private

T = TypeVar("T")


class RunnableProgram(Program):
    """A program with a mesh, which builds all of its ranks for real."""

    @staticmethod
    def of(program: Program) -> RunnableProgram:
        return RunnableProgram(**vars(program))

    def build(self, evaluation_mode: bool) -> Instance:
        if len(self.ranks) > MAX_REPLAYED_RANKS:
            raise NotReplayable(f"the mesh has more than {MAX_REPLAYED_RANKS} ranks")
        network, instances = _RealNetwork(), []
        for rank in self.ranks:
            with _inconclusive_if_it_raises(), rank.environment(), network.connected(), _Communicating(network):
                instances.append(rank.build(evaluation_mode))
        return _RunningJob(self, instances, network)


@contextmanager
def _inconclusive_if_it_raises() -> Iterator[None]:
    """The ranks share the state of libraries here, so one that raises might not in a process of its own."""
    try:
        yield
    except NotReplayable:
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0]
        raise NotReplayable(f"with all ranks in one process, {cause}") from error


@dataclasses.dataclass(eq=False)
class _Started:
    call: Contribution
    rank: int
    members: dict[int, Contribution]  # the calls of all who have started it, with their inputs as they were then


class _RealNetwork(Calls[_Started]):
    def reset(self) -> None:
        super().reset()
        self._counts: collections.Counter[Hashable] = collections.Counter()
        self._members: dict[Hashable, dict[int, Contribution]] = collections.defaultdict(dict)
        self._in_flight: list[_Started] = []

    def _start(self, call: Contribution, is_batched: bool) -> _Started:
        rank, channel = dist.get_rank(), channel_of(call)
        self._counts[rank, channel] += 1
        members = self._members[channel, self._counts[rank, channel]]
        members[rank] = dataclasses.replace(call, inputs=[tensor.detach().clone() for tensor in call.inputs])
        self._in_flight.append(_Started(call, rank, members))
        return self._in_flight[-1]

    def _using(self, tensor: torch.Tensor) -> list[_Started]:
        storage = private.storage_identity(tensor)
        return [op for op in self._in_flight if storage in map(private.storage_identity, op.call.outputs)]

    def _wait(self, operations: list[_Started], blocks: bool) -> None:
        for operation in operations:
            if operation in self._in_flight:
                self._in_flight.remove(operation)
                self._receive(operation)

    def _receive(self, operation: _Started) -> None:
        call, members = operation.call, operation.members
        if call.outputs:
            if not turns.wait_until(lambda: senders_to(call) <= members.keys()):
                raise NotReplayable("a rank waits for what another does in a later pass, or in its constructor")
            values = received([members.get(rank, call) for rank in call.group])[call.group.index(operation.rank)]
            for tensor, value in zip(call.outputs, values):
                tensor.data.copy_(value.reshape(tensor.shape))


class _Communicating(private.DispatchMode):
    def __init__(self, network: _RealNetwork) -> None:
        super().__init__()
        self._network = network

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        turns.stop_if_cancelled()
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # a wrapper, such as DTensor, unwraps itself and calls us again
        if op.namespace.lstrip("_").startswith("c10d"):
            return self._network.dispatch(op, args, kwargs or {})
        return op(*args, **(kwargs or {}))


class _RunningJob(Job):
    def __init__(self, program: Program, instances: Sequence[Instance], network: _RealNetwork) -> None:
        self._network, self._shared_state = network, SharedState()
        super().__init__(program, instances)

    def _on_each_rank(self, work: Callable[[RankProgram], T]) -> list[T]:
        def run(rank: RankProgram) -> T:
            self._shared_state.check(rank)
            with _Communicating(self._network), torch.no_grad():
                return work(rank)

        works = [functools.partial(run, rank) for rank in self._ranks]
        surroundings = [functools.partial(self._as, rank) for rank in self._ranks]
        with _inconclusive_if_it_raises(), self._network.connected():
            return turns.in_turns(works, surroundings)

    @contextmanager
    def _as(self, rank: RankProgram) -> Iterator[None]:
        with rank.instance.program.environment(), rank.own_generator():
            yield

    def _reset(self) -> None:
        self._network.reset()
        self._shared_state.remember(self._ranks)

    def _present_value(self, tensor: torch.Tensor) -> torch.Tensor:
        return local_part(tensor).detach().clone()

    def _write_back(self, name: str, whole: torch.Tensor, pieces: Sequence[torch.Tensor | None]) -> None:
        pairs = ((local_part(own), rank.initials[name]) for own, rank in zip(pieces, self._ranks) if own is not None)
        if not all(torch.equal(final, initial) for final, initial in pairs):
            whole.data.copy_(self._whole(name, pieces))

    def _first_replica(self, wholes: dict[Ranks, torch.Tensor]) -> torch.Tensor:
        return next(iter(wholes.values())).clone(memory_format=torch.contiguous_format)
