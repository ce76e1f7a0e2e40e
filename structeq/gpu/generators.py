"""CUDA's random generator, for code that runs on the CPU. The default generator stands in for it."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch

from structeq.runtime import private
from structeq.runtime.patching import patched, reclassed
from structeq.runtime.source import Frame, is_users, users_frame

_DEFAULT, _GENERATOR = torch.default_generator, torch.Generator


class _OnAGpu(torch.Generator):
    """Only says so."""

    device = torch.device("cuda", 0)


class _StandsForGenerator(type):
    def __call__(cls, device: Any = "cpu") -> torch.Generator:
        return _OnAGpu() if torch.device(device).type == "cuda" else _GENERATOR()

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _GENERATOR)


class _Generator(metaclass=_StandsForGenerator):
    """`torch.Generator`, on the CPU whatever device is asked for."""


def is_really_on_a_gpu(generator: torch.Generator) -> bool:
    return not isinstance(generator, _OnAGpu) and generator.device.type != "cpu"


class _CpuGenerator:
    """What the functions of `torch.random` move. They may have been imported by name before the pretence began."""

    def __init__(self, restore: Callable[[torch.Tensor], None]) -> None:
        self._restore = restore

    def __getattr__(self, name: str) -> Any:
        return getattr(_DEFAULT, name)

    def set_state(self, new_state: torch.Tensor) -> None:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe(1)))
        caller = next(file for file in files if file not in (torch.random.__file__, contextlib.__file__))
        (self._restore if is_users(caller) else _DEFAULT.set_state)(new_state)


def _torch_for_users(on_asking_for_the_cpus: Callable[[], None]) -> type[ModuleType]:
    class Torch(ModuleType):
        """Only users' code gets the stand-in: a module of torch's that is imported meanwhile would keep it for good."""

        @property
        def Generator(self) -> type:
            return _Generator if is_users(sys._getframe(1).f_code.co_filename) else _GENERATOR

        @property
        def default_generator(self) -> torch.Generator:
            if is_users(sys._getframe(1).f_code.co_filename):
                on_asking_for_the_cpus()
            return _DEFAULT

    return Torch


class CudaGenerator:
    """Code that restores the CPU's generator alone would move the stand-in, but not a GPU's generator.

    So each such restoration is noted, until CUDA's is restored too, and neither read nor drawn from in between.
    """

    def __init__(self) -> None:
        self._cpu_only: list[tuple[bytes | None, Frame | None]] = []

    @property
    def cpu_only_restorations(self) -> list[Frame | None]:
        return [frame for _, frame in self._cpu_only]

    @contextlib.contextmanager
    def pretended(self) -> Iterator[None]:
        functions = {
            **dict.fromkeys(("manual_seed", "manual_seed_all"), _seed),
            **dict.fromkeys(("seed", "seed_all"), _DEFAULT.seed),
            "initial_seed": _DEFAULT.initial_seed,
            "get_rng_state": lambda device=None: self._read_cuda(),
            "get_rng_state_all": lambda: [self._read_cuda()],
            "set_rng_state": lambda new_state, device=None: self._restore_cuda(new_state),
            "set_rng_state_all": lambda new_states: self._restore_cuda(*new_states),
        }
        fork_rng = _for_users(self._fork, torch.random.fork_rng)
        with (
            patched(torch.cuda, **functions, default_generators=(_DEFAULT,)),
            patched(torch.cuda.random, **functions),
            reclassed(torch, _torch_for_users(lambda: self._cpu_only.append((None, users_frame())))),
            patched(torch.random, default_generator=_CpuGenerator(self._restore_cpu), fork_rng=fork_rng),
            private.lazy_cuda_calls_through(functools.partial(_for_users, lambda call, **_: call())),
        ):
            yield

    def _restore_cpu(self, new_state: torch.Tensor) -> None:
        before = _state()
        _DEFAULT.set_state(new_state)
        if _state() != before:
            self._cpu_only.append((_state(), users_frame()))

    def _read_cuda(self) -> torch.Tensor:
        self._cpu_only = [(None, frame) for _, frame in self._cpu_only]
        return _DEFAULT.get_state()

    def _restore_cuda(self, new_state: torch.Tensor) -> None:
        if self._cpu_only and self._cpu_only[-1][0] == _state():
            self._cpu_only.pop()
        _DEFAULT.set_state(new_state)

    @contextlib.contextmanager
    def _fork(self, devices: Iterable[Any] | None = None, enabled: bool = True, *_: Any, **__: Any) -> Iterator[None]:
        state = _DEFAULT.get_state()
        restore = self._restore_cuda if devices is None or list(devices) else self._restore_cpu
        try:
            yield
        finally:
            if enabled:
                restore(state)


def _seed(seed: int) -> None:
    _DEFAULT.manual_seed(int(seed))


def _state() -> bytes:
    with private.outside_modes():
        return _DEFAULT.get_state().numpy().tobytes()


def _for_users(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        return (replacement if is_users(sys._getframe(1).f_code.co_filename) else original)(*args, **kwargs)

    return call
