"""The arguments of a call as Helion's compiler takes them: with plain tensors, which nobody reads or writes."""

from __future__ import annotations

import copy
import dataclasses
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch

from structeq.gpu.answers import CUDA
from structeq.ir.graph import Meta
from structeq.runtime import private


def own_memory(tensor: torch.Tensor) -> Hashable:
    return id(tensor)


def storage_of(tensor: torch.Tensor) -> Hashable:
    return tensor.untyped_storage().data_ptr()


class StandIns:
    """Tensors keep their layout, and those that share memory still do."""

    def __init__(
        self, memory_of: Callable[[torch.Tensor], Hashable] = own_memory, other: Callable[[Any], Any] | None = None
    ) -> None:
        """`other` gives the stand-in for a value that is neither a tensor nor holds one."""
        self._memory_of, self._other = memory_of, other
        self._made: dict[int, tuple[Any, Any]] = {}
        self._storages: dict[Hashable, torch.UntypedStorage] = {}

    def of(self, value: Any) -> Any:
        if id(value) not in self._made:
            self._made[id(value)] = value, value  # for a function that closes over itself
            self._made[id(value)] = value, self._make(value)
        return self._made[id(value)][1]

    def _make(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, torch.device):
            return CUDA
        if isinstance(value, tuple | list):
            return getattr(type(value), "_make", type(value))(map(self.of, value))
        if type(value) is dict:
            return {key: self.of(item) for key, item in value.items()}
        if isinstance(value, types.FunctionType) and value.__closure__:
            return self._function(value)
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            twin = copy.copy(value)
            for field in dataclasses.fields(value):
                object.__setattr__(twin, field.name, self.of(getattr(value, field.name)))
            return twin
        return self._other(value) if self._other else value

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        meta = Meta.of(tensor)
        with private.outside_modes():
            storage = self._storages.setdefault(self._memory_of(tensor), torch.UntypedStorage())
            if storage.nbytes() < (size := meta.span * meta.dtype.itemsize):
                storage.resize_(0)  # so that nothing is copied, and no page is ever touched
                storage.resize_(size)
            plain = torch.empty(0, dtype=meta.dtype).set_(storage, meta.offset, meta.shape, meta.strides)
        vars(plain).update({name: mark for name, mark in vars(tensor).items() if name.startswith("_dynamo_")})
        return plain

    def _function(self, function: types.FunctionType) -> types.FunctionType:
        cells = tuple(types.CellType(self.of(cell.cell_contents)) for cell in function.__closure__ or ())
        twin = types.FunctionType(
            function.__code__, function.__globals__, function.__name__, function.__defaults__, cells
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        vars(twin).update(vars(function))
        return twin
