"""Holding structeq's verdicts on one trial against the judge's."""

import time
import traceback
from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple
from unittest import mock

from benchmarks.fuzzer import eager
from benchmarks.fuzzer.programs import HAS_TRITON, Setting, Trial, compiled
from structeq.diagnose.refute.counterexamples import Search, SearchResult
from structeq.errors import ProgramError
from structeq.options import Options
from structeq.pipeline import compare_pair
from structeq.programs.loading import ObjectPair
from structeq.programs.loading.sharded import checked_mesh
from structeq.programs.loading.watch import Watch
from structeq.programs.program import Hooks
from structeq.report.result import Result

FAILURES = ("WRONG", "ERROR")


class Outcome(NamedTuple):
    """A verdict, one of the `FAILURES`, `unconfirmed` for a rewrite that the judge doubts, or `raises`."""

    name: str
    detail: str = ""
    seconds: float = 0.0  # of processor time
    timed_out: bool = False


class Effort(NamedTuple):
    timeout: float | None = None
    refutes: bool = True  # whether a counterexample is sought where there is no proof
    watches_modules: bool = True  # for patches, which generated programs never make


def compared(reference: Callable, production: Callable, setting: Setting, effort: Effort) -> Result:
    mesh = checked_mesh({"tp": eager.RANKS}, {}) if setting.is_sharded else None
    pair = ObjectPair(reference, production, setting.tensors(1), Hooks(), setting.ranges, mesh)
    with (
        nullcontext() if effort.refutes else mock.patch.object(Search, "in_graphs", lambda *_: SearchResult()),
        nullcontext() if effort.watches_modules else mock.patch.object(Watch, "add_module", lambda *_, **__: None),
    ):
        return compare_pair(pair, Options(checks_proofs=False, blames=False, timeout=effort.timeout))


def judge(trial: Trial, side: str, effort: Effort) -> Outcome:
    """`side` is `rewrite` or `mutation`."""
    started = time.process_time()
    try:
        outcome = (_on_rewrite if side == "rewrite" else _on_mutation)(trial, effort)
    except Exception:
        outcome = Outcome("ERROR", traceback.format_exc())
    return outcome._replace(seconds=time.process_time() - started)


def _on_rewrite(trial: Trial, effort: Effort) -> Outcome:
    if _differs(trial, trial.rewritten, tries=1):
        return Outcome("unconfirmed", "the rewrite is faulty, or its rounding crosses a kink")
    outcome = _verdict(trial, trial.rewritten, effort)
    return Outcome("WRONG", "it is called different") if outcome.name == "different" else outcome


def _on_mutation(trial: Trial, effort: Effort) -> Outcome:
    try:
        outcome = _verdict(trial, trial.mutated, effort)
    except ProgramError as error:
        if raises(trial):
            return Outcome("raises", str(error))
        raise
    if outcome.name != "equivalent":
        return outcome
    if raises(trial):
        return Outcome("WRONG", "it is called equivalent, and raises")
    if not _differs(trial, trial.mutated):
        is_refuted = trial.family.endswith("loop") and _with_loops_unrolled(trial, effort).name == "different"
        return Outcome("WRONG", "it is called equivalent, and different when it is unrolled") if is_refuted else outcome
    if _differs(trial, trial.rewritten) and not _differs(trial, trial.mutated, base=trial.rewritten):
        return Outcome("unconfirmed", "the slip is harmless, and the judge doubts the rewrite")
    return Outcome("WRONG", "it is called equivalent")


def _with_loops_unrolled(trial: Trial, effort: Effort) -> Outcome:
    with (
        mock.patch("structeq.frontends.triton.loops.is_long", return_value=False) if HAS_TRITON else nullcontext(),
        mock.patch("structeq.pipeline.loop_forms.loops_in", return_value=[]),
    ):
        return _verdict(trial, trial.mutated, effort._replace(refutes=True))


def _verdict(trial: Trial, production: str, effort: Effort) -> Outcome:
    programs = (compiled(source, to_run=False) for source in (trial.reference, production))
    result = compared(*programs, trial.setting, effort)
    reasons = dict.fromkeys(obstacle.reason for obstacle in result.obstacles)
    timed_out = result.verdict == "unknown" and any("timeout ran out" in reason for reason in reasons)
    return Outcome(result.verdict, "; ".join(reasons), timed_out=timed_out)


def _differs(trial: Trial, production: str, tries: int = eager.TRIES, base: str | None = None) -> bool:
    programs = (compiled(source, to_run=True) for source in (base or trial.reference, production))
    return eager.differ(*programs, trial.setting, tries)


def raises(trial: Trial) -> bool:
    """A slip may put an index out of range."""
    try:
        eager.on_every_rank(compiled(trial.mutated, to_run=True), trial.setting.tensors(1), trial.setting.is_sharded)
    except (IndexError, RuntimeError):
        return True
    return False
