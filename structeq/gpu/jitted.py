"""Triton's kernel objects, seen without importing Triton, which is optional."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from structeq.gpu import models
from structeq.runtime.bytecode import names_in
from structeq.runtime.patching import patched
from structeq.runtime.source import is_installed, is_users

Launch = Callable[[Any, dict[str, Any], Callable[[dict[str, Any]], Any]], Any]
"""Receives a kernel, its arguments by name, and a function that really launches it on such arguments."""

_CLASSES = {"triton.runtime.jit": "JITFunction", "triton.runtime.interpreter": "InterpretedFunction"}
_ABOUT_TIMING = re.compile(r"bench|(?<![a-z])time|perf_counter")
NO_DRIVER = "0 active drivers"  # Triton's words


class _Driver:
    """It answers questions about the device, and can launch nothing."""

    def __init__(self, on_query: Callable[[], None]) -> None:
        self._on_query = on_query
        self.utils = SimpleNamespace(get_device_properties=self._properties)

    def _properties(self, device: int) -> dict[str, int]:
        self._on_query()
        model = models.current()
        return {
            "multiprocessor_count": model.processors,
            "max_num_regs": models.REGISTERS,
            "max_shared_mem": model.shared_memory,
            "warpSize": models.WARP_SIZE,
            "sm_clock_rate": model.clock_in_mhz * 1000,
            "mem_clock_rate": model.memory_clock_in_mhz * 1000,
            "mem_bus_width": model.memory_bus_width,
        }

    def get_current_target(self) -> Any:
        self._on_query()
        major, minor = models.current().capability
        return sys.modules["triton.backends.compiler"].GPUTarget("cuda", 10 * major + minor, models.WARP_SIZE)

    def get_device_capability(self, device: int | None = None) -> tuple[int, int]:
        self._on_query()
        return models.current().capability

    def get_device_interface(self) -> Any:
        return torch.cuda

    def get_current_device(self) -> int:
        return 0

    def get_current_stream(self, device: int | None = None) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", 0)

    def __getattr__(self, name: str) -> Any:
        raise RuntimeError(f"{NO_DRIVER}: Triton's {name} needs a real GPU")


def driver_assumption() -> str:
    return f"Triton's driver describes an {models.current().name}"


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
    """`launch` gets a jitted function, and `tune` a `Tuner`, and then each gets the arguments of its `run`."""
    runtime = sys.modules["triton.runtime"]
    own_launcher()
    with ExitStack() as stack:
        stack.enter_context(patched(runtime.JITFunction, run=lambda kernel, /, *a, **k: launch(kernel, *a, **k)))
        for cls in _subclasses_of(runtime.KernelInterface):
            run = vars(cls).get("run")
            if not inspect.isfunction(run) or issubclass(cls, runtime.JITFunction):
                continue
            if issubclass(cls, runtime.Autotuner) and "super" not in run.__code__.co_names and _times(cls):
                stack.enter_context(patched(cls, run=_tuned_by(tune, run)))
            elif is_users(file := run.__code__.co_filename) and is_installed(file):
                stack.enter_context(patched(cls, run=_forgetting(run, stack)))
        yield


class Tuner(NamedTuple):
    """An autotuner of Triton's, or of a subclass that makes its choice in its own way."""

    owner: Any
    run: Callable[..., Any]

    def launch(self, configuration: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Through its own code, which is left no choice."""
        with patched(self.owner, configs=[configuration], nargs=None):
            return self.run(self.owner, *args, **kwargs)

    def configurations(self, kwargs: dict[str, Any]) -> list[Any]:
        return list(self.owner.prune_configs(kwargs) if len(self.owner.configs) > 1 else self.owner.configs)


def _subclasses_of(cls: type) -> set[type]:
    children: list[type] = cls.__subclasses__()
    return {below for child in children for below in (child, *_subclasses_of(child))}


def _times(tuner: type) -> bool:
    """Whether an autotuner's own methods mention timing. One that chooses by a rule is ordinary code."""
    methods = filter(inspect.isfunction, vars(tuner).values())
    return any(_ABOUT_TIMING.search(name) for method in methods for name in names_in(method.__code__))


def _tuned_by(tune: Callable[..., Any], run: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(run, assigned=())
    def tuned(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        with patched(owner, nargs=dict(zip(owner.arg_names, args))):
            return tune(Tuner(owner, inspect.unwrap(run)), *args, **kwargs)

    return tuned


def _forgetting(run: Callable[..., Any], stack: ExitStack) -> Callable[..., Any]:
    """A library's wrapper may cache what a launch returns. That must not reach a later trace, or a real run."""
    seen: set[int] = set()

    def remembering_for_now(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        if id(wrapper) not in seen:
            seen.add(id(wrapper))
            for value in vars(wrapper).values():
                for cache in value if isinstance(value, tuple | list) else [value]:
                    if isinstance(cache, dict):
                        stack.callback(cache.update, dict(cache))
                        stack.callback(cache.clear)
        return run(wrapper, *args, **kwargs)

    return remembering_for_now


def kernels_interpreted(steps: int = 40_000) -> AbstractContextManager[None]:
    """Run jitted kernels on CPU tensors in Triton's interpreter, or raise `NotReplayable`.

    `steps` bounds the work of all launches together. One is an op on a small block, and takes about 25 microseconds.
    """
    if "triton" not in sys.modules:
        return nullcontext()
    from structeq.gpu.emulation import Interpreted

    return Interpreted(steps).launches()


def is_a_kernel(target: Any) -> bool:
    interface = getattr(sys.modules.get("triton.runtime.jit"), "KernelInterface", ())
    return issubclass(type(target), interface) and hasattr(target, "fn")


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
