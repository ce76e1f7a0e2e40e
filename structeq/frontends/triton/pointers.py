"""Pointers that are computed: cast to another type, chosen among several, or made from an address."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import numpy as np
import torch

from structeq.errors import CaptureError, NotReplayable
from structeq.frontends.triton import known
from structeq.frontends.triton.buffers import Buffers, Pointer
from structeq.frontends.triton.known import GRID_RANK, Known
from structeq.frontends.triton.ttir import Op
from structeq.index.enumeration import compact
from structeq.index.expressions import Array
from structeq.tracing.addresses import OFFSET_BITS, Address, Addresses

Agreed = Callable[[Array], int]
"""Gives the value that all running programs have in the table, and cuts the grid until they do."""


def retyped(dtype: torch.dtype | None, pointer: Pointer) -> Pointer:
    if dtype is None or dtype.itemsize != pointer.dtype.itemsize:
        raise CaptureError(f"it casts a pointer into {pointer.buffer.name} to a type of another size")
    return dataclasses.replace(pointer, dtype=dtype)


def selected(condition: Known, chosen: Pointer, other: Pointer, agreed: Agreed) -> Pointer:
    if any(value.data is not None for value in (condition, chosen.offsets, other.offsets)):
        raise CaptureError("it selects a pointer by data")
    if _is_the_same_in_all_lanes(condition.table):
        return chosen if agreed(condition.table) else other
    if chosen.buffer is not other.buffer or chosen.offsets.has_wrapped or other.offsets.has_wrapped:
        raise CaptureError("the lanes of one block point into several tensors")
    offsets = np.where(condition.table, chosen.offsets.table, other.offsets.table)
    return dataclasses.replace(chosen, offsets=known.from_table(offsets))


def at_address(op: Op, address: Known, book: Addresses, buffers: Buffers, agreed: Agreed) -> Pointer:
    if address.data is not None:
        raise CaptureError("it makes a pointer of an integer that depends on data")
    numbers, distances = np.divmod(address.table, 1 << OFFSET_BITS)
    if not _is_the_same_in_all_lanes(numbers):
        raise CaptureError("the lanes of one block point into several tensors")
    window = book.window_of(agreed(numbers))
    pointer = retyped(op.types[-1].dtype, buffers.pointer_to(window, f"the {window.meta} at an address"))
    offsets, remainders = np.divmod(distances, pointer.dtype.itemsize)
    if remainders.any():
        raise NotReplayable(f"an address is not aligned to the elements of {pointer.buffer.name}")
    return dataclasses.replace(pointer, offsets=known.from_table(offsets))


def for_an_object(name: str, address: Address, dtype: torch.dtype | None, book: Addresses, buffers: Buffers) -> Pointer:
    """For an argument that is no tensor, and gives Triton an address and a dtype."""
    pointer = retyped(dtype, buffers.pointer_to(book.window_of(address.memory), name))
    offset, remainder = divmod(address.offset, pointer.dtype.itemsize)
    if remainder:
        raise NotReplayable(f"{name} is not aligned to its elements")
    return dataclasses.replace(pointer, offsets=known.constant(offset, 0))


def _is_the_same_in_all_lanes(table: Array) -> bool:
    return all(size == 1 for size in compact(table).shape[GRID_RANK:])
