"""Which reductions read their data backwards. Run the other way, they use the blocks that the rest of a program has.

So the gradient of a `cumsum`, which torch writes as `flip(cumsum(flip(g)))`, is a sum over `g` itself under a mask.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from structeq.ir.graph import contiguous_strides
from structeq.normalise.nest import REDUCTIONS, Nest

Directions = frozenset[int]  # the signs of the steps through data that one step of a loop makes

_FORWARDS, _BACKWARDS = frozenset({1}), frozenset({-1})


def backward_loops(nodes: Sequence[Nest], same: Callable[[Nest], Nest]) -> set[tuple[Nest, int]]:
    """Each as a reduction and the number of its loop."""
    if not any(stride < 0 for node in nodes for edge in node.operands if edge.node.varies for stride in edge.strides):
        return set()
    known: dict[Nest, list[Directions]] = {}

    def along(source: Nest, stride: int) -> Directions:
        if not stride or not source.varies:
            return frozenset()
        own = zip(contiguous_strides(source.sizes), known.get(same(source), ()))
        found = next((directions for step, directions in own if step <= abs(stride)), _FORWARDS)
        return found if stride > 0 else frozenset(-sign for sign in found)

    for node in nodes:
        if node.operands and node.op not in ("overlay", "call"):
            known[node] = [
                frozenset[int]().union(*(along(edge.node, edge.strides[loop]) for edge in node.operands))
                for loop in range(len(node.sizes) + len(node.inner))
            ]
    return {
        (node, loop)
        for node, directions in known.items()
        for loop in range(len(node.sizes), len(directions))
        if node.op in REDUCTIONS and directions[loop] == _BACKWARDS
    }
