"""Spin locks that guard an accumulation.

What runs under a lock is run twice: as the first holder finds memory, and as later holders do. If these only add to
what they load, and the first adds or stores the same terms, then the order of the holders does not matter.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import torch

from structeq.errors import CaptureError
from structeq.frontends.triton import known
from structeq.frontends.triton.buffers import Buffer, Buffers, Pointer
from structeq.frontends.triton.known import GRID_RANK, Known
from structeq.frontends.triton.pieces import overlap
from structeq.frontends.triton.touches import Grid, Kind, Touch
from structeq.frontends.triton.ttir import Op, ops_in
from structeq.index.enumeration import table_of, truth_table_of
from structeq.index.expressions import Array, Expression, axes_in
from structeq.ir.fixed import fixed_value
from structeq.ir.graph import Meta, Node, Variable, ancestors, substitute
from structeq.ir.numbering import Numbering
from structeq.runtime.source import Site
from structeq.tracing.recorder import Recorder


class Target(NamedTuple):
    pointer: Pointer
    mask: Known

    def is_at(self, other: Target) -> bool:
        pairs = ((self.pointer.offsets, other.pointer.offsets), (self.mask, other.mask))
        is_alike = (self.pointer.buffer, self.pointer.dtype) == (other.pointer.buffer, other.pointer.dtype)
        return is_alike and all(known.are_equal(*pair) for pair in pairs)


class _Store(NamedTuple):
    target: Target
    value: Known | torch.Tensor
    op: Op
    site: Site


class _Load(NamedTuple):
    target: Target
    value: Node  # as if nothing had been stored


class _Effect(NamedTuple):
    """What all running programs do to one place, each under its lock."""

    store: _Store  # of a flag, or of the sum of the terms
    lock: Pointer
    grid: Grid
    is_first_kept: bool  # what the memory held at the launch


def is_a_spin(op: Op) -> bool:
    return op.name == "scf.while" and any(inner.name == "tt.atomic_cas" for inner in ops_in(op.regions[0]))


def refuse(problem: str) -> NoReturn:
    raise CaptureError(f"under a lock, {problem}")


class Holder:
    """One run of what a lock guards. Nothing is stored yet, and what is loaded is unknown, unless it is a flag."""

    def __init__(self, recorder: Recorder, first: Holder | None = None) -> None:
        self._recorder, self._first = recorder, first
        self.loads: dict[Node, _Load] = {}
        self.stores: list[_Store] = []

    def load(self, target: Target, value: torch.Tensor) -> Known | torch.Tensor:
        self._check(target)
        if any(store.target.pointer.buffer is target.pointer.buffer for store in self.stores):
            refuse(f"it loads from {target.pointer.buffer.name} after it has stored there")
        node = self._recorder.read(value)
        if value.is_floating_point() or value.dim() > GRID_RANK or fixed_value(node) is None:
            meta = Meta.contiguous(value.shape, value.dtype)
            unknown = Node(Variable("a guarded value", "stale", meta), (), {}, meta, node.site)
            self.loads[unknown] = _Load(target, node)
            return self._recorder.tensor(unknown)
        for store in self._first.stores if self._first else ():
            if store.target.pointer.buffer is target.pointer.buffer:
                if not store.target.is_at(target) or not _is_a_flag(store):
                    refuse(f"it does more with {target.pointer.buffer.name} than to set a flag")
                return store.value
        return value

    def store(self, target: Target, value: Known | torch.Tensor, op: Op, site: Site) -> None:
        self._check(target)
        if any(store.target.pointer.buffer is target.pointer.buffer for store in self.stores):
            refuse(f"it stores to {target.pointer.buffer.name} twice")
        self.stores.append(_Store(target, value, op, site))

    @staticmethod
    def _check(target: Target) -> None:
        if target.mask.data is not None or target.pointer.offsets.data is not None:
            refuse("an access depends on data")

    def terms_of(self, store: _Store, written: set[Buffer]) -> tuple[list[Node], bool]:
        """What it stores, as a sum, and whether what it loaded from that place is one more term."""
        value = self._recorder.read(store.value.as_tensor() if isinstance(store.value, Known) else store.value)
        steady = {node: load.value for node, load in self.loads.items() if load.target.pointer.buffer not in written}
        (node,), terms = substitute([value], steady), []

        def is_guarded(node: Node) -> bool:
            return not self.loads.keys().isdisjoint(ancestors([node]))

        while is_guarded(node := _without_casts(node)) and node not in self.loads:
            if node.name != "add" or len(node.inputs) != 2 or all(map(is_guarded, node.inputs)):
                refuse(f"it does more with {store.target.pointer.buffer.name} than to add to it")
            term, node = sorted(node.inputs, key=is_guarded)
            terms.append(_without_casts(term))
        if node in self.loads and not self.loads[node].target.is_at(store.target):
            refuse(f"it stores to {store.target.pointer.buffer.name} what it has loaded from another place")
        return (terms, True) if node in self.loads else ([*terms, node], False)


def _without_casts(node: Node) -> Node:
    while node.name == "_to_copy" and min(_float_size(node), _float_size(node.inputs[0])) > 1:
        node = node.inputs[0]
    return node


def _float_size(node: Node) -> int:
    return int(node.meta.dtype.itemsize) if node.meta.dtype.is_floating_point else 0


def _is_a_flag(store: _Store) -> bool:
    return isinstance(store.value, Known) and store.value.number is not None and not store.op.types[0].shape


class Locks:
    """The effects of all holders in one launch, which are applied when it ends."""

    def __init__(self, recorder: Recorder, buffers: Buffers) -> None:
        self._recorder, self._buffers = recorder, buffers
        self.effects: list[_Effect] = []
        self.accesses: list[tuple[Buffer, Touch]] = []  # to locks, and to what they guard

    def set_aside(self, buffer: Buffer, start: int) -> None:
        """The buffer's accesses from that one on are ordered by a lock, and so are no races among themselves."""
        self.accesses += [(buffer, access) for access in buffer.accesses[start:]]
        del buffer.accesses[start:]

    def add(self, lock: Pointer, first: Holder, later: Holder) -> None:
        flags = [store for store in first.stores if _is_a_flag(store)]
        for store in filter(_is_a_flag, later.stores):
            if not any(flag.target.is_at(store.target) and known.are_equal(flag.value, store.value) for flag in flags):
                refuse(f"it does more with {store.target.pointer.buffer.name} than to set a flag")
        sums = [[store for store in holder.stores if not _is_a_flag(store)] for holder in (first, later)]
        if len(sums[0]) != len(sums[1]):
            refuse("its first holder stores to other places than later ones")
        written = {store.target.pointer.buffer for store in (*first.stores, *later.stores)}
        grid, numbering = self._buffers.grid, Numbering()
        self.effects += [_Effect(flag, lock, grid, is_first_kept=False) for flag in flags]
        for one, other in zip(*sums):
            (terms, is_kept), (later_terms, adds) = first.terms_of(one, written), later.terms_of(other, written)
            numbers = [sorted(map(numbering.of, own)) for own in (terms, later_terms)]
            if not one.target.is_at(other.target) or numbers[0] != numbers[1] or is_kept > adds or not terms:
                refuse(f"its first holder does something else to {one.target.pointer.buffer.name} than later ones")
            total = functools.reduce(operator.add, map(self._recorder.tensor, terms))
            if adds:
                self.effects.append(_Effect(other._replace(value=total), lock, grid, is_kept))
            else:  # the last holder wins, as if there were no lock
                self._buffers.store("writes", one.target.pointer, one.target.mask, total, one.op, one.site)

    def finish(self) -> None:
        by_buffer: dict[Buffer, list[_Effect]] = {}
        for effect in self.effects:
            by_buffer.setdefault(effect.store.target.pointer.buffer, []).append(effect)
        for buffer, effects in by_buffer.items():
            start = len(buffer.accesses)
            for effect, firsts in zip(effects, _first_holders(effects, buffer)):
                if firsts.any() and not effect.is_first_kept:
                    self._start(effect, firsts)
            for effect in (effect for effect in effects if not _is_a_flag(effect.store)):
                self._apply("adds to", effect, effect.store.target.mask, effect.store.value)
            self.set_aside(buffer, start)
        for buffer, access in self.accesses:
            if any(overlap(access.pieces, other.pieces) for other in buffer.accesses):
                raise CaptureError(f"it touches {buffer.name} both under a lock and outside it")

    def _start(self, effect: _Effect, firsts: Array) -> None:
        store = effect.store
        programs = firsts.reshape(*firsts.shape, *[1] * store.target.mask.rank)
        conditions = store.target.mask.conditions + known.from_table(programs).conditions
        mask = dataclasses.replace(store.target.mask, conditions=conditions)
        self._apply("writes", effect, mask, store.value if _is_a_flag(store) else torch.zeros([1] * programs.ndim))

    def _apply(self, kind: Kind, effect: _Effect, mask: Known, value: Known | torch.Tensor) -> None:
        store, self._buffers.grid = effect.store, effect.grid
        with self._recorder.pinned(store.site):
            tensor = value.as_tensor() if isinstance(value, Known) else value
            self._buffers.store(kind, store.target.pointer, mask, tensor, store.op, store.site)


