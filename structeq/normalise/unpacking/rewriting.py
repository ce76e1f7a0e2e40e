"""One pass over a raw graph, which also merges the nodes that several ranks compute alike."""

from __future__ import annotations

import bisect
import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch

from structeq.ir.evaluate import UNINITIALISED
from structeq.ir.graph import Graph, Meta, Node, Opaque, map_nodes, next_serial
from structeq.normalise.unpacking.runs import Run, Runs, merged, moved_by, stretch_of
from structeq.runtime import private
from structeq.runtime.source import Site

aten = torch.ops.aten

_FILLED = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}


def packs_tensors(graph: Graph) -> bool:
    """Whether a rank joins floats in a flat buffer."""
    joins = (node for node in graph.nodes if node.name == "cat" and node.site.rank is not None and node.varies)
    return any(len(node.meta.shape) == 1 and node.meta.dtype.is_floating_point for node in joins)


def unpacked(graph: Graph) -> tuple[Graph, Callable[[Node], Node]]:
    """Also gives the old node for which a new one was made."""
    rewriting, starts = _Rewriting(), []
    for node in graph.nodes:
        starts.append(next_serial())
        rewriting.add(node)

    def origin_of(node: Node) -> Node:
        return node if node.serial < starts[0] else graph.nodes[bisect.bisect(starts, node.serial) - 1]

    results = {name: rewriting.copies[node] for name, node in graph.results.items()}
    requirements = list(dict.fromkeys(rewriting.copies[node] for node in graph.requirements))
    return Graph(results, requirements, graph.path_count, auxiliary=graph.auxiliary), origin_of


