"""Keeping what one side does to shared code and data in force for that side, and away from the other."""

from __future__ import annotations

import builtins
import importlib
import importlib.util
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import Any

import torch

from structeq.errors import LoadError
from structeq.gpu import libraries
from structeq.programs.loading.dispatcher import Override, ReplacedKernels
from structeq.programs.loading.holders import (
    ABSENT,
    WRITES,
    Changes,
    Class,
    Holder,
    Namespace,
    Place,
    is_same,
    values_at,
)
from structeq.programs.loading.reach import Origin, is_module, origin_of, package_of
from structeq.programs.loading.watch import Watch
from structeq.runtime import private
from structeq.runtime.patching import patched
from structeq.runtime.source import Frame, is_installed, is_users


@dataclass
class Effects:
    """What importing a module did. A module runs once, so a second side that imports it is given these."""

    changes: Changes = field(default_factory=dict)
    overrides: list[Override] = field(default_factory=list)


_library_effects: dict[str, Effects] = {}  # a library stays imported when a comparison ends
_active: list[Isolation] = []


class Isolation:
    """One side's changes: to modules, classes, functions, containers, torch's settings and kernels."""

    def __init__(self, watch: Watch, job: Isolation | None = None) -> None:
        """The ranks of a `job` leave to it whatever they change in their calls."""
        self.watch, self._job = watch, job
        self.changes: Changes = {}
        self.kernels = ReplacedKernels()
        self.effects: dict[str, Effects] = {}  # of the user's own modules
        self.shares_modules = True  # whether the other side can reach the user's modules that this one imports
        self._originals: Changes = {}  # of all that has changed since `active` began
        self._displaced: Changes = {}  # by `changes`
        self._before_construction: Changes = {}
        self._adopted: list[Effects] = []
        self._libraries_begun: set[str] | None = None  # during the import of a library
        self.library_asked_for = ""  # the package whose import began that

    def before_import(self, name: str) -> None:
        """Code of the user's is about to import this module."""

    def run_module(self, module: ModuleType, run: Callable[[], None]) -> None:
        """Run one of the user's own modules."""
        run()

    @contextmanager
    def active(self) -> Iterator[None]:
        outer = _active[-1] if _active else None
        if outer is self:
            yield
            return
        with ExitStack() as stack:
            if outer is None:
                stack.enter_context(_imports_followed())
            elif outer is not self._job:
                stack.enter_context(self._replaced(outer._in_place()))
            _active.append(self)
            stack.callback(_active.pop)
            stack.enter_context(self.kernels.in_force())
            stack.enter_context(self._replaced(self.changes) if outer and outer is self._job else self._recorded())
            stack.enter_context(_no_mode_left())
            yield

    def _in_place(self) -> Changes:
        """The original value of each place that holds this side's at present."""
        present = values_at(self._displaced)
        return {place: old for place, old in self._displaced.items() if is_same(present[place], self.changes[place])}

    @contextmanager
    def _replaced(self, changes: Changes) -> Iterator[None]:
        displaced = values_at(changes)
        self.watch.write(changes)
        try:
            yield
        finally:
            self.watch.write(displaced)

    @contextmanager
    def _recorded(self) -> Iterator[None]:
        self._originals = {}
        try:
            with self.watch.journal() as self._originals:
                self._displaced = values_at(self.changes)
                self.watch.write(self.changes)
                yield
        finally:
            shared = {place: value for place, value in self._originals.items() if place[0] not in self.watch.unshared}
            self.changes, self._displaced = values_at(shared), {}
            self.watch.write(shared)
        for holder, key in shared:
            if key is WRITES and not self.shares_modules:
                raise LoadError(
                    f"production overwrites a tensor of shape {list(holder.owner.shape)} that the reference can "
                    "reach too, and it is too large to be put back",
                    fix="write to a clone of it",
                )

    def replaced_kernels(self) -> list[tuple[str, Frame | None]]:
        return self.kernels.replaced(self.changes)

    def has_changed(self) -> Changes:
        """All that this side has changed so far, with the present values. It must be active."""
        self.watch.poll()
        present = values_at(
            {place: old for place, old in self._originals.items() if place[0] not in self.watch.unshared}
        )
        return {place: value for place, value in present.items() if not is_same(value, self._originals[place])}

    @contextmanager
    def constructing(self, kept: Collection[Holder] = ()) -> Iterator[None]:
        """A user constructs a program once, so what an earlier construction did is undone first, or it would add up.

        What that did to the holders in `kept` stays, since the instance that it made still needs them.
        """
        earlier = {place: value for place, value in self._before_construction.items() if place[0] not in kept}
        patches = values_at(earlier)
        self.watch.write(earlier)
        with self.watch.journal() as self._before_construction:
            yield
        for place, value in patches.items():  # a cache may have kept the constructor from patching again
            if isinstance(place[0], Namespace) and place not in self._before_construction:
                self.watch.write({place: value})
        self._before_construction |= earlier

    def unconstructed(self) -> AbstractContextManager[None]:
        """For a while, as it was before its constructor ran."""
        return self._replaced(self._before_construction)

    def adopt(self, changes: Changes) -> None:
        """Take over changes of the other side's, in places where this one has made none."""
        own = self.has_changed() if changes else {}
        self.watch.write({place: value for place, value in changes.items() if place not in own})

    # Imports.

    @contextmanager
    def _effects_noted(self) -> Iterator[Effects]:
        effects, known = Effects(), len(self.kernels.entries)
        with self.watch.journal() as originals:
            yield effects
        effects.changes, effects.overrides = values_at(originals), self.kernels.entries[known:]
        self._adopted.append(effects)

    @contextmanager
    def importing_own(self, name: str) -> Iterator[None]:
        with self._effects_noted() as effects, self._incomplete(name):
            yield
        self.effects[name] = effects
        self.watch.add_module(sys.modules.get(name), self.shares_modules)

    @contextmanager
    def _incomplete(self, name: str) -> Iterator[None]:
        self.watch.importing.append(name)
        try:
            yield
        finally:
            self.watch.importing.pop()

    @contextmanager
    def importing_library(self, name: str) -> Iterator[None]:
        is_outermost = self._libraries_begun is None
        with self._library_effects_noted(name) if is_outermost else nullcontext():
            assert self._libraries_begun is not None
            self._libraries_begun.add(name)
            with self._incomplete(name):
                yield
            self.watch.add_imported(name)

    @contextmanager
    def _library_effects_noted(self, name: str) -> Iterator[None]:
        with self._effects_noted() as effects:
            begun: set[str] = set()
            self._libraries_begun, self.library_asked_for = begun, package_of(name)
            try:
                yield
            finally:
                self._libraries_begun, self.library_asked_for = None, ""
                self.watch.poll(lambda place, old, new: self._is_a_patch(name, begun, place, old, new))
        if effects.changes or effects.overrides:
            authors = {_author_of(value) for value in effects.changes.values()} & begun
            _library_effects.update(dict.fromkeys({name, *authors}, effects))

    def _is_a_patch(self, library: str, begun: set[str], place: Place, old: Any, new: Any) -> bool:
        """As opposed to a library setting itself up, or entering itself in a registry, which must stay for all."""
        home = self.watch.homes.get(place[0], "")
        if origin_of(library) is Origin.PLATFORM:
            return False
        if old is ABSENT:
            overrides = isinstance(place[0], Class) and any(place[1] in vars(cls) for cls in place[0].owner.__mro__[1:])
            return home == private.GLOBAL_HOOKS_HOME or (overrides and callable(new) and home not in begun)
        if home in begun:
            return callable(old) and callable(new) and package_of(_author_of(new)) != package_of(home)
        return package_of(home) != package_of(library) or (callable(old) and callable(new))

    def imported(self, name: str) -> None:
        """Code has named this module, which may have run for the other side."""
        effects = self.effects.get(name) or _library_effects.get(name)
        if effects is not None and not any(effects is known for known in self._adopted):
            self._adopted.append(effects)
            self.watch.write(effects.changes)
            self.kernels.adopt(effects.overrides)


