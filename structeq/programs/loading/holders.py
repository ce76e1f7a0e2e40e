"""The kinds of object that a program can change, each read as a dict and written by key."""

from __future__ import annotations

import collections
import contextlib
import gc
import itertools
import operator
import os
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import torch

from structeq.runtime import private, settings

ABSENT = object()
"""The value at a key that a holder lacks."""

WRITES = object()
"""The key of what is known of a large tensor. A change to it cannot be undone."""

_PLAIN = (bool, int, float, str, bytes, torch.device)
_FUNCTION_FIELDS = ("__code__", "__defaults__", "__kwdefaults__")
_MAX_COPIED = 1 << 20  # bytes of one tensor


def is_same(first: Any, second: Any) -> bool:
    return first is second or (type(first) is type(second) and type(first) in _PLAIN and first == second)


class Holder:
    """`part` is an object whose referents change whenever the holder does, which is quick to check."""

    part: Any = None

    def __init__(self, owner: Any) -> None:
        self.owner = owner

    def read(self) -> dict[Any, Any]:
        raise NotImplementedError

    def write(self, changes: Mapping[Any, Any]) -> None:
        raise NotImplementedError


Place = tuple[Holder, Any]
Changes = dict[Place, Any]


class DictHolder(Holder):
    """A dict, past whatever a subclass overrides."""

    def __init__(self, owner: dict[Any, Any]) -> None:
        self.owner = self.part = owner

    def read(self) -> dict[Any, Any]:
        return self.part.copy() if type(self.part) is dict else dict(dict.items(self.part))

    def write(self, changes: Mapping[Any, Any]) -> None:
        kind: Any = collections.OrderedDict if isinstance(self.part, collections.OrderedDict) else dict
        for key, value in changes.items():
            if value is not ABSENT:
                kind.__setitem__(self.part, key, value)
            elif dict.__contains__(self.part, key):
                kind.__delitem__(self.part, key)


class Namespace(DictHolder):
    """The attributes of a module or an instance."""

    def __init__(self, owner: Any) -> None:
        self.owner, self.part = owner, object.__getattribute__(owner, "__dict__")


class Class(Namespace):
    def __init__(self, owner: type) -> None:
        self.owner, self.part = owner, gc.get_referents(vars(owner))[0]

    def write(self, changes: Mapping[Any, Any]) -> None:
        for name, value in changes.items():
            if value is not ABSENT:
                setattr(self.owner, name, value)
            elif name in self.part:
                delattr(self.owner, name)


class Items(Holder):
    """A list, a deque or a set."""

    def __init__(self, owner: Any) -> None:
        self.owner = self.part = owner

    def read(self) -> dict[Any, Any]:
        return {item: item for item in self.owner} if isinstance(self.owner, set) else dict(enumerate(self.owner))

    def write(self, changes: Mapping[Any, Any]) -> None:
        items = {key: item for key, item in (self.read() | dict(changes)).items() if item is not ABSENT}
        self.owner.clear()
        if isinstance(self.owner, set):
            self.owner.update(items.values())
        else:
            self.owner.extend(items[position] for position in sorted(items))


class Fields(Holder):
    """Attributes that no dict holds: slots, an instance's class, or what is in a closure's cell."""

    def __init__(self, owner: Any, names: tuple[str, ...]) -> None:
        self.owner = self.part = owner
        self._names = names

    def read(self) -> dict[Any, Any]:
        fields = {}
        for name in self._names:
            with contextlib.suppress(AttributeError, ValueError):  # it is empty
                fields[name] = object.__getattribute__(self.owner, name)
        return fields

    def write(self, changes: Mapping[Any, Any]) -> None:
        for name, value in changes.items():
            if value is not ABSENT:
                object.__setattr__(self.owner, name, value)
            elif name in self.read():
                object.__delattr__(self.owner, name)


class FunctionsHolder(Holder):
    """The code and the defaults of many functions."""

    owner: list[FunctionType]

    def fields(self) -> list[Any]:
        return list(itertools.chain.from_iterable(map(operator.attrgetter(*_FUNCTION_FIELDS), self.owner)))

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self.fields()))

    def write(self, changes: Mapping[Any, Any]) -> None:
        for position, value in changes.items():
            function, field = divmod(position, len(_FUNCTION_FIELDS))
            setattr(self.owner[function], _FUNCTION_FIELDS[field], value)


class TensorHolder(Holder):
    """The elements of a real tensor. Of a large one, only the number of writes is known."""

    def __init__(self, owner: torch.Tensor) -> None:
        self.owner = owner

    def read(self) -> dict[Any, Any]:
        with private.outside_modes():
            if self.owner.untyped_storage().nbytes() > _MAX_COPIED:
                return {WRITES: private.version_of(self.owner)}
            return {"bytes": self._bytes().numpy().tobytes()}

    def write(self, changes: Mapping[Any, Any]) -> None:
        if "bytes" in changes:
            with private.outside_modes():
                self._bytes().resize_(len(changes["bytes"])).numpy().data[:] = changes["bytes"]

    def _bytes(self) -> torch.Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cpu").set_(self.owner.untyped_storage())


class Settings(Holder):
    """torch's."""

    def read(self) -> dict[Any, Any]:
        return dict(enumerate(settings.read_settings()))

    def write(self, changes: Mapping[Any, Any]) -> None:
        settings.write_settings(list((self.read() | dict(changes)).values()))


class Variables(Holder):
    """The environment's."""

    def __init__(self) -> None:
        self.owner, self.part = os.environ, vars(os.environ)["_data"]

    def read(self) -> dict[Any, Any]:
        return dict(os.environ)

    def write(self, changes: Mapping[Any, Any]) -> None:
        for name, value in changes.items():
            if value is not ABSENT:
                os.environ[name] = value
            else:
                os.environ.pop(name, None)


def by_holder(changes: Changes) -> dict[Holder, dict[Any, Any]]:
    sorted_out: dict[Holder, dict[Any, Any]] = {}
    for (holder, key), value in changes.items():
        sorted_out.setdefault(holder, {})[key] = value
    return sorted_out


def values_at(places: Changes) -> Changes:
    """What is in these places at present."""
    contents = {holder: holder.read() for holder in by_holder(places)}
    return {(holder, key): contents[holder].get(key, ABSENT) for holder, key in places}
