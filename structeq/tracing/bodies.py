"""Recording the body of a scan: the nodes that depend on its parameters become a graph of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from structeq.ir.graph import Meta, Node, Variable, ancestors, next_serial, substitute
from structeq.ir.scans import Scan
from structeq.runtime.source import Site


class CarriedVariable(NamedTuple):
    """A tensor that a kernel's loop carries."""

    final: Node  # one of the scan's results
    grid: tuple[int, ...]
    programs: tuple[range, ...]  # the part of the grid that the scan is for
    tile: tuple[int, ...]


class OpenBody:
    def __init__(self, count: int, site: Site) -> None:
        self._count, self._site, self._start = count, site, next_serial()
        self._initials: dict[Node, Node] = {}  # by parameter, as are the rows
        self._rows: dict[Node, Node] = {}
        self._is_inside: dict[Node, bool] = {}

    def carried(self, initial: Node) -> Node:
        parameter = self._parameter(Variable("carried", "carried", _dense(initial.meta), example=initial))
        self._initials[parameter] = initial
        return parameter

    def sliced(self, rows: Node) -> Node:
        """The trip's own row."""
        parameter = self._parameter(Variable("row", "input", Meta.contiguous(rows.meta.shape[1:], rows.meta.dtype)))
        self._rows[parameter] = rows
        return parameter

    def _parameter(self, variable: Variable) -> Node:
        node = Node(variable, (), {}, variable.meta, self._site)
        self.include(node)
        return node

    def include(self, node: Node) -> None:
        """Count it as depending on a parameter."""
        self._is_inside[node] = True

    def contains(self, root: Node) -> bool:
        for node in ancestors([root], stop=lambda node: node in self._is_inside or node.serial < self._start):
            if node not in self._is_inside and node.serial > self._start:
                self._is_inside[node] = any(self._is_inside.get(parent) for parent in node.inputs)
        return self._is_inside.get(root, False)

    def closed(self, updates: Sequence[Node], collected: Sequence[Node]) -> tuple[Scan, list[Node]]:
        """The scan, and its arguments."""
        results = [*updates, *collected]
        needed = ancestors(results, stop=lambda node: not self.contains(node))
        outside = [node for node in needed if not self.contains(node)]
        shared = [self._parameter(Variable("shared", "input", _dense(node.meta))) for node in outside]
        sliced = [node for node in needed if node in self._rows]
        results = substitute(results, dict(zip(outside, shared)))
        parameters = tuple(self._initials), tuple(sliced), tuple(shared)
        scan = Scan(self._count, *parameters, tuple(results[: len(updates)]), tuple(results[len(updates) :]))
        return scan, [*self._initials.values(), *map(self._rows.__getitem__, sliced), *outside]


def _dense(meta: Meta) -> Meta:
    return Meta.contiguous(meta.shape, meta.dtype)
