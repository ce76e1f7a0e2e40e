"""One comparison, from two programs to a result."""

from __future__ import annotations

import dataclasses
import functools

from structeq.blame import blame
from structeq.core.assumptions import Assumption, Topic
from structeq.core.cuda import Gpu
from structeq.core.findings import Case, Counterexample, Divergence, Obstacle, Picture
from structeq.core.options import Options
from structeq.core.program import Hooks
from structeq.core.progress import Listener, TimeIsUp, Watch, report, watched
from structeq.core.source import users_site
from structeq.core.step import AFTERWARDS
from structeq.errors import CaptureError, Fault, ProgramError
from structeq.loading import FilePair
from structeq.numerics import audit
from structeq.pipeline.assumptions import assumptions_of
from structeq.pipeline.capture import Pair, capture_pair, on_a_suitable_device
from structeq.pipeline.interface import interface_differences, missing_backward, opaque_outputs
from structeq.pipeline.obstacles import describe_search, obstacles_of
from structeq.pipeline.proving import Attempt, are_isomorphic, attempt_proof
from structeq.pipeline.shrinking import try_smaller_sizes
from structeq.pipeline.untrusted import check_capture, check_source
from structeq.refute import Search, simplified
from structeq.refute.footprint import can_evaluate
from structeq.report.result import Result, Sources

_BLAMED_ELEMENTS = 1 << 23  # blame keeps every value and tries many edits, so larger pairs are shrunk for it
_BUG = "structeq proved these graphs equal and then saw them disagree. That is a bug in structeq: please report it"


def compare_pair(pair: Pair, options: Options, listener: Listener | None = None) -> Result:
    """With a `listener`, someone is watching, so Ctrl-C ends the comparison with what is known, as a timeout does."""
    result, watch = Result(strict_numerics=options.strict_numerics or options.untrusted), Watch(listener)
    try:
        with watched(watch, options.timeout):
            _compare(pair, options, result)
            if result.is_too_large and isinstance(pair, FilePair):
                try_smaller_sizes(pair, result, lambda smaller: _compare(smaller, options, Result()))
    except (TimeIsUp, KeyboardInterrupt) as stop:
        if isinstance(stop, KeyboardInterrupt) and listener is None:
            raise
        if result.verdict != "different":
            cause = f"the {options.timeout:g} s timeout ran out" if isinstance(stop, TimeIsUp) else "it was interrupted"
            result.verdict, result.level = "unknown", None
            result.obstacles.insert(
                0, Obstacle(f"{cause} while {watch.stage}", "allow more time, or smaller sizes with --set")
            )
    result.input_files = pair.files
    if (
        isinstance(pair, FilePair)
        and not result.is_sharded
        and all(path.suffix != ".pt2" for path in pair.paths.values())
    ):
        result.sources = Sources(pair.paths["reference"], pair.paths["production"], pair.overrides)
    return result


def _compare(pair: Pair, options: Options, result: Result) -> Result:
    if options.untrusted and isinstance(pair, FilePair):
        check_source(pair)
    on_a_suitable_device(pair, lambda gpu: _Comparison(pair, gpu, options, result).run())
    return result


def _names_in(result: Result) -> list[str]:
    return [name for divergence in result.divergences for name in divergence.outputs]


