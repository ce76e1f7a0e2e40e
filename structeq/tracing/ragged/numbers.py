"""What torch's `SymInt`, `SymBool` and `SymFloat` wrap. torch calls these methods by name, from C++ and from Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch

from structeq.ir.graph import Node
from structeq.ir.integers.ranges import truth_of
from structeq.programs.traced_number import NO_VALUE
from structeq.runtime import private
from structeq.tracing.ragged import sizes
from structeq.tracing.ragged.sizes import Size, Sizes

aten = torch.ops.aten

SYMBOLIC = (torch.SymInt, torch.SymBool, torch.SymFloat)


class Host(Protocol):
    sizes: Sizes

    def decide(self, condition: Node) -> bool: ...

    def presume(self, condition: Node) -> None: ...

    def value_of(self, node: Node) -> Any: ...


class _Number:
    known: Any = None  # its value, if it has but one

    def __init__(self, host: Host) -> None:
        self._host = host

    @property
    def node(self) -> Node:
        raise NotImplementedError

    def is_int(self) -> bool:
        return isinstance(self, Integer)

    def is_bool(self) -> bool:
        return isinstance(self, Truth)

    def is_float(self) -> bool:
        return isinstance(self, Real)

    def is_nested_int(self) -> bool:
        return False

    def is_constant(self) -> bool:
        return self.known is not None

    has_hint = is_constant

    def is_symbolic(self) -> bool:
        return self.known is None

    def maybe_as_int(self) -> Any:
        return self.known

    def _value(self, *place: Any) -> Any:
        return self._host.value_of(self.node) if self.known is None else self.known

    guard_int = int_ = guard_float = _value

    def wrap_int(self, value: int) -> Integer:
        return Integer(self._host, sizes.constant(value))

    def wrap_bool(self, value: bool) -> Truth:
        return Truth(self._host, value, lambda: self._apply(aten.full.default, [], value, dtype=torch.bool))

    def wrap_float(self, value: float) -> Real:
        return Real(self._host, lambda: self._apply(aten.full.default, [], value, dtype=torch.float32), value)

    def clone(self) -> _Number:
        return self

    pos = clone

    def _apply(self, op: Any, *operands: Any, **options: Any) -> Node:
        nodes = (operand.node if isinstance(operand, _Number) else operand for operand in operands)
        return self._host.sizes.apply(op, *nodes, **options)

    def _real(self, op: Any, *others: _Number) -> Real:
        return Real(
            self._host, lambda: self._apply(op, *(own.sym_float() for own in (self, *others)), dtype=torch.float32)
        )

    def sym_float(self) -> Real:
        if self.known is not None:
            return self.wrap_float(float(self.known))
        return Real(self._host, lambda: self._apply(aten._to_copy.default, self, dtype=torch.float32))

    def truediv(self, other: _Number) -> Real:
        if other.known == 0 or (other.known is None and other._compared("eq", self.wrap_int(0)).bool_()):
            raise ZeroDivisionError("division by zero")
        return self._real(aten.div.Tensor, other)

    int_truediv = float_truediv = truediv

    def _compared(self, name: str, other: _Number) -> Truth:
        return Truth(self._host, None, lambda: self._apply(getattr(aten, name).Tensor, self, other, dtype=torch.bool))

    def _graph_repr(self) -> str:
        return f"<a number {NO_VALUE}>" if self.known is None else repr(self.known)

    __str__ = __repr__ = _graph_repr


setattr(_Number, "str", _Number._graph_repr)  # noqa: B010
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(_Number, _name, lambda self, other, name=_name: self._compared(name, other))


class Integer(_Number):
    def __init__(self, host: Host, size: Size) -> None:
        self._host, self.size, self.known = host, size, sizes.as_a_number(size)

    @property
    def node(self) -> Node:
        return self._host.sizes.node_of(self.size)

    def _of(self, size: Size) -> Integer:
        return Integer(self._host, size)

    def add(self, other: Integer) -> Integer:
        return self._of(sizes.plus(self.size, other.size))

    def sub(self, other: Integer) -> Integer:
        return self._of(sizes.minus(self.size, other.size))

    def mul(self, other: Integer) -> Integer:
        return self._of(sizes.times(self.size, other.size))

    def neg(self) -> Integer:
        return self._of(sizes.minus(sizes.ZERO, self.size))

    def sym_min(self, other: Integer) -> Integer:
        return self._of(self._host.sizes.smaller(self.size, other.size))

    def sym_max(self, other: Integer) -> Integer:
        return self._of(self._host.sizes.larger(self.size, other.size))

    def abs(self) -> Integer:
        return self.sym_max(self.neg())

    def floordiv(self, other: Integer) -> Integer:
        if other.known == 0 or (other.known is None and other._compared("eq", self.wrap_int(0)).bool_()):
            raise ZeroDivisionError("integer division or modulo by zero")
        quotient = sizes.exact_quotient(self.size, other.size)
        if quotient is None:
            quotient = self._host.sizes.of(self._apply(aten.floor_divide.default, self, other))
        return self._of(quotient)

    int_floordiv = floordiv

    def mod(self, other: Integer) -> Integer:
        return self.sub(self.floordiv(other).mul(other))

    def pow_by_natural(self, exponent: Integer) -> Integer:
        return functools.reduce(Integer.mul, [self] * exponent.int_(), self.wrap_int(1))

    def _compared(self, name: str, other: _Number) -> Truth:
        assert isinstance(other, Integer)
        always, sometimes = truth_of(name, *self._host.sizes.range_of(sizes.minus(self.size, other.size)))
        return self.wrap_bool(bool(always)) if always == sometimes else super()._compared(name, other)

    # For each layout, C++ asks the first of a tensor's sizes that is no number.

    def is_contiguous(self, shape: Sequence[Integer], strides: Sequence[Integer]) -> Truth:
        return self.wrap_bool(is_dense_in_order([*zip(shape, strides)]))

    def is_non_overlapping_and_dense(self, shape: Sequence[Integer], strides: Sequence[Integer]) -> Truth:
        def place(axis: tuple[Integer, Integer]) -> tuple[int, int]:
            return max(((len(atoms), abs(factor)) for atoms, factor in axis[1].size), default=(0, 0))

        return self.wrap_bool(is_dense_in_order(sorted(zip(shape, strides), key=place, reverse=True)))

    def is_channels_last_contiguous_2d(self, *layout: Any) -> Truth:
        return self.wrap_bool(False)

    is_channels_last_contiguous_3d = is_channels_last_contiguous_2d
    is_channels_last_strides_2d = is_channels_last_strides_3d = is_channels_last_contiguous_2d


def is_dense_in_order(axes: Sequence[tuple[Integer, Integer]]) -> bool:
    expected = sizes.constant(1)
    for size, stride in reversed(axes):
        if size.known != 1 and stride.size != expected:
            return False
        expected = sizes.times(expected, size.size)
    return True


class Truth(_Number):
    def __init__(self, host: Host, known: bool | None, make: Callable[[], Node]) -> None:
        self._host, self.known, self._make = host, known, functools.cache(make)

    @property
    def node(self) -> Node:
        return self._make()

    def maybe_as_int(self) -> None:
        return None

    def bool_(self) -> bool:
        """A branch on data."""
        return self._host.decide(self.node) if self.known is None else bool(self.known)

    def guard_bool(self, *place: Any) -> bool:
        return self.known is True if private.is_in_a_products_backward() else self.bool_()

    # With these, torch asks whether it may take a short cut.

    def guard_or_false(self, *place: Any) -> bool:
        return self.known is True

    statically_known_true = guard_or_false

    def guard_or_true(self, *place: Any) -> bool:
        return self.known is not False

    guard_size_oblivious = guard_bool

    def expect_true(self, *place: Any) -> bool:
        """torch's checks rule out more than its kernels do, such as a size of 1 that is broadcast."""
        if self.known is None:
            self._host.presume(self.node)
        return self.known is not False

    def sym_not(self) -> Truth:
        known = None if self.known is None else not self.known
        return Truth(self._host, known, lambda: self._apply(aten.logical_not.default, self, dtype=torch.bool))

    def _joined(self, other: Truth, op: Any, decisive: bool) -> Truth:
        for first, second in ((self, other), (other, self)):
            if first.known is not None:
                return first if first.known == decisive else second
        return Truth(self._host, None, lambda: self._apply(op, self, other, dtype=torch.bool))

    def sym_and(self, other: Truth) -> Truth:
        return self._joined(other, aten.logical_and.default, decisive=False)

    def sym_or(self, other: Truth) -> Truth:
        return self._joined(other, aten.logical_or.default, decisive=True)

    and_, or_ = sym_and, sym_or

    def sym_ite(self, chosen: Any, other: Any) -> Any:
        if self.known is not None or not isinstance(chosen, Integer):
            return chosen if self.bool_() else other
        return Integer(self._host, self._host.sizes.of(self._apply(aten.where.self, self, chosen, other)))


class Real(_Number):
    def __init__(self, host: Host, make: Callable[[], Node], known: float | None = None) -> None:
        self._host, self.known, self._make = host, known, functools.cache(make)

    @property
    def node(self) -> Node:
        return self._make()

    def maybe_as_int(self) -> None:
        return None

    def sym_float(self) -> Real:
        return self

    def _whole(self, op: Any) -> Integer:
        return Integer(self._host, self._host.sizes.of(self._apply(aten._to_copy.default, self._real(op))))


for _name, _op in {"add": aten.add.Tensor, "sub": aten.sub.Tensor, "mul": aten.mul.Tensor}.items():
    setattr(Real, _name, lambda self, other, op=_op: self._real(op, other))
for _name, _op in {"neg": aten.neg.default, "abs": aten.abs.default, "sym_sqrt": aten.sqrt.default}.items():
    setattr(Real, _name, lambda self, op=_op: self._real(op))
for _name, _op in {"ceil": aten.ceil.default, "floor": aten.floor.default, "trunc": aten.trunc.default}.items():
    setattr(Real, _name, lambda self, op=_op: self._whole(op))
