"""Giving both programs' graphs the same results, with the final values in production's layout."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable

from structeq.ir.globs import matches_any
from structeq.ir.graph import Graph, Node, Variable, ancestors
from structeq.ir.ways import FINAL
from structeq.programs.program import Hooks
from structeq.programs.signature import Signature, final_name
from structeq.tracing.recorder import Recorder
from structeq.tracing.trace import Trace
from structeq.tracing.world import zeros

Nodes = dict[str, Node]


def add_missing_gradients(traces: tuple[Trace, Trace], trained: Iterable[str]) -> None:
    """That of a fixed tensor is zero where a program leaves it out."""
    calls = [call for trace in traces for call in trace.every_call]
    for name in (f"{name}.grad" for name in trained):
        given = [call.graph.results[name] for call in calls if name in call.graph.results]
        for call in calls:
            if given and name not in call.graph.results:
                results = call.graph.results | {name: zeros(given[0].meta)}
                call.graph = dataclasses.replace(call.graph, results=results)


def add_finals(
    traces: tuple[Trace, Trace],
    signature: Signature,
    hooks: Hooks,
    recorder: Recorder,
    leaf: Callable[[Variable], Node],
    converted: Callable[[Nodes, Nodes], Nodes],
) -> None:
    """`converted` takes the reference's final values, and gives those that production's tensors should have."""
    reference, production = traces
    initials = {name: recorder.read(tensor) for name, tensor in production.outcome.initials.items()}
    written = {leaf(signature.named_variables[name]) for name in reference.changed}
    sources = {name: set(ancestors([node])) for name, node in initials.items()} if written else {}
    affected = {name: initials[name] for name in sources if written & sources[name]}
    overwritten = [name for name in production.changed if not matches_any(name, hooks.donated)]
    compared = [name for name in initials if name in affected or name in overwritten]
    lost = {v.name: leaf(v) for v in signature.variables if leaf(v) in written.difference(*sources.values())}

    for call in production.every_call:
        own = _split_off_finals(call.graph)
        call.graph = _with_finals(call.graph, {name: own.get(name, initials[name]) for name in compared} | lost)
    for call in reference.every_call:
        own = _split_off_finals(call.graph)
        finals = {name: initials[name] for name in compared} | {name: own.get(name, lost[name]) for name in lost}
        if affected:
            given = {name: recorder.read(tensor) for name, tensor in reference.outcome.initials.items()}
            finals |= converted({name: own.get(name, node) for name, node in given.items()}, affected)
        call.graph = _with_finals(call.graph, finals)


def _split_off_finals(graph: Graph) -> Nodes:
    return {name.removesuffix(FINAL): node for name, node in graph.results.items() if name.endswith(FINAL)}


def _with_finals(graph: Graph, finals: Nodes) -> Graph:
    results = {name: node for name, node in graph.results.items() if not name.endswith(FINAL)}
    return dataclasses.replace(graph, results=results | {final_name(name): node for name, node in finals.items()})
