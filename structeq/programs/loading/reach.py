"""Finding the holders that a module or an object leads to."""

from __future__ import annotations

import argparse
import collections
import enum
import functools
import re
import sys
import types
from collections.abc import Collection, Iterable
from typing import Any

import torch

from structeq.programs.loading.holders import (
    Class,
    DictHolder,
    Fields,
    FunctionsHolder,
    Holder,
    Items,
    Namespace,
    TensorHolder,
)
from structeq.runtime import private
from structeq.runtime.bytecode import names_in
from structeq.runtime.source import is_installed, is_users

_PLATFORM = {"torch", "triton", "functorch", "torchgen", *sys.stdlib_module_names}
_UNWATCHED = {"structeq", "sys", "importlib", "__future__", "typing"}
_EAGER_TORCH = re.compile(
    r"torch\.(nn\.(modules|functional|init|parameter|attention$)|nn$|autograd($|\.function)|amp\.autocast_mode"
    r"|functional|_tensor$|utils\.checkpoint)"
)
TORCH_EXTRAS = {"optim": "torch.optim", "distributions": "torch.distributions", "utils": "torch.nn.utils"}
"""Parts of torch that few programs use. They are watched once the user's code has their name in it."""

_ATOMS = {int, float, complex, bool, str, bytes, type(None), types.BuiltinFunctionType, torch.dtype}
_RECORDS = (torch.nn.Module, types.SimpleNamespace, argparse.Namespace, collections.UserDict, private.CustomOp)
_DESCRIPTORS = {
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    type(functools.cache(len)): ("__wrapped__",),
}
_IMMUTABLE_TYPE = 1 << 8  # among a class's flags
_LIBRARY_DEPTH = 4  # as from a module to a class, its registry and an entry
_MAX_LIBRARY_ITEMS = 2000  # more are a table of data


class Origin(enum.Enum):
    PLATFORM = "Python, torch or Triton"
    LIBRARY = "an installed package"
    OWN = "the user's own files"


def package_of(name: Any) -> str:
    return name.partition(".")[0] if isinstance(name, str) else ""


def file_of(module: Any) -> str:
    file = object.__getattribute__(module, "__dict__").get("__file__") if is_module(module) else None
    return file if isinstance(file, str) else ""


def is_module(thing: Any) -> bool:
    return issubclass(type(thing), types.ModuleType)  # `isinstance` would wake a lazy proxy


def origin_of(name: str) -> Origin:
    file = file_of(sys.modules.get(name))
    if file and is_users(file) and not is_installed(file):
        return Origin.OWN
    if package_of(name) in _PLATFORM or package_of(name) == "structeq":
        return Origin.PLATFORM
    return Origin.LIBRARY if file else Origin.OWN


def is_watchable(name: str) -> bool:
    return package_of(name) not in _UNWATCHED or origin_of(name) is Origin.OWN


def is_eager_torch(name: str) -> bool:
    """Whether the module holds Python code that an ordinary eager program runs."""
    return _EAGER_TORCH.match(name) is not None


