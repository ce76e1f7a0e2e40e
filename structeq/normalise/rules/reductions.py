"""Reductions, matrix products, softmax, and functions of whole rows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from structeq.normalise.nest import HowOften
from structeq.normalise.rules.indexing import gather_along
from structeq.normalise.rules.pointwise import stabiliser
from structeq.normalise.rules.registry import Context, NoRule, all_axes, rule
from structeq.normalise.value import Number, Value

Dims = Sequence[int] | int | None


@rule("sum sum.dim_IntList prims::sum")
def sum_(c: Context, x: Value, dims: Dims = None, keepdim: bool = False, **options: Any) -> Value:
    axes = all_axes(x, dims)
    return c.operand(x).any(axes) if c.dtype == torch.bool else c.operand(x).sum(axes)


@rule("mean mean.dim")
def mean(c: Context, x: Value, dims: Dims = None, keepdim: bool = False, **options: Any) -> Value:
    return c.operand(x).widened().mean(all_axes(x, dims))


def _extreme(x: Value, axes: Sequence[int], largest: bool) -> Value:
    if x.dtype == torch.bool:
        return x.any(axes) if largest else ~(~x).any(axes)
    if largest:
        return x.max(axes)
    if not x.dtype.is_floating_point:
        x = x.to(torch.int64)
    return -(-x).max(axes)


@rule("amax max prims::amax")
def amax(c: Context, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _extreme(x, all_axes(x, dims), largest=True)


@rule("amin min prims::amin")
def amin(c: Context, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return _extreme(x, all_axes(x, dims), largest=False)


@rule("any any.dim any.dims")
def any_(c: Context, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return x.to(torch.bool).any([] if dims == [] else all_axes(x, dims))


@rule("all all.dim all.dims")
def all_(c: Context, x: Value, dims: Dims = None, keepdim: bool = False) -> Value:
    return ~any_(c, ~x.to(torch.bool), dims)


@rule("argmax")
def argmax(c: Context, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    if dim is None or not x.ndim:
        x, dim = x.reshape([x.numel]), 0
    return c.builder.row(("argmax",), x, dim, 1)


@rule("argmin")
def argmin(c: Context, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return argmax(c, -(x if x.dtype.is_floating_point else x.to(torch.int64)), dim)


@rule("max.dim")
def max_with_index(c: Context, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return _with_index(c, x, dim, amax(c, x, dim), argmax(c, x, dim))


@rule("min.dim")
def min_with_index(c: Context, x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return _with_index(c, x, dim, amin(c, x, dim), argmin(c, x, dim))


def _with_index(c: Context, x: Value, dim: int, extreme: Value, index: Value) -> tuple[Value, Value]:
    if x.ndim and c.builder.spells_by_hand(HowOften.SOMETIMES):
        return gather_along(c.builder, x, dim, index), index
    return extreme, index


@rule("topk")
def topk(c: Context, x: Value, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> tuple[Value, Value]:
    x = x if x.ndim else x.reshape([1])
    indices = c.builder.row(("topk", k, largest, sorted), x, dim, k)
    return gather_along(c.builder, x, dim, indices), indices


@rule("sort sort.stable")
def sort(c: Context, x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Any:
    x = x if x.ndim else x.reshape([1])
    indices = c.builder.row(("argsort", descending, bool(stable)), x, dim, x.shape[dim])
    return gather_along(c.builder, x, dim, indices), indices


@rule("kthvalue")
def kthvalue(c: Context, x: Value, k: int, dim: int = -1, keepdim: bool = False) -> tuple[Value, Value]:
    return _selected(c, x if x.ndim else x.reshape([1]), dim, k - 1, k)


@rule("median median.dim")
def median(c: Context, x: Value, dim: int | None = None, keepdim: bool = False) -> Value | tuple[Value, Value]:
    """The lower of two middle values."""
    if not x.numel:
        raise NoRule
    row, axis = (x.reshape([x.numel]), 0) if dim is None or not x.ndim else (x, dim)
    value, index = _selected(c, row, axis, (row.shape[axis] - 1) // 2, "median")
    return value if dim is None else (value, index)


def _selected(c: Context, x: Value, dim: int, position: int, chooser: int | str) -> tuple[Value, Value]:
    """Among equal values, each chooser may take another than a sort does."""
    index = c.builder.row(("argsort", False, False, chooser), x, dim, x.shape[dim]).narrow(x.axis(dim), position, 1)
    return gather_along(c.builder, x, dim, index), index


def variance_and_mean(x: Value, axes: Sequence[int], correction: Number = 0) -> tuple[Value, Value]:
    average = x.mean(axes)
    centred = x - average
    count = math.prod(x.shape[axis] for axis in axes)
    return (centred * centred).sum(axes) / max(count - correction, 0), average


@rule("var_mean.correction")
def var_mean(
    c: Context, x: Value, dims: Dims = None, *, correction: Number | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    return variance_and_mean(x.widened(), all_axes(x, dims), 1 if correction is None else correction)


@rule("var.correction")
def var(c: Context, *args: Any, **options: Any) -> Value:
    return var_mean(c, *args, **options)[0]


@rule("prims::var")
def prims_var(c: Context, x: Value, dims: Dims, correction: Number | None = 1, **options: Any) -> Value:
    if not dims and x.ndim:
        raise NoRule
    return var(c, x, dims, correction=correction)


@rule("std.correction")
def std(c: Context, *args: Any, **options: Any) -> Value:
    return var(c, *args, **options).apply("sqrt")


@rule("std_mean.correction")
def std_mean(c: Context, *args: Any, **options: Any) -> tuple[Value, Value]:
    variance, average = var_mean(c, *args, **options)
    return variance.apply("sqrt"), average


@rule("linalg_vector_norm")
def vector_norm(
    c: Context, x: Value, order: Number = 2, dims: Dims = None, keepdim: bool = False, **options: Any
) -> Value:
    x, axes = c.operand(x).widened(), all_axes(x, dims)
    if order == 2:
        return (x * x).sum(axes).apply("sqrt")
    if math.isinf(order):
        return _extreme(x.apply("abs"), axes, largest=order > 0)
    if order == 0:
        return (~x.equals(0)).to(torch.int64).sum(axes)
    if order < 0:
        raise NoRule
    return x.apply("abs").apply("pow", order).sum(axes).apply("pow", 1 / order)


def exponentials(x: Value, axes: Sequence[int]) -> tuple[Value, Value, Value]:
    """`exp(x - shift)`, their sum and the shift."""
    shift = stabiliser(x.max(axes))
    terms = (x - shift).apply("exp")
    return terms, terms.sum(axes), shift


def is_fully_masked(x: Value, axes: Sequence[int]) -> Value:
    return ~(~x.equals(-math.inf)).any(axes)


@rule("logsumexp")
def logsumexp(c: Context, x: Value, dims: Dims, keepdim: bool = False) -> Value:
    _, total, shift = exponentials(c.operand(x).widened(), all_axes(x, dims))
    return total.apply("log") + shift


@rule("_softmax")
def softmax(c: Context, x: Value, dim: int, half_to_float: bool) -> Value:
    terms, total, _ = exponentials(x.widened(), [dim])
    return terms / total


@rule("_safe_softmax")
def safe_softmax(c: Context, x: Value, dim: int, dtype: torch.dtype | None = None) -> Value:
    x = c.operand(x).widened()
    terms, total, _ = exponentials(x, [dim])
    return terms / is_fully_masked(x, [dim]).where(1, total)


@rule("_log_softmax")
def log_softmax(c: Context, x: Value, dim: int, half_to_float: bool) -> Value:
    _, total, shift = exponentials(x.widened(), [dim])
    return x.widened() - shift - total.apply("log")


@rule("_softmax_backward_data")
def softmax_backward(c: Context, grad: Value, output: Value, dim: int, dtype: torch.dtype) -> Value:
    grad = grad.widened()
    return output * (grad - (grad * output).sum([dim]))


@rule("_log_softmax_backward_data")
def log_softmax_backward(c: Context, grad: Value, output: Value, dim: int, dtype: torch.dtype) -> Value:
    grad = grad.widened()
    return grad - output.widened().apply("exp") * grad.sum([dim])


@rule("mm bmm mm.dtype bmm.dtype _int_mm")
def matmul(c: Context, left: Value, right: Value, out_dtype: torch.dtype | None = None) -> Value:
    return c.operand(left) @ c.operand(right)


@rule("mv dot vdot")
def times_vector(c: Context, left: Value, right: Value) -> Value:
    return left.contract(right, [-1])


@rule("_trilinear")
def trilinear(c: Context, *args: Any) -> Value:
    """Three tensors, the axes that each lacks, and those that are summed over."""
    factors = []
    for factor, lacking in zip(args[:3], args[3:6]):
        rank = factor.ndim + len(lacking)
        factors.append(functools.reduce(Value.unsqueeze, sorted(axis % rank for axis in lacking), factor.widened()))
    result: Value = (factors[0] * factors[1]).contract(factors[2], args[6])
    return result


@rule("_cdist_forward _euclidean_dist")
def distances(c: Context, left: Value, right: Value, order: float = 2, mode: int | None = None) -> Value:
    return vector_norm(c, left.unsqueeze(-2) - right.unsqueeze(-3), order, [-1])


def _plus_product(c: Context, bias: Value, product: Value, beta: Number, alpha: Number) -> Value:
    """With `beta` 0 the bias is not read, so it may hold anything."""
    if alpha == 0:  # and then the product is not computed
        raise NoRule
    if beta == 0:
        return product * alpha
    return product * alpha + c.operand(bias).widened() * beta


@rule("addmm baddbmm")
def addmm(c: Context, bias: Value, left: Value, right: Value, *, beta: Number = 1, alpha: Number = 1) -> Value:
    return _plus_product(c, bias, left.widened() @ right.widened(), beta, alpha)


@rule("addbmm")
def addbmm(c: Context, bias: Value, left: Value, right: Value, *, beta: Number = 1, alpha: Number = 1) -> Value:
    return _plus_product(c, bias, (left.widened() @ right.widened()).sum([0]).squeeze([0]), beta, alpha)


@rule("addmv")
def addmv(c: Context, bias: Value, left: Value, right: Value, *, beta: Number = 1, alpha: Number = 1) -> Value:
    return _plus_product(c, bias, left.widened().contract(right.widened(), [-1]).squeeze([-1]), beta, alpha)


@rule("_scaled_mm")
def scaled_mm(
    c: Context,
    left: Value,
    right: Value,
    left_scale: Value,
    right_scale: Value,
    bias: Value | None = None,
    result_scale: Value | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Value:
    """Scales for the whole tensor, or for each row on the left and each column on the right."""
    by_rows = left_scale.shape == (left.shape[0], 1) and right_scale.shape == (1, right.shape[1])
    if result_scale is not None or not (by_rows or left_scale.numel == right_scale.numel == 1):
        raise NoRule
    product = (left.to(torch.float32) @ right.to(torch.float32)) * left_scale * right_scale
    return product if bias is None else product + bias
