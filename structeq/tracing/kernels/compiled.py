"""What a launch or a `warmup` returns. Code sizes its grid by the registers that the kernel uses."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from structeq.errors import CaptureError

_RESOURCES = {"n_regs": 32, "n_spills": 0, "metadata": SimpleNamespace(shared=1024)}


class Compiled:
    def __init__(self, kernel: Any, arguments: dict[str, Any], assume: Callable[[str], None]) -> None:
        self._kernel, self._assume = kernel, assume
        self._constants = {p.name: arguments[p.name] for p in kernel.params if p.is_constexpr}
        self._promises = {name: _promises(value) for name, value in arguments.items() if name not in self._constants}

    def _init_handles(self) -> None:
        """Nothing is loaded onto a device."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in _RESOURCES:
            raise CaptureError(f"the {name} of a compiled Triton kernel needs a GPU")
        self._assume(f"{self._kernel.__name__} compiles to 32 registers and 1 KiB of shared memory")
        return _RESOURCES[name]

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def launch(*args: Any, stream: Any = None) -> None:
            given = dict(zip(self._kernel.arg_names, args, strict=True))
            for name, promises in self._promises.items():
                if broken := promises - _promises(given[name]):
                    raise CaptureError(f"{self._kernel.__name__} was compiled for a `{name}` that is {min(broken)}")
            self._kernel[grid](**given | self._constants)

        return launch


def _promises(argument: Any) -> set[str]:
    """What Triton builds into a kernel about one of its arguments."""
    if type(argument) is int:
        facts = {"1": argument == 1, "a multiple of 16": argument % 16 == 0, "of 32 bits": abs(argument) < 2**31}
        return {"an integer", *(fact for fact, holds in facts.items() if holds)}
    dtype = argument if isinstance(argument, torch.dtype) else getattr(argument, "dtype", None)
    return {f"of {dtype or type(argument).__name__}"}
