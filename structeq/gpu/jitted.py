"""Triton's kernel objects, seen without importing Triton, which is optional."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch

from structeq.runtime.patching import patched

Launch = Callable[[Any, dict[str, Any], Callable[[dict[str, Any]], Any]], Any]
"""Receives a kernel, its arguments by name, and a function that really launches it on such arguments."""

_CLASSES = {"triton.runtime.jit": "JITFunction", "triton.runtime.interpreter": "InterpretedFunction"}
_H100 = {"multiprocessor_count": 132, "max_num_regs": 65_536, "max_shared_mem": 232_448, "warpSize": 32}
_H100 |= {"sm_clock_rate": 1_980_000, "mem_clock_rate": 2_619_000, "mem_bus_width": 5120}
MAX_SHARED_MEMORY = _H100["max_shared_mem"]
DRIVER_ASSUMPTION = "Triton's driver describes an NVIDIA H100"
NO_DRIVER = "0 active drivers"  # Triton's words


class _Driver:
    """It answers questions about the device, and can launch nothing."""

    def __init__(self, on_query: Callable[[], None]) -> None:
        self._on_query = on_query
        self.utils = SimpleNamespace(get_device_properties=self._properties)

    def _properties(self, device: int) -> dict[str, int]:
        self._on_query()
        return dict(_H100)

    def get_current_target(self) -> Any:
        self._on_query()
        return sys.modules["triton.backends.compiler"].GPUTarget("cuda", 90, 32)

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def __getattr__(self, name: str) -> Any:
        raise RuntimeError(f"{NO_DRIVER}: Triton's {name} needs a real GPU")


def driver_pretended(on_query: Callable[[], None]) -> AbstractContextManager[None]:
    config = getattr(sys.modules.get("triton.runtime.driver"), "driver", None)
    return nullcontext() if config is None else patched(config, _active=_Driver(on_query))


@functools.cache
def own_launcher() -> Callable[..., Any]:
    """Triton's `JITFunction.run`. Whatever replaces that asks for this first."""
    run: Callable[..., Any] = sys.modules["triton"].JITFunction.run
    return run


@contextmanager
def launches_replaced(launch: Callable[..., Any], tune: Callable[..., Any]) -> Iterator[None]:
    """Each gets the jitted function or the autotuner, and then the arguments of its `run`."""
    runtime = sys.modules["triton.runtime"]
    own_launcher()
    with (
        patched(runtime.JITFunction, run=lambda kernel, /, *args, **kwargs: launch(kernel, *args, **kwargs)),
        patched(runtime.Autotuner, run=lambda tuner, /, *args, **kwargs: tune(tuner, *args, **kwargs)),
    ):
        yield


def kernels_interpreted(steps: int = 40_000) -> AbstractContextManager[None]:
    """Run jitted kernels on CPU tensors in Triton's interpreter, or raise `NotReplayable`.

    `steps` bounds the work of all launches together. One is an op on a small block, and takes about 25 microseconds.
    """
    if "triton" not in sys.modules:
        return nullcontext()
    from structeq.gpu.emulation import Interpreted

    return Interpreted(steps).launches()


def is_a_kernel(target: Any) -> bool:
    return type(target).__module__.startswith("triton.runtime.") and hasattr(target, "fn")


def kernel_in(target: Any) -> Any:
    """The jitted function beneath `autotune` and `heuristics`. None for anything else."""
    while is_a_kernel(target) and is_a_kernel(getattr(target, "fn", None)):
        target = target.fn
    return target if is_a_kernel(target) else None


def arguments_of(kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """By name, without options such as `num_warps`."""
    signature = inspect.signature(kernel.fn)
    bound = signature.bind(*args, **{name: kwargs[name] for name in kwargs if name in signature.parameters})
    bound.apply_defaults()
    return dict(bound.arguments)


def arguments_for(reference: Callable[..., Any], arguments: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """A kernel's reference may leave out the last parameters, such as block sizes."""
    parameters = inspect.signature(reference).parameters.values()
    takes_any = any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters)
    count = None if takes_any else sum(parameter.kind <= parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)
    keywords = {p.name: arguments[p.name] for p in parameters if p.kind == p.KEYWORD_ONLY and p.name in arguments}
    return list(arguments.values())[:count], keywords


def forget_interpreted_kernels() -> None:
    """Triton's interpreter adds names to a kernel's globals once. When those are restored, it must do so again."""
    interpreted = getattr(sys.modules.get("triton.runtime.interpreter"), "InterpretedFunction", None)
    getattr(interpreted, "rewritten_fn", {}).clear()


@contextmanager
def launches_handled(handler: Launch) -> Iterator[None]:
    """Pass real launches, compiled or interpreted, through `handler`."""

    def handled(original: Callable[..., Any]) -> Callable[..., Any]:
        def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            if kwargs.get("warmup"):
                return original(kernel, *args, **kwargs)
            arguments = arguments_of(kernel, args, kwargs)
            options = {name: value for name, value in kwargs.items() if name not in arguments}
            return handler(kernel, arguments, lambda given: original(kernel, **given, **options))

        return run

    if "triton" in sys.modules:
        own_launcher()
    with ExitStack() as stack:
        for module, name in _CLASSES.items():
            if cls := getattr(sys.modules.get(module), name, None):
                stack.enter_context(patched(cls, run=handled(cls.run)))
        yield
