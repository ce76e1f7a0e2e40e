"""A tensor's elements, in row-major order, as stretches of other tensors' elements."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from structeq.ir.graph import Meta, Node, op_names
from structeq.runtime import private

_KEEPING_THE_ORDER = op_names("reshape view _unsafe_view clone alias detach squeeze unsqueeze")
_CUTTING = op_names("slice select split split_with_sizes unbind as_strided")


class Run(NamedTuple):
    base: Node
    start: int
    length: int


Runs = Sequence[Run]


def merged(runs: Iterable[Run]) -> Runs:
    found: list[Run] = []
    for run in (run for run in runs if run.length):
        if found and found[-1].base is run.base and found[-1].start + found[-1].length == run.start:
            found[-1] = found[-1]._replace(length=found[-1].length + run.length)
        else:
            found.append(run)
    return found


def stretch_of(runs: Runs, start: int, length: int) -> Runs:
    found = []
    for run in runs:
        first, end = max(start, 0), min(start + length, run.length)
        if first < end:
            found.append(Run(run.base, run.start + first, end - first))
        start -= run.length
    return found


def moved_by(node: Node, runs_of: Callable[[Node], Runs]) -> Runs | None:
    """None unless the node only moves whole stretches."""
    call = node.inputs[0] if node.op is operator.getitem else node
    if not isinstance(call.op, private.Op) or not call.inputs or not isinstance(node.meta, Meta):
        return None
    name, source = call.name, call.inputs[0]
    if any(own.meta.dtype != node.meta.dtype for own in call.inputs):
        return None
    if name in _KEEPING_THE_ORDER:
        return runs_of(source)
    if name in ("cat", "stack"):
        dim = (*call.args, 0)[1] % len(node.meta.shape)
        is_end_to_end = math.prod(node.meta.shape[:dim]) == 1
        return [run for part in call.args[0] for run in runs_of(part)] if is_end_to_end else None
    if name in ("as_strided", "as_strided_scatter") and (len(source.meta.shape) != 1 or source.meta.offset):
        return None
    if (
        name == "as_strided_scatter"
        and (start := _start_of(torch.ops.aten.as_strided, source, call.args[2:])) is not None
    ):
        end, old = start + call.args[1].meta.numel, runs_of(source)
        return [*stretch_of(old, 0, start), *runs_of(call.args[1]), *stretch_of(old, end, node.meta.numel - end)]
    position = None if call is node else node.args[1]
    if (
        name in _CUTTING
        and not call.kwargs
        and (start := _start_of(call.op, source, call.args[1:], position)) is not None
    ):
        return stretch_of(runs_of(source), start, node.meta.numel)
    return None


def _start_of(
    view: Callable[..., object], source: Node, args: Sequence[object], position: int | None = None
) -> int | None:
    """Of a view that is one stretch."""
    with private.outside_modes():
        result = view(torch.empty(source.meta.shape, device="meta"), *args)
        part = result if position is None else result[position]  # type: ignore[index]
        assert isinstance(part, torch.Tensor)
        return int(part.storage_offset()) if part.is_contiguous() else None
