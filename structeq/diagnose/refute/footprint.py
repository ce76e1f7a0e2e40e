"""Finding out whether a search fits in memory, before it fills it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from structeq.ir.evaluate import elements_in
from structeq.ir.graph import Graph, Meta
from structeq.runtime import private
from structeq.runtime.limits import count_op, physical_memory
from structeq.tracing.schemas import infer

MAX_ELEMENTS = 1 << 28
"""Graphs whose nodes hold more elements than this are not evaluated."""

_MAX_BYTES = 8 << 30
# Bytes for each element. Variables and results are kept from several runs, and noise copies a tensor many times.
_AT_THE_ENDS, _IN_THE_LARGEST, _ANYWHERE = 150, 80, 16


def can_evaluate(*graphs: Graph, limit: int = MAX_ELEMENTS) -> bool:
    return all(_can_evaluate(graph, limit) for graph in graphs)


def _can_evaluate(graph: Graph, limit: int) -> bool:
    attention = (node for node in graph.nodes if "attention" in node.name and len(node.inputs) > 2)
    scores = sum(node.inputs[1].meta.numel * node.inputs[2].meta.shape[-2] // 16 for node in attention)
    total, largest = elements_in(graph.nodes) + scores, max((elements_in([node]) for node in graph.nodes), default=0)
    ends = _elements_in([variable.meta for variable in graph.variables] + [n.meta for n in graph.results.values()])
    return total <= limit and _is_affordable(_AT_THE_ENDS * ends + _IN_THE_LARGEST * largest + _ANYWHERE * total)


def _is_affordable(size_in_bytes: int) -> bool:
    return size_in_bytes <= min(_MAX_BYTES, physical_memory() // 2)


class _TooLarge(BaseException):
    """No `Exception`, so that the user's code does not swallow it."""


class _Footprint(private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._elements = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        count_op()
        kwargs, size = kwargs or {}, 0
        if not op.is_view and not private.schema(op).is_mutable:
            with contextlib.suppress(Exception):  # sizes that depend on data, or an op with no shape rule
                size = _elements_in(infer(op, args, kwargs, Meta.of))
        self._elements += size
        if self._elements > 2 * MAX_ELEMENTS or not _is_affordable(_IN_THE_LARGEST * size):
            raise _TooLarge
        return op(*args, **kwargs)


def _elements_in(result: Any) -> int:
    if isinstance(result, Meta):
        return result.numel
    return sum(map(_elements_in, result)) if isinstance(result, list | tuple) else 0


def fits(run_both: Callable[[], object]) -> bool:
    """For programs with no graph: run them, and size each result before it is made. What they raise is ignored."""
    try:
        with contextlib.suppress(Exception), _Footprint():
            run_both()
    except _TooLarge:
        return False
    return True