def _author_of(value: Any) -> str:
    home = getattr(value, "__globals__", {}).get("__name__") if callable(value) else None
    return str(home or getattr(value if callable(value) else None, "__module__", ""))


_is_pausing: ContextVar[bool] = ContextVar("is_pausing", default=False)


@contextmanager
def left_in_the_middle() -> Iterator[None]:
    """Of a call, which will go on later, and keeps the modes that it has entered in its thread."""
    token = _is_pausing.set(True)
    try:
        yield
    finally:
        _is_pausing.reset(token)


@contextmanager
def _no_mode_left() -> Iterator[None]:
    before, hooks, is_inferring = private.entered_modes(), private.saving_hooks(), torch.is_inference_mode_enabled()
    is_resuming = _is_pausing.get()
    yield
    if is_resuming or _is_pausing.get():
        return
    modes = [mode for mode in private.entered_modes() if not any(mode is known for known in before)]
    left = [type(mode).__name__ for mode in modes]
    for mode in reversed(modes):
        mode.__exit__(None, None, None)
    while private.saving_hooks() not in (hooks, None):
        left.append("saved_tensors_hooks")
        private.pop_saving_hooks()
    if torch.is_inference_mode_enabled() != is_inferring:
        left.append("inference_mode")
    if left:
        raise LoadError(
            f"a program enters {left[0]} and never leaves it, which would change the other",
            fix="enter it in a `with` statement, inside forward",
        )


