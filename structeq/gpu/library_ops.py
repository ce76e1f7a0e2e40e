"""The ops of `torch.library` whose kernels are Python that only a GPU could run. Those run in their place."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from structeq.gpu.cuda import inside_an_op, is_pretended, require_pretence
from structeq.runtime import private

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
    if kernel is None or not (is_pretended() or private.launches_kernels(op)):
        kernel = private.python_kernel(op, None) if private.launches_kernels(op) else None
    return kernel and functools.partial(_run, kernel)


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
