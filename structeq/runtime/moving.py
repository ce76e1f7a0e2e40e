"""Moving a caller's own tensors to another device for a while."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch

from structeq.runtime import private

CPU = torch.device("cpu")


@contextmanager
def moved(tensors: Iterable[torch.Tensor], device: torch.device = CPU) -> Iterator[None]:
    """Each tensor keeps its identity and its strides, and those that share memory still do. Gradients are set aside."""
    strangers = {id(t): t for t in tensors if t.device.type not in (device.type, "meta") and t.layout == torch.strided}
    saved = [(tensor, tensor.data, tensor.grad if tensor.is_leaf else None) for tensor in strangers.values()]
    copies: dict[int, torch.Tensor] = {}
    try:
        with private.outside_modes():
            for tensor, data, _ in saved:
                if (identity := private.storage_identity(data)) not in copies:
                    copies[identity] = data.new_empty(0, dtype=torch.uint8).set_(data.untyped_storage()).to(device)
                copy = torch.empty(0, dtype=data.dtype, device=device)
                copy.set_(copies[identity].untyped_storage(), data.storage_offset(), data.shape, data.stride())
                tensor.grad, tensor.data = None, copy
        yield
    finally:
        for tensor, data, gradient in saved:
            tensor.grad, tensor.data = None, data
            tensor.grad = gradient
