"""Layer, RMS, group and batch normalisation: one formula, over different axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from structeq.normalise.rules.reductions import variance_and_mean
from structeq.normalise.rules.registry import Context, NoRule, rule
from structeq.normalise.value import Value

Gradients = tuple[Value, Value, Value]


def _affine(unit: Value, weight: Value | None, bias: Value | None, shape: Sequence[int]) -> Value:
    unit = unit if weight is None else unit * weight.reshape(shape)
    return unit if bias is None else unit + bias.reshape(shape)


def _standardise(x: Value, axes: Sequence[int], eps: float) -> tuple[Value, Value, Value]:
    variance, mean = variance_and_mean(x, axes)
    rstd = (variance + eps).apply("rsqrt")
    return (x - mean) * rstd, mean, rstd


def _backward(
    grad: Value, x: Value, mean: Value, rstd: Value, weight: Value | None, axes: Sequence[int], shape: Sequence[int]
) -> Gradients:
    """`axes` are those of the statistics, and `shape` is the weight's, padded with ones."""
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    grad, rstd = grad.widened().reshape(x.shape), rstd.reshape(kept)
    unit = (x.widened() - mean.reshape(kept)) * rstd
    scaled = _affine(grad, weight, None, shape)
    shared = [axis for axis, size in enumerate(shape) if size == 1]
    grad_x = (scaled - scaled.mean(axes) - unit * (scaled * unit).mean(axes)) * rstd
    return grad_x, (grad * unit).sum(shared), grad.sum(shared)


def _trailing(x: Value, shape: Sequence[int]) -> tuple[range, list[int]]:
    return range(x.ndim - len(shape), x.ndim), [1] * (x.ndim - len(shape)) + list(shape)


@rule("native_layer_norm")
def layer_norm(
    c: Context, x: Value, shape: Sequence[int], weight: Value | None, bias: Value | None, eps: float
) -> Gradients:
    unit, mean, rstd = _standardise(x.widened(), _trailing(x, shape)[0], eps)
    return _affine(unit, weight, bias, shape), mean, rstd


@rule("native_layer_norm_backward")
def layer_norm_backward(
    c: Context, grad: Value, x: Value, shape: Sequence[int], mean: Value, rstd: Value, weight: Value | None, *rest: Any
) -> Gradients:
    return _backward(grad, x, mean, rstd, weight, *_trailing(x, shape))


@rule("_fused_rms_norm")
def rms_norm(
    c: Context, x: Value, shape: Sequence[int], weight: Value | None, eps: float | None
) -> tuple[Value, Value]:
    x = x.widened()
    rstd = ((x * x).mean(_trailing(x, shape)[0]) + (torch.finfo(x.dtype).eps if eps is None else eps)).apply("rsqrt")
    return _affine(x * rstd, weight, None, shape), rstd


@rule("native_group_norm")
def group_norm(
    c: Context,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    n: int,
    channels: int,
    pixels: int,
    groups: int,
    eps: float,
) -> Gradients:
    unit, mean, rstd = _standardise(x.widened().reshape([n, groups, channels // groups, pixels]), [2, 3], eps)
    return _affine(unit, weight, bias, [1, groups, channels // groups, 1]), mean, rstd


@rule("native_group_norm_backward")
def group_norm_backward(
    c: Context, grad: Value, x: Value, mean: Value, rstd: Value, weight: Value | None, *sizes: Any
) -> Gradients:
    n, channels, pixels, groups, _ = sizes
    grouped = x.reshape([n, groups, channels // groups, pixels])
    return _backward(grad, grouped, mean, rstd, weight, [2, 3], [1, groups, channels // groups, 1])


@rule("_weight_norm_interface_backward")
def weight_norm_backward(c: Context, grad: Value, v: Value, g: Value, norms: Value, dim: int) -> tuple[Value, Value]:
    if dim not in (0, v.ndim - 1):
        raise NoRule
    kept = [size if axis == dim else 1 for axis, size in enumerate(v.shape)]
    grad, g, norms = grad.widened(), g.widened().reshape(kept), norms.widened().reshape(kept)
    grad_g = (grad * v).sum([axis for axis in range(v.ndim) if axis != dim]) / norms
    return g / norms * (grad - v * grad_g / norms), grad_g


def _per_channel(x: Value) -> tuple[list[int], list[int]]:
    return [0, *range(2, x.ndim)], [1, x.shape[1], *[1] * (x.ndim - 2)]


@rule("_native_batch_norm_legit.no_stats")
def batch_norm(
    c: Context, x: Value, weight: Value | None, bias: Value | None, training: bool, momentum: float, eps: float
) -> Gradients:
    if not training:
        raise NoRule
    axes, shape = _per_channel(x)
    unit, mean, rstd = _standardise(x.widened(), axes, eps)
    return _affine(unit, weight, bias, shape), mean, rstd


@rule("_native_batch_norm_legit_functional")
def batch_norm_with_statistics(
    c: Context, x: Value, weight: Value | None, bias: Value | None, old_mean: Value, old_variance: Value, *options: Any
) -> tuple[Value, ...]:
    _, momentum, _ = options
    results = batch_norm(c, x, weight, bias, *options)
    axes, shape = _per_channel(x)
    variance, mean = variance_and_mean(x.widened(), axes, correction=1)
    pairs = ((old.widened().reshape(shape), new) for old, new in ((old_mean, mean), (old_variance, variance)))
    return *results, *(old + (new - old) * momentum for old, new in pairs)


@rule("_native_batch_norm_legit_no_training")
def frozen_batch_norm(
    c: Context,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    eps: float,
) -> Gradients:
    if any(math.prod(meta.shape) for meta in c.meta[1:]):
        raise NoRule
    shape = _per_channel(x)[1]
    unit = (x.widened() - mean.reshape(shape)) * (variance.widened().reshape(shape) + eps).apply("rsqrt")
    return _affine(unit, weight, bias, shape), c.full([0], 0, x.dtype), c.full([0], 0, x.dtype)


@rule("native_batch_norm_backward")
def batch_norm_backward(c: Context, grad: Value, x: Value, weight: Value | None, *rest: Any) -> Gradients:
    running_mean, running_variance, mean, rstd, training, eps, _ = rest
    axes, shape = _per_channel(x)
    if training:
        return _backward(grad, x, mean, rstd, weight, axes, shape)
    rstd = (running_variance.widened().reshape(shape) + eps).apply("rsqrt")
    _, grad_weight, grad_bias = _backward(grad, x, running_mean, rstd, weight, axes, shape)
    return _affine(grad.widened(), weight, None, shape) * rstd, grad_weight, grad_bias
