"""Reading and writing by a fixed index that is a few strided boxes, such as `(i - 1) % n` or `i % 8 * 13 + i // 8`.

The rules make a masked sum of it, as of any index. As views, it meets a `roll` or a `transpose` box by box.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from structeq.index.runs import Run, runs_of_a_table
from structeq.index.strided import Box
from structeq.ir.graph import Graph, Node, contiguous_strides
from structeq.ir.numbering import Numbering
from structeq.normalise.builder import Builder
from structeq.normalise.precomputing import value_of
from structeq.normalise.value import Value
from structeq.runtime import private

aten = torch.ops.aten

_MAX_RUNS = 16
_MAX_INDICES = 1 << 24
_READS = {aten.index_select.default, aten.index.Tensor, aten._unsafe_index.Tensor}
_TAKE_A_DIM = {aten.index_select.default, aten.index_add.default, aten.index_copy.default}
_TAKE_A_LIST = {aten.index.Tensor, aten._unsafe_index.Tensor, aten.index_put.default, aten._index_put_impl.default}


class _FixedIndex(NamedTuple):
    dim: int
    shape: tuple[int, ...]
    runs: list[Run]
    repeats: bool  # some position


class _Positions(NamedTuple):
    runs: list[Run]
    repeats: bool
    wraps: bool


def count_fixed_indices(graph: Graph) -> int:
    """Other than progressions, which the rules read as views already."""
    found = filter(None, map(FixedIndices().of, graph.nodes))
    return sum(len(index.runs) > 1 or len(index.runs[0].steps) > 1 for index in found)


def as_views(
    builder: Builder, indices: FixedIndices, node: Node, args: Sequence[Any], kwargs: dict[str, Any]
) -> Value | None:
    """The node's result, if it has such an index."""
    if (index := indices.of(node)) is None:
        return None
    x, dim = args[0], index.dim
    before, after = x.shape[:dim], x.shape[dim + 1 :]
    listed = (*before, math.prod(index.shape), *after)  # the elements that it names, in its order
    if node.op in _READS:
        parts = [(x.strided(*_addresses(run, x.shape, dim)), *_places(run, listed, dim)[1:]) for run in index.runs]
        return builder.overwrite(builder.blank(listed, x.dtype), parts)
    if node.op in _TAKE_A_DIM:
        source, adds = args[3], node.op is aten.index_add.default
    else:
        source, adds = args[2], args[3] if len(args) > 3 else kwargs.get("accumulate", False)
    if source.ndim > len(before) + len(index.shape) + len(after) or x.dtype == torch.bool:
        return None
    source = source.to(x.dtype).expand((*before, *index.shape, *after)).reshape(listed)
    source = source * kwargs["alpha"] if "alpha" in kwargs else source
    index = index._replace(runs=[*map(_rising, index.runs)])
    if adds:
        return _added(builder, x, source, index)
    parts = [(source.strided(*_places(run, listed, dim)), *_addresses(run, x.shape, dim)[1:]) for run in index.runs]
    return None if index.repeats else builder.overwrite(x, parts)


def _rising(run: Run) -> Run:
    """The same points, walked so that no address falls, as a write needs."""
    steps = []
    for size, place, address in run.steps:
        if address < 0:
            run = run._replace(place=run.place + (size - 1) * place, address=run.address + (size - 1) * address)
        steps.append((size, -place, -address) if address < 0 else (size, place, address))
    return run._replace(steps=tuple(steps))


def _added(builder: Builder, x: Value, source: Value, index: _FixedIndex) -> Value | None:
    zeros = builder.constant(0, x.dtype, x.shape)
    for run in index.runs:
        part = source.strided(*_places(run, source.shape, index.dim))
        if still := [index.dim + axis for axis, step in enumerate(run.steps) if not step[2]]:
            part = part.sum(still).squeeze(still)
        shape, strides, offset = _addresses(run._replace(steps=tuple(s for s in run.steps if s[2])), x.shape, index.dim)
        if not Box(offset, shape, strides).is_nested:
            return None
        x = x + builder.overwrite(zeros, [(part, strides, offset)])
    return x


def _places(run: Run, shape: tuple[int, ...], dim: int) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return _view(shape, dim, run.place, [(size, place) for size, place, _ in run.steps])


def _addresses(run: Run, shape: tuple[int, ...], dim: int) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    return _view(shape, dim, run.address, [(size, address) for size, _, address in run.steps])


def _view(
    shape: tuple[int, ...], dim: int, start: int, steps: list[tuple[int, int]]
) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The shape, strides and offset of a box along one axis of a contiguous tensor."""
    strides = contiguous_strides(shape)
    return (
        (*shape[:dim], *(size for size, _ in steps), *shape[dim + 1 :]),
        (*strides[:dim], *(step * strides[dim] for _, step in steps), *strides[dim + 1 :]),
        start * strides[dim],
    )


class FixedIndices:
    """Each distinct index is computed once."""

    def __init__(self) -> None:
        self._numbering, self._known = Numbering(), dict[tuple[int, int], _Positions | None]()

    def of(self, node: Node) -> _FixedIndex | None:
        if node.op in _TAKE_A_DIM:
            given = [(node.args[1], node.args[2])]
        else:
            given = [own for own in enumerate(node.args[1]) if own[1] is not None] if node.op in _TAKE_A_LIST else []
        if len(given) != 1 or not node.varies:
            return None
        shape, ((dim, index),) = node.args[0].meta.shape, given
        if index.varies or index.meta.dtype not in (torch.int32, torch.int64) or not shape or 0 in shape:
            return None
        if (key := (self._numbering.of(index), shape[dim])) not in self._known:
            self._known[key] = _positions_in(index, shape[dim])
        if (found := self._known[key]) is None or (found.wraps and node.op in _TAKE_A_DIM):
            return None
        return _FixedIndex(dim % len(shape), index.meta.shape, found.runs, found.repeats)


def _positions_in(index: Node, length: int) -> _Positions | None:
    if not index.meta.shape or not 0 < index.meta.numel <= _MAX_INDICES or (value := value_of(index)) is None:
        return None
    with private.outside_modes():
        given = value.cpu().long().reshape(-1).numpy()
    if given.min() < -length or given.max() >= length or len(runs := runs_of_a_table(given % length)) > _MAX_RUNS:
        return None
    return _Positions(runs, len(np.unique(given % length)) < len(given), given.min() < 0)
