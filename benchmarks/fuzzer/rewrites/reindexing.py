"""Computing on rearranged elements, and spelling masks and moves by arithmetic on indices."""

import math
import random
from collections.abc import Callable

from benchmarks.fuzzer.graphs import as_float, detached_maximum, exp, kept, positions, walk
from benchmarks.fuzzer.nodes import (
    Along,
    Binary,
    Cat,
    Constant,
    Cumsum,
    DiagonalBlocks,
    Flip,
    Gather,
    Kind,
    Matmul,
    Node,
    Pad,
    Ranked,
    Reduce,
    Repeat,
    Reshape,
    Roll,
    Scatter,
    Slice,
    Softmax,
    Transpose,
    Triangle,
    Trues,
    Unary,
    Where,
)
from benchmarks.fuzzer.rewrites.moves import Move, moved, moved_inside, some_axis

Rearrangement = Callable[[Node, int], Node]
Permutation = tuple[Rearrangement, Rearrangement]  # and its inverse


def _lying_along(vector: Node, axis: int) -> Node:
    return vector if vector.shape[1 - axis] == 1 else Transpose(vector)


def _by_index(index: Node) -> Rearrangement:
    return lambda x, axis: Gather(x, axis, _lying_along(index, axis))


def _permuted(node: Node, chance: random.Random, choose: Callable[[Node, int], Permutation | None]) -> Node | None:
    """Either a reduction runs in another order, or a value is computed in another order and then put back.

    `choose` is given a value and the axis of it to permute.
    """
    depth = chance.randint(1, 5)
    if isinstance(node, Reduce | Matmul) and chance.random() < 0.6:
        x, axis = (node.x, node.axis) if isinstance(node, Reduce) else (node.left, 1)
        if x.shape[axis] == 1 or not (permutation := choose(x, axis)):
            return None
        move = Move(permutation[0], is_permutation=True)
        if isinstance(node, Reduce):
            return node.changed(x=moved(x, axis, move, depth - 1))
        return moved(x, 1, move, depth - 1) @ moved(node.right, 0, move, depth - 1)
    axis = some_axis(node, chance)
    if node.kind is not Kind.FLOAT or axis is None or not (permutation := choose(node, axis)):
        return None
    there, back = permutation
    inside = moved_inside(node, axis, Move(there, is_permutation=True), depth)
    return back(inside, axis) if inside else None


def flipped(node: Node, chance: random.Random) -> Node | None:
    return _permuted(node, chance, lambda x, axis: (Flip, Flip))


def rolled(node: Node, chance: random.Random) -> Node | None:
    def choose(value: Node, its_axis: int) -> Permutation:
        shift = chance.randrange(1, value.shape[its_axis])
        return (lambda x, axis: Roll(x, axis, shift)), (lambda x, axis: Roll(x, axis, -shift))

    return _permuted(node, chance, choose)


