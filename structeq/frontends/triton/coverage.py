"""Accesses that are legal but odd, such as an output that is only partly written. They explain a wrong result."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from structeq.frontends.triton import address_lines
from structeq.frontends.triton.buffers import Buffers, Pointer, addresses_in
from structeq.frontends.triton.touches import Touch
from structeq.index.expressions import Array
from structeq.ir.graph import Suspicion
from structeq.runtime.source import Site
from structeq.runtime.statements import loop_around
from structeq.tracing.memory import box_of

_MAX_EXAMINED = 1 << 18  # elements of a tensor, and lanes of an access


class Coverage:
    def __init__(self, buffers: Buffers, arguments: Mapping[str, object], launch: Site) -> None:
        """`arguments` holds a `Pointer` for each tensor."""
        self._buffers, self._sizes, self._launch = buffers, buffers.sizes, launch
        self._pointers = {name: value for name, value in arguments.items() if isinstance(value, Pointer)}
        self._integers = {name: value for name, value in arguments.items() if type(value) is int}
        self._positions = {name: position for position, name in enumerate(arguments)}

    def suspicions(self) -> Iterator[Suspicion]:
        for name, pointer in self._pointers.items():
            buffer = pointer.buffer
            accesses = [access for access in buffer.accesses if access.is_certain]
            is_shared = sum(other.buffer is buffer for other in self._pointers.values()) > 1
            lanes = sum(math.prod(access.shape) for access in accesses)
            if accesses and not is_shared and max(lanes // 16, buffer.memory.size) <= _MAX_EXAMINED:
                yield from self._strays(name, pointer, accesses)
                yield from self._gaps(name, pointer, accesses)
                yield from self._rereads(name, accesses)

    def _addresses(self, access: Touch) -> Array:
        return access.enumerated(self._sizes)[0]

    def _strays(self, name: str, pointer: Pointer, accesses: Sequence[Touch]) -> Iterator[Suspicion]:
        own = addresses_in(box_of(pointer.argument))
        for access in accesses:
            addresses, programs = access.enumerated(self._sizes)
            if len(stray := np.flatnonzero(~np.isin(addresses, own))):
                program = self._buffers.name_program(np.unravel_index(programs[stray[0]], self._sizes))
                problem = f"{program} {access.kind} offset {addresses[stray[0]]}, which is no element of {name}"
                yield Suspicion(access.site, self.cause_of_stray(pointer, access), problem)

    def cause_of_stray(self, pointer: Pointer, access: Touch) -> Site:
        """A stride that the host got wrong, one that the kernel mixed up, or else the mask."""
        steps = {access.address.at({axis: 1}) - access.address.at({}) for axis in access.address.axes}
        strides = {stride for size, stride in zip(*pointer.argument[:2]) if size > 1}
        passed = set(self._integers.values())
        foreign, unused = (steps - strides) & passed, strides - steps - {1}
        if foreign and unused and not unused & passed:
            name = next(name for name, value in self._integers.items() if value in foreign)
            return address_lines.of_launch_argument(self._launch, name, self._positions[name])
        return access.site if foreign and unused else address_lines.of_mask(access.site)

    def _gaps(self, name: str, pointer: Pointer, accesses: Sequence[Touch]) -> Iterator[Suspicion]:
        first, before = accesses[0], pointer.buffer.before
        own, is_blank = addresses_in(box_of(pointer.argument)), before.name == "empty_strided"
        missed = np.unique(own[~np.isin(own, np.concatenate([self._addresses(access) for access in accesses]))])
        if is_blank and first.kind == "adds to":
            yield Suspicion(first.site, before.site, f"the kernel adds to {name}, which is not initialised")
        elif len(missed) and (is_blank or first.kind == "reads"):
            verb = "read" if first.kind == "reads" else "written"
            problem = f"{len(missed)} of the {own.size} elements of {name} are never {verb}, from offset {missed[0]}"
            is_grave = is_blank and len(accesses) == len(pointer.buffer.accesses)
            yield Suspicion(first.site, self._cause_of_gap(accesses, missed), problem, is_grave)

    def _cause_of_gap(self, accesses: Sequence[Touch], missed: Array) -> Site:
        """A mask that hides the elements, a loop or a grid that stops short of them, or else the address."""
        last = accesses[-1]
        trips = [np.unique(self._addresses(trip)) for access in accesses for trip in access.by_trip()]
        unmasked = last._replace(conditions=())
        if np.isin(missed, self._addresses(unmasked)).all():
            return address_lines.of_mask(last.site)
        touched = np.concatenate(trips)
        is_beyond, loop = min(missed) > touched.max(initial=-1), loop_around(last.site.frame)
        if is_beyond and (last.kind != "reads" or loop is None):
            return address_lines.of_grid(self._launch)
        if loop is None or len({tuple(trip[:1]) for trip in trips}) == 1:
            return last.site
        if len(np.unique(touched)) < len(touched):  # the trips overlap
            return address_lines.of_advance(loop, last.site)
        return address_lines.at(loop, last.site)

    def _rereads(self, name: str, accesses: Sequence[Touch]) -> Iterator[Suspicion]:
        written = np.zeros(0, dtype=int)
        for access in accesses:
            if access.kind != "reads":
                written = np.concatenate([written, self._addresses(access)])
            elif len(written) and np.isin(self._addresses(access), written).any():
                problem = f"this reads elements of {name} that the kernel has already overwritten"
                yield Suspicion(access.site, access.site, problem, is_grave=False)
