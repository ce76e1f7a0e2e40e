"""One pass over a raw graph, in which each node is rewritten after its operands."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from structeq.ir.graph import Graph, Node, Variable, ancestors, completes, map_nodes, next_serial, op_names, presumed
from structeq.ir.integers import Integers, learn_from
from structeq.ir.integers.analysis import is_integral
from structeq.ir.integers.ranges import COMPARISONS
from structeq.normalise.routing import grouped, slots, thresholds
from structeq.normalise.routing.making import made
from structeq.normalise.routing.permutations import Permutations
from structeq.normalise.routing.thresholds import Threshold, Thresholds
from structeq.runtime import private

_ROUTING = op_names("_grouped_mm histc bincount searchsorted")
_DECIDED = op_names("gt ge lt le eq ne add sub select sum where clamp clamp_min clamp_max maximum minimum")
_CONJUNCTIONS = op_names("bitwise_and logical_and mul")


class Rerouted(NamedTuple):
    graph: Graph
    origin_of: Callable[[Node], Node]  # the old node for which a new one was made
    with_fixed_indices: set[Node]  # which came from data before
    ignored_overflow: bool = False


def rerouted(graph: Graph, reference: Graph | None, with_slots: bool = False) -> Rerouted:
    """The graph is equal to the new one wherever the reference runs."""
    facts = [] if reference is None else reference.facts
    has_facts = any(own.op is not completes and _is_about_integers(own) for own in facts)
    if not (has_facts or with_slots) and not any(
        _routes(node) for own in (graph, reference or graph) for node in own.nodes
    ):
        return Rerouted(graph, lambda node: node, set())
    return _Rewriting(facts, with_slots).of(graph)


def _is_about_integers(requirement: Node) -> bool:
    leaves = ancestors([requirement], stop=lambda node: not is_integral(node))
    return any(isinstance(node.op, Variable) and is_integral(node) for node in leaves)


def _routes(node: Node) -> bool:
    name = node.name
    is_on_integers = name in ("sort", "cumsum") and is_integral(node.inputs[0])
    return node.op is presumed or (node.varies and (is_on_integers or name in _ROUTING))


class _Rewriting:
    def __init__(self, facts: Sequence[Node], with_slots: bool) -> None:
        self._with_slots = with_slots
        self._integers, self._facts = Integers(), set(facts)
        self._permutations, self._thresholds = Permutations(self._integers), Thresholds(self._integers)
        self._copies: dict[Node, Node] = {}
        self._comparisons: dict[Node, Threshold] = {}
        for fact in facts:
            learn_from(self._integers, fact)

    def of(self, graph: Graph) -> Rerouted:
        to_prove = {*graph.facts, *(node for node in graph.requirements if node.op is presumed)} - self._facts
        copies, starts = self._copies, []
        for node in graph.nodes:
            starts.append(next_serial())
            self._copy(node)
            if node in to_prove:  # so what comes after it may rest on it
                learn_from(self._integers, copies[node])

        def origin_of(node: Node) -> Node:
            return node if node.serial < starts[0] else graph.nodes[bisect.bisect(starts, node.serial) - 1]

        # The facts themselves stay, or nothing would be left of them.
        kept = (own if own in self._facts and own.op is not completes else copies[own] for own in graph.requirements)
        results = {name: copies[node] for name, node in graph.results.items()}
        new = Graph(results, list(kept), graph.path_count, auxiliary=graph.auxiliary)
        return Rerouted(new, origin_of, self._permutations.with_fixed_indices, self._integers.ignored_overflow)

    def _copy(self, node: Node, is_plain: bool = False) -> Node:
        copies, own, start = self._copies, node, next_serial()
        if any(copies.get(operand, operand) is not operand for operand in node.inputs):
            args, kwargs = map_nodes((node.args, node.kwargs), lambda operand: copies.get(operand, operand))
            own, start = Node(node.op, args, kwargs, node.meta, node.site), next_serial()
        if own.varies and own.inputs:
            own = self._in_its_own_order(own) if is_plain else self._rewritten(own, start)
        copies[node] = own
        return own

    def _copy_all(self, root: Node, start: int, is_plain: bool) -> Node:
        """The nodes that a rule has made."""
        for node in ancestors([root], stop=lambda node: node.serial < start):
            if node.serial > start:
                self._copy(node, is_plain)
        return self._copies.get(root, root)

    def _in_its_own_order(self, node: Node) -> Node:
        if node.name == "sort" and node.op is not operator.getitem:
            self._thresholds.note_a_sort(node)
        return self._permutations.without_order(node)

    def _rewritten(self, node: Node, start: int) -> Node:
        if isinstance(node.op, private.Op) and (plainer := self._plainer(node)):
            return self._copy_all(plainer, start, is_plain=False)
        if self._with_slots and slots.counts_a_mask(node, self._integers):
            return slots.as_places(node)
        if node.name in COMPARISONS and (threshold := self._thresholds.found_in(node)):
            comparison = self._copy_all(thresholds.compared(threshold, node, self._integers), start, is_plain=True)
            self._comparisons[comparison] = threshold
            return comparison
        if node.name == "_to_copy" and is_integral(node) and node.inputs[0] in self._comparisons:
            self._comparisons[node] = self._comparisons[node.inputs[0]]
        return self._in_its_own_order(node)

    def _plainer(self, node: Node) -> Node | None:
        name, integers = node.name, self._integers
        if name in _DECIDED and (decided := self._decided(node)):
            return decided
        if (
            name == "index_select"
            and integers.counts_up(node.inputs[1])
            and node.meta.shape == node.inputs[0].meta.shape
        ):
            return node.inputs[0]
        if name in ("_grouped_mm", "histc"):
            return (grouped.grouped_product if name == "_grouped_mm" else grouped.histogram)(node, integers)
        if name == "searchsorted":
            return thresholds.as_a_count(node, integers)
        known = [self._comparisons[operand] for operand in node.inputs if operand in self._comparisons]
        if name in _CONJUNCTIONS and len(known) == 2 and node.meta.dtype == torch.bool:
            return thresholds.as_an_equation(node, known[0], known[1], integers)
        return thresholds.as_a_segment(node, known[0], integers) if name == "sum" and known else None

    def _decided(self, node: Node) -> Node | None:
        shape, dtype = node.meta.shape, node.meta.dtype
        if is_integral(node) and node.meta.numel:
            low, high = self._integers.range_of(node)
            if low == high:
                return made(node.site, lambda: torch.full(shape, int(low), dtype=dtype))
        if not isinstance(kept := self._integers.kept_operand(node), Node):
            return None
        return made(node.site, lambda operand: operand.to(dtype).expand(shape), kept)
