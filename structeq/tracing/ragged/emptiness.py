"""What a graph's nodes come to where a count from data is zero."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import torch

from structeq.ir.graph import Node, op_names
from structeq.ir.integers import Integers, Linear
from structeq.ir.integers.analysis import is_integral
from structeq.ir.integers.counts import as_a_count
from structeq.ir.integers.ranges import COMPARISONS
from structeq.ir.moves import only_selects
from structeq.runtime import private

aten = torch.ops.aten

_ZEROS = Node(None, (), {}, None, None)  # type: ignore[arg-type]
_KEEPING_ZEROS = op_names("_to_copy sum neg")
_ADDING = op_names("index_add scatter_add index_put")
_PRODUCTS = op_names("mm bmm mv dot")


def may_test_a_count(condition: Node) -> bool:
    """By its last ops alone."""
    while only_selects(condition) or condition.name in ("logical_not", "bitwise_not"):
        condition = condition.inputs[0]
    return condition.name in (*COMPARISONS, "eq", "ne", "any") and all(map(is_integral, condition.inputs))


def count_behind(integers: Integers, condition: Node, truth: bool) -> Linear | None:
    """A number that is never negative, and is zero wherever the condition does not have this truth."""
    count = _candidate(integers, condition, truth)
    return count if count and count.ends[0].min() >= 0 else None


def _candidate(integers: Integers, condition: Node, truth: bool) -> Linear | None:
    """Wherever it is not negative."""
    name = condition.name
    if name in ("logical_not", "bitwise_not") and condition.inputs[0].meta.dtype == torch.bool:
        return _candidate(integers, condition.inputs[0], not truth)
    if name == "any":
        return integers.counted(as_a_count(condition, integers.keys, integers.value_of)) if truth else None
    if only_selects(condition) and (count := _candidate(integers, source := condition.inputs[0], truth)):
        with private.outside_modes():
            positions = torch.arange(source.meta.numel).reshape(source.meta.shape)
            return count.taken(condition.op(positions, *condition.args[1:], **condition.kwargs).numpy())
    if name == "ne" and truth and condition.args[1:] == (0,) and condition.inputs[0].meta.dtype == torch.bool:
        return _candidate(integers, condition.inputs[0], truth)
    if name not in (*COMPARISONS, "eq", "ne") or (difference := integers.difference(condition)) is None:
        return None
    if name in COMPARISONS:
        sign, least = COMPARISONS[name]
        return difference * sign - (least - 1) if truth else difference * -sign + least
    return difference if truth == (name == "ne") else None


def vanishes_with(form: Linear | None, count: Linear) -> bool:
    """Whether it is 0 wherever the count is."""
    return form is not None and bool((count * 1024 + form * np.array([1, -1])).ends[0].min() >= 0)


class WhenEmpty:
    def __init__(self, empty_masks: set[Node | None], oldest: int) -> None:
        """Nodes from before the serial `oldest` are taken as they are."""
        self._empty_masks, self._oldest = empty_masks, oldest
        self._of = functools.cache(self._simplest)

    def are_equal(self, new: Node, old: Node) -> bool:
        return self._of(new) is old

    def _simplest(self, node: Any) -> Any:
        if type(node) is not Node:
            return _ZEROS if node == 0 else None
        if node in self._empty_masks:
            return _ZEROS
        if node.serial < self._oldest or not isinstance(node.op, private.Op):
            return node
        name, args = node.name, node.args
        if name in ("zeros", "zeros_like", "new_zeros") or (name == "full" and args[1] == 0):
            return _ZEROS
        if only_selects(node) or name in _KEEPING_ZEROS:
            return self._standing_for(node, args[0], is_exact=name in ("alias", "clone", "_to_copy"))
        if name == "where" and self._of(args[0]) is _ZEROS:
            return self._standing_for(node, args[2])
        if name in _PRODUCTS or (name == "gt" and args[1] == 0):
            return _ZEROS if all(self._of(own) is _ZEROS for own in args) else node
        if (
            name in ("add", "addmm")
            and node.kwargs.get("beta", 1) == 1
            and all(self._of(own) is _ZEROS for own in args[1:])
        ):
            return self._standing_for(node, args[0])
        adds = name in _ADDING and (name != "index_put" or args[3:4] == (True,))
        return self._standing_for(node, args[0]) if adds and self._of(node.inputs[-1]) is _ZEROS else node

    def _standing_for(self, node: Node, operand: Node, is_exact: bool = True) -> Any:
        simplest = self._of(operand)
        is_alike = is_exact and (operand.meta.shape, operand.meta.dtype) == (node.meta.shape, node.meta.dtype)
        return simplest if simplest is _ZEROS or is_alike else node
