"""Handing a request to a new interpreter, with the registrations that the calling process has made."""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import pickle
import sys
import warnings
from typing import Any, NamedTuple

import cloudpickle
import torch

from structeq.programs import references
from structeq.programs.references import Registration
from structeq.runtime import private
from structeq.workers.worker import Request


class _Shipped(NamedTuple):
    """A registration. One that a module makes as it loads is made again by importing that."""

    description: str
    imports: list[str]  # which define its target
    data: bytes | None


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Ops go by name. What `__main__` defines goes by value, so the caller's script does not run again."""

    def reducer_override(self, thing: Any) -> Any:
        if isinstance(thing, private.OP_TYPES):
            is_one = isinstance(thing, private.Op)
            return _op_named, (str(thing if is_one else private.overloads_of(thing)[0].overloadpacket),)
        return super().reducer_override(thing)


def _op_named(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


def packed(request: Request) -> bytes:
    return _pickled(([_shipped(entry) for entry in references.registrations()], _pickled(request)))


def unpacked(data: bytes) -> Request:
    registrations, request = pickle.loads(data)
    for entry in registrations:
        for name in entry.imports:
            with contextlib.suppress(ImportError):  # it was made in memory, and may not be needed
                importlib.import_module(name)
        try:
            if entry.data is not None:
                references.add_registration(pickle.loads(entry.data))
        except (AttributeError, ImportError, EOFError):
            warnings.warn(f"{entry.description} cannot reach a new process: put it in a module", stacklevel=1)
    return pickle.loads(request)  # type: ignore[no-any-return]


def _shipped(entry: Registration) -> _Shipped:
    description = f"the reference for {entry.name} ({entry.frame})"
    spaces = (getattr(module, "__dict__", {}) for module in list(sys.modules.values()))
    home = next((space for space in spaces if space.get("__file__") == entry.frame.file), vars(sys.modules["__main__"]))
    if home["__name__"] != "__main__" and entry.frame.function == "<module>":
        return _Shipped(description, [home["__name__"]], None)
    named = [vars(value).get("__name__") for value in home.values() if type(value) is type(sys)]
    named += [private.home_of(op) for op in private.overloads_of(entry.target)]
    imports = [name for name in dict.fromkeys([home["__name__"], *named]) if name and name != "__main__"]
    try:
        return _Shipped(description, imports, _pickled(entry))
    except (pickle.PicklingError, TypeError, RuntimeError):
        return _Shipped(description, [], b"")


def _pickled(thing: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file).dump(thing)
    return file.getvalue()
