"""A running count of a mask, as the place to which a stable sort moves each element that the mask selects.

No two elements get one place, which is all that is needed of the slots in a buffer of fixed capacity.
"""

from __future__ import annotations

import torch

from structeq.ir.graph import Graph, Node, op_names
from structeq.ir.integers import Integers
from structeq.ir.integers.analysis import is_integral
from structeq.normalise.routing.making import made

_PLACING = op_names("eq index_put index_add index_copy scatter scatter_add")


def assigns_slots(graph: Graph) -> bool:
    """Whether a running count of a mask says where something is put."""
    integers, counts = Integers(), set[Node]()
    for node in graph.nodes:
        if node.name in _PLACING and len(node.inputs) > 1 and not counts.isdisjoint(node.inputs):
            return True
        is_an_integer = is_integral(node) and node.meta.dtype != torch.bool
        if is_an_integer and (counts_a_mask(node, integers) or not counts.isdisjoint(node.inputs)):
            counts.add(node)
    return False


def counts_a_mask(node: Node, integers: Integers) -> bool:
    if node.name != "cumsum" or not node.varies or not is_integral(node) or node.meta.dtype.itemsize < 4:
        return False
    low, high = integers.range_of(node.inputs[0])
    return low >= 0 and high <= 1 and 1 < node.meta.numel < 2**31


def as_places(count: Node) -> Node:
    def places(mask: torch.Tensor, elsewhere: torch.Tensor) -> torch.Tensor:
        order = mask.long().argsort(dim=count.args[1], descending=True, stable=True)
        return torch.where(mask > 0, order.argsort(dim=count.args[1]) + 1, elsewhere).to(elsewhere.dtype)

    return made(count.site, places, count.inputs[0], count)
