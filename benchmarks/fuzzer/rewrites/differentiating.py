"""Replacing a region of a graph by an `autograd.Function`, whose backward comes from rules of our own."""

import itertools
import random

from benchmarks.fuzzer.graphs import as_float, exp, kept, positions, substituted, walk
from benchmarks.fuzzer.nodes import (
    Along,
    Argument,
    Binary,
    Cat,
    Constant,
    Cumsum,
    Expand,
    Flip,
    Gather,
    HandWritten,
    Matmul,
    Node,
    Norm,
    Pad,
    Ranked,
    Reduce,
    Repeat,
    Reshape,
    Roll,
    Scatter,
    Shape,
    Slice,
    Softmax,
    Transpose,
    Triangle,
    Unary,
    Variable,
    Where,
)

_DIFFERENTIABLE = Unary | Binary | Where | Matmul | Transpose | Reshape | Expand | Triangle | Cat | Along

# From the argument x, the result y, and the result's gradient g.
_OF_FUNCTIONS = {
    "neg": lambda x, y, g: Unary(g, "neg"),
    "exp": lambda x, y, g: g * y,
    "log": lambda x, y, g: g / x,
    "sin": lambda x, y, g: g * Unary(x, "cos"),
    "abs": lambda x, y, g: g * Unary(x, "sign"),
    "relu": lambda x, y, g: kept(x > 0, g),
    "square": lambda x, y, g: g * x * 2.0,
    "rsqrt": lambda x, y, g: g * y * y * y * -0.5,
    "tanh": lambda x, y, g: g * (1.0 - y * y),
    "sigmoid": lambda x, y, g: g * y * (1.0 - y),
    "silu": lambda x, y, g: g * (y + Unary(x, "sigmoid") * (1.0 - y)),
}
_OF_OPERATORS = {
    "+": lambda left, right, g: [g, g],
    "-": lambda left, right, g: [g, Unary(g, "neg")],
    "*": lambda left, right, g: [g * right, g * left],
    "/": lambda left, right, g: [g / right, Unary(g * left / right / right, "neg")],
}


def backward_of_a_region(root: Node, chance: random.Random) -> Node | None:
    region = _region(root, chance.choice([1, 2, 3, 5, 20]))
    outside = {operand: None for node in region for operand in node.operands if operand not in region}
    arguments = tuple(node for node in outside if any(isinstance(leaf, Variable) for leaf in walk(node)))
    if not region or any(argument.may_be_infinite for argument in arguments):
        return None
    gradients = _gradients(region, Argument("grad", root.shape), chance)
    parameters = tuple(Argument(f"a{place}", node.shape, node.kind) for place, node in enumerate(arguments))
    inside: dict[Node, Node] = dict(zip(arguments, parameters))
    forward = substituted(root, inside)
    if chance.random() < 0.5:
        inside[root] = Argument("result", root.shape)
    backward = tuple(substituted(gradients[node], inside) if node in gradients else None for node in arguments)
    return HandWritten(arguments, parameters, forward, backward, root.shape)


def _region(root: Node, depth: int) -> list[Node]:
    """The nodes within `depth` of the root that pass a gradient on, each after its operands."""
    members, layer = set(), [root]
    for _ in range(depth):
        layer = [node for node in layer if node.needs_grad and isinstance(node, _DIFFERENTIABLE)]
        members.update(layer)
        layer = list({operand for node in layer for operand in node.operands} - members)
    return [node for node in walk(root) if node in members]


def _gradients(region: list[Node], of_root: Node, chance: random.Random) -> dict[Node, Node]:
    gradients = {region[-1]: of_root}
    for node in reversed(region):
        for operand, gradient in zip(node.operands, _of_operands(node, gradients[node], chance)):
            if operand.needs_grad:
                term = _summed_to(gradient, operand.shape)
                gradients[operand] = gradients[operand] + term if operand in gradients else term
    return gradients


def _summed_to(gradient: Node, shape: Shape) -> Node:
    for axis in (0, 1):
        if gradient.shape[axis] > shape[axis]:
            gradient = Reduce(gradient, axis, "sum")
    return gradient if gradient.shape == shape else Expand(gradient, shape)


def _of_operands(node: Node, g: Node, chance: random.Random) -> list[Node | None]:
    match node:
        case Unary(x, function):
            return [_OF_FUNCTIONS[function](x, node, g)]
        case Binary(left, operator, right):
            return _OF_OPERATORS[operator](left, right, g)
        case Where(condition):
            return [None, kept(condition, g), Where(condition, Constant(0.0), g)]
        case Matmul(left, right):
            return [g @ Transpose(right), Transpose(left) @ g]
        case Transpose() | Triangle():
            return [node.changed(x=g)]
        case Reshape(x):
            return [Reshape(g, x.shape)]
        case Expand():
            return [g]
        case Cat(pieces, axis):
            cuts = itertools.accumulate((piece.shape[axis] for piece in pieces), initial=0)
            return [Slice(g, axis, start, stop) for start, stop in itertools.pairwise(cuts)]
    return [_along_an_axis(node, g, chance)]


def _along_an_axis(node: Along, g: Node, chance: random.Random) -> Node:
    x, axis, length = node.x, node.axis, node.length
    match node:
        case Reduce(function="sum"):
            return g
        case Reduce(function="mean"):
            return g / length
        case Reduce(function="logsumexp"):
            return g * exp(x - node)
        case Reduce(function="amax"):
            ties = as_float(x.equals(node))
            return g * ties / Reduce(ties, axis, "sum")
        case Softmax(function="softmax"):
            return node * (g - Reduce(g * node, axis, "sum"))
        case Softmax(function="log_softmax"):
            return g - exp(node) * Reduce(g, axis, "sum")
        case Norm(function=function, eps=eps):
            if function == "layer_norm":
                x, g = x - Reduce(x, axis, "mean"), g - Reduce(g, axis, "mean")
            scale = Unary(Reduce(x * x, axis, "mean") + eps, "rsqrt")
            return (g - node * Reduce(g * node, axis, "mean")) * scale
        case Cumsum():
            from_the_total = Reduce(g, axis, "sum") - Cumsum(g, axis) + g
            return chance.choice([Flip(Cumsum(Flip(g, axis), axis), axis), from_the_total])
        case Flip():
            return Flip(g, axis)
        case Roll(shift=shift):
            return Roll(g, axis, -shift)
        case Pad(before=before, after=after):
            return Pad(g, axis, -before, -after)
        case Slice(start=start, stop=stop):
            return Pad(g, axis, start, length - stop)
        case Repeat(times=times):
            return Scatter(g, axis, positions(axis, node.new_length) // times, length)
        case Gather(index=index):
            return Scatter(g, axis, index, length)
        case Scatter(index=index):
            return Gather(g, axis, index)
        case Ranked():
            return Scatter(g, axis, node.changed(part="indices"), length)
    raise NotImplementedError(f"there is no gradient rule for {type(node).__name__}")


RULES = [backward_of_a_region]
