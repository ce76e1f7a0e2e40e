"""The search for a counterexample: on the graphs where there are any, and then on the programs' own code."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch

from structeq.diagnose.refute.confirming import RealPrograms
from structeq.diagnose.refute.executors import ProductionRaised, on_programs
from structeq.diagnose.refute.footprint import MAX_ELEMENTS, can_evaluate, fits
from structeq.diagnose.refute.gaps import QUICK, THOROUGH, Runs
from structeq.diagnose.refute.packings import rises
from structeq.diagnose.refute.plans import Plan
from structeq.diagnose.refute.samples import (
    EXAMPLES,
    GRID,
    POLES,
    RANDOM,
    ROUTINGS,
    Examples,
    Recipe,
    Sample,
    apt_for,
    recipes,
    thresholds_in,
)
from structeq.diagnose.refute.simplifying import shrunk
from structeq.ir.evaluate import elements_in
from structeq.ir.findings import Case, Counterexample, Gap
from structeq.ir.graph import Opaque, Variable, presumed
from structeq.ir.precision import CONSTANT_SLACK
from structeq.ir.ways import ORDINARY, Way
from structeq.runtime.progress import tracked
from structeq.runtime.settings import preserved_settings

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
    unconfirmed: bool = False  # they differed in float64, on an input where their own code did not
    waived_kinks: bool = False
    is_coarse: bool = False  # they were run in their own dtypes alone


class Search:
    def __init__(self, programs: RealPrograms, ignore_kinks: bool) -> None:
        self._programs, self._ignore_kinks, self._examples = programs, ignore_kinks, programs.examples
        self._contradicted: dict[Case, bool] = {}
        self._searched: dict[Case, SearchResult] = {}
        self._size = sum(variable.meta.numel for variable in programs.signature.variables)

    @functools.cached_property
    def can_run(self) -> bool:
        """For programs that have no graph."""
        return self._programs.run_in_float64 and self._size <= MAX_ELEMENTS >> 4 and fits(self.run_examples)

    def run_examples(self) -> Runs:
        """Both programs on the example inputs, in their own dtypes. Raises what they raise."""
        return self._programs.run_examples()

    def contradicts_proof(self, case: Case) -> bool:
        """Evaluate two graphs that were proved equal once, if that is quick."""
        if case not in self._contradicted:
            self._contradicted[case] = False
            with contextlib.suppress(ProductionRaised), warnings.catch_warnings(action="ignore"):
                sample = Sample(RANDOM, 0, self._examples)
                self._contradicted[case] = _is_quick(case) and bool(Plan.for_graphs(case).gaps([sample]))
        return self._contradicted[case]

    def is_refuted(self, case: Case) -> bool:
        """By a search that is begun only if one random input shows a gap."""
        return self.contradicts_proof(case) and self.in_graphs(case).counterexample is not None

    def at_poles(self, case: Case) -> SearchResult:
        """Try zeros, of which a proof says nothing where the reference divides by them."""
        return self._search(Plan.for_graphs(case), POLES, len(POLES)) if _is_quick(case) else SearchResult()

    def in_graphs(self, case: Case) -> SearchResult:
        if case not in self._searched:
            self._searched[case] = self._in_graphs(case)
        return self._searched[case]

    def _in_graphs(self, case: Case) -> SearchResult:
        graphs = (case.reference, case.production)
        if not can_evaluate(*graphs):
            return SearchResult(too_large=True)
        nodes = [node for graph in graphs for node in graph.nodes]
        trials = _WORK // (elements_in(nodes) + _OVERHEAD * len(nodes))
        thresholds = thresholds_in(nodes)
        plan = Plan.for_graphs(case, THOROUGH if trials > _MAX_TRIALS else QUICK)
        if case.calls > 1:
            found = self.by_running(case.way, min(trials, 24), plan.has_kernels, thresholds)
            return found if found.counterexample else self.over_many_calls(case.way)
        found = self._search(plan, recipes(thresholds), trials)
        has_paths = self._programs.run_in_float64 and any(graph.path_count > 1 for graph in graphs)
        if found.counterexample is None and (has_paths or any(node.op is presumed for node in nodes)):
            ran = self.by_running(case.way, has_kernels=plan.has_kernels, thresholds=thresholds)  # a graph may raise
            return ran if has_paths or ran.counterexample else found
        return found

    def over_many_calls(self, way: Way = ORDINARY) -> SearchResult:
        for calls in (3, 12):
            found = self.by_running(dataclasses.replace(way, calls=calls), trials=4)
            if found.counterexample is not None:
                break
        return found

    def in_programs(self) -> SearchResult:
        """For programs with no graph."""
        return self.by_running(ORDINARY)

    def by_running(
        self, way: Way, trials: int = 96, has_kernels: bool = True, thresholds: Sequence[float] = ()
    ) -> SearchResult:
        """On the programs' own code. Their tables and kernels may round to float32."""
        if self._programs.run_natively_only and self._size <= _CHECKED_ELEMENTS:
            return self._for_gross_differences(way, trials)
        if not self.can_run:
            return SearchResult(too_large=self._programs.run_in_float64)
        plan = Plan(on_programs(self._programs.exact, way), has_kernels, THOROUGH, way, None, CONSTANT_SLACK)
        return self._search(plan, recipes(thresholds), min(trials, _WORK // (256 * self._size + 1)))

    def _for_gross_differences(self, way: Way, trials: int) -> SearchResult:
        """Offsets stay in order, since nothing tells what else the programs are meant for."""
        has_offsets = any(rises(self._examples[variable]) for variable in self._programs.signature.variables)
        chosen = [
            dataclasses.replace(RANDOM, keeps_integers=has_offsets),
            EXAMPLES,
            *ROUTINGS[: 4 if has_offsets else 1],
        ]
        with warnings.catch_warnings(action="ignore"):
            for trial, recipe in enumerate(chosen[:trials]):
                samples = [Sample(recipe, trial + 1000 * call, self._examples) for call in range(way.calls)]
                if found := self._programs.gross_difference(way, samples):
                    return SearchResult(found)
        return SearchResult(is_coarse=True)

    def _variables_of(self, plan: Plan) -> list[Variable]:
        graphs = () if plan.case is None else (plan.case.reference, plan.case.production)
        return [*self._programs.signature.variables, *(variable for graph in graphs for variable in graph.variables)]

    def _search(self, plan: Plan, candidates: Iterable[Recipe], trials: int) -> SearchResult:
        result, replays = SearchResult(), 0
        trials = min(max(trials, 3), _MAX_TRIALS)
        chosen = enumerate(itertools.islice(apt_for(self._variables_of(plan), candidates), trials))
        with warnings.catch_warnings(action="ignore"):
            for trial, recipe in tracked("searching for a counterexample", chosen, trials):
                samples = [Sample(recipe, trial + 1000 * call, self._examples) for call in range(plan.way.calls)]
                try:
                    gaps = plan.gaps(samples)
                except ProductionRaised:
                    gaps = []
                else:
                    result.trials += gaps is not None
                    if not gaps and not (gaps is not None and plan.has_kernels and trial == 0):
                        continue
                at_kink = bool(gaps) and _is_at_kink(plan, samples)
                if at_kink and self._ignore_kinks:
                    result.waived_kinks = True
                    continue
                if found := self._programs.confirmed(plan, samples, gaps):
                    return dataclasses.replace(result, counterexample=dataclasses.replace(found, at_kink=at_kink))
                result.unconfirmed |= bool(gaps)
                if (replays := replays + 1) >= _MAX_REPLAYS:
                    break
        return result


def on_graphs_alone(case: Case, ignore_kinks: bool) -> SearchResult:
    """For two graphs that are no programs, as a lemma's are. Nothing confirms a gap, so no verdict rests on it."""
    if not can_evaluate(case.reference, case.production):
        return SearchResult(too_large=True)
    nodes, result, examples = [*case.reference.nodes, *case.production.nodes], SearchResult(), Examples()
    plan = Plan.for_graphs(case)
    trials = min(max(_WORK // (elements_in(nodes) + _OVERHEAD * len(nodes)), 3), _MAX_TRIALS)
    chosen = enumerate(itertools.islice(recipes(thresholds_in(nodes)), trials))
    with warnings.catch_warnings(action="ignore"):
        for trial, recipe in tracked("searching for a counterexample to a lemma", chosen, trials):
            sample = Sample(recipe, trial, examples)
            try:
                gaps = plan.gaps([sample])
            except ProductionRaised:
                continue
            result.trials += gaps is not None
            if gaps and ignore_kinks and _is_at_kink(plan, [sample]):
                result.waived_kinks = True
            elif gaps:
                found = Counterexample(recipe.description, [dict(sample)], sample.seed, ORDINARY, gaps)
                return dataclasses.replace(result, counterexample=found)
    return result


def simplified(case: Case, found: Counterexample) -> Counterexample:
    """The counterexample with simpler values, where the graphs are enough to judge them by."""
    if not found.gaps or found.is_native or not _is_quick(case):
        return found
    plan, nodes = Plan.for_graphs(case, QUICK), [*case.reference.nodes, *case.production.nodes]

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


def _is_at_kink(plan: Plan, samples: Sequence[Sample]) -> bool:
    """Whether the difference goes away when the input moves a little, whichever way."""
    recipe, quick = samples[-1].recipe, dataclasses.replace(plan, noisy_runs=QUICK)
    if not recipe.grid and (recipe.planted is None or not recipe.for_floats) and not recipe.uses_examples:
        return False
    try:
        moved = ([dataclasses.replace(s, jitter=jitter) for s in samples] for jitter in (1e-3, -1e-3, 1e-7, -1e-7))
        return not any(map(quick.gaps, moved))
    except ProductionRaised:
        return False
