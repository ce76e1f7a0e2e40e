"""The rewrites that make a program sharded, hand its work to a Triton kernel, or respell its random draw."""

import random

from benchmarks.fuzzer.graphs import detached_maximum, exp
from benchmarks.fuzzer.nodes import (
    Binary,
    Centred,
    Collective,
    ColumnSums,
    Dropout,
    Kind,
    Matmul,
    Node,
    Reduce,
    Softmax,
    Unary,
)
from benchmarks.fuzzer.rewrites.moves import Move, moved, moved_inside, some_axis

_OWN_HALF = Move(
    lambda node, axis: Collective(node, "split", axis),
    shared=lambda node: Collective(node, "copied") if node.needs_grad else node,
)


def _own_half(node: Node, axis: int, chance: random.Random) -> Node:
    return moved(node, axis, _OWN_HALF, chance.randint(0, 3))


def gathered_halves(node: Node, chance: random.Random) -> Node | None:
    axis = some_axis(node, chance)
    if node.kind is not Kind.FLOAT or axis is None or node.shape[axis] % 2:
        return None
    half = moved_inside(node, axis, _OWN_HALF, chance.randint(1, 5))
    return Collective(half, "joined", axis) if half else None


def reduced_halves(node: Node, chance: random.Random) -> Node | None:
    match node:
        case Matmul(left, right) if left.shape[1] % 2 == 0:
            return Collective(_own_half(left, 1, chance) @ _own_half(right, 0, chance), "reduced")
        case Reduce(x, axis, "sum" | "mean" as function) if node.length % 2 == 0:
            both = Collective(node.changed(x=_own_half(x, axis, chance)), "reduced")
            return both if function == "sum" else both / 2
        case Softmax(x, axis, "softmax") if node.length % 2 == 0:
            terms = exp(_own_half(x, axis, chance) - detached_maximum(x, axis))
            weight = _OWN_HALF.shared(Collective(Reduce(terms, axis, "sum"), "reduced"))
            return Collective(terms / weight, "joined", axis)
    return None


def exchanged_halves(node: Node, chance: random.Random) -> Node | None:
    if not isinstance(node, Unary) or any(length % 2 for length in node.shape):
        return None
    return Collective(node.changed(x=Collective(_own_half(node.x, 0, chance), "exchanged")), "joined", 1)


def by_a_kernel(node: Node, chance: random.Random) -> Node | None:
    match node:
        case Binary(x, "-", Reduce(same, 1, "mean")) if same is x:
            columns = x.shape[1]
            return Centred(x, chance.choice([1, 2]) << (columns - 1).bit_length(), columns)
        case Reduce(x, 0, "sum") if not x.needs_grad:
            return ColumnSums(x, x.shape[0])
    return None


def dropout_respelled(node: Node, chance: random.Random) -> Node | None:
    if not isinstance(node, Dropout):
        return None
    templates = ["({x} * F.dropout(torch.ones({x}.shape), {rate}))", "checkpoint(F.dropout, {x}.contiguous(), {rate})"]
    return node.changed(template=chance.choice(templates))


RULES = {
    "sharded": [gathered_halves, reduced_halves, exchanged_halves],
    "triton": [by_a_kernel],
    "random": [dropout_respelled],
}
