"""Tensors that are a function of one key with few values, such as an expert's number, element by element.

The function is a table, which the real ops compute. A sum over the whole key is then linear in the key's counts.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from structeq.ir.dimensions import dimensions_of_a_node
from structeq.ir.evaluate import UNINITIALISED
from structeq.ir.graph import Meta, Node, map_nodes, op_names
from structeq.runtime import private

MAX_VALUES = 1025
_MAX_DEPTH = 24
_MAX_TABLE = 1 << 21
_ELEMENTWISE = op_names("""
    _to_copy clone alias detach eq ne lt le gt ge logical_not logical_and logical_or bitwise_not bitwise_and bitwise_or
    add sub rsub mul neg floor_divide remainder clamp clamp_min clamp_max where masked_fill
""")
_VIEWS = op_names("permute t transpose unsqueeze squeeze select slice")


class ByKey(NamedTuple):
    key: Node
    lowest: int  # of the key's values
    axes: tuple[int, ...]  # together they run over each of the key's elements once
    table: torch.Tensor  # with a row for each of the key's values, in which those axes have size 1
    is_in_order: bool = True  # of the key's own elements


class Keys:
    def __init__(
        self,
        range_of: Callable[[Node], tuple[float, float]],
        value_of: Callable[[Node], torch.Tensor | None],
        number_of: Callable[[Node], int],
    ) -> None:
        self._range_of, self._value_of, self._number_of = range_of, value_of, number_of
        self._known: dict[Node, ByKey | None] = {}

    def of(self, node: Node, depth: int = 0) -> ByKey | None:
        """A node that is no function of another key is its own."""
        if node not in self._known:
            is_eligible = isinstance(node.meta, Meta) and node.varies and node.meta.numel > 1
            derived = self._derived(node, depth) if is_eligible and depth < _MAX_DEPTH else None
            self._known[node] = derived or (self._itself(node) if is_eligible else None)
        return self._known[node]

    def _itself(self, node: Node) -> ByKey | None:
        if node.meta.dtype.is_floating_point or node.meta.dtype.is_complex or node.op in UNINITIALISED:
            return None
        low, high = self._range_of(node)
        if not high - low < MAX_VALUES:
            return None
        with private.outside_modes():
            table = torch.arange(int(low), int(high) + 1).to(node.meta.dtype).reshape(-1, *[1] * len(node.meta.shape))
        return ByKey(node, int(low), tuple(axis for axis, size in enumerate(node.meta.shape) if size > 1), table)

    def _derived(self, node: Node, depth: int) -> ByKey | None:
        name = node.name
        if node.op is operator.getitem:
            is_sorted = name == "sort" and node.args[1] == 0 and len(node.meta.shape) == 1
            found = self.of(node.inputs[0].inputs[0], depth + 1) if is_sorted else None
            return found._replace(is_in_order=False) if found and found.axes == (0,) else None
        if not isinstance(node.op, private.Op):
            return None
        if name in _ELEMENTWISE:
            return self._elementwise(node, depth)
        is_a_reshape = name in ("reshape", "view") and node.meta.dtype == node.inputs[0].meta.dtype
        if (is_a_reshape or name in _VIEWS) and (source := self.of(node.inputs[0], depth + 1)):
            return _reshaped(source, node) if is_a_reshape else _viewed(source, node)
        return None

    def _elementwise(self, node: Node, depth: int) -> ByKey | None:
        rank, tables, found = len(node.meta.shape), dict[Node, torch.Tensor](), list[ByKey]()
        if node.name not in ("_to_copy", "clone") and any(own.meta.dtype.is_floating_point for own in node.inputs):
            return None
        for operand in node.inputs:
            added = rank - len(operand.meta.shape)
            if (value := self._value_of(operand)) is not None:
                tables[operand] = value
            elif own := self.of(operand, depth + 1):
                found.append(own._replace(axes=tuple(axis + added for axis in own.axes)))
                with private.outside_modes():
                    tables[operand] = own.table[(slice(None), *[None] * added)]
            else:
                return None
        if not found:
            return None
        first, *others = found
        kinds = {(self._number_of(own.key), own.lowest, len(own.table), own.axes) for own in found}
        if len(kinds) > 1 or (others and not all(own.is_in_order for own in found)):
            return None
        shapes = (((1,) * (rank + 1) + tuple(table.shape))[table.dim() + 1 :] for table in tables.values())
        if any(shape[axis] > 1 for shape in shapes for axis in first.axes):
            return None
        if len(first.table) * node.meta.numel // first.key.meta.numel > _MAX_TABLE:
            return None
        args, kwargs = map_nodes((node.args, node.kwargs), tables.__getitem__)
        try:
            with private.outside_modes():
                return first._replace(table=node.op(*args, **{k: v for k, v in kwargs.items() if k != "memory_format"}))
        except RuntimeError:  # a division by one of the values
            return None


def _viewed(source: ByKey, node: Node) -> ByKey | None:
    dimensions = dimensions_of_a_node(node)
    labels = [dimensions.operands[0][axis] for axis in source.axes] if dimensions else [None]
    if dimensions is None or None in labels:
        return None
    axes = [dimensions.results[0].index(label) for label in labels]
    with private.outside_modes():  # the rows go through the view in the place of one of the key's axes
        viewed = node.op(source.table.transpose(0, source.axes[0] + 1)[0], *node.args[1:], **node.kwargs)
        table = viewed[None].transpose(0, axes[0] + 1)
    if any(table.shape[1 + axis] != (1 if axis in axes else size) for axis, size in enumerate(node.meta.shape)):
        return None
    is_in_order = source.is_in_order and axes == sorted(axes)
    return source._replace(axes=tuple(sorted(axes)), table=table, is_in_order=is_in_order)


def _reshaped(source: ByKey, node: Node) -> ByKey | None:
    """The key's axes must not mix with others."""
    before, after = node.inputs[0].meta.shape, node.meta.shape
    stretches = []  # of strides, and whether each is the key's
    long = (axis for axis, size in enumerate(before) if size > 1)
    for is_the_keys, run in itertools.groupby(long, source.axes.__contains__):
        first, *_, last = [*run] * 2
        stretches.append((math.prod(before[:first]), math.prod(before[: last + 1]), is_the_keys))
    axes = []
    for axis in (axis for axis, size in enumerate(after) if size > 1):
        start, end = math.prod(after[:axis]), math.prod(after[: axis + 1])
        owner: Any = next((own for own in stretches if own[0] <= start and end <= own[1]), None)
        if owner is None:
            return None
        axes += [axis] * owner[2]
    with private.outside_modes():
        table = source.table.reshape(-1, *(1 if axis in axes else size for axis, size in enumerate(after)))
    return source._replace(axes=tuple(axes), table=table)
