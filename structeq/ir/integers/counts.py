"""The ways in which programs count the values of a key. Each gives weights for the true counts."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from structeq.ir.dimensions import dimensions_of_a_node
from structeq.ir.graph import Node
from structeq.ir.integers.keys import ByKey, Keys
from structeq.ir.integers.linear import Array
from structeq.runtime import private

aten = torch.ops.aten

ValueOf = Callable[[Node], torch.Tensor | None]


class Count(NamedTuple):
    by_key: ByKey
    weights: Array  # the node's shape, and then the key's values


def as_a_count(node: Node, keys: Keys, value_of: ValueOf) -> Count | None:
    """An `any` is counted as the sum that it tests."""
    name, source = node.name, node.inputs[1 if node.name in ("index_add", "scatter_add") else 0]
    if (by_key := keys.of(source)) is None:
        return None
    with private.outside_modes():
        rows = by_key.table.reshape(len(by_key.table), -1)
        if name in ("sum", "any"):
            table = _summed(node, by_key)
        elif name == "histc":
            options = node.args[1:]
            has_ends = len(options) > 2 and options[1] < options[2]
            table = torch.stack([torch.histc(row.double(), *options) for row in rows]) if has_ends else None
        elif name == "searchsorted":
            table = _searched(node, rows, value_of)
        else:
            table = _added_ones(node, rows, value_of)
        if table is None or not bool((table == table.long()).all()):
            return None
        return Count(by_key, table.long().movedim(0, -1).reshape(*node.meta.shape, -1).numpy())


def _summed(node: Node, by_key: ByKey) -> torch.Tensor | None:
    dimensions = dimensions_of_a_node(node)
    if dimensions is None or not dimensions.reduced.issuperset(by_key.axes):
        return None
    terms = by_key.table.bool() if node.name == "any" else by_key.table.to(node.meta.dtype)
    if ((terms != 0) & (terms != 1)).any():  # a sum of lengths is more use as that
        return None
    return terms.double().sum([axis + 1 for axis in dimensions.reduced if axis is not None])


def _searched(node: Node, rows: torch.Tensor, value_of: ValueOf) -> torch.Tensor | None:
    """In the values of a sort, each place is the number of smaller ones."""
    values = node.inputs[0]
    if node.op is not aten.searchsorted.Tensor or len(node.inputs) != 2 or not is_sorted(values):
        return None
    if (wanted := value_of(node.inputs[1])) is None:
        return None
    counts_equals = node.kwargs.get("right") or node.kwargs.get("side") == "right"
    return rows <= wanted.reshape(-1) if counts_equals else rows < wanted.reshape(-1)


def is_sorted(values: Node) -> bool:
    is_of_a_sort = values.name == "sort" and values.args[1:] == (0,) and len(values.meta.shape) == 1
    return is_of_a_sort and not is_descending(values.inputs[0])


def is_descending(sort: Node) -> bool:
    return bool(sort.args[2] if len(sort.args) > 2 else sort.kwargs.get("descending"))


def _added_ones(node: Node, rows: torch.Tensor, value_of: ValueOf) -> torch.Tensor | None:
    """For `bincount`, and for ones that are added to zeros at the key."""
    if node.name != "bincount":
        zeros, index, ones = node.inputs
        start, terms = value_of(zeros), value_of(ones)
        if start is None or terms is None or start.any() or (terms != 1).any() or node.kwargs or not index.meta.shape:
            return None
    if len(node.meta.shape) != 1 or len(node.inputs) == 2:
        return None
    return (rows[..., None] == torch.arange(node.meta.numel)).sum(1)