def _first_holders(effects: Sequence[_Effect], buffer: Buffer) -> list[Array]:
    """For each effect, one program for each lock that it is the first to take. Checks that the locks guard it."""
    owners = np.full(buffer.memory.size, -1)
    places: dict[int, Array] = {}  # what each lock guards
    firsts = []
    if len({(effect.lock.buffer, effect.is_first_kept, _is_a_flag(effect.store)) for effect in effects}) > 1:
        refuse(f"it accumulates into {buffer.name} in several ways")
    for effect in effects:
        sizes = tuple(map(len, effect.grid))
        locks = np.broadcast_to(effect.lock.offsets.table, sizes)
        firsts.append(np.zeros(sizes, dtype=bool))
        for program in _programs_that_differ(effect):
            lock, addresses = int(locks[program]), _addresses_of(effect.store.target, program)
            if not np.isin(owners[addresses], (-1, lock)).all():
                raise CaptureError(f"two locks guard one element of {buffer.name}, so there may be a race")
            owners[addresses], firsts[-1][program] = lock, lock not in places
            if not np.array_equal(places.setdefault(lock, addresses), addresses) and not effect.is_first_kept:
                refuse(f"its first holder stores to other elements of {buffer.name} than later ones")
    return firsts


def _programs_that_differ(effect: _Effect) -> list[tuple[int, ...]]:
    """One of each kind, by its lock, its addresses and its mask."""
    sizes, target = tuple(map(len, effect.grid)), effect.store.target
    rank, start = GRID_RANK + target.mask.rank, target.pointer.offsets.expression
    tables = [effect.lock.offsets.table, table_of(start.with_terms(lambda axes: not known.is_of_lanes(axes)), rank)]
    tables += [truth_table_of((own,), rank) for own in target.mask.conditions if not known.is_of_lanes(own.axes)]
    varying = [table for table in tables if max(table.shape[:GRID_RANK]) > 1]
    rows = [np.broadcast_to(table, sizes + table.shape[GRID_RANK:]).reshape(np.prod(sizes), -1) for table in varying]
    numbers = np.unique(np.hstack(rows), axis=0, return_index=True)[1] if rows else [0]
    return list(zip(*np.unravel_index(sorted(numbers), sizes)))


def _addresses_of(target: Target, program: tuple[int, ...]) -> Array:
    rank, address, conditions = GRID_RANK + target.mask.rank, target.pointer.offsets.expression, target.mask.conditions
    axes = (axis for axis in axes_in([address, *conditions]) if axis.number < GRID_RANK)
    ids = {axis: Expression(int(program[axis.number])) for axis in axes}
    mask = truth_table_of(tuple(condition.substituted(ids) for condition in conditions), rank)
    offsets, is_active = np.broadcast_arrays(table_of(address.substituted(ids), rank), mask)
    addresses = np.unique(offsets[is_active])
    if len(addresses) < is_active.sum() or ((addresses < 0) | (addresses >= target.pointer.buffer.memory.size)).any():
        refuse(f"its lanes meet in {target.pointer.buffer.name}, or leave it")
    return addresses
