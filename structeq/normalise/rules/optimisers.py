"""The fused steps of `torch.optim`. Like any op that writes, each gives its results and then what it wrote."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from structeq.ir.graph import contiguous_strides
from structeq.normalise.rules.registry import Context, NoRule, rule
from structeq.normalise.value import Value


def _bias_corrections(step: Value, beta1: float, beta2: float) -> tuple[Value | float, Value | float]:
    """The first, and the root of the second. Those of a fixed step are numbers, as in the unfused optimiser."""
    if step.number is None:
        step = step.reshape([]).to(torch.float64)
        first, second = (1 - step.like(beta).apply("pow", step) for beta in (beta1, beta2))
        return first, second.apply("sqrt")
    if not (step.number > 0 and 0 <= beta1 < 1 and 0 <= beta2 < 1):
        raise NoRule
    return 1 - beta1**step.number, (1 - beta2**step.number) ** 0.5


def _adam(
    decouples_decay: bool,
    c: Context,
    weights: Sequence[Value],
    grads: Sequence[Value],
    means: Sequence[Value],
    squares: Sequence[Value],
    peaks: Sequence[Value],
    steps: Sequence[Value],
    *,
    lr: Value | float,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Value | None = None,
    found_inf: Value | None = None,
) -> Any:
    """The kernels walk through memory, so this covers only tensors that are contiguous and of one shape."""
    for group in zip(*(metas for metas in c.meta[1] if metas)):
        if any(meta.shape != group[0].shape or meta.strides != contiguous_strides(meta.shape) for meta in group):
            raise NoRule
    if grad_scale is not None or found_inf is not None:
        raise NoRule
    lr = lr.reshape([]) if isinstance(lr, Value) else lr
    weights, means, squares, peaks = list(weights), list(means), list(squares), list(peaks)
    for k, step in enumerate(steps):
        weight, grad = weights[k].widened(), -grads[k].widened() if maximize else grads[k].widened()
        if weight_decay and decouples_decay:
            weight = weight * (1 - lr * weight_decay)
        elif weight_decay:
            grad = grad + weight * weight_decay
        means[k] = means[k].widened() * beta1 + grad * (1 - beta1)
        squares[k] = square = squares[k].widened() * beta2 + grad * grad * (1 - beta2)
        if amsgrad:
            peaks[k] = square = square.apply("maximum", peaks[k])
        first, second = _bias_corrections(step, beta1, beta2)
        weights[k] = weight - means[k] * (lr / first) / (square.apply("sqrt") / second + eps)
    return None, [weights, grads, means, squares, peaks]


rule("_fused_adam_ _fused_adam_.tensor_lr")(functools.partial(_adam, False))
rule("_fused_adamw_ _fused_adamw_.tensor_lr")(functools.partial(_adam, True))