def _imports_followed() -> AbstractContextManager[Any]:
    plain_import, import_module, exec_module = (
        builtins.__import__,
        importlib.import_module,
        SourceFileLoader.exec_module,
    )

    def import_statement(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        file = (globals or sys._getframe(1).f_globals).get("__file__")
        if not _active or not isinstance(file, str) or not is_users(file):
            return plain_import(name, globals, locals, fromlist, level)
        full = importlib.util.resolve_name("." * level + name, globals.get("__package__")) if level else name
        if is_installed(file) and (asked_for := _active[-1].library_asked_for):
            libraries.note_import(full, (globals or {}).get("__name__", ""), asked_for)
        with _importing(full, fromlist or (), is_own=not is_installed(file)):
            return plain_import(name, globals, locals, fromlist, level)

    def import_by_name(name: str, package: str | None = None) -> ModuleType:
        file = sys._getframe(1).f_code.co_filename
        if not _active or not is_users(file):
            return import_module(name, package)
        with _importing(importlib.util.resolve_name(name, package), (), is_own=not is_installed(file)):
            return import_module(name, package)

    def run(loader: SourceFileLoader, module: ModuleType) -> None:
        side, name = _active[-1], module.__name__
        if origin_of(name) is not Origin.OWN or side._libraries_begun is not None:
            with side.importing_library(name):
                return exec_module(loader, module)
        with side.importing_own(name):
            return side.run_module(module, lambda: exec_module(loader, module))

    stack = ExitStack()
    stack.enter_context(patched(builtins, __import__=import_statement))
    stack.enter_context(patched(importlib, import_module=import_by_name))
    stack.enter_context(patched(SourceFileLoader, exec_module=run))
    return stack


@contextmanager
def _importing(name: str, members: Collection[str], is_own: bool) -> Iterator[None]:
    side, parts = _active[-1], name.split(".")
    names = [".".join(parts[: end + 1]) for end in range(len(parts))] + [f"{name}.{member}" for member in members]
    if is_own:
        for each in names:
            side.before_import(each)
    yield
    if is_own:
        side.watch.add_classes(sys.modules.get(name), members)
    for each in names:
        if is_module(sys.modules.get(each)):
            if is_own:
                side.watch.add_named(each)
            side.imported(each)
