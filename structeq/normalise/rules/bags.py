"""`embedding_bag` with fixed offsets: an `embedding`, and then a sum, a mean or a maximum over each bag."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import torch

from structeq.normalise.nest import Literal
from structeq.normalise.rules.indexing import embedding, embedding_backward, gather_along, scatter_add
from structeq.normalise.rules.layout import concatenate
from structeq.normalise.rules.reductions import argmax
from structeq.normalise.rules.registry import Context, NoRule, overloads, rule
from structeq.normalise.value import Value
from structeq.runtime import private

_SUM, _MEAN, _MAX = range(3)
_FORWARD = "_embedding_bag _embedding_bag_forward_only"
_MAX_RUNS = 64


class _Run(NamedTuple):
    """Neighbouring bags of one length."""

    first: int  # bag
    bags: int
    start: int  # among the indices
    length: int


def _numbers_in(vector: Value) -> list[int]:
    node = vector.node
    if node.varies:
        raise NoRule
    elements = [vector.select(0, place) for place in range(vector.numel)]
    if node.op == "table" and not node.attr.value.is_meta:
        with private.outside_modes():
            table = node.attr.value.reshape(-1).tolist()
        return [table[element.offset] for element in elements]
    numbers = [element.offset if element.node.op == "iota" else element.number for element in elements]
    if None in numbers:
        raise NoRule
    return [int(number) for number in numbers if number is not None]


def _runs(index: Value, offsets: Value, bags: int) -> list[_Run]:
    """The kernels disagree with each other on offsets that fall, or that leave indices out."""
    edges = _numbers_in(offsets) + [index.numel] * (offsets.numel == bags)
    lengths = [end - start for start, end in itertools.pairwise(edges)]
    if not index.numel or not bags or edges[0] != 0 or edges[-1] != index.numel or min(lengths) < 0:
        raise NoRule
    runs, first = [], 0
    for length, group in itertools.groupby(lengths):
        runs.append(_Run(first, len(list(group)), edges[first], length))
        first += runs[-1].bags
    if len(runs) > _MAX_RUNS:
        raise NoRule
    return runs


def _totals(c: Context, rows: Value, runs: list[_Run]) -> Value:
    """From a row for each index to a row for each bag."""
    parts = (rows.narrow(0, run.start, run.bags * run.length).unflatten(0, [run.bags, run.length]) for run in runs)
    return concatenate(c.builder, [part.sum([1]).squeeze([1]) for part in parts], 0)


def _spread(c: Context, rows: Value, runs: list[_Run]) -> Value:
    """From a row for each bag to a row for each index."""
    width, parts = rows.shape[1], []
    for run in runs:
        repeated = rows.narrow(0, run.first, run.bags).unsqueeze(1).expand([run.bags, run.length, width])
        parts += [repeated.reshape([run.bags * run.length, width])] if run.length else []
    return concatenate(c.builder, parts, 0)


def _averaged(c: Context, rows: Value, index: Value, runs: list[_Run], padding: int) -> Value:
    """Each bag's row, over the number of its indices that are not padding."""
    if padding < 0:
        return concatenate(c.builder, [rows.narrow(0, run.first, run.bags) / max(run.length, 1) for run in runs], 0)
    counts = _totals(c, (~index.equals(padding)).to(torch.int64).unsqueeze(-1), runs)
    return rows / counts.apply("maximum", 1).to(rows.dtype)


def _without_padding(rows: Value, index: Value, padding: int) -> Value:
    return rows if padding < 0 else index.equals(padding).unsqueeze(-1).where(0, rows)


def _bag_length(runs: list[_Run], padding: int) -> int:
    """A maximum is covered only for bags of one length, without padding."""
    if len(runs) > 1 or padding >= 0:
        raise NoRule
    return runs[0].length


