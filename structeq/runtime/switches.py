"""The switches with which torch computes a matrix product or a convolution in less precision than its dtype's."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_MATMULS = frozenset({"mm", "bmm", "addmm", "baddbmm", "addbmm", "_addmm_activation", "_trilinear", "_euclidean_dist"})
_CONVOLUTIONS = frozenset({"convolution", "convolution_backward", "_convolution"})
PRODUCTS = _MATMULS | _CONVOLUTIONS

_backends: Any = torch.backends


class Switch(NamedTuple):
    effect: str
    ops: frozenset[str]
    dtype: torch.dtype
    is_on: Callable[[], bool]
    names: tuple[str, ...]  # of the attributes, functions and keywords that set it
    is_on_by_default: bool = False


SWITCHES = (
    Switch(
        "multiplies float32 matrices in TF32",
        _MATMULS,
        torch.float32,
        lambda: _backends.cuda.matmul.fp32_precision == "tf32",
        ("allow_tf32", "set_float32_matmul_precision", "fp32_precision"),
    ),
    Switch(
        "multiplies float32 matrices in bfloat16 on a CPU",
        _MATMULS,
        torch.float32,
        lambda: _backends.mkldnn.matmul.fp32_precision == "bf16",
        ("set_float32_matmul_precision", "fp32_precision"),
    ),
    Switch(
        "convolves float32 in TF32",
        _CONVOLUTIONS,
        torch.float32,
        lambda: _backends.cudnn.conv.fp32_precision == "tf32",
        ("allow_tf32", "fp32_precision"),
        is_on_by_default=True,
    ),
    Switch(
        "convolves float32 in bfloat16 on a CPU",
        _CONVOLUTIONS,
        torch.float32,
        lambda: _backends.mkldnn.conv.fp32_precision == "bf16",
        ("fp32_precision",),
    ),
    Switch(
        "accumulates matrix products in float16",
        _MATMULS,
        torch.float16,
        lambda: _backends.cuda.matmul.allow_fp16_accumulation,
        ("allow_fp16_accumulation",),
    ),
    Switch(
        "may add the parts of a matrix product in float16",
        _MATMULS,
        torch.float16,
        lambda: _backends.cuda.matmul.allow_fp16_reduced_precision_reduction,
        ("allow_fp16_reduced_precision_reduction",),
        is_on_by_default=True,
    ),
    Switch(
        "may add the parts of a matrix product in bfloat16",
        _MATMULS,
        torch.bfloat16,
        lambda: _backends.cuda.matmul.allow_bf16_reduced_precision_reduction,
        ("allow_bf16_reduced_precision_reduction",),
        is_on_by_default=True,
    ),
)


def switches_on() -> frozenset[Switch]:
    return frozenset(switch for switch in SWITCHES if switch.is_on())
