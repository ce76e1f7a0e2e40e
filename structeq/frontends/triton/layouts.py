"""A kernel as laid out for an H100: which warp has which lane, and where the warps wait for each other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from structeq.frontends.triton.ttir import BARRIERS, Attributes, Module, Op
from structeq.index.expressions import Array

_MAY_WAIT = ("ttg.local_", "ttg.async_", "ttg.warp_", "ttng.")  # prefixes of names


class Layout(NamedTuple):
    lanes: Sequence[int]  # that one warp has side by side, along each axis
    warps: Sequence[int]
    order: Sequence[int]  # of the axes, the fastest first

    def owners(self, shape: Sequence[int]) -> Array:
        """The first warp that has each lane. It alone stores it."""
        owners, step = np.zeros([1] * len(shape), dtype=int), 1
        for axis in self.order:
            along = np.arange(shape[axis]) // self.lanes[axis] % self.warps[axis]
            owners = owners + step * along.reshape([-1 if k == axis else 1 for k in range(len(shape))])
            step *= self.warps[axis]
        return owners


class Lowered:
    def __init__(self, module: Module, shared_memory: int) -> None:
        self.shared_memory = shared_memory
        self.ops = [op for function in module.functions for op in _as_they_end(function)]
        self._layouts = {name: _layout(fields) for name, fields in module.blocked_layouts.items()}

    def positions_of(self, access: Op) -> list[int]:
        """There are several where a loop was unrolled, and none where the access was dropped or became a copy."""
        return [k for k, op in enumerate(self.ops) if op.name == access.name and op.places == access.places]

    def always_waits_in(self, reduction: Op) -> bool:
        parts = [op for op in self.ops if op.name in ("tt.reduce", "tt.scan") and op.places == reduction.places]
        return bool(parts) and all(map(waits, parts))

    def layout_of(self, access: Op) -> Layout | None:
        """None unless it has one layout, of the ordinary kind."""
        shape = access.types[0].shape
        if not shape:
            return Layout((), (), ())
        types = [kind for position in self.positions_of(access) for kind in self.ops[position].types]
        names = {kind.layout for kind in types if kind.is_pointer and kind.shape == shape and kind.layout}
        return self._layouts.get(names.pop()) if len(names) == 1 else None


def waits(op: Op) -> bool:
    """An op that passes values between warps does so through shared memory, with a barrier between its two halves."""
    is_a_barrier = op.name in BARRIERS or op.name == "ttg.local_barrier"
    return is_a_barrier or ("allocation.offset" in op.attributes and op.name != "ttg.local_alloc")


def may_wait(op: Op) -> bool:
    return waits(op) or op.name.startswith(_MAY_WAIT)


def _as_they_end(op: Op) -> Iterator[Op]:
    """The ops in its regions, and then itself."""
    for region in op.regions:
        for block in region.values():
            for inner in block.ops:
                yield from _as_they_end(inner)
    yield op


def _layout(fields: Attributes) -> Layout:
    lanes = [each * threads for each, threads in zip(fields["sizePerThread"], fields["threadsPerWarp"])]
    return Layout(lanes, fields["warpsPerCTA"], fields["order"])
