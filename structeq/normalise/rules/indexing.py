"""Indexing by data. Reading and writing are both sums over a mask `index == position`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from structeq.ir.graph import contiguous_strides
from structeq.normalise.builder import Builder, broadcast
from structeq.normalise.nest import HowOften
from structeq.normalise.rules.layout import place
from structeq.normalise.rules.registry import Context, NoRule, rule
from structeq.normalise.value import Number, Value

_NEUTRAL = {"amax": -math.inf, "amin": math.inf, "prod": 1}  # of the ways to write, other than adding and overwriting


def take(builder: Builder, rows: Value, index: Value, attr: str = "select") -> Value:
    """`rows[..., index]`, where `index` broadcasts against the other axes. Out of range gives 0."""
    size = rows.shape[-1]
    rank = max(rows.ndim - 1, index.ndim)
    rows, index = (
        rows.expand((1,) * (rank + 1 - rows.ndim) + rows.shape),
        index.expand((1,) * (rank - index.ndim) + index.shape),
    )
    shape = [own if own != 1 else other for own, other in zip(rows.shape, index.shape)]
    if (affine := _as_affine(index)) and min(affine[2]) >= 0 and max(affine[2]) < size:
        own = [stride * (length != 1) for length, stride in zip(rows.shape, contiguous_strides(rows.shape))]
        return rows.strided(shape, [a + b for a, b in zip(own, affine[1])], affine[0])
    hit = index.to(torch.int64).unsqueeze(-1).equals(builder.iota([size], [1]))
    if rows.dtype == torch.bool:
        return (hit & rows).any([-1], "exclusive").squeeze([-1])
    return hit.where(rows, 0).sum([-1], attr).squeeze([-1])


def _as_affine(index: Value) -> tuple[int, list[int], tuple[int, int]] | None:
    """The offset, strides and bounds of indices that are an arithmetic progression along each axis."""
    if index.number is not None:
        return int(index.number), [0] * index.ndim, (int(index.number),) * 2
    if index.node.op != "iota" or any(len(dim) > 1 for dim in index.dims):
        return None
    return index.offset, [dim[0][1] if dim else 0 for dim in index.dims], index.region.box.bounds


def gather_along(builder: Builder, x: Value, dim: int, index: Value) -> Value:
    dim = x.axis(dim)
    for axis, size in enumerate(index.shape):
        if axis != dim and size != x.shape[axis]:
            x = x.narrow(axis, 0, size)
    return take(builder, x.unsqueeze(-1).transpose(dim, -1), index)


def _at_least_1d(*values: Value) -> list[Value]:
    return [value if value.ndim else value.reshape([1]) for value in values]


@rule("gather")
def gather(c: Context, x: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    if not index.numel:
        return index
    x, index = _at_least_1d(x, index)
    c.builder.use_as_index(index, 0, x.shape[dim])
    return gather_along(c.builder, x, dim, index)


def _along(index: Value, dim: int, rank: int) -> Value:
    return index.reshape([index.numel if axis == dim % rank else 1 for axis in range(rank)])


@rule("index_select")
def index_select(c: Context, x: Value, dim: int, index: Value) -> Value:
    (x,) = _at_least_1d(x)
    c.builder.use_as_index(index, 0, x.shape[dim])
    return take(c.builder, x.unsqueeze(-1).transpose(x.axis(dim), -1), _along(index, dim, x.ndim))


@rule("embedding")
def embedding(c: Context, table: Value, index: Value, *options: Any) -> Value:
    c.builder.use_as_index(index, 0, table.shape[0])
    return take(c.builder, table.transpose(), index.unsqueeze(-1))


def _wrapped(builder: Builder, index: Value, size: int) -> Value:
    builder.use_as_index(index, -size, size)
    affine = _as_affine(index)
    if (affine and affine[2][0] >= 0) or index.node.op == "row":
        return index
    return (index < 0).where(index.to(torch.int64) + size, index)


def _advanced(builder: Builder, x: Value, indices: Sequence[Value | None]) -> tuple[list[int], list[Value], int]:
    """The indexed axes, their indices, and the axis of the result at which the indices' own shape goes."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    given = [index for index in indices if index is not None]
    if any(index.dtype in (torch.bool, torch.uint8) for index in given) or not x.numel:
        raise NoRule
    are_adjacent = axes == list(range(axes[0], axes[-1] + 1))
    wrapped = [_wrapped(builder, index, x.shape[axis]) for axis, index in zip(axes, given)]
    return axes, broadcast(wrapped), axes[0] if are_adjacent else 0


