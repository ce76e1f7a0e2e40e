"""The tensor that programs see while they are traced."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from structeq.core import private
from structeq.core.evaluate import constant_value
from structeq.core.graph import Meta, Node
from structeq.core.source import Site
from structeq.errors import CaptureError
from structeq.tracing.memory import Window


class Observer(Protocol):
    """The recorder, as the methods that bypass the dispatcher need it."""

    def value_of(self, tensor: torch.Tensor, use: str) -> torch.Tensor: ...
    def refuse(self, error: CaptureError) -> CaptureError: ...
    def rebind(self, tensor: torch.Tensor, source: torch.Tensor) -> None: ...
    def python_scalar(self, tensor: torch.Tensor) -> Any: ...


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

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """Reached only after tracing, by a tensor that a cache kept. A constant one can still be computed."""
        args, kwargs = private.tree_map(_escaped_value, (args, kwargs or {}))
        return op(*args, **kwargs)

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return f"tensor({self.window.meta})"

    def __format__(self, format_spec: str) -> str:
        return repr(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if id(self) not in memo:
            copy = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
            vars(copy).update({name: value for name, value in vars(self).items() if name != "window"})
        copied: torch.Tensor = memo[id(self)]
        return copied


def _escaped_value(value: Any) -> Any:
    if not isinstance(value, Symbolic):
        return value

    def emit(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], meta: Meta) -> Node:
        return Node(op, args, kwargs, meta, Site())

    node = value.window.read(emit)
    if node.varies:
        raise CaptureError("a tensor from an earlier trace was kept in a cache and used again")
    return constant_value(node)


_RAW_MEMORY_FIX = "register a plain PyTorch version of the kernel with @structeq.reference_for"


@contextmanager
def observed_tensors(recorder: Observer) -> Iterator[None]:
    """Route to the recorder the tensor methods that reach data without the dispatcher."""
    base = torch.Tensor.__base__

    def is_watched() -> bool:
        return recorder in private.active_modes()

    def tolist(self: torch.Tensor) -> Any:
        return recorder.value_of(self, "Tensor.tolist()").tolist() if is_watched() else _real(self, "tolist")()

    def item(self: torch.Tensor) -> Any:
        return recorder.python_scalar(self) if is_watched() else _real(self, "item")()

    def numpy(self: torch.Tensor, *, force: bool = False) -> Any:
        if not is_watched():
            return _real(self, "numpy")(force=force)
        value = recorder.value_of(self, "Tensor.numpy()")
        with private.outside_modes():
            array = value.numpy(force=True)
        array.flags.writeable = False  # a write to this copy would be lost
        return array

    def data_ptr(self: torch.Tensor) -> Any:
        if not is_watched():
            return _real(self, "data_ptr")()
        message = "Tensor.data_ptr() hands memory to a kernel that capture cannot see"
        raise recorder.refuse(CaptureError(message, fix=_RAW_MEMORY_FIX))

    def set_data(self: torch.Tensor, source: torch.Tensor) -> None:
        recorder.rebind(self, source) if is_watched() else private.set_data(self, source)

    def _real(tensor: torch.Tensor, method: str) -> Any:
        return getattr(base, method).__get__(_escaped_value(tensor))

    overrides = {"tolist": tolist, "item": item, "numpy": numpy, "data_ptr": data_ptr}
    overrides["data"] = property(vars(base)["data"].__get__, set_data)  # type: ignore[assignment]
    outer = {name: vars(torch.Tensor)[name] for name in overrides if name in vars(torch.Tensor)}
    for name, override in overrides.items():
        setattr(torch.Tensor, name, override)
    try:
        yield
    finally:
        for name in overrides:
            setattr(torch.Tensor, name, outer[name]) if name in outer else delattr(torch.Tensor, name)
