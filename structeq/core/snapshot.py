"""The Python state that a program can carry from one call to the next: seeing it change, and putting it back."""

from __future__ import annotations

import argparse
import collections
import enum
import functools
import gc
import itertools
import pickle
import random
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any

import numpy as np
import torch

from structeq.core import private
from structeq.core.graph import digest_of
from structeq.core.scalar import Scalar
from structeq.core.source import is_installed, is_users

_VALUES = (int, float, complex, str, bytes, type(None), enum.Enum, torch.dtype, torch.device, range, slice, np.generic)
_RECORDS = (
    torch.nn.Module,
    torch.optim.Optimizer,
    types.SimpleNamespace,
    argparse.Namespace,
    threading.local,
    MutableMapping,
)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_HOLDERS = (functools.partial, type(functools.cache(len)), types.GeneratorType, types.MethodType)


def _is_own_file(file: str | None) -> bool:
    return file is not None and is_users(file) and not is_installed(file)


class Snapshot:
    """Everything mutable that the roots reach, short of the insides of libraries."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.values: dict[str, Any] = {"random.getstate()": hash(random.getstate())}
        self.values["numpy.random.get_state()"] = digest_of(np.random.get_state(legacy=False)["state"])
        self.tensors: dict[str, torch.Tensor] = {}
        self._contents: list[tuple[Any, Any]] = []
        seen: dict[int, Any] = {}
        pending = collections.deque(roots.items())
        while pending:
            path, thing = pending.popleft()
            if isinstance(thing, Scalar):
                self.tensors[path] = thing.tensor
            elif isinstance(thing, _VALUES):
                self.values[path] = repr(thing)
            elif id(thing) not in seen:
                seen[id(thing)] = thing, path
                pending.extend(self._visit(path, thing))
            elif isinstance(thing, torch.Tensor):
                self.tensors[path] = thing
            elif not isinstance(thing, type | tuple):
                self.values[f"{path} (identity)"] = seen[id(thing)][1]

    def _visit(self, path: str, thing: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(thing, torch.Tensor):
            self.tensors[path] = thing
            self._contents.append((vars(thing), dict(vars(thing))))
            yield from ((f"{path}.{name}", value) for name, value in vars(thing).items() if name != "window")
        elif isinstance(thing, dict):
            self._contents.append((thing, dict(thing)))
            for position, (key, value) in enumerate(thing.items()):
                if not (isinstance(key, str) and key.startswith("__")):
                    yield _child(path, key if isinstance(key, (*_VALUES, tuple)) else position), value
        elif isinstance(thing, _SEQUENCES):
            if not isinstance(thing, tuple | frozenset):
                self._contents.append((thing, list(thing)))
            yield from ((f"{path}[{index}]", item) for index, item in enumerate(thing))
        elif isinstance(thing, types.CellType):
            if contents := gc.get_referents(thing):
                self._contents.append((thing, contents[0]))
                yield path, contents[0]
        elif isinstance(thing, np.ndarray):
            self.values[path] = digest_of(thing.tobytes())
        elif isinstance(thing, torch.Generator):
            with private.outside_modes():
                self.values[path] = digest_of(thing.get_state().numpy().tobytes())
        elif isinstance(thing, random.Random | np.random.Generator | np.random.RandomState | itertools.count):
            self.values[path] = digest_of(thing if isinstance(thing, itertools.count) else pickle.dumps(thing))
        else:
            yield from self._visit_object(path, thing)

    def _visit_object(self, path: str, thing: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(thing, types.FunctionType):
            self.values[path] = repr((thing.__code__.co_filename, thing.__code__.co_firstlineno))
            if is_users(thing.__code__.co_filename) or hasattr(thing, "__wrapped__"):
                yield from zip(thing.__code__.co_freevars, thing.__closure__ or ())
                yield from ((path, part) for part in (vars(thing), thing.__defaults__, thing.__kwdefaults__) if part)
            if _is_own_file(thing.__code__.co_filename):
                yield from self._globals_of(thing)
        elif isinstance(thing, types.ModuleType):
            if _is_own_file(getattr(thing, "__file__", None)):
                yield path, vars(thing)
        elif isinstance(thing, type):
            self.values[f"{path} (class)"] = thing.__qualname__
            if _is_own_class(thing):
                self._contents.append((thing, dict(vars(thing))))
                for name, value in vars(thing).items():
                    if not name.startswith(("__", "_abc", "_backward_cls")) or name == "__call__":
                        yield f"{thing.__name__}.{name}", getattr(value, "__func__", value)
                yield from ((path, base) for base in thing.__bases__)
        elif isinstance(thing, (_HOLDERS, Iterator)):
            self.values[path] = getattr(thing, "__length_hint__", int)()
            parts = (part for part in gc.get_referents(thing) if not isinstance(part, type))
            yield from ((f"{path}[{index}]", part) for index, part in enumerate(parts))
        elif isinstance(thing, types.BuiltinFunctionType | private.Op):
            self.values[path] = thing.__name__
        elif isinstance(thing, _RECORDS) or _is_own_class(type(thing)):
            yield path, type(thing)
            yield path, getattr(thing, "__dict__", None)
            for name in getattr(type(thing), "__slots__", ()):
                yield f"{path}.{name}", getattr(thing, name, None)

    def _globals_of(self, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        """Only the globals that the code names: a test module's other globals are no part of the program."""
        codes = [function.__code__]
        for code in codes:
            codes.extend(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
            for name in code.co_names:
                self._contents.append((_Global(function.__globals__, name), function.__globals__.get(name, _UNSET)))
                if name in function.__globals__ and not name.startswith("__"):
                    yield f"{function.__module__}.{name}", function.__globals__[name]

    def changes_since(self, earlier: Snapshot, is_same_tensor: Callable[[str], bool]) -> list[str]:
        """The paths that differ."""
        changed = [p for p in self.values.keys() | earlier.values.keys() if self.values.get(p) != earlier.values.get(p)]
        for path in self.tensors.keys() | earlier.tensors.keys():
            if path not in self.tensors or path not in earlier.tensors or not is_same_tensor(path):
                changed.append(path)
        return sorted(changed)

    def restore(self) -> None:
        for container, contents in self._contents:
            if isinstance(container, types.CellType):
                container.cell_contents = contents
            elif isinstance(container, _Global):
                container.restore(contents)
            elif isinstance(container, type):
                restore_attributes(container, contents)
            elif not _same_items(container, contents):
                container.clear()
                (container.update if isinstance(container, dict | set) else container.extend)(contents)


_UNSET = object()


class _Global:
    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self.namespace, self.name = namespace, name

    def restore(self, value: object) -> None:
        if value is _UNSET:
            self.namespace.pop(self.name, None)
        else:
            self.namespace[self.name] = value


def restore_attributes(owner: Any, contents: dict[str, Any]) -> None:
    current = vars(owner)
    for name in current.keys() - contents.keys():
        delattr(owner, name)
    for name, value in contents.items():
        if current.get(name, _UNSET) is not value:
            setattr(owner, name, value)


def _same_items(container: Any, contents: Any) -> bool:
    def items(holder: Any) -> Iterable[Any]:
        return holder.values() if isinstance(holder, dict) else holder

    return len(container) == len(contents) and all(a is b for a, b in zip(items(container), items(contents)))


def _child(path: str, key: object) -> str:
    if key in ("_modules", "_parameters", "_buffers"):
        return path
    return f"{path}.{key}" if isinstance(key, str) else f"{path}[{key!r}]"


def _is_own_class(cls: type) -> bool:
    functions = (getattr(value, "__func__", value) for value in vars(cls).values())
    files = [f.__code__.co_filename for f in functions if isinstance(f, types.FunctionType)]
    if any(_is_own_file(file) and not file.startswith("<") for file in files):
        return True
    module = sys.modules.get(cls.__module__)
    return _is_own_file(getattr(module, "__file__", None))
