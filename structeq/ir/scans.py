"""The raw graph's node for repetition, and how it is unrolled."""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from structeq.ir.graph import Graph, Meta, Node, ancestors, map_nodes

aten = torch.ops.aten

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Scan:
    """A body that runs `count` times. It is a graph of its own, whose only leaves are the parameters.

    The node has an argument for each parameter: the value that a carried one starts with, a tensor with a row for each
    trip, or a tensor that all trips read. It returns the last value of each carried one, and then what was collected,
    with a row for each trip.
    """

    count: int
    carried: tuple[Node, ...]
    sliced: tuple[Node, ...]
    shared: tuple[Node, ...]
    updates: tuple[Node, ...]  # what each carried parameter is in the next trip
    collected: tuple[Node, ...]

    @property
    def parameters(self) -> tuple[Node, ...]:
        return *self.carried, *self.sliced, *self.shared

    @functools.cached_property
    def body(self) -> list[Node]:
        """Without the parameters."""
        return [node for node in ancestors([*self.updates, *self.collected]) if node.inputs]

    @property
    def meta(self) -> list[Meta]:
        finals = [Meta.contiguous(node.meta.shape, node.meta.dtype) for node in self.carried]
        return finals + [Meta.contiguous([self.count, *node.meta.shape], node.meta.dtype) for node in self.collected]

    def by_kind(self, arguments: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The arguments for the carried, the sliced and the shared parameters."""
        first, second = len(self.carried), len(self.carried) + len(self.sliced)
        return arguments[:first], arguments[first:second], arguments[second:]


def scans_in(nodes: Iterable[Node]) -> list[Scan]:
    return [node.op for node in nodes if isinstance(node.op, Scan)]


def unrolled_length(nodes: Sequence[Node]) -> int:
    """How many nodes there are once each scan is unrolled."""
    return len(nodes) + sum(scan.count * unrolled_length(scan.body) for scan in scans_in(nodes))


def unrolled(roots: Iterable[Node], kept: Collection[Node] = ()) -> dict[Node, Any]:
    """A copy without scans of each root, and of all that it depends on, short of the nodes that are `kept`.

    What depends on no scan is its own copy.
    """
    copies: dict[Node, Any] = {node: node for node in kept}
    _copy([node for node in ancestors(roots, stop=copies.__contains__) if node not in copies], copies)
    return copies


def without_scans(graph: Graph) -> Graph:
    if not scans_in(graph.nodes):
        return graph
    return graph.copied(unrolled([*graph.results.values(), *graph.requirements, *graph.hints.nodes]).__getitem__)


def _copy(nodes: Sequence[Node], copies: dict[Node, Any]) -> None:
    """The copy of a scan is the list of its results."""
    for node in nodes:
        args, kwargs = map_nodes((node.args, node.kwargs), copies.__getitem__)
        if isinstance(node.op, Scan):
            copies[node] = _trips_of(node, args)
        elif node.op is operator.getitem and isinstance(node.inputs[0].op, Scan):
            copies[node] = args[0][args[1]]
        elif all(copies[parent] is parent for parent in node.inputs):
            copies[node] = node
        else:
            copies[node] = Node(node.op, args, kwargs, node.meta, node.site)


def _trips_of(node: Node, arguments: Sequence[Node]) -> list[Node]:
    scan: Scan = node.op
    state, rows, shared = scan.by_kind(arguments)
    collected: list[list[Node]] = [[] for _ in scan.collected]
    for trip in range(scan.count):
        slices = [_row_of(whole, trip, parameter.meta) for whole, parameter in zip(rows, scan.sliced)]
        copies = dict(zip(scan.parameters, (*state, *slices, *shared), strict=True))
        _copy(scan.body, copies)
        state = [copies[update] for update in scan.updates]
        for parts, part in zip(collected, scan.collected):
            parts.append(copies[part])
    metas = scan.meta[len(state) :]
    return [*state, *(Node(aten.stack.default, (parts,), {}, meta, node.site) for parts, meta in zip(collected, metas))]


def _row_of(whole: Node, trip: int, meta: Meta) -> Node:
    """In memory of its own, as `as_strided` needs."""
    row = Node(aten.select.int, (whole, 0, trip), {}, meta, whole.site)
    return Node(aten.clone.default, (row,), {"memory_format": torch.contiguous_format}, meta, whole.site)
