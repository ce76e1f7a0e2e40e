"""Inputs, parameters and buffers that keep their example's value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from structeq.errors import LoadError
from structeq.ir.graph import Node, Variable


@dataclass(frozen=True, eq=False, kw_only=True)
class Pinned(Variable):
    """It is bound and compared as any variable is, but a graph has `constant` in its place."""

    constant: Node
    value: Callable[[], torch.Tensor]  # for real runs
    is_redrawn: bool  # the draws before its own were too large to make, so it is another sample than the example


def checked_pins(pins: Any) -> tuple[str, ...]:
    if not isinstance(pins, list | tuple | set) or not all(isinstance(name, str) for name in pins):
        raise LoadError(f"PINNED is {pins!r}", fix='list names of tensors, as in PINNED = ["cu_seqlens", "norm.*"]')
    return tuple(pins)
