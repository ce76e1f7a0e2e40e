"""The `World` in which a step is traced: its tensors hold variables, and no data."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from structeq.hints import heard_by
from structeq.ir.graph import Graph, Meta, Node, Variable
from structeq.ir.ways import Way, laid_out
from structeq.programs.signature import Signature
from structeq.runtime import private
from structeq.runtime.source import Phase, Site
from structeq.tracing.memory import Window
from structeq.tracing.recorder import Recorder
from structeq.tracing.symbolic import Symbolic

aten = torch.ops.aten


class TracedWorld:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._leaves: dict[Variable, Node] = {}
        self.loss_only = False
        self.generator: Node  # its position after the last call
        self.before_backward: Callable[[], None] | None = None  # called once

    def leaf(self, variable: Variable) -> Node:
        if variable not in self._leaves:
            self._leaves[variable] = Node(variable, (), {}, variable.meta, Site())
        return self._leaves[variable]

    def narrowed(self, graph: Graph, signature: Signature, way: Way) -> Graph:
        """The ordinary call's graph, for the output gradients that this way of calling gives."""
        replacements = {}
        for name, variable in signature.cotangents.items():
            leaf = self.leaf(variable)
            arriving = zeros(variable.meta) if name in way.absent else _spread(leaf, laid_out(leaf.meta, way.layout)[0])
            if arriving is not leaf:
                replacements[leaf] = arriving
        return graph.replacing(replacements) if replacements else graph

    def tensor_for(self, variable: Variable) -> torch.Tensor:
        return self._recorder.tensor(_spread(self.leaf(variable), variable.meta), variable.meta)

    def cotangent_for(self, variable: Variable) -> torch.Tensor:
        return (
            torch.ones(variable.meta.shape, dtype=variable.meta.dtype) if self.loss_only else self.tensor_for(variable)
        )

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._recorder.tensor(self._recorder.read(tensor), Meta.of(tensor)._replace(offset=0))

    def placed(self, tensor: torch.Tensor, window: Meta, size: int) -> torch.Tensor:
        node = self._recorder.read(tensor)
        placed = Window.fresh(node if tensor.stride() == window.strides else _spread(node, window), window)
        placed.memory.size = max(size, window.span)
        return Symbolic.over(placed)

    def storage_size(self, tensor: torch.Tensor) -> int:
        window = self._recorder.window(tensor)
        return window.meta.span if window.replay else window.memory.size

    @contextmanager
    def aside(self) -> Iterator[None]:
        recorder = self._recorder
        requirements, draws = list(recorder.requirements), list(recorder.draws.nodes)
        with private.outside_modes():
            generator = torch.get_rng_state()
        with heard_by(None):
            yield
        recorder.requirements, recorder.draws.nodes = requirements, draws
        with private.outside_modes():
            torch.set_rng_state(generator)

    def assign(self, tensor: torch.Tensor, value: torch.Tensor) -> None:
        self._recorder.write(tensor, self._recorder.read(value))
        tensor.grad = None

    def enter(self, phase: Phase) -> None:
        self._recorder.provenance.phase = phase
        self._recorder.leave_site()
        if phase == "backward" and (callback := self.before_backward):
            self.before_backward = None
            callback()

    def before_call(self) -> None:
        self._recorder.draws.start_call()

    def after_call(self) -> None:
        draws = self._recorder.draws
        meta = Meta.contiguous([], torch.uint8)
        self.generator = Node(draws.position(), draws.nodes, {}, meta, draws.nodes[-1].site if draws.nodes else Site())


def zeros(meta: Meta) -> Node:
    return Node(aten.zeros.default, (list(meta.shape),), {"dtype": meta.dtype}, meta, Site(phase="backward"))


def _spread(node: Node, window: Meta) -> Node:
    """The node's first element along each axis that has a stride of 0 in the window."""
    if not window.is_expanded:
        return node
    for axis, stride in enumerate(window.strides):
        if not stride:
            shape = (*node.meta.shape[:axis], 1, *node.meta.shape[axis + 1 :])
            node = Node(aten.slice.Tensor, (node, axis, 0, 1), {}, node.meta._replace(shape=shape), Site())
    return Node(aten.expand.default, (node, list(window.shape)), {}, window._replace(offset=0), Site())
