"""From the nests of one trip to those of all trips: each gains an outermost loop."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from structeq.index.strided import Box
from structeq.normalise.builder import Builder
from structeq.normalise.nest import Access, Nest, Region, nests_under
from structeq.normalise.value import Value


class NotBatchable(Exception):
    """An op with no rule is a function of whole tensors, so it cannot gain a loop."""


def batched(builder: Builder, model: Nest, count: int, operands: Sequence[tuple[Access, int]]) -> Nest:
    """`count` buffers like the model's, end to end. Each operand comes with how far it moves from one to the next."""
    if model.op == "call":
        raise NotBatchable
    edges = tuple(operand._replace(strides=(stride, *operand.strides)) for operand, stride in operands)
    if model.op != "overlay":
        return builder.node(model.op, model.attr, model.dtype, (count, *model.sizes), model.inner, edges)
    boxes = tuple(Box(box.offset, (count, *box.sizes), (model.numel, *box.strides)) for box in model.attr)
    return builder.node("overlay", boxes, model.dtype, (count * model.numel,), (), edges)


class Batch:
    def __init__(self, builder: Builder, count: int, rows: Mapping[Nest, Nest]) -> None:
        """`rows` has, for each leaf that differs from trip to trip, its buffers of all trips."""
        self._builder, self._count, self._rows = builder, count, dict(rows)
        self._oldest = min((leaf.serial for leaf in rows), default=0)
        self._visited = set(rows)

    def value(self, value: Value) -> Value:
        """With a new first dimension."""
        node, stride = self._of(value.node)
        return Value(self._builder, node, value.offset, (((self._count, stride),), *value.dims), value.dtype)

    def region(self, region: Region) -> Region:
        (node, stride), (offset, sizes, strides) = self._of(region.node), region.box
        return Region(node, Box(offset, (self._count, *sizes), (stride, *strides)))

    def _of(self, root: Nest) -> tuple[Nest, int]:
        for node in nests_under([root], lambda node: node in self._visited or node.serial < self._oldest):
            if node not in self._visited and any(operand.node in self._rows for operand in node.operands):
                operands = [self._edge(operand) for operand in node.operands]
                self._rows[node] = batched(self._builder, node, self._count, operands)
                self._rows[node].origins = list(node.origins)
            self._visited.add(node)
        return (self._rows[root], root.numel) if root in self._rows else (root, 0)

    def _edge(self, operand: Access) -> tuple[Access, int]:
        if operand.node not in self._rows:
            return operand, 0
        return operand._replace(node=self._rows[operand.node]), operand.node.numel
