"""The fused steps of `torch.optim`. Like any op that writes, each gives its results and then what it wrote."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch

from structeq.ir.graph import Meta, contiguous_strides
from structeq.normalise.rules.registry import Context, NoRule, rule
from structeq.normalise.value import Value


def _check_plain(written: Sequence[Sequence[Meta]], grad_scale: Value | None, found_inf: Value | None) -> None:
    """The kernels walk through memory, so the rules cover only tensors that are contiguous and of one shape."""
    for group in zip(*(metas for metas in written if metas)):
        if any(meta.shape != group[0].shape or meta.strides != contiguous_strides(meta.shape) for meta in group):
            raise NoRule
    if grad_scale is not None or found_inf is not None:
        raise NoRule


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
    _check_plain(c.meta[1], grad_scale, found_inf)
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


@rule("_fused_sgd_ _fused_sgd_.tensor_lr")
def sgd(
    c: Context,
    weights: Sequence[Value],
    grads: Sequence[Value],
    velocities: Sequence[Value],
    *,
    weight_decay: float,
    momentum: float,
    lr: Value | float,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Value | None = None,
    found_inf: Value | None = None,
) -> Any:
    _check_plain(c.meta[1], grad_scale, found_inf)
    if bool(momentum) != bool(velocities):  # the CPU's kernel goes by the first, and the GPU's by the second
        raise NoRule
    lr = lr.reshape([]) if isinstance(lr, Value) else lr
    weights, velocities = list(weights), list(velocities)
    for k, grad in enumerate(grads):
        weight, grad = weights[k].widened(), -grad.widened() if maximize else grad.widened()
        if weight_decay:
            grad = grad + weight * weight_decay
        if momentum:
            velocities[k] = grad if is_first_step else velocities[k].widened() * momentum + grad * (1 - dampening)
            grad = grad + velocities[k] * momentum if nesterov else velocities[k]
        weights[k] = weight - grad * lr
    return None, [weights, grads, velocities]


@rule("_fused_adagrad_ _fused_adagrad_.tensor_lr")
def adagrad(
    c: Context,
    weights: Sequence[Value],
    grads: Sequence[Value],
    squares: Sequence[Value],
    steps: Sequence[Value],
    *,
    lr: Value | float,
    lr_decay: float,
    weight_decay: float,
    eps: float,
    maximize: bool,
    grad_scale: Value | None = None,
    found_inf: Value | None = None,
) -> Any:
    _check_plain(c.meta[1][:3], grad_scale, found_inf)
    lr = lr.reshape([]) if isinstance(lr, Value) else lr
    weights, squares = list(weights), list(squares)
    for k, step in enumerate(steps):
        weight, grad = weights[k].widened(), -grads[k].widened() if maximize else grads[k].widened()
        if weight_decay:
            grad = grad + weight * weight_decay
        if step.number is not None and (step.number < 1 or lr_decay < 0):
            raise NoRule
        count = step.reshape([]).to(torch.float64) if step.number is None else step.number
        squares[k] = squares[k].widened() + grad * grad
        weights[k] = weight - grad * (lr / (1 + (count - 1) * lr_decay)) / (squares[k].apply("sqrt") + eps)
    return None, [weights, grads, squares, steps]
