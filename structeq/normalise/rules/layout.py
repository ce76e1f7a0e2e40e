"""Views, copies and factories."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

from structeq.index.strided import Box
from structeq.ir.graph import contiguous_strides
from structeq.normalise.builder import Builder
from structeq.normalise.rules.registry import Context, NoRule, rule
from structeq.normalise.value import Number, Value

# Beyond these, one mask costs less than a box for each.
_MAX_DIAGONAL_IN_BOXES = 16
_MAX_LAYERS_OF_WINDOWS = 64


@rule("alias detach clone lift_fresh lift_fresh_copy alias_copy _to_copy prims::convert_element_type prims::clone")
@rule("view reshape _unsafe_view view_copy squeeze squeeze.dim squeeze.dims unsqueeze unsqueeze_copy")
@rule("prims::view_of prims::reshape prims::squeeze prims::split_dim prims::collapse_view")
def same_elements(c: Context, x: Value, *args: Any, **kwargs: Any) -> Value:
    return x


@rule("expand expand_copy")
def expand(c: Context, x: Value, *args: Any, **kwargs: Any) -> Value:
    return x.expand(c.shape)


@rule("copy")
def copy(c: Context, destination: Value, source: Value, non_blocking: bool = False) -> Value:
    return source if source.numel == destination.numel else source.expand(c.shape)


@rule("prims::broadcast_in_dim")
def broadcast_in_dim(c: Context, x: Value, shape: Sequence[int], places: Sequence[int]) -> Value:
    placed = dict(zip(places, x.dims))
    return x.with_dims([placed.get(axis, ()) for axis in range(len(shape))]).expand(shape)


@rule("permute permute_copy prims::transpose")
def permute(c: Context, x: Value, order: Sequence[int]) -> Value:
    return x.permute(order)


@rule("t t_copy transpose.int transpose_copy.int")
def transpose(c: Context, x: Value, first: int = 0, second: int = -1) -> Value:
    return x.transpose(first, second)


@rule("select.int select_copy.int")
def select(c: Context, x: Value, dim: int, index: int) -> Value:
    return x.select(dim, index)


def _span(size: int, start: int | None, end: int | None, step: int) -> range:
    return range(size)[start:end:step]


@rule("slice.Tensor slice_copy.Tensor")
def slice_(
    c: Context, x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    span = _span(x.shape[dim], start, end, step)
    return x.narrow(dim, span.start, len(span), step)


@rule("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes split_with_sizes_copy")
def split(c: Context, x: Value, sizes: Any, dim: int = 0) -> list[Value]:
    lengths = [meta.shape[dim] for meta in c.meta]
    return [x.narrow(dim, start, length) for start, length in zip(itertools.accumulate([0, *lengths]), lengths)]


@rule("unbind.int unbind_copy.int")
def unbind(c: Context, x: Value, dim: int = 0) -> list[Value]:
    return [x.select(dim, index) for index in range(x.shape[dim])]


@rule("as_strided")
def as_strided(c: Context, x: Value, shape: Sequence[int], strides: Sequence[int], offset: int) -> Value:
    """The recorder applies this to whole storages only, so `x` is contiguous."""
    return x.strided(shape, strides, offset)


@rule("as_strided_scatter")
def as_strided_scatter(c: Context, x: Value, source: Value, shape: Any, strides: Sequence[int], offset: int) -> Value:
    if strides and strides[-1] > 1 and x.numel % (strides[-1] - 1) == 0 and x.numel % strides[-1]:
        return _write_diagonal(c.builder, x, source, strides, offset, 1)
    return c.builder.overwrite(x, [(source, strides, offset)])


def _write_diagonal(builder: Builder, x: Value, source: Value, strides: Sequence[int], offset: int, step: int) -> Value:
    """The last axis of `source` goes along the diagonal of a square whose columns are `step` apart."""
    length = source.shape[-1]
    square = Box(offset, (*source.shape, length), (*strides[:-1], strides[-1] - step, step))
    if length <= _MAX_DIAGONAL_IN_BOXES or not source.numel or not square.is_nested:
        return builder.overwrite(x, [(source, strides, offset)])
    before = x.strided(square.sizes, square.strides, offset)
    after = above_diagonal(builder, length, length).equals(0).where(source.unsqueeze(-1), before)
    return builder.overwrite(x, [(after, square.strides, offset)])


def _diagonal(shape: tuple[int, ...], offset: int, first: int, second: int) -> tuple[list[int], int]:
    strides, first, second = contiguous_strides(shape), first % len(shape), second % len(shape)
    others = [stride for axis, stride in enumerate(strides) if axis not in (first, second)]
    return [*others, strides[first] + strides[second]], offset * strides[second] if offset > 0 else -offset * strides[
        first
    ]


@rule("diagonal diagonal_copy")
def diagonal(c: Context, x: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    return x.strided(c.shape, *_diagonal(x.shape, offset, first, second))


@rule("diagonal_scatter")
def diagonal_scatter(c: Context, x: Value, source: Value, offset: int = 0, first: int = 0, second: int = 1) -> Value:
    step = contiguous_strides(x.shape)[second]
    return _write_diagonal(c.builder, x, source.to(x.dtype), *_diagonal(x.shape, offset, first, second), step)


@rule("diagonal_backward")
def diagonal_backward(c: Context, grad: Value, shape: Sequence[int], offset: int, first: int, second: int) -> Value:
    return diagonal_scatter(c, c.full(shape, 0, c.dtype), grad, offset, first, second)


@rule("unfold unfold_copy")
def unfold(c: Context, x: Value, dim: int, size: int, step: int) -> Value:
    strides = list(contiguous_strides(x.shape))
    if not strides:
        return x.expand(c.shape)
    within = strides[dim]
    strides[dim] *= step
    return x.strided(c.shape, [*strides, within], 0)


@rule("unfold_backward")
def unfold_backward(c: Context, grad: Value, shape: Sequence[int], dim: int, size: int, step: int) -> Value:
    """The windows overlap, so they are added in layers that take `step` elements of each, or else under one mask."""
    if not shape or not grad.numel:
        raise NoRule
    if size > _MAX_LAYERS_OF_WINDOWS * step:
        dim %= len(shape)
        hit = c.builder.iota([shape[dim], grad.shape[dim], size], [-1, step, 1]).equals(0)
        terms = hit.where(grad.movedim(dim, -2).unsqueeze(-3), 0)
        return terms.sum([-2, -1], "scatter").squeeze([-2, -1]).movedim(-1, dim)
    strides, zeros = list(contiguous_strides(tuple(shape))), c.full(shape, 0, c.dtype)
    within = strides[dim]
    strides[dim] *= step
    parts = ((grad.narrow(-1, start, min(step, size - start)), start * within) for start in range(0, size, step))
    return functools.reduce(
        operator.add, [c.builder.overwrite(zeros, [(part, [*strides, within], at)]) for part, at in parts]
    )


@rule("flip prims::rev")
def flip(c: Context, x: Value, dims: Sequence[int]) -> Value:
    if x.ndim:
        for dim in dims:
            x = x.flip(x.axis(dim))
    return x


@rule("repeat")
def repeat(c: Context, x: Value, repeats: Sequence[int]) -> Value:
    x = x.expand((1,) * (len(repeats) - x.ndim) + x.shape)
    if not x.numel:
        return x
    return x.with_dims([dim if count == 1 else ((count, 0), *dim) for count, dim in zip(repeats, x.dims)])


def place(builder: Builder, base: Value, parts: Sequence[tuple[Value, Sequence[int], Sequence[int]]]) -> Value:
    """`base` with each (value, start per axis, step per axis) written into it.

    The buffer's axes are ordered like those of the largest part's, so that a transposed program makes the same node.
    """
    model = max((part for part, _, _ in parts), key=lambda part: (part.node.varies, part.numel))
    order = list(range(base.ndim))
    moving = [axis for axis in order if model.dims[axis] and model.dims[axis][0][1]]
    for slot, axis in zip(moving, sorted(moving, key=lambda axis: -abs(model.dims[axis][0][1]))):
        order[slot] = axis
    base = base.permute(order)
    strides = contiguous_strides(base.shape)
    writes = []
    for part, starts, steps in parts:
        offset = sum(starts[axis] * stride for axis, stride in zip(order, strides))
        writes.append((part.to(base.dtype).permute(order), [steps[a] * s for a, s in zip(order, strides)], offset))
    return builder.overwrite(base, writes).permute([order.index(axis) for axis in range(base.ndim)])


def place_along(builder: Builder, base: Value, dim: int, parts: Sequence[tuple[Value, int]], step: int = 1) -> Value:
    is_dim = [axis == base.axis(dim) for axis in range(base.ndim)]
    steps = [step if chosen else 1 for chosen in is_dim]
    return place(builder, base, [(part, [start * chosen for chosen in is_dim], steps) for part, start in parts])


def concatenate(builder: Builder, parts: Sequence[Value], dim: int) -> Value:
    starts = list(itertools.accumulate([0, *(part.shape[dim] for part in parts)]))
    shape = list(parts[0].shape)
    shape[dim] = starts[-1]
    return place_along(builder, builder.blank(shape, parts[0].dtype), dim, list(zip(parts, starts)))


@rule("cat prims::cat")
def cat(c: Context, parts: Sequence[Value], dim: int = 0) -> Value:
    filled = [part.to(c.dtype) for part in parts if part.numel]
    return concatenate(c.builder, filled, dim) if filled else parts[0]


@rule("stack")
def stack(c: Context, parts: Sequence[Value], dim: int = 0) -> Value:
    return cat(c, [part.unsqueeze(dim) for part in parts], dim)


@rule("roll")
def roll(c: Context, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    if not dims or not x.ndim:
        x, dims = x.reshape([x.numel]), [0]
    if not x.numel:
        return x
    for shift, dim in zip(shifts, dims):
        size, cut = x.shape[dim], -shift % x.shape[dim]
        x = concatenate(c.builder, [x.narrow(dim, cut, size - cut), x.narrow(dim, 0, cut)], dim) if cut else x
    return x


@rule("slice_scatter")
def slice_scatter(
    c: Context, x: Value, source: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    return place_along(c.builder, x, dim, [(source, _span(x.shape[dim], start, end, step).start)], step)


@rule("slice_backward")
def slice_backward(c: Context, grad: Value, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> Value:
    return slice_scatter(c, c.full(shape, 0, c.dtype), grad, dim, start, end, step)


@rule("select_scatter")
def select_scatter(c: Context, x: Value, source: Value, dim: int, index: int) -> Value:
    return place_along(c.builder, x, dim, [(source.unsqueeze(x.axis(dim)), index % x.shape[dim])])


@rule("select_backward")
def select_backward(c: Context, grad: Value, shape: Sequence[int], dim: int, index: int) -> Value:
    return select_scatter(c, c.full(shape, 0, c.dtype), grad, dim, index)


@rule("constant_pad_nd")
def constant_pad(c: Context, x: Value, pad: Sequence[int], value: Number = 0) -> Value:
    starts = [0] * x.ndim
    for position in range(len(pad) // 2):
        axis, (before, after) = x.ndim - 1 - position, pad[2 * position : 2 * position + 2]
        x = x.narrow(axis, max(-before, 0), max(x.shape[axis] + min(before, 0) + min(after, 0), 0))
        starts[axis] = max(before, 0)
    return place(c.builder, c.full(c.shape, value, c.dtype), [(x, starts, [1] * x.ndim)])


@rule("zeros zeros_like new_zeros zero _efficientzerotensor")
def zeros(c: Context, *args: Any, **kwargs: Any) -> Value:
    return c.full(c.shape, 0, c.dtype)


@rule("ones ones_like new_ones")
def ones(c: Context, *args: Any, **kwargs: Any) -> Value:
    return c.full(c.shape, 1, c.dtype)


@rule("full full_like new_full fill.Scalar fill.Tensor scalar_tensor prims::fill prims::full prims::scalar_tensor")
def full(c: Context, *args: Any, **kwargs: Any) -> Value:
    value = args[-1]
    return value.reshape([]).expand(c.shape) if isinstance(value, Value) else c.full(c.shape, value, c.dtype)


@rule("arange arange.start arange.start_step")
def arange(c: Context, *args: Number, **kwargs: Any) -> Value:
    start, step = (args[0] if len(args) > 1 else 0), (args[2] if len(args) > 2 else 1)
    if float(start).is_integer() and float(step).is_integer():
        return c.builder.iota(c.shape, [int(step)], int(start))
    if not c.dtype.is_floating_point:
        raise NoRule
    return c.builder.iota(c.shape, [1]).to(c.dtype).widened() * step + start


@rule("prims::iota")
def iota(c: Context, length: int, *, start: int, step: int, **kwargs: Any) -> Value:
    return c.builder.iota([length], [step], start)


@rule("linspace")
def linspace(c: Context, start: Number, end: Number, steps: int, **kwargs: Any) -> Value:
    if not c.dtype.is_floating_point:
        raise NoRule
    return c.builder.iota([steps], [1]).to(c.dtype).widened() * (end - start) / max(steps - 1, 1) + start


def above_diagonal(builder: Builder, rows: int, columns: int) -> Value:
    """How far each entry of a matrix lies to the right of the diagonal."""
    return builder.iota([rows, columns], [-1, 1])


@rule("eye eye.m")
def eye(c: Context, *args: Any, **kwargs: Any) -> Value:
    return above_diagonal(c.builder, *c.shape).equals(0)


@rule("tril")
def tril(c: Context, x: Value, diagonal: int = 0) -> Value:
    return (above_diagonal(c.builder, *x.shape[-2:]) > diagonal).where(c.operand(0), x)


@rule("triu")
def triu(c: Context, x: Value, diagonal: int = 0) -> Value:
    return (above_diagonal(c.builder, *x.shape[-2:]) > diagonal - 1).where(x, c.operand(0))