@rule("index.Tensor _unsafe_index.Tensor")
def index_(c: Context, x: Value, indices: Sequence[Value | None]) -> Value:
    axes, given, position = _advanced(c.builder, x, indices)
    others = [axis for axis in range(x.ndim) if axis not in axes]
    # Progressions are plain views, so they go last in this order and are taken first.
    pending = sorted(zip(axes, given), key=lambda pair: _as_affine(pair[1]) is not None)
    x = x.permute([*others, *(axis for axis, _ in pending)])
    rank = given[0].ndim
    x = x.with_dims((*x.dims[:position], *[()] * rank, *x.dims[position:]))
    while pending:
        index = pending.pop()[1]
        x = take(c.builder, x, index.with_dims((*index.dims, *[()] * (x.ndim - 1 - position - rank))))
    return x


def _spread(builder: Builder, index: Value, dim: int, size: int) -> Value:
    """The mask of a write along `dim`, with positions on that axis and the writes on a new last one."""
    positions = builder.iota([size], [1]).reshape([size if axis == dim else 1 for axis in range(index.ndim + 1)])
    return index.to(torch.int64).unsqueeze(-1).transpose(dim, -1).equals(positions)


def _are_distinct(index: Value, axes: Sequence[int]) -> bool:
    """Whether the indices certainly differ along the axes: a progression, or one row's sorting order."""
    factors = [factor for axis in axes for factor in index.dims[axis]]
    node = index.node
    if not factors:
        return True
    if len(factors) > 1 or not factors[0][1] or node.op not in ("iota", "row"):
        return False
    if node.op == "iota":
        return True
    # The loop over positions is the innermost, and the only one along which the row stays the same.
    size, stride = factors[0]
    is_position = bool(node.sizes) and node.operands[0].strides[len(node.sizes) - 1] == 0
    others = [step for axis, dim in enumerate(index.dims) if axis not in axes for _, step in dim]
    stays_in_row = index.offset % node.sizes[-1] + size <= node.sizes[-1] and all(
        s % node.sizes[-1] == 0 for s in others
    )
    return is_position and stride == 1 and stays_in_row


def _write(base: Value, hit: Value, source: Value, axes: Sequence[int], mode: str, distinct: bool) -> Value:
    """Combine `base` with the sources that `hit` selects along `axes`, which are the last ones."""
    if mode in _NEUTRAL:
        chosen = hit.where(source, _NEUTRAL[mode])
        if mode == "prod":
            return base * base.factory.reduce("prod", [chosen], axes).squeeze(axes)
        sign = 1 if mode == "amax" else -1
        return (base * sign).apply("maximum", (chosen * sign).max(axes).squeeze(axes)) * sign
    if mode == "overwrite" and not any(stride for axis in axes for _, stride in source.dims[axis]):
        value = source.with_dims(source.dims[: -len(axes)])
        return hit.any(axes, "exclusive" if distinct else None).squeeze(axes).where(value, base)
    if base.dtype == torch.bool or (mode == "overwrite" and not distinct):
        raise NoRule  # which of several writes to one place wins is up to the kernel
    total = hit.where(source, 0).sum(axes, "scatter").squeeze(axes)
    if mode == "overwrite" and base.number != 0:
        base = hit.any(axes, "exclusive").squeeze(axes).where(0, base)
    return base + total


def _scatter(c: Context, x: Value, dim: int, index: Value, source: Value, mode: str) -> Value:
    if not index.numel:
        return x
    x, index, source = _at_least_1d(x, index, source)
    dim = x.axis(dim)
    part = x
    for axis, size in enumerate(index.shape):
        source = source.narrow(axis, 0, size) if source.shape[axis] > size else source
        part = part.narrow(axis, 0, size) if axis != dim and x.shape[axis] > size else part
    hit = _spread(c.builder, index, dim, x.shape[dim])
    source = source.to(x.dtype).expand(index.shape).unsqueeze(-1).transpose(dim, -1)
    written = _write(part, hit, source, [-1], mode, _are_distinct(index, [dim])).expand(part.shape)
    c.builder.use_as_index(index, 0, x.shape[dim])
    return written if part is x else place(c.builder, x, [(written, [0] * x.ndim, [1] * x.ndim)])


