"""The hints that a program may hold. They do nothing unless structeq is tracing it, and import nothing heavy."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

from structeq.errors import LoadError

T = TypeVar("T")
Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Lemma:
    """The claim that `function` computes what `readable` does. The decorator stands at that file and line."""

    function: Callable[..., Any]
    readable: Callable[..., Any]
    is_assumed: bool
    file: str
    line: int


class Listener(Protocol):
    def mark(self, tensor: Any, name: str) -> None: ...

    def state(self, subject: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None: ...

    def call(self, claim: Lemma, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any: ...


_listeners: list[Listener | None] = [None]


@contextmanager
def heard_by(listener: Listener | None) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.pop()


def cut_point(tensor: T, name: str) -> T:
    """Claim that the tensor equals the one that the other program marks with this name, and return it.

    Its gradient under autograd is marked as `name + ".grad"`. A claim is used only after it is proved.
    """
    if (listener := _listeners[-1]) is not None:
        listener.mark(tensor, name)
    return tensor


def invariant(subject: Any, function: Callable[..., Any], *arguments: Any) -> None:
    """Claim that a tensor of production's, such as a loop's state, equals `function(*arguments)`.

    The subject may be the name of a variable that a loop of the next Triton kernel carries. The function then gives
    its value after each trip, with shape `[*grid, trips, *tile]`. A claim is used only after it is proved.
    """
    if (listener := _listeners[-1]) is not None:
        listener.state(subject, function, arguments)


def lemma(readable: Callable[..., Any], *, assumed: bool = False) -> Callable[[Function], Function]:
    """Claim that the decorated function of production's computes what `readable` does, with the same gradients.

    Each call for which that is proved is read as `readable`. With `assumed`, so is each call for which it is neither
    proved nor refuted, and the report lists that.
    """
    caller = sys._getframe(1)
    file, line = caller.f_code.co_filename, caller.f_lineno
    _check_is_a_function(readable, f"{file}:{line}")

    def decorate(function: Function) -> Function:
        _check_is_a_function(function, f"{file}:{line}")
        claim = Lemma(function, readable, bool(assumed), file, line)

        @functools.wraps(function)
        def marked(*args: Any, **kwargs: Any) -> Any:
            listener = _listeners[-1]
            return function(*args, **kwargs) if listener is None else listener.call(claim, args, kwargs)

        return cast(Function, marked)

    return decorate


def _check_is_a_function(function: object, where: str) -> None:
    if not callable(function) or isinstance(function, type) or hasattr(function, "forward"):
        kind = f"the class {function.__name__}" if isinstance(function, type) else f"a {type(function).__name__}"
        raise LoadError(
            f"a lemma relates two functions, and got {kind}",
            where=where,
            fix="write `@structeq.lemma(readable)` above a function or a method, or use `lemma(readable)(Op.apply)`",
        )
