"""The value of a node that is the same in every call, although it may have taken its shape from a variable."""

from __future__ import annotations

import torch

from structeq.ir.evaluate import UNINITIALISED, constant_value, elements_in, reads_uninitialised_memory
from structeq.ir.graph import Node, ancestors, substitute

aten = torch.ops.aten

_MAX_ELEMENTS = 1 << 28  # of all that leads to it
_MAX_PARTLY_WRITTEN = 1 << 22  # likewise, where some of that is `empty`
_FILLED = {aten.new_zeros.default: 0, aten.zeros_like.default: 0, aten.new_ones.default: 1, aten.ones_like.default: 1}
_FILLED_WITH_AN_ARGUMENT = (aten.new_full.default, aten.full_like.default)


def fixed_value(root: Node) -> torch.Tensor | None:
    """None if it depends on a variable or on uninitialised memory, or is costly."""
    fillings: dict[Node, Node] = {}
    pending, seen = [root], set()
    while pending:
        if (node := pending.pop()) in seen or not node.varies:
            continue
        seen.add(node)
        if node.op in _FILLED or node.op in _FILLED_WITH_AN_ARGUMENT:
            arguments = list(node.meta.shape), _FILLED.get(node.op, node.args[-1])
            fillings[node] = Node(aten.full.default, arguments, {"dtype": node.meta.dtype}, node.meta, node.site)
        elif any(operand.varies for operand in node.inputs):
            pending += node.inputs
        else:
            return None
    (node,) = substitute([root], fillings) if fillings else (root,)
    recipe = ancestors([node])
    limit = _MAX_PARTLY_WRITTEN if any(source.op in UNINITIALISED for source in recipe) else _MAX_ELEMENTS
    if node.varies or elements_in(recipe) > limit or reads_uninitialised_memory(node):
        return None
    return constant_value(node)
