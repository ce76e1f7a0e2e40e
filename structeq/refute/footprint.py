"""Finding out whether programs that have no graph fit in memory, before they fill it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from structeq.core import private
from structeq.core.graph import Meta
from structeq.core.limits import count_op
from structeq.refute.executors import MAX_ELEMENTS
from structeq.tracing.schemas import infer


class _TooLarge(BaseException):
    """No `Exception`, so that the user's code does not swallow it."""


class _Footprint(private.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._elements = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        count_op()
        kwargs = kwargs or {}
        if not op.is_view and not private.schema(op).is_mutable:
            with contextlib.suppress(Exception):  # sizes that depend on data, or an op with no shape rule
                self._elements += _elements_in(infer(op, *private.tree_map(_described, (args, kwargs))))
        if self._elements > 2 * MAX_ELEMENTS:
            raise _TooLarge
        return op(*args, **kwargs)


def _described(value: Any) -> Any:
    return Meta.of(value) if isinstance(value, torch.Tensor) else value


def _elements_in(result: Any) -> int:
    if isinstance(result, Meta):
        return result.numel
    return sum(map(_elements_in, result)) if isinstance(result, list | tuple) else 0


def fits(run_both: Callable[[], object]) -> bool:
    """Run the programs, working out the size of each result before it is made. What they raise is not our concern."""
    try:
        with contextlib.suppress(Exception), _Footprint():
            run_both()
    except _TooLarge:
        return False
    return True
