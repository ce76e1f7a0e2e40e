"""What importing a user's file does to the process, kept apart for each side."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from structeq.core import settings
from structeq.core.source import is_installed, is_users

_ABSENT = object()


class Environment:
    """A side's import path, sibling modules, monkeypatches and torch settings. They apply only inside `active`."""

    def __init__(self, script: Path, root: Path) -> None:
        self.argv = [str(script)]
        self.folders = [str(root)]
        self.modules: dict[str, ModuleType] = {}
        self._patches: dict[tuple[Any, str], Any] = {}
        self._settings = settings.read_settings()

    def share_modules_of(self, other: Environment) -> None:
        """A file that both sides can import is one module, so an op that it defines is one op."""
        for name, module in other.modules.items():
            if _lies_in(module, self.folders) and set(other.folders) & set(self.folders):
                self.modules.setdefault(name, module)

    @contextmanager
    def active(self) -> Iterator[None]:
        outer_path, outer_argv, outer_settings = list(sys.path), sys.argv, settings.read_settings()
        hidden = {name: sys.modules.pop(name) for name in self._clashing_modules()}
        outer_modules = set(sys.modules)
        originals = {(owner, name): vars(owner).get(name, _ABSENT) for owner, name in self._patches}
        writes_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        sys.path[:0], sys.argv = self.folders, list(self.argv)
        sys.modules.update(self.modules)
        _apply(self._patches)
        settings.write_settings(self._settings)
        try:
            yield
        finally:
            self.folders += [path for path in sys.path if path not in outer_path and path not in self.folders]
            for name in sys.modules.keys() - outer_modules:
                if name in self.modules or _lies_in(sys.modules[name], self.folders):
                    self.modules[name] = sys.modules[name]
            for name in self.modules.keys() - outer_modules:
                sys.modules.pop(name, None)
            sys.modules.update(hidden)
            sys.path[:], sys.argv, sys.dont_write_bytecode = outer_path, outer_argv, writes_bytecode
            _apply(originals)
            settings.write_settings(outer_settings)

    @contextmanager
    def importing(self) -> Iterator[None]:
        """Like `active`, and what the imported code patches or sets becomes part of this environment."""
        importlib.invalidate_caches()
        with self.active():
            before = [(owner, dict(vars(owner))) for owner in _patchable()]
            try:
                yield
            finally:
                self._settings = settings.read_settings()
                for owner, attributes in before:
                    for name, value in list(vars(owner).items()):
                        original = attributes.get(name, _ABSENT)
                        if value is not original and _is_patch(owner, original, value):
                            self._patches[owner, name] = value
                            _apply({(owner, name): original})

    def owns(self, file: str) -> bool:
        return any(getattr(module, "__file__", None) == file for module in self.modules.values())

    def _clashing_modules(self) -> list[str]:
        """Modules of the host process that have the name of a sibling file, but are another file."""
        names = {Path(entry).stem for folder in self.folders if os.path.isdir(folder) for entry in os.listdir(folder)}
        names.discard("__main__")
        clashing = []
        for name, module in list(sys.modules.items()):
            is_a_namesake = name.partition(".")[0] in names and _is_own(module) and not _lies_in(module, self.folders)
            is_shadowed = name.partition(".")[0] in names and self._shadows(name.partition(".")[0])
            if name in self.modules or is_a_namesake or is_shadowed:
                clashing.append(name)
        return clashing

    def _shadows(self, package: str) -> bool:
        """Whether a sibling, such as `kernels.py`, hides an installed package that happens to be imported already."""
        file = getattr(sys.modules.get(package), "__file__", None)
        if not isinstance(file, str) or not is_users(file) or not is_installed(file):
            return False
        folders = [Path(folder) for folder in self.folders if not is_installed(folder)]
        return any(
            (folder / name).is_file() for folder in folders for name in (f"{package}.py", f"{package}/__init__.py")
        )


def _is_own(module: ModuleType) -> bool:
    file = getattr(module, "__file__", None)
    return isinstance(file, str) and is_users(file) and not is_installed(file)


def _lies_in(module: ModuleType, folders: list[str]) -> bool:
    attributes = getattr(module, "__dict__", {})
    place = attributes.get("__file__")
    if place is None and attributes.get("__spec__") is not None:  # a namespace package
        place = next(iter(attributes.get("__path__") or ()), None)
    if not isinstance(place, str) or is_installed(place) or not is_users(place) or place.endswith((".so", ".pyd")):
        return False
    return place.startswith(tuple(os.path.join(os.path.abspath(folder), "") for folder in folders))


def _patchable() -> Iterator[Any]:
    yield from (torch, torch.Tensor, torch.nn, torch.nn.functional, torch.nn.init, torch.linalg, torch.special)
    classes = {torch.nn.Module: None}
    pending = [torch.nn.Module]
    for cls in pending:
        pending += [subclass for subclass in cls.__subclasses__() if subclass not in classes]
        classes |= dict.fromkeys(cls.__subclasses__())
    yield from classes
    for module in list(sys.modules.values()):
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if isinstance(file, str) and is_users(file):
            yield module


def _is_patch(owner: Any, original: Any, value: Any) -> bool:
    """Whether a changed attribute is a replaced function or class, as opposed to a library's own bookkeeping."""
    if not callable(value) or not (callable(original) or (original is _ABSENT and isinstance(owner, type))):
        return False
    home = getattr(value, "__module__", None) or ""
    if inspect.isfunction(value):
        home = value.__globals__.get("__name__", "")
    owners_home = owner.__module__ if isinstance(owner, type) else owner.__name__
    return inspect.isbuiltin(value) or home.partition(".")[0] != owners_home.partition(".")[0]


def _apply(attributes: dict[tuple[Any, str], Any]) -> None:
    for (owner, name), value in attributes.items():
        if value is not _ABSENT:
            setattr(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)
