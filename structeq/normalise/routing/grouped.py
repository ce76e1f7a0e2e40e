"""A grouped matrix product and a histogram of integers, in plain ops."""

from __future__ import annotations

import numpy as np
import torch

from structeq.ir.graph import Node
from structeq.ir.integers import Integers
from structeq.ir.integers.counts import as_a_count
from structeq.normalise.routing.making import made
from structeq.runtime import private


def grouped_product(node: Node, integers: Integers) -> Node | None:
    """Only offsets that rise, and stay within the rows, have one meaning on every device."""
    left, right, offsets, bias, *_ = [*node.args, None, None]
    if bias is not None or node.kwargs:
        return None
    if offsets is None:
        return made(node.site, lambda a, b: torch.bmm(a, b).to(node.meta.dtype), left, right)
    ranks = len(left.meta.shape), len(right.meta.shape)
    rows = {(2, 3): left.meta.shape[0], (3, 2): right.meta.shape[1], (2, 2): left.meta.shape[1]}[ranks]
    if (ends := integers.form_of(offsets)) is None:
        return None
    steps = ends.mapped(lambda array: np.diff(array, axis=0, prepend=0))
    if steps.ends[0].min() < 0 or ends.ends[1][-1] > rows:
        return None
    has_slack = ends.ends[0][-1] < rows

    def product(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        groups = (torch.arange(rows)[:, None] >= offsets).sum(1)
        in_a_group, groups = groups < len(offsets), groups.clamp(max=len(offsets) - 1)
        if ranks == (2, 2):
            terms = a.T.float()[:, :, None] * b.float()[:, None]
            terms = terms.where(in_a_group[:, None, None], 0) if has_slack else terms
            return torch.zeros(node.meta.shape, dtype=terms.dtype).index_add(0, groups, terms).to(node.meta.dtype)
        a, b = (a, b) if ranks == (2, 3) else (b.T, a.mT)
        result = torch.bmm(a[:, None], b.index_select(0, groups)).squeeze(1).to(node.meta.dtype)
        result = result.where(in_a_group[:, None], torch.empty_like(result)) if has_slack else result
        return result if ranks == (2, 3) else result.T

    return made(node.site, product, left, right, offsets)


def histogram(node: Node, integers: Integers) -> Node | None:
    """Where the real op gives each value of a key the next bin."""
    if (count := as_a_count(node, integers.keys, integers.value_of)) is None:
        return None
    key, bins = count.by_key.key, node.meta.numel
    first = int(count.weights[:, 0].argmax())
    with private.outside_modes():
        if not np.array_equal(count.weights, np.eye(bins, len(count.by_key.table), -first)):
            return None
    shift = first - count.by_key.lowest

    def counted(values: torch.Tensor) -> torch.Tensor:
        hits = values.reshape(-1, 1).long() == torch.arange(-shift, bins - shift)
        return hits.sum(0).to(node.meta.dtype)

    return made(node.site, counted, key)