class Reach:
    """The holders of one module, or of some objects, and the names of the other modules that they lead to.

    In the platform, they are namespaces, classes and functions alone. Its containers are its own bookkeeping.
    """

    def __init__(self, origin: Origin, home: str, seen: dict[int, Any]) -> None:
        self.origin, self._home, self._seen = origin, home, seen
        self.holders: list[Holder] = []
        self.functions = FunctionsHolder([])
        self.modules: set[str] = set()

    def add_module(self, module: types.ModuleType, is_deep: bool) -> None:
        self._seen[id(module)] = module
        self.holders.append(namespace := Namespace(module))
        if is_deep:
            self.add(value for name, value in namespace.read().items() if not name.startswith("__"))

    def add(self, things: Iterable[Any]) -> None:
        level, depth = list(things), 0
        while level and (self.origin is Origin.OWN or depth < _LIBRARY_DEPTH):
            below: list[Any] = []
            for thing in level:
                if type(thing) not in _ATOMS and id(thing) not in self._seen:
                    below += self._visit(thing)
            level, depth = below, depth + 1

    def _hold(self, thing: Any, *holders: Holder) -> list[Any]:
        self._seen[id(thing)] = thing
        self.holders += holders
        return [value for holder in holders for value in holder.read().values()]

    def _visit(self, thing: Any) -> Iterable[Any]:
        kind = type(thing)
        if kind is types.FunctionType:
            return self._visit_function(thing)
        if issubclass(kind, type):
            return self._visit_class(thing)
        if kind in _DESCRIPTORS:
            return [getattr(thing, name) for name in _DESCRIPTORS[kind]]
        if issubclass(kind, types.ModuleType):
            self.modules.add(Namespace(thing).part.get("__name__", ""))
            return ()
        if self.origin is Origin.PLATFORM and self._home != private.GLOBAL_HOOKS_HOME:
            return ()
        if issubclass(kind, dict | list | set | collections.deque | tuple):
            return self._visit_container(thing)
        if kind is types.CellType:
            return self._hold(thing, Fields(thing, ("cell_contents",)))
        if kind is torch.Tensor:
            self._seen[id(thing)] = thing
            if self._home and self.origin is Origin.OWN and private.has_plain_memory(thing):
                self.holders.append(TensorHolder(thing))
            return ()
        return self._visit_instance(thing)

    def _is_here(self, home: Any) -> bool:
        """Whether to look into a class or a function of that module. A library's is left to that library."""
        if home == self._home:
            return True
        if not isinstance(home, str):
            return False
        if self.origin is Origin.OWN and origin_of(home) is Origin.OWN:
            return True
        self.modules.add(home)
        return self.origin is not Origin.OWN and package_of(home) == package_of(self._home)

    def _visit_function(self, function: types.FunctionType) -> Iterable[Any]:
        if not self._is_here(function.__module__):
            return ()
        self._seen[id(function)] = function
        self.functions.owner.append(function)
        inside = [function.__kwdefaults__, getattr(function, "__wrapped__", None)]
        if self.origin is not Origin.OWN:
            return inside
        self.modules.update(TORCH_EXTRAS[name] for name in names_in(function.__code__) if name in TORCH_EXTRAS)
        inside += [function.__defaults__, *(function.__closure__ or ()), *self._hold(function, Namespace(function))]
        return inside if self._home else [*inside, *self._globals_named_by(function)]

    def _globals_named_by(self, function: types.FunctionType) -> list[Any]:
        """The other globals of a test or a notebook are no part of the program."""
        if id(function.__globals__) not in self._seen:
            self._hold(function.__globals__, DictHolder(function.__globals__))
        return [function.__globals__.get(name) for name in names_in(function.__code__) if not name.startswith("__")]

    def _visit_class(self, cls: type) -> Iterable[Any]:
        if cls.__flags__ & _IMMUTABLE_TYPE or not self._is_here(vars(cls).get("__module__")):
            return ()
        holder = Class(cls)
        self._hold(cls)
        self.holders.append(holder)
        members = [value for name, value in holder.part.items() if callable(value) or not name.startswith("__")]
        return [*members, *cls.__bases__]

    def _visit_container(self, container: Any) -> Iterable[Any]:
        if issubclass(type(container), tuple):
            return tuple.__iter__(container)
        if self.origin is not Origin.OWN and len(container) > _MAX_LIBRARY_ITEMS:
            return ()
        holder = DictHolder(container) if isinstance(container, dict) else Items(container)
        return self._hold(container, holder)

    def _visit_instance(self, thing: Any) -> Iterable[Any]:
        kind = type(thing)
        if issubclass(kind, torch.Tensor | enum.Enum):
            return ()
        if not issubclass(kind, _RECORDS) and origin_of(str(kind.__module__)) is Origin.PLATFORM:
            return ()
        slots = (name for cls in kind.__mro__ for name, v in vars(cls).items() if type(v) is types.MemberDescriptorType)
        holders: list[Holder] = [Namespace(thing)] if kind.__dictoffset__ else []
        if self.origin is Origin.OWN:
            holders.append(Fields(thing, ("__class__", *(name for name in slots if not name.startswith("__")))))
        return [kind, *self._hold(thing, *holders)]


def objects_reached(things: Iterable[Any]) -> Collection[int]:
    """Their identities."""
    seen: dict[int, Any] = {}
    Reach(Origin.OWN, "", seen).add(things)
    return seen.keys()
