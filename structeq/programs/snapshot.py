"""The Python state that a program can carry from one call to the next: seeing it change, and putting it back."""

from __future__ import annotations

import argparse
import array
import collections
import contextvars
import enum
import functools
import gc
import itertools
import pickle
import queue
import random
import sys
import threading
import types
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch

from structeq.ir.graph import digest_of
from structeq.programs.traced_number import Scalar
from structeq.runtime import private
from structeq.runtime.compiler import is_added_by_dynamo
from structeq.runtime.source import is_own, is_users

LENGTH = " (length)"

_VALUES = (int, float, complex, str, bytes, type(None), enum.Enum, torch.dtype, torch.device, range, slice, np.generic)
_RECORDS = (
    torch.nn.Module,
    torch.optim.Optimizer,
    types.SimpleNamespace,
    argparse.Namespace,
    threading.local,
    queue.Queue,
    MutableMapping,
)
_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_HOLDERS = (functools.partial, type(functools.cache(len)), types.GeneratorType, types.MethodType)
_TORCHS_STATEFUL = (
    *("torch.optim", "torch.amp", "torch.cuda.amp", "torch.distributions", "torch.utils.data", "torch.ao"),
    *("torch.distributed.fsdp", "torch.distributed.pipelining", "structeq.programs.reducer"),
)
_UNSET = object()


class Slot(NamedTuple):
    """A place that holds one object: an entry of a dict or a list, an attribute of a class, or a closure's cell."""

    holder: Any
    key: Any = None

    def read(self) -> Any:
        if isinstance(self.holder, types.CellType):
            return next(iter(gc.get_referents(self.holder)), _UNSET)
        if isinstance(self.holder, list):
            return self.holder[self.key]
        if isinstance(self.holder, type):
            return vars(self.holder).get(self.key, _UNSET)
        return dict.get(self.holder, self.key, _UNSET)

    def write(self, value: Any) -> None:
        if value is self.read():
            return
        if isinstance(self.holder, types.CellType):
            self.holder.cell_contents = value
        elif isinstance(self.holder, type):
            setattr(self.holder, self.key, value)
        elif value is _UNSET:
            del self.holder[self.key]
        else:
            self.holder[self.key] = value


class Reached(NamedTuple):
    path: str
    thing: Any
    slot: Slot | None = None  # None where it cannot be replaced, as in a tuple


class Sealed:
    """An object of structeq's own in a program's state. Snapshots do not look into it."""


