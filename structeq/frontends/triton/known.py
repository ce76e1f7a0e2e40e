"""Integers that follow from program ids, ranges and scalar arguments.

`row * n + column` is kept as a table of rows plus a table of columns, so it costs their sum and not their product.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from structeq.errors import CaptureError

Lanes = npt.NDArray[Any]

GRID_RANK = 3
MAX_ENUMERATED = 1 << 26


class Widening(NamedTuple):
    """A narrow integer that depends on data was widened. It is `terms + scale * data` only if that fits its type."""

    terms: tuple[Lanes, ...]
    scale: int
    bits: int
    limits: tuple[int, int]
    data: torch.Tensor | None = None  # where that is not the data of the value that it became a part of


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
    """The sum of the terms, plus `scale * data`. For a mask, the conjunction of the terms and the data."""

    terms: tuple[Lanes, ...]  # no two vary along the same axis
    as_tensor: Callable[[], torch.Tensor]  # the same value, computed in the graph
    data: torch.Tensor | None = None
    scale: int = 1
    has_wrapped: bool = False  # it left the range of its 32 bits
    widenings: tuple[Widening, ...] = ()

    @property
    def is_mask(self) -> bool:
        return bool(self.terms[0].dtype == np.bool_)

    @property
    def bounds(self) -> tuple[int, int]:
        """Of the terms."""
        combine: Callable[[Iterable[int]], int] = min if self.is_mask else sum
        return combine(int(term.min()) for term in self.terms), combine(int(term.max()) for term in self.terms)

    @property
    def number(self) -> int | None:
        """The value, if it is the same throughout."""
        low, high = self.bounds
        return low if low == high and (self.data is None or (self.is_mask and not high)) else None

    @property
    def table(self) -> Lanes:
        return joined(self.terms)


def axes_of(table: Lanes) -> set[int]:
    return {axis for axis, size in enumerate(table.shape) if size > 1}


def count_of(shapes: Iterable[Sequence[int]]) -> int:
    return math.prod(np.broadcast_shapes(*shapes))


class NotAffine(CaptureError):
    def __init__(self, count: int, divisor: int | None) -> None:
        fix = "check the pair at smaller sizes, with --set"
        super().__init__(f"its offsets are not affine, and there are {count:,} of them", fix=fix)
        self.divisor = divisor  # where a `//` or `%` is the cause


def check_size(shapes: Iterable[Sequence[int]], divisor: int | None = None) -> None:
    if (count := count_of(shapes)) > MAX_ENUMERATED:
        raise NotAffine(count, divisor)


def joined(terms: Sequence[Lanes]) -> Lanes:
    check_size(term.shape for term in terms)
    return functools.reduce(np.logical_and if terms[0].dtype == np.bool_ else np.add, terms)


def are_equal(first: object, second: object) -> bool:
    """Whether both are known, and the same in every lane. Large ones must also be sums of the same terms."""
    if not (isinstance(first, Known) and isinstance(second, Known) and first.data is second.data is None):
        return False
    if count_of(term.shape for term in first.terms + second.terms) <= MAX_ENUMERATED:
        return bool((first.table == second.table).all())
    return len(first.terms) == len(second.terms) and all(map(np.array_equal, first.terms, second.terms))


def rises_along(value: Known, axis: int) -> bool:
    """Whether it is known never to fall."""
    return value.data is None and all((np.diff(term, axis=axis) >= 0).all() for term in value.terms)


def compact(table: Lanes) -> Lanes:
    """Without the axes along which it does not vary."""
    for axis in axes_of(table):
        first = table.take([0], axis)
        table = first if (table == first).all() else table
    return table


def separated(terms: Iterable[Lanes]) -> tuple[Lanes, ...]:
    kept: list[Lanes] = []
    for term in terms:
        meets = [not axes_of(other) or not axes_of(term) or bool(axes_of(other) & axes_of(term)) for other in kept]
        merged = joined(
            [term, *(other for other, does in zip(kept, meets) if does and (axes_of(term) or other is kept[0]))]
        )
        kept = [other for other, does in zip(kept, meets) if not (does and (axes_of(term) or other is kept[0]))]
        kept.append(compact(merged))
    return tuple(kept)


def constant(value: int | bool, rank: int) -> Known:
    shape = (1,) * (GRID_RANK + rank)
    dtype = torch.bool if isinstance(value, bool) else torch.int64
    return Known((np.full(shape, value),), lambda: torch.full(shape, value, dtype=dtype))


def progression(start: int, stop: int, axis: int, rank: int) -> Known:
    if stop - start == 1:
        return constant(start, rank)
    shape = [stop - start if k == axis else 1 for k in range(GRID_RANK + rank)]
    return Known((np.arange(start, stop).reshape(shape),), lambda: torch.arange(start, stop).view(shape))


def from_table(table: Lanes) -> Known:
    table = compact(table)
    return Known((table,), lambda: torch.from_numpy(table.copy()))


def from_data(tensor: torch.Tensor) -> Known:
    is_mask = tensor.dtype == torch.bool
    return Known(constant(True if is_mask else 0, tensor.dim() - GRID_RANK).terms, lambda: tensor, tensor)
