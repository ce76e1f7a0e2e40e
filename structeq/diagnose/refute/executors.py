"""Two ways to get both sides' results on one input: evaluating their graphs, and running their code."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from structeq.diagnose.refute.gaps import Runs, is_in_domain
from structeq.diagnose.refute.samples import Sample
from structeq.errors import StructeqError
from structeq.ir.evaluate import evaluate
from structeq.ir.findings import Case
from structeq.ir.graph import Graph, Meta, Node, Opaque, Table
from structeq.ir.precision import RESULT_SLACK, Float64, Noise, Unwidened, widened
from structeq.ir.ways import Way
from structeq.programs.eager import Run, Runner
from structeq.runtime import private


class ProductionRaised(Exception):
    """Production raised on an input that the reference handles. The cause is what it raised."""


class Executor(Protocol):
    def __call__(self, samples: Sequence[Sample], noise: tuple[Noise, Noise] | None = None) -> Runs | None:
        """One call for each sample. None where the reference raises or gives NaN, which is outside the domain."""


def on_graphs(case: Case, rounds_constants: bool = False) -> Executor:
    graphs = (case.reference, case.production)
    tables = (node for graph in graphs for node in graph.nodes if isinstance(node.op, Table))
    has_tables = any(node.meta.dtype.is_floating_point and node.meta.numel > 1 for node in tables)

    def execute(samples: Sequence[Sample], noise: tuple[Noise, Noise] | None = None) -> Runs | None:
        (sample,), jobs = samples, zip(graphs, noise or (None, None))
        return _both(
            *(functools.partial(run_graph, g, sample, nudge, has_tables, rounds_constants) for g, nudge in jobs)
        )

    return execute


def on_graphs_natively(case: Case) -> Executor:
    def execute(samples: Sequence[Sample], noise: tuple[Noise, Noise] | None = None) -> Runs | None:
        graphs = (case.reference, case.production)
        return _both(*(functools.partial(run_graph_natively, graph, samples[-1]) for graph in graphs))

    return execute


def on_programs(runners: tuple[Runner, Runner], way: Way) -> Executor:
    def execute(samples: Sequence[Sample], noise: tuple[Noise, Noise] | None = None) -> Runs | None:
        calls, seed = [sample.__getitem__ for sample in samples], samples[-1].seed
        jobs = zip(runners, noise or (None, None))
        runs = _both(*(functools.partial(runner.run, calls, seed, way, nudge) for runner, nudge in jobs))
        if runs is not None:
            runners[1].add_finals(*runs, way)
        return runs

    return execute


def precision_of(*graphs: Graph) -> float:
    """That of the narrowest type to which the graphs round."""
    dtypes = {node.meta.dtype for graph in graphs for node in graph.nodes if isinstance(node.meta, Meta)}
    return max((torch.finfo(dtype).eps for dtype in dtypes if widened(dtype) != dtype), default=0.0)


def run_graph_natively(graph: Graph, sample: Sample) -> Run:
    values = {variable: sample[variable].to(variable.meta.dtype) for variable in graph.variables}
    with Unwidened():
        return _checked(graph, evaluate([*graph.results.values(), *graph.requirements], values, sample.seed))


def run_graph(
    graph: Graph, sample: Sample, noise: Noise | None, rounds_tables: bool, rounds_constants: bool = False
) -> Run:
    """Evaluate in float64. With `rounds_tables`, the noise covers tables that were computed in their own dtype.

    With `rounds_constants`, a constant of 16 bits has the value that it really has.
    """

    def disturb(node: Node, value: Any) -> Any:
        source = node.inputs[0] if node.op is operator.getitem else node
        is_table = rounds_tables and not node.varies and not node.is_view
        is_float = isinstance(value, torch.Tensor) and value.is_floating_point() and value.dtype.itemsize > 1
        if rounds_constants and is_float and not node.varies and node.meta.dtype.itemsize == 2:
            with private.outside_modes():
                return value.to(node.meta.dtype).double()
        if noise is None or not is_float or not (is_table or isinstance(source.op, Table | Opaque)):
            return value
        slack = max(2 * torch.finfo(node.meta.dtype).eps, RESULT_SLACK)
        with mode.undisturbed():
            return torch.where(value.double() * 4 % 1 == 0, value, noise.tensor(value.double(), slack, False))

    with Float64(noise) as mode:
        computed = evaluate([*graph.results.values(), *graph.requirements], sample, sample.seed, adjust=disturb)
    return dataclasses.replace(_checked(graph, computed), precision=mode)


def _checked(graph: Graph, computed: list[Any]) -> Run:
    if not all(bool(holds) for holds in computed[len(graph.results) :]):
        raise AssertionError("an assertion of the program fails")
    return Run(dict(zip(graph.results, computed)))


def attempt(job: Callable[[], Run]) -> Run | None:
    try:
        return job()
    except Exception:  # the user's code may raise anything
        return None


def _both(reference: Callable[[], Run], production: Callable[[], Run]) -> Runs | None:
    expected = attempt(reference)
    if expected is None or not is_in_domain(expected):
        return None
    try:
        return expected, production()
    except (StructeqError, RuntimeError, IndexError, AssertionError, ValueError, TypeError) as error:
        raise ProductionRaised from error