def _maxima(c: Context, rows: Value, index: Value, length: int) -> tuple[Value, Value]:
    """Each bag's maximum, and the index that it comes from. A later row wins only if it is greater, so NaN never."""
    bags = rows.unflatten(0, [index.numel // length, length])
    is_first = c.builder.iota([length, 1], [1, 0]).equals(0)
    bags = (bags.equals(bags) | is_first).where(bags, -math.inf)
    indices = index.reshape([*bags.shape[:2], 1]).expand(bags.shape)
    return bags.max([1]), gather_along(c.builder, indices, 1, argmax(c, bags, 1))


@rule(_FORWARD)
def embedding_bag(
    c: Context,
    table: Value,
    index: Value,
    offsets: Value,
    scale_by_count: bool = False,
    mode: int = _SUM,
    sparse: bool = False,
    weights: Value | None = None,
    includes_last_offset: bool = False,
    padding: int = -1,
) -> tuple[Any, ...]:
    """The other results are what the kernel saves for its backward, which depends on the path that it takes."""
    if index.ndim != 1 or not table.numel:
        raise NoRule
    runs = _runs(index, offsets, c.meta[0].shape[0])
    rows = embedding(c, table, index).widened()
    if mode == _MAX:
        maxima, winners = _maxima(c, rows, index, _bag_length(runs, padding))
        return maxima, NoRule, NoRule, winners if c.meta[3].shape == c.meta[0].shape else NoRule
    rows = rows if weights is None else rows * weights.unsqueeze(-1)
    totals = _totals(c, _without_padding(rows, index, padding), runs)
    return _averaged(c, totals, index, runs, padding) if mode == _MEAN else totals, NoRule, NoRule, NoRule


def _check_saved(c: Context, saved: Value, which: int, index: Value, offsets: Value, mode: int, padding: int) -> None:
    """The backward rules ignore what was saved, so it must be that result of a forward call with these arguments."""
    if not saved.numel:  # the kernel then starts from the offsets too
        return
    node = saved.node
    if node.op != "call" or not saved.is_whole or node.attr.function not in overloads(_FORWARD):
        raise NoRule
    options = [option.value for option in (node.attr.args[4], node.attr.args[8]) if isinstance(option, Literal)]
    reads_these = [operand.node for operand in node.operands[1:3]] == [c.builder.copy(v).node for v in (index, offsets)]
    if not reads_these or options != [mode, padding] or node.attr.result != (which,):
        raise NoRule


@rule("_embedding_bag_backward")
def embedding_bag_backward(
    c: Context,
    grad: Value,
    index: Value,
    offsets: Value,
    bag_of_index: Value,
    bag_sizes: Value,
    winners: Value,
    rows: int,
    scale_by_count: bool,
    mode: int,
    sparse: bool,
    weights: Value | None,
    padding: int = -1,
) -> Value:
    if sparse or not grad.numel:
        raise NoRule
    _check_saved(c, bag_of_index, 1, index, offsets, mode, padding)
    _check_saved(c, bag_sizes, 2, index, offsets, mode, padding)
    runs, grad = _runs(index, offsets, grad.shape[0]), grad.widened()
    if mode == _MAX:
        _bag_length(runs, padding)
        return scatter_add(c, c.full(c.shape, 0, grad.dtype), 0, winners, grad)
    grad = _spread(c, _averaged(c, grad, index, runs, padding) if mode == _MEAN else grad, runs)
    grad = grad if weights is None else grad * weights.unsqueeze(-1)
    return embedding_backward(c, grad, index, rows, padding, scale_by_count)


@rule("_embedding_bag_per_sample_weights_backward")
def weights_backward(
    c: Context,
    grad: Value,
    table: Value,
    index: Value,
    offsets: Value,
    bag_of_index: Value,
    mode: int,
    padding: int = -1,
) -> Value:
    if mode != _SUM or not grad.numel:
        raise NoRule
    _check_saved(c, bag_of_index, 1, index, offsets, mode, padding)
    spread = _spread(c, grad.widened(), _runs(index, offsets, grad.shape[0]))
    return _without_padding(spread.contract(embedding(c, table, index).widened(), [-1]), index, padding)
