"""The ops of `torch.library` whose kernels are Python that only a GPU could run. Those run in their place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType, ModuleType
from typing import Any

from structeq.gpu.cuda import inside_an_op, is_pretended, require_pretence
from structeq.gpu.jitted import is_a_kernel
from structeq.runtime import private
from structeq.runtime.bytecode import names_in
from structeq.runtime.source import is_installed

_ALIKE_ON_ALL_DEVICES = ("fsdp",)  # torch's own ops, each of which is one Python function


def kernel_of(op: private.Op) -> Callable[..., Any] | None:
    """None for an op that stays whole."""
    if op.namespace in ("aten", "prims"):
        return None
    kernel = private.python_kernel(op, "CUDA")
    if op.namespace in _ALIKE_ON_ALL_DEVICES:
        return kernel and functools.partial(_run, kernel)
    if kernel is not None and not private.has_kernel(op.name(), "CPU"):
        require_pretence()
    if kernel is None or not (is_pretended() or launches_kernels(op)):
        kernel = private.python_kernel(op, None) if launches_kernels(op) else None
    return kernel and functools.partial(_run, kernel)


def launches_kernels(op: private.Op) -> bool:
    """Whether it is a `triton_op`, or a `custom_op` that leads to a Triton kernel or to a library with some."""
    body = private.body_of(op)
    return private.is_a_triton_op(op) or (body is not None and _leads_to_kernels(body))


@functools.lru_cache(maxsize=256)
def _leads_to_kernels(body: Callable[..., Any]) -> bool:
    pending, seen = [body], set[object]()
    while pending:
        value = pending.pop()
        if is_a_kernel(value):
            return True
        if type(value) is not FunctionType or value in seen or (value.__module__ or "").partition(".")[0] == "torch":
            continue
        seen.add(value)
        if "triton" in value.__globals__ and is_installed(value.__code__.co_filename):
            return True
        pending += _named_by(value)
    return False


def _named_by(function: FunctionType) -> Iterator[Any]:
    """What it encloses, as a decorator's wrapper does, and the globals and modules' attributes that it mentions."""
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # it is empty
            yield cell.cell_contents
    names = names_in(function.__code__)
    for value in (function.__globals__[name] for name in names if name in function.__globals__):
        if type(value) is ModuleType:
            yield from (vars(value)[name] for name in names if name in vars(value))
        yield value


def has_another_for_the_cpu(op: private.Op) -> bool:
    runs_on_the_cpu = any(private.has_kernel(op.name(), key) for key in ("CPU", "CompositeExplicitAutograd"))
    return (
        runs_on_the_cpu
        and op.namespace not in _ALIKE_ON_ALL_DEVICES
        and is_pretended()
        and private.python_kernel(op, "CUDA") is not None
    )


def _run(kernel: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with inside_an_op(), private.triton_calls_unwrapped():
        return kernel(*args, **kwargs)


class OpsOpened(private.DispatchMode):
    """For a run on real tensors."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (kernel := kernel_of(op)) is None:
            return op(*args, **(kwargs or {}))
        with self:
            return kernel(*args, **(kwargs or {}))
