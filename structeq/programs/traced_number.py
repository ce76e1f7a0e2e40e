"""What `Tensor.item()` returns while a program is traced: a Python number whose value depends on data."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from structeq.ir.intervals import ANY, Interval
from structeq.ir.primitives import PRIMITIVES, TRUNCATIONS
from structeq.runtime import private

sized: list[Callable[[torch.Tensor], Callable[[], Any]]] = []
"""While a program is traced: what gives the inside of a `SymInt` for a scalar, once it is asked for."""

NO_VALUE = "that depends on data"
"""What stands in a string where the digits would."""


class Scalar:
    """Arithmetic on it is recorded, and `bool` of it is a branch. Asking for the number itself is refused.

    It is no subclass of float, because C code would then read a value that it does not have.
    """

    def __new__(cls, tensor: torch.Tensor) -> Scalar:
        return object.__new__(Scalar if tensor.is_floating_point() or tensor.dtype == torch.bool else _Integer)

    def __init__(self, tensor: torch.Tensor) -> None:
        if tensor.dtype not in (torch.bool, torch.float64):
            tensor = tensor.to(torch.float32 if tensor.is_floating_point() else torch.int64)
        self.tensor = tensor.detach().reshape(()).clone()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance(value, float)`."""
        if self.tensor.is_floating_point():
            return float
        return bool if self.tensor.dtype == torch.bool else int

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)

    def __int__(self) -> int:
        return int(self.tensor)

    __index__ = __hash__ = __int__

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def __repr__(self) -> str:
        return f"<a number {NO_VALUE}>"

    def __neg__(self) -> Scalar:
        return Scalar(-_number(self))

    def __abs__(self) -> Scalar:
        return Scalar(_number(self).abs())

    def __round__(self, digits: int | None = None) -> Scalar:
        value = _number(self)
        return Scalar(value.round().long() if digits is None else value.round(decimals=digits))

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs, name = list(args), dict(kwargs or {}), getattr(function, "__name__", "").rstrip("_")
        for key, position in (("alpha", 1), ("value", 1)):  # ops take these as numbers only
            if isinstance(kwargs.get(key), Scalar) and name in ("add", "sub", "addcmul", "addcdiv"):
                args[position] = args[position] * kwargs.pop(key)
        if name in ("full", "full_like", "new_full") and isinstance(args[-1], Scalar):
            example = args[-1].tensor.new_zeros(()).item()
            return function(*args[:-1], example, **kwargs).add_(args[-1])
        tensors = [leaf for leaf in private.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]

        def as_tensor(leaf: Any) -> Any:
            if name in ("clamp", "clip") and type(leaf) in (int, float):
                return torch.tensor(leaf)
            if not isinstance(leaf, Scalar):
                return leaf
            # Like a Python number, it must not widen a 0-d tensor.
            peers = [
                t for t in tensors if t.is_floating_point() == leaf.tensor.is_floating_point() and t.dtype != torch.bool
            ]
            return leaf.tensor.to(peers[-1].dtype) if peers and not any(t.dim() for t in peers) else leaf.tensor

        return function(*private.tree_map(as_tensor, args), **private.tree_map(as_tensor, kwargs))


class _Integer(Scalar, torch.SymInt):
    """torch takes it as a size, too. With a `__torch_function__`, it could not lead a list of sizes."""

    __torch_function__ = private.no_torch_function

    def __init__(self, tensor: torch.Tensor) -> None:
        super().__init__(tensor)
        self._inside = sized[-1](self.tensor)

    @functools.cached_property
    def node(self) -> Any:
        return self._inside()


def as_a_scalar(value: Any) -> Any:
    """For a size from data. Anything else is kept."""
    is_a_size: bool = type(value) is torch.SymInt
    return Scalar(torch.scalar_tensor(value, dtype=torch.int64)) if is_a_size else value


def _number(value: Any) -> Any:
    """In Python's arithmetic, `True + True` is 2."""
    if not isinstance(value, Scalar):
        return int(value) if isinstance(value, bool) else value
    return value.tensor.long() if value.tensor.dtype == torch.bool else value.tensor


def _binary(function: Callable[[Any, Any], Any], is_reflected: bool) -> Callable[[Scalar, Any], Any]:
    def method(self: Scalar, other: Any) -> Any:
        other = as_a_scalar(other)
        if not isinstance(other, Scalar | int | float):
            return NotImplemented
        left, right = (_number(other), _number(self)) if is_reflected else (_number(self), _number(other))
        if function in (operator.truediv, operator.floordiv, operator.mod) and not right:
            raise ZeroDivisionError("division by zero")
        return Scalar(function(left, right))

    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(Scalar, f"__{_name}__", _binary(getattr(operator, _name), is_reflected=False))
    setattr(Scalar, f"__r{_name}__", _binary(getattr(operator, _name), is_reflected=True))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Scalar, f"__{_name}__", _binary(getattr(operator, _name), is_reflected=False))


def _math_function(name: str, on_tensors: Callable[..., torch.Tensor], domain: Interval = ANY) -> Callable[..., Any]:
    original = getattr(math, name)

    def function(*args: Any) -> Any:
        if len(args) != 1 or not isinstance(args[0], Scalar):
            return original(*args)
        value = _number(args[0])
        if _lies_outside(value, domain):
            raise ValueError("math domain error")
        return Scalar(on_tensors(value).long() if name in TRUNCATIONS else on_tensors(value))

    return function


def _lies_outside(value: Any, domain: Interval) -> bool:
    """Each comparison is a branch of the program, so none is made with an infinite end."""
    low, high = domain.ends
    if low > -math.inf and (value <= low if domain.open_low else value < low):
        return True
    return high < math.inf and bool(value >= high if domain.open_high else value > high)


MATH_FUNCTIONS = {
    **{
        name: _math_function(name, primitive.function, primitive.domain)
        for name, primitive in PRIMITIVES.items()
        if primitive.domain is not None and hasattr(math, name)
    },
    **{name: _math_function(name, getattr(torch, name)) for name in ("isfinite", "isnan", "isinf")},
    "fabs": _math_function("fabs", torch.abs),
}
"""Stand-ins for those of `math`, which take a `Scalar` too."""
