"""One run of both programs, from loading to a report."""

from __future__ import annotations

import contextlib
import math
from dataclasses import dataclass

import torch

from structeq.commands.run.departures import Log, departure_of
from structeq.commands.run.distances import largest_error, ulps_between, unequal_elements
from structeq.commands.run.examples import RealExamples, paired, signature_of
from structeq.commands.run.measurements import Measurement, RunReport, RunResult
from structeq.commands.run.processes import results_on_gloo
from structeq.commands.run.random_numbers import SharedDraws
from structeq.commands.run.reference_checks import USUAL_FACTOR, CallLog, tests_of
from structeq.errors import LoadError, ProgramError
from structeq.gpu.cuda import Gpu
from structeq.gpu.jitted import NO_DRIVER
from structeq.ir.graph import GENERATOR
from structeq.options import Options
from structeq.pipeline import Pair
from structeq.pipeline.capturing import on_a_suitable_device, runnable
from structeq.pipeline.interface import outline_differences
from structeq.programs.eager import Run, Runner
from structeq.programs.loading import FilePair
from structeq.programs.program import Program
from structeq.programs.signature import final_name
from structeq.report.result import Sources
from structeq.runtime import private
from structeq.runtime.progress import report
from structeq.runtime.settings import preserved_settings

_SEED = 0
_NO_DRIVER = (NO_DRIVER, "cannot be accessed from Triton")


@dataclass(frozen=True)
class RunOptions:
    device: str = "cpu"
    within: float | None = None
    references: bool = False
    forward_only: bool = False
    evaluation_mode: bool = False

    def __post_init__(self) -> None:
        if self.within is not None and not (isinstance(self.within, int | float) and 0 < self.within < math.inf):
            raise LoadError(f"the factor for --within is {self.within!r}", fix="give a positive number, such as 2")


def _check_device(device: str) -> None:
    try:
        torch.ones(1, device=device).item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = f"the device {device!r} cannot be used: {str(error).splitlines()[0]}"
        raise LoadError(cause, fix="give one that this machine has, such as cpu") from None


def run_pair(pair: Pair, options: RunOptions) -> RunReport:
    _check_device(options.device)
    try:
        if torch.device(options.device).type == "cpu":
            result = on_a_suitable_device(pair, lambda gpu: _Verification(pair, options, gpu).result(), is_patient=True)
            return RunReport(result)
        with preserved_settings(), torch.random.fork_rng(), pair.opened():
            return RunReport(_Verification(pair, options, None).result())
    except ProgramError as error:
        if any(words in error.cause for words in _NO_DRIVER):
            error.fix = "give Triton a GPU with --device cuda, or use its interpreter by setting TRITON_INTERPRET=1"
        raise


