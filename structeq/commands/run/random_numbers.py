"""Giving the float64 run the native run's random numbers. From one seed, another dtype draws other numbers."""

from __future__ import annotations

import collections
from typing import Any

import torch

from structeq.ir.graph import op_names
from structeq.runtime import private

_SOURCES = op_names("""
    rand randn randint randperm rand_like randn_like randint_like uniform normal bernoulli exponential cauchy
    log_normal geometric random multinomial poisson native_dropout
""")


class SharedDraws(private.DispatchMode):
    """Records draws until `replay` is called, and then repeats them in order."""

    def __init__(self) -> None:
        super().__init__()
        self._drawn: collections.deque[torch.Tensor] = collections.deque()
        self._is_replaying = False

    def replay(self) -> SharedDraws:
        self._is_replaying = True
        return self

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__.removesuffix("_")
        if name not in _SOURCES:
            return result
        drawn = result[1] if name == "native_dropout" else result
        if not self._is_replaying:
            self._drawn.append(drawn.clone())
        elif self._drawn and self._drawn[0].shape == drawn.shape:
            drawn.copy_(self._drawn.popleft())
            if name == "native_dropout" and args[2] is not False and args[1] < 1:
                result[0].copy_(args[0] * drawn / (1 - args[1]))
        return result
