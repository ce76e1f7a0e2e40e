"""Value numbering of raw graphs: the cheap way to see that two traces of one program did the same."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from structeq.ir.graph import Graph, Meta, Node, Opaque, Table, ancestors
from structeq.ir.scans import Scan

aten = torch.ops.aten


class Numbering:
    """Nodes with one number hold the same values, whatever their strides."""

    def __init__(self) -> None:
        self._numbers: dict[Node, int] = {}
        self._by_key: dict[Hashable, int] = {}

    def does_the_same(self, graph: Graph, model: Graph) -> bool:
        """Whether the model has each of the graph's results and requirements."""
        if not graph.results.keys() <= model.results.keys():
            return False
        results_agree = all(self.of(node) == self.of(model.results[name]) for name, node in graph.results.items())
        return results_agree and set(map(self.of, graph.requirements)) <= set(map(self.of, model.requirements))

    def of(self, root: Node) -> int:
        for node in ancestors([root], stop=self._numbers.__contains__):
            if node not in self._numbers:
                self._numbers[node] = self._number(node)
        return self._numbers[root]

    def _number(self, node: Node) -> int:
        operands = [self._numbers[operand] for operand in node.inputs]
        if node.op in (aten.clone.default, aten.alias.default):
            return operands[0]
        if node.op is aten.where.self and operands[1] == operands[2] and node.meta[0] == node.inputs[1].meta[0]:
            return operands[1]
        op = node.op
        if isinstance(op, Table) and not op.value.is_meta:
            op = op.digest
        elif isinstance(op, Opaque):
            op = op.op, id(op.implementation), tuple(operand.meta for operand in node.inputs)
        elif isinstance(op, Scan):
            op = self._of_a_body(op)
        key = op, self._key(node.args), self._key(sorted(node.kwargs.items()))
        return self._by_key.setdefault(
            (key, node.meta.dtype if isinstance(node.meta, Meta) else None), len(self._by_key)
        )

    def _of_a_body(self, scan: Scan) -> Hashable:
        for place, parameter in enumerate(scan.parameters):
            self._numbers[parameter] = self._by_key.setdefault((Scan, place, parameter.meta), len(self._by_key))
        return scan.count, len(scan.carried), len(scan.sliced), *map(self.of, (*scan.updates, *scan.collected))

    def _key(self, value: Any) -> Hashable:
        if type(value) is Node:
            return self._numbers[value]
        return tuple(map(self._key, value)) if isinstance(value, list | tuple) else repr(value)
