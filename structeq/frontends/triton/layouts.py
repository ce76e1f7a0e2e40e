"""A kernel as laid out for an H100: which warp has which lane, and where the warps wait for each other."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from structeq.frontends.triton.known import Lanes
from structeq.frontends.triton.ttir import Op, Place, locations_in, places_of

# An op that passes values between warps does so through shared memory, with a barrier between its two halves.
_WAITS = re.compile(r"\b(gpu|ttg)\.(local_)?barrier\b|^(?!.*local_alloc).*\ballocation\.offset\b")
_MAY_WAIT = re.compile(r"\bttg\.(local_|async_|warp_)|\bttng\.")
_BLOCKED = re.compile(r"^(#\w+) = #ttg\.blocked<\{(.*)\}>$", re.MULTILINE)


class Layout(NamedTuple):
    lanes: Sequence[int]  # that one warp has side by side, along each axis
    warps: Sequence[int]
    order: Sequence[int]  # of the axes, the fastest first

    def owners(self, shape: Sequence[int]) -> Lanes:
        """The first warp that has each lane. It alone stores it."""
        owners, step = np.zeros([1] * len(shape), dtype=int), 1
        for axis in self.order:
            along = np.arange(shape[axis]) // self.lanes[axis] % self.warps[axis]
            owners = owners + step * along.reshape([-1 if k == axis else 1 for k in range(len(shape))])
            step *= self.warps[axis]
        return owners


class Line(NamedTuple):
    text: str
    places: list[Place]

    @property
    def waits(self) -> bool:
        return bool(_WAITS.search(self.text))

    @property
    def may_wait(self) -> bool:
        return self.waits or bool(_MAY_WAIT.search(self.text))


class Lowered:
    def __init__(self, module: str, shared_memory: int) -> None:
        self.shared_memory = shared_memory
        locations = locations_in(module)
        parts = (line.rpartition(" loc(") for line in module.splitlines() if line.startswith(" "))
        self.lines = [Line(text, places_of(location, locations)) for text, _, location in parts]
        self._layouts = {name: _layout(text) for name, text in _BLOCKED.findall(module)}

    def positions_of(self, access: Op) -> list[int]:
        """There are several where a loop was unrolled, and none where the access was dropped or became a copy."""
        return [k for k, line in enumerate(self.lines) if line.places == access.places and access.name in line.text]

    def always_waits_in(self, reduction: Op) -> bool:
        ends = [line for line in self.lines if line.places == reduction.places and line.text.lstrip().startswith("})")]
        return bool(ends) and all(line.waits for line in ends)

    def layout_of(self, access: Op) -> Layout | None:
        """None unless it has one layout, of the ordinary kind."""
        if not access.types[0].shape:
            return Layout((), (), ())
        shape = "x".join(map(str, access.types[0].shape))
        texts = " ".join(self.lines[position].text for position in self.positions_of(access))
        names = set(re.findall(rf"tensor<{shape}x!tt\.ptr<[^>]*>, (#[\w.]+)", texts))
        return self._layouts.get(names.pop()) if len(names) == 1 else None


def _layout(text: str) -> Layout:
    fields = {name: list(map(int, own.split(","))) for name, own in re.findall(r"(\w+) = \[([\d, ]+)\]", text)}
    lanes = [each * threads for each, threads in zip(fields["sizePerThread"], fields["threadsPerWarp"])]
    return Layout(lanes, fields["warpsPerCTA"], fields["order"])
