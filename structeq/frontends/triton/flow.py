"""Where the result of a load goes, in a kernel's body."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Iterator

from structeq.frontends.triton.arithmetic import function_name
from structeq.frontends.triton.ttir import WRITES, Body, Op, ops_in

_SPREADING = ("tt.splat", "tt.broadcast", "tt.expand_dims")


class Flow:
    def __init__(self, body: Body) -> None:
        self._body = body
        self._sinks: dict[int, list[Op]] = {}
        self._spellings: dict[str, str] = {}
        self._first_names: dict[Hashable, str] = {}  # by what is computed

    def uses_masked_lanes(self, load: Op) -> bool:
        """False where the value only goes, lane by lane, into stores that have the same mask."""
        mask = self._spelling(load.operands[1])
        masks = (sink.operands[2:] if sink.name in WRITES else [] for sink in self._sinks_of(load))
        return not all(own and self._spelling(own[0]) == mask for own in masks)

    def is_broadcast(self, load: Op) -> bool:
        return any(sink.name in _SPREADING for sink in self._sinks_of(load))

    def stores_fed_by(self, load: Op) -> list[Op]:
        """Lane by lane, or after a broadcast."""
        return [sink for sink in self._past_elementwise_ops(load, (*_SPREADING, "tt.addptr")) if sink.name in WRITES]

    @functools.cached_property
    def _users(self) -> dict[str, list[Op]]:
        users = collections.defaultdict(list)
        for op in ops_in(self._body):
            for name in op.operands:
                users[name].append(op)
        return users

    @functools.cached_property
    def _definitions(self) -> dict[str, Op]:
        """Regions side by side may use one name. Such a name is left out."""
        results = [(name, op) for op in ops_in(self._body) for name in op.results]
        counts = collections.Counter(name for name, _ in results)
        return {name: op for name, op in results if counts[name] == 1}

    def _sinks_of(self, load: Op) -> list[Op]:
        if id(load) not in self._sinks:
            self._sinks[id(load)] = list(self._past_elementwise_ops(load))
        return self._sinks[id(load)]

    def _past_elementwise_ops(self, load: Op, others: tuple[str, ...] = ()) -> Iterator[Op]:
        pending, seen = [load], set()
        while pending:
            for user in self._users[pending.pop().results[0]]:
                if id(user) in seen:
                    continue
                seen.add(id(user))
                if function_name(user) or user.name in others:
                    pending.append(user)
                else:
                    yield user

    def _spelling(self, name: str) -> str:
        """The same for two values that are computed alike. It is the name of the first of them."""
        op = self._definitions.get(name)
        if op is None or not (function_name(op) or op.name in _SPREADING):
            return name
        if name not in self._spellings:
            operands = tuple(map(self._spelling, op.operands))
            key = op.name, operands, tuple(op.keywords), tuple(op.attributes.items()), tuple(op.types)
            self._spellings[name] = self._first_names.setdefault(key, name)
        return self._spellings[name]


def may_read_back_an_address(loop: Op) -> bool:
    """Whether the loop writes, and has an integer or a condition that it loaded steer an access."""
    ops = list(ops_in(loop.regions[0]))
    if not any(op.name in WRITES for op in ops):
        return False
    loaded: set[str] = set()
    for op in ops:
        if op.name == "tt.load" or op.regions or not loaded.isdisjoint(op.operands):
            loaded.update(op.results)
    steering = (op.operands[:1] + op.operands[2:] if op.name in WRITES else op.operands for op in ops if _steers(op))
    return not all(map(loaded.isdisjoint, steering))


def _steers(op: Op) -> bool:
    return op.name in WRITES or op.name == "tt.load" or op.name in ("scf.if", "scf.condition")
