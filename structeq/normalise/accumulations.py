"""The order in which gradients accumulate does not count, so a chain of additions is one sum."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from structeq.index.strided import Box
from structeq.ir.graph import Graph, Node, Variable
from structeq.normalise import folding, loops
from structeq.normalise.builder import Builder, are_all_disjoint
from structeq.normalise.value import Value

aten = torch.ops.aten

_LONG = 16  # terms, from which a chain is summed at its end alone


class Accumulations:
    def __init__(self, graph: Graph) -> None:
        self._continued = _continued_sums(graph)
        self._terms: dict[Node, list[Node]] = {}  # of the long chains, by their ends
        self.skipped: set[Node] = set()  # the links before those
        for end in reversed(self._continued):
            if end not in self.skipped:
                self._collect(end)

    def _collect(self, end: Node) -> None:
        links, terms, pending = [], [], [(end, True)]
        while pending:
            node, is_a_link = pending.pop()
            if is_a_link and node.op is aten.add.Tensor:
                links.append(node)
                pending += zip(node.inputs, self._continued.get(node, (False, False)))
            else:
                terms.append(node)
        if len(terms) >= _LONG:
            self._terms[end] = terms
            self.skipped.update(links[1:])

    def __contains__(self, node: Node) -> bool:
        return node in self._continued

    def total(self, builder: Builder, node: Node, values: Mapping[Node, Any]) -> Value:
        if node in self._terms:
            terms = _with_scatters_joined(builder, [values[term] for term in self._terms[node]])
        else:
            terms = []
            for parent, is_sum in zip(node.inputs, self._continued[node]):
                value = values[parent]
                can_open = is_sum and value.node.op == "add" and value.node.dtype == value.dtype
                terms += (can_open and len(value.node.operands) < _LONG and folding.operands_of(value)) or [value]
        terms = [term for term in terms if term.number != 0] or terms[:1]
        return terms[0] if len(terms) == 1 else builder.pointwise("add", terms, node.meta.dtype)


def _continued_sums(graph: Graph) -> dict[Node, list[bool]]:
    """Additions of gradients that continue other such additions: for each operand, whether it is one."""
    uses = collections.Counter(parent for node in graph.nodes for parent in node.inputs)
    uses.update(graph.results.values())
    gradients, sums, continued = set[Node](), set[Node](), {}
    for node in graph.nodes:
        is_seed = node.op.kind == "cotangent" if isinstance(node.op, Variable) else node.site.derived
        if is_seed or not gradients.isdisjoint(node.inputs):
            gradients.add(node)
        if node.op is aten.add.Tensor and node.kwargs.get("alpha", 1) == 1 and len(node.inputs) == 2:
            alike = all((p.meta.shape, p.meta.dtype) == (node.meta.shape, node.meta.dtype) for p in node.inputs)
            if alike and node.meta.dtype.is_floating_point and gradients.issuperset(node.inputs):
                sums.add(node)
                if any(continues := [parent in sums and uses[parent] == 1 for parent in node.inputs]):
                    continued[node] = continues
        elif node.inputs and node.inputs[0] in sums and node.is_view and uses[node.inputs[0]] == 1:
            sums.add(node)
    return continued


def _with_scatters_joined(builder: Builder, terms: list[Value]) -> list[Value]:
    """The gradient of each slice is a tensor of zeros with one box written. Those of many are one overlay."""
    others, by_layout = [], collections.defaultdict[Hashable, list[Value]](list)
    for term in terms:
        node = term.node
        background = node.operands[0].node if node.op == "overlay" and len(node.operands) == 2 else node
        if background is not node and background.op == "const" and background.attr[1] == 0:
            by_layout[node.numel, term.offset, term.dims].append(term)
        else:
            others.append(term)
    for scatters in by_layout.values():
        parts, model = collections.defaultdict[Box, list[Value]](list), scatters[0]
        for box, source in ((term.node.attr[1], term.node.operands[1]) for term in scatters):
            dims = loops.dims_of(box.sizes, source.strides)
            parts[box].append(Value(builder, source.node, source.offset, dims, model.dtype))
        if len(scatters) < _LONG // 2 or not are_all_disjoint(list(parts)):
            others += scatters
            continue
        writes = [(functools.reduce(operator.add, parts[box]), box.strides, box.offset) for box in sorted(parts)]
        whole = builder.copy(builder.overwrite(builder.constant(0, model.dtype, [model.node.numel]), writes))
        others.append(whole.with_dims(model.dims, model.offset))
    return others
