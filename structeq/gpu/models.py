"""The GPUs that can be pretended. Every answer about the device comes from this table."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from structeq.errors import LoadError

CUDA_VERSION = "12.8"
WARP_SIZE, MAX_THREADS, REGISTERS = 32, 1024, 65_536  # the last two are those of one program


@dataclass(frozen=True)
class GpuModel:
    name: str
    capability: tuple[int, int]
    processors: int
    threads_per_processor: int
    memory_in_gib: int
    l2_cache_in_mib: int
    shared_memory: int  # the most bytes that one program can ask for
    clock_in_mhz: int
    memory_clock_in_mhz: int
    memory_bus_width: int

    @property
    def has_tma(self) -> bool:
        """The unit that copies through tensor descriptors. Clusters of programs came with it."""
        return self.capability >= (9, 0)


MODELS = {
    "A100": GpuModel("NVIDIA A100", (8, 0), 108, 2048, 80, 40, 166_912, 1410, 1593, 5120),
    "RTX4090": GpuModel("NVIDIA GeForce RTX 4090", (8, 9), 128, 1536, 24, 72, 101_376, 2520, 10_501, 384),
    "L40S": GpuModel("NVIDIA L40S", (8, 9), 142, 1536, 48, 96, 101_376, 2520, 9001, 384),
    "H100": GpuModel("NVIDIA H100", (9, 0), 132, 2048, 80, 50, 232_448, 1980, 2619, 5120),
    "B200": GpuModel("NVIDIA B200", (10, 0), 148, 2048, 180, 126, 232_448, 1965, 3996, 7680),
}

_chosen = [MODELS["H100"]]


def current() -> GpuModel:
    return _chosen[-1]


@contextmanager
def chosen(name: str) -> Iterator[None]:
    if (model := MODELS.get(str(name).upper().replace(" ", ""))) is None:
        raise LoadError(f"there is no GPU named {name!r}", fix=f"use one of {', '.join(MODELS)}")
    _chosen.append(model)
    try:
        yield
    finally:
        _chosen.pop()
