"""Copies of normal graphs in which some nodes are replaced by others with buffers of the same size."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import TypeVar

from structeq.normalise.builder import Builder
from structeq.normalise.nest import Nest, NormalGraph, Region
from structeq.normalise.value import Value

T = TypeVar("T")


class Circular(Exception):
    """A replacement depends on the node that it replaces."""


def in_dependency_order(root: T, sources_of: Callable[[T], Sequence[T]], done: Container[T]) -> Iterator[T]:
    """What the root needs, and then the root, short of what is done. The caller marks each as done when it comes."""
    pending, waiting = [root], set[T]()
    while pending:
        item = pending[-1]
        missing = [] if item in done else [source for source in sources_of(item) if source not in done]
        if missing and item in waiting:
            raise Circular
        waiting.add(item)
        pending += reversed(missing)
        if not missing and pending.pop() not in done:
            yield item


class Substitution:
    """It goes on within the replacements. What depends on none of them is its own copy."""

    def __init__(self, builder: Builder, replacements: Mapping[Nest, Nest]) -> None:
        self._builder, self._replacements = builder, replacements
        self._oldest = min((node.serial for node in replacements), default=0)
        self.copies: dict[Nest, Nest] = {}

    def node(self, root: Nest) -> Nest:
        for node in in_dependency_order(root, self._sources, self.copies):
            self.copies[node] = (
                self.copies[self._replacements[node]] if node in self._replacements else self._copy(node)
            )
        return self.copies[root]

    def beneath(self, region: Region) -> Region:
        """Its operands are substituted, even if it is replaced itself."""
        if region.node not in self._replacements:
            return self.region(region)
        for operand in region.node.operands:
            self.node(operand.node)
        return region._replace(node=self._copy(region.node))

    def _sources(self, node: Nest) -> list[Nest]:
        if node in self._replacements:
            return [self._replacements[node]]
        return [operand.node for operand in node.operands] if node.serial > self._oldest else []

    def _copy(self, node: Nest) -> Nest:
        if all(self.copies.get(operand.node, operand.node) is operand.node for operand in node.operands):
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
        return dataclasses.replace(
            graph,
            results={name: region(own) for name, own in graph.results.items()},
            requirements=list(map(region, graph.requirements)),
            presumptions=list(map(region, graph.presumptions)),
            index_uses=[use._replace(indices=region(use.indices)) for use in graph.index_uses],
            recurrences=[own._replace(initial=region(own.initial), after=region(own.after)) for own in left],
            carried=list(map(region, graph.carried)),
            steps=[(region(left), region(right)) for left, right in graph.steps],
        )
