"""Tensors on the meta device, which a call may make on its way to real ones. Filling one draws no random numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from structeq.ir.graph import Meta
from structeq.runtime import private
from structeq.tracing.memory import Memory
from structeq.tracing.schemas import Kind, info_of
from structeq.tracing.symbolic import Symbolic

if TYPE_CHECKING:
    from structeq.tracing.recorder import Recorder


class MetaTensors:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._memories = recorder, set[Memory]()

    def holds_results_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if kwargs.get("device") is not None:
            return torch.device(kwargs["device"]).type == "meta"
        return bool(self._memories and args) and type(args[0]) is Symbolic and args[0].window.memory in self._memories

    def results_of(
        self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any], record: Callable[..., Any]
    ) -> Any:
        recorder, info = self._recorder, info_of(op)
        if info.is_random and info.kind is Kind.MUTATING:
            return args[0]
        meta = (
            recorder.infer(op, args, {key: own for key, own in kwargs.items() if key != "device"})
            if info.is_random
            else None
        )
        results = recorder.tensor(recorder.blank(meta)) if isinstance(meta, Meta) else record(op, args, kwargs)
        self._memories.update(leaf.window.memory for leaf in private.tree_leaves(results) if type(leaf) is Symbolic)
        return results
