"""Tensors on the meta device, which a call may make on its way to real ones. Filling one draws no random numbers."""

from __future__ import annotations

from typing import Any

import torch

from structeq.runtime import private
from structeq.tracing.memory import Memory
from structeq.tracing.symbolic import Symbolic


class MetaTensors(set[Memory]):
    def holds_results_of(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        """Whether the call's results are on the meta device."""
        if kwargs.get("device") is not None:
            return torch.device(kwargs["device"]).type == "meta"
        return bool(self) and bool(args) and type(args[0]) is Symbolic and args[0].window.memory in self

    def note(self, results: Any) -> Any:
        self.update(leaf.window.memory for leaf in private.tree_leaves(results) if type(leaf) is Symbolic)
        return results
