"""Putting equal values in the place of a graph's own."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from structeq.ir.graph import Meta, Node, ancestors, map_nodes
from structeq.ir.hints import Held
from structeq.runtime.source import Site
from structeq.tracing.memory import Memory

aten = torch.ops.aten


def relaid(node: Node, window: Meta, other: Meta) -> Node:
    """The node is the value of one window on some memory. This is that of another."""

    def emit(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], meta: Meta) -> Node:
        return Node(op, args, kwargs, meta, Site())

    return Memory(node, window).read(other, emit)


def value_of(tensor: Held) -> Node:
    return relaid(tensor.node, tensor.layout, tensor.window)


def stand_in(value: Node, tensor: Held) -> Node:
    """What can take the place of the tensor's node, given the tensor's value."""
    own = tensor.node
    if value.meta.dtype != own.meta.dtype:
        meta = value.meta._replace(dtype=own.meta.dtype)
        value = Node(aten._to_copy.default, (value,), {"dtype": meta.dtype}, meta, own.site)
    return with_strides_of(own, relaid(value, tensor.window, tensor.layout))


def with_strides_of(model: Node, value: Node) -> Node:
    """An op that has no reference reads its operands' strides off their nodes."""
    return value if value.meta == model.meta else Node(aten.alias.default, (value,), {}, model.meta, Site())


def zeros_like(node: Node) -> Node:
    shape, dtype = node.meta.shape, node.meta.dtype
    return Node(aten.zeros.default, (list(shape),), {"dtype": dtype}, Meta.contiguous(shape, dtype), Site())


class Rewriting:
    """Copies nodes, with the replacements made so far. A copy is built from nodes that exist, so none reads itself."""

    def __init__(self, unchanged: Iterable[Node] = ()) -> None:
        self._copies = {node: node for node in unchanged}

    def copy(self, root: Node) -> Node:
        for node in ancestors([root], stop=self._copies.__contains__):
            if node not in self._copies:
                args, kwargs = map_nodes((node.args, node.kwargs), self._copies.__getitem__)
                is_unchanged = all(self._copies[parent] is parent for parent in node.inputs)
                self._copies[node] = node if is_unchanged else Node(node.op, args, kwargs, node.meta, node.site)
        return self._copies[root]

    def has_copied(self, node: Node) -> bool:
        return node in self._copies

    def replace(self, node: Node, equal: Node) -> None:
        self._copies[node] = equal
