"""Moving a selection of an axis, such as a tile or a permutation, from a result to the operands that give it."""

import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.fuzzer.nodes import (
    Along,
    Arange,
    Binary,
    Cumsum,
    Gather,
    Matmul,
    Node,
    Norm,
    Pad,
    Reduce,
    Slice,
    Softmax,
    Transpose,
    Triangle,
    Trues,
    Unary,
    Where,
    resized,
)


class Move(NamedTuple):
    applied_to: Callable[[Node, int], Node]  # a value and its axis
    shared: Callable[[Node], Node] = lambda node: node  # what becomes of an operand that lacks the axis
    is_permutation: bool = False
    bounds: tuple[int, int] | None = None  # of a tile


def tile(start: int, stop: int) -> Move:
    return Move(lambda node, axis: Slice(node, axis, start, stop), bounds=(start, stop))


def tiles(length: int, chance: random.Random) -> list[Move]:
    """At least two: even, with a short last one, or cut anywhere."""
    count = min(chance.choices([2, 3, 4, 8], [10, 5, 4, 1])[0], length)
    match chance.choice(["even", "even", "short last", "anywhere"]):
        case "even":
            cuts = range(0, length, -(-length // count))
        case "short last":
            cuts = range(0, length, min(1 << (length // count).bit_length(), length - 1))
        case _:
            cuts = [0, *sorted(chance.sample(range(1, length), count - 1))]
    return [tile(start, stop) for start, stop in itertools.pairwise([*cuts, length])]


def some_axis(node: Node, chance: random.Random) -> int | None:
    """Mostly the longer one, and none that broadcasts."""
    weights = [(length - 1) ** 0.5 for length in node.shape]
    return chance.choices([0, 1], weights)[0] if any(weights) else None


def moved(node: Node, axis: int, move: Move, depth: int) -> Node:
    """The move of the node's value, made up to `depth` ops earlier."""
    if node.shape[axis] == 1:
        return move.shared(node)
    return (moved_inside(node, axis, move, depth) if depth else None) or move.applied_to(node, axis)


def moved_inside(node: Node, axis: int, move: Move, depth: int) -> Node | None:
    """As `moved`, or None if the node's own op does not commute with the move."""

    def deeper(operand: Node, its_axis: int = axis) -> Node:
        return moved(operand, its_axis, move, depth - 1)

    match node:
        case Unary() | Binary() | Where():
            return node.mapped(deeper)
        case Along() if node.axis != axis:
            return node.mapped(deeper)
        case Softmax() | Norm() if move.is_permutation:
            return node.mapped(deeper)
        case Gather(x, _, index):
            return Gather(move.shared(x), axis, deeper(index))
        case Transpose(x):
            return Transpose(deeper(x, 1 - axis))
        case Matmul(left, right):
            return move.shared(left) @ deeper(right) if axis else deeper(left) @ move.shared(right)
    return _tile_of(node, axis, *move.bounds, deeper) if move.bounds else None


def _tile_of(node: Node, axis: int, start: int, stop: int, deeper: Callable[[Node], Node]) -> Node | None:
    """For the ops that see positions."""
    match node:
        case Arange():
            return Arange(axis, node.start + start, node.start + stop)
        case Trues(size):
            return Trues(resized(size, axis, stop - start))
        case Triangle(x, function, diagonal):
            return Triangle(deeper(x), function, diagonal - start if axis else diagonal + start)
        case Cumsum(x):
            within = Cumsum(deeper(x), axis)
            return within + Reduce(Slice(x, axis, 0, start), axis, "sum") if start else within
        case Pad(x, _, before):
            first, last = max(start - before, 0), min(stop - before, node.length)
            if first < last:
                return Pad(Slice(x, axis, first, last), axis, first + before - start, stop - before - last)
    return None
