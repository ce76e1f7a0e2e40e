"""Process-wide settings that a user's file may change, and that a comparison must put back."""

from __future__ import annotations

import gc
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch

from structeq.runtime import private
from structeq.runtime.backend_settings import BACKEND_SETTINGS

_DEVICES = ("cpu", "cuda")
_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (torch.get_default_dtype, torch.set_default_dtype),
    (private.default_device, torch.set_default_device),
    (torch.is_grad_enabled, torch.set_grad_enabled),
    (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    (torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    *((partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind)) for kind in _DEVICES),
    *((partial(torch.get_autocast_dtype, kind), partial(torch.set_autocast_dtype, kind)) for kind in _DEVICES),
    (torch.get_num_threads, torch.set_num_threads),
    *BACKEND_SETTINGS,
]


def read_settings() -> list[Any]:
    return [read() for read, _ in _SETTINGS]


def write_settings(values: list[Any]) -> None:
    for (read, write), value in zip(_SETTINGS, values):
        if read() != value:
            write(value)


@contextmanager
def seldom_collecting() -> Iterator[None]:
    """Graphs are many small objects that all stay alive, so Python's search for cycles would find little."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000, 50, 100)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


@contextmanager
def preserved_settings() -> Iterator[None]:
    """Restore torch's settings and the global random generators on the way out."""
    settings, generators = read_settings(), (torch.get_rng_state(), random.getstate(), np.random.get_state())
    on_gpus = [(generator, generator.get_state()) for generator in torch.cuda.default_generators]
    try:
        with seldom_collecting():
            yield
    finally:
        write_settings(settings)
        torch.set_rng_state(generators[0])
        for generator, state in on_gpus:
            generator.set_state(state)
        random.setstate(generators[1])
        np.random.set_state(generators[2])


def seed_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed)


def of_a_caller() -> dict[str, Any]:
    """The settings that decide what a caller's next lines compute, by name."""
    return {
        "the grad mode": torch.is_grad_enabled(),
        "the default dtype": torch.get_default_dtype(),
        "the default device": private.default_device(),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")),
    }
