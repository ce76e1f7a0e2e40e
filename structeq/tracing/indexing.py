"""Python's indexing, where an index or the end of a slice comes from data. torch would ask for its number."""

from __future__ import annotations

from typing import Any

import torch


def get_item(x: torch.Tensor, index: Any) -> torch.Tensor:
    index = _with_python_integers(index)
    entries = index if type(index) is tuple else (index,)
    place = next((place for place, entry in enumerate(entries) if issubclass(type(entry), torch.SymInt)), None)
    if place is None or not all(entry is None or isinstance(entry, int | slice | torch.SymInt) for entry in entries):
        return torch.Tensor.__getitem__(x, index)
    before = entries[:place]
    return x.select(sum(entry is not None for entry in before), entries[place])[(*before, *entries[place + 1 :])]


def set_item(x: torch.Tensor, index: Any, value: Any) -> None:
    torch.Tensor.__setitem__(x, _with_python_integers(index), value)


def _with_python_integers(index: Any) -> Any:
    if type(index) is tuple:
        return tuple(map(_with_python_integers, index))
    if type(index) is slice:
        return slice(_with_python_integers(index.start), _with_python_integers(index.stop), index.step)
    is_traced = isinstance(index, torch.Tensor) and type(index) is not torch.Tensor  # one under `vmap` is not
    return index.item() if is_traced and index.dtype in (torch.int32, torch.int64) and not index.dim() else index
