"""`flex_attention` as torch's own unfused formula, which autograd differentiates and capture can follow."""

from __future__ import annotations

import functools
import math
import sys
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch._higher_order_ops.flex_attention import math_attention
from torch.nn.attention import flex_attention as frontend

from structeq.runtime import private
from structeq.runtime.patching import patched

_PROMISES = ("BLOCKS_ARE_CONTIGUOUS", "ROWS_GUARANTEED_SAFE")  # among the kernel's options
_LEAST_WIDTH = 16  # of a head, in Inductor's kernel
_MAX_COMPARED = 1 << 26  # elements of a mask


class Watcher(NamedTuple):
    """What tracing knows, and wants to know."""

    varies: Callable[[torch.Tensor], bool] = lambda tensor: False
    assume: Callable[[str], object] = lambda words: None


def unfused(watcher: Watcher) -> AbstractContextManager[None]:
    op = type(torch.ops.higher_order.flex_attention)
    return patched(op, __call__=staticmethod(functools.partial(_attention, watcher)))


def backward_allowed() -> AbstractContextManager[None]:
    """Torch refuses it for tensors on the CPU."""
    return patched(frontend, _validate_device=lambda *tensors: None)


def _attention(watcher: Watcher, query: Any, key: Any, value: Any, score_mod: Any, blocks: Any, *rest: Any) -> Any:
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device) and query.dtype != torch.float64:
            query, key, value = (tensor.to(torch.get_autocast_dtype(device)) for tensor in (query, key, value))
    with torch.autocast("cpu", enabled=False), private.without_cuda_autocast():
        if _is_compiled():
            for promise in filter(rest[1].get, _PROMISES):
                watcher.assume(f"flex_attention's mask is as its option {promise} says")
            if min(query.shape[-1], value.shape[-1]) < _LEAST_WIDTH:
                watcher.assume(f"torch.compile takes flex_attention with heads of fewer than {_LEAST_WIDTH} elements")
            blocks = (*blocks[:-1], _mask_of_the_kernel(watcher, blocks, (*query.shape[:3], key.shape[2])))
        return math_attention(query, key, value, score_mod, blocks, *rest)


def is_its_own_call() -> bool:
    """`flex_attention` goes through `torch.compile` once by itself, with a backend that compiles nothing."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return any(frame.f_code.co_filename == frontend.__file__ for frame in frames)


def _is_compiled() -> bool:
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(frame.f_code.co_name == "compile_wrapper" for frame in frames) > 1


def _mask_of_the_kernel(watcher: Watcher, blocks: Any, shape: tuple[int, int, int, int]) -> Any:
    """The fused kernel skips the blocks that are not listed, and asks `mask_mod` only in those that are not full."""
    counts, indices, full_counts, full_indices = blocks[2:6]
    height, width, mask_mod = blocks[-3:]
    if height == frontend._LARGE_SPARSE_BLOCK_SIZE:  # the call has no block mask
        return mask_mod
    tables = [table for table in blocks[2:6] if table is not None]
    if any(map(watcher.varies, tables)) or math.prod(shape) > _MAX_COMPARED:
        watcher.assume("the blocks of flex_attention's mask are those that its mask_mod gives")
        return mask_mod
    block_of_row, block_of_column = torch.arange(shape[2]) // height, torch.arange(shape[3]) // width

    def is_listed(own_counts: torch.Tensor, own_indices: torch.Tensor) -> torch.Tensor:
        is_in_use = torch.arange(own_indices.shape[-1]) < own_counts[..., None]
        hits = (own_indices[..., None] == torch.arange(math.ceil(shape[3] / width))) & is_in_use[..., None]
        return hits.any(-2)[:, :, block_of_row][..., block_of_column].expand(shape)

    asked = frontend.create_mask(mask_mod, *shape, "cpu")
    applied = is_listed(counts, indices) & asked
    if full_counts is not None:
        applied = applied | is_listed(full_counts, full_indices)
    if not watcher.varies(asked) and torch.equal(applied, asked):
        return mask_mod
    return lambda batch, head, row, column: applied[batch, head, row, column]
