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
from structeq.normalise.substitution import Circular, Substitution
from structeq.search import invariants
from structeq.search.partners import partners_of


@dataclass(frozen=True)
class Side:
    """One program's graph, as the rules of induction have left it so far."""

    original: NormalGraph
    graph: NormalGraph
    substitutions: tuple[Substitution, ...] = ()

    def after(self, graph: NormalGraph, substitution: Substitution) -> Side:
        return Side(self.original, graph, (*self.substitutions, substitution))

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
        graph, proved = one_trip.graph(self.original), {}
        for node in [*one_trip.copies, *self.original.nodes]:
            copy = node
            for substitution in self.substitutions:
                copy = substitution.copies.get(copy, copy)
            proved[one_trip.copies.get(node, node)] = copy
        return graph, proved


Sides = tuple[Side, Side]


def without_loops(reference: NormalGraph, production: NormalGraph, constants: Constants) -> Iterator[Sides]:
    """Lockstep comes before guesses, as it needs none to be right."""
    builder, lengths = Builder(constants), set()
    for guess in (None, invariants.scaled_sum):
        sides = [Side(graph, graph).with_closed_forms(builder, guess) for graph in (reference, production)]
        if (left := tuple(len(side.graph.recurrences) for side in sides)) not in lengths:
            lengths.add(left)
            yield from in_lockstep(sides[0], sides[1], builder)
        if not any(left):
            return


def in_lockstep(reference: Side, production: Side, builder: Builder) -> Iterator[Sides]:
    for partners in partners_of(reference.graph.recurrences, production.graph.recurrences):
        theirs, own, substitution = induction.in_lockstep(reference.graph, production.graph, builder, partners)
        yield Side(reference.original, theirs, reference.substitutions), production.after(own, substitution)


def as_computed(
    sides: Sides, constants: Constants, partners: Mapping[Nest, Nest], matched: Mapping[Nest, Nest]
) -> tuple[NormalGraph, NormalGraph, dict[Nest, Nest], set[Nest]]:
    """A closed form rounds otherwise than its loop, so the numerics are read from the loop."""
    (reference, theirs), (production, own) = (side.as_computed(Builder(constants)) for side in sides)
    sources = {proved: node for node, proved in theirs.items()}
    pairs = {node: sources[partners[proved]] for node, proved in own.items() if partners.get(proved) in sources}
    return reference, production, pairs, {node for node in pairs if own[node] in matched}


def unrolled_case(case: Case) -> Case:
    history = case.history
    graphs = (case.reference, case.production)
    roots = [node for graph in graphs for node in (*graph.results.values(), *graph.requirements, *graph.hints.nodes)]
    copies: dict[Any, Any] = unrolled([*roots, *history.nodes, *(node for write in history.writes for node in write[1:])])
    history = History(
        [copies[node] for node in history.nodes if not isinstance(copies[node], list)],
        [write._replace(before=copies[write.before], after=copies[write.after]) for write in history.writes],
        [own._replace(given=copies[own.given], result=copies[own.result]) for own in history.reductions],
        history.suspicions,
        history.mesh,
        history.products,
    )
    return Case(*(graph.copied(copies.__getitem__) for graph in graphs), case.description, case.way, history)
