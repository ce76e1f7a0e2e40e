"""When two numbers, or two tables, are the same constant."""

from __future__ import annotations

import bisect
import itertools
import math
import struct

import torch

from structeq.ir.graph import Table
from structeq.runtime import private

SINGLE_TOLERANCE = 2 * 2.0**-23
DOUBLE_TOLERANCE = 2 * 2.0**-52


def tolerance_for(dtype: torch.dtype) -> float:
    return DOUBLE_TOLERANCE if dtype == torch.float64 else SINGLE_TOLERANCE


def are_same(first: float, second: float, tolerance: float) -> bool:
    if first == second:
        return True
    if not math.isfinite(first - second) or abs(first - second) > tolerance * min(abs(first), abs(second)):
        return False
    if first.is_integer() and second.is_integer() and abs(first) <= 2**53:
        return False
    if abs(abs(first) - 1) < 1e-4:
        # `1 - 1e-7` is written for its distance from 1, so only rounding to float32 may change it.
        if 1.0 in (abs(first), abs(second)):
            return False
        return abs(first - second) <= DOUBLE_TOLERANCE or _single(first) == second or _single(second) == first
    return True


def _single(value: float) -> float:
    return float(struct.unpack("f", struct.pack("f", value))[0])


class Constants:
    """Maps each constant to the first one seen that counts as the same, in either program."""

    def __init__(self) -> None:
        self._numbers: list[float] = []
        self._chosen: dict[tuple[float, float], float] = {}
        self._tables: dict[int, list[Table]] = {}
        self.serials = itertools.count(1)  # for the names of leaves that neither program has
        self.identified: dict[tuple[float, float], None] = {}
        self.identified_tables: list[Table] = []

    def number(self, value: float, dtype: torch.dtype) -> float:
        if not math.isfinite(value) or not value:
            return value
        key = (abs(value), tolerance_for(dtype))
        if key not in self._chosen:
            self._chosen[key] = self._choose(*key)
        return math.copysign(self._chosen[key], value)

    def _choose(self, value: float, tolerance: float) -> float:
        position = bisect.bisect_left(self._numbers, value)
        for known in sorted(self._numbers[max(position - 1, 0) : position + 1], key=lambda known: abs(known - value)):
            if are_same(known, value, tolerance):
                if known != value:
                    self.identified[value, known] = None
                return known
        self._numbers.insert(position, value)
        return value

    def table(self, table: Table) -> Table:
        peers = self._tables.setdefault(table.value.numel(), [])
        if table in peers:
            return table
        with private.outside_modes():
            for known in peers:
                if known.value.dtype != table.value.dtype or known.value.is_meta or table.value.is_meta:
                    continue
                first, second = known.value.reshape(-1).cpu(), table.value.reshape(-1).cpu()
                if known.digest == table.digest or torch.equal(first, second):
                    return known
                if first.dtype in (torch.float32, torch.float64) and _are_close(first, second):
                    self.identified_tables.append(table)
                    return known
        peers.append(table)
        return table


def _are_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    if not torch.allclose(first, second, rtol=tolerance_for(first.dtype), atol=0):
        return False
    differing = first != second
    first, second = first[differing], second[differing]
    are_integers = (first == first.round()) & (second == second.round())
    is_flat_at_one = ((first.abs() == 1) | (second.abs() == 1)).all()  # as in `1 - 1e-7`, unlike a table of cosines
    return not bool(are_integers.any() or is_flat_at_one)
