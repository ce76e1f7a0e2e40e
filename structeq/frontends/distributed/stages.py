"""From the nodes of ranks that were traced once for an axis to scans over those ranks, one between two collectives."""

from __future__ import annotations

import collections
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from structeq.frontends.distributed.alike import AllRows, AnyRow, OwnRow
from structeq.ir.graph import Graph, Meta, Node, Variable, ancestors, map_nodes
from structeq.ir.mesh import Mesh
from structeq.ir.scans import Scan

aten = torch.ops.aten

_MARKERS = (OwnRow, AllRows, AnyRow)


class RanksDiffer(Exception):
    """Something that all ranks must share depends on their places."""


class _Stage(NamedTuple):
    """In this order, each needs only earlier ones."""

    number: int  # of the markers before it
    depth: int  # -1 for the markers themselves, and otherwise the number of its axes
    axes: tuple[str, ...]  # along which its values differ


def in_stages(graph: Graph, mesh: Mesh, place_on: Callable[[str], Node]) -> Graph:
    """`place_on` gives a variable for any place on an axis. Raises `RanksDiffer`."""
    roots = [*graph.results.values(), *graph.requirements, *graph.hints.nodes]
    stages = _Stages(ancestors(roots), roots, mesh, place_on)
    if any(stages.axes[node] for node in (*graph.results.values(), *graph.hints.nodes)):
        raise RanksDiffer

    def copy(node: Node) -> Node:
        rows = stages.rows[node]
        return _node(aten.all.default, rows, (), []) if stages.axes[node] else rows

    return graph.copied(copy)


class _Stages:
    def __init__(
        self, nodes: Sequence[Node], roots: Sequence[Node], mesh: Mesh, place_on: Callable[[str], Node]
    ) -> None:
        self._mesh, self._place_on = mesh, place_on
        self.axes: dict[Node, tuple[str, ...]] = {}
        self.rows: dict[Node, Node] = {}  # each node's values, with a leading dimension for each of its axes
        stages, members = dict[Node, _Stage](), collections.defaultdict[_Stage, list[Node]](list)
        for node in nodes:
            stages[node] = self._stage_of(node, [stages[parent] for parent in node.inputs])
            self.axes[node] = stages[node].axes
            members[stages[node]].append(node)
        needed = {*roots, *(parent for node in nodes for parent in node.inputs if stages[parent] != stages[node])}
        for stage in sorted(members):
            if stage.depth > 0:
                self._add_scan(members[stage], stage.axes, [node for node in members[stage] if node in needed])
                continue
            for node in members[stage]:
                self.rows[node] = self._unmarked(node) if stage.depth < 0 else _copy(node, self.rows)

    def _stage_of(self, node: Node, operands: Sequence[_Stage]) -> _Stage:
        number, along = (
            max((own.number for own in operands), default=0),
            {axis for own in operands for axis in own.axes},
        )
        if isinstance(node.op, _MARKERS):
            along = along | {node.op.axis} if isinstance(node.op, OwnRow) else along - {node.op.axis}
        axes = tuple(axis for axis in self._mesh.alike if axis in along)
        return _Stage(number + 1, -1, axes) if isinstance(node.op, _MARKERS) else _Stage(number, len(axes), axes)

    def _unmarked(self, node: Node) -> Node:
        (source,), axis = node.inputs, node.op.axis
        before, after = self.axes[source], self.axes[node]
        if isinstance(node.op, OwnRow):
            assert axis not in before, "its rows are those of all ranks along the axis"
            return _moved(self.rows[source], len(before), after.index(axis))
        if isinstance(node.op, AnyRow) and axis not in before:
            return self.rows[source]
        both = tuple(own for own in self._mesh.alike if own == axis or own in before)
        rows = _moved(self._along(source, both), both.index(axis), len(after))
        if isinstance(node.op, AllRows):
            return rows
        shape = [*rows.meta.shape[: len(after)], 1, *node.meta.shape]
        chosen = _node(aten.index_select.default, rows, (len(after), self._place_on(axis)), shape)
        return _reshaped(chosen, [*shape[: len(after)], *node.meta.shape])

    def _along(self, node: Node, axes: Sequence[str]) -> Node:
        """Its rows, for more axes than its own."""
        sizes = [self._mesh.axes[axis] for axis in axes]
        own = [size if axis in self.axes[node] else 1 for axis, size in zip(axes, sizes)]
        shape = [*sizes, *node.meta.shape]
        return _node(aten.expand.default, _reshaped(self.rows[node], [*own, *node.meta.shape]), (shape,), shape)

    def _add_scan(self, body: Sequence[Node], axes: tuple[str, ...], results: Sequence[Node]) -> None:
        sizes, inside = [self._mesh.axes[axis] for axis in axes], set(body)
        outside = list({parent: None for node in body for parent in node.inputs if parent not in inside})
        sliced, shared = ([node for node in outside if bool(self.axes[node]) == differs] for differs in (True, False))
        copies = {node: _parameter_for(node) for node in outside}
        for node in body:
            copies[node] = _copy(node, copies)
        own_rows, wholes, collected = (tuple(map(copies.__getitem__, own)) for own in (sliced, shared, results))
        scan = Scan(math.prod(sizes), (), own_rows, wholes, (), collected)
        rows = [_reshaped(self._along(node, axes), [scan.count, *node.meta.shape]) for node in sliced]
        whole = Node(scan, [*rows, *map(self.rows.__getitem__, shared)], {}, scan.meta, body[-1].site)
        for place, (node, meta) in enumerate(zip(results, scan.meta)):
            part = Node(operator.getitem, (whole, place), {}, meta, node.site)
            self.rows[node] = _reshaped(part, [*sizes, *node.meta.shape])


def _parameter_for(node: Node) -> Node:
    meta = Meta.contiguous(node.meta.shape, node.meta.dtype)
    return Node(Variable("row", "input", meta), (), {}, meta, node.site)


def _copy(node: Node, copies: dict[Node, Node]) -> Node:
    if all(copies[parent] is parent for parent in node.inputs):
        return node
    args, kwargs = map_nodes((node.args, node.kwargs), copies.__getitem__)
    return Node(node.op, args, kwargs, node.meta, node.site)


def _node(op: Any, source: Node, others: tuple[Any, ...], shape: Sequence[int]) -> Node:
    return Node(op, (source, *others), {}, Meta.contiguous(shape, source.meta.dtype), source.site)


def _reshaped(node: Node, shape: Sequence[int]) -> Node:
    return _node(aten.reshape.default, node, (list(shape),), shape)


def _moved(node: Node, source: int, destination: int) -> Node:
    order = [dim for dim in range(len(node.meta.shape)) if dim != source]
    order.insert(destination, source)
    return _node(aten.permute.default, node, (order,), [node.meta.shape[dim] for dim in order])
