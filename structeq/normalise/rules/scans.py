"""Products of rows, and the running sum, product, maximum and `logsumexp`. A scan reduces under a mask."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from structeq.normalise.builder import Builder
from structeq.normalise.rules.layout import above_diagonal
from structeq.normalise.rules.reductions import Dims
from structeq.normalise.rules.registry import Context, NoRule, all_axes, rule
from structeq.normalise.value import Number, Value


def _factors(c: Context, x: Value) -> Value:
    """Products of integers wrap, so of those only the products of a mask are covered."""
    if c.dtype == torch.bool or not (c.dtype.is_floating_point or x.node.dtype == torch.bool):
        raise NoRule
    return c.operand(x)


@rule("prod prod.dim_int")
def prod(c: Context, x: Value, dims: Dims = None, keepdim: bool = False, **options: Any) -> Value:
    if not x.numel:
        return c.full(c.shape, 1, c.dtype)
    return c.builder.reduce("prod", [_factors(c, x)], all_axes(x, dims))


def _rows(x: Value, dim: int) -> Value:
    """For each element, its row, along a new last axis."""
    return x.unsqueeze(-1).transpose(x.axis(dim), -1)


def _places_ahead(builder: Builder, x: Value, dim: int) -> Value:
    """For each element of `_rows`, how far it lies ahead of the element whose row it is in."""
    size = x.shape[dim]
    return above_diagonal(builder, size, size).reshape([size, *[1] * (x.ndim - 1 - x.axis(dim)), size])


def _scan(c: Context, op: str, x: Value, dim: int, padding: Number) -> Value:
    """The prefixes of a flipped row are taken as the suffixes of the row, so that all loops run the same way."""
    axis = x.axis(dim)
    is_flipped = any(stride < 0 for _, stride in x.dims[axis][:1])
    ahead = _places_ahead(c.builder, x, axis)
    padded = (ahead < 0 if is_flipped else ahead > 0).where(padding, _rows(x.flip(axis) if is_flipped else x, axis))
    result = c.builder.reduce(op, [padded], [-1]).squeeze([-1])
    return result.flip(axis) if is_flipped else result


def product_of_the_others(builder: Builder, x: Value, dim: int) -> Value:
    return builder.reduce("prod", [_places_ahead(builder, x, dim).equals(0).where(1, _rows(x, dim))], [-1]).squeeze(
        [-1]
    )


@rule("cumsum")
def cumsum(c: Context, x: Value, dim: int, **options: Any) -> Value:
    return x if x.numel <= 1 else _scan(c, "sum", c.operand(x), dim, 0)


@rule("cumprod")
def cumprod(c: Context, x: Value, dim: int, **options: Any) -> Value:
    return x if x.numel <= 1 else _scan(c, "prod", _factors(c, x), dim, 1)


@rule("logcumsumexp _logcumsumexp")
def logcumsumexp(c: Context, x: Value, dim: int) -> Value:
    return x if x.numel <= 1 else _scan(c, "logsumexp", x.widened(), dim, -math.inf)


def _running_extreme(sign: int, c: Context, x: Value, dim: int) -> tuple[Value, Value]:
    """The last of equal elements wins, and so does the last NaN."""
    if x.numel <= 1:
        return x, c.full(x.shape, 0, torch.int64)
    if x.dtype == torch.int64 and sign < 0:  # the lowest has no negative
        raise NoRule
    is_float = x.dtype.is_floating_point
    signed = (x if is_float else x.to(torch.int64)) * sign
    top = _scan(c, "max", signed, dim, -math.inf if is_float else torch.iinfo(torch.int64).min)
    rows = _rows(signed, dim)
    wins = (rows.equals(top.unsqueeze(-1)) | ~rows.equals(rows)) & ~(_places_ahead(c.builder, x, dim) > 0)
    return top * sign, wins.where(c.builder.iota([x.shape[dim]], [1]), 0).max([-1])


rule("cummax")(functools.partial(_running_extreme, 1))
rule("cummin")(functools.partial(_running_extreme, -1))
