"""Replacing how constants are computed by what they come to, for tables whose recipes do not match."""

from __future__ import annotations

import torch

from structeq.ir.evaluate import UNINITIALISED, constant_value, elements_in
from structeq.ir.graph import Draw, Graph, Meta, Node, Opaque, Table, ancestors

_MAX_ELEMENTS = 1 << 27  # in one recipe


def with_tables_by_value(graph: Graph) -> Graph:
    """The graph itself, if it has no such table."""
    used = [parent for node in graph.nodes if node.varies for parent in node.inputs] + list(graph.results.values())
    replacements = {}
    for node in dict.fromkeys(_beneath_views(node) for node in used if not node.varies):
        is_computed = isinstance(node.meta, Meta) and node.meta.numel > 1 and node.inputs
        if is_computed and (value := value_of(node)) is not None:
            replacements[node] = Node(Table(value), (), {}, node.meta, node.site)
    return graph.replacing(replacements) if replacements else graph


def value_of(fixed: Node) -> torch.Tensor | None:
    """If it can be computed here, and soon."""
    recipe = ancestors([fixed])
    is_unknown = any(isinstance(n.op, Draw | Opaque) or n.op in UNINITIALISED or _is_meta(n) for n in recipe)
    try:
        return None if is_unknown or elements_in(recipe) > _MAX_ELEMENTS else constant_value(fixed)
    except (IndexError, RuntimeError):  # as the program does
        return None


def _is_meta(node: Node) -> bool:
    return isinstance(node.op, Table) and node.op.value.is_meta


def _beneath_views(node: Node) -> Node:
    while node.is_view:
        node = node.inputs[0]
    return node
