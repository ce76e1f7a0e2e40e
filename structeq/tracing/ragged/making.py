"""New tensors of a size from data, and the ops that see positions or counts along such an axis."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from structeq.ir.dimensions import Dimensions
from structeq.tracing.ragged import sizes
from structeq.tracing.ragged.numbers import SYMBOLIC
from structeq.tracing.ragged.rowwise import aligned_operands
from structeq.tracing.ragged.rules import RULES, rule
from structeq.tracing.ragged.shapes import Shapes, refusal
from structeq.tracing.ragged.sizes import ZERO, constant, minus
from structeq.tracing.ragged.tensor import Extent, bound_of, size_of

aten = torch.ops.aten


def _filled(shapes: Shapes, shape: Sequence[Any], value: Any, dtype: torch.dtype | None, like: Any = None) -> Any:
    """With no value, it is uninitialised."""
    given = {dim: shapes.size(own) for dim, own in enumerate(shape)}
    extents = {
        dim: shapes.extent_for(own)
        for dim, own in given.items()
        if sizes.as_a_number(shapes.sizes.simplest(own)) is None
    }
    extents |= {
        dim: own for dim, own in (like.padding.extents if hasattr(like, "padding") else {}).items() if dim in extents
    }
    bounds: list[Any] = [
        bound_of(extents[dim]) if dim in extents else sizes.as_a_number(shapes.sizes.simplest(own))
        for dim, own in given.items()
    ]
    if value is None:
        return shapes.wrapped(torch.empty(bounds, dtype=dtype), extents)
    if not issubclass(type(value), SYMBOLIC):
        return shapes.wrapped(torch.full(bounds, value, dtype=dtype), extents)
    scalar = shapes.recorder.tensor(value.node.node)
    return shapes.wrapped(scalar.to(dtype or scalar.dtype).expand(bounds).clone(), extents)


def _add_factories(name: str, value: Any) -> None:
    def plain(shapes: Shapes, shape: Sequence[Any], *given: Any, dtype: Any = None, **options: Any) -> Any:
        return _filled(
            shapes,
            shape,
            given[0] if name == "full" else value,
            dtype or (None if name == "full" else torch.get_default_dtype()),
        )

    def new(
        shapes: Shapes, x: torch.Tensor, shape: Sequence[Any], *given: Any, dtype: Any = None, **options: Any
    ) -> Any:
        return _filled(shapes, shape, given[0] if name == "full" else value, dtype or x.dtype)

    def like(shapes: Shapes, x: torch.Tensor, *given: Any, dtype: Any = None, **options: Any) -> Any:
        return _filled(shapes, x.shape, given[0] if name == "full" else value, dtype or x.dtype, x)

    RULES.update({name: plain, f"new_{name}": new, f"{name}_like": like})


for _name, _value in {"empty": None, "empty_strided": None, "zeros": 0, "ones": 1, "full": None}.items():
    _add_factories(_name, _value)
RULES["scalar_tensor"] = lambda shapes, value, dtype=None, **options: _filled(
    shapes, [], value, dtype or torch.get_default_dtype()
)


def positions_in(shapes: Shapes, extent: Extent) -> torch.Tensor:
    """Those that the program sees."""
    firsts = itertools.accumulate((piece.size for piece in extent), sizes.plus, initial=ZERO)
    shifts = (shapes.sizes.simplest(minus(first, piece.start)) for piece, first in zip(extent, firsts))
    parts = [
        torch.arange(piece.bound) + shapes.tensor(shift) if shift else torch.arange(piece.bound)
        for piece, shift in zip(extent, shifts)
    ]
    return torch.cat(parts) if parts[1:] else parts[0]


@rule("arange")
def arange(shapes: Shapes, *ends: Any, dtype: torch.dtype | None = None, **options: Any) -> Any:
    start, end, step = (0, ends[0], 1) if len(ends) == 1 else (*ends, 1)[:3]
    if type(step) is not int or step < 1 or not all(isinstance(own, int | torch.SymInt) for own in (start, end)):
        raise refusal(aten.arange.default)
    shapes.require(shapes.compared(aten.le, shapes.size(start), shapes.size(end)))
    extent = shapes.extent_for(shapes.size((end - start + (step - 1)) // step))
    values = positions_in(shapes, extent) if step == 1 else positions_in(shapes, extent) * step
    values = values if shapes.size(start) == ZERO else values + shapes.tensor(shapes.size(start))
    return shapes.settled(shapes.wrapped(values.to(dtype or torch.int64), {0: extent}))


def _triangle(keeps: Any, shapes: Shapes, x: torch.Tensor, diagonal: int = 0) -> Any:
    (padded, extents), rank = shapes.parts(x), x.dim()
    rows, columns = (shapes.extent_along(x, dim) for dim in (rank - 2, rank - 1))
    if len(rows) == len(columns) == 1 and rows[0].start == columns[0].start:
        return shapes.wrapped((padded.tril if keeps is torch.le else padded.triu)(diagonal), extents)
    is_kept = keeps(positions_in(shapes, columns) - positions_in(shapes, rows)[:, None], diagonal)
    return shapes.wrapped(torch.where(is_kept, padded, padded.new_zeros(())), extents)


RULES["tril"], RULES["triu"] = functools.partial(_triangle, torch.le), functools.partial(_triangle, torch.ge)


def _along_a_row(op: Any, neutral: float, shapes: Shapes, x: torch.Tensor, dim: int, *rest: Any, **options: Any) -> Any:
    """The live elements are in their order, so the dead ones need only count for nothing."""
    padded, extents = shapes.parts(x)
    own = {axis: extent for axis, extent in extents.items() if axis == dim % x.dim()}
    rows = shapes.masked(padded, own, neutral)
    if own and math.isinf(neutral):  # a dead row keeps all its elements, and so does not divide by zero
        rows = shapes.masked(rows, {axis: extent for axis, extent in extents.items() if axis not in own}, padded)
    return shapes.wrapped(op(rows, dim, *rest, **options), extents)


for _name, _neutral in {
    "_softmax": -math.inf,
    "_safe_softmax": -math.inf,
    "_log_softmax": -math.inf,
    "cumsum": 0,
    "cumprod": 1,
}.items():
    RULES[_name] = functools.partial(_along_a_row, getattr(aten, _name).default, _neutral)


@rule("_softmax_backward_data")
def softmax_backward(shapes: Shapes, grad: torch.Tensor, output: torch.Tensor, dim: int, dtype: torch.dtype) -> Any:
    if dim % grad.dim() not in shapes.parts(output)[1]:
        return NotImplemented
    return (output * (grad - (grad * output).sum(dim, keepdim=True))).to(dtype)


@rule("_log_softmax_backward_data")
def log_softmax_backward(shapes: Shapes, grad: torch.Tensor, output: torch.Tensor, dim: int, dtype: torch.dtype) -> Any:
    if dim % grad.dim() not in shapes.parts(output)[1]:
        return NotImplemented
    return (grad - output.exp() * grad.sum(dim, keepdim=True)).to(dtype)


@rule("mean")
def mean(
    shapes: Shapes, x: torch.Tensor, dims: Sequence[int] | None = None, keepdim: bool = False, **options: Any
) -> Any:
    named = [dim % x.dim() for dim in dims or range(x.dim())]
    if shapes.parts(x)[1].keys().isdisjoint(named):
        return NotImplemented
    count = functools.reduce(sizes.times, (size_of(shapes.extent_along(x, dim)) for dim in named), constant(1))
    dtype = options.get("dtype") or x.dtype
    return (x.sum(named, keepdim, dtype=torch.promote_types(dtype, torch.float32)) / shapes.tensor(count)).to(dtype)


@rule("native_layer_norm_backward")
def layer_norm_backward(shapes: Shapes, grad: torch.Tensor, x: torch.Tensor, shape: Sequence[int], *rest: Any) -> Any:
    """A row of zeros adds nothing to the gradients of the weights."""
    extents = shapes.parts(x)[1]
    if max(extents, default=x.dim()) >= x.dim() - len(shape):
        raise refusal(aten.native_layer_norm_backward.default)
    rows = tuple(range(x.dim() - len(shape))) + (None,) * len(shape)
    operands, along = aligned_operands(
        shapes, aten.native_layer_norm_backward.default, [x, grad, *rest[:2]], Dimensions([rows] * 4, [rows])
    )
    extents = {dim: along[dim] for dim in extents}
    x, grad, average, scale = (shapes.masked(own, extents, 0) for own in operands)
    dx, *others = aten.native_layer_norm_backward(grad, x, shape, average, scale, *rest[2:])
    return None if dx is None else shapes.wrapped(dx, extents), *others