@rule("scatter_add")
def scatter_add(c: Context, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter(c, x, dim, index, source, "add")


@rule("scatter.src scatter.value scatter.reduce scatter.value_reduce")
def scatter(
    c: Context, x: Value, dim: int, index: Value, source: Value | Number, *, reduce: str = "overwrite"
) -> Value:
    if reduce not in ("overwrite", "add"):
        raise NoRule
    return _scatter(
        c, x, dim, index, source if isinstance(source, Value) else c.full(index.shape, source, c.dtype), reduce
    )


@rule("scatter_reduce.two")
def scatter_reduce(
    c: Context, x: Value, dim: int, index: Value, source: Value, reduce: str, *, include_self: bool = True
) -> Value:
    if not x.dtype.is_floating_point and (reduce != "sum" or x.dtype == torch.bool):
        raise NoRule
    # An extreme is often only subtracted and added again, which works best for an unknown that is surely finite.
    if reduce in ("amax", "amin") and not c.builder.spells_by_hand(HowOften.SOMETIMES):
        raise NoRule
    if not include_self:
        x = _scatter(c, x, dim, index, c.full(index.shape, _NEUTRAL.get(reduce, 0), x.dtype), "overwrite")
    combined = _scatter(c, x, dim, index, source, reduce if reduce in _NEUTRAL else "add")
    if reduce != "mean":
        return combined
    ones, start = c.full(index.shape, 1, torch.int64), c.full(x.shape, int(include_self), torch.int64)
    return combined / _scatter(c, start, dim, index, ones, "add").apply("maximum", 1).to(x.dtype)


@rule("index_reduce")
def index_reduce(c: Context, x: Value, dim: int, index: Value, source: Value, reduce: str, **options: Any) -> Value:
    (source,) = _at_least_1d(source)
    return scatter_reduce(c, x, dim, _along(index, dim, source.ndim).expand(source.shape), source, reduce, **options)


def _scatter_slices(c: Context, x: Value, dim: int, index: Value, source: Value, mode: str) -> Value:
    (source,) = _at_least_1d(source)
    return _scatter(c, x, dim, _along(index, dim, source.ndim).expand(source.shape), source, mode)


@rule("index_add")
def index_add(c: Context, x: Value, dim: int, index: Value, source: Value, *, alpha: Number = 1) -> Value:
    return _scatter_slices(c, x, dim, index, source * alpha, "add")


@rule("index_copy")
def index_copy(c: Context, x: Value, dim: int, index: Value, source: Value) -> Value:
    return _scatter_slices(c, x, dim, index, source, "overwrite")


@rule("index_fill.int_Scalar index_fill.int_Tensor")
def index_fill(c: Context, x: Value, dim: int, index: Value, value: Value | Number) -> Value:
    (x,) = _at_least_1d(x)
    source = value if isinstance(value, Value) else c.full([], value, c.dtype)
    return index_put(c, x, [*[None] * x.axis(dim), index.reshape([index.numel])], source)


@rule("bincount")
def bincount(c: Context, x: Value, weights: Value | None = None, least_length: int = 0) -> Value:
    """Capture presumes that no value makes the result longer."""
    c.builder.use_as_index(x, 0, 2**63)
    hit = x.to(torch.int64).equals(c.builder.iota([c.shape[0], 1], [1, 0]))
    return (hit.to(torch.int64) if weights is None else hit.where(weights.to(c.dtype), 0)).sum([1], "scatter")


@rule("embedding_dense_backward")
def embedding_backward(c: Context, grad: Value, index: Value, rows: int, padding: int, scale_by_count: bool) -> Value:
    if scale_by_count:
        raise NoRule
    index, grad = index.reshape([index.numel]), grad.widened().reshape([index.numel, grad.shape[-1]])
    if padding >= 0:
        grad = index.equals(padding).unsqueeze(-1).where(0, grad)
    return _scatter_slices(c, c.full(c.shape, 0, grad.dtype), 0, index, grad, "add")


@rule("index_put _unsafe_index_put _index_put_impl")
def index_put(
    c: Context, x: Value, indices: Sequence[Value | None], source: Value, accumulate: bool = False, unsafe: bool = False
) -> Value:
    present = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(present) == 1 and present[0][1].dtype == torch.bool and source.numel == 1:
        (axis, mask), source = present[0], source.reshape([]).to(x.dtype)
        mask = mask.with_dims((*mask.dims, *[()] * (x.ndim - axis - mask.ndim)))
        return mask.where(x + source if accumulate else source, x)
    axes, given, position = _advanced(c.builder, x, indices)
    if not given[0].ndim:
        given = _at_least_1d(*given)
        source = source.expand([size for axis, size in enumerate(x.shape) if axis not in axes]).unsqueeze(position)
    rank, others = given[0].ndim, [axis for axis in range(x.ndim) if axis not in axes]
    shape = [x.shape[axis] for axis in others]
    shape[position:position] = given[0].shape
    if 0 in shape:
        return x
    source = source.squeeze(range(source.ndim - len(shape))).to(x.dtype).expand(shape)

    # From here on, everything has the axes of `x` and then those of the indices.
    writes = list(source.dims[position : position + rank])
    own = dict(zip(others, source.dims[:position] + source.dims[position + rank :]))
    source = source.with_dims([*(own.get(axis, ()) for axis in range(x.ndim)), *writes])
    pairs = [(axis, index.with_dims((*[()] * x.ndim, *index.dims))) for axis, index in zip(axes, given)]
    for axis, index in list(pairs):
        # `x[arange(n), labels]`: an index that just counts along one axis makes that a batch axis.
        moving = [k for k, dim in enumerate(index.dims) if any(stride for _, stride in dim)]
        counts = index.node.op == "iota" and not index.offset and len(moving) == 1 and len(pairs) > 1
        if counts and moving[0] >= x.ndim and index.dims[moving[0]] == ((x.shape[axis], 1),):
            source = source.transpose(axis, moving[0])
            pairs = [(other, value.transpose(axis, moving[0])) for other, value in pairs if other != axis]
            break
    return _index_put_rest(c, x, pairs, source, accumulate)


@rule("put")
def put(c: Context, x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    x, index, source = (value.reshape([value.numel]) for value in (x, index, source))
    return index_put(c, x, [index], source, accumulate)


def _index_put_rest(c: Context, x: Value, pairs: list[tuple[int, Value]], source: Value, accumulate: bool) -> Value:
    writes = list(range(x.ndim - source.ndim, 0))
    hits = [
        index.to(torch.int64).equals(_along(c.builder.iota([x.shape[axis]], [1]), axis, source.ndim))
        for axis, index in pairs
    ]
    distinct = any(_are_distinct(index, [axis % source.ndim for axis in writes]) for _, index in pairs)
    hit = functools.reduce(operator.and_, hits)
    return _write(x, hit, source, writes, "add" if accumulate else "overwrite", distinct).expand(x.shape)


def _class_weights(
    c: Context, x: Value, target: Value, weight: Value | None, ignored: int
) -> tuple[Value, Value, Value]:
    """Scores with the classes last, which targets count, and what each target weighs."""
    scores = x.widened().movedim(min(1, x.ndim - 1), -1)
    target = target.to(torch.int64).reshape(scores.shape[:-1])
    c.builder.use_as_index(target, 0, scores.shape[-1], ignored)
    counted = ~target.equals(ignored)
    weights = scores.like(1) if weight is None else take(c.builder, weight.widened(), target)
    return scores, counted, weights


@rule("nll_loss_forward nll_loss2d_forward")
def nll_loss(
    c: Context, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int
) -> tuple[Value, Value]:
    scores, counted, weights = _class_weights(c, x, target, weight, ignored)
    losses = counted.where(-take(c.builder, scores, target.reshape(counted.shape)) * weights, 0)
    if reduction == 0 and x.ndim > 1:
        return losses, scores.like(0)
    axes = range(losses.ndim)
    total = (
        counted.where(weights, 0).sum(axes)
        if weight is not None
        else counted.to(torch.int64).sum(axes).to(scores.dtype)
    )
    return losses.sum(axes) / total if reduction == 1 else losses.sum(axes), total


@rule("nll_loss_backward nll_loss2d_backward")
def nll_loss_backward(
    c: Context, grad: Value, x: Value, target: Value, weight: Value | None, reduction: int, ignored: int, total: Value
) -> Value:
    scores, counted, weights = _class_weights(c, x, target, weight, ignored)
    grad = grad.widened() / total if reduction == 1 else grad.widened()
    hit = target.reshape((*counted.shape, 1)).to(torch.int64).equals(c.builder.iota(scores.shape[-1:], [1]))
    chosen = (hit & counted.unsqueeze(-1)).where((-grad * weights).expand(counted.shape).unsqueeze(-1), 0)
    return chosen.movedim(-1, min(1, x.ndim - 1))
