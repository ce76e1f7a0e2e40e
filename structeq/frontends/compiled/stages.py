"""Stopping the compiler at a stage, or at the last one that can be had here."""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.fx import GraphModule

from structeq.frontends.compiled import dynamo
from structeq.options import STAGES, Stage
from structeq.runtime.patching import patched
from structeq.tracing import symbolic


class LeftAsSource(Exception):
    """A frame whose compiled form cannot be had here. The message says why."""


class Stages:
    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        self.shortfalls: dict[str, None] = {}  # why some did not reach the stage that was asked for
        self.has_draws = False
        self._of_inductor: set[Stage] = set()
        self._compiled: list[tuple[dynamo.Request, Callable[..., Any]]] = []

    @property
    def graphs(self) -> int:
        """Of Dynamo's."""
        return len(self._compiled)

    @property
    def reached(self) -> Stage | None:
        """By all graphs. None where other backends than Inductor have run to their end."""
        if self.stage == "source" or not self.graphs:
            return "source"
        return "dynamo" if self.stage == "dynamo" else min(self._of_inductor, key=STAGES.index, default=None)

    @property
    def has_used_the_gpu(self) -> bool:
        return bool(self._of_inductor - {"aot"})

    @contextmanager
    def installed(self) -> Iterator[None]:
        with dynamo.backends_through(self._compile):
            yield

    def _compile(self, backend: dynamo.Backend, graph: GraphModule, examples: list[Any]) -> Callable[..., Any]:
        if any(node.target is torch.ops.higher_order.flex_attention for node in graph.graph.nodes):
            raise LeftAsSource("the kernels of flex_attention are chosen by timing them on a GPU")
        asked = dynamo.Request(backend, graph, examples)
        if compiled := next((own for request, own in self._compiled if request.also_serves(asked)), None):
            return compiled  # as for real tensors in the place of traced ones
        self._compiled.append((asked, graph.forward if self.stage == "dynamo" else self._by(backend, graph, examples)))
        return self._compiled[-1][1]

    def _by(self, backend: dynamo.Backend, graph: GraphModule, examples: list[Any]) -> Callable[..., Any]:
        from structeq.frontends.compiled import inductor  # which is slow to import

        with inductor.graphs_through(self._lower), examples_on("cpu"):
            return backend(graph, examples)

    def _lower(self, graph: GraphModule, examples: list[Any], options: dict[str, Any]) -> Callable[..., Any]:
        """One graph of AOTAutograd's pair."""
        from structeq.frontends.compiled import inductor

        self.has_draws |= any(map(inductor.draws, graph.graph.nodes))
        stage, lowered = self.stage, None
        if stage == "triton" and importlib.util.find_spec("triton") is None:
            stage = self._step_back(stage, "Triton is not installed")
        while lowered is None and stage != "aot":
            lower = inductor.as_kernels if stage == "triton" else inductor.after_its_passes
            try:
                lowered = lower(inductor.copy_of(graph), examples, options)
            except Exception as error:
                stage = self._step_back(stage, dynamo.in_words(error))
        self._of_inductor.add(stage)
        return lowered or inductor.boxed(graph)

    def _step_back(self, stage: Stage, reason: str) -> Stage:
        self.shortfalls[f"the stage {stage} of torch.compile is right. It cannot be had here: {reason}"] = None
        return STAGES[STAGES.index(stage) - 1]


def examples_on(device: str) -> AbstractContextManager[None]:
    """A guard may ask for `weight.T`, and a backend may run its graph. A traced tensor then counts as zeros."""

    def example(value: Any) -> Any:
        if type(value) is not symbolic.Symbolic:
            return value
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device).zero_()

    return patched(symbolic, escaped_value=example)
