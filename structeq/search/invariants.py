"""Guessing the closed form of a recurrence `h = a * h + b`. The logic checks each guess."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch

from structeq.logic.induction import ScaledSum, Shift, readers_of
from structeq.normalise import folding
from structeq.normalise.builder import Builder
from structeq.normalise.nest import PASSING, Nest, Recurrence, nests_under
from structeq.normalise.recurrences import moments_of
from structeq.normalise.substitution import Substitution
from structeq.normalise.value import Value

_MAX_DEPTH = 32


class _Linear(NamedTuple):
    """`product(factors) * read + rest`. A factor counts where its condition holds, and is 1 elsewhere."""

    read: Value
    factors: list[tuple[Value, Value | None]]
    rest: Value


def scaled_sum(builder: Builder, recurrence: Recurrence, others: Sequence[Recurrence]) -> ScaledSum | None:
    own = moments_of(builder, recurrence)
    update = _linear_in(recurrence.before, own.after, readers_of(recurrence.before, own.after.node))
    if update is None or update.read.region != own.before.region or not own.before.dtype.is_floating_point:
        return None
    states = [other for other in others if other is not recurrence and other.shape[:2] == recurrence.shape[:2]]
    shifts, gates, zeros = [], [], dict[Nest, Nest]()
    for factor, condition in update.factors:
        if found := next(filter(None, (_as_a_shift(factor, state) for state in states)), None):
            shifts.append(found[0])
            zeros |= {node: builder.copy(builder.constant(0, node.dtype, [node.numel])).node for node in found[1]}
        elif (exponent := _logarithm(factor)) is not None:
            gates.append(exponent if condition is None else condition.where(exponent, 0))
        else:
            return None
    gate = functools.reduce(operator.add, gates) if gates else None
    return ScaledSum(shifts, gate, Substitution(builder, zeros).value(update.rest))


def _unwrapped(value: Value) -> Value:
    value = value.forwarded()
    while value.node.op == "cast" and (operands := folding.operands_of(value)):
        value = operands[0].forwarded()
    return value


def _logarithm(factor: Value) -> Value | None:
    """None unless the factor is plainly positive."""
    value = _unwrapped(factor)
    if value.node.op == "exp" and (operands := folding.operands_of(value)):
        return operands[0]
    node = value.node
    is_bounded = node.op == "variable" and (node.attr.bounds[0] or 0) > 0
    return factor.apply("log") if node.op in ("exp2", "sigmoid") or is_bounded or (value.number or 0) > 0 else None


def _as_a_shift(factor: Value, state: Recurrence) -> tuple[Shift, list[Nest]] | None:
    """For `exp(rate * (old - new))`, where `new` is the maximum of the old state and more. Also gives such maxima."""
    value = _unwrapped(factor)
    if value.node.op == "where" and (choices := folding.operands_of(value)) and choices[1].number is not None:
        value = _unwrapped(choices[2])  # a guard against `-inf - -inf`
    if value.node.op not in ("exp", "exp2") or not (operands := folding.operands_of(value)):
        return None
    beneath = nests_under([value.node], lambda node: node.serial < state.before.serial)
    old = {state.before}
    old.update(node for node in beneath if node.op in PASSING and node.operands[0].node in old)
    maxima = [node for node in beneath if node.op == "maximum" and any(own.node in old for own in node.operands)]
    readers = readers_of(state.before, value.node).difference(*(readers_of(node, value.node) for node in maxima))
    for node in beneath:  # a difference of the two reads the old state too
        if node.op in ("add", "mul", "neg", "div", *PASSING) and any(own.node in readers for own in node.operands):
            readers.add(node)
    if not maxima or (exponent := _linear_in(state.before, operands[0], readers)) is None:
        return None
    rate = functools.reduce(operator.mul, (own for own, _ in exponent.factors), factor.like(1).expand(factor.shape))
    return Shift(state, exponent.read.offset, exponent.read.dims[2], value.node.op, rate), maxima


def _linear_in(leaf: Nest, value: Value, readers: set[Nest], depth: int = 0) -> _Linear | None:
    value = _unwrapped(value)
    op = value.node.op
    if value.node is leaf:
        return _Linear(value, [], value.like(0).expand(value.shape))
    operands = (
        folding.operands_of(value) if op in ("add", "mul", "div", "neg", "where") and depth < _MAX_DEPTH else None
    )
    reading = [operand for operand in operands or () if operand.node in readers]
    parts = [part for operand in reading if (part := _linear_in(leaf, operand, readers, depth + 1))]
    if not operands or not parts or len(parts) < len(reading):
        return None
    if op == "where":
        return _chosen(operands[0].to(torch.bool), *parts) if reading == operands[1:] else None
    (read, factors, rest), others = parts[0], [operand for operand in operands if operand is not reading[0]]
    if len(parts) > 1 or (op == "div" and reading[0] is not operands[0]):
        return None
    if op == "add":
        return _Linear(read, factors, functools.reduce(operator.add, others, rest))
    factor = value.like(-1).expand(value.shape) if op == "neg" else others[0] if op == "mul" else 1 / others[0]
    return _Linear(read, [*factors, (factor, None)], rest if rest.number == 0 else rest * factor)


def _chosen(condition: Value, chosen: _Linear, other: _Linear) -> _Linear | None:
    """Where both sides scale the value, they are taken to do so alike, as those of a test for the diagonal do."""
    rest = condition.where(chosen.rest, other.rest)
    if chosen.factors and other.factors:
        return chosen._replace(rest=rest)
    scaling, holds = (chosen, condition) if chosen.factors else (other, ~condition)
    return _Linear(
        scaling.read, [(own, holds if more is None else holds & more) for own, more in scaling.factors], rest
    )
