"""What a condition that holds says about integers: bounds, sums, and offsets that rise."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import torch

from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.dimensions import dimensions_of_a_node
from structeq.ir.graph import Node, completes, op_names, presumed
from structeq.ir.integers.analysis import Integers, is_integral
from structeq.ir.integers.linear import Array, Base, Linear
from structeq.ir.integers.ranges import ANYTHING, COMPARISONS, fits, of_dtype

NO_OVERFLOW = Assumption(Topic.DOMAIN, "the sums and differences of integers that an assert tests do not wrap")

_KEEPING_ALL = op_names("reshape view clone alias detach permute t transpose unsqueeze squeeze expand _to_copy")
_OPPOSITES = {"gt": "le", "ge": "lt", "lt": "ge", "le": "gt", "eq": "ne", "ne": "eq"}


def learn_from(integers: Integers, requirement: Node) -> None:
    if requirement.op is not completes:
        learn(integers, requirement.inputs[0] if requirement.op is presumed else requirement, True)
        return
    (call,) = requirement.inputs
    if call.name == "bincount":
        _limit(integers, call.inputs[0], 0, math.inf)
    elif call.name != "nll_loss_forward" and (dimensions := dimensions_of_a_node(call)):
        for position, dim in dimensions.indices.items():
            length, wraps = call.inputs[0].meta.shape[dim], call.name in ("index", "index_put")
            if all(operand.meta.numel for operand in call.inputs):
                _limit(integers, call.inputs[position], -length * wraps, length - 1)


def learn(integers: Integers, condition: Node, truth: bool) -> None:
    """That each of its elements has this truth."""
    for comparison, name in _comparisons_in(condition, truth):
        for sign, least in [(1, 0), (-1, 0)] if name == "eq" else [COMPARISONS[name]] if name != "ne" else []:
            left, right = comparison.args[:2]
            if isinstance(right, int) and is_integral(left) and fits((right, right), left.meta.dtype):
                _limit(integers, left, *((right + least, math.inf) if sign > 0 else (-math.inf, right - least)))
            if (difference := _difference(integers, comparison)) is not None:
                _note_not_negative(difference * sign - least)
                integers.forget()


def _comparisons_in(condition: Node, truth: bool) -> Iterator[tuple[Node, str]]:
    name = condition.name.removeprefix("logical_").removeprefix("bitwise_")
    if name in _OPPOSITES:
        yield condition, name if truth else _OPPOSITES[name]
    elif condition.inputs and condition.meta.numel and all(own.meta.dtype == torch.bool for own in condition.inputs):
        if name == "not":
            yield from _comparisons_in(condition.inputs[0], not truth)
        elif name in _KEEPING_ALL or name in (("and", "all") if truth else ("or", "any")):
            for operand in condition.inputs:
                yield from _comparisons_in(operand, truth)


def _difference(integers: Integers, comparison: Node) -> Linear | None:
    """A program that asserts `offsets.diff() >= 0` does not mean offsets whose differences wrap."""
    left, right = comparison.args[:2]
    is_wide = is_integral(left) and left.meta.dtype.itemsize >= 4 and left.name in ("sub", "sum")
    if is_wide and isinstance(right, int) and (form := integers.unwrapped_form(left)) and form.is_modest:
        low, high = form.ends
        integers.ignored_overflow |= not fits((low.min(), high.max()), left.meta.dtype)
        return form - right if abs(right) < 2**31 else None
    return integers.difference(comparison) if all(map(is_integral, comparison.inputs)) else None


def _limit(integers: Integers, node: Node, low: float, high: float) -> None:
    known = integers.range_of(node)
    if low <= known[0] and known[1] <= high:
        return
    while True:
        before = integers.limits.get(number := integers.numbering.of(node), ANYTHING)
        integers.limits[number] = max(low, before[0]), min(high, before[1])
        if node.name not in _KEEPING_ALL or not node.inputs or not node.meta.numel:
            break
        if not is_integral(source := node.inputs[0]) or not fits(of_dtype(source.meta.dtype), node.meta.dtype):
            break
        node = source
    integers.forget()


def _note_not_negative(form: Linear) -> None:
    if len(form.weights) == 1 and form.is_modest:
        ((base, weights),) = form.weights.items()
        for row, constant in zip(weights.reshape(-1, base.length), form.constant.reshape(-1)):
            _note_one(base, row, float(constant))


def _note_one(base: Base, row: Array, constant: float) -> None:
    """`row @ base + constant >= 0`."""
    (places,) = row.nonzero()
    pattern = row[places].tolist()
    if pattern == [1]:
        base.low[places] = np.maximum(base.low[places], -constant)
    elif pattern == [-1]:
        base.high[places] = np.minimum(base.high[places], constant)
    elif pattern == [-1, 1] and places[1] == places[0] + 1:
        base.steps[places[0]] = max(base.steps[places[0]], -constant)
    elif pattern == [1] * base.length:
        base.total = max(base.total[0], -constant), base.total[1]
    elif pattern == [-1] * base.length:
        base.total = base.total[0], min(base.total[1], constant)
