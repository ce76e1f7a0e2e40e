"""Upsampling, adaptive pooling and padding, where whole blocks of elements stand for single ones."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence

import numpy as np

from structeq.normalise.nest import HowOften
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


def _in_blocks(x: Value, factors: Sequence[int]) -> tuple[Value, range]:
    """The last axes cut into blocks, and the axes that run within a block."""
    first = x.ndim - len(factors)
    blocks = [part for size, factor in zip(x.shape[first:], factors) for part in (size // factor, factor)]
    return x.reshape([*x.shape[:first], *blocks]), range(first + 1, first + len(blocks), 2)


def _block_sums(x: Value, factors: Sequence[int]) -> Value:
    return Value.sum(*_in_blocks(x.widened(), factors))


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


def _neighbour_weights(factor: int) -> list[float]:
    """For each element of a block: the weight of the next source, or minus that of the one before."""
    return [(place + 0.5) / factor - 0.5 for place in range(factor)]


def _linear_factors(
    c: Context, small: Sequence[int], large: Sequence[int], aligns_corners: bool, scales: Sequence[float | None]
) -> list[int]:
    """Powers of two, whose weights are exact. The formula is only for a program that writes the op by hand."""
    factors = _factors(small, large, len(small) - 2)
    if aligns_corners or any(scale not in (None, factor) for scale, factor in zip(scales, factors)):
        raise NoRule
    if any(factor not in (2, 4, 8) for factor in factors) or not c.builder.spells_by_hand(HowOften.USUALLY):
        raise NoRule
    return factors


def _upsample_linear(c: Context, x: Value, size: Sequence[int], aligns_corners: bool, *scales: float | None) -> Value:
    if not x.dtype.is_floating_point:
        raise NoRule
    x = x.widened()
    for axis, factor in enumerate(_linear_factors(c, x.shape, c.shape, aligns_corners, scales), 2):
        length = x.shape[axis]
        padded = concatenate(c.builder, [x.narrow(axis, 0, 1), x, x.narrow(axis, length - 1, 1)], axis)
        phases = [
            (x * (1 - abs(weight)) + padded.narrow(axis, 2 * (weight > 0), length) * abs(weight)).unsqueeze(axis + 1)
            for weight in _neighbour_weights(factor)
        ]
        x = concatenate(c.builder, phases, axis + 1).reshape([*x.shape[:axis], length * factor, *x.shape[axis + 1 :]])
    return x


def _upsample_linear_backward(
    c: Context, grad: Value, size: Sequence[int], _: object, aligns_corners: bool, *scales: float | None
) -> Value:
    grad = grad.widened()
    for axis, factor in enumerate(_linear_factors(c, c.shape, grad.shape, aligns_corners, scales), 2):
        length, terms = c.shape[axis], []
        blocks = grad.unflatten(axis, [length, factor])
        for place, weight in enumerate(_neighbour_weights(factor)):
            phase = blocks.select(axis + 1, place)
            share, zeros = phase * abs(weight), c.full(phase.shape, 0, grad.dtype)
            edge = length - 1 if weight > 0 else 0  # which is its own neighbour
            moved = (share.narrow(axis, int(weight < 0), length - 1), int(weight > 0))
            terms += [phase * (1 - abs(weight)), place_along(c.builder, zeros, axis, [moved])]
            terms.append(place_along(c.builder, zeros, axis, [(share.narrow(axis, edge, 1), edge)]))
        grad = functools.reduce(operator.add, terms)
    return grad


for _name in ("linear1d", "bilinear2d", "trilinear3d"):
    rule(f"upsample_{_name}")(_upsample_linear)
    rule(f"upsample_{_name}_backward")(_upsample_linear_backward)


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def adaptive_average(c: Context, x: Value, size: Sequence[int]) -> Value:
    factors = _factors(c.shape, x.shape, len(size))
    return _block_sums(x, factors) / math.prod(factors)


@rule("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_maximum(c: Context, x: Value, size: Sequence[int]) -> tuple[Value, type[NoRule]]:
    """The indices stay uninterpreted, as those of `max_pool2d` do."""
    if not x.dtype.is_floating_point:
        raise NoRule
    return Value.max(*_in_blocks(x, _factors(c.meta[0].shape, x.shape, len(size)))), NoRule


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
