"""One comparison, from two programs to a result."""

from __future__ import annotations

import collections
import dataclasses
import functools
from collections.abc import Callable

from structeq.diagnose.numerics import audit, audit_traces
from structeq.diagnose.refute import Search
from structeq.errors import InternalError, ProgramError, StructeqError
from structeq.gpu.cuda import Gpu
from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.findings import Imprecision, Obstacle, Picture
from structeq.ir.mesh import Mesh
from structeq.ir.ways import Way
from structeq.options import Options, Stage
from structeq.pipeline import refuting
from structeq.pipeline.capturing import Capture, Pair, capture_pair, on_a_suitable_device, on_the_cpu
from structeq.pipeline.cases import first_case, other_cases
from structeq.pipeline.compiled_code import summary_of, try_earlier_stages, unchecked_compiler
from structeq.pipeline.fixing import look_for_a_fix
from structeq.pipeline.hinting import Hinted
from structeq.pipeline.interface import another_interface, incomparable_output
from structeq.pipeline.narrow_state import narrower_state
from structeq.pipeline.obstacles import dispute_in
from structeq.pipeline.on_a_gpu import generator_of_the_cpu, kernel_that_cuda_lacks
from structeq.pipeline.outline import outline_of, unexercised
from structeq.pipeline.pairing_hints import pairing_hints
from structeq.pipeline.proving import Attempt
from structeq.pipeline.replaying import Replayed, replayed, replayed_at_smaller_sizes
from structeq.pipeline.smaller_sizes import try_smaller_sizes
from structeq.pipeline.surroundings import asks_for_its_device, libraries_that_ask_for_the_device
from structeq.pipeline.trust import assumptions_in, assumptions_of
from structeq.pipeline.untrusted import check_capture, check_source
from structeq.pipeline.verdict import Difference, Doubt, Finding, Proved, concluded
from structeq.programs.loading import FilePair
from structeq.report.result import Result, Sources, Verdict
from structeq.runtime.progress import Listener, Progress, TimeIsUp, report, watched
from structeq.runtime.settings import seldom_collecting

_BUG = "structeq proved these graphs equal and then saw them disagree. That is a bug in structeq: please report it"
_BUG_IN_A_LEMMA = "the algebra proved a step that is false. That is a bug in structeq: please report it"


def compare_pair(
    pair: Pair, options: Options, listener: Listener | None = None, on_verdict: Callable[[Result], None] | None = None
) -> Result:
    """With a `listener`, someone is watching, so Ctrl-C ends the comparison with what is known, as a timeout does.

    `on_verdict` receives a result whose verdict is final, before the slower search for the line to blame begins.
    """
    comparison, watch = _Comparison(pair, options, on_verdict or _ignore), Progress(listener)
    try:
        with watched(watch, options.timeout), seldom_collecting():
            result = comparison.run()
            if result.is_too_large and isinstance(pair, FilePair) and (options.blames or not result.counterexample):
                try_smaller_sizes(pair, result, functools.partial(_at_smaller_sizes, pair, options))
            elif result.compiled and result.compiled.graphs and result.verdict != "equivalent" and options.blames:
                try_earlier_stages(result, functools.partial(_at_a_stage, pair, options))
            elif isinstance(pair, FilePair) and options.blames:
                look_for_a_fix(pair, result, options, functools.partial(_with_an_edit, pair, options))
            return result
    except (TimeIsUp, KeyboardInterrupt) as stop:
        if isinstance(stop, KeyboardInterrupt) and listener is None:
            raise
        cause = f"the {options.timeout:g} s timeout ran out" if isinstance(stop, TimeIsUp) else "it was interrupted"
        obstacle = Obstacle(f"{cause} while {watch.stage}", "allow more time, or smaller sizes with --set")
        comparison.findings.insert(0, Doubt([obstacle]))
        return comparison.result()


