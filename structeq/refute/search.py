"""The search for a counterexample: on the graphs where there are any, and then on the programs' own code."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from structeq.core.eager import Runner
from structeq.core.evaluate import elements_in
from structeq.core.findings import Case, Counterexample, Gap
from structeq.core.graph import Opaque, Variable
from structeq.core.precision import CONSTANT_SLACK, RESULT_SLACK, Noise
from structeq.core.program import Program
from structeq.core.progress import tracked
from structeq.core.settings import preserved_settings
from structeq.core.step import Layout, Signature
from structeq.errors import ProgramError
from structeq.refute.executors import (
    Executor,
    ProductionRaised,
    attempt,
    on_graphs,
    on_programs,
)
from structeq.refute.footprint import MAX_ELEMENTS, can_evaluate, fits
from structeq.refute.gaps import QUICK, THOROUGH, Runs, gross_gaps, real_gaps, shown_natively
from structeq.refute.samples import EXAMPLES, GRID, POLES, RANDOM, Examples, Recipe, Sample, recipes, thresholds_in
from structeq.refute.shrinking import shrunk

_CHECKED_ELEMENTS = 1 << 23
_MAX_TRIALS = 240
_MAX_REPLAYS = 12
_WORK = 1 << 31  # for one search, in elements
_OVERHEAD = 1 << 13  # of one node, in elements


@dataclass
class SearchResult:
    counterexample: Counterexample | None = None
    trials: int = 0  # inputs on which both programs were compared
    too_large: bool = False
    unconfirmed: bool = False  # the graphs differed on an input where the programs' own code did not
    waived_kinks: bool = False


@dataclass(frozen=True)
class _Plan:
    execute: Executor
    is_eager: bool  # whether `execute` runs the programs' own code
    has_kernels: bool  # which may not run in float64
    noisy_runs: int = THOROUGH
    layout: Layout = "contiguous"
    calls: int = 1
    slack: float = RESULT_SLACK

    def gaps(self, samples: Sequence[Sample]) -> list[Gap] | None:
        """None for an input outside the domain."""
        runs, on_grid = self.execute(samples), bool(samples[-1].recipe.grid)

        def disturbed(number: int) -> Runs | None:
            reference, production = (Noise(2 * number + side, self.slack, on_grid) for side in (0, 1))
            try:
                return self.execute(samples, (reference, production))
            except ProductionRaised:
                return None

        return None if runs is None else real_gaps(runs, disturbed, on_grid, self.noisy_runs)


class Search:
    def __init__(
        self, reference: Program, production: Program, signature: Signature, ignore_kinks: bool, runs_here: bool
    ) -> None:
        self._signature, self._ignore_kinks, self._runs_here = signature, ignore_kinks, runs_here
        self._exact = (Runner(reference, signature, in_float64=True), Runner(production, signature, in_float64=True))
        self._native = (Runner(reference, signature, in_float64=False), Runner(production, signature, in_float64=False))
        self._examples = Examples()
        self._size = sum(variable.meta.numel for variable in signature.variables)

    @functools.cached_property
    def can_run(self) -> bool:
        """For programs that have no graph."""
        return self._runs_here and self._size <= MAX_ELEMENTS >> 4 and fits(self.run_examples)

    def run_examples(self) -> Runs:
        """Both programs on the example inputs, in their own dtypes. Raises what they raise."""
        sample = Sample(EXAMPLES, 1, self._examples)
        reference, production = (runner.run([sample.__getitem__], sample.seed) for runner in self._native)
        return reference, production

    def contradicts_proof(self, case: Case) -> bool:
        """Evaluate two graphs that were proved equal once, if that is quick."""
        if not _is_quick(case):
            return False
        try:
            with warnings.catch_warnings(action="ignore"):
                return bool(_Plan(on_graphs(case), False, False).gaps([Sample(RANDOM, 0, self._examples)]))
        except ProductionRaised:
            return False

    def at_poles(self, case: Case) -> SearchResult:
        """Try zeros, of which a proof says nothing where the reference divides by them."""
        if not _is_quick(case):
            return SearchResult()
        return self._search(_Plan(on_graphs(case), False, False, layout=case.layout), POLES, len(POLES))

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
        plan = _Plan(on_graphs(case), False, has_kernels, THOROUGH if trials > _MAX_TRIALS else QUICK, case.layout)
        found = self._search(plan, recipes(thresholds), trials)
        if found.counterexample is None and self._runs_here and any(graph.path_count > 1 for graph in graphs):
            return self.in_programs(1, has_kernels, thresholds)  # a graph computes every path, and one may raise
        return found

    def in_programs(
        self,
        calls: int = 1,
        has_kernels: bool = True,
        thresholds: Sequence[float] = (),
        trials: int = 96,
        layout: Layout = "contiguous",
    ) -> SearchResult:
        """For programs with no graph, and for hidden state. Their tables and kernels may round to float32."""
        if not self.can_run:
            return SearchResult(too_large=self._runs_here)
        plan = _Plan(on_programs(self._exact, layout), True, has_kernels, THOROUGH, layout, calls, CONSTANT_SLACK)
        return self._search(plan, recipes(thresholds), min(trials, _WORK // (256 * self._size + 1)))

    def _search(self, plan: _Plan, candidates: Iterable[Recipe], trials: int) -> SearchResult:
        result, replays = SearchResult(), 0
        trials = min(max(trials, 3), _MAX_TRIALS)
        chosen = enumerate(itertools.islice(candidates, trials))
        with warnings.catch_warnings(action="ignore"):
            for trial, recipe in tracked("searching for a counterexample", chosen, trials):
                samples = [Sample(recipe, trial + 1000 * call, self._examples) for call in range(plan.calls)]
                try:
                    gaps = plan.gaps(samples)
                except ProductionRaised:
                    gaps = []
                else:
                    result.trials += gaps is not None
                    if not gaps:
                        continue
                at_kink = bool(gaps) and _is_at_kink(plan, samples)
                if at_kink and self._ignore_kinks:
                    result.waived_kinks = True
                    continue
                if found := self._replay(plan, samples, gaps):
                    return dataclasses.replace(result, counterexample=dataclasses.replace(found, at_kink=at_kink))
                result.unconfirmed |= bool(gaps) and not plan.is_eager
                if (replays := replays + 1) >= _MAX_REPLAYS:
                    break
        return result

    def _replay(self, plan: _Plan, samples: Sequence[Sample], gaps: list[Gap]) -> Counterexample | None:
        """Confirm a difference on the programs' own code. With no gaps, production raised in float64."""
        last, variables = samples[-1], [*self._signature.variables, *self._signature.cotangents.values()]

        def found(gaps: list[Gap], replayed: bool = True, error: ProgramError | None = None) -> Counterexample:
            calls = [{variable: sample[variable] for variable in [*variables, *sample]} for sample in samples]
            return Counterexample(last.recipe.description, calls, last.seed, plan.layout, gaps, error, replayed)

        if not self._runs_here:
            return found(gaps, replayed=False) if gaps and not plan.has_kernels else None
        confirmed: list[Gap] | None = gaps
        if gaps and not plan.is_eager:
            exact = dataclasses.replace(plan, execute=on_programs(self._exact, plan.layout), noisy_runs=QUICK)
            try:
                confirmed = exact.gaps(samples)
            except ProductionRaised:
                confirmed = None
        if confirmed and not plan.has_kernels:
            return found(confirmed)
        on_graphs_only = found(gaps, replayed=False) if gaps and confirmed is None and not plan.has_kernels else None
        try:
            native = on_programs(self._native, plan.layout)(samples)
        except ProductionRaised as raised:
            error = raised.__cause__
            is_real = not gaps and isinstance(error, ProgramError) and attempt(lambda: self.run_examples()[0])
            if is_real and isinstance(error, ProgramError):
                return dataclasses.replace(found([], error=error), is_native=True)
            return on_graphs_only
        if native is None:
            return on_graphs_only
        if shown := shown_natively(confirmed or gaps, native):
            return dataclasses.replace(found(shown), is_native=True)
        if plan.has_kernels and last.recipe.scale == 1 and not last.recipe.grid:
            truth = attempt(lambda: self._exact[0].run([s.__getitem__ for s in samples], last.seed, plan.layout))
            if truth is not None and (gross := gross_gaps(truth, native)):
                return dataclasses.replace(found(gross), is_native=True)
        return None


