"""The search for a counterexample: on the graphs where there are any, and then on the programs' own code."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from structeq.core.eager import Run, Runner
from structeq.core.evaluate import elements_in, evaluate
from structeq.core.findings import Case, Counterexample, Gap
from structeq.core.graph import Graph, Meta, Node, Opaque, Table, Variable
from structeq.core.precision import CONSTANT_SLACK, RESULT_SLACK, Float64, Noise
from structeq.core.program import Program
from structeq.core.progress import tracked
from structeq.core.step import Layout, Signature
from structeq.errors import ProgramError, StructeqError
from structeq.refute.gaps import Runs, gross_gaps, is_in_domain, real_gaps, shown_natively
from structeq.refute.samples import Examples, Sample, recipes, thresholds_in

MAX_ELEMENTS = 1 << 28
"""Graphs whose nodes hold more elements than this are not evaluated."""

_CHECKED_ELEMENTS = 1 << 23
_MAX_TRIALS = 240
_WORK = 1 << 31  # for one search, in elements
_OVERHEAD = 1 << 13  # of one node, in elements


@dataclass
class SearchResult:
    counterexample: Counterexample | None = None
    trials: int = 0  # inputs on which both programs were compared
    too_large: bool = False
    unconfirmed: bool = False  # the graphs differed on an input where the programs' own code did not
    waived_kinks: bool = False


def can_evaluate(*graphs: Graph, limit: int = MAX_ELEMENTS) -> bool:
    def size(graph: Graph) -> int:
        attention = (node for node in graph.nodes if "attention" in node.name and len(node.inputs) > 2)
        scores = sum(node.inputs[1].meta.numel * node.inputs[2].meta.shape[-2] // 16 for node in attention)
        return elements_in(graph.nodes) + scores

    return all(size(graph) <= limit for graph in graphs)


def run_graph(
    graph: Graph,
    values: dict[Variable, torch.Tensor],
    seed: int,
    noise: Noise | None = None,
    rounds_tables: bool = False,
    keep: dict[Node, Any] | None = None,
) -> Run:
    """Evaluate in float64. With `rounds_tables`, the noise covers tables that were computed in their own dtype."""

    def adjust(node: Node, value: Any) -> Any:
        source = (
            node.inputs[0]
            if node.inputs
            and isinstance(node.inputs[0].meta, tuple | list)
            and not isinstance(node.inputs[0].meta, Meta)
            else node
        )
        is_rounded = isinstance(source.op, Table | Opaque) or (
            rounds_tables and not node.varies and not getattr(node.op, "is_view", False)
        )
        if (
            noise
            and is_rounded
            and isinstance(value, torch.Tensor)
            and value.is_floating_point()
            and value.dtype.itemsize > 1
        ):
            slack = max(2 * torch.finfo(node.meta.dtype).eps, RESULT_SLACK)
            mode.noise = None
            nudged = noise.tensor(value.double(), slack, spare_exact=False)
            value, mode.noise = torch.where(value.double() * 4 % 1 == 0, value, nudged), noise
        return value

    with Float64(noise) as mode:
        computed = evaluate(
            [*graph.results.values(), *graph.requirements], values, seed, keep, adjust if noise else None
        )
    if not all(bool(holds) for holds in computed[len(graph.results) :]):
        raise AssertionError("an assertion of the program fails")
    return Run(dict(zip(graph.results, computed)), is_unreliable=mode.is_unreliable, underflowed=mode.underflowed)


class _ProductionRaised(Exception):
    pass


Execute = Callable[[Sequence[Sample], tuple[Noise, Noise] | None], Runs | None]


def _on_graphs(case: Case) -> Execute:
    graphs = (case.reference, case.production)
    tables = (node for graph in graphs for node in graph.nodes if isinstance(node.op, Table))
    has_tables = any(node.meta.dtype.is_floating_point and node.meta.numel > 1 for node in tables)

    def execute(samples: Sequence[Sample], noise: tuple[Noise, Noise] | None) -> Runs | None:
        jobs = zip(graphs, noise or (None, None))
        return _both(*(functools.partial(run_graph, g, samples[0], samples[0].seed, n, has_tables) for g, n in jobs))

    return execute


class Search:
    def __init__(self, reference: Program, production: Program, signature: Signature, ignore_kinks: bool) -> None:
        self._signature, self._ignore_kinks = signature, ignore_kinks
        self._runners = {
            in_float64: (Runner(reference, signature, in_float64), Runner(production, signature, in_float64))
            for in_float64 in (True, False)
        }
        self._examples = Examples()

    def sample(self, trial: int = 0) -> Sample:
        return Sample(next(itertools.islice(recipes([]), trial, None)), trial, self._examples)

    @property
    def can_run(self) -> bool:
        """A guess from the variables alone, for programs that have no graph."""
        return sum(variable.meta.numel for variable in self._signature.variables) <= MAX_ELEMENTS >> 4

    def run_examples(self) -> Runs:
        """Both programs on the example inputs, in their own dtypes. Raises what they raise."""
        sample = self.sample(1)
        reference, production = (runner.run([sample.__getitem__], sample.seed) for runner in self._runners[False])
        return reference, production

    def contradicts_proof(self, case: Case) -> bool:
        """Evaluate two graphs that were proved equal once, if that is quick."""
        graphs = (case.reference, case.production)
        nodes = [node for graph in graphs for node in graph.nodes]
        if not can_evaluate(*graphs, limit=_CHECKED_ELEMENTS) or any(isinstance(node.op, Opaque) for node in nodes):
            return False
        try:
            with warnings.catch_warnings(action="ignore"):
                return bool(self._gaps(_on_graphs(case), [self.sample()], RESULT_SLACK))
        except _ProductionRaised:
            return False

    def in_graphs(self, case: Case) -> SearchResult:
        graphs = (case.reference, case.production)
        if not can_evaluate(*graphs):
            return SearchResult(too_large=True)
        nodes = [node for graph in graphs for node in graph.nodes]
        trials = _WORK // (elements_in(nodes) + _OVERHEAD * len(nodes))
        thresholds = thresholds_in(nodes)
        has_kernels = any(isinstance(node.op, Opaque) for node in nodes)
        if case.calls > 1:
            return self.in_programs(case.calls, has_kernels, thresholds, min(trials, 24))
        found = self._search(_on_graphs(case), thresholds, trials, case.layout, 1, has_kernels, RESULT_SLACK)
        if found.counterexample is None and any(graph.path_count > 1 for graph in graphs):
            return self.in_programs(1, has_kernels, thresholds)  # a graph computes every path, and one may raise
        return found

    def in_programs(
        self, calls: int = 1, has_kernels: bool = True, thresholds: Sequence[float] = (), trials: int = 96
    ) -> SearchResult:
        """For programs with no graph, and for hidden state. Their tables and kernels may round to float32."""
        if not self.can_run:
            return SearchResult(too_large=True)
        size = sum(variable.meta.numel for variable in self._signature.variables)
        execute = functools.partial(self._execute, True, "contiguous")
        return self._search(
            execute,
            thresholds,
            min(trials, _WORK // (256 * size + 1)),
            "contiguous",
            calls,
            has_kernels,
            CONSTANT_SLACK,
            is_eager=True,
        )

    def _execute(
        self, in_float64: bool, layout: Layout, samples: Sequence[Sample], noise: tuple[Noise, Noise] | None = None
    ) -> Runs | None:
        runners, calls = self._runners[in_float64], [sample.__getitem__ for sample in samples]
        jobs = zip(runners, noise or (None, None))
        runs = _both(*(functools.partial(runner.run, calls, samples[-1].seed, layout, nudge) for runner, nudge in jobs))
        if runs is not None:
            runners[1].add_finals(*runs)
        return runs

    def _search(
        self,
        execute: Execute,
        thresholds: Sequence[float],
        trials: int,
        layout: Layout,
        calls: int,
        has_kernels: bool,
        slack: float,
        is_eager: bool = False,
    ) -> SearchResult:
        result, replays = SearchResult(), 0
        trials = min(max(trials, 3), _MAX_TRIALS)
        for trial, recipe in tracked("searching for a counterexample", zip(range(trials), recipes(thresholds)), trials):
            samples = [Sample(recipe, trial + 1000 * call, self._examples) for call in range(calls)]
            with warnings.catch_warnings(action="ignore"):
                try:
                    gaps = self._gaps(execute, samples, slack)
                except _ProductionRaised:
                    gaps, raised = [], True
                else:
                    raised = False
                result.trials += gaps is not None and not raised
                if not gaps and not raised:
                    continue
                at_kink = bool(gaps) and self._is_at_kink(execute, samples, slack)
                if at_kink and self._ignore_kinks:
                    result.waived_kinks = True
                    continue
                found = self._replay(samples, layout, gaps or [], has_kernels, slack, is_eager)
            if found is not None:
                found.at_kink = at_kink
                return dataclasses.replace(result, counterexample=found)
            result.unconfirmed |= bool(gaps) and not is_eager
            if (replays := replays + 1) >= 12:
                break
        return result

    def _gaps(self, execute: Execute, samples: Sequence[Sample], slack: float) -> list[Gap] | None:
        """None for an input outside the domain."""
        runs = execute(samples, None)
        if runs is None:
            return None
        on_grid = bool(samples[-1].recipe.grid)

        def disturbed(attempt: int) -> Runs | None:
            try:
                return execute(samples, (Noise(2 * attempt, slack, on_grid), Noise(2 * attempt + 1, slack, on_grid)))
            except _ProductionRaised:
                return None

        return real_gaps(runs, disturbed, on_grid)

    def _is_at_kink(self, execute: Execute, samples: Sequence[Sample], slack: float) -> bool:
        """Whether the difference goes away when the input moves a little, whichever way."""
        recipe = samples[-1].recipe
        if not recipe.grid and (recipe.planted is None or not recipe.for_floats) and not recipe.uses_examples:
            return False
        for jitter in (1e-3, -1e-3, 1e-7, -1e-7):
            try:
                if self._gaps(execute, [dataclasses.replace(sample, jitter=jitter) for sample in samples], slack):
                    return False
            except _ProductionRaised:
                return False
        return True

    def _replay(
        self,
        samples: Sequence[Sample],
        layout: Layout,
        gaps: list[Gap],
        has_kernels: bool,
        slack: float,
        is_eager: bool,
    ) -> Counterexample | None:
        """Confirm a difference on the programs' own code. With no gaps, production raised in float64."""

        def found(gaps: list[Gap], replayed: bool = True, error: str | None = None) -> Counterexample:
            last = samples[-1]
            calls = [
                {v: s[v] for v in (*self._signature.variables, *self._signature.cotangents.values())} for s in samples
            ]
            return Counterexample(last.recipe.description, calls, last.seed, layout, gaps, error, replayed)

        exact = functools.partial(self._execute, True, layout)
        confirmed: list[Gap] | None = gaps
        if gaps and not is_eager:
            try:
                confirmed = self._gaps(exact, samples, slack)
            except _ProductionRaised:
                confirmed = None
        if confirmed and not has_kernels:
            return found(confirmed)
        try:
            native = self._execute(False, layout, samples)
        except _ProductionRaised as raised:
            if gaps:
                return found(gaps, replayed=False) if confirmed is None and not has_kernels else None
            cause = raised.__cause__
            return found([], error=str(cause)) if isinstance(cause, ProgramError) and self._runs_on_examples() else None
        if native is None:
            return found(gaps, replayed=False) if gaps and confirmed is None and not has_kernels else None
        if shown := shown_natively(confirmed or gaps, native):
            return found(shown)
        if has_kernels and samples[-1].recipe.scale == 1 and not samples[-1].recipe.grid:
            truth = _attempt(
                lambda: self._runners[True][0].run([s.__getitem__ for s in samples], samples[-1].seed, layout)
            )
            if truth is not None and (gross := gross_gaps(truth, native)):
                return found(gross)
        return None

    def _runs_on_examples(self) -> bool:
        return _attempt(lambda: self.run_examples()[0]) is not None


def _attempt(job: Callable[[], Run]) -> Run | None:
    try:
        return job()
    except Exception:
        return None


def _both(reference: Callable[[], Run], production: Callable[[], Run]) -> Runs | None:
    """None where the reference raises or gives NaN: such an input is outside the domain."""
    expected = _attempt(reference)
    if expected is None or not is_in_domain(expected):
        return None
    try:
        return expected, production()
    except (StructeqError, RuntimeError, IndexError, AssertionError, ValueError, TypeError) as error:
        raise _ProductionRaised from error