class Snapshot:
    """Everything mutable that the roots reach, short of the globals of libraries."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.values: dict[str, list[Any]] = collections.defaultdict(list)  # two things may have one path
        self.values["random.getstate()"].append(hash(random.getstate()))
        numpys = np.random.get_state(legacy=False)["state"].values()
        self.values["numpy.random.get_state()"] += [np.asarray(part).tobytes() for part in numpys]
        self.tensors: dict[str, torch.Tensor] = {}
        self.functions: list[types.FunctionType] = []  # of the user's own files
        self.reached = [Reached(path, root) for path, root in roots.items()]
        self._restorers: list[Callable[[], None]] = []
        seen: dict[int, str] = {}
        for path, thing, _ in self.reached:
            if issubclass(type(thing), Sealed):
                self.values[path].append(type(thing))
            elif issubclass(type(thing), Scalar):
                self._add_tensor(path, thing.tensor)
            elif isinstance(thing, _VALUES):
                self.values[path].append(repr(thing))
            elif id(thing) not in seen:
                seen[id(thing)] = path
                self.reached.extend(self._visit(path, thing))
            elif isinstance(thing, torch.Tensor):
                self._add_tensor(path, thing)
            elif not isinstance(thing, type | tuple):
                self.values[f"{path} (identity)"].append(seen[id(thing)])

    def _add_tensor(self, path: str, tensor: torch.Tensor) -> None:
        while self.tensors.setdefault(path, tensor) is not tensor:
            path += "'"

    def _keep(self, slot: Slot) -> None:
        self._restorers.append(functools.partial(slot.write, slot.read()))

    def _visit(self, path: str, thing: Any) -> Iterator[Reached]:
        if isinstance(thing, torch.Tensor):
            yield from self._visit_tensor(path, thing)
        elif isinstance(thing, dict):
            yield from self._visit_dict(path, thing)
        elif isinstance(thing, _SEQUENCES):
            items = list(thing)
            if not isinstance(thing, tuple | frozenset):
                self._restorers.append(functools.partial(_restore_sequence, thing, items))
                self.values[path + LENGTH].append(len(items))
            for index, item in enumerate(items):
                yield Reached(f"{path}[{index}]", item, Slot(thing, index) if isinstance(thing, list) else None)
        elif isinstance(thing, types.CellType):
            if (slot := Slot(thing)).read() is not _UNSET:
                self._keep(slot)
                yield Reached(path, slot.read(), slot)
        elif isinstance(thing, np.ndarray):
            self.values[path].append(digest_of(thing.tobytes()))
        elif isinstance(thing, bytearray | array.array):
            self.values[path].append(digest_of(bytes(thing)))
        elif isinstance(thing, torch.Generator):
            with private.outside_modes():
                self.values[path].append(digest_of(thing.get_state().numpy().tobytes()))
        elif isinstance(thing, random.Random | np.random.Generator | np.random.RandomState | itertools.count):
            self.values[path].append(digest_of(thing if isinstance(thing, itertools.count) else pickle.dumps(thing)))
        elif isinstance(thing, contextvars.ContextVar):
            yield Reached(path, thing.get(None))
        else:
            yield from self._visit_object(path, thing)

    def _visit_tensor(self, path: str, tensor: torch.Tensor) -> Iterator[Reached]:
        self._add_tensor(path, tensor)
        attributes = vars(tensor)
        self._restorers.append(functools.partial(_restore_dict, attributes, list(attributes.items())))
        for name, value in attributes.items():
            if name != "window":
                yield Reached(f"{path}.{name}", value, Slot(attributes, name))
        hooks = private.hooks_of(tensor)
        self._restorers.append(functools.partial(private.keep_only_hooks, tensor, set(hooks)))
        for position, hook in enumerate(hooks.values()):
            yield Reached(f"hook {position + 1} of {path}", hook)

    def _visit_dict(self, path: str, mapping: dict[Any, Any]) -> Iterator[Reached]:
        items = _items_of(mapping)
        self._restorers.append(functools.partial(_restore_dict, mapping, items))
        entries = [(key, value) for key, value in items if not _is_pythons(key) and not is_added_by_dynamo(key)]
        self.values[path + LENGTH].append(len(entries))
        for position, (key, value) in enumerate(entries):
            label = key if isinstance(key, (*_VALUES, tuple)) else position
            yield Reached(_child(path, label), value, Slot(mapping, key))

    def _visit_object(self, path: str, thing: Any) -> Iterator[Reached]:
        if isinstance(thing, types.FunctionType):
            yield from self._visit_function(path, thing)
        elif isinstance(thing, types.ModuleType):
            if is_own(getattr(thing, "__file__", None)):
                yield Reached(path, vars(thing))
        elif isinstance(thing, type):
            self.values[f"{path} (class)"].append(thing.__qualname__)
            if _is_own_class(thing):
                self._restorers.append(functools.partial(restore_attributes, thing, dict(vars(thing))))
                for name, value in vars(thing).items():
                    is_code = isinstance(getattr(value, "__func__", value), types.FunctionType)
                    if not name.startswith(("_abc", "_backward_cls")) and (is_code or not _is_pythons(name)):
                        inner = value.fget if isinstance(value, property) else getattr(value, "__func__", value)
                        yield Reached(f"{thing.__name__}.{name}", inner, Slot(thing, name))
                yield from (Reached(path, base) for base in thing.__bases__)
        elif isinstance(thing, (*_HOLDERS, Iterator)):
            self.values[path].append(getattr(thing, "__length_hint__", int)())
            yield from (Reached(f"{path}[{index}]", part) for index, part in enumerate(gc.get_referents(thing)))
        elif isinstance(thing, types.BuiltinFunctionType | private.Op):
            self.values[path].append(thing.__name__)
            yield Reached(path, getattr(thing, "__self__", None))  # as of `MyFunction.apply`
        elif isinstance(thing, _RECORDS) or _is_own_class(type(thing)) or _is_of_a_library(type(thing)):
            yield Reached(path, type(thing))
            yield Reached(path, getattr(thing, "__dict__", None))
            for name in getattr(type(thing), "__slots__", ()):
                yield Reached(f"{path}.{name}", getattr(thing, name, None))

    def _visit_function(self, path: str, function: types.FunctionType) -> Iterator[Reached]:
        code = function.__code__
        self.values[path].append((code.co_filename, code.co_firstlineno))
        if is_users(code.co_filename) or hasattr(function, "__wrapped__"):
            yield from map(Reached, code.co_freevars, function.__closure__ or ())
            yield from (
                Reached(path, part) for part in (vars(function), function.__defaults__, function.__kwdefaults__)
            )
            yield Reached(path, getattr(function, "__wrapped__", None))
        if is_own(code.co_filename):
            self.functions.append(function)
            yield from self._globals_of(function)

    def _globals_of(self, function: types.FunctionType) -> Iterator[Reached]:
        """Only the globals that the code names: a test module's other globals are no part of the program."""
        codes, namespace = [function.__code__], function.__globals__
        for code in codes:
            codes.extend(constant for constant in code.co_consts if isinstance(constant, types.CodeType))
            for name in code.co_names:
                self._keep(Slot(namespace, name))
                if name in namespace and not _is_pythons(name):
                    yield Reached(f"{function.__module__}.{name}", namespace[name], Slot(namespace, name))

    def changes_since(self, earlier: Snapshot, is_same_tensor: Callable[[str], bool]) -> list[str]:
        """The paths that differ."""
        changed = [p for p in self.values.keys() | earlier.values.keys() if self.values.get(p) != earlier.values.get(p)]
        for path in self.tensors.keys() | earlier.tensors.keys():
            if path not in self.tensors or path not in earlier.tensors or not is_same_tensor(path):
                changed.append(path)
        return sorted(set(changed), key=lambda path: (path.endswith(LENGTH), path))

    def restore(self) -> None:
        for restore in self._restorers:
            restore()


