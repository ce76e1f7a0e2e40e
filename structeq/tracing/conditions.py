"""Conditions on data that torch's kernels check, and that their results do not show."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from structeq.runtime import private

aten = torch.ops.aten


def _probabilities(prediction: torch.Tensor, target: torch.Tensor, *rest: Any) -> None:
    for tensor in (prediction, target):
        aten._assert_async(((tensor >= 0) & (tensor <= 1)).all())


def _no_failures(info: torch.Tensor, *rest: Any) -> None:
    aten._assert_async((info == 0).all())


CHECKS: dict[private.Op, Callable[..., None]] = {
    aten.binary_cross_entropy.default: _probabilities,
    aten._linalg_check_errors.default: _no_failures,
}


def checked_one_hot(original: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """On a tensor without data, `one_hot` skips its check of the labels, so make one that raises alike."""

    def one_hot(tensor: torch.Tensor, num_classes: int = -1) -> torch.Tensor:
        result = original(tensor, num_classes)
        if num_classes > 0:
            torch.zeros(num_classes, dtype=torch.bool).index_select(0, tensor.reshape(-1))
        return result

    return one_hot