def interleaved(node: Node, chance: random.Random) -> Node | None:
    def choose(value: Node, axis: int) -> Permutation | None:
        length, groups = value.shape[axis], chance.choice([2, 3, 4])
        if length % groups:
            return None
        i, size = positions(axis, length), length // groups
        return _by_index(i % groups * size + i // groups), _by_index(i % size * groups + i // size)

    return _permuted(node, chance, choose)


def in_sorted_order(node: Node, chance: random.Random) -> Node | None:
    """The keys are one line of the earliest value that has the axis."""

    def choose(value: Node, axis: int) -> Permutation | None:
        length = value.shape[axis]
        keys = next((x for x in walk(value) if x.kind is Kind.FLOAT and x.shape[axis] == length), None)
        if keys is None or keys.may_be_infinite:
            return None
        order = Ranked(Slice(keys, 1 - axis, 0, 1), axis, part="indices")
        inverses = [_by_index(Ranked(order, axis, part="indices")), lambda x, axis: Scatter(x, axis, order, length)]
        return _by_index(order), chance.choice(inverses)

    return _permuted(node, chance, choose)


def _transpose_inside(node: Node, depth: int) -> Node | None:
    def deeper(operand: Node) -> Node:
        if isinstance(operand, Constant):
            return operand
        return (_transpose_inside(operand, depth - 1) if depth > 1 else None) or Transpose(operand)

    match node:
        case Unary() | Binary() | Where():
            return node.mapped(deeper)
        case Along():
            return node.mapped(deeper).changed(axis=1 - node.axis)
        case Matmul(left, right):
            return deeper(right) @ deeper(left)
        case Triangle(x, function, diagonal):
            return Triangle(deeper(x), "triu" if function == "tril" else "tril", -diagonal)
    return None


def transposed(node: Node, chance: random.Random) -> Node | None:
    inside = _transpose_inside(node, chance.randint(1, 5))
    return Transpose(inside) if inside else None


def reshaped(node: Node, chance: random.Random) -> Node | None:
    if not isinstance(node, Unary | Binary | Where):
        return None
    if not all(operand.shape == node.shape or isinstance(operand, Constant) for operand in node.operands):
        return None
    count = math.prod(node.shape)
    rows = chance.choice([rows for rows in (1, 2, 3, 4, node.shape[1], count) if count % rows == 0])
    inside = node.mapped(lambda x: x if isinstance(x, Constant) else Reshape(x, (rows, count // rows)))
    return Reshape(inside, node.shape)


def _triangle_by_comparison(node: Triangle, chance: random.Random) -> Node:
    row, column, diagonal = positions(0, node.shape[0]), positions(1, node.shape[1]), node.diagonal
    if node.function == "tril":
        return chance.choice([column <= row + diagonal, column - row < diagonal + 1, row - column >= -diagonal])
    return chance.choice([column >= row + diagonal, column - row > diagonal - 1, row - column <= -diagonal])


def mask_by_comparisons(node: Node, chance: random.Random) -> Node | None:
    match node:
        case Triangle(x):
            mask = _triangle_by_comparison(node, chance)
            while isinstance(x, Triangle):
                mask, x = mask & _triangle_by_comparison(x, chance), x.x
            if x.kind is Kind.BOOL:
                return mask if isinstance(x, Trues) else mask & x
            return chance.choice([kept(mask, x), x * mask])
        case DiagonalBlocks((rows, columns), side):
            row, column = positions(0, rows), positions(1, columns)
            first = row - row % side
            return chance.choice([(row // side).equals(column // side), (first <= column) & (column < first + side)])
    return None


def mask_after_the_exponential(node: Node, chance: random.Random) -> Node | None:
    match node:
        case Softmax(Where(mask, scores, Constant(fill)) as masked, axis, "softmax") if fill == -math.inf:
            weights = kept(mask, exp(scores - detached_maximum(masked, axis)))
            return weights / Reduce(weights, axis, "sum")
    return None


def move_by_arithmetic(node: Node, chance: random.Random) -> Node | None:
    if isinstance(node, Transpose):
        rows, columns = node.shape
        i = positions(1, rows * columns)
        flat = Reshape(node.x, (1, rows * columns))
        return Reshape(Gather(flat, 1, i % columns * rows + i // columns), node.shape)
    if not isinstance(node, Along) or node.length == 1:
        return None
    axis, length = node.axis, node.length
    i = positions(axis, node.new_length)
    match node:
        case Flip(x):
            return Gather(x, axis, length - 1 - i)
        case Repeat(x, _, times):
            return Gather(x, axis, i // times)
        case Roll(x, _, shift) if cut := -shift % length:
            halves = Slice(x, axis, cut, length), Slice(x, axis, 0, cut)
            return chance.choice([Gather(x, axis, (i - shift) % length), Cat(halves, axis)])
        case Pad(x, _, before, after) if before == -after and x.kind is Kind.FLOAT:
            return kept(i >= before if before > 0 else i < length + before, Roll(x, axis, before))
    return None


def cumsum_respelled(node: Node, chance: random.Random) -> Node | None:
    if not isinstance(node, Cumsum):
        return None
    x, axis = node.x, node.axis
    row, column = positions(0, node.length), positions(1, node.length)
    by_matmul = x @ as_float(row <= column) if axis else as_float(row >= column) @ x
    from_the_end = Reduce(x, axis, "sum") - Flip(Cumsum(Flip(x, axis), axis), axis) + x
    return chance.choice([by_matmul, from_the_end])


def index_respelled(node: Node, chance: random.Random) -> Node | None:
    """As a product with a one-hot matrix, or as a flat offset."""
    if not isinstance(node, Gather | Scatter) or node.kind is not Kind.FLOAT:
        return None
    x, axis, index = node.x, node.axis, node.index
    places = node.length if isinstance(node, Gather) else node.new_length
    if node.shares_its_index and places <= 256 and chance.random() < 0.6:
        one_hot = as_float(index.equals(positions(1 - axis, places)))
        weights = one_hot if isinstance(node, Gather) else Transpose(one_hot)
        return x @ weights if axis else weights @ x
    if isinstance(node, Scatter):
        return None
    rows, columns = x.shape
    offsets = positions(0, rows) * columns + index if axis else index * columns + positions(1, columns)
    flat = Gather(Reshape(x, (rows * columns, 1)), 0, Reshape(offsets, (math.prod(node.shape), 1)))
    return Reshape(flat, node.shape)


def ranking_respelled(node: Node, chance: random.Random) -> Node | None:
    """Which of equal values `topk` takes is open, so its other spellings are for values with no gradient."""
    if isinstance(node, Reduce) and node.function == "amax" and not node.needs_grad:
        return Ranked(node.x, node.axis, descending=True, count=1)
    if not isinstance(node, Ranked) or node.part != "values":
        return None
    spellings = [Gather(node.x, node.axis, node.changed(part="indices"))]
    if node.count is None or not node.needs_grad:
        spellings.append(Unary(node.changed(x=Unary(node.x, "neg"), descending=not node.descending), "neg"))
    if node.count is not None and not node.needs_grad:
        spellings.append(Slice(node.changed(count=None), node.axis, 0, node.count))
    return chance.choice(spellings)


_REARRANGING = [flipped, rolled, interleaved, in_sorted_order, transposed, reshaped]
_RESPELLING = [
    mask_by_comparisons,
    mask_after_the_exponential,
    move_by_arithmetic,
    cumsum_respelled,
    index_respelled,
    ranking_respelled,
]
RULES = _REARRANGING + 5 * _RESPELLING  # these apply to few ops, and the others to nearly all
