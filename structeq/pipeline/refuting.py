"""Where there is no proof: looking for a counterexample, and saying what is open if none is found."""

from __future__ import annotations

import dataclasses
import functools

from structeq.diagnose.blame import blame
from structeq.diagnose.refute import Search, simplified
from structeq.diagnose.refute.confirming import RealPrograms
from structeq.diagnose.refute.footprint import can_evaluate
from structeq.diagnose.refute.full_size import at_some_elements
from structeq.errors import CaptureError, Fault, ProgramError, StructeqError, is_lacking_on_the_cpu
from structeq.gpu.cuda import is_pretended
from structeq.ir.findings import Counterexample, Divergence, Obstacle
from structeq.ir.ways import Way
from structeq.options import Options
from structeq.pipeline.capturing import Capture
from structeq.pipeline.interface import interface_differences
from structeq.pipeline.obstacles import describe_search, obstacles_of
from structeq.pipeline.proving import Attempt
from structeq.pipeline.verdict import Difference, Doubt
from structeq.runtime.progress import report
from structeq.runtime.source import users_site

_BLAMED_ELEMENTS = 1 << 23  # blame keeps every value and tries many edits, so larger pairs are shrunk for it


def search_for(capture: Capture, options: Options) -> Search:
    programs, stand_ins = capture.runnable_programs, capture.stand_ins(on_a_gpu=is_pretended())
    has_triton, is_compiled = capture.tracer.saw_kernels, capture.compilation.stages.graphs > 0
    real = RealPrograms(programs, capture.signature, has_triton, is_compiled, stand_ins, capture.obstacle_to_running)
    return Search(real, options.ignore_kinks)


def shown_by(found: Counterexample, circumstances: str = "") -> Difference:
    site = users_site(found.error.__cause__) if found.error and found.error.__cause__ else None
    problem = "production raises" if found.error else "the values differ"
    return Difference([Divergence([gap.result for gap in found.gaps], None, site, problem)], found, circumstances)


def shown_on_graphs(attempt: Attempt, found: Counterexample) -> Difference:
    case = attempt.case
    return dataclasses.replace(
        shown_by(found, case.description if found.way == case.way else found.way.description),
        shrink=functools.partial(simplified, case, found),
        is_too_large=not can_evaluate(case.reference, case.production, limit=_BLAMED_ELEMENTS),
    )


def unproved(attempt: Attempt, search: Search, blames: bool) -> Difference | Doubt:
    found = search.in_graphs(attempt.case)
    if found.counterexample is not None:
        return shown_on_graphs(attempt, found.counterexample)
    may_evaluate = found.too_large and attempt.has_the_programs_values
    if may_evaluate and (few := at_some_elements(attempt.case, attempt.reference, attempt.production, attempt.proved)):
        return dataclasses.replace(shown_by(few, attempt.case.description), is_too_large=True)
    stale = [variable.name for variable in attempt.case.production.variables if variable.kind == "stale"]
    if attempt.case.calls > 1 and stale:
        fix = "make it a persistent buffer on both sides, so that it is compared, or take it out of the program"
        reason = f"{stale[0]} changes from call to call, and a later call may depend on it"
        return Doubt([Obstacle(reason, fix)], samples=describe_search(found), is_too_large=found.too_large)
    suspects: list[Divergence] = []
    hints: list[str] = []
    if found.too_large and attempt.proof and blames:
        unequal = [name for entry in attempt.proof.open if entry.cause == "unequal" for name in entry.results]
        suspects, hints = _causes(attempt, unequal, None)
    obstacles = obstacles_of(attempt)
    if circumstances := attempt.case.description:
        obstacles = [dataclasses.replace(entry, reason=f"when {circumstances}, {entry.reason}") for entry in obstacles]
    return Doubt(obstacles, suspects, describe_search(found), hints, found.too_large)


