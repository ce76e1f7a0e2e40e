"""Convolutions and their relatives: sliding windows, then a contraction.

A window has two equal forms. The `compact` one is a sum over the mask `position == start + tap`, whose size does not
grow with the kernel or with depth. `by hand` is one shifted slice for each tap, as people write short convolutions.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from structeq.normalise.builder import Builder
from structeq.normalise.nest import HowOften
from structeq.normalise.rules.indexing import scatter_add, take
from structeq.normalise.rules.layout import concatenate, place_along
from structeq.normalise.rules.registry import Context, NoRule, rule
from structeq.normalise.value import Value
from structeq.runtime.patching import patched

_MAX_TAPS = 27  # of a pooling window whose indices are spelled out


class Slide(NamedTuple):
    """One spatial axis: `windows` of `taps` elements over `length` positions."""

    length: int
    windows: int
    taps: int
    stride: int
    padding: int
    dilation: int

    def positions(self, builder: Builder) -> Value:
        return builder.iota([self.windows, self.taps], [self.stride, self.dilation], -self.padding)

    def inside(self, tap: int) -> tuple[range, int]:
        """The windows whose tap is not in the padding, and the position that the first of them reads."""
        start = tap * self.dilation - self.padding
        first = max(-(start // self.stride), 0)
        return range(
            first, min((self.length - 1 - start) // self.stride + 1, self.windows)
        ), start + first * self.stride


def _slides(lengths: Sequence[int], counts: Sequence[int], *settings: Sequence[int]) -> list[Slide]:
    per_axis = [list(setting) * len(lengths) if len(setting) == 1 else setting for setting in settings]
    return [Slide(*values) for values in zip(lengths, counts, *per_axis)]


def _windows(builder: Builder, x: Value, slides: Sequence[Slide]) -> Value:
    """[..., *lengths] to [..., *counts, *taps]."""
    first = x.ndim - len(slides)
    for axis, slide in enumerate(slides, first):
        x = x.movedim(axis, -1)
        if slide.taps > 1 and not builder.spells_by_hand(HowOften.USUALLY):
            x = take(builder, x.unsqueeze(-2).unsqueeze(-2), slide.positions(builder), "window")
        else:
            x = concatenate(builder, [_tap(builder, x, slide, tap).unsqueeze(-1) for tap in range(slide.taps)], -1)
        x = x.movedim(-2, axis)
    return x


def _tap(builder: Builder, x: Value, slide: Slide, tap: int, padding: float = 0) -> Value:
    windows, start = slide.inside(tap)
    outside = builder.constant(padding, x.dtype, (*x.shape[:-1], slide.windows))
    return place_along(builder, outside, -1, [(x.narrow(-1, start, len(windows), slide.stride), windows.start)])


def _overlap_add(builder: Builder, x: Value, slides: Sequence[Slide]) -> Value:
    """The adjoint of `_windows`."""
    first = x.ndim - 2 * len(slides)
    for axis, slide in reversed(list(enumerate(slides, first))):
        x = x.movedim(axis, -2)
        if slide.taps > 1 and not builder.spells_by_hand(HowOften.USUALLY):
            hit = slide.positions(builder).equals(builder.iota([slide.length, 1, 1], [1, 0, 0]))
            x = hit.where(x.unsqueeze(-3), 0).sum([-2, -1], "scatter").squeeze([-2, -1])
        else:
            x = functools.reduce(operator.add, [_untap(builder, x, slide, tap) for tap in range(slide.taps)])
        x = x.movedim(-1, axis)
    return x


def _untap(builder: Builder, x: Value, slide: Slide, tap: int) -> Value:
    windows, start = slide.inside(tap)
    zeros = builder.constant(0, x.dtype, (*x.shape[:-2], slide.length))
    return place_along(
        builder, zeros, -1, [(x.select(-1, tap).narrow(-1, windows.start, len(windows)), start)], slide.stride
    )


class _Convolution:
    """The three faces of one trilinear form, over the axes [batch, group, out, in, *counts, *taps]."""

    def __init__(
        self, builder: Builder, wide: Sequence[int], narrow: Sequence[int], kernel: Sequence[int], *settings: Any
    ) -> None:
        if 0 in (*wide, *narrow):
            raise NoRule
        *geometry, self.groups = settings
        self.builder, self.rank = builder, len(kernel) - 2
        self.wide, self.narrow = wide, narrow
        self.slides = _slides(wide[2:], narrow[2:], kernel[2:], *geometry)
        self.counts = list(range(4, 4 + self.rank))
        self.taps = [axis + self.rank for axis in self.counts]

    def _grouped(self, x: Value, dim: int) -> Value:
        return x.widened().unflatten(dim, [self.groups, x.shape[dim] // self.groups])

    def _input(self, x: Value) -> Value:
        return _windows(self.builder, self._grouped(x, 1), self.slides).unsqueeze(2)

    def _output(self, y: Value) -> Value:
        y = self._grouped(y, 1).unsqueeze(3)
        return y.with_dims((*y.dims, *[()] * self.rank))

    def _kernel(self, weight: Value) -> Value:
        weight = self._grouped(weight, 0)
        return weight.with_dims(((), *weight.dims[:3], *[()] * self.rank, *weight.dims[3:]))

    def output(self, x: Value, weight: Value) -> Value:
        return self._input(x).contract(self._kernel(weight), [3, *self.taps]).reshape(self.narrow)

    def input(self, y: Value, weight: Value) -> Value:
        spread = self._output(y).contract(self._kernel(weight), [2]).squeeze([2])
        return _overlap_add(self.builder, spread, self.slides).reshape(self.wide)

    def kernel(self, x: Value, y: Value) -> Value:
        return self._input(x).contract(self._output(y), [0, *self.counts])


@rule("convolution")
def convolution(c: Context, x: Value, weight: Value, bias: Value | None, *settings: Any) -> Value:
    stride, padding, dilation, transposed, _, groups = settings
    wide, narrow = (c.shape, x.shape) if transposed else (x.shape, c.shape)
    form = _Convolution(c.builder, wide, narrow, weight.shape, stride, padding, dilation, groups)
    result = form.input(x, weight) if transposed else form.output(x, weight)
    return result if bias is None else result + bias.reshape([bias.numel, *[1] * form.rank])


@rule("convolution_backward")
def convolution_backward(c: Context, grad: Value, x: Value, weight: Value, *settings: Any) -> list[Value | None]:
    _, stride, padding, dilation, transposed, _, groups, wanted = settings
    wide, narrow = (grad, x) if transposed else (x, grad)
    form = _Convolution(c.builder, wide.shape, narrow.shape, weight.shape, stride, padding, dilation, groups)
    return [
        (form.output if transposed else form.input)(grad, weight) if wanted[0] else None,
        form.kernel(wide, narrow) if wanted[1] else None,
        grad.widened().sum([0, *range(2, grad.ndim)]) if wanted[2] else None,
    ]


def _column_slides(lengths: Sequence[int], *settings: Sequence[int]) -> list[Slide]:
    kernel, dilation, padding, stride = settings
    counts = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, d, p, s in zip(lengths, *settings)]
    return _slides(lengths, counts, kernel, stride, padding, dilation)


@rule("im2col")
def im2col(c: Context, x: Value, *settings: Sequence[int]) -> Value:
    if not x.numel:
        raise NoRule
    return _windows(c.builder, x, _column_slides(x.shape[-2:], *settings)).movedim(-4, -1).movedim(-4, -1)


@rule("col2im")
def col2im(c: Context, x: Value, lengths: Sequence[int], *settings: Sequence[int]) -> Value:
    if not x.numel:
        raise NoRule
    slides = _column_slides(lengths, *settings)
    x = x.widened().reshape([*c.shape[:-2], *(slide.taps for slide in slides), *(slide.windows for slide in slides)])
    return _overlap_add(c.builder, x.movedim(-4, -1).movedim(-4, -1), slides)


def _pool(
    wide: Sequence[int],
    narrow: Sequence[int],
    rank: int,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> tuple[list[Slide], int]:
    if ceil_mode or (any(padding) and not counts_padding) or 0 in wide:
        raise NoRule
    slides = _slides(wide[-rank:], narrow[-rank:], kernel, stride or kernel, padding, [1])
    return slides, divisor or math.prod(slide.taps for slide in slides)


def _average_pool(rank: int, c: Context, x: Value, *settings: Any) -> Value:
    slides, divisor = _pool(x.shape, c.shape, rank, *settings)
    if not x.dtype.is_floating_point:
        raise NoRule
    return _windows(c.builder, x.widened(), slides).sum(range(-rank, 0)) / divisor


def _average_pool_backward(rank: int, c: Context, grad: Value, x: Value, *settings: Any) -> Value:
    slides, divisor = _pool(x.shape, grad.shape, rank, *settings)
    share = grad.widened() / divisor
    spread = share.with_dims((*share.dims, *[()] * rank)).expand((*grad.shape, *(slide.taps for slide in slides)))
    return _overlap_add(c.builder, spread, slides)


class _MaxPool:
    """By hand, as a running maximum over the taps of each window."""

    def __init__(
        self, c: Context, rank: int, x: Value, counts: Sequence[int], kernel: Sequence[int], *settings: Any
    ) -> None:
        is_by_hand = c.builder.spells_by_hand(HowOften.USUALLY) or c.builder.spelling == "pools by hand"
        if not (x.dtype.is_floating_point and x.numel and is_by_hand):
            raise NoRule
        stride, padding, dilation = (*settings, *((), (0,), (1,))[len(settings) :])[:3]
        self.builder, self.slides = (
            c.builder,
            _slides(x.shape[-rank:], counts[-rank:], kernel, stride or kernel, padding, dilation),
        )
        self.taps = self._taps_of(x, -math.inf)

    def _taps_of(self, x: Value, padding: float) -> list[Value]:
        taps = [x]
        for axis, slide in enumerate(self.slides, -len(self.slides)):
            rows = [tap.movedim(axis, -1) for tap in taps]
            taps = [
                _tap(self.builder, row, slide, k, padding).movedim(-1, axis) for row in rows for k in range(slide.taps)
            ]
        return taps

    def maxima(self) -> Value:
        return functools.reduce(lambda best, tap: best.apply("maximum", tap), self.taps)

    def chosen(self) -> Value:
        """The number of the first tap that has the maximum, or of the last that is NaN. Padding is never chosen."""
        sizes = [slide.length for slide in self.slides]
        inside = self._taps_of(self.builder.constant(True, torch.bool, sizes), False)
        best, number, has_begun = self.taps[0], self.builder.constant(0, torch.int64), inside[0]
        for k, (tap, is_inside) in enumerate(zip(self.taps[1:], inside[1:]), start=1):
            is_taken = (tap > best) | ~tap.equals(tap)
            if any(slide.padding for slide in self.slides):
                is_taken, has_begun = is_taken | (is_inside & ~has_begun), has_begun | is_inside
            best, number = is_taken.where(tap, best), is_taken.where(self.builder.constant(k, torch.int64), number)
        return number.expand(best.shape)

    def indices(self) -> Value:
        pitches = [math.prod(later.length for later in self.slides[axis + 1 :]) for axis in range(len(self.slides))]
        counts, steps = zip(*((slide.windows, slide.stride * pitch) for slide, pitch in zip(self.slides, pitches)))
        index = self.builder.iota(
            counts, steps, -sum(slide.padding * pitch for slide, pitch in zip(self.slides, pitches))
        )
        chosen = self.chosen()
        for k, tap in enumerate(itertools.product(*(range(slide.taps) for slide in self.slides))):
            shift = sum(own * slide.dilation * pitch for own, slide, pitch in zip(tap, self.slides, pitches))
            index = index + chosen.equals(k).where(self.builder.constant(shift, torch.int64), 0)
        return index

    def backward(self, grad: Value) -> Value:
        chosen = self.chosen()
        shares = [chosen.equals(k).where(grad.widened(), 0).unsqueeze(-1) for k in range(len(self.taps))]
        spread = concatenate(self.builder, shares, -1).unflatten(-1, [slide.taps for slide in self.slides])
        with patched(self.builder, spelling="by hand"):
            return _overlap_add(self.builder, spread, self.slides)


def _max_pool(rank: int, c: Context, x: Value, *settings: Any) -> list[Any]:
    pool = _MaxPool(c, rank, x, c.meta[0].shape, *settings)
    return [pool.maxima(), pool.indices() if len(pool.taps) <= _MAX_TAPS else NoRule]


def _max_pool_backward(rank: int, c: Context, grad: Value, x: Value, *settings: Any) -> Value:
    *geometry, indices = settings
    if not x.numel:
        raise NoRule
    with contextlib.suppress(NoRule):
        pool = _MaxPool(c, rank, x, grad.shape, *geometry)
        if len(pool.taps) <= _MAX_TAPS and pool.indices().region == indices.region:
            return pool.backward(grad)
    batch = math.prod(x.shape[:-rank])
    zeros = c.full([batch, x.numel // batch], 0, grad.widened().dtype)
    indices, terms = (value.reshape([batch, grad.numel // batch]) for value in (indices, grad.widened()))
    return scatter_add(c, zeros, 1, indices, terms)


for _rank in (2, 3):
    rule(f"max_pool{_rank}d_with_indices_backward")(functools.partial(_max_pool_backward, _rank))
    rule(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
    rule(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    rule(f"avg_pool{_rank}d_backward")(functools.partial(_average_pool_backward, _rank))
