"""For a node of one graph, the stretch of the other graph that does the same work."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping

from structeq.normalise.nest import PASSING, Nest, NormalGraph

_MAX_STRETCH = 200


class Side:
    def __init__(self, graph: NormalGraph) -> None:
        self.nodes = graph.nodes
        self.results = {region.node for region in graph.results.values()}
        self.users: dict[Nest, list[Nest]] = collections.defaultdict(list)
        for node in graph.nodes:
            for operand in operands_of(node):
                self.users[operand].append(node)

    def copies_of(self, node: Nest) -> list[Nest]:
        """The node, and what holds the same value in another dtype or place."""
        sources = _reachable([node], lambda n: operands_of(n) if n.op in ("cast", "copy") else [])
        return _reachable(sources, lambda n: [user for user in self.users[n] if user.op in PASSING])


def operands_of(node: Nest) -> list[Nest]:
    return [operand.node for operand in node.operands]


def _reachable(starts: Iterable[Nest], neighbours: Callable[[Nest], Iterable[Nest]]) -> list[Nest]:
    """Nearest first."""
    found = list(dict.fromkeys(starts))
    seen = set(found)
    for node in found:
        if len(found) >= _MAX_STRETCH:
            break
        new = [other for other in dict.fromkeys(neighbours(node)) if other not in seen]
        seen.update(new)
        found += new
    return found


class Stretches:
    def __init__(self, own: Side, other: Side, partners: Mapping[Nest, Nest]) -> None:
        self.own, self._other, self._partners = own, other, partners
        self._paired = set(partners.values())

    def equals(self, node: Nest) -> list[Nest]:
        """The other side's nodes that hold this one's value."""
        return self._other.copies_of(self._partners[node]) if node in self._partners else []

    def readers_of(self, node: Nest) -> list[Nest]:
        """The other side's nodes that read this one's value."""
        return [reader for equal in self.equals(node) for reader in self._other.users[equal]]

    def around(self, node: Nest) -> list[Nest]:
        """What the other side computes on the way to the next values that both sides have."""
        onward = _reachable([node], lambda n: [] if n in self._partners else self.own.users[n])
        ends = [equal for n in onward for equal in self.equals(n)]
        return _reachable(ends, lambda n: [operand for operand in operands_of(n) if not self._is_paired(operand)])

    def _is_paired(self, node: Nest) -> bool:
        while node not in self._paired and node.op in ("cast", "copy"):
            node = node.operands[0].node
        return node in self._paired