class _Verification:
    def __init__(self, pair: Pair, options: RunOptions, gpu: Gpu | None) -> None:
        self._options, self._examples = options, RealExamples()
        self._reference, inputs = pair.reference()
        shared = Options(forward_only=options.forward_only, evaluation_mode=options.evaluation_mode)
        signature = signature_of(self._reference, inputs, shared)
        self._pair, self._production = pair, runnable(pair.production())
        if self._production.mesh and (options.device != "cpu" or options.references or not isinstance(pair, FilePair)):
            raise LoadError("a mesh runs from two files, on the CPU, and without --references")
        self._signature = paired(self._reference, inputs, self._production, signature)
        self._signature.loss_only = "loss" in (self._form_of(self._reference), self._form_of(self._production))
        self._result = RunResult(options.device, options.within)
        if gpu is not None:
            self._result.notes.append("code that was written for a GPU ran with the CPU's kernels")

    def _form_of(self, program: Program) -> str:
        with program.environment():
            return program.build(self._options.evaluation_mode).form

    def _runner(self, program: Program, in_float64: bool = False, compiles: bool = False) -> Runner:
        return Runner(program, self._signature, in_float64, torch.device(self._options.device), compiles)

    def _run(self, runner: Runner) -> Run:
        report(f"running {'production' if runner.program is self._production else 'the reference'}")
        return runner.run([self._examples.__getitem__], _SEED)

    def result(self) -> RunResult:
        if self._options.references:
            self._test_references()
        else:
            self._compare_bits()
        return self._result

    def _test_references(self) -> None:
        log, failure = CallLog(), None
        for program in (self._reference, self._production):
            try:
                with log.kept():
                    self._run(self._runner(program))
            except ProgramError as error:  # perhaps because of a reference that lies
                failure = failure or error
        with self._production.environment():
            tests = self._result.references = tests_of(log, self._options.within or USUAL_FACTOR)
        if failure is not None and not any(test.problem for test in tests):
            raise failure

    def _compare_bits(self) -> None:
        result, runner = self._result, self._runner(self._production, compiles=True)
        expected, actual = self._run(self._runner(self._reference, compiles=True)), self._run(runner)
        result.problems = list(outline_differences(expected.outcome, actual.outcome).values())
        if result.problems:
            return
        runner.add_finals(expected, actual)
        if not torch.equal(expected.results[GENERATOR], actual.results[GENERATOR]):
            result.problems.append("the random generator ends in another state")
        if self._production.mesh is not None:
            self._take_from_gloo(actual)
        for name, wanted in _compared(expected, actual).items():
            given = actual.results[name]
            entry = Measurement(name, wanted.dtype, wanted.numel(), unequal_elements(wanted, given.to(wanted.dtype)))
            entry.ulps = ulps_between(wanted, given.to(wanted.dtype)) if entry.unequal else 0
            result.measurements.append(entry)
        if unequal := [entry for entry in result.measurements if entry.unequal]:
            self._measure_errors(unequal, expected, actual)
            if self._production.mesh is None:
                self._find_departures(unequal)

    def _take_from_gloo(self, actual: Run) -> None:
        """The threads have shown what there is, and processes give the bits."""
        pair, mesh = self._pair, self._production.mesh
        assert isinstance(pair, FilePair) and mesh is not None
        report("running a process for each rank")
        with self._production.environment():
            is_explicit = self._production.build(self._options.evaluation_mode).has_a_backward_of_its_own
        sources = Sources(pair.paths["reference"], pair.paths["production"], pair.settings.by_file, mesh, is_explicit)
        explicit = ["reference"] if self._form_of(self._reference) == "explicit" else []
        real = results_on_gloo(sources, self._signature, explicit, self._examples, _SEED)
        actual.results |= {name: real[name] for name in actual.results if name != GENERATOR}
        self._result.notes.append(f"{mesh.size} processes ran on gloo, which may add in another order than NCCL")

    def _measure_errors(self, entries: list[Measurement], expected: Run, actual: Run) -> None:
        draws = SharedDraws()
        try:
            with draws:
                self._run(self._runner(self._reference))
            with draws.replay():
                truth = self._run(self._runner(self._reference, in_float64=True))
        except ProgramError as error:
            self._result.notes.append(f"there are no errors against float64, since in float64 {error.cause}")
            return
        truths = truth.results | self._runner(self._production, in_float64=True).expected_finals(truth)
        for entry in entries:
            wanted, given = (run.results[entry.name] for run in (expected, actual))
            if truths[entry.name].shape == wanted.shape:
                entry.errors = largest_error(wanted, truths[entry.name]), largest_error(given, truths[entry.name])

    def _find_departures(self, entries: list[Measurement]) -> None:
        logs = Log(), Log()
        with contextlib.suppress(ProgramError):  # the measurements stand without a line
            for program, log in zip((self._reference, self._production), logs):
                with log.kept():
                    run = self._run(self._runner(program))
            tensors = run.outcome.returned | {final_name(name): t for name, t in run.outcome.given.items()}
            for entry in entries:
                found = (source.get(entry.name) for source in (run.results, tensors))
                with private.outside_modes():
                    departures = (departure_of(t, logs[1], logs[0]) for t in found if isinstance(t, torch.Tensor))
                    entry.departure = next(filter(None, departures), None)


def _compared(expected: Run, actual: Run) -> dict[str, torch.Tensor]:
    """All results, but final values only where either side changed them."""
    unchanged = {
        final_name(name)
        for name, initial in actual.outcome.initials.items()
        if not unequal_elements(initial, actual.outcome.finals[name].to(initial.dtype))
    }
    return {
        name: value
        for name, value in expected.results.items()
        if name != GENERATOR and (name not in unchanged or unequal_elements(value, actual.results[name]))
    }
