"""Noticing every change to what two programs share: torch, the libraries that they name, and their own modules."""

from __future__ import annotations

import gc
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from structeq.programs.loading.holders import (
    ABSENT,
    Changes,
    Holder,
    Place,
    Settings,
    Variables,
    by_holder,
    is_same,
    values_at,
)
from structeq.programs.loading.reach import (
    TORCH_EXTRAS,
    Origin,
    Reach,
    is_eager_torch,
    is_module,
    is_watchable,
    origin_of,
    package_of,
)
from structeq.runtime import private

Filter = Callable[[Place, Any, Any], bool]
"""Takes a place, its old value and its new one."""


class _Group:
    """Holders that are checked together, without a loop in Python unless one of them has changed."""

    def __init__(self, reach: Reach) -> None:
        self.origin, self._functions = reach.origin, reach.functions
        self._parts = [holder.part for holder in reach.holders if holder.part is not None]
        self._contents = {holder: holder.read() for holder in (*reach.holders, reach.functions)}
        self._always_read = [holder for holder in reach.holders if holder.part is None]
        self._referents = self._look()

    def _look(self) -> list[Any]:
        referents = gc.get_referents(*self._parts)
        return referents + self._functions.fields() if self._functions.owner else referents

    def differences(self) -> Iterator[tuple[Place, Any, Any]]:
        """Since the last call."""
        earlier, self._referents = self._referents, self._look()
        if self.origin is Origin.PLATFORM:
            is_quiet = earlier == self._referents  # quicker, but it would call the `__eq__` of a program's tensors
        else:
            is_quiet = len(earlier) == len(self._referents) and all(map(operator.is_, earlier, self._referents))
        for holder in self._always_read if is_quiet else list(self._contents):
            old, new = self._contents[holder], holder.read()
            if len(old) == len(new) and all(map(operator.is_, old.values(), new.values())):
                continue
            self._contents[holder] = new
            for key in old | new:
                if not is_same(old.get(key, ABSENT), new.get(key, ABSENT)):
                    yield (holder, key), old.get(key, ABSENT), new.get(key, ABSENT)


class Watch:
    """A holder is watched from the moment when code of the user's can first name it."""

    def __init__(self) -> None:
        self._groups: list[_Group] = []
        self._seen: dict[int, Any] = {}
        self._packages: set[str] = set()
        self._journals: list[Changes] = []
        self.homes: dict[Holder, str] = {}  # the name of the module through which each holder was found
        self.unshared: set[Holder] = set()  # those that one side alone can reach
        self.importing: list[str] = []  # modules that are not complete yet
        process = Reach(Origin.OWN, "", self._seen)
        process.holders += [Settings(None), Variables()]
        self._add(process, "")
        names = [name for name in sys.modules if name.startswith("torch.") and is_eager_torch(name)]
        names += [f"torch.{name}" for name in ("linalg", "special", "fft", "cuda", "amp", "distributed", "random")]
        for name in (*names, "torch", "math", "builtins"):
            self.add_module(sys.modules.get(name))
        for module in private.OP_NAMESPACES:
            self.add_module(module)

    def add_module(self, module: Any, is_shared: bool = True) -> None:
        name = vars(module).get("__name__", "") if is_module(module) else None
        if not isinstance(name, str) or id(module) in self._seen or name in self.importing or not is_watchable(name):
            return
        reach = Reach(origin_of(name), name, self._seen)
        reach.add_module(
            module, is_deep=reach.origin is not Origin.PLATFORM or is_eager_torch(name) or _extra_of(name) is not None
        )
        self._add(reach, name)
        if not is_shared:
            self.unshared.update(reach.holders, [reach.functions])

    def add_objects(self, things: Iterable[Any]) -> list[Holder]:
        reach = Reach(Origin.OWN, "", self._seen)
        reach.add(things)
        self._add(reach, "")
        return reach.holders

    def add_named(self, name: str) -> None:
        """Code of the user's names this module. Of a library, that opens up the whole."""
        package = _extra_of(name) or package_of(name)
        if origin_of(name) is not Origin.LIBRARY and not _extra_of(name):
            self.add_module(sys.modules.get(name))
        elif package not in self._packages:
            self._packages.add(package)
            for other in [other for other in sys.modules if f"{other}.".startswith(f"{package}.")]:
                self.add_module(sys.modules.get(other))

    def add_classes(self, module: Any, names: Iterable[str]) -> None:
        """Code of the user's imports these names from a module, which may be one of the platform's."""
        if is_module(module) and is_watchable(module.__name__) and origin_of(module.__name__) is Origin.PLATFORM:
            reach = Reach(Origin.PLATFORM, module.__name__, self._seen)
            reach.add(vars(module).get(name) for name in names)
            self._add(reach, module.__name__)

    def add_imported(self, name: str) -> None:
        """A module that is not the user's has just been run."""
        module = sys.modules.get(name)
        if package_of(name) in self._packages or is_eager_torch(name):
            self.add_module(module)
        elif _uses_torch(name):
            self.add_named(name)

    def _add(self, reach: Reach, home: str) -> None:
        if reach.holders or reach.functions.owner:
            self._groups.append(_Group(reach))
            self.homes |= dict.fromkeys((*reach.holders, reach.functions), home)
        if reach.origin is not Origin.PLATFORM:
            for name in reach.modules:
                if reach.origin is Origin.OWN or (package_of(name) not in self._packages and _uses_torch(name)):
                    self.add_named(name)

    def poll(self, counts: Filter | None = None) -> None:
        """Enter what has changed since the last poll in the journals that are open."""
        for group in self._groups:
            for place, old, new in group.differences():
                if not _is_bookkeeping(group.origin, place[1], old, new) and (not counts or counts(place, old, new)):
                    self._note({place: old})

    def _note(self, originals: Changes) -> None:
        for journal in self._journals:
            for place, value in originals.items():
                journal.setdefault(place, value)

    @contextmanager
    def journal(self) -> Iterator[Changes]:
        """Gives a dict that, once the block has ended, holds the original value of each place that it changed."""
        self.poll()
        originals: Changes = {}
        self._journals.append(originals)
        try:
            yield originals
        finally:
            try:
                self.poll()
            finally:
                self._journals.pop()
            for place, value in values_at(originals).items():
                if is_same(value, originals[place]):
                    del originals[place]

    def write(self, changes: Changes) -> None:
        self._note(values_at(changes))
        for holder, own in by_holder(changes).items():
            holder.write(own)


def _extra_of(name: str) -> str | None:
    return next((extra for extra in TORCH_EXTRAS.values() if name.startswith(extra)), None)


def _uses_torch(name: str) -> bool:
    module = sys.modules.get(name)
    if origin_of(name) is not Origin.LIBRARY:
        return False
    return any(value is torch or value is torch.nn for value in vars(module).values())


def _is_bookkeeping(origin: Origin, key: Any, old: Any, new: Any) -> bool:
    """Whether a change is the import system's or the platform's own, which must not be undone."""
    if old is ABSENT and (is_module(new) or key in ("__warningregistry__", "__slotnames__", "__annotations__")):
        return True
    if origin is not Origin.PLATFORM or not isinstance(key, str):
        return False
    if old is ABSENT and package_of(type(new).__module__) == "torch":  # an op that was looked up for the first time
        return True
    return key.startswith("_") and not key.startswith("__") and not callable(new) and not callable(old)
