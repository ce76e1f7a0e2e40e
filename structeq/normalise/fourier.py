"""A Fourier transform has no rule, but its normalisation is only a factor."""

from __future__ import annotations

import math

import torch

from structeq.ir.graph import Node

aten = torch.ops.aten

_TRANSFORMS = (aten._fft_r2c.default, aten._fft_c2c.default, aten._fft_c2r.default)
_BY_ROOT = 1  # 0 is no normalisation, and 2 divides by the number of points


def without_factor(node: Node) -> tuple[Node, float] | None:
    """For a transform that is normalised: the same one without that, and the factor."""
    if node.op not in _TRANSFORMS or len(node.args) != 4 or not node.args[2]:
        return None
    signal, axes, normalisation, last = node.args
    shape = node.meta.shape if node.op is aten._fft_c2r.default else signal.meta.shape
    points = math.prod(shape[axis] for axis in axes)
    if not points:
        return None
    plain = Node(node.op, (signal, axes, 0, last), {}, node.meta, node.site)
    return plain, 1 / (math.sqrt(points) if normalisation == _BY_ROOT else points)
