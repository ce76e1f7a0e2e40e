"""CUDA's random generator, for code that runs on the CPU. The default generator stands in for it."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import torch

from structeq.core import private
from structeq.core.patching import patched, reclassed
from structeq.core.source import Frame, is_users, users_frame

_DEFAULT, _GENERATOR = torch.default_generator, torch.Generator


class _StandsForGenerator(type):
    def __call__(cls, device: Any = None) -> torch.Generator:
        return _GENERATOR()

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, _GENERATOR)


class _Generator(metaclass=_StandsForGenerator):
    """`torch.Generator`, on the CPU whatever device is asked for."""


class _Torch(ModuleType):
    """Only users' code gets the stand-in: a module of torch's that is imported meanwhile would keep it for good."""

    @property
    def Generator(self) -> type:
        return _Generator if is_users(sys._getframe(1).f_code.co_filename) else _GENERATOR


class CudaGenerator:
    """Code that restores the CPU's generator alone would move the stand-in, but not a GPU's generator.

    So each such restoration is noted, until CUDA's is restored too with no draw in between.
    """

    def __init__(self) -> None:
        self._cpu_only: list[tuple[bytes, Frame | None]] = []

    @property
    def cpu_only_restorations(self) -> list[Frame | None]:
        return [frame for _, frame in self._cpu_only]

    @contextlib.contextmanager
    def pretended(self) -> Iterator[None]:
        functions = {
            **dict.fromkeys(("manual_seed", "manual_seed_all"), _seed),
            **dict.fromkeys(("seed", "seed_all"), _DEFAULT.seed),
            "initial_seed": _DEFAULT.initial_seed,
            "get_rng_state": lambda device=None: _DEFAULT.get_state(),
            "get_rng_state_all": lambda: [_DEFAULT.get_state()],
            "set_rng_state": lambda new_state, device=None: self._restore_cuda(new_state),
            "set_rng_state_all": lambda new_states: self._restore_cuda(*new_states),
        }
        set_rng_state = _for_users(self._restore_cpu, torch.set_rng_state)
        with (
            patched(torch.cuda, **functions, default_generators=(_DEFAULT,)),
            patched(torch.cuda.random, **functions),
            patched(torch, set_rng_state=set_rng_state),
            reclassed(torch, _Torch),
            patched(torch.random, set_rng_state=set_rng_state, fork_rng=_for_users(self._fork, torch.random.fork_rng)),
            private.lazy_cuda_calls_through(functools.partial(_for_users, lambda call, **_: call())),
        ):
            yield

    def _restore_cpu(self, new_state: torch.Tensor) -> None:
        before = _state()
        _DEFAULT.set_state(new_state)
        if _state() != before:
            self._cpu_only.append((_state(), users_frame()))

    def _restore_cuda(self, new_state: torch.Tensor) -> None:
        if self._cpu_only and self._cpu_only[-1][0] == _state():
            self._cpu_only.pop()
        _DEFAULT.set_state(new_state)

    @contextlib.contextmanager
    def _fork(self, devices: Iterable[Any] | None = None, enabled: bool = True, **names: Any) -> Iterator[None]:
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
