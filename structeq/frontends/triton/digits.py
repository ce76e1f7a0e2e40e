"""Tensors that follow from the digits of a flat offset, such as `offset % 768`, where lanes are too many to list."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import torch

from structeq.frontends.triton import known
from structeq.frontends.triton.known import GRID_RANK, Known
from structeq.frontends.triton.pieces import gathered, pieces_of
from structeq.index.enumeration import TooManyPoints, shape_of
from structeq.index.expressions import Array
from structeq.index.runs import TooManyRuns
from structeq.ir.fixed import fixed_value
from structeq.ir.graph import Node, ancestors, map_nodes
from structeq.runtime import private


def as_views_of_a_range(digit: Known) -> torch.Tensor | None:
    """In the graph it is then a short `arange`, repeated. None where that takes too many views."""
    shape, (low, high) = shape_of([digit.expression], GRID_RANK + digit.rank), digit.expression.envelope
    try:
        pieces = pieces_of(shape, digit.expression - low, ())
    except (TooManyRuns, TooManyPoints):
        return None
    return gathered(torch.arange(low, high + 1), shape, pieces, torch.zeros((), dtype=torch.int64))


def as_a_table(tensor: torch.Tensor, root: Node, integers: Mapping[Node, Known]) -> Known | None:
    """For a tensor that is computed lane by lane from those integers and from constants, perhaps through floats."""
    nodes = ancestors([root], stop=lambda node: node in integers or not _is_lane_by_lane(node))
    sources = [node for node in nodes if node in integers]
    constants = {}
    for node in (node for node in nodes if node not in integers and not _is_lane_by_lane(node)):
        if node.meta.numel != 1 or (constant := fixed_value(node)) is None:
            return None
        constants[node] = constant

    def compute(*tables: Array) -> Array:
        with private.outside_modes():
            values = {node: constant.reshape(1) for node, constant in constants.items()}
            for source, table in zip(sources, tables):
                values[source] = torch.tensor(table).reshape(-1).to(source.meta.dtype)
            for node in (node for node in nodes if node not in values):
                values[node] = node.op(*map_nodes(node.args, values.__getitem__), **node.kwargs)
            return values[root].numpy().reshape(tables[0].shape)

    try:
        result = known.tabulated(compute, [integers[node] for node in sources]) if sources else None
    except TooManyPoints:
        return None
    return result and dataclasses.replace(result, as_tensor=lambda: tensor)


def _is_lane_by_lane(node: Node) -> bool:
    is_pointwise = torch.Tag.pointwise in getattr(node.op, "tags", ()) or node.name == "_to_copy"
    return isinstance(node.op, private.Op) and is_pointwise
