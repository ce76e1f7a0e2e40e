"""One comparison, from two programs to a result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from structeq.core.assumptions import Assumption, Topic
from structeq.core.cuda import Gpu
from structeq.core.findings import Case, Obstacle, Picture
from structeq.core.options import Options
from structeq.core.progress import Listener, TimeIsUp, Watch, report, watched
from structeq.loading import FilePair
from structeq.numerics import audit, audit_traces
from structeq.pipeline import refuting
from structeq.pipeline.assumptions import assumptions_of
from structeq.pipeline.capture import Capture, Pair, capture_pair, on_a_suitable_device
from structeq.pipeline.interface import another_interface, incomparable_output
from structeq.pipeline.proving import Attempt, are_isomorphic, attempt_proof
from structeq.pipeline.shrinking import try_smaller_sizes
from structeq.pipeline.untrusted import check_capture, check_source
from structeq.pipeline.verdict import Difference, Doubt, Finding, Proved, concluded
from structeq.refute import Search
from structeq.report.result import Result, Sources

_BUG = "structeq proved these graphs equal and then saw them disagree. That is a bug in structeq: please report it"


def compare_pair(
    pair: Pair, options: Options, listener: Listener | None = None, on_verdict: Callable[[Result], None] | None = None
) -> Result:
    """With a `listener`, someone is watching, so Ctrl-C ends the comparison with what is known, as a timeout does.

    `on_verdict` receives a result whose verdict is final, before the slower search for the line to blame begins.
    """
    comparison, watch = _Comparison(pair, options, on_verdict or _ignore), Watch(listener)
    try:
        with watched(watch, options.timeout):
            result = comparison.run()
            if result.is_too_large and isinstance(pair, FilePair) and (options.blames or not result.counterexample):
                try_smaller_sizes(pair, result, lambda smaller: _Comparison(smaller, options, _ignore).run())
            return result
    except (TimeIsUp, KeyboardInterrupt) as stop:
        if isinstance(stop, KeyboardInterrupt) and listener is None:
            raise
        cause = f"the {options.timeout:g} s timeout ran out" if isinstance(stop, TimeIsUp) else "it was interrupted"
        obstacle = Obstacle(f"{cause} while {watch.stage}", "allow more time, or smaller sizes with --set")
        comparison.findings.insert(0, Doubt([obstacle]))
        return comparison.result()


def _ignore(result: Result) -> None:
    return None


class _Comparison:
    """Runs the stages in order, and keeps what they return, so that a result can be had at any time."""

    def __init__(self, pair: Pair, options: Options, on_verdict: Callable[[Result], None]) -> None:
        self._pair, self._options, self._on_verdict = pair, options, on_verdict
        self._scope = Result(strict_numerics=options.strict_numerics or options.untrusted)
        self.findings: list[Finding] = []

    def result(self) -> Result:
        pair, sources = self._pair, None
        if isinstance(pair, FilePair) and not self._scope.is_sharded and pair.scripts.keys() == pair.paths.keys():
            sources = Sources(pair.paths["reference"], pair.paths["production"], pair.settings.by_file)
        return concluded(dataclasses.replace(self._scope, input_files=pair.files, sources=sources), self.findings)

    def run(self) -> Result:
        if self._options.untrusted and isinstance(self._pair, FilePair):
            check_source(self._pair)
        on_a_suitable_device(self._pair, self._compare)
        result = self.result()
        self._on_verdict(result)
        return result

    def _compare(self, gpu: Gpu | None) -> None:
        capture = capture_pair(self._pair, self._options)
        if self._options.untrusted and isinstance(self._pair, FilePair):
            check_capture(self._pair, capture)
        self._describe(capture)
        search = Search(*capture.programs, capture.signature, self._options.ignore_kinks, capture.runs_here)
        if capture.traces is None:
            self.findings = [refuting.uncaptured(capture, search)]
            return
        first = Case(capture.traces[0].graph, capture.traces[1].graph, history=capture.traces[1].history)
        if mismatch := another_interface(capture):
            self.findings, self._scope.picture = [mismatch], Picture(first.reference, first.production, dict)
            return
        attempts: list[Attempt] = []
        finding = self._prove(first, capture, gpu, search, attempts) or refuting.at_poles(attempts[0], search)
        if isinstance(finding, Difference) and self._options.blames:
            self.findings = [finding]
            self._on_verdict(self.result())
            finding = refuting.with_lines(finding, attempts[-1] if not attempts[-1].level else attempts[0])
        finding = finding or refuting.failing_layout(capture, search) or refuting.drifting_state(capture, search)
        self.findings = list(filter(None, (finding, incomparable_output(capture), _generator_of_a_gpu(gpu))))
        if not self.findings:
            self._audit(capture, attempts[0])
            self.findings = [Proved(attempt.level) for attempt in attempts if attempt.level]

    def _prove(
        self, first: Case, capture: Capture, gpu: Gpu | None, search: Search, attempts: list[Attempt]
    ) -> Difference | Doubt | None:
        """Adds an attempt for each case, as far as the first that is not proved."""
        variants = [
            case
            for case, usual in capture.variants()
            if case.reference is not usual.reference or not are_isomorphic(case, usual)
        ]
        for case in (first, *variants):
            attempts.append(attempt_proof(case, self._options, lambda own: self._note([*attempts, own], capture, gpu)))
            self._note(attempts, capture, gpu)
            if not attempts[-1].level:
                return refuting.unproved(attempts[-1], search, self._options.blames)
            if self._options.checks_proofs and case.calls == 1 and search.contradicts_proof(case):
                return self._contradiction(attempts[-1], capture, search)
        return None

    def _contradiction(self, attempt: Attempt, capture: Capture, search: Search) -> Difference | Doubt:
        self._scope.proved = []
        if any(assumption.topic is Topic.OVERFLOW for assumption in self._scope.assumptions):
            return refuting.unproved(attempt, search, self._options.blames)
        if not capture.runs_here:
            return Doubt([Obstacle("the proof and a sample disagree, and the programs cannot run here")], hints=[_BUG])
        return dataclasses.replace(refuting.unproved(attempt, search, self._options.blames), hints=[_BUG])

    def _describe(self, capture: Capture) -> None:
        scope, (reference, production) = self._scope, capture.programs
        scope.reference, scope.production = reference.name, production.name
        scope.objects = reference.title, production.title
        scope.signature, scope.is_sharded = capture.signature, production.mesh is not None
        scope.kernels = list({name: None for trace in capture.traces or () for name in trace.kernels.read})

    def _note(self, attempts: list[Attempt], capture: Capture, gpu: Gpu | None) -> None:
        scope = self._scope
        scope.compared = list(attempts[0].production.results)
        proved = set.intersection(*(set(attempt.proved) for attempt in attempts))
        scope.proved = [name for name in scope.compared if name in proved]
        scope.assumptions = [*assumptions_of(capture, attempts), *(gpu.assumptions if gpu else ())]
        if len(attempts) == 1 or not attempts[-1].level:
            scope.picture = Picture(attempts[-1].case.reference, attempts[-1].case.production, attempts[-1].status)

    def _audit(self, capture: Capture, attempt: Attempt) -> None:
        report("auditing the numerics")
        assert capture.traces is not None
        theirs, own = (trace.kernels.imprecisions for trace in capture.traces)
        graphs, matched = (attempt.reference, attempt.production), attempt.matching.partners
        known = [*audit_traces(*capture.traces), *(e for e in own if e.problem not in {t.problem for t in theirs})]
        for entry in audit(*graphs, attempt.partners, matched, known):
            if entry.is_waived:
                waiver = f"the {entry.kind} at {entry.production.frame} is accepted"
                self._scope.assumptions.append(Assumption(Topic.WAIVER, waiver))
            else:
                self._scope.numerics.append(entry)


def _generator_of_a_gpu(gpu: Gpu | None) -> Doubt | None:
    if gpu is None or not gpu.generator.cpu_only_restorations:
        return None
    frame = gpu.generator.cpu_only_restorations[0]
    reason = "code for a GPU handles the CPU's random generator alone, and a GPU draws from its own"
    fix = "restore CUDA's too, with torch.cuda.get_rng_state and torch.cuda.set_rng_state"
    return Doubt([Obstacle(reason, fix, frame.excerpt() if frame else None)])
