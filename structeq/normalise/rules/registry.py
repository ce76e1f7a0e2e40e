"""The table of rules."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from structeq.normalise.builder import Builder
from structeq.normalise.value import Number, Value
from structeq.runtime import private

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[private.Op, Callable[..., Any]] = {}


class NoRule(Exception):
    """The rule does not cover these arguments, so the op stays uninterpreted.

    A rule may also return the class itself, in place of one of several results.
    """


class Context(NamedTuple):
    """A rule's first argument. The others are the op's. Its results are reshaped and rounded to fit `meta`."""

    builder: Builder
    meta: Any

    @property
    def dtype(self) -> torch.dtype:
        dtype: torch.dtype = self.meta.dtype
        return dtype

    @property
    def shape(self) -> tuple[int, ...]:
        shape: tuple[int, ...] = self.meta.shape
        return shape

    def operand(self, value: Value | Number, dtype: torch.dtype | None = None) -> Value:
        """A tensor or a Python number, in the result's dtype or the given one."""
        dtype = dtype or self.dtype
        if isinstance(value, complex):
            raise NoRule
        return value.to(dtype) if isinstance(value, Value) else self.builder.constant(value, dtype)

    def full(self, shape: Sequence[int], number: Number, dtype: torch.dtype) -> Value:
        """A number as it is stored in a tensor, which rounds it."""
        if isinstance(number, complex):
            raise NoRule
        if dtype.is_floating_point and dtype.itemsize < 4:
            return self.builder.constant(number, torch.float32, shape).to(dtype)
        return self.builder.constant(number, dtype, shape)


def overloads(names: str) -> list[private.Op]:
    """Ops from names such as `sum.dim_IntList`, `neg` or `prims::neg`. Those that this torch lacks are left out."""
    found = []
    for name in names.split():
        namespace, _, name = name.rpartition("::")
        packet, _, overload = name.partition(".")
        op = getattr(getattr(getattr(torch.ops, namespace or "aten"), packet, None), overload or "default", None)
        found += [op] if op is not None else []
    return found


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(overloads(names), function))
        return function

    return register


def all_axes(value: Value, dims: Sequence[int] | int | None) -> list[int]:
    """The axes that a reduction's `dim` argument names: none means all."""
    if isinstance(dims, int):
        dims = [dims]
    return [value.axis(dim) for dim in dims] if dims and value.ndim else list(range(value.ndim))
