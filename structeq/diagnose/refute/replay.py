"""Holding the real programs against their own graphs, in their own dtypes.

A proof is about graphs. If a program does not do what its graph says, the proof says nothing about it.
"""

from __future__ import annotations

import functools
import warnings
from typing import Literal, NamedTuple

import torch

from structeq.diagnose.refute.executors import attempt, precision_of, run_graph, run_graph_natively
from structeq.diagnose.refute.gaps import is_in_domain
from structeq.diagnose.refute.samples import EXAMPLES, Examples, Recipe, Sample
from structeq.errors import NotReplayable, ProgramError, StructeqError, is_lacking_on_the_cpu
from structeq.ir.findings import Case
from structeq.ir.graph import GENERATOR, Draw, Graph
from structeq.programs.eager import Run, Runner
from structeq.programs.program import Program, Role
from structeq.programs.signature import Signature

_RANDOM = Recipe("random values", keeps_integers=True)
_CONFIRMATIONS = 2  # on other inputs, since a tie may fall either way on one


class Departure(NamedTuple):
    role: Role
    case: Case
    result: str = ""  # that is not what the graph gives
    error: ProgramError | None = None  # that production raises instead


class Replayer:
    def __init__(self, programs: tuple[Program, Program], signature: Signature) -> None:
        self._runners = [Runner(program, signature, in_float64=False, interprets=True) for program in programs]
        self._examples = Examples()

    def hold(self, case: Case) -> Departure | None:
        """Call both programs in the case's way. Raises `NotReplayable` where that shows nothing."""
        if any(isinstance(node.op, Draw) and not node.varies for graph in _graphs(case) for node in graph.nodes):
            raise NotReplayable("a constructor draws a fixed tensor at random")
        with warnings.catch_warnings(action="ignore"):
            for recipe in (_RANDOM, EXAMPLES):
                departure = self._departure(case, recipe, seed=0)
                if departure is None:
                    return None
                if isinstance(departure, Departure):
                    others = (self._departure(case, _RANDOM, seed + 1) for seed in range(_CONFIRMATIONS))
                    return departure if all(others) else None
        raise NotReplayable("the reference raises or gives NaN on the inputs tried")

    def _departure(self, case: Case, recipe: Recipe, seed: int) -> Departure | Literal["outside the domain"] | None:
        samples = [Sample(recipe, seed + 1000 * call, self._examples) for call in range(case.calls)][::-1]
        calls, sample = [sample.__getitem__ for sample in samples], samples[-1]
        reference, production = (
            functools.partial(runner.run, calls, sample.seed, case.way) for runner in self._runners
        )
        try:
            expected = reference()
        except NotReplayable:
            raise
        except StructeqError as error:
            _check_it_could_run(error)
            return "outside the domain"
        if not is_in_domain(expected):
            return "outside the domain"
        try:
            actual = production()
        except ProgramError as error:
            _check_it_could_run(error)
            return Departure("production", case, error=error)
        except StructeqError as error:
            raise NotReplayable(error.cause) from error
        self._runners[1].add_finals(expected, actual, case.way)
        for runner, run, graph in zip(self._runners, (expected, actual), _graphs(case)):
            if result := _departing_result(run, graph, sample, case.way.accumulates):
                return Departure(runner.program.role, case, result)
        return None


def _graphs(case: Case) -> tuple[Graph, Graph]:
    return case.reference, case.production


def _check_it_could_run(error: StructeqError) -> None:
    if error.__cause__ is not None and is_lacking_on_the_cpu(error.__cause__):
        raise NotReplayable(error.cause.partition("\n")[0]) from error


def _departing_result(run: Run, graph: Graph, sample: Sample, accumulates: bool) -> str | None:
    claimed = attempt(lambda: run_graph_natively(graph, sample))
    if claimed is None:
        raise NotReplayable("a graph cannot be evaluated here in its own dtypes")
    in_float64 = functools.cache(lambda: attempt(lambda: run_graph(graph, sample, None, False)))
    for name in (name for name in claimed.results if name in run.results and name != GENERATOR):
        real, wanted = run.results[name].detach(), claimed.results[name]
        if real.shape != wanted.shape:
            return name
        if not real.numel():
            continue
        scale = _largest(wanted) + 4 * (accumulates and name.endswith(".grad"))
        excess = _distance(real, wanted) - max(1e-3, 8 * precision_of(graph)) * scale
        if excess > 0:  # a result that is a mere residue of rounding is far from its own value in float64 too
            exact = in_float64()
            truth = wanted if exact is None or exact.results[name].shape != wanted.shape else exact.results[name]
            if excess > 16 * min(_distance(wanted, truth), scale):
                return name
    return None


def _wide(value: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(value.to(torch.complex128).resolve_conj()) if value.is_complex() else value.double()


def _largest(value: torch.Tensor) -> float:
    is_exact = not (value.is_floating_point() or value.is_complex())
    return 0.0 if is_exact else float(_wide(value).nan_to_num(0, 0, 0).abs().max())


def _distance(value: torch.Tensor, model: torch.Tensor) -> float:
    """Where the model overflows, another order of terms may not."""
    value, model = _wide(value), _wide(model)
    return float((value - model).abs().nan_to_num(torch.inf).where(model.isfinite(), 0).max())
