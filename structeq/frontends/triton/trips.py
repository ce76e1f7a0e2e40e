"""The axis along which a loop's trips lie, and the integers that grow along it.

Where programs walk over the same tiles from different starts, as in a sliding window, the axis numbers the tiles and
not the trips. A load is then one box for all programs, and each runs only along a stretch of the axis.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from structeq.frontends.triton import arithmetic, known
from structeq.frontends.triton.known import GRID_RANK, Deferred, Known
from structeq.index import enumeration
from structeq.index.expressions import Array, Atom, Axis, Division, Expression, axes_of, position, tabulated


class Trips(NamedTuple):
    axis: int
    length: int  # of the axis
    number: Expression  # of the trip at each position. It is negative before a program's first


def in_order(axis: int, counts: Array) -> Trips:
    return Trips(axis, int(counts.max()), position(axis, int(counts.max())))


def by_tiles(trips: Trips, counts: Array, loads: Iterable[tuple[Expression, int]]) -> Trips:
    """Each load is its address, with the trips in order, and the size of its memory."""
    axis = Axis(trips.axis, trips.length)
    moving = [(address, size, _tiles_ahead(address, axis)) for address, size in loads if axis in address.terms]
    if not moving:
        return trips
    address, size, shift = next((load for load in moving if load[2].terms), moving[0])
    if not shift.terms and counts.size == 1:
        return trips
    starts, counts = np.broadcast_arrays(enumeration.table_of(shift, GRID_RANK), counts)
    first, end = int(starts[counts > 0].min()), int((starts + counts)[counts > 0].max())
    whole = _all_tiles(address - shift * address.terms[axis], axis, size)
    if first in whole and end - 1 in whole and len(whole) <= 2 * (end - first):  # so that the tensor is not cut
        first, end = whole.start, whole.stop
    return Trips(trips.axis, end - first, position(trips.axis, end - first) + first - shift)


def _all_tiles(address: Expression, trips: Axis, size: int) -> range:
    """The trips, perhaps from before the first, that would cover the axis of the tensor along which they move."""
    step = address.terms[trips]
    if step < 0:
        return range(0)
    wider = (abs(factor) for atom, factor in address.terms.items() if atom != trips and abs(factor) > step)
    extent = min(wider, default=size)
    before = address.at({}) % extent // step
    return range(-before, extent // step - before)


def _tiles_ahead(address: Expression, trips: Axis) -> Expression:
    """The part of an address by which one program is whole trips ahead of another, and yet reads some of its tiles."""
    step, shift = address.terms.get(trips, 0), Expression()
    for atom, factor in address.terms.items():
        if step and all(axis.number < trips.number for axis in axes_of(atom)):
            term = Expression(0, {atom: factor if step > 0 else -factor})
            gaps = np.diff(np.unique(enumeration.table_of(term, GRID_RANK)))
            if len(gaps) and not (gaps % step).any() and 2 * gaps.max() <= abs(step) * trips.size:
                shift += (term - term.at({})) // abs(step)
    return shift


def advanced(value: Known, distance: Expression, others: Sequence[Known]) -> Known:
    """The value plus the distance. `others` may say how the graph computes a table in that."""
    step = Known(value.rank, Deferred(functools.partial(_tensor_of, distance, value.rank, others), ()), distance)
    return simplified(arithmetic.total(value, step), [value, step])


def simplified(value: Known, operands: Sequence[Known]) -> Known:
    """Without the terms that cancel, as a program's start does against its place on the axis."""
    if value.is_mask or value.has_wrapped:
        return value
    expression = value.expression
    for axis in sorted(axis for axis in expression.axes if axis.number < GRID_RANK):
        terms = expression.with_terms({axis}.issuperset)
        if not terms.is_affine:
            table = enumeration.table_of(terms, GRID_RANK).reshape(-1)
            if (affine := tabulated(table, [position(axis.number, axis.size)])).is_affine:
                expression += affine - terms
    value = dataclasses.replace(value, expression=expression)
    atoms = {atom for operand in operands for atom in operand.expression.terms}
    if value.data is not None or not expression.is_affine or atoms <= expression.terms.keys():
        return value
    return dataclasses.replace(value, as_tensor=Deferred(lambda: _tensor_of(expression, value.rank, ()), ()))


def _tensor_of(expression: Expression, rank: int, others: Sequence[Known]) -> torch.Tensor:
    total = known.constant(expression.constant, rank).as_tensor()
    for atom, factor in expression.terms.items():
        total = total + _tensor_of_an_atom(atom, rank, others) * factor
    return total


def _tensor_of_an_atom(atom: Atom, rank: int, others: Sequence[Known]) -> torch.Tensor:
    if isinstance(atom, Axis):
        return known.progression(0, atom.size, atom.number, rank).as_tensor()
    if isinstance(atom, Division):
        dividend = _tensor_of(atom.dividend, rank, others)
        return dividend % atom.divisor if atom.gives_remainder else dividend // atom.divisor
    term = Expression(0, {atom: 1})
    for source in others:  # such as the `max` that made the table, which the prover can see into
        if not source.rank and source.data is None and not source.is_mask and (source.expression - term).is_affine:
            tensor = source.as_tensor().reshape(*source.as_tensor().shape, *itertools.repeat(1, rank))
            return tensor - _tensor_of(source.expression - term, rank, ())
    return torch.from_numpy(enumeration.table_of(term, GRID_RANK + rank).copy())
