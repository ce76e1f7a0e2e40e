"""Freeing a tensor's storage by hand, and allocating it again, as FSDP does. It is uninitialised afterwards."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from structeq.errors import CaptureError, Fault
from structeq.ir.graph import Meta, Node
from structeq.tracing.memory import Memory, Window
from structeq.tracing.symbolic import Symbolic

if TYPE_CHECKING:
    from structeq.tracing.recorder import Recorder


class Storages:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.freed: set[Node] = set()  # the contents of memories that have no bytes

    def of(self, tensor: Symbolic, storage: torch.UntypedStorage) -> torch.UntypedStorage:
        """Each view has a storage of its own from torch, which is made to answer for the memory that they share."""
        window, addresses = tensor.window, self._recorder.addresses
        start = Window(window.memory, window.meta._replace(offset=0), None)
        methods: dict[str, Any] = dict.fromkeys(("size", "nbytes"), lambda: self._bytes_in(window.memory))
        methods["resize_"] = lambda size: self._resize(window.memory, size)
        methods["data_ptr"] = lambda: self._bytes_in(window.memory) and addresses.of(tensor, start, False)
        vars(storage).update(methods)
        return storage

    def _bytes_in(self, memory: Memory) -> int:
        return 0 if memory.node in self.freed else memory.size * memory.layout.dtype.itemsize

    def _resize(self, memory: Memory, size: int) -> None:
        recorder, whole = self._recorder, Meta.contiguous([memory.size], memory.layout.dtype)
        if size == self._bytes_in(memory):
            return
        if size not in (0, whole.numel * whole.dtype.itemsize):
            raise recorder.refuse(CaptureError("a storage is resized, other than to free it or to allocate it again"))
        recorder.check_claims(Symbolic.over(Window(memory, whole, None)), writes=True)
        memory.write(whole, recorder.blank(whole), recorder.emit)
        if not size:
            self.freed.add(memory.node)

    def check_a_write(self, memory: Memory) -> None:
        if memory.node in self.freed:
            problem = "it writes to a tensor whose storage has been freed"
            raise self._recorder.refuse(Fault(problem, self._recorder.provenance.site()))
