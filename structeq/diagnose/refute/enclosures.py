"""Showing by intervals that an input is in the domain, where it is too large for the reference to be run on it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from fractions import Fraction

import torch

from structeq.ir import intervals
from structeq.ir.graph import Position, Variable
from structeq.ir.intervals import ANY, UNIT, Interval
from structeq.ir.primitives import FUNCTIONS, PRIMITIVES
from structeq.normalise.nest import Nest, NormalGraph

_CHOICES = frozenset({"copy", "overlay", "max", "maximum", "minimum"})
_ROOTS = {"sqrt": Fraction(1, 2), "rsqrt": Fraction(-1, 2)}


def is_defined_on(graph: NormalGraph, range_of: Callable[[Variable], Interval]) -> bool:
    """Whether, over the reals, the graph raises nothing and is finite for all values in these ranges."""
    if graph.requirements or any(use.indices.node.varies for use in graph.index_uses):
        return False
    known: dict[Nest, Interval] = {}
    for nest in graph.nodes:
        if nest.dtype.is_complex:
            return False
        bounds = range_of(nest.attr) if nest.op == "variable" else _enclosure(nest, known)
        if bounds is None:
            return False
        known[nest] = bounds if nest.dtype.is_floating_point else _wrapped(bounds, nest.dtype)
    return True


def _wrapped(bounds: Interval, dtype: torch.dtype) -> Interval:
    if dtype == torch.bool:
        return UNIT
    whole = Interval(torch.iinfo(dtype).min, torch.iinfo(dtype).max)
    return Interval(math.floor(bounds.low), math.ceil(bounds.high)) if bounds.lies_in(whole) else whole


def _enclosure(nest: Nest, known: dict[Nest, Interval]) -> Interval | None:
    """None where the nest may be undefined."""
    op, operands = nest.op, [known[operand.node] for operand in nest.operands]
    if op in ("const", "table"):
        return _range_of_a_constant(nest)
    if op in ("call", "fn"):  # a draw, or the generator's position
        return ANY if isinstance(nest.attr.function, Position) and not operands else None
    if op == "iota":
        return Interval(0, nest.numel)
    if op in _CHOICES or op in ("where", "shift"):
        combined = intervals.larger if op == "maximum" else intervals.either
        return functools.reduce(combined, operands[op == "where" :])
    if op == "cast":
        is_exact = nest.dtype.itemsize > 1 or not nest.dtype.is_floating_point
        return operands[0] if is_exact else None
    if op == "add":
        return functools.reduce(intervals.plus, operands)
    if op in ("mul", "sum", "contract"):
        is_a_square = len(operands) == 2 and nest.operands[0] == nest.operands[1]
        term = intervals.power(operands[0], 2) if is_a_square else functools.reduce(intervals.times, operands)
        return intervals.times(term, intervals.point(math.prod(nest.inner)))
    if op in ("div", "floordiv", "truncdiv", "remainder", "fmod"):
        if not (operands[1].is_positive or operands[1].is_negative):
            return None
        return intervals.times(operands[0], _reciprocal(operands[1])) if op == "div" else ANY
    if op == "pow":
        return _power(*operands)
    if op in FUNCTIONS:
        return _image(op, operands[0])
    return ANY if op == "blank" or not nest.dtype.is_floating_point else None


def _range_of_a_constant(nest: Nest) -> Interval | None:
    value = torch.tensor(float(nest.attr[1]), dtype=torch.float64) if nest.op == "const" else nest.attr.value
    if value.is_meta or not value.numel() or not bool(value.double().isfinite().all()):
        return None
    return Interval(float(value.double().min()), float(value.double().max()))


def _reciprocal(bounds: Interval) -> Interval:
    return intervals.power(bounds, -1) if bounds.is_positive else intervals.power(bounds.negated(), -1).negated()


def _power(base: Interval, exponent: Interval) -> Interval | None:
    if exponent.low == exponent.high > 0 and (exponent.low % 1 == 0 or base.low >= 0):
        return intervals.power(base, Fraction(exponent.low))
    return Interval(0, math.inf, open_low=True) if base.is_positive else None


def _image(function: str, operand: Interval) -> Interval | None:
    primitive = PRIMITIVES[function]
    if primitive.domain is None or not operand.lies_in(primitive.domain):
        return None
    if function in _ROOTS:
        return intervals.power(operand, _ROOTS[function])
    return operand.negated() if function == "neg" else primitive.image(operand)
