"""Copies of normal graphs in which some nodes are replaced by others with buffers of the same size."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

from structeq.normalise.builder import Builder
from structeq.normalise.nest import Nest, NormalGraph, Region
from structeq.normalise.value import Value


class Circular(Exception):
    """A replacement depends on the node that it replaces."""


class Substitution:
    """It goes on within the replacements. What depends on none of them is its own copy."""

    def __init__(self, builder: Builder, replacements: Mapping[Nest, Nest]) -> None:
        self._builder, self._replacements = builder, replacements
        self._oldest = min((node.serial for node in replacements), default=0)
        self.copies: dict[Nest, Nest] = {}

    def node(self, root: Nest) -> Nest:
        pending, waiting = [root], set[Nest]()
        while pending:
            node = pending[-1]
            missing = [] if node in self.copies else [own for own in self._sources(node) if own not in self.copies]
            if missing and node in waiting:
                raise Circular
            waiting.add(node)
            pending += missing
            if not missing and pending.pop() not in self.copies:
                self.copies[node] = self._copy(node)
        return self.copies[root]

    def _sources(self, node: Nest) -> list[Nest]:
        if node in self._replacements:
            return [self._replacements[node]]
        return [operand.node for operand in node.operands] if node.serial > self._oldest else []

    def _copy(self, node: Nest) -> Nest:
        sources = self._sources(node)
        if node in self._replacements:
            return self.copies[sources[0]]
        if all(self.copies[source] is source for source in sources):
            return node
        operands = tuple(operand._replace(node=self.copies[operand.node]) for operand in node.operands)
        copy = self._builder.node(node.op, node.attr, node.dtype, node.sizes, node.inner, operands)
        copy.origins = list(node.origins)
        return copy

    def region(self, region: Region) -> Region:
        return region._replace(node=self.node(region.node))

    def value(self, value: Value) -> Value:
        return Value(self._builder, self.node(value.node), value.offset, value.dims, value.dtype)

    def graph(self, graph: NormalGraph) -> NormalGraph:
        """Without the recurrences whose leaves are replaced."""
        region, left = self.region, [own for own in graph.recurrences if own.final not in self._replacements]
        copy = dataclasses.replace(
            graph,
            results={name: region(own) for name, own in graph.results.items()},
            requirements=list(map(region, graph.requirements)),
            index_uses=[use._replace(indices=region(use.indices)) for use in graph.index_uses],
            recurrences=[own._replace(initial=region(own.initial), after=region(own.after)) for own in left],
            carried=list(map(region, graph.carried)),
            steps=[(region(left), region(right)) for left, right in graph.steps],
        )
        if divisors := graph.unsigned_divisors:
            labels = {old.label: new.label for old, new in self.copies.items() if old.label in divisors}
            copy.unsigned_divisors = {labels.get(label, label): division for label, division in divisors.items()}
        return copy