def with_lines(difference: Difference, attempt: Attempt) -> Difference:
    found = difference.counterexample
    if found is None:
        return difference
    causes, hints = _causes(attempt, [gap.result for gap in found.gaps], None if difference.is_too_large else found)
    return dataclasses.replace(
        difference, divergences=causes or difference.divergences, hints=[*difference.hints, *hints]
    )


def _causes(attempt: Attempt, wrong: list[str], found: Counterexample | None) -> tuple[list[Divergence], list[str]]:
    """The root causes, or a hint that says why there are none."""
    report(f"{'they differ: ' if found else ''}looking for the line to blame")
    try:
        return blame(attempt.case, wrong, attempt.status(), found), []
    except Exception as error:  # the verdict stands without a line
        return [], [f"no line is named, because of a bug in structeq: {error!r}"]


def at_poles(attempt: Attempt, search: Search) -> Difference | None:
    """A proof may leave out inputs on which the reference is infinite, although they are in the domain."""
    if not attempt.excludes_poles:
        return None
    found = search.at_poles(attempt.case).counterexample
    return shown_on_graphs(attempt, found) if found else None


def against_assumed_lemmas(attempt: Attempt, search: Search) -> Difference | Doubt | None:
    """A proof that rests on one is searched for a counterexample as if there were none."""
    found = search.in_graphs(attempt.case)
    if found.counterexample is not None:
        return shown_on_graphs(attempt, found.counterexample)
    if found.unconfirmed:
        obstacle = Obstacle("a sample contradicts the proof, which assumes a lemma", "leave out `assumed=True`")
        return Doubt([obstacle], samples=describe_search(found))
    return None


def failing_way(way: Way, error: StructeqError, search: Search) -> Difference | Doubt:
    """Production could not be traced when it was called in that way."""
    if found := search.by_running(way, trials=4).counterexample:
        return shown_by(found, way.description)
    fix = "call .contiguous() on the gradient first" if way.layout != "contiguous" else None
    return Doubt([Obstacle(f"when {way.description}, {error.cause}", fix, error.where)])


def drifting_state(capture: Capture, search: Search) -> Difference | Doubt | None:
    assert capture.traces is not None
    paths = [path for trace in capture.traces for path in trace.drifting_state]
    if not paths:
        return None
    found = search.over_many_calls()
    if found.counterexample is not None:
        return shown_by(found.counterexample, found.counterexample.way.description)
    fix = "make it a persistent buffer on both sides, so that it is compared, or take it out of the program"
    obstacle = Obstacle(f"{paths[0]} changes at every call, and a later call may depend on it", fix)
    return Doubt([obstacle], samples=describe_search(found))


def uncaptured(capture: Capture, search: Search) -> Difference | Doubt:
    """One of the programs has no graph, so all that can be done is to run them."""
    failure = capture.failure
    assert failure is not None
    if isinstance(failure, Fault):
        if capture.failed_role == "reference":
            raise failure
        return Difference([Divergence([], None, failure.site, failure.cause, suspects=failure.seen_at.stack)])
    if search.can_run:
        try:
            reference, production = search.run_examples()
        except CaptureError as error:  # the pretended GPU refuses it in a real run too
            return Doubt([Obstacle(error.cause, error.fix, error.where)])
        except ProgramError as error:
            if not isinstance(failure, CaptureError):
                raise (failure if is_lacking_on_the_cpu(error.__cause__ or error) else error) from failure.__cause__
        else:
            if divergences := interface_differences((reference.outcome, production.outcome), capture.instances, None):
                return Difference(divergences)
    elif isinstance(failure, ProgramError):
        raise failure
    found = search.in_programs()
    if found.counterexample is not None:
        difference = shown_by(found.counterexample)
        (divergence,) = difference.divergences
        divergence.production = divergence.production or capture.failure_site
        return difference
    if isinstance(failure, CaptureError):
        obstacle = Obstacle(failure.cause, failure.fix, failure.where)
    else:
        obstacle = Obstacle(f"the program runs, but under capture {failure.cause}", None, failure.where)
    return Doubt([obstacle], samples=describe_search(found), is_too_large=found.too_large)
