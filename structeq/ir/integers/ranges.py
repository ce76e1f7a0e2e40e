"""Bounds on all elements of an integer tensor, from those of its operands."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from structeq.ir.graph import Node, Variable, op_names
from structeq.ir.integers.linear import LARGEST
from structeq.ir.moves import only_selects
from structeq.runtime import private

Range = tuple[float, float]

ANYTHING: Range = (-math.inf, math.inf)
COMPARISONS = {"gt": (1, 1), "ge": (1, 0), "lt": (-1, 1), "le": (-1, 0)}
"""Each holds where `sign * (left - right) >= least`."""

_PICKING = op_names("index index_select gather amax amin repeat roll split split_with_sizes unbind _to_copy")


def of_dtype(dtype: torch.dtype) -> Range:
    """The integers that it holds exactly."""
    if dtype == torch.bool:
        return 0, 1
    if dtype.is_floating_point:
        return -2 / torch.finfo(dtype).eps, 2 / torch.finfo(dtype).eps
    return torch.iinfo(dtype).min, torch.iinfo(dtype).max


def fits(bounds: Range, dtype: torch.dtype) -> bool:
    low, high = of_dtype(dtype)
    return low <= bounds[0] and bounds[1] <= high


def range_from_operands(node: Node, range_of: Callable[[Any], Range]) -> Range:
    """`range_of` takes a node or a number."""
    limits, bounds = of_dtype(node.meta.dtype), _unwrapped(node, range_of)
    if isinstance(node.op, Variable):
        bounds = max(bounds[0], limits[0]), min(bounds[1], limits[1])
    low, high = bounds if fits(bounds, node.meta.dtype) else limits
    return (low if low >= -LARGEST else -math.inf), (high if high <= LARGEST else math.inf)


def _unwrapped(node: Node, range_of: Callable[[Any], Range]) -> Range:
    if isinstance(node.op, Variable):
        low, high = (end if bound is None else bound for bound, end in zip(node.op.bounds, ANYTHING))
        return float(np.ceil(low)), float(np.floor(high))
    if part := _stacked_part(node):
        return range_of(part)
    if node.op is operator.getitem:
        return _of_a_result(node.inputs[0], node.args[1], range_of)
    if not isinstance(node.op, private.Op) or not node.inputs or "alpha" in node.kwargs:
        return ANYTHING
    name, args = node.name, list[Any]((*node.args, None, None))
    if only_selects(node) or (name in _PICKING and node.meta.dtype != torch.bool):
        return range_of(args[0])
    if name in ("cat", "stack", "where", "masked_fill"):
        options = {"where": args[1:3], "masked_fill": args[0:3:2]}.get(name, args[0])
        lows, highs = zip(*map(range_of, options))
        return min(lows), max(highs)
    if name in ("argmax", "argmin"):
        return 0, node.inputs[0].meta.numel // max(node.meta.numel, 1) - 1
    if name in ("sum", "cumsum") and node.meta.numel:
        source = node.inputs[0].meta
        count = source.numel // node.meta.numel if name == "sum" else (source.shape or (1,))[args[1]]
        low, high = range_of(args[0])
        return (min(low, low * count), max(high, high * count)) if count else (0, 0)
    if name in ("clamp", "clamp_min", "clamp_max"):
        least, most = (None, args[1]) if name == "clamp_max" else args[1:3]
        bounds = range_of(args[0]) if least is None else _each(max, range_of(args[0]), range_of(least))
        return bounds if most is None else _each(min, bounds, range_of(most))
    if node.meta.dtype == torch.bool:
        return _of_a_condition(node, [range_of(own) for own in node.args[:2] if not isinstance(own, list)])
    return _of_arithmetic(node, range_of(args[0]), range_of(args[1])) if len(node.args) == 2 else ANYTHING


def _stacked_part(node: Node) -> Node | None:
    """Such as one coordinate of `nonzero`."""
    call = node.inputs[0] if node.op is operator.getitem else node
    if call.name not in ("select", "unbind") or (stack := call.inputs[0]).name != "stack":
        return None
    dims = {(*own.args, 0)[1] % len(stack.meta.shape) for own in (call, stack)}
    part: Node | None = stack.args[0][node.args[-1]] if len(dims) == 1 else None
    return part


def _of_a_result(call: Node, position: int, range_of: Callable[[Any], Range]) -> Range:
    if not isinstance(call.op, private.Op) or not call.inputs:
        return ANYTHING
    source = call.inputs[0]
    if call.name in ("sort", "topk", "max", "min") and position == 1:
        place = 2 if call.name == "topk" else 1
        dim = call.args[place] if len(call.args) > place else call.kwargs.get("dim", -1)
        return 0, (source.meta.shape or (1,))[dim] - 1
    return range_of(source) if call.name in _PICKING | {"sort", "topk", "max", "min"} else ANYTHING


def _each(function: Callable[[float, float], float], first: Range, second: Range) -> Range:
    return function(first[0], second[0]), function(first[1], second[1])


def _of_arithmetic(node: Node, left: Range, right: Range) -> Range:
    name = "floor_divide" if node.kwargs.get("rounding_mode") == "floor" else node.name
    if name in ("maximum", "minimum"):
        return _each(max if name == "maximum" else min, left, right)
    if name in ("add", "sub"):
        return _each(operator.add, left, right if name == "add" else (-right[1], -right[0]))
    if name == "remainder" and right[0] > 0:
        return 0, min(right[1] - 1, left[1] if left[0] >= 0 else math.inf)
    if all(map(math.isfinite, (*left, *right))) and (name == "mul" or (name == "floor_divide" and right[0] > 0)):
        corners = [first * second if name == "mul" else first // second for first in left for second in right]
        return min(corners), max(corners)
    return ANYTHING


def _of_a_condition(node: Node, operands: list[Range]) -> Range:
    name, (left, *others) = node.name.removeprefix("logical_").removeprefix("bitwise_"), operands
    if name in (*COMPARISONS, "eq", "ne"):
        is_exact = all(
            fits(bounds, own) for own in {own.meta.dtype for own in node.inputs} - {torch.int64} for bounds in operands
        )
        low, high = _each(operator.sub, left, others[0][::-1]) if is_exact else ANYTHING
        return truth_of(name, low, high)
    if any(own.meta.dtype != torch.bool for own in node.inputs) or not node.inputs[0].meta.numel:
        return 0, 1
    if name in ("and", "or"):
        return _each(min if name == "and" else max, left, others[0])
    return (1 - left[1], 1 - left[0]) if name == "not" else left if name in ("all", "any", "_to_copy") else (0, 1)


def truth_of(name: str, low: Any, high: Any) -> tuple[Any, Any]:
    """Bounds on a comparison, from those on the difference of its operands. They may be arrays."""
    if name in COMPARISONS:
        sign, least = COMPARISONS[name]
        return (low >= least, high >= least) if sign > 0 else (-high >= least, -low >= least)
    is_zero, may_be_zero = (low == 0) & (high == 0), (low <= 0) & (high >= 0)
    return (is_zero, may_be_zero) if name == "eq" else (may_be_zero == 0, is_zero == 0)
