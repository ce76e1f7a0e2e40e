"""A job on tensors without data: the ranks are traced one after another, and one may stand for a whole axis."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

from structeq.errors import CaptureError, NotReplayable, ProgramError
from structeq.frontends.distributed import turns
from structeq.frontends.distributed.network import Network
from structeq.frontends.distributed.shared_state import SharedState
from structeq.frontends.distributed.whole_program import Job, RankProgram
from structeq.ir.graph import Meta, Node
from structeq.ir.mesh import Ranks
from structeq.programs.program import Instance, Program
from structeq.programs.ranks import groups_requested, local_part
from structeq.runtime.source import Phase
from structeq.tracing.recorder import Recorder

T = TypeVar("T")


class TracedJob(Job):
    def __init__(self, program: Program, instances: Sequence[Instance], recorder: Recorder, network: Network) -> None:
        self._recorder, self.network = recorder, network
        self.replicas: dict[Node, dict[Ranks, Node]] = {}  # for the first replica of each result, the others
        self._shared_state = SharedState()
        self._groups: dict[int, list[Ranks]] = {}  # that each rank has asked `new_group` for
        self._phases: dict[int, Phase] = {}  # in which each rank has given way to another
        super().__init__(program, instances, network.alike)
        self.replicas.clear()

    def finish(self) -> None:
        """Also defines what the ranks received."""
        super().finish()
        first = self._ranks[0].number
        if odd := [number for number, groups in self._groups.items() if groups != self._groups[first]]:
            raise CaptureError(
                f"ranks {first} and {odd[0]} make other calls of new_group, which can hang",
                fix="make every group on every rank, in one order",
            )
        self.network.settle()
        self._recorder.history.mesh = self._mesh

    def _on_each_rank(self, work: Callable[[RankProgram], T]) -> list[T]:
        def run(rank: RankProgram) -> T:
            self._shared_state.check(rank)
            try:
                with torch.no_grad():
                    return work(rank)
            except (CaptureError, ProgramError):
                self._check_the_later_ranks()
                raise

        self._phases.clear()
        works = [functools.partial(run, rank) for rank in self._ranks]
        return turns.in_turns(works, [functools.partial(self._as, rank) for rank in self._ranks])

    def _check_the_later_ranks(self) -> None:
        """A job that cannot be captured is run instead, which shows nothing if its ranks share what one has changed."""
        try:
            for rank in self._ranks:
                self._shared_state.check(rank)
        except NotReplayable as error:
            self._recorder.refusal = error
            raise

    @contextmanager
    def _as(self, rank: RankProgram) -> Iterator[None]:
        provenance = self._recorder.provenance
        with rank.instance.program.environment(), self.network.connected(), rank.own_generator():
            provenance.rank = rank.number
            self._world.enter(self._phases.get(rank.number, "convert"))
            try:
                yield
            finally:
                self._phases[rank.number] = provenance.phase
                provenance.rank, self._groups[rank.number] = None, groups_requested()
                self._world.enter("convert")

    def _reset(self) -> None:
        self.network.reset()
        self._shared_state.remember(self._ranks)

    def _present_value(self, tensor: torch.Tensor) -> Node:
        return self._recorder.read(local_part(tensor))

    def _write_back(self, name: str, whole: torch.Tensor, pieces: Sequence[torch.Tensor | None]) -> None:
        held = ((piece, rank) for piece, rank in zip(pieces, self._ranks) if piece is not None)
        if any(self._present_value(piece) is not rank.initials[name] for piece, rank in held):
            self._recorder.write(whole, self._recorder.read(self._whole(name, pieces)))

    def _check_readable(self, part: torch.Tensor) -> None:
        self._recorder.check_claims(part, writes=False)

    def _first_replica(self, wholes: dict[Ranks, torch.Tensor]) -> torch.Tensor:
        (_, first), *others = ((held, self._recorder.read(whole)) for held, whole in wholes.items())
        marker = self._recorder.emit(torch.ops.aten.alias.default, (first,), {}, first.meta)
        self.replicas[marker] = dict(others)
        return self._recorder.tensor(marker, Meta.contiguous(first.meta.shape, first.meta.dtype))
