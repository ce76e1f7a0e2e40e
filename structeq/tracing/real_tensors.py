"""The tensors with data that a traced program reaches. Each is a table. Writes are recorded, and never reach it."""

from __future__ import annotations

from collections.abc import Callable

import torch

from structeq.errors import CaptureError
from structeq.ir.graph import Meta, Node, Table
from structeq.runtime import private
from structeq.runtime.moving import CPU
from structeq.tracing.memory import Emit, Memory, Window, fills

MAX_COPIED = 1 << 22  # elements, for a real tensor that might change behind our back


class RealTensors:
    def __init__(self, emit: Emit, on_meeting_a_gpu: Callable[[], None]) -> None:
        self._emit, self._on_meeting_a_gpu = emit, on_meeting_a_gpu
        self.gradients: list[tuple[torch.Tensor, torch.Tensor | None]] = []  # each leaf, and the gradient that it had
        self._windows: dict[int, tuple[torch.Tensor, Window]] = {}
        self._memories: dict[int, Memory] = {}

    def window(self, tensor: torch.Tensor) -> Window:
        if id(tensor) not in self._windows:
            self._windows[id(tensor)] = tensor, self._lift(tensor)
        return self._windows[id(tensor)][1]

    def written_value(self, tensor: torch.Tensor) -> Node | None:
        memory = self._memories.get(private.storage_identity(tensor)) if tensor.layout == torch.strided else None
        return memory.node if memory and memory.version else None

    @property
    def are_written(self) -> bool:
        return any(memory.version for memory in self._memories.values())

    def forget(self) -> None:
        for tensor, gradient in self.gradients:
            tensor.grad = gradient
        self.gradients, self._windows, self._memories = [], {}, {}

    def _lift(self, tensor: torch.Tensor) -> Window:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise CaptureError("sparse, nested and quantized tensors cannot be captured")
        if tensor.is_cuda:
            self._on_meeting_a_gpu()
        with private.outside_modes():
            if tensor.requires_grad and tensor.is_leaf:
                self.gradients.append((tensor, tensor.grad))
                tensor.grad = None
            meta, storage = Meta.of(tensor), private.storage_identity(tensor)
            memory = self._memories.get(storage)
            if memory is None or memory.layout.dtype != meta.dtype:
                size = tensor.untyped_storage().nbytes() // tensor.element_size()
                whole = tensor.detach() if fills(meta, size) else tensor.detach().as_strided([size], [1], 0)
                table = Table(whole if whole.is_meta else whole.to(CPU, copy=size <= MAX_COPIED))
                node = self._emit(table, (), {}, Meta.of(whole))
                memory = self._memories[storage] = Memory(node, node.meta)
        return Window(memory, meta, None)