def _at_a_stage(pair: Pair, options: Options, stage: Stage) -> Result:
    return _Comparison(pair, dataclasses.replace(options, compiled_stage=stage), _ignore).run()


def _at_smaller_sizes(pair: FilePair, options: Options, smaller: FilePair) -> Result:
    """A fix that is found there is proved at the pair's own sizes."""
    result = _Comparison(smaller, options, _ignore).run()
    if options.blames:
        look_for_a_fix(smaller, result, options, functools.partial(_with_an_edit, pair, options))
    return result


def _with_an_edit(pair: FilePair, options: Options, text: str) -> Result:
    with pair.edited(text):
        return _Comparison(pair, dataclasses.replace(options, blames=False), _ignore).run()


def _ignore(result: Result) -> None:
    return None


class _Comparison:
    """Runs the stages in order, and keeps what they return, so that a result can be had at any time."""

    def __init__(self, pair: Pair, options: Options, on_verdict: Callable[[Result], None]) -> None:
        self._pair, self._options, self._on_verdict = pair, options, on_verdict
        self._scope = Result(strict_numerics=options.strict_numerics or options.untrusted)
        self._standing: list[Assumption] = []  # whichever way the proof goes
        self._hints: dict[Verdict, list[str]] = {}
        self._about_hints: list[str] = []  # the programs' own
        self._replayed: Replayed | None = None
        self._has_a_way_for_the_cpu = False
        self._ranks: tuple[Mesh | None, bool] = None, False  # and whether each has an explicit backward
        self.findings: list[Finding] = []

    def result(self) -> Result:
        pair, sources = self._pair, None
        if isinstance(pair, FilePair) and pair.scripts.keys() == pair.paths.keys():
            sources = Sources(pair.paths["reference"], pair.paths["production"], pair.settings.by_file, *self._ranks)
        result = concluded(dataclasses.replace(self._scope, input_files=pair.files, sources=sources), self.findings)
        result.hints += [*self._hints.get(result.verdict, []), *self._about_hints]
        return result

    def run(self) -> Result:
        pair, options = self._pair, self._options
        if options.untrusted and isinstance(pair, FilePair):
            check_source(pair)
        on_a_suitable_device(pair, self._compare, options.gpu)
        if self._replayed and self._replayed.needs_smaller_sizes:
            self._take(replayed_at_smaller_sizes(pair, options, self._replayed))
        result = self.result()
        if result.verdict == "equivalent" and self._has_a_way_for_the_cpu:
            result = self._also_on_the_cpu() or result
        self._on_verdict(result)
        return result

    def _also_on_the_cpu(self) -> Result | None:
        """The result there, if the programs differ. Otherwise it stays an assumption that they run on a GPU."""
        other = _Comparison(self._pair, dataclasses.replace(self._options, untrusted=False), self._on_verdict)
        try:
            on_the_cpu(self._pair, functools.partial(other._compare, needs_the_cpu_alone=True))
        except StructeqError:
            return None
        result = other.result()
        if result.verdict != "different" or (result.counterexample and result.counterexample.error):
            return None
        result.circumstances = " and ".join(filter(None, ("the tensors are on the CPU", result.circumstances)))
        result.hints.append("on a GPU, the programs are proved equivalent")
        return result

    def _compare(self, gpu: Gpu | None, needs_the_cpu_alone: bool = False) -> None:
        capture = capture_pair(self._pair, self._options)
        if needs_the_cpu_alone and (capture.traces is None or capture.tracer.saw_kernels):
            return
        if self._options.untrusted and isinstance(self._pair, FilePair):
            check_capture(self._pair, capture)
        self._describe(capture, gpu)
        search = refuting.search_for(capture, self._options)
        if capture.traces is None:
            self.findings = [refuting.uncaptured(capture, search)]
            return
        if mismatch := another_interface(capture):
            first = first_case(capture)
            self.findings, self._scope.picture = [mismatch], Picture(first.reference, first.production, dict)
            return
        attempts: list[Attempt] = []
        objection = self._prove(capture, search, attempts) or self._other_objection(capture, search)
        others = [incomparable_output(capture), unchecked_compiler(capture.compilation, self._options.compiled_stage)]
        if gpu is not None:
            others += [generator_of_the_cpu(gpu), kernel_that_cuda_lacks(*capture.traces)]
        self.findings = list(filter(None, (objection, *others)))
        if self.findings:
            return
        self._audit(capture, attempts)
        self._mention_other_sizes(capture)
        if self._options.checks_proofs and self._options.replays and not needs_the_cpu_alone:
            self._take(replayed(capture, gpu, self._options))
        self.findings += [Proved(a.level) for a in attempts if a.level and not a.case.way.needs_algebra]

    def _mention_other_sizes(self, capture: Capture) -> None:
        is_wanted = self._options.mentions_other_sizes and not self._options.outlines
        if is_wanted and isinstance(self._pair, FilePair) and not capture.compilation.stages.graphs:
            hints = unexercised(capture, self._pair.own_constants, self._pair.sizes_of_inputs)
            self._hints["equivalent"] = [*self._hints.get("equivalent", []), *hints]

    def _take(self, outcome: Replayed) -> None:
        self._replayed, self._scope.replay = outcome, outcome.replay
        self.findings += filter(None, [outcome.objection])

    def _prove(self, capture: Capture, search: Search, attempts: list[Attempt]) -> Difference | Doubt | None:
        """Adds the attempt for each case, as far as the first to which there is an objection."""
        hinted = Hinted(self._options, search.is_refuted if self._options.checks_proofs else None)
        for case in (first_case(capture), *other_cases(capture)):
            attempt = hinted.attempt(case, lambda matched: self._note([*attempts, matched]))
            self._about_hints = self._about_hints if attempts else attempt.notes
            self._note([*attempts, attempt])
            if dispute := dispute_in(attempt):
                return self._with_lines(self._disputed(dispute, attempt, search), attempt)
            is_left_out = case.way.is_optional and not attempt.level
            objection = None if is_left_out else self._objection_to(attempt, capture, search)
            if is_left_out or (isinstance(objection, Doubt) and case.way.question):
                self._leave_out(case.way)
                self._note(attempts)
            elif objection is None:
                attempts.append(attempt)
            else:
                return self._with_lines(objection, attempt)
        return None

    def _disputed(self, dispute: Obstacle, attempt: Attempt, search: Search) -> Difference | Doubt:
        if not self._options.checks_proofs:  # whoever tests the prover must not take this for a sound refusal
            raise InternalError(dispute.reason, where=dispute.where, fix=dispute.next_step)
        found = refuting.unproved(attempt, search, self._options.blames)
        if isinstance(found, Doubt):
            return dataclasses.replace(found, obstacles=[dispute])
        return dataclasses.replace(found, hints=[*found.hints, _BUG_IN_A_LEMMA])

    def _objection_to(self, attempt: Attempt, capture: Capture, search: Search) -> Difference | Doubt | None:
        blames = self._options.blames
        if not attempt.level:
            return refuting.unproved(attempt, search, blames)
        if attempt.support and attempt.support.assumes_a_lemma:
            return refuting.against_assumed_lemmas(attempt, search)
        if not (self._options.checks_proofs and search.contradicts_proof(attempt.case)):
            return refuting.at_poles(attempt, search)
        self._scope.proved = []
        if any(assumption.topic is Topic.OVERFLOW for assumption in self._scope.assumptions):
            return refuting.unproved(attempt, search, blames)
        if not capture.runs_here:
            return Doubt([Obstacle("the proof and a sample disagree, and the programs cannot run here")], hints=[_BUG])
        return dataclasses.replace(refuting.unproved(attempt, search, blames), hints=[_BUG])

    def _with_lines(self, objection: Difference | Doubt, attempt: Attempt) -> Difference | Doubt:
        if isinstance(objection, Doubt) or not self._options.blames:
            return objection
        self.findings = [objection]
        self._on_verdict(self.result())
        return refuting.with_lines(objection, attempt)

    def _other_objection(self, capture: Capture, search: Search) -> Difference | Doubt | None:
        assert capture.traces is not None
        for way, error in capture.traces[1].failing_ways.items():
            if not (way.may_raise and isinstance(error, ProgramError)) and not way.is_optional and not way.question:
                return refuting.failing_way(way, error, search)
            self._leave_out(way)
        return refuting.drifting_state(capture, search)

    def _leave_out(self, way: Way) -> None:
        assumption = Assumption(
            Topic.CALLER, f"it never happens that {way.description}: production is not proved for that"
        )
        self._standing.append(assumption)
        self._scope.assumptions.append(assumption)

    def _describe(self, capture: Capture, gpu: Gpu | None) -> None:
        scope, (reference, production) = self._scope, capture.programs
        scope.reference, scope.production = reference.name, production.name
        scope.objects = reference.title, production.title
        scope.signature, scope.is_sharded = capture.signature, production.mesh is not None
        scope.explicit = [instance.program.role for instance in capture.instances if instance.form == "explicit"]
        scope.compiled, scope.is_on_a_gpu = summary_of(capture.compilation), gpu is not None
        self._ranks = production.mesh, capture.instances[1].has_a_backward_of_its_own
        if capture.traces is None:
            return
        self._hints = pairing_hints(capture)
        if self._options.outlines:
            scope.outline = outline_of(capture)
        scope.kernels = list({name: None for trace in capture.traces for name in trace.kernels.read})
        self._standing = [*assumptions_of(capture), *(gpu.assumptions if gpu else [])]
        self._has_a_way_for_the_cpu = gpu is not None and asks_for_its_device(capture.code)
        if gpu is None and (asks_for_its_device(capture.code) or libraries_that_ask_for_the_device(capture.code)):
            self._standing.append(Assumption(Topic.SURROUNDINGS, "every tensor is on the CPU"))

    def _note(self, attempts: list[Attempt]) -> None:
        scope = self._scope
        scope.compared = list({name: None for attempt in attempts for name in attempt.case.production.results})
        unproved = {name for own in attempts for name in own.case.production.results.keys() - set(own.proved)}
        scope.proved = [name for name in scope.compared if name not in unproved]
        of_the_proofs = (assumption for attempt in attempts for assumption in assumptions_in(attempt))
        scope.assumptions = list(dict.fromkeys([*self._standing, *of_the_proofs]))
        proofs = dict.fromkeys(proof for attempt in attempts for proof in attempt.proofs)
        scope.lemmas = sum((collections.Counter(a.proof.lemmas) for a in proofs if a.proof), collections.Counter())
        shown = attempts[0] if attempts[-1].level else attempts[-1]
        scope.picture = Picture(shown.case.reference, shown.case.production, shown.status)

    def _audit(self, capture: Capture, attempts: list[Attempt]) -> None:
        report("auditing the numerics")
        assert capture.traces is not None
        theirs, own = (trace.kernels.imprecisions for trace in capture.traces)
        excused = {entry.problem for entry in theirs}
        known = [*audit_traces(*capture.traces), *(entry for entry in own if entry.problem not in excused)]
        known += narrower_state(capture)
        entries: dict[object, Imprecision] = {}
        for attempt in (proof for whole in attempts if not whole.case.way.needs_algebra for proof in whole.proofs):
            for entry in audit(*attempt.as_computed(), known):
                entries.setdefault((entry.kind, entry.production.frame), entry)
        for entry in entries.values():
            if entry.is_waived:
                waiver = f"the {entry.kind} at {entry.production.frame} is accepted"
                self._scope.assumptions.append(Assumption(Topic.WAIVER, waiver))
            else:
                self._scope.numerics.append(entry)
