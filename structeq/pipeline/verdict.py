"""What the stages of a comparison can find, and the one place where that becomes a verdict."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from structeq.ir.findings import Counterexample, Divergence, Obstacle, Replay
from structeq.options import Level
from structeq.report.result import Result, Verdict


@dataclass(frozen=True)
class Proved:
    """Every way of calling the programs is proved, and nothing that was tried speaks against it."""

    level: Level


@dataclass(frozen=True)
class Difference:
    """The programs are shown to differ."""

    divergences: Sequence[Divergence]
    counterexample: Counterexample | None = None  # none is needed for a shape, a dtype or a memory fault
    circumstances: str = ""  # where it is not an ordinary first call
    shrink: Callable[[], Counterexample] | None = None
    hints: Sequence[str] = ()
    is_too_large: bool = False  # for the search for the line


@dataclass(frozen=True)
class Doubt:
    """Something stands in the way of a proof."""

    obstacles: Sequence[Obstacle]
    divergences: Sequence[Divergence] = ()  # suspected ones
    samples: str = ""  # what the search for a counterexample saw
    hints: Sequence[str] = ()
    is_too_large: bool = False  # for that search


Finding = Proved | Difference | Doubt


def decide(findings: Sequence[Finding]) -> tuple[Verdict, Level | None]:
    if any(isinstance(finding, Difference) for finding in findings):
        return "different", None
    levels = [finding.level for finding in findings if isinstance(finding, Proved)]
    if not levels or any(isinstance(finding, Doubt) for finding in findings):
        return "unknown", None
    return "equivalent", "algebraic" if "algebraic" in levels else "structural"


def concluded(scope: Result, findings: Sequence[Finding]) -> Result:
    """`scope` says what was compared, and under which assumptions. This adds the verdict and its reasons."""
    verdict, level = decide(findings)
    result = dataclasses.replace(scope, verdict=verdict, level=level)
    if difference := next((finding for finding in findings if isinstance(finding, Difference)), None):
        gaps = difference.counterexample.gaps if difference.counterexample else []
        wrong = {gap.result for gap in gaps}
        return dataclasses.replace(
            result,
            proved=[name for name in scope.proved if name not in wrong],
            divergences=list(difference.divergences),
            counterexample=difference.counterexample,
            circumstances=difference.circumstances,
            shrink=difference.shrink,
            hints=list(difference.hints),
            is_too_large=difference.is_too_large,
            numerics=[],
            replay=_replay_of(difference.counterexample),
        )
    doubts = [finding for finding in findings if isinstance(finding, Doubt)]
    return dataclasses.replace(
        result,
        obstacles=[obstacle for doubt in doubts for obstacle in doubt.obstacles],
        divergences=[divergence for doubt in doubts for divergence in doubt.divergences],
        samples=next((doubt.samples for doubt in doubts if doubt.samples), ""),
        hints=[hint for doubt in doubts for hint in doubt.hints],
        is_too_large=any(doubt.is_too_large for doubt in doubts),
    )


def _replay_of(found: Counterexample | None) -> Replay:
    if found is None:
        return Replay(limitation="the difference needs no input to show")
    ways = (found.way.description or "an ordinary call",) if found.replayed else ()
    return Replay(ways, limitation=found.limitation)
