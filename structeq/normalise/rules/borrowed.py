"""The ops whose meaning is taken from torch's own decompositions.

This is an allow-list, because some decompositions disagree with their kernels. The tests run each op on it against
real execution, at its kinks too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from structeq.normalise.rules.registry import overloads
from structeq.runtime import private

BORROWED = frozenset(
    overloads("""
    gelu gelu_backward silu silu_backward mish mish_backward glu glu_backward softplus softplus_backward
    elu elu_backward celu leaky_relu leaky_relu_backward threshold threshold_backward _prelu_kernel
    _prelu_kernel_backward hardtanh_backward hardsigmoid hardsigmoid_backward hardswish hardswish_backward
    hardshrink softshrink sigmoid_backward tanh_backward log_sigmoid_backward logit logit_backward
    mse_loss mse_loss_backward huber_loss huber_loss_backward smooth_l1_loss smooth_l1_loss_backward
    binary_cross_entropy binary_cross_entropy_backward binary_cross_entropy_with_logits
    soft_margin_loss soft_margin_loss_backward xlogy.Tensor special_xlog1py
    native_dropout_backward pixel_shuffle pixel_unshuffle trace linalg_cross addr diag_embed
    """)
)


def decomposition_for(op: private.Op) -> Callable[..., Any] | None:
    return private.torch_decomposition(op) if op in BORROWED else None