def simplified(case: Case, found: Counterexample) -> Counterexample:
    """The counterexample with simpler values, where the graphs are enough to judge them by."""
    if not found.gaps or found.is_native or not _is_quick(case):
        return found
    plan, nodes = (
        _Plan(on_graphs(case), False, False, QUICK, case.layout),
        [*case.reference.nodes, *case.production.nodes],
    )

    def gaps_on(values: dict[Variable, torch.Tensor]) -> list[Gap]:
        sample = Sample(GRID if found.at_kink else RANDOM, found.seed, Examples())
        sample.update(values)
        try:
            return plan.gaps([sample]) or []
        except ProductionRaised:
            return []

    with preserved_settings(), warnings.catch_warnings(action="ignore"):
        return shrunk(found, gaps_on, min(_WORK // (elements_in(nodes) + _OVERHEAD * len(nodes)) // 4, _MAX_TRIALS))


def _is_quick(case: Case) -> bool:
    graphs = (case.reference, case.production)
    has_kernels = any(isinstance(node.op, Opaque) for graph in graphs for node in graph.nodes)
    return case.calls == 1 and not has_kernels and can_evaluate(*graphs, limit=_CHECKED_ELEMENTS)


def _is_at_kink(plan: _Plan, samples: Sequence[Sample]) -> bool:
    """Whether the difference goes away when the input moves a little, whichever way."""
    recipe, quick = samples[-1].recipe, dataclasses.replace(plan, noisy_runs=QUICK)
    if not recipe.grid and (recipe.planted is None or not recipe.for_floats) and not recipe.uses_examples:
        return False
    try:
        moved = ([dataclasses.replace(s, jitter=jitter) for s in samples] for jitter in (1e-3, -1e-3, 1e-7, -1e-7))
        return not any(map(quick.gaps, moved))
    except ProductionRaised:
        return False
