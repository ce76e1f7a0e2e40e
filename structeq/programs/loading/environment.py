"""The process as one file sees it: its import path, its sibling modules, and the changes that it has made."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

from structeq.programs.loading.dumps import run_as_inductors
from structeq.programs.loading.holders import ABSENT, Changes, is_same
from structeq.programs.loading.isolation import Isolation
from structeq.programs.loading.overrides import Overrides
from structeq.programs.loading.reach import file_of
from structeq.programs.loading.watch import Watch
from structeq.runtime.source import is_installed, is_users


class Environment(Isolation):
    """All of it applies only inside `active`."""

    def __init__(self, watch: Watch, script: Path, folders: list[str], job: Isolation | None = None) -> None:
        super().__init__(watch, job)
        self.argv, self.folders = [str(script)], folders
        self.modules: dict[str, ModuleType] = {}
        self.constants = Overrides()
        self._last_resort = working_folder()
        self._imports: dict[str, set[str]] = {}  # by importer
        self._circumstances: dict[str, Changes] = {}  # what had been changed when each module began to run
        self._offered: set[str] = set()  # the other side's modules that this one has not imported yet

    def share_modules_of(self, other: Environment) -> None:
        """A file that both sides can import is one module, so an op that it defines is one op."""
        for name, module in other.modules.items():
            if name not in self.modules and self._would_find(name, module):
                self.modules[name] = module
                self._offered.add(name)
        self.effects |= {name: effects for name, effects in other.effects.items() if name in self._offered}
        self._imports, self._circumstances = dict(other._imports), dict(other._circumstances)

    def before_import(self, name: str) -> None:
        """A module may bind what it finds as it runs, so it is shared only if it would find the same on this side."""
        if self.watch.importing:
            self._imports[self.watch.importing[-1]] = self._imports.get(self.watch.importing[-1], set()) | {name}
        if name not in self._offered:
            return
        own, theirs = self.has_changed(), self._circumstances.get(name, {})
        if all(is_same(own.get(place, ABSENT), theirs.get(place, ABSENT)) for place in own | theirs):
            self._accept(name)
            return
        for offered in self._offered:
            module, (parent, _, child) = self.modules.pop(offered), offered.rpartition(".")
            sys.modules.pop(offered, None)
            self.effects.pop(offered, None)
            if parent in self.modules.keys() - self._offered and vars(self.modules[parent]).get(child) is module:
                delattr(self.modules[parent], child)
        self._offered.clear()

    def _accept(self, name: str) -> None:
        self._offered.discard(name)
        for imported in self._imports.get(name, ()):
            if imported in self._offered:
                self._accept(imported)

    def run_module(self, module: ModuleType, run: Callable[[], None]) -> None:
        self._circumstances[module.__name__] = self.has_changed()
        with run_as_inductors(module):
            if not self.constants.run(module):
                run()

    @contextmanager
    def active(self) -> Iterator[None]:
        outer_path, outer_argv = list(sys.path), sys.argv
        hidden = {name: sys.modules.pop(name) for name in self._clashing_modules()}
        outer_modules = set(sys.modules)
        writes_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        sys.path[:], sys.argv = [*self.folders, *outer_path, *self._last_resort], list(self.argv)
        sys.modules.update(self.modules)
        try:
            with super().active():
                yield
        finally:
            known = {*outer_path, *self.folders, *self._last_resort}
            self.folders += [path for path in sys.path if path not in known]
            for name in sys.modules.keys() - outer_modules:
                if name in self.modules or _lies_in(sys.modules[name], [*self.folders, *self._last_resort]):
                    self.modules[name] = sys.modules[name]
            for name in self.modules.keys() - outer_modules:
                sys.modules.pop(name, None)
            sys.modules.update(hidden)
            sys.path[:], sys.argv, sys.dont_write_bytecode = outer_path, outer_argv, writes_bytecode

    @contextmanager
    def importing(self) -> Iterator[None]:
        importlib.invalidate_caches()
        with self.active():
            yield

    def owns(self, file: str) -> bool:
        return any(file_of(module) == file for module in self.modules.values())

    def _would_find(self, name: str, module: ModuleType) -> bool:
        spec = PathFinder.find_spec(name.partition(".")[0], [*self.folders, *self._last_resort])
        if spec is None:
            return False
        return spec.origin == file_of(module) or _lies_in(module, list(spec.submodule_search_locations or ()))

    def _clashing_modules(self) -> list[str]:
        """Modules of the host process that have the name of a sibling file, but are another file, or need a `--set`."""
        entries = (entry for folder in self.folders if os.path.isdir(folder) for entry in os.listdir(folder))
        names = {os.path.splitext(entry)[0] for entry in entries} - {"__main__"}
        clashing = list(self.modules.keys() & sys.modules.keys())
        for package in (names | self.constants.packages) & sys.modules.keys():
            is_replaced = self._shadows(package) or package in self.constants.packages
            for name, module in list(sys.modules.items()):
                is_a_member = name.partition(".")[0] == package and name not in self.modules
                if is_a_member and (is_replaced or (_is_own(module) and not _lies_in(module, self.folders))):
                    clashing.append(name)
        return clashing

    def _shadows(self, package: str) -> bool:
        """Whether a sibling, such as `kernels.py`, hides an installed package that happens to be imported already."""
        file = file_of(sys.modules.get(package))
        if not is_users(file) or not is_installed(file):
            return False
        folders = [Path(folder) for folder in self.folders if not is_installed(folder)]
        return any(
            (folder / name).is_file() for folder in folders for name in (f"{package}.py", f"{package}/__init__.py")
        )


def working_folder() -> list[str]:
    """Files import from it as under `python -m`, but it hides no installed package."""
    return [] if {"", os.getcwd()} & {*sys.path} else [os.getcwd()]


def _is_own(module: ModuleType) -> bool:
    file = file_of(module)
    return bool(file) and is_users(file) and not is_installed(file)


def _lies_in(module: ModuleType, folders: list[str]) -> bool:
    attributes = getattr(module, "__dict__", {})
    place = attributes.get("__file__")
    if place is None and attributes.get("__spec__") is not None:  # a namespace package
        place = next((os.path.join(folder, "") for folder in attributes.get("__path__") or ()), None)
    if not isinstance(place, str) or is_installed(place) or not is_users(place) or place.endswith((".so", ".pyd")):
        return False
    return place.startswith(tuple(os.path.join(os.path.abspath(folder), "") for folder in folders))
