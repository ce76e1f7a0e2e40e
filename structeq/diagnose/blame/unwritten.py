"""Memory that a wrong result reads although nothing has written it. On a sample it holds NaN."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch

from structeq.diagnose.blame.evidence import Values
from structeq.diagnose.blame.oddities import Oddity
from structeq.diagnose.blame.trials import Goal, recompute
from structeq.ir.evaluate import UNINITIALISED
from structeq.ir.graph import History, Node, ancestors
from structeq.ir.printing import name_of

_MAX_TRIED = 8


class Unwritten(NamedTuple):
    oddity: Oddity
    is_whole: bool  # no part of the tensor is written before it is read


def unwritten_memory(goal: Goal, history: History, values: Values) -> Unwritten | None:
    if _count_nans(values.get(goal.actual)) <= _count_nans(values.get(goal.expected)):
        return None
    nodes = ancestors([goal.actual])
    for blank, last, blanks in list(_with_blanks(nodes, history, values))[:_MAX_TRIED]:
        if _count_nans(_with_zeros_in(blank, nodes, values)) < _count_nans(values[goal.actual]):
            name = name_of(blank) or f"the result of {blank.name}"
            if blanks.all():
                return Unwritten(Oddity(blank, blank.site, f"`{name}` is read before anything is written to it"), True)
            writer = f"the kernel `{last.site.stack[0].function}`" if last.site.in_kernel else "this line"
            problem = f"`{name}{_region(blanks)}` is read but never written: {writer} leaves it out"
            return Unwritten(Oddity(last, last.site, problem), False)
    return None


def _with_blanks(nodes: list[Node], history: History, values: Values) -> Iterator[tuple[Node, Node, torch.Tensor]]:
    """Each allocation, its value after the last write that matters, and where that still holds NaN."""
    needed = set(nodes)
    following = {write.before: write.after for write in history.writes if write.after in needed}
    for blank in (node for node in nodes if node.op in UNINITIALISED and node.site.stack):
        last = blank
        while following.get(last, last).serial > last.serial:
            last = following[last]
        if _count_nans(values.get(last)) and last.meta.numel == blank.meta.numel and last.site.stack:
            yield blank, last, values[last].isnan().reshape(blank.meta.shape)


def _with_zeros_in(blank: Node, nodes: list[Node], values: Values) -> torch.Tensor:
    """The value of the last node."""
    fresh: Values = {blank: torch.zeros_like(values[blank])}
    for node in nodes:
        if not fresh.keys().isdisjoint(node.inputs):
            fresh[node] = recompute(node, lambda parent: fresh[parent] if parent in fresh else values[parent])
    return torch.as_tensor(fresh[nodes[-1]])


def _count_nans(value: object) -> int:
    return int(value.isnan().sum()) if isinstance(value, torch.Tensor) else 0


def _region(blanks: torch.Tensor) -> str:
    """The box of elements, if they fill one. Otherwise the first of them."""
    places = blanks.nonzero()
    starts, ends = places.amin(0).tolist(), (places.amax(0) + 1).tolist()
    if not blanks[tuple(map(slice, starts, ends))].all():
        return str(places[0].tolist())
    spans = (":" if (a, b) == (0, size) else f"{a}:{b}" for a, b, size in zip(starts, ends, blanks.shape))
    return f"[{', '.join(spans)}]"
