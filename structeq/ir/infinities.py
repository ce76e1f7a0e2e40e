"""Which nodes of a raw graph seem to hold infinities, as masked scores do. A wrong guess costs a proof, and no more."""

from __future__ import annotations

import math

from structeq.ir.graph import Meta, Node, Table, Variable, ancestors, op_names
from structeq.ir.moves import only_moves, only_rearranges
from structeq.runtime import private

_AS_GOOD_AS_INFINITE = 1e30
_KEEPING_INFINITY = op_names("""
    add sub mul div where masked_fill triu tril fill full full_like new_full scalar_tensor amax amin maximum minimum
    _log_softmax addmm baddbmm
""")


class Infinities:
    def __init__(self) -> None:
        self._known: dict[Node, frozenset[float]] = {}

    def of(self, root: Node) -> tuple[float, ...]:
        for node in ancestors([root], stop=self._known.__contains__):
            if node not in self._known:
                self._known[node] = frozenset(self._guess(node))
        return tuple(sorted(self._known[root]))

    def _guess(self, node: Node) -> list[float]:
        if not isinstance(node.meta, Meta) or not node.meta.dtype.is_floating_point or node.meta.dtype.itemsize < 2:
            return []
        if isinstance(node.op, Variable):
            return list(node.op.infinities)
        if isinstance(node.op, Table) and node.meta.numel and not node.op.value.is_meta:
            with private.outside_modes():
                numbers = [float(end) for end in node.op.value.aminmax()]
        elif node.name in _KEEPING_INFINITY or only_moves(node) or only_rearranges(node):
            numbers = [leaf for leaf in private.tree_leaves((node.args, node.kwargs)) if isinstance(leaf, float)]
            numbers += [end for parent in node.inputs for end in self._known[parent]]
        else:
            return []
        return [math.copysign(math.inf, number) for number in numbers if abs(number) > _AS_GOOD_AS_INFINITE]
