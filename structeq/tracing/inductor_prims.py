"""The ops that only Inductor's graphs have, recorded as the ATen ops by which it defines them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from structeq.ir.graph import Node
from structeq.runtime import private
from structeq.tracing.memory import Memory

aten = torch.ops.aten


class _Pooled(NamedTuple):
    offsets: Node
    settings: list[Any]
    indices: torch.Tensor


_pooled: weakref.WeakKeyDictionary[Memory, _Pooled] = weakref.WeakKeyDictionary()  # by that of the offsets


def rewrite_for(op: private.Op) -> Callable[..., Any] | None:
    definition = private.aten_implementation(op)
    if definition.__module__ != "torch._inductor.inductor_prims":
        return None
    own = _OWN.get(op.overloadpacket.__name__)
    return functools.partial(own, definition) if own else definition


def _pool_with_offsets(definition: Callable[..., Any], x: Any, kernel: list[int], *settings: Any) -> Any:
    values, offsets = definition(x, kernel, *settings)
    pool = aten.max_pool2d_with_indices if len(kernel) == 2 else aten.max_pool3d_with_indices
    geometry = [kernel, list(x.shape[-len(kernel) :]), *settings[:-1]]
    memory = offsets.window.memory
    _pooled[memory] = _Pooled(memory.node, geometry, pool(x, kernel, *settings)[1])
    return values, offsets


def _offsets_to_indices(definition: Callable[..., Any], offsets: Any, *settings: Any) -> Any:
    """It undoes what made the offsets, which no rule for integers would show."""
    window = getattr(offsets, "window", None)
    pooled = _pooled.get(window.memory) if window and window.meta == window.memory.layout else None
    if window and pooled and pooled.offsets is window.memory.node and pooled.settings == list(settings):
        return pooled.indices.clone()
    return definition(offsets, *settings)


_OWN: dict[str, Callable[..., Any]] = {
    "_low_memory_max_pool_with_offsets": _pool_with_offsets,
    "_low_memory_max_pool_offsets_to_indices": _offsets_to_indices,
}
