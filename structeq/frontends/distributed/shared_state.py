"""Python state that all ranks see here, in one process, and of which each would have its own in a real job."""

from __future__ import annotations

from collections.abc import Sequence

from structeq.errors import NotReplayable
from structeq.frontends.distributed.whole_program import RankProgram
from structeq.programs.snapshot import Snapshot


class SharedState:
    def __init__(self) -> None:
        self._untouched: dict[int, Snapshot] = {}  # of the ranks that have yet to run their forward

    def remember(self, ranks: Sequence[RankProgram]) -> None:
        self._untouched = {rank.number: rank.instance.snapshot() for rank in ranks[1:]}

    def check(self, rank: RankProgram) -> None:
        before = self._untouched.pop(rank.number, None)
        if before is not None and (shared := rank.instance.snapshot().changes_since(before, lambda path: True)):
            raise NotReplayable(
                f"an earlier rank changed {shared[0]}, which rank {rank.number} shares in this process",
                fix="keep it in production's file, in a sibling that is not imported yet, or in the module",
            )
