"""A tensor as rules see it: a view on a node's buffer, with torch's operators."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Protocol

import torch

from structeq.index.strided import Affine, Box, merge_contiguous
from structeq.ir.graph import contiguous_strides
from structeq.normalise import loops
from structeq.normalise.loops import Dims
from structeq.normalise.nest import MOVES, Nest, Region

Number = bool | int | float


class Factory(Protocol):
    """The builder, as a value needs it."""

    def constant(self, value: Number, dtype: torch.dtype, shape: Sequence[int] = ()) -> Value: ...
    def pointwise(self, op: str, operands: Sequence[Value], dtype: torch.dtype, attr: Any = None) -> Value: ...
    def reduce(self, op: str, operands: Sequence[Value], axes: Sequence[int], attr: Any = None) -> Value: ...
    def cast(self, value: Value, dtype: torch.dtype) -> Value: ...
    def copy(self, value: Value) -> Value: ...


@functools.lru_cache(maxsize=1 << 14)
def _shape_of(dims: Dims) -> tuple[int, ...]:
    return tuple(math.prod(size for size, _ in dim) for dim in dims)


@functools.lru_cache(maxsize=1 << 14)
def _reshaped(dims: Dims, shape: tuple[int, ...]) -> Dims | None:
    """None if that is no view."""
    own = loops.flattened(0, dims)
    positions, wanted = (
        Box(0, own.sizes, contiguous_strides(own.sizes)),
        loops.dims_of(shape, contiguous_strides(shape)),
    )
    found = None if 0 in shape else loops.readdress(0, wanted, positions, Affine(0, own.strides))
    return found.dims if isinstance(found, loops.View) else None


class Value:
    __slots__ = ("dims", "dtype", "factory", "node", "offset", "shape")

    def __init__(self, factory: Factory, node: Nest, offset: int, dims: Dims, dtype: torch.dtype) -> None:
        self.factory, self.node, self.offset, self.dims, self.dtype = factory, node, offset, dims, dtype
        self.shape = _shape_of(dims)

    @property
    def ndim(self) -> int:
        return len(self.dims)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def region(self) -> Region:
        return Region(self.node, loops.flattened(self.offset, self.dims))

    @property
    def number(self) -> Number | None:
        """The value of every element, if this is a constant."""
        return self.node.attr[1] if self.node.op == "const" else None

    @property
    def is_whole(self) -> bool:
        """Whether this is the node's entire buffer, in order."""
        return self.node.op != "iota" and self.region.box == self.node.box.canonical()

    def axis(self, dim: int) -> int:
        return dim % max(self.ndim, 1)

    def with_dims(self, dims: Sequence[loops.Dim], offset: int | None = None) -> Value:
        return Value(self.factory, self.node, self.offset if offset is None else offset, tuple(dims), self.dtype)

    # Views.

    def permute(self, order: Sequence[int]) -> Value:
        return self.with_dims([self.dims[axis] for axis in order])

    def transpose(self, first: int = -2, second: int = -1) -> Value:
        dims = list(self.dims)
        if dims:
            dims[first], dims[second] = dims[second], dims[first]
        return self.with_dims(dims)

    def movedim(self, source: int, destination: int) -> Value:
        dims = list(self.dims)
        dims.insert(destination % len(dims), dims.pop(source))
        return self.with_dims(dims)

    def unsqueeze(self, dim: int) -> Value:
        dim %= self.ndim + 1
        return self.with_dims((*self.dims[:dim], (), *self.dims[dim:]))

    def squeeze(self, axes: Sequence[int]) -> Value:
        dropped = {self.axis(axis) for axis in axes}
        return self.with_dims([dim for axis, dim in enumerate(self.dims) if dim or axis not in dropped])

    def expand(self, shape: Sequence[int]) -> Value:
        if tuple(shape) == self.shape:
            return self
        dims = ((),) * (len(shape) - self.ndim) + self.dims
        return self.with_dims([dim or (((size, 0),) if size != 1 else ()) for dim, size in zip(dims, shape)])

    def reshape(self, shape: Sequence[int]) -> Value:
        if (shape := tuple(shape)) == self.shape:
            return self
        if (dims := _reshaped(self.dims, shape)) is not None:
            return Value(self.factory, self.node, self.offset, dims, self.dtype).forwarded()
        return self.strided(shape, contiguous_strides(shape), 0)

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Value:
        dim = self.axis(dim)
        return self.reshape((*self.shape[:dim], *sizes, *self.shape[dim + 1 :]))

    def narrow(self, dim: int, start: int, length: int, step: int = 1) -> Value:
        dim = self.axis(dim)
        shape, strides = list(self.shape), list(contiguous_strides(self.shape))
        if length and len(self.dims[dim]) == 1:
            ((_, stride),) = self.dims[dim]
            dims = (*self.dims[:dim], merge_contiguous([(length, stride * step)]), *self.dims[dim + 1 :])
            return self.with_dims(dims, self.offset + start * stride).forwarded()
        offset = start * strides[dim]
        shape[dim], strides[dim] = length, strides[dim] * step
        return self.strided(shape, strides, offset)

    def select(self, dim: int, index: int) -> Value:
        return self.narrow(dim, index % self.shape[dim], 1).squeeze([dim])

    def flip(self, dim: int) -> Value:
        factors = self.dims[dim]
        dims = (*self.dims[:dim], tuple((size, -stride) for size, stride in factors), *self.dims[dim + 1 :])
        return self.with_dims(dims, self.offset + sum((size - 1) * stride for size, stride in factors))

    def strided(self, shape: Sequence[int], strides: Sequence[int], offset: int) -> Value:
        """`as_strided`, were this tensor contiguous."""
        if 0 in shape:
            return self.factory.constant(0, self.dtype, shape)
        own = self.region.box
        positions = Box(0, own.sizes, contiguous_strides(own.sizes))
        found = loops.readdress(offset, loops.dims_of(shape, strides), positions, Affine(own.offset, own.strides))
        if isinstance(found, loops.View):
            return self.with_dims(found.dims, found.offset).forwarded()
        return self.factory.copy(self).with_dims(loops.dims_of(shape, strides), offset)

    def forwarded(self) -> Value:
        """Read from the source, where all these elements were copied from one."""
        value = self
        while value.node.op in MOVES:
            for box, source in value.node.writes_near(loops.box_of(value.offset, value.dims)):
                if found := loops.readdress(value.offset, value.dims, box, Affine(source.offset, source.strides)):
                    break
            if not isinstance(found, loops.View):
                break
            value = Value(self.factory, source.node, found.offset, found.dims, self.dtype)
        return value

    # Arithmetic. A Python number takes the tensor's dtype.

    def to(self, dtype: torch.dtype) -> Value:
        return self if dtype == self.dtype else self.factory.cast(self, dtype)

    def widened(self) -> Value:
        """In the type that kernels compute in: float32 for the 16-bit floats."""
        return self.to(torch.float32) if self.dtype in (torch.float16, torch.bfloat16) else self

    def like(self, other: Value | Number) -> Value:
        return other if isinstance(other, Value) else self.factory.constant(other, self.dtype)

    def apply(self, op: str, *others: Value | Number) -> Value:
        operands = [self, *map(self.like, others)]
        dtype = functools.reduce(torch.promote_types, {operand.dtype for operand in operands})
        result = torch.bool if op in ("gt", "ge", "eq") else dtype
        return self.factory.pointwise(op, [operand.to(dtype) for operand in operands], result)

    def where(self, chosen: Value | Number, other: Value | Number) -> Value:
        model = chosen if isinstance(chosen, Value) else other
        assert isinstance(model, Value)
        first, second = model.like(chosen), model.like(other)
        dtype = torch.promote_types(first.dtype, second.dtype)
        return self.factory.pointwise("where", [self, first.to(dtype), second.to(dtype)], dtype)

    def sum(self, axes: Sequence[int], attr: str | None = None) -> Value:
        """Like the other reductions, this keeps the reduced dimensions, with size 1."""
        return self.factory.reduce("sum", [self], axes, attr)

    def mean(self, axes: Sequence[int]) -> Value:
        return self.sum(axes) / math.prod(self.shape[axis] for axis in axes)

    def max(self, axes: Sequence[int]) -> Value:
        return self.factory.reduce("max", [self], axes)

    def any(self, axes: Sequence[int], attr: str | None = None) -> Value:
        return self.factory.reduce("any", [self], axes, attr)

    def contract(self, other: Value, axes: Sequence[int]) -> Value:
        return self.factory.reduce("contract", [self, other], axes)

    def __matmul__(self, other: Value) -> Value:
        return self.unsqueeze(-1).contract(other.unsqueeze(-3), [-2]).squeeze([-2])

    def equals(self, other: Value | Number) -> Value:
        return self.apply("eq", other)

    def __add__(self, other: Value | Number) -> Value:
        return self.apply("or" if self.dtype == self.like(other).dtype == torch.bool else "add", other)

    def __mul__(self, other: Value | Number) -> Value:
        return self.apply("and" if self.dtype == self.like(other).dtype == torch.bool else "mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Value:
        return self.apply("neg")

    def __sub__(self, other: Value | Number) -> Value:
        other = self.like(other)
        return self + -other.to(torch.promote_types(self.dtype, other.dtype))

    def __rsub__(self, other: Number) -> Value:
        return self.like(other) - self

    def __truediv__(self, other: Value | Number) -> Value:
        return self.apply("div", other)

    def __rtruediv__(self, other: Number) -> Value:
        return self.like(other) / self

    def __gt__(self, other: Value | Number) -> Value:
        return self.apply("gt", other)

    def __ge__(self, other: Value | Number) -> Value:
        return self.apply("ge", other)

    def __lt__(self, other: Value | Number) -> Value:
        return self.like(other) > self

    def __le__(self, other: Value | Number) -> Value:
        return self.like(other) >= self

    def __and__(self, other: Value) -> Value:
        return self.apply("and", other)

    def __or__(self, other: Value) -> Value:
        return self.apply("or", other)

    def __invert__(self) -> Value:
        return self.apply("not")
