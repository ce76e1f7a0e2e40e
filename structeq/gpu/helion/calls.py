"""Catching the calls of Helion's kernels. The user's kernel objects, and Helion's caches on disk, stay untouched."""

from __future__ import annotations

import contextvars
import copy
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from structeq.errors import CaptureError, NotReplayable
from structeq.gpu.helion.compiling import in_the_compiler
from structeq.gpu.helion.loading import host_function
from structeq.gpu.helion.stand_ins import StandIns, storage_of
from structeq.runtime.patching import patched


def _classes() -> Any:
    return sys.modules.get("helion.runtime.kernel")


def is_a_helion_kernel(target: Any) -> bool:
    return issubclass(type(target), getattr(_classes(), "Kernel", ()))


class Generated:
    """What Helion has made of one program's kernels. All traces and real runs of the program share it."""

    def __init__(self) -> None:
        self._twins: dict[Any, Any] = {}
        self._hosts: dict[tuple[Any, str], Callable[..., Any]] = {}

    def twin_of(self, kernel: Any) -> Any:
        """A copy of the kernel, whose cache of bindings is Helion's own. So code is reused just as it really is."""
        if kernel not in self._twins:
            settings = copy.copy(kernel.settings)
            settings.ignore_warnings = [sys.modules["helion.exc"].BaseWarning]  # each binding would print them again
            twin = _classes().Kernel(kernel.fn, configs=kernel.configs, settings=settings, key=kernel._key_fn)
            self._twins[kernel] = self._twins[twin] = twin
        return self._twins[kernel]

    def host_function(self, bound: Any, configuration: Any) -> Callable[..., Any]:
        if (key := (bound, repr(configuration))) not in self._hosts:

            def generate() -> Callable[..., Any]:
                source = bound.to_triton_code(configuration, output_origin_lines=True)
                return host_function(source, bound.kernel.fn, bound.kernel.name)

            self._hosts[key] = functools.partial(_with_an_allocator, in_the_compiler(generate))
        return self._hosts[key]


def _with_an_allocator(host: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Helion gives Triton one for its descriptors. Here that lasts for the call alone."""
    context = contextvars.copy_context()
    context.run(sys.modules["helion.runtime"].set_triton_allocator)
    return context.run(host, *args, **kwargs)


class Calls:
    """As they go in a real run, where a kernel takes its first configuration."""

    def __init__(self, generated: Generated) -> None:
        self._generated = generated
        self._bind_in_helion: Callable[..., Any]

    @contextmanager
    def caught(self) -> Iterator[None]:
        if (classes := _classes()) is None:
            yield
            return
        self._bind_in_helion = classes.Kernel.bind

        def call(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
            return self.call(kernel, kernel.normalize_args(*args, **kwargs))

        def compile_config(bound: Any, config: Any = None, **options: Any) -> Callable[..., Any]:
            return self._generated.host_function(bound, config)

        with (
            patched(classes.Kernel, __call__=call, bind=lambda kernel, args: self.bind(kernel, args)),
            patched(
                classes.BoundKernel,
                __call__=lambda bound, *args: self._call_bound(bound, args),
                autotune=lambda bound, args, **options: self._autotune(bound),
                compile_config=compile_config,
            ),
        ):
            yield

    def call(self, kernel: Any, args: tuple[Any, ...]) -> Any:
        return self._call_bound(self.bind(kernel, args), args)

    def bind(self, kernel: Any, args: Any) -> Any:
        return self.bind_to(kernel, StandIns(storage_of).of(kernel.normalize_args(*args)))

    def bind_to(self, kernel: Any, stand_ins: tuple[Any, ...]) -> Any:
        settings = kernel.settings
        if settings.backend != "triton":
            raise self.refusal(f"{kernel.name} is compiled by Helion's {settings.backend} backend, which is not read")
        if settings.ref_mode.name != "OFF":
            fix = "unset HELION_INTERPRET, and leave out `ref_mode`"
            raise self.refusal(f"{kernel.name} runs in Helion's eager mode, and so generates no kernel", fix)
        twin = self._generated.twin_of(kernel)
        bound = in_the_compiler(lambda: self._bind_in_helion(twin, stand_ins))
        for key, earlier in kernel._bound_kernels.items():  # the user has run or tuned it before
            if bound._config is None and twin._bound_kernels.get(key) is bound:
                bound._config = earlier._config
        return bound

    def _call_bound(self, bound: Any, args: tuple[Any, ...]) -> Any:
        kernel = bound.kernel
        if bound._config is not None:
            configurations = [bound._config]
        elif kernel.configs and not kernel.settings.force_autotune:
            configurations = list(kernel.configs)
        else:
            configurations = [in_the_compiler(bound.config_spec.default_config)]
            if kernel.settings.autotune_effort != "none":
                self.note_search(kernel)
        return self.run(bound, configurations, args)

    def _autotune(self, bound: Any) -> Any:
        self.note_search(bound.kernel)
        bound._config = in_the_compiler(bound.config_spec.default_config)
        return bound._config

    def run(self, bound: Any, configurations: list[Any], args: tuple[Any, ...]) -> Any:
        return self._generated.host_function(bound, configurations[0])(*args)

    def note_search(self, kernel: Any) -> None:
        """Helion would search for a configuration, and its default one stands for whichever it would find."""

    def refusal(self, cause: str, fix: str | None = None) -> CaptureError:
        return NotReplayable(cause, fix=fix)
