"""Small mistakes in a graph. A slip is given a node, and returns what to put in its place, or None.

Some are harmless where they land. The judge finds that out.
"""

import random
from collections.abc import Callable

from benchmarks.fuzzer.graphs import kept, positions, substituted, walk
from benchmarks.fuzzer.nodes import (
    Along,
    Arange,
    Binary,
    Cat,
    Centred,
    Collective,
    ColumnSums,
    Constant,
    DiagonalBlocks,
    Dropout,
    Flip,
    HandWritten,
    Indexed,
    Kind,
    Node,
    Norm,
    Pad,
    Ranked,
    Reduce,
    Roll,
    ShapeError,
    Slice,
    Transpose,
    Triangle,
    Unary,
)

_NEAR_OPERATORS = {"<": "<=", "<=": "<", ">": ">=", ">=": ">", "==": ">=", "+": "-", "-": "+", "maximum": "minimum"}
_NEAR_FUNCTIONS = {"tril": "triu", "triu": "tril", "sum": "mean", "mean": "sum", "layer_norm": "rms_norm"}


def off_by_one(node: Node, chance: random.Random) -> Node | None:
    step = chance.choice([-1, 1])
    match node:
        case Triangle():
            return node.changed(diagonal=node.diagonal + step)
        case Roll():
            return node.changed(shift=node.shift + step)
        case Pad():
            return node.changed(before=node.before + step, after=node.after - step)
        case Slice() | Arange():
            return node.changed(start=node.start + step, stop=node.stop + step)
        case Constant(int(value)):
            return Constant(value + step or value + 1)
        case DiagonalBlocks():
            return node.changed(side=node.side + 1)
        case Centred():
            return node.changed(columns=node.columns - 1)
        case ColumnSums():
            return node.changed(rows=node.rows - 1)
    return None


def short_reduction(node: Node, chance: random.Random) -> Node | None:
    """It leaves out its first or its last element."""
    if not (isinstance(node, Reduce) or (isinstance(node, Ranked) and node.count)):
        return None
    start = chance.randrange(2)
    return node.changed(x=Slice(node.x, node.axis, start, start + node.length - 1))


def lost_position(node: Node, chance: random.Random) -> Node | None:
    """One row, column or element is zero."""
    if node.kind is not Kind.FLOAT or not node.operands:
        return None
    axes = chance.choice([[0], [1], [0, 1]])
    lost = [chance.choice([0, length - 1, chance.randrange(length)]) for length in node.shape]
    tests = [positions(axis, node.shape[axis]).differs_from(lost[axis]) for axis in axes]
    return kept(tests[0] if len(tests) == 1 else Binary(tests[0], "|", tests[1]), node)


def wrong_operator(node: Node, chance: random.Random) -> Node | None:
    match node:
        case Binary(operator=operator) if operator in _NEAR_OPERATORS:
            return node.changed(operator=_NEAR_OPERATORS[operator])
        case Triangle(function=function) | Reduce(function=function) | Norm(function=function):
            return node.changed(function=_NEAR_FUNCTIONS[function]) if function in _NEAR_FUNCTIONS else None
        case Ranked():
            return node.changed(descending=not node.descending)
    return None


def wrong_kink(node: Node, chance: random.Random) -> Node | None:
    """Only the gradient at zero is wrong."""
    return kept(node.x >= 0, node.x) if isinstance(node, Unary) and node.function == "relu" else None


def wrong_constant(node: Node, chance: random.Random) -> Node | None:
    match node:
        case Constant() if node.may_be_infinite:
            return Constant(-10.0)
        case Constant(float(value)):
            return Constant(value * chance.choice([2, 0.5, 1.001]) or 0.001)
        case Norm():
            return node.changed(eps=node.eps / 10)
        case Dropout():
            return node.changed(rate=node.rate - 0.05)
        case Centred():
            return node.changed(other=1.0)
    return None


def wrong_axis(node: Node, chance: random.Random) -> Node | None:
    if isinstance(node, Along) and not isinstance(node, Indexed):
        return node.changed(axis=1 - node.axis)
    return node.x if isinstance(node, Transpose) else None


def dropped_term(node: Node, chance: random.Random) -> Node | None:
    match node:
        case Binary(left, "+" | "-" | "*" | "&" | "maximum", right):
            rest = chance.choice([left, right])
            return rest if rest.kind is node.kind and not isinstance(rest, Constant) else None
        case Flip(x) | Roll(x) | Triangle(x) | Collective(x):
            return x
    return None


def wrong_tile(node: Node, chance: random.Random) -> Node | None:
    """One is dropped, or two change places."""
    if not isinstance(node, Cat) or node.kind is not Kind.FLOAT:
        return None
    pieces, place = list(node.pieces), chance.randrange(len(node.pieces))
    if chance.random() < 0.5:
        pieces[place] = pieces[place] * 0.0
    else:
        pieces[place - 1], pieces[place] = pieces[place], pieces[place - 1]
    return node.changed(pieces=tuple(pieces))


def missing_gradient(node: Node, chance: random.Random) -> Node | None:
    if isinstance(node, HandWritten):
        lost = chance.choice([gradient for gradient in node.backward if gradient])
        return node.changed(backward=tuple(None if gradient is lost else gradient for gradient in node.backward))
    if sum(operand.needs_grad for operand in node.operands) < 2:
        return None
    lost = chance.choice([operand for operand in node.operands if operand.needs_grad])
    return node.mapped(lambda operand: Unary(operand, "detach") if operand is lost else operand)


_WEIGHTS: dict[Callable[[Node, random.Random], Node | None], int] = {
    off_by_one: 12,
    short_reduction: 3,
    lost_position: 1,
    wrong_operator: 3,
    wrong_kink: 4,
    wrong_constant: 2,
    wrong_axis: 1,
    dropped_term: 3,
    wrong_tile: 2,
    missing_gradient: 2,
}


def mutated(root: Node, chance: random.Random) -> tuple[Node, str]:
    """The graph with one slip that leaves its shapes valid, and that slip's name."""
    nodes = walk(root, into_bodies=True)
    while True:  # `lost_position` applies to every graph
        (slip,) = chance.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        for node in chance.sample(nodes, len(nodes)):
            if replacement := slip(node, chance):
                graph = substituted(root, {node: replacement})
                if _has_shape_of(root, graph):
                    return graph, slip.__name__.replace("_", " ")


def _has_shape_of(original: Node, graph: Node) -> bool:
    try:
        return [node.shape for node in walk(graph, into_bodies=True)][-1] == original.shape
    except ShapeError:
        return False
