"""Rounding that no line of a call shows: production keeps a weight in a narrower type than the reference does."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from structeq.ir.findings import Imprecision
from structeq.ir.graph import Graph, Node, Variable, ancestors
from structeq.ir.moves import only_moves, only_rearranges
from structeq.pipeline.capturing import Capture
from structeq.programs.forms import definition_site


def narrower_state(capture: Capture) -> Iterator[Imprecision]:
    """Unless the reference rounds that weight likewise before it uses it."""
    assert capture.traces is not None
    theirs, own = (_roundings_of_state(trace.graph) for trace in capture.traces)
    for (variable, dtype), node in own.items():
        if not node.site.stack and (variable, dtype) not in theirs:
            problem = f"production keeps {variable.name} in {dtype}, and the reference in {variable.meta.dtype}"
            yield Imprecision("rounding", definition_site(capture.instances[1]), problem.replace("torch.", ""))


def _roundings_of_state(graph: Graph) -> dict[tuple[Variable, torch.dtype], Node]:
    found: dict[tuple[Variable, torch.dtype], Node] = {}
    for node in graph.nodes:
        if node.op is torch.ops.aten._to_copy.default and _is_narrower(node.meta.dtype, node.inputs[0].meta.dtype):
            moved = ancestors([node], stop=lambda source: not (only_moves(source) or only_rearranges(source)))
            for variable in (source.op for source in moved if isinstance(source.op, Variable)):
                if variable.kind in ("parameter", "buffer") and _is_narrower(node.meta.dtype, variable.meta.dtype):
                    found.setdefault((variable, node.meta.dtype), node)
    return found


def _is_narrower(dtype: torch.dtype, other: torch.dtype) -> bool:
    return dtype.is_floating_point and other.is_floating_point and torch.finfo(dtype).eps > torch.finfo(other).eps