class _Comparison:
    def __init__(self, pair: Pair, gpu: Gpu | None, options: Options, result: Result) -> None:
        self._capture = capture = capture_pair(pair, options)
        if options.untrusted and isinstance(pair, FilePair):
            check_capture(pair, capture)
        self._gpu, self._options, self._result = gpu, options, result
        self._search = Search(*capture.programs, capture.signature, options.ignore_kinks, capture.runs_here)
        result.reference, result.production = (program.name for program in capture.programs)
        result.signature, result.is_sharded = capture.signature, capture.programs[1].mesh is not None

    def run(self) -> None:
        capture, result = self._capture, self._result
        if capture.traces is None:
            return self._compare_by_running()
        first = Case(capture.traces[0].graph, capture.traces[1].graph, history=capture.traces[1].history)
        if self._has_another_interface(first):
            return None
        variants = [
            case
            for case, usual in capture.variants()
            if case.reference is not usual.reference or not are_isomorphic(case, usual)
        ]
        attempts: list[Attempt] = []
        for case in (first, *variants):
            attempts.append(attempt_proof(case, self._options, lambda attempt: self._note([*attempts, attempt])))
            self._note(attempts)
            if not (attempts[-1].level and self._withstands_a_sample(case)):
                return self._refute(attempts[-1])
        if self._fails_on_a_layout() or self._has_unsettled_state() or self._differs_at_a_pole(attempts[0]):
            return None
        self._audit(attempts[0])
        result.verdict = "equivalent"
        result.level = "algebraic" if any(attempt.level == "algebraic" for attempt in attempts) else "structural"
        return None

    def _note(self, attempts: list[Attempt]) -> None:
        result = self._result
        result.compared = list(attempts[0].production.results)
        proved = set.intersection(*(set(attempt.proved) for attempt in attempts))
        result.proved = [name for name in result.compared if name in proved]
        result.assumptions = [*assumptions_of(self._capture, attempts), *(self._gpu.assumptions if self._gpu else ())]
        if len(attempts) == 1 or not attempts[-1].level:
            result.picture = Picture(attempts[-1].case.reference, attempts[-1].case.production, attempts[-1].status)

    def _audit(self, attempt: Attempt) -> None:
        report("auditing the numerics")
        assert self._capture.traces is not None
        theirs, own = (trace.kernels.imprecisions for trace in self._capture.traces)
        graphs, matched = (attempt.reference, attempt.production), attempt.matching.partners
        for entry in audit(*graphs, attempt.partners, matched, [] if theirs else own):
            if entry.is_waived:
                self._result.assumptions.append(
                    Assumption(Topic.WAIVER, f"the {entry.kind} at {entry.production.frame} is accepted")
                )
            else:
                self._result.numerics.append(entry)

    def _has_another_interface(self, case: Case) -> bool:
        assert self._capture.traces is not None
        result, instances = self._result, self._capture.instances
        outcomes = (self._capture.traces[0].outcome, self._capture.traces[1].outcome)
        result.divergences = interface_differences(outcomes, instances, (case.reference, case.production))
        for later in self._capture.later_outcomes() if not result.divergences else ():
            for divergence in interface_differences(later, instances, None):
                result.divergences.append(
                    dataclasses.replace(divergence, problem=f"on a later call, {divergence.problem}")
                )
        production = instances[1].program
        if (production.hooks != Hooks() or production.mesh) and any(AFTERWARDS in name for name in _names_in(result)):
            reason = "a program changes the containers that it is given, and production has them in another layout"
            result.divergences, result.obstacles = [], [Obstacle(reason, "return those values instead")]
            return True
        if not result.divergences and (missing := missing_backward(outcomes, instances)):
            result.divergences = [missing]
            result.hints.append("to compare the forward pass alone, use --forward-only")
        if result.divergences:
            result.verdict, result.picture = "different", Picture(case.reference, case.production, dict)
        return bool(result.divergences)

    def _withstands_a_sample(self, case: Case) -> bool:
        if not self._options.checks_proofs or case.calls > 1 or not self._search.contradicts_proof(case):
            return True
        if not any(assumption.topic is Topic.OVERFLOW for assumption in self._result.assumptions):
            self._result.hints.append(_BUG)
        self._result.proved = []
        return False

    def _differs_at_a_pole(self, attempt: Attempt) -> bool:
        """A proof may leave out inputs on which the reference is infinite, although they are in the domain."""
        if attempt.proof is None or not attempt.proof.excludes_poles:
            return False
        if found := self._search.at_poles(attempt.case).counterexample:
            self._explain(attempt, found)
        return found is not None

    def _fails_on_a_layout(self) -> bool:
        assert self._capture.traces is not None
        for layout, error in self._capture.traces[1].failing_layouts.items():
            circumstances = f"output gradients arrive {layout}"
            if found := self._search.in_programs(trials=1, layout=layout).counterexample:
                self._conclude_different(found, circumstances)
            else:
                fix = "call .contiguous() on the gradient first"
                self._result.obstacles.append(Obstacle(f"when {circumstances}, {error.cause}", fix, error.where))
            return True
        return False

    def _explain(self, attempt: Attempt, found: Counterexample) -> None:
        self._conclude_different(found, attempt.case.description)
        self._result.shrink = functools.partial(simplified, attempt.case, found)
        is_small = can_evaluate(attempt.case.reference, attempt.case.production, limit=_BLAMED_ELEMENTS)
        self._result.is_too_large = not is_small and self._options.blames
        self._blame(attempt, [gap.result for gap in found.gaps], found if is_small else None)

    def _blame(self, attempt: Attempt, wrong: list[str], found: Counterexample | None) -> None:
        if not self._options.blames:
            return
        report("looking for the line to blame")
        try:
            causes = blame(attempt.case, wrong, attempt.status(), found)
        except Exception as error:  # the verdict stands without a line
            self._result.hints.append(f"no line is named, because of a bug in structeq: {error!r}")
        else:
            self._result.divergences = causes or self._result.divergences

    def _refute(self, attempt: Attempt) -> None:
        result, case = self._result, attempt.case
        if _BUG in result.hints and not self._capture.runs_here:
            result.obstacles = [Obstacle("the proof and a sample disagree, and the programs cannot run here")]
            return
        found = self._search.in_graphs(case)
        if found.counterexample is not None:
            self._explain(attempt, found.counterexample)
            return
        if found.too_large and attempt.proof:
            unequal = (entry for entry in attempt.proof.open if entry.cause == "unequal")
            self._blame(attempt, [name for entry in unequal for name in entry.results], None)
        result.is_too_large = found.too_large
        result.obstacles = obstacles_of(attempt, is_located=bool(result.divergences))
        result.samples = describe_search(found)
        for obstacle in result.obstacles if case.description else ():
            obstacle.reason = f"when {case.description}, {obstacle.reason}"

    def _conclude_different(self, found: Counterexample, circumstances: str = "") -> None:
        result = self._result
        result.verdict, result.counterexample, result.circumstances = "different", found, circumstances
        outputs = [gap.result for gap in found.gaps]
        result.proved = [name for name in result.proved if name not in outputs]
        site = users_site(found.error.__cause__) if found.error and found.error.__cause__ else None
        result.divergences = [
            Divergence(outputs, None, site, "production raises" if found.error else "the values differ")
        ]

    def _has_unsettled_state(self) -> bool:
        """State that drifts or may be a GPU's, or outputs that cannot be looked into, leave the verdict open."""
        assert self._capture.traces is not None
        result = self._result
        if names := [name for trace in self._capture.traces for name in opaque_outputs(trace.outcome)]:
            fix = "return tensors and plain values, in lists, dicts or dataclasses, or define convert_outputs"
            result.obstacles.append(
                Obstacle(f"{names[0]} is an object that cannot be compared", fix, outputs=names[:1])
            )
        for frame in self._gpu.generator.cpu_only_restorations[:1] if self._gpu else ():
            reason = "code for a GPU handles the CPU's random generator alone, and a GPU draws from its own"
            fix = "restore CUDA's too, with torch.cuda.get_rng_state and torch.cuda.set_rng_state"
            result.obstacles.append(Obstacle(reason, fix, frame.excerpt() if frame else None))
        if paths := [path for trace in self._capture.traces for path in trace.drifting_state]:
            for calls in (3, 12):
                found = self._search.in_programs(calls, trials=4)
                if found.counterexample is not None:
                    self._conclude_different(found.counterexample, f"the programs are called {calls} times")
                    return True
            fix = "make it a persistent buffer on both sides, so that it is compared, or take it out of the program"
            result.obstacles.append(
                Obstacle(f"{paths[0]} changes at every call, and a later call may depend on it", fix)
            )
            result.samples = describe_search(found)
        return bool(result.obstacles)

    def _compare_by_running(self) -> None:
        capture, result, failure = self._capture, self._result, self._capture.failure
        assert failure is not None
        if isinstance(failure, Fault):
            if capture.failed_role == "reference":
                raise failure
            result.verdict, result.divergences = "different", [Divergence([], None, failure.site, failure.cause)]
            return
        runs = None
        if self._search.can_run:
            try:
                runs = self._search.run_examples()
            except ProgramError:
                if not isinstance(failure, CaptureError):
                    raise
        elif isinstance(failure, ProgramError):
            raise failure
        if runs is not None:
            result.divergences = interface_differences((runs[0].outcome, runs[1].outcome), capture.instances, None)
            if result.divergences:
                result.verdict = "different"
                return
        found = self._search.in_programs()
        if found.counterexample is not None:
            self._conclude_different(found.counterexample)
            result.divergences[0].production = result.divergences[0].production or capture.failure_site
            return
        reason = (
            failure.cause
            if isinstance(failure, CaptureError)
            else f"the program runs, but under capture {failure.cause}"
        )
        result.obstacles = [Obstacle(reason, failure.fix if isinstance(failure, CaptureError) else None, failure.where)]
        result.samples, result.is_too_large = describe_search(found), found.too_large
