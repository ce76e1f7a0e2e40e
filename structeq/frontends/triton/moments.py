"""Reductions and loops that merge means, sums of squared deviations and counts, as Welford's algorithm does.

Such a step is addition in other coordinates: the count, the sum and the sum of squares. That is proved of the code as
it is written, in each case of the conditions that it tests.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch

from structeq.frontends.triton.ttir import BasicBlock, Op, entry_of, ops_in

_ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "arith.addf": operator.add,
    "arith.subf": operator.sub,
    "arith.mulf": operator.mul,
    "arith.divf": lambda left, right: left / right if right.is_positive else sympy.nan,
}
_MAX_CONDITIONS = 4


class Roles(NamedTuple):
    """Positions among three values."""

    mean: int
    squares: int
    weight: int


class _Unreadable(Exception):
    pass


def merged(roles: Roles, values: Sequence[torch.Tensor], axis: int) -> list[torch.Tensor]:
    """The axis stays, with the size 1. The mean of no elements is 0."""
    means, squares, counts = (values[position] for position in roles)
    count = counts.sum(axis, keepdim=True)
    mean = (counts * means).sum(axis, keepdim=True) / count.where(count > 0, 1)
    deviations = means - mean
    total = (squares + counts * (deviations * deviations)).sum(axis, keepdim=True)
    results = dict(zip(roles, (mean, total, count)))
    return [results[position] for position in range(3)]


def reduced(roles: Roles, values: Sequence[torch.Tensor], axis: int) -> list[torch.Tensor]:
    """The mean of no elements depends on the order of lanes, and so holds anything."""
    results = [result.squeeze(axis) for result in merged(roles, values, axis)]
    mean = results[roles.mean]
    results[roles.mean] = mean.where(results[roles.weight] > 0, torch.empty_like(mean))
    return results


def roles_in_a_reduction(op: Op, constants: Mapping[str, Op], least_counts: Sequence[float | None]) -> Roles | None:
    """Counts are fixed, and never negative. Each is zero or positive, and the means are equal or not.

    For each operand that may be a count, `least_counts` has its least positive element.
    """
    if op.name != "tt.reduce" or len(least_counts) != 3:
        return None
    block = entry_of(op.regions[0])

    def adds_moments(roles: Roles) -> Iterator[bool]:
        for left_is_empty, right_is_empty, are_equal in itertools.product((False, True), repeat=3):
            is_one_or_more = (least_counts[roles.weight] or 0) >= 1  # as a guard like `maximum(count, 1)` needs
            left, right = (_unknown(roles, is_empty, is_one_or_more) for is_empty in (left_is_empty, right_is_empty))
            if are_equal:
                right[roles.mean] = left[roles.mean]
            values = dict(zip(block.parameters, [*left, *right]))
            result = _Evaluation(constants, values, left[roles.mean] - right[roles.mean]).results_of(block)
            yield _is_the_sum(roles, result, left, right)

    return _first_that(adds_moments, (roles for roles in _ORDERS if least_counts[roles.weight] is not None))


def roles_in_a_loop(op: Op, constants: Mapping[str, Op]) -> Roles | None:
    """For a loop that carries three tensors from zeros, and adds to them what each trip would make of zeros.

    That is one element, or none, so its squared deviations are 0.
    """
    block = entry_of(op.regions[0])
    counter, *carried = block.parameters
    if len(carried) != 3 or not all(name in constants and constants[name].constant == 0 for name in op.operands[3:]):
        return None
    steps, read = _steps_on(carried, block)
    given = {name: sympy.Dummy(real=True) for name in read if name not in constants}
    conditions = [step.operands[0] for step in ops_in({"": steps}) if step.name in ("arith.select", "scf.if")]
    firsts = _first_of_equals(block, constants)
    conditions = list(dict.fromkeys(firsts.get(name, name) for name in conditions if name in given))
    if len(conditions) > _MAX_CONDITIONS:
        return None
    start = constants.get(op.operands[0])
    in_the_first_trip = {
        step.results[0]
        for step in block.ops
        if (step.name, step.word, step.operands[:1]) == ("arith.cmpi", "eq", [counter])
        if start is not None
        and step.operands[1] in constants
        and constants[step.operands[1]].constant == start.constant
    }

    def adds_moments(roles: Roles) -> Iterator[bool]:
        zeros = [sympy.Integer(0)] * 3
        for answers in itertools.product((False, True), repeat=len(conditions)):
            inputs = given | dict(zip(conditions, answers))
            inputs |= {name: inputs[first] for name, first in firsts.items() if first in conditions}
            term = _Evaluation(constants, inputs | dict(zip(carried, zeros))).results_of(steps)
            yield bool(term[roles.weight].is_number and term[roles.weight].is_nonnegative)
            yield term[roles.squares] == 0 and (term[roles.weight] != 0 or term == zeros)
            if not any(inputs[name] for name in in_the_first_trip.intersection(conditions)):
                before = _unknown(roles, is_empty=False)
                after = _Evaluation(constants, inputs | dict(zip(carried, before))).results_of(steps)
                yield _is_the_sum(roles, after, before, term)

    return _first_that(adds_moments, iter(_ORDERS))


_ORDERS = [Roles(*order) for order in itertools.permutations(range(3))]


def _first_that(checks: Callable[[Roles], Iterator[bool]], candidates: Iterator[Roles]) -> Roles | None:
    try:
        return next((roles for roles in candidates if all(checks(roles))), None)
    except _Unreadable:
        return None


def _steps_on(carried: Sequence[str], block: BasicBlock) -> tuple[BasicBlock, set[str]]:
    """The ops that depend on the carried values, and the other values that they read."""
    steps, known, read = BasicBlock(), set(carried), set[str]()
    for op in block.ops:
        within = [op, *(inner for region in op.regions for inner in ops_in(region))]
        if op is block.ops[-1] or any(name in known for own in within for name in own.operands):
            steps.ops.append(op)
            known.update(name for own in within for name in own.results)
            read.update(name for own in within for name in own.operands)
    return steps, read - known


def _first_of_equals(block: BasicBlock, constants: Mapping[str, Op]) -> dict[str, str]:
    """For each comparison of integers, the first that has the same operands."""
    firsts, by_meaning = dict[str, str](), dict[object, str]()
    for op in (op for op in block.ops if op.name == "arith.cmpi"):
        operands = (constants[name].constant if name in constants else name for name in op.operands)
        firsts[op.results[0]] = by_meaning.setdefault((op.word, *operands), op.results[0])
    return firsts


def _unknown(roles: Roles, is_empty: bool, is_one_or_more: bool = False) -> list[Any]:
    values = [sympy.Dummy(real=True) for _ in roles]
    count = 1 + sympy.Dummy(nonnegative=True) if is_one_or_more else sympy.Dummy(positive=True)
    values[roles.weight] = sympy.Integer(0) if is_empty else count
    return values


def _larger(left: Any, right: Any) -> Any:
    if not ((left - right).is_nonnegative or (right - left).is_nonnegative):
        raise _Unreadable
    return left if (left - right).is_nonnegative else right


def _is_the_sum(roles: Roles, whole: Sequence[Any], *parts: Sequence[Any]) -> bool:
    def moments(values: Sequence[Any]) -> tuple[Any, Any, Any]:
        mean, squares, count = (values[position] for position in roles)
        return count, count * mean, squares + count * mean * mean

    return all(sympy.cancel(total - sum(terms)) == 0 for total, *terms in zip(*map(moments, (whole, *parts))))


class _Evaluation:
    """Of one lane. A quotient by what may be zero is NaN, which fails the proof unless it is not selected."""

    def __init__(self, constants: Mapping[str, Op], values: dict[str, Any], gap: Any = None) -> None:
        """`gap` is known not to be zero, unless it plainly is."""
        self._constants, self._values, self._gap = constants, values, gap

    def results_of(self, block: BasicBlock) -> list[Any]:
        for op in block.ops[:-1]:
            self._values.update(zip(op.results, self._apply(op, list(map(self._value_of, op.operands)))))
        return list(map(self._value_of, block.ops[-1].operands))

    def _value_of(self, name: str) -> Any:
        if name in self._values:
            return self._values[name]
        number = self._constants[name].constant if name in self._constants else None
        if not isinstance(number, float) or not sympy.sympify(number).is_finite:
            raise _Unreadable
        return sympy.Rational(number)

    def _apply(self, op: Op, given: list[Any]) -> list[Any]:
        if op.name in _ARITHMETIC:
            return [_ARITHMETIC[op.name](*given)]
        if op.name in ("arith.maxnumf", "arith.maximumf"):
            return [_larger(*given)]
        if op.name == "arith.cmpf" and op.word in ("oeq", "une"):
            return [self._is_zero(sympy.expand(given[0] - given[1])) == (op.word == "oeq")]
        if op.name == "arith.select" and type(given[0]) is bool:
            return [given[1] if given[0] else given[2]]
        if op.name == "scf.if" and type(given[0]) is bool and len(op.regions) == 2:
            branches = [self.results_of(entry_of(region)) for region in op.regions]
            return branches[not given[0]]
        raise _Unreadable

    def _is_zero(self, difference: Any) -> bool:
        is_a_gap = self._gap is not None and difference in (self._gap, -self._gap)
        if not (difference == 0 or is_a_gap or difference.is_positive or difference.is_negative):
            raise _Unreadable
        return bool(difference == 0)