class _Rewriting:
    def __init__(self) -> None:
        self.copies: dict[Node, Node] = {}
        self._known: dict[Hashable, Node] = {}
        self._runs: dict[Node, Runs] = {}  # of the new nodes that are no bases
        self._uniform: set[Node] = set()  # elementwise ops on tensors that are filled with one number
        self._totals: dict[Node, Runs] = {}  # scalars that are the sum of these elements
        self._roots: dict[Node, Runs] = {}  # and those that are the root of such a sum, of squares
        self._site = Site()

    def add(self, node: Node) -> None:
        self._site, copy, reads_strides = node.site, node, isinstance(node.op, Opaque)
        if node.inputs or (isinstance(node.op, private.Op) and node.op not in UNINITIALISED):
            args, kwargs = map_nodes(
                (node.args, node.kwargs), self._as_laid_out if reads_strides else self.copies.__getitem__
            )
            copy = self._node(node.op, args, kwargs, node.meta)
        is_a_float = isinstance(copy.meta, Meta) and copy.meta.dtype.is_floating_point and copy.meta.numel
        self.copies[node] = self._simplest(copy) if is_a_float else copy

    def _as_laid_out(self, operand: Node) -> Node:
        copy = self.copies[operand]
        return copy if copy.meta == operand.meta else self._node(aten.alias.default, (copy,), {}, operand.meta)

    def _node(self, op: Any, args: Any, kwargs: dict[str, Any], meta: Any) -> Node:
        is_pure = op is operator.getitem or (isinstance(op, private.Op) and op not in UNINITIALISED)
        if not is_pure:
            return Node(op, args, kwargs, meta, self._site)
        key = (
            op,
            repr(map_nodes((args, kwargs), lambda own: (own.serial,))),
            repr(meta) if op is aten.alias.default else "",
        )
        if key not in self._known:
            self._known[key] = Node(op, args, kwargs, meta, self._site)
        return self._known[key]

    def _apply(self, op: Any, source: Any, *others: Any, shape: Sequence[int]) -> Node:
        dtype = (source[0] if isinstance(source, list) else source).meta.dtype
        return self._node(op, (source, *others), {}, Meta.contiguous(shape, dtype))

    def _reshaped(self, node: Node, shape: Sequence[int]) -> Node:
        return (
            node
            if node.meta.shape == tuple(shape)
            else self._apply(aten.reshape.default, node, list(shape), shape=shape)
        )

    # Runs.

    def _runs_of(self, node: Node) -> Runs:
        return self._runs.get(node) or merged([Run(node, 0, node.meta.numel)])

    def _simplest(self, node: Node) -> Node:
        if (runs := moved_by(node, self._runs_of)) is not None:
            sources = (node.inputs[0] if node.op is operator.getitem else node).inputs
            is_simpler = len(merged(runs)) < sum(len(self._runs_of(source)) for source in sources)
            return self._holding(merged(runs), node if not is_simpler else None, node.meta)
        if node.meta.numel == 1:
            return self._of_a_total(node) or node
        return self._holding(runs, None, node.meta) if (runs := self._elementwise(node)) else node

    def _holding(self, runs: Runs, node: Node | None, meta: Meta) -> Node:
        if node is None:
            parts = list(map(self._elements_of, runs))
            whole = self._apply(aten.cat.default, parts, shape=[meta.numel]) if parts[1:] else parts[0]
            node = self._reshaped(
                runs[0].base if runs[0].base.meta.numel == runs[0].length == meta.numel else whole, meta.shape
            )
        if node is not runs[0].base:
            self._runs[node] = runs
        return node

    def _elements_of(self, run: Run) -> Node:
        flat = self._reshaped(run.base, [run.base.meta.numel])
        if run.length == run.base.meta.numel:
            return flat
        return self._apply(aten.slice.Tensor, flat, 0, run.start, run.start + run.length, shape=[run.length])

    def _elementwise(self, node: Node) -> Runs | None:
        if not isinstance(node.op, private.Op) or not (torch.Tag.pointwise in node.op.tags or node.name == "_to_copy"):
            return None
        wide = list(dict.fromkeys(operand for operand in node.inputs if operand.meta.numel > 1))
        lists = list(map(self._runs_of, wide))
        if any(operand.meta.shape != node.meta.shape for operand in wide) or "memory_format" in node.kwargs:
            return None
        if all(len(runs) == 1 and self._is_uniform(runs[0].base) for runs in lists):
            self._uniform.add(node)
            return None
        if len(node.meta.shape) > 1 and max(map(len, lists)) > 1:  # a concatenation of activations
            return None
        edges = sorted({0, *(edge for runs in lists for edge in itertools.accumulate(run.length for run in runs))})
        found = []
        for start, end in itertools.pairwise(edges):
            runs = [stretch_of(own, start, end - start)[0] for own in lists]
            places = {(run.start, run.base.meta.numel) for run in runs if not self._is_uniform(run.base)}
            is_aligned = len(places) == 1
            first, length = places.pop() if is_aligned else (0, end - start)
            if len(edges) == 2 and length == node.meta.numel:
                return None
            wholes = {operand: self._spread(run, length, is_aligned) for operand, run in zip(wide, runs)}
            found.append(Run(self._on_others(node, wholes, length), first, end - start))
        return merged(found)

    def _is_uniform(self, base: Node) -> bool:
        return base.name in _FILLED or base in self._uniform

    def _spread(self, run: Run, length: int, is_whole: bool) -> Node:
        if run.base in self._uniform:
            wide = (operand for operand in run.base.inputs if operand.meta.numel > 1)
            return self._on_others(
                run.base, {own: self._spread(self._runs_of(own)[0], length, True) for own in wide}, length
            )
        if run.base.name not in _FILLED:
            return self._reshaped(run.base, [length]) if is_whole else self._elements_of(run)
        dtype = run.base.meta.dtype
        return self._node(
            aten.full.default, ([length], _FILLED[run.base.name]), {"dtype": dtype}, Meta.contiguous([length], dtype)
        )

    def _on_others(self, node: Node, operands: dict[Node, Node], length: int) -> Node:
        def replaced(operand: Node) -> Node:
            return operands.get(operand) or self._reshaped(operand, operand.meta.shape[:1])

        args, kwargs = map_nodes((node.args, node.kwargs), replaced)
        return self._node(node.op, args, kwargs, Meta.contiguous([length], node.meta.dtype))

    # The parts of a global norm.

    def _of_a_total(self, node: Node) -> Node | None:
        if (
            not isinstance(node.op, private.Op)
            or node.meta.dtype.itemsize < 4
            or any(own is not None for own in node.kwargs.values())
        ):
            return None
        if not node.inputs or any(own.meta.dtype != node.meta.dtype or not own.meta.numel for own in node.inputs):
            return None
        name, (first, second, *_) = node.name, (*node.args, None)
        if name in ("sum", "add") and (name == "sum" or isinstance(second, Node) or second == 0):
            runs = [
                run
                for operand in node.args[: 1 + (name == "add")]
                if isinstance(operand, Node)
                for run in self._runs_of(operand)
            ]
            if name == "sum" or all(run.base in self._totals for run in runs):
                return self._total([own for run in runs for own in self._totals.get(run.base, [run])], node)
        if name == "linalg_vector_norm" and second in (None, 2):
            return self._root([own for run in self._runs_of(first) for own in self._squares_of(run)], node)
        (base, _, _), *others = self._runs_of(node.inputs[0])
        if others or first is not node.inputs[0]:
            return None
        if name == "pow" and second == 2 and base in self._roots:
            return self._total(self._roots[base], node)
        if (name == "sqrt" or (name == "pow" and second == 0.5)) and base in self._totals:
            are_squares = all(run.base.name == "pow" and run.base.args[1] == 2 for run in self._totals[base])
            return self._root(self._totals[base], node) if are_squares else None
        return None

    def _squares_of(self, run: Run) -> Runs:
        if run.base in self._roots:
            return self._roots[run.base]
        return [run._replace(base=self._apply(aten.pow.Tensor_Scalar, run.base, 2, shape=run.base.meta.shape))]

    def _sum_of(self, runs: Runs) -> tuple[Node, Runs]:
        runs = merged(sorted(runs, key=lambda run: (run.base.serial, run.start)))
        sums = (self._apply(aten.sum.default, self._elements_of(run), shape=[]) for run in runs)
        return functools.reduce(lambda left, right: self._apply(aten.add.Tensor, left, right, shape=[]), sums), runs

    def _total(self, runs: Runs, like: Node) -> Node:
        total, self._totals[total] = self._sum_of(runs)
        return self._holding([Run(total, 0, 1)], None, like.meta) if like.meta.shape else total

    def _root(self, runs: Runs, like: Node) -> Node:
        total, runs = self._sum_of(runs)
        self._roots[root := self._apply(aten.sqrt.default, total, shape=[])] = runs
        return self._holding([Run(root, 0, 1)], None, like.meta) if like.meta.shape else root
