"""A reduction that merges means, sums of squared deviations and counts, as Welford's and Chan's algorithms do.

Such a function is addition in other coordinates: the count, the sum and the sum of squares. That is proved of the
function as it is written, in each case of the equalities that it tests.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from structeq.frontends.triton.block_ops import in_full
from structeq.frontends.triton.known import GRID_RANK
from structeq.frontends.triton.ttir import BasicBlock, Op, entry_of

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "arith.addf": operator.add,
    "arith.subf": operator.sub,
    "arith.mulf": operator.mul,
    "arith.divf": operator.truediv,
}


class Roles(NamedTuple):
    """Positions among the operands."""

    mean: int
    squares: int
    weight: int


class _Unreadable(Exception):
    pass


def roles_in(op: Op, constants: Mapping[str, Op], are_counts: Sequence[bool]) -> Roles | None:
    """None unless it is such a reduction. Counts are fixed, and never negative."""
    if op.name != "tt.reduce" or len(are_counts) != 3:
        return None
    orders = (Roles(*order) for order in itertools.permutations(range(3)) if are_counts[order[2]])
    return next((roles for roles in orders if _adds_moments(entry_of(op.regions[0]), constants, roles)), None)


def merged(op: Op, roles: Roles, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The mean of no elements depends on the order of lanes, and so holds anything."""
    axis, wholes = GRID_RANK + op.axis, [in_full(operand, op.types[0].shape) for operand in operands]
    means, squares, counts = (wholes[position] for position in roles)
    count = counts.sum(axis, keepdim=True)
    mean = (counts * means).sum(axis, keepdim=True) / count.where(count > 0, 1)
    deviations = means - mean
    total = (squares + counts * (deviations * deviations)).sum(axis, keepdim=True)
    results = dict(zip(roles, (mean.where(count > 0, torch.empty_like(mean)), total, count)))
    return [results[position].squeeze(axis) for position in range(3)]


def _adds_moments(block: BasicBlock, constants: Mapping[str, Op], roles: Roles) -> bool:
    """The cases: each count is zero or positive, and the means are equal or not."""
    for signs in itertools.product((False, True), repeat=3):
        sides = [[sympy.Dummy(real=True) for _ in range(3)] for _ in range(2)]
        for side, is_zero in zip(sides, signs):
            side[roles.weight] = sympy.Integer(0) if is_zero else sympy.Dummy(positive=True)
        if signs[2]:
            sides[1][roles.mean] = sides[0][roles.mean]
        gap = sides[0][roles.mean] - sides[1][roles.mean]
        try:
            result = _evaluated(block, constants, [*sides[0], *sides[1]], gap)
        except _Unreadable:
            return False
        moments = (_moments(*(values[position] for position in roles)) for values in (result, *sides))
        if any(sympy.cancel(whole - left - right) != 0 for whole, left, right in zip(*moments)):
            return False
    return True


def _moments(mean: Any, squares: Any, count: Any) -> tuple[Any, Any, Any]:
    return count, count * mean, squares + count * mean * mean


def _evaluated(block: BasicBlock, constants: Mapping[str, Op], arguments: list[Any], gap: Any) -> list[Any]:
    """A quotient by what may be zero is NaN, which fails the proof unless it is not selected."""
    values = dict(zip(block.parameters, arguments))

    def value_of(name: str) -> Any:
        if name in values:
            return values[name]
        if name not in constants or not sympy.sympify(constants[name].constant).is_finite:
            raise _Unreadable
        return sympy.Rational(constants[name].constant)

    for step in block.ops[:-1]:
        given = list(map(value_of, step.operands))
        if step.name == "arith.divf" and not given[1].is_positive:
            result = sympy.nan
        elif step.name in _ARITHMETIC:
            result = _ARITHMETIC[step.name](*given)
        elif step.name == "arith.cmpf" and step.word in ("oeq", "une"):
            result = _is_zero(sympy.expand(given[0] - given[1]), gap) == (step.word == "oeq")
        elif step.name == "arith.select":
            result = given[1] if given[0] else given[2]
        else:
            raise _Unreadable
        values[step.results[0]] = result
    return list(map(value_of, block.ops[-1].operands))


def _is_zero(difference: Any, gap: Any) -> bool:
    if difference != 0 and difference not in (gap, -gap) and not (difference.is_positive or difference.is_negative):
        raise _Unreadable
    return bool(difference == 0)
