"""The forms without loops that a pair of normal graphs can be given, from the cheapest to prove."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from structeq.ir.findings import Case
from structeq.ir.graph import History
from structeq.ir.scans import unrolled
from structeq.logic import induction
from structeq.normalise import Constants, NormalGraph
from structeq.normalise.builder import Builder
from structeq.normalise.nest import Nest
from structeq.normalise.recurrences import with_one_trip
from structeq.normalise.rolling import NotRollable, rolled
from structeq.normalise.substitution import Circular, Substitution
from structeq.search import invariants
from structeq.search.partners import partners_of
from structeq.search.repeats import loops_in

_MAX_NESTING = 2  # of the Python loops that are rolled


@dataclass(frozen=True)
class Side:
    """One program's graph, as rolling and the rules of induction have left it so far."""

    original: NormalGraph
    graph: NormalGraph
    copies: tuple[Mapping[Nest, Nest], ...] = ()  # what each step made of the nodes
    is_rolled: bool = False  # so its variables and results may be stacks of the program's

    def after(self, graph: NormalGraph, substitution: Substitution) -> Side:
        return Side(self.original, graph, (*self.copies, substitution.copies), self.is_rolled)

    def with_closed_forms(self, builder: Builder, guess: induction.Guess | None) -> Side:
        """A loop around another may have one once the inner one has."""
        side = self
        with contextlib.suppress(Circular):
            while side.graph.recurrences and (solved := induction.closed_forms(side.graph, builder, guess)):
                side = side.after(*solved)
        return side

    def as_computed(self, builder: Builder) -> tuple[NormalGraph, dict[Nest, Nest]]:
        """A graph with the program's own ops, and for each of its nodes the one that was proved in its place."""
        one_trip = with_one_trip(self.original, builder)
        graph = one_trip.graph(self.original) if self.original.recurrences else self.original
        proved = {}
        for node in [*one_trip.copies, *self.original.nodes]:
            copy = node
            for copies in self.copies:
                copy = copies.get(copy, copy)
            proved[one_trip.copies.get(node, node)] = copy
        return graph, proved


Sides = tuple[Side, Side]


def without_loops(reference: NormalGraph, production: NormalGraph, constants: Constants) -> Iterator[Sides]:
    """First with Python's repeats rolled, if it has any. The graphs themselves are not among the forms."""
    builder, given = Builder(constants), (Side(reference, reference), Side(production, production))
    closed = _closed(given, builder, invariants.scaled_sum)
    if not any(side.graph.recurrences for side in closed) and (repeats := _rolled(closed, builder)):
        yield from _solved(repeats, builder)
    if reference.recurrences or production.recurrences:
        yield from _solved(given, builder)


def _closed(sides: Sides, builder: Builder, guess: induction.Guess | None) -> Sides:
    return sides[0].with_closed_forms(builder, guess), sides[1].with_closed_forms(builder, guess)


def _rolled(sides: Sides, builder: Builder) -> Sides | None:
    found = None
    with contextlib.suppress(NotRollable, Circular):
        for _ in range(_MAX_NESTING):
            graphs = [side.graph for side in found or sides]
            if not any(loops := loops_in(graphs)):
                break
            reference, production = (
                Side(side.original, own.graph, (*side.copies, own.copies), is_rolled=True)
                for side, own in zip(found or sides, rolled(builder, graphs, loops))
            )
            found = reference, production
    return found


def _solved(sides: Sides, builder: Builder) -> Iterator[Sides]:
    """Lockstep comes before guesses, as it needs none to be right."""
    lengths = set()
    for guess in (None, invariants.scaled_sum):
        closed = _closed(sides, builder, guess)
        left = tuple(len(side.graph.recurrences) for side in closed)
        if not any(left):
            yield closed
            return
        if left not in lengths:
            lengths.add(left)
            yield from in_lockstep(closed, builder)


def in_lockstep(sides: Sides, builder: Builder) -> Iterator[Sides]:
    graphs = [side.graph for side in sides]
    for partners in partners_of(*graphs):
        for hides_updates in (True, False):
            with contextlib.suppress(Circular):
                theirs, own = induction.in_lockstep(graphs, builder, partners, hides_updates)
                yield sides[0].after(*theirs), sides[1].after(*own)


def as_computed(
    sides: Sides, constants: Constants, partners: Mapping[Nest, Nest], matched: Mapping[Nest, Nest]
) -> tuple[NormalGraph, NormalGraph, dict[Nest, Nest], set[Nest]]:
    """A closed form rounds otherwise than its loop, so the numerics are read from the loop."""
    (reference, theirs), (production, own) = (side.as_computed(Builder(constants)) for side in sides)
    sources = {proved: node for node, proved in reversed(theirs.items())}
    pairs = {node: sources[partners[proved]] for node, proved in own.items() if partners.get(proved) in sources}
    return reference, production, pairs, {node for node in pairs if own[node] in matched}


def unrolled_case(case: Case) -> Case:
    history = case.history
    graphs = (case.reference, case.production)
    roots = [node for graph in graphs for node in (*graph.results.values(), *graph.requirements, *graph.hints.nodes)]
    copies: dict[Any, Any] = unrolled(
        [*roots, *history.nodes, *(node for write in history.writes for node in write[1:])]
    )
    history = History(
        [copies[node] for node in history.nodes if not isinstance(copies[node], list)],
        [write._replace(before=copies[write.before], after=copies[write.after]) for write in history.writes],
        [own._replace(given=copies[own.given], result=copies[own.result]) for own in history.reductions],
        history.suspicions,
        history.mesh,
        history.products,
    )
    reference, production = (graph.copied(copies.__getitem__) for graph in graphs)
    return Case(reference, production, case.description, case.way, history)
