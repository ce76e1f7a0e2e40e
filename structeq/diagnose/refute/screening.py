"""A quick look at whether an edited production now agrees with the reference. No verdict rests on it."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from structeq.diagnose.refute.executors import attempt, run_graph
from structeq.diagnose.refute.gaps import comparable, is_in_domain
from structeq.diagnose.refute.samples import EXAMPLES, RANDOM, Examples, Sample
from structeq.ir.findings import Case, Counterexample
from structeq.ir.graph import Graph
from structeq.programs.eager import Run

_TOLERANCE = 1e-5  # constants that count as the same move values by less


class Screen:
    def __init__(self, counterexamples: Sequence[Counterexample]) -> None:
        """They may be of another capture, so their variables are known by name."""
        examples = Examples()
        self._given = [{v.name: value for v, value in found.calls[-1].items()} for found in counterexamples]
        self._samples = [Sample(RANDOM, found.seed, examples) for found in counterexamples]
        self._samples += [Sample(recipe, 7, examples) for recipe in (RANDOM, EXAMPLES)]
        self._gaps = [found.gaps for found in counterexamples]
        self._expected: dict[tuple[object, ...], Run | None] = {}

    def passes(self, case: Case) -> bool:
        """Raises what production's graph raises."""
        variables = [*case.reference.variables, *case.production.variables]
        for sample, given in zip(self._samples, self._given):
            sample.update({variable: given[variable.name] for variable in variables if variable.name in given})
        for number, sample in enumerate(self._samples):
            if expected := self._run_reference(case.reference, number):
                runs = expected, run_graph(case.production, sample, None, False)
                if not all(_are_close(*comparable(runs, name)) for name in expected.results):
                    return False
                for gap in self._gaps[number] if number < len(self._gaps) else ():
                    theirs, own = (value[gap.index].double() for value in comparable(runs, gap.result))
                    if (theirs - own).abs() > abs(gap.reference - gap.production) / 2:
                        return False
        return True

    def _run_reference(self, graph: Graph, number: int) -> Run | None:
        key = number, *graph.results.items()
        if key not in self._expected:
            run = attempt(lambda: run_graph(graph, self._samples[number], None, False))
            self._expected[key] = run if run and is_in_domain(run) else None
        return self._expected[key]


def _are_close(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    if expected.shape != actual.shape or not expected.is_floating_point() or not expected.numel():
        return torch.equal(expected, actual)
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return torch.allclose(actual, expected, rtol=_TOLERANCE, atol=_TOLERANCE * scale + 1e-12)
