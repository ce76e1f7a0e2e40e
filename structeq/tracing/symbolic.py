"""The tensor that programs see while they are traced."""

from __future__ import annotations

import sys
from typing import Any

import torch

from structeq.errors import CaptureError
from structeq.ir.evaluate import constant_value
from structeq.ir.graph import Meta, Node
from structeq.programs.traced_number import NO_VALUE
from structeq.runtime import private
from structeq.runtime.source import Site, is_users
from structeq.tracing.indexing import get_item, set_item
from structeq.tracing.memory import Window


class Symbolic(torch.Tensor):
    """Sizes, strides and a window on symbolic memory, but no data."""

    window: Window
    __torch_function__ = private.no_torch_function

    @staticmethod
    def over(window: Window) -> Symbolic:
        meta = window.meta
        tensor: Symbolic = private.wrapper_tensor(Symbolic, meta.shape, meta.strides, meta.offset, meta.dtype)
        tensor.window = window
        return tensor

    @property
    def real_type(self) -> type:
        """What it would be in a real run."""
        return torch.nn.Parameter if getattr(self, "_is_param", False) else torch.Tensor

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.real_type if is_users(sys._getframe(1).f_code.co_filename) else Symbolic

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only after tracing, by a tensor that a cache kept. A constant one can still be computed."""
        args, kwargs = private.tree_map(escaped_value, (args, kwargs or {}))
        return op(*args, **kwargs)

    __getitem__, __setitem__ = get_item, set_item

    def __repr__(self) -> str:  # type: ignore[override]
        return f"<a {self.window.meta} {NO_VALUE}>"

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise CaptureError("a tensor is pickled, which a graph cannot follow")

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if id(self) not in memo:
            copy = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
            vars(copy).update({name: value for name, value in vars(self).items() if name != "window"})
        copied: torch.Tensor = memo[id(self)]
        return copied


Symbolic.__name__ = "Tensor"  # in the messages of the errors that a program raises


def escaped_value(value: Any) -> Any:
    if not isinstance(value, Symbolic):
        return value

    def emit(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], meta: Meta) -> Node:
        return Node(op, args, kwargs, meta, Site())

    node = value.window.read(emit)
    if node.varies:
        raise CaptureError("a tensor from an earlier trace was kept in a cache and used again")
    return constant_value(node)
