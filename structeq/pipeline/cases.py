"""The pairs of graphs that a proof must cover: one for each way of calling the programs that gives other graphs."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

from structeq.ir.findings import Case
from structeq.ir.graph import Graph
from structeq.ir.numbering import Numbering
from structeq.ir.ways import ORDINARY, Way
from structeq.pipeline.capturing import Capture
from structeq.pipeline.proving import are_isomorphic
from structeq.tracing import Trace, Variant

_MAX_TRIED = 3  # earlier cases, for one that differs from them only in how its kernels are tuned


def first_case(capture: Capture) -> Case:
    assert capture.traces is not None
    reference, production = capture.traces
    return Case(reference.graph, production.graph, history=production.history)


def paired_calls(capture: Capture) -> Iterator[tuple[Trace | Variant, Trace | Variant, Way]]:
    """The reference's and production's other calls, with the way in which both were made.

    A program that was not traced in some way does in it what it ordinarily does.
    """
    assert capture.traces is not None
    reference, production = capture.traces
    for own in production.variants:
        if own.way.calls == 1:
            alike = (theirs for theirs in reference.variants if theirs.way == own.way.without_choice != ORDINARY)
            yield next(alike, reference), own, own.way
    ways = (variant.way for trace in capture.traces for variant in trace.variants)
    for way in dict.fromkeys(way for way in ways if way.calls > 1):
        for theirs, own_call in itertools.product(_calls_in(way.without_choice, reference), _calls_in(way, production)):
            yield theirs, own_call, way


def _calls_in(way: Way, trace: Trace) -> list[Trace | Variant]:
    calls = ([call for call in trace.every_call if call.way == own] for own in (way, way.as_a_first_call, ORDINARY))
    return next(filter(None, calls))


def other_cases(capture: Capture) -> list[Case]:
    """Without those that the first case settles, since both programs do in them what they ordinarily do."""
    numbering, cases = Numbering(), list[Case]()

    def is_usual(graph: Graph, usual: Graph) -> bool:
        if numbering.does_the_same(graph, usual):
            return True
        return graph.results.keys() == usual.results.keys() and are_isomorphic(graph, usual)

    for theirs, own, way in paired_calls(capture):
        usual = usual_case(capture, way)
        reference = usual.reference if isinstance(theirs, Trace) else _restricted(theirs.graph, way)
        production = _restricted(own.graph, way)
        settled = [usual, *(case for case in cases if way.choice and case.way.without_choice == way.without_choice)]
        if not any(
            is_usual(reference, case.reference) and is_usual(production, case.production)
            for case in settled[:_MAX_TRIED]
        ):
            cases.append(Case(reference, production, way.description, way, own.history))
    return cases


def usual_case(capture: Capture, way: Way) -> Case:
    """What the ordinary call's graphs say about this way of calling."""
    assert capture.traces is not None
    narrowed = (capture.tracer.world.narrowed(trace.graph, capture.signature, way) for trace in capture.traces)
    reference, production = (_restricted(graph, way) for graph in narrowed)
    return Case(reference, production, way.description, way)


def _restricted(graph: Graph, way: Way) -> Graph:
    results = {name: node for name, node in graph.results.items() if way.compares(name)}
    return graph if len(results) == len(graph.results) else dataclasses.replace(graph, results=results)
