"""The derivative of a product is the product of the other factors.

Autograd has no op for that. It multiplies the running products from both ends, each shifted by one place.
"""

from __future__ import annotations

import torch

from structeq.ir.graph import Node

aten = torch.ops.aten


def row_of_other_factors(node: Node) -> tuple[Node, int] | None:
    """If each element of the node is the product of the others in its row: the tensor of the factors, and the axis."""
    if node.op is not aten.mul.Tensor or len(node.inputs) != 2 or node.inputs[0].op is not aten.cumprod.default:
        return None
    before, after = node.inputs
    if not node.meta.dtype.is_floating_point or not node.meta.shape:
        return None
    rank = len(node.meta.shape)
    axis = before.args[1] % rank
    size = node.meta.shape[axis]

    def flipped(part: Node | None) -> Node | None:
        return part.args[0] if part and part.op is aten.flip.default and list(part.args[1]) == [axis] else None

    def after_a_one(running: Node | None) -> Node | None:
        if not running or running.op is not aten.cumprod.default or running.args[1] % rank != axis:
            return None
        joined = running.args[0]
        if joined.op is not aten.cat.default or len(joined.inputs) != 2 or (*joined.args, 0)[1] % rank != axis:
            return None
        ones, rest = joined.inputs
        return rest if ones.op is aten.ones.default and ones.meta.shape[axis : axis + 1] == (1,) else None

    def sliced(part: Node | None, start: int) -> Node | None:
        is_slice = part and part.op is aten.slice.Tensor and part.args[1:] == (axis, start, start + size - 1)
        return part.args[0] if part and is_slice else None

    factors = sliced(after_a_one(before), 0)
    if factors is None or factors is not sliced(flipped(after_a_one(flipped(after))), 1):
        return None
    are_alike = all((n.meta.shape, n.meta.dtype) == (node.meta.shape, node.meta.dtype) for n in (factors, *node.inputs))
    return (factors, axis) if are_alike else None
