"""The registry behind `reference_for`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from structeq.errors import LoadError
from structeq.gpu.jitted import is_a_kernel, kernel_in
from structeq.runtime import private
from structeq.runtime.source import Frame

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Registration:
    target: Any
    reference: Callable[..., Any]
    frame: Frame

    @property
    def name(self) -> str:
        if overloads := private.overloads_of(self.target):
            return str(overloads[0].overloadpacket)
        named = self.function_class or getattr(kernel_in(self.target), "fn", self.target)
        return str(getattr(named, "__name__", self.target))

    @property
    def function_class(self) -> type[torch.autograd.Function] | None:
        """The target, where that is an `autograd.Function` or its `apply`."""
        owner = getattr(self.target, "__self__", self.target)
        return owner if isinstance(owner, type) and issubclass(owner, torch.autograd.Function) else None


_registrations: list[Registration] = []


def reference_for(target: Any) -> Callable[[Function], Function]:
    """Declare that the decorated function computes what `target` does, in plain PyTorch.

    `target` is a `torch.library` op, an `autograd.Function` subclass, a Triton kernel or any other callable. The
    reference takes the target's arguments and mutates what the target mutates. Proofs trust it, and say so.
    """
    caller = sys._getframe(1)
    frame = Frame(caller.f_code.co_filename, caller.f_lineno, caller.f_code.co_name)
    if not callable(target) and not is_a_kernel(target):
        raise LoadError(
            f"reference_for needs an op, an autograd.Function or a callable, and got {target!r}",
            where=frame.excerpt(),
            fix="pass the object itself, as in reference_for(torch.ops.mylib.my_op)",
        )

    def register(reference: Function) -> Function:
        add_registration(Registration(target, reference, frame))
        return reference

    return register


def add_registration(entry: Registration) -> None:
    _registrations.append(entry)


def registrations() -> list[Registration]:
    """Those in force, oldest first. Of two for one target, the later counts."""
    return list(_registrations)


@contextmanager
def scoped_registrations(is_temporary: Callable[[str], bool]) -> Iterator[None]:
    """Forget afterwards the registrations that files picked by `is_temporary` make meanwhile."""
    count = len(_registrations)
    try:
        yield
    finally:
        _registrations[count:] = [entry for entry in _registrations[count:] if not is_temporary(entry.frame.file)]


def registration_stub(op: private.Op) -> str:
    """The fix for an op that has no reference."""
    names = ", ".join(parameter.name for parameter in private.schema(op).arguments)
    return (
        f"say what it computes, in plain PyTorch:\n\n    @structeq.reference_for(torch.ops.{op.overloadpacket})\n"
        f"    def _({names}):\n        ..."
    )