def restore_attributes(owner: Any, contents: dict[str, Any]) -> None:
    current = vars(owner)
    for name in current.keys() - contents.keys():
        delattr(owner, name)
    for name, value in contents.items():
        if current.get(name, _UNSET) is not value:
            setattr(owner, name, value)


def _base_of(mapping: dict[Any, Any]) -> type[dict[Any, Any]]:
    """A subclass's own methods may compute something, as those of transformers' table of activations do."""
    return collections.OrderedDict if isinstance(mapping, collections.OrderedDict) else dict


def _items_of(mapping: dict[Any, Any]) -> list[tuple[Any, Any]]:
    return [(key, dict.__getitem__(mapping, key)) for key in _base_of(mapping).__iter__(mapping)]


def _restore_dict(mapping: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    current = _items_of(mapping)
    if len(current) != len(items) or any(a[0] is not b[0] or a[1] is not b[1] for a, b in zip(current, items)):
        _base_of(mapping).clear(mapping)
        for key, value in items:
            _base_of(mapping).__setitem__(mapping, key, value)


def _restore_sequence(sequence: Any, items: list[Any]) -> None:
    if len(sequence) != len(items) or any(a is not b for a, b in zip(sequence, items)):
        sequence.clear()
        (sequence.update if isinstance(sequence, set) else sequence.extend)(items)


def _is_pythons(key: object) -> bool:
    return isinstance(key, str) and key.startswith("__") and key.endswith("__")


def _child(path: str, key: object) -> str:
    if key in ("_modules", "_parameters", "_buffers"):
        return path
    return f"{path}.{key}" if isinstance(key, str) else f"{path}[{key!r}]"


def _is_own_class(cls: type) -> bool:
    functions = (getattr(value, "__func__", value) for value in vars(cls).values())
    files = [f.__code__.co_filename for f in functions if isinstance(f, types.FunctionType)]
    return any(is_own(file) and not file.startswith("<") for file in files) or is_own(_file_of(cls))


def _is_of_a_library(cls: type) -> bool:
    """Other than Triton and the core of torch, whose objects are trusted to keep no state that changes a result."""
    file = _file_of(cls)
    if cls.__module__.startswith(_TORCHS_STATEFUL):
        return True
    return file is not None and is_users(file) and cls.__module__.partition(".")[0] != "triton"


def _file_of(cls: type) -> str | None:
    return getattr(sys.modules.get(cls.__module__), "__file__", None)
