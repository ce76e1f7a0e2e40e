"""Ops whose kernels for the CPU take too few dtypes or layouts to evaluate a graph, or to stand in for a GPU's."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch

aten = torch.ops.aten


def _grouped_mm(left: Any, right: Any, offsets: Any = None, *rest: Any) -> Any:
    """Rows that lie in no group are uninitialised."""
    if offsets is None:
        return left @ right
    groups = list(itertools.starmap(slice, itertools.pairwise([0, *offsets.tolist()])))
    if left.dim() == right.dim():
        return torch.stack([left[:, group] @ right[group] for group in groups])
    if left.dim() == 3:
        return _grouped_mm(right.T, left.mT, offsets).T.contiguous()
    result = left.new_full((len(left), right.shape[-1]), torch.nan)
    for group, weight in zip(groups, right, strict=True):
        result[group] = left[group] @ weight
    return result


def _histc(x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.histc(x if x.is_floating_point() else x.double(), *args, **kwargs).to(x.dtype)


PORTABLE: dict[Any, Callable[..., Any]] = {aten._grouped_mm.default: _grouped_mm, aten.histc.default: _histc}
