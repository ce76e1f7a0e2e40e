"""Integers and masks that follow from program ids, ranges and scalar arguments.

Each is an index expression of the grid's axes and of the block's, which are numbered after those. The grid has three
axes of programs, and then two for the trips of loops.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from structeq.index import enumeration, expressions, solving
from structeq.index.expressions import NEVER, Array, Atom, Axis, Conditions, Expression, Lookup, position

PROGRAM_RANK, GRID_RANK = 3, 5


class Widening(NamedTuple):
    """A narrow integer that depends on data was widened. It is `start + scale * data` only if that fits its type."""

    start: Expression
    scale: int
    bits: int
    limits: tuple[int, int]
    data: torch.Tensor | None = None  # where that is not the data of the value that it became a part of

    def fits(self, number: int) -> bool:
        """Where the data of the whole value is that number."""
        low, high = (self.start + self.scale * number).envelope
        return self.data is None and self.limits[0] <= low and high <= self.limits[1]


class Deferred:
    """A tensor that is recorded when it is first needed. A loop makes chains of these that would overflow the stack."""

    def __init__(self, compute: Callable[[], torch.Tensor], operands: Iterable[Known]) -> None:
        self._compute, self._needs = compute, [operand.as_tensor for operand in operands]
        self._tensor: torch.Tensor | None = None

    def __call__(self) -> torch.Tensor:
        pending = [self]
        while pending:
            if waiting := [own for own in pending[-1]._needs if isinstance(own, Deferred) and own._tensor is None]:
                pending += waiting
            elif (ready := pending.pop())._tensor is None:
                ready._tensor = ready._compute()
        assert self._tensor is not None
        return self._tensor


@dataclass(frozen=True)
class Known:
    """`expression + scale * data`. For a mask, the conjunction of the conditions and the data."""

    rank: int  # of the block
    as_tensor: Callable[[], torch.Tensor]  # the same value, computed in the graph
    expression: Expression = dataclasses.field(default_factory=Expression)
    is_mask: bool = False
    conditions: Conditions = ()
    data: torch.Tensor | None = None
    scale: int = 1
    has_wrapped: bool = False  # it left the range of its 32 bits
    widenings: tuple[Widening, ...] = ()

    @property
    def number(self) -> int | None:
        """The value, if it is the same throughout."""
        if self.conditions == (NEVER,):
            return 0
        if self.data is not None or self.conditions or self.expression.terms:
            return None
        return 1 if self.is_mask else self.expression.constant

    @property
    def as_an_integer(self) -> Expression:
        """Without the data."""
        return expressions.indicator(self.conditions) if self.is_mask else self.expression

    @property
    def table(self) -> Array:
        """Without the data."""
        if self.is_mask:
            return enumeration.truth_table_of(self.conditions, GRID_RANK + self.rank)
        return enumeration.table_of(self.expression, GRID_RANK + self.rank)


def is_of_programs(axes: Iterable[Axis]) -> bool:
    return all(axis.number < PROGRAM_RANK for axis in axes)


def is_of_lanes(axes: Iterable[Axis]) -> bool:
    """Or of trips: of what one program does."""
    return all(axis.number >= PROGRAM_RANK for axis in axes)


def are_equal(first: object, second: object) -> bool:
    """Whether both are known, and shown to be the same in every lane."""
    if not (isinstance(first, Known) and isinstance(second, Known) and first.data is second.data is None):
        return False
    return solving.is_always_zero(first.as_an_integer - second.as_an_integer)


def rises_along(value: Known, number: int) -> bool:
    """Whether it is known never to fall along that axis."""
    if value.data is not None:
        return False
    whole, axis = value.as_an_integer, next((own for own in value.as_an_integer.axes if own.number == number), None)
    if axis is None:
        return True
    before, after = (whole.substituted({axis: position(number, axis.size - 1) + shift}) for shift in (0, 1))
    return solving.is_never_negative(after - before)


def _unrecorded() -> torch.Tensor:
    raise AssertionError("whoever computes a value says how the graph does")


def integer(expression: Expression, rank: int) -> Known:
    """Its `as_tensor` is still to be set."""
    return Known(rank, _unrecorded, expression)


def mask(conditions: Conditions, rank: int) -> Known:
    """Its `as_tensor` is still to be set. Conditions that always hold are dropped, and a clash among them shows."""
    kept = expressions.all_of(conditions)
    kept = tuple(own for own in kept if own.is_affine or not solving.is_never_negative(own))
    for group in expressions.groups_of([], kept):
        own = tuple(condition for condition in kept if condition.axes <= group)
        if (len(own) > 1 or not own[0].is_affine) and solving.bounds_of(Expression(), own) is None:
            kept = (NEVER,)
    return Known(rank, _unrecorded, is_mask=True, conditions=kept)


def conjunction(masks: Sequence[Known]) -> Known:
    """Of masks that have one rank, and no data."""
    needed = [own for own in masks if not own.number]
    if not needed:
        return constant(True, masks[0].rank)
    both = mask(tuple(condition for own in needed for condition in own.conditions), needed[0].rank)
    as_tensor = Deferred(lambda: functools.reduce(torch.logical_and, [own.as_tensor() for own in needed]), needed)
    return dataclasses.replace(both, as_tensor=as_tensor)


def negation(value: Known) -> Known:
    """Of a mask with no data."""
    opposite = mask(expressions.negation(value.conditions), value.rank)
    return dataclasses.replace(opposite, as_tensor=Deferred(lambda: ~value.as_tensor(), [value]))


def constant(value: int | bool, rank: int) -> Known:
    shape = (1,) * (GRID_RANK + rank)
    if isinstance(value, bool):
        conditions = () if value else (NEVER,)
        return Known(rank, lambda: torch.full(shape, value, dtype=torch.bool), is_mask=True, conditions=conditions)
    return Known(rank, lambda: torch.full(shape, value, dtype=torch.int64), Expression(value))


def progression(start: int, stop: int, axis: int, rank: int) -> Known:
    if stop - start == 1:
        return constant(start, rank)
    shape = [stop - start if k == axis else 1 for k in range(GRID_RANK + rank)]
    return Known(rank, lambda: torch.arange(start, stop).view(shape), position(axis, stop - start) + start)


def from_table(table: Array) -> Known:
    """Each of its axes is one of the grid's or the block's, or has the size 1."""
    value = _looked_up(table, [position(*axis) for axis in enumerate(table.shape)], table.ndim - GRID_RANK)
    return dataclasses.replace(value, as_tensor=lambda: torch.from_numpy(value.table.copy()))


def from_data(tensor: torch.Tensor) -> Known:
    return Known(tensor.dim() - GRID_RANK, lambda: tensor, is_mask=tensor.dtype == torch.bool, data=tensor)


def tabulated(function: Callable[..., Array], operands: Sequence[Known]) -> Known:
    """Any function, as a table over the lanes, or over the digits of an offset where the lanes are too many.

    Its `as_tensor` is still to be set.
    """
    integers = [operand.as_an_integer for operand in operands]
    atoms: list[Atom] = [*sorted(axes := expressions.axes_in(integers))]
    if not enumeration.can_enumerate(axes):
        atoms = list(dict.fromkeys(_digits_in(integers)))
    grid = enumeration.grid_of(atoms)
    shape = [values.size for values in grid.values()]
    tables = (own.evaluated(grid) for own in integers)
    table = function(*(np.broadcast_to(t.astype(bool) if o.is_mask else t, shape) for t, o in zip(tables, operands)))
    indices = [Expression(-expressions.envelope_of(atom)[0], {atom: 1}) for atom in atoms]
    return _looked_up(np.asarray(table), indices, max(operand.rank for operand in operands))


def _digits_in(sums: Iterable[Expression]) -> Iterator[Atom]:
    for atom in (atom for total in sums for atom in total.terms):
        yield from _digits_in(atom.indices) if isinstance(atom, Lookup) else [atom]


def _looked_up(table: Array, indices: Sequence[Expression], rank: int) -> Known:
    value = expressions.tabulated(table, indices)
    return mask((value - 1,), rank) if table.dtype == np.bool_ else integer(value, rank)
