"""Making raw nodes with torch's own operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from structeq.ir.graph import Meta, Node, map_nodes
from structeq.ir.integers.linear import Array
from structeq.runtime import private
from structeq.runtime.source import Site
from structeq.tracing.recorder import Recorder


def made(site: Site, function: Callable[..., torch.Tensor], *arguments: Any) -> Node:
    """The function gets a tensor for each node among the arguments."""
    recorder = Recorder()
    with private.outside_modes(), torch.no_grad(), recorder, recorder.pinned(site):
        tensors = map_nodes(arguments, lambda node: recorder.tensor(node, Meta.contiguous(*node.meta[::3])))
        return recorder.read(function(*tensors))


def numbers(array: Array) -> torch.Tensor:
    """As a progression, if they are one."""
    flat = array.reshape(-1)
    if (flat == flat[0]).all():
        return torch.full(array.shape, int(flat[0]))
    if (np.diff(flat) == 1).all():
        return torch.arange(int(flat[0]), int(flat[-1]) + 1).reshape(array.shape)
    return torch.from_numpy(np.ascontiguousarray(array))
