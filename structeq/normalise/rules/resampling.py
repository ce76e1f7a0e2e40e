"""Upsampling, adaptive pooling and padding, where each only repeats or averages whole blocks of elements."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from structeq.normalise.rules.layout import concatenate, place_along
from structeq.normalise.rules.registry import Context, NoRule, rule
from structeq.normalise.value import Value


def _factors(small: Sequence[int], large: Sequence[int], rank: int) -> list[int]:
    if 0 in small or 0 in large or any(a % b for a, b in zip(large[-rank:], small[-rank:])):
        raise NoRule
    return [a // b for a, b in zip(large[-rank:], small[-rank:])]


def _repeated(x: Value, factors: Sequence[int]) -> Value:
    """Each element of the last axes becomes a block."""
    for axis, factor in reversed(list(enumerate(factors, x.ndim - len(factors)))):
        x = x.unsqueeze(axis + 1)
        x = x.expand([factor if position == axis + 1 else size for position, size in enumerate(x.shape)])
    return x


def _block_sums(x: Value, factors: Sequence[int]) -> Value:
    first = x.ndim - len(factors)
    blocks = [part for size, factor in zip(x.shape[first:], factors) for part in (size // factor, factor)]
    return x.widened().reshape([*x.shape[:first], *blocks]).sum(range(first + 1, first + len(blocks), 2))


def _nearest_factors(
    small: Sequence[int], large: Sequence[int], rank: int, scales: Sequence[float | None], centre: float
) -> list[int]:
    """The kernel finds each source by multiplying floats, which for some factors goes wrong by one."""
    factors = _factors(small, large, rank)
    if any(scale not in (None, factor) for scale, factor in zip(scales, factors)):
        raise NoRule
    for size, factor in zip(large[-rank:], factors):
        for kind in map(np.dtype, ("float32", "float64")):
            sources = np.floor((np.arange(size) + centre).astype(kind) * np.array(1 / factor, kind))
            if (sources != np.arange(size) // factor).any():
                raise NoRule
    return factors


def _upsample_nearest(centre: float, c: Context, x: Value, size: Sequence[int], *scales: float | None) -> Value:
    return _repeated(x, _nearest_factors(x.shape, c.shape, len(size), scales, centre))


def _upsample_nearest_backward(
    centre: float, c: Context, grad: Value, size: Sequence[int], _: object, *scales: float | None
) -> Value:
    return _block_sums(grad, _nearest_factors(c.shape, grad.shape, len(size), scales, centre))


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_average(c: Context, x: Value, size: Sequence[int]) -> Value:
    factors = _factors(c.shape, x.shape, len(size))
    return _block_sums(x, factors) / math.prod(factors)


def _adaptive_average_backward(rank: int, c: Context, grad: Value, x: Value) -> Value:
    factors = _factors(grad.shape, x.shape, rank)
    return _repeated(grad.widened() / math.prod(factors), factors)


def _margins(length: int, before: int, after: int, reflects: bool) -> list[tuple[int, int, int]]:
    """For each side's padding: where it starts in the result, where its source starts, and its width."""
    if min(before, after) < 0 or not length:
        raise NoRule
    sides = [(0, int(reflects), before), (before + length, length - 1 - after * reflects, after)]
    return [side for side in sides if side[2]]


def _pad(reflects: bool, c: Context, x: Value, padding: Sequence[int]) -> Value:
    for axis, before, after in zip(range(-1, -4, -1), padding[::2], padding[1::2]):
        parts = {before: x}
        for start, source, width in _margins(x.shape[axis], before, after, reflects):
            shape = [width if position == x.axis(axis) else size for position, size in enumerate(x.shape)]
            edge = x.narrow(axis, source, width if reflects else 1)
            parts[start] = edge.flip(x.axis(axis)).expand(shape)
        x = concatenate(c.builder, [parts[start] for start in sorted(parts)], axis)
    return x


def _pad_backward(reflects: bool, c: Context, grad: Value, x: Value, padding: Sequence[int]) -> Value:
    grad = grad.widened()
    for axis, before, after in reversed(list(zip(range(-1, -4, -1), padding[::2], padding[1::2]))):
        margins = _margins(x.shape[axis], before, after, reflects)
        terms = [grad.narrow(axis, before, x.shape[axis])]
        zeros = c.full(terms[0].shape, 0, grad.dtype)
        for start, source, width in margins:
            margin = grad.narrow(axis, start, width)
            folded = margin.flip(grad.axis(axis)) if reflects else margin.sum([axis])
            terms.append(place_along(c.builder, zeros, axis, [(folded, source)]))
        grad = functools.reduce(operator.add, terms)
    return grad


for _rank in (1, 2, 3):
    for _name, _centre in (("upsample_nearest", 0), ("_upsample_nearest_exact", 0.5)):
        rule(f"{_name}{_rank}d")(functools.partial(_upsample_nearest, _centre))
        rule(f"{_name}{_rank}d_backward")(functools.partial(_upsample_nearest_backward, _centre))
    rule(f"_adaptive_avg_pool{_rank}d_backward")(functools.partial(_adaptive_average_backward, _rank))
    for _name, _reflects in (("reflection", True), ("replication", False)):
        rule(f"{_name}_pad{_rank}d")(functools.partial(_pad, _reflects))
        rule(f"{_name}_pad{_rank}d_backward")(functools.partial(_pad_backward, _reflects))
