"""The switches of `torch.backends` that training scripts set. Most are read and written through private API."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._C import (
    _get_cudnn_allow_tf32,
    _get_cudnn_benchmark,
    _get_cudnn_deterministic,
    _get_flash_sdp_enabled,
    _get_fp32_precision_getter,
    _get_math_sdp_enabled,
    _get_mkldnn_enabled,
    _set_cudnn_allow_tf32,
    _set_cudnn_benchmark,
    _set_cudnn_deterministic,
    _set_fp32_precision_setter,
    _set_mkldnn_enabled,
    _set_sdp_use_flash,
    _set_sdp_use_math,
)


def _precision_setting(backend: str, op: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return (
        functools.partial(_get_fp32_precision_getter, backend, op),
        functools.partial(_set_fp32_precision_setter, backend, op),
    )


def _matmul_precision() -> str | None:
    try:
        return torch.get_float32_matmul_precision()
    except RuntimeError:  # the per-backend settings contradict each other
        return None


def _cudnn_allows_tf32() -> bool | None:
    try:
        return _get_cudnn_allow_tf32()
    except RuntimeError:  # likewise
        return None


def _cublas_setting(name: str) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    matmul = torch.backends.cuda.matmul
    return functools.partial(getattr, matmul, name), functools.partial(setattr, matmul, name)


BACKEND_SETTINGS: list[tuple[Callable[[], Any], Callable[[Any], Any]]] = [
    (_matmul_precision, lambda value: torch.set_float32_matmul_precision(value) if value else None),
    (_cudnn_allows_tf32, lambda value: None if value is None else _set_cudnn_allow_tf32(value)),
    _precision_setting("generic", "all"),
    _precision_setting("cuda", "all"),
    _precision_setting("cuda", "conv"),
    _precision_setting("cuda", "rnn"),
    _precision_setting("mkldnn", "all"),
    _precision_setting("mkldnn", "conv"),
    _precision_setting("cuda", "matmul"),
    _precision_setting("mkldnn", "matmul"),
    _cublas_setting("allow_fp16_accumulation"),
    _cublas_setting("allow_fp16_reduced_precision_reduction"),
    _cublas_setting("allow_bf16_reduced_precision_reduction"),
    (_get_cudnn_benchmark, _set_cudnn_benchmark),
    (_get_cudnn_deterministic, _set_cudnn_deterministic),
    (_get_flash_sdp_enabled, _set_sdp_use_flash),
    (_get_math_sdp_enabled, _set_sdp_use_math),
    (_get_mkldnn_enabled, _set_mkldnn_enabled),
]
"""The reader and the writer of each."""
