"""Reverse pattern matching: while a program is traced, each call of a fused op runs its reference instead."""

from __future__ import annotations

import collections
import functools
import gc
import inspect
import types
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch

from structeq.errors import LoadError
from structeq.gpu.jitted import is_a_kernel
from structeq.programs.references import Registration, registrations
from structeq.runtime import private
from structeq.runtime.patching import patched
from structeq.tracing.provenance import Provenance
from structeq.tracing.schemas import with_defaults

Handler = Callable[..., Any]

# A function's new code must close over as many cells as the old. The string is swapped for the handler.
_REDIRECT = """
def outer({cells}):
    def call(*args, **kwargs):
        ({cells})
        return "handler".run(*args, **kwargs)
    return call
"""


class Host(Protocol):
    """A dispatch mode that calls its `replacements` in the place of those ops."""

    replacements: dict[private.Op, Handler]
    provenance: Provenance


class References:
    """Installs the registered references, and notes which of them a trace used."""

    def __init__(self, host: Host, on_call: Handler | None = None) -> None:
        """`on_call` receives the registration and the arguments of each call."""
        self._host, self._on_call = host, on_call
        self._running: list[Registration] = []
        self.used: dict[Registration, None] = {}

    @contextmanager
    def installed(self) -> Iterator[None]:
        functions: dict[type, Registration] = {}
        with ExitStack() as stack:
            stack.callback(self._host.replacements.clear)
            for entry in {id(entry.target): entry for entry in registrations()}.values():
                target = entry.target
                if overloads := private.overloads_of(target):
                    self._host.replacements |= {op: functools.partial(self._call_op, entry, op) for op in overloads}
                elif entry.function_class:
                    functions[entry.function_class] = entry
                elif not is_a_kernel(target):  # a launch looks up its kernel's reference itself
                    stack.enter_context(self._replaced_callable(entry))
            if functions:
                stack.enter_context(self._replaced_functions(functions))
            yield

    def run(self, entry: Registration, args: Any, kwargs: dict[str, Any]) -> Any:
        if entry in self._running:
            raise LoadError(
                f"the reference for {entry.name} calls {entry.name} itself",
                where=entry.frame.excerpt(),
                fix="write the reference in plain PyTorch",
            )
        self.used[entry] = None
        if self._on_call:
            self._on_call(entry, args, kwargs)
        self._running.append(entry)
        try:
            with self._host.provenance.inside_reference(entry.name):
                return entry.reference(*args, **kwargs)
        finally:
            self._running.pop()

    def _call_op(self, entry: Registration, op: private.Op, /, *args: Any, **kwargs: Any) -> Any:
        results = self.run(entry, *with_defaults(op, args, kwargs))
        returns = private.schema(op).returns
        if not returns:
            return None
        count = len(results) if isinstance(results, tuple | list) and len(returns) > 1 else 1
        if results is None or count != len(returns):
            raise LoadError(
                f"the reference for {entry.name} must return {len(returns)} result(s), as the op does",
                where=entry.frame.excerpt(),
                fix=f"follow the op's schema, {private.schema(op)}",
            )
        if any(returned.alias_info for returned in returns):
            return results
        results = tuple(results) if len(returns) > 1 else results
        # An op's results are new tensors, even where its reference returns an argument.
        return private.tree_map(lambda value: value.clone() if isinstance(value, torch.Tensor) else value, results)

    def _call_with_defaults(self, entry: Registration, target: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """What the caller left out has the target's default, whatever the reference's may be."""
        try:
            bound = inspect.signature(target).bind(*args, **kwargs)
        except (TypeError, ValueError):
            return self.run(entry, args, kwargs)
        bound.apply_defaults()
        return self.run(entry, bound.args, bound.kwargs)

    @contextmanager
    def _replaced_functions(self, entries: dict[type, Registration]) -> Iterator[None]:
        apply = vars(torch.autograd.Function)["apply"]
        is_builtin = not isinstance(apply, classmethod)  # as it is from torch 2.14
        original = apply if is_builtin else _copy_of(apply.__func__)

        def handler(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
            if cls not in entries:
                return original(cls, *args, **kwargs)
            takes_context = cls.setup_context is torch.autograd.Function.setup_context
            forward = functools.partial(cls.forward, None) if takes_context else cls.forward
            return self._call_with_defaults(entries[cls], forward, args, kwargs)

        with ExitStack() as stack:
            if is_builtin:
                stack.enter_context(patched(torch.autograd.Function, apply=classmethod(handler)))
                for cls, entry in entries.items():
                    for alias in _aliases_of_apply(cls):
                        stack.enter_context(_rebound(alias, _Stand(functools.partial(handler, cls)), entry))
            else:
                stack.enter_context(_redirected(apply.__func__, handler))
            yield

    @contextmanager
    def _replaced_callable(self, entry: Registration) -> Iterator[None]:
        target = entry.target
        if isinstance(target, types.FunctionType):
            original = _copy_of(target)
            with _redirected(target, lambda *args, **kwargs: self._call_with_defaults(entry, original, args, kwargs)):
                yield
            return
        # A bound method, or an object with `__call__`, is its function called on that very object.
        receiver = target.__self__ if isinstance(target, types.MethodType) else target
        method = target.__func__ if isinstance(target, types.MethodType) else type(target).__call__
        if not isinstance(method, types.FunctionType):
            with _rebound(target, _Stand(lambda *args, **kwargs: self.run(entry, args, kwargs)), entry):
                yield
            return
        unbound = _copy_of(method)

        def handler(first: Any, /, *args: Any, **kwargs: Any) -> Any:
            if first is not receiver:
                return unbound(first, *args, **kwargs)
            return self._call_with_defaults(entry, functools.partial(unbound, first), args, kwargs)

        with _redirected(method, handler):
            yield


def _aliases_of_apply(cls: type) -> collections.deque[Any]:
    """What lines such as `swiglu = SwiGLU.apply` made."""
    builtins = (holder for holder in gc.get_referrers(cls) if isinstance(holder, types.BuiltinMethodType))
    return collections.deque(method for method in builtins if method.__name__ == "apply")


def _copy_of(function: types.FunctionType) -> types.FunctionType:
    copy = types.FunctionType(
        function.__code__, function.__globals__, function.__name__, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    vars(copy).update(vars(function))
    return copy


@contextmanager
def _redirected(function: types.FunctionType, handler: Handler) -> Iterator[None]:
    """Swap the function's code for a call of `handler`, which catches every name that the function goes by."""
    cells = "".join(f"cell{index}, " for index in range(len(function.__code__.co_freevars)))
    namespace: dict[str, Any] = {}
    exec(compile(_REDIRECT.format(cells=cells), "<structeq redirect>", "exec"), namespace)
    code = namespace["outer"](*function.__code__.co_freevars).__code__
    constants = tuple(_Stand(handler) if constant == "handler" else constant for constant in code.co_consts)
    original, function.__code__ = function.__code__, code.replace(co_consts=constants)
    try:
        yield
    finally:
        function.__code__ = original


class _Stand:
    """A callable that, like a builtin, does not bind as a method."""

    def __init__(self, run: Handler) -> None:
        self.run = run

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)


@contextmanager
def _rebound(target: Any, replacement: _Stand, entry: Registration) -> Iterator[None]:
    """A builtin has no code to swap, so point whatever holds it at the replacement."""
    setters: list[Callable[[Any], None]] = []
    for holder in collections.deque(gc.get_referrers(target)):  # a list of them would count as a holder itself
        if holder is not entry and holder is not vars(entry):
            setters += _setters_for(holder, target)
    for set_to in setters:
        set_to(replacement)
    try:
        yield
    finally:
        for set_to in setters:
            set_to(target)


def _set_copy(setter: Callable[[Any], None], items: tuple[Any, ...], target: Any, value: Any) -> None:
    setter(items if value is target else tuple(value if item is target else item for item in items))


def _setters_for(holder: Any, target: Any) -> list[Callable[[Any], None]]:
    if isinstance(holder, types.CellType):
        return [functools.partial(setattr, holder, "cell_contents")]
    if isinstance(holder, functools.partial):
        rest = (holder.args, holder.keywords, vars(holder))
        return [lambda value: holder.__setstate__((value, *rest))] if holder.func is target else []  # type: ignore[attr-defined]
    if isinstance(holder, types.FunctionType):
        return [functools.partial(setattr, holder, "__defaults__")] if holder.__defaults__ is target else []
    if type(holder) is tuple and type(target) is not tuple:  # it cannot change, so its own holders get a copy
        outer = [setter for owner in gc.get_referrers(holder) for setter in _setters_for(owner, holder)]
        return [functools.partial(_set_copy, setter, holder, target) for setter in outer]
    if isinstance(holder, list):
        return [functools.partial(holder.__setitem__, index) for index, item in enumerate(holder) if item is target]
    attributes = holder if isinstance(holder, dict) else getattr(holder, "__dict__", None)
    if not isinstance(attributes, dict):
        return []
    names = [name for name, value in attributes.items() if value is target]
    if "__module__" in attributes and "__doc__" in attributes:  # a class's namespace, whose lookups are cached
        for owner in gc.get_referrers(attributes):
            if isinstance(owner, type):
                return [functools.partial(setattr, owner, name) for name in names]
    return [functools.partial(attributes.__setitem__, name) for name in names]
