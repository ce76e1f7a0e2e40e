"""Splitting a reduction: in parts, in two levels, or online."""

import functools
import math
import random

from benchmarks.fuzzer.graphs import detached_maximum, exp, total
from benchmarks.fuzzer.nodes import (
    Binary,
    Cat,
    Cumsum,
    Matmul,
    Node,
    Norm,
    Pad,
    Ranked,
    Reduce,
    Reshape,
    Scatter,
    Slice,
    Softmax,
    Transpose,
    Triangle,
    Trues,
    Unary,
    Where,
)
from benchmarks.fuzzer.rewrites.moves import Move, moved, tiles


def _can_split(node: Node) -> bool:
    """A maximum of maxima shares its gradient among ties in another way."""
    return isinstance(node, Reduce) and node.length > 1 and not (node.function == "amax" and node.needs_grad)


def _parts(x: Node, axis: int, chance: random.Random) -> list[Node]:
    depth = chance.randint(0, 4)
    return [moved(x, axis, move, depth) for move in tiles(x.shape[axis], chance)]


def _sum_in_parts(x: Node, axis: int, chance: random.Random) -> Node:
    return total(Reduce(part, axis, "sum") for part in _parts(x, axis, chance))


def in_parts(node: Node, chance: random.Random) -> Node | None:
    depth = chance.randint(0, 4)
    match node:
        case Reduce(x, axis, "mean") if _can_split(node):
            return _sum_in_parts(x, axis, chance) / node.length
        case Reduce(x, axis, function) if _can_split(node):
            results = tuple(node.changed(x=part) for part in _parts(x, axis, chance))
            operator = {"sum": "+", "amax": "maximum"}.get(function)
            if operator and chance.random() < 0.7:
                return functools.reduce(lambda left, right: Binary(left, operator, right), results)
            return node.changed(x=Cat(results, axis))
        case Matmul(left, right) if left.shape[1] > 1:
            moves = tiles(left.shape[1], chance)
            return total(moved(left, 1, move, depth) @ moved(right, 0, move, depth) for move in moves)
        case Scatter(_, axis) if node.length > 1:
            cuts = (functools.partial(moved, axis=axis, move=move, depth=depth) for move in tiles(node.length, chance))
            return total(node.mapped(cut) for cut in cuts)
        case Ranked(x, axis, _, int(count), "values") if node.length > 1 and not node.needs_grad:
            best = (node.changed(x=part, count=min(count, part.shape[axis])) for part in _parts(x, axis, chance))
            return node.changed(x=Cat(tuple(best), axis))
    return None


def with_a_carry(node: Node, chance: random.Random) -> Node | None:
    if not isinstance(node, Cumsum) or node.length == 1:
        return None
    pieces: list[Node] = []
    for part in _parts(node.x, node.axis, chance):
        piece = Cumsum(part, node.axis)
        if pieces:
            length = pieces[-1].shape[node.axis]
            piece = piece + Slice(pieces[-1], node.axis, length - 1, length)
        pieces.append(piece)
    return Cat(tuple(pieces), node.axis)


def norm_from_sums(node: Node, chance: random.Random) -> Node | None:
    if not isinstance(node, Norm) or node.length == 1:
        return None

    def mean(x: Node) -> Node:
        return _sum_in_parts(x, node.axis, chance) / node.length

    x, squares = node.x, mean(Unary(node.x, "square"))
    if node.function == "rms_norm":
        return x * Unary(squares + node.eps, "rsqrt")
    centre = mean(x)
    variance = chance.choice([squares - Unary(centre, "square"), mean(Unary(x - centre, "square"))])
    return (x - centre) * Unary(variance + node.eps, "rsqrt")


def in_two_levels(node: Node, chance: random.Random) -> Node | None:
    """The axis is viewed as groups. Where they do not fill it, a sum pads it with zeros."""
    if not (_can_split(node) or isinstance(node, Cumsum)):
        return None
    x = node.x if node.axis else Transpose(node.x)
    (rows, length), size = x.shape, chance.choice([2, 3, 4, 8, 16])
    groups = math.ceil(length / size)
    if padding := groups * size - length:
        if isinstance(node, Reduce) and node.function != "sum":
            return None
        x = Pad(x, 1, 0, padding)
    grouped = Reshape(x, (rows * groups, size))
    if isinstance(node, Reduce):
        result = Reduce(Reshape(Reduce(grouped, 1, node.function), (rows, groups)), 1, node.function)
    else:
        sums = Reshape(Reduce(grouped, 1, "sum"), (rows, groups))
        result = Reshape(Cumsum(grouped, 1) + Reshape(Cumsum(sums, 1) - sums, (rows * groups, 1)), x.shape)
        result = Slice(result, 1, 0, length) if padding else result
    return result if node.axis else Transpose(result)


def _starts_finite(scores: Node, axis: int) -> bool:
    """Otherwise a running maximum could begin as `-inf`, and give NaN."""
    match scores:
        case Where(Triangle(Trues(), "tril", diagonal), unmasked):
            return axis == 1 and diagonal >= 0 and not unmasked.may_be_infinite
    return not scores.may_be_infinite


def _running(scores: Node, axis: int, moves: list[Move], depth: int, values: Node | None) -> tuple[Node, Node, Node]:
    """The maximum, the sum of the exponentials below it, and their product with the values."""
    maximum = weight = product = None
    for move in moves:
        part = moved(scores, axis, move, depth)
        previous, maximum = maximum, detached_maximum(part, axis)
        maximum = Binary(previous, "maximum", maximum) if previous else maximum
        terms = exp(part - maximum)
        own_weight, own_product = Reduce(terms, axis, "sum"), values and terms @ moved(values, 0, move, depth)
        if previous:
            correction = exp(previous - maximum)
            own_weight, own_product = weight * correction + own_weight, values and product * correction + own_product
        weight, product = own_weight, own_product
    return maximum, weight, product


def online_softmax(node: Node, chance: random.Random) -> Node | None:
    match node:
        case Matmul(Softmax(scores, 1 as axis, "softmax"), values):
            pass
        case Softmax(scores, axis) | Reduce(scores, axis, "logsumexp"):
            values = None
        case _:
            return None
    if scores.shape[axis] == 1 or not _starts_finite(scores, axis):
        return None
    maximum, weight, product = _running(scores, axis, tiles(scores.shape[axis], chance), chance.randint(0, 4), values)
    if values:
        return product / weight
    if node.function == "softmax":
        return exp(scores - maximum) / weight
    logsumexp = maximum + Unary(weight, "log")
    return logsumexp if isinstance(node, Reduce) else scores - logsumexp


RULES = [in_parts, with_a_carry, norm_from_sums, in_two_levels, online_softmax]
