"""Keeping a program from telling a traced tensor from a real one, and from reaching torch past capture's stand-ins."""

from __future__ import annotations

import dis
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from structeq.runtime.patching import rebound
from structeq.tracing.code import Code, Function, Namespace
from structeq.tracing.symbolic import Symbolic

_TENSOR_TYPES = ("Tensor", "Parameter")


class _StandsForType(type):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return args[0].real_type if len(args) == 1 and type(args[0]) is Symbolic else type(*args, **kwargs)

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, type)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, type)


class _Type(metaclass=_StandsForType):
    """The builtin `type`, for which a traced tensor is what it would really be."""


class Disguise:
    """What a program's code needs in the place of the globals that it names."""

    def __init__(self, code: Code, stand_ins: Mapping[Any, Any]) -> None:
        """`stand_ins` maps functions of torch's and Python's to capture's own."""
        self._by_identity = {id(original): stand_in for original, stand_in in stand_ins.items()}
        self._globals: dict[int, tuple[Namespace, dict[str, Any]]] = {}
        checking = [function for function in code.of_libraries if not function.words.isdisjoint(_TENSOR_TYPES)]
        for function in (*code.own, *checking):
            if "type" not in function.namespace and _calls_type(function):
                self._replace(function.namespace, "type", _Type)
        for function in (*code.own, *code.of_libraries):
            for name in function.code.co_names:
                if stand_in := self._by_identity.get(id(function.namespace.get(name))):
                    self._replace(function.namespace, name, stand_in)

    def _replace(self, namespace: Namespace, name: str, value: Any) -> None:
        self._globals.setdefault(id(namespace), (namespace, {}))[1][name] = value

    @property
    def extent(self) -> int:
        """How many things it replaces. This grows when a trace shows more code that needs it."""
        return sum(len(replacements) for _, replacements in self._globals.values())

    @contextmanager
    def worn(self) -> Iterator[None]:
        with ExitStack() as stack:
            for namespace, replacements in self._globals.values():
                stack.enter_context(rebound(namespace, replacements))
            yield


def _calls_type(function: Function) -> bool:
    if "type" not in function.code.co_names:
        return False
    return any(step.opname == "LOAD_GLOBAL" and step.argval == "type" for step in dis.get_instructions(function.code))
