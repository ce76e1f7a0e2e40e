"""Computing a value in tiles, and concatenating them."""

import random

from benchmarks.fuzzer.nodes import Cat, Kind, Node
from benchmarks.fuzzer.rewrites.moves import moved_inside, some_axis, tile, tiles


def _in_tiles(node: Node, axis: int, chance: random.Random) -> list[Node] | None:
    depth = chance.randint(1, 6)
    pieces = [moved_inside(node, axis, move, depth) for move in tiles(node.shape[axis], chance)]
    return pieces if node.kind is Kind.FLOAT and all(pieces) else None


def along_one_axis(node: Node, chance: random.Random) -> Node | None:
    axis = some_axis(node, chance)
    pieces = None if axis is None else _in_tiles(node, axis, chance)
    return Cat(tuple(pieces), axis) if pieces else None


def along_both_axes(node: Node, chance: random.Random) -> Node | None:
    """Each band of rows is cut in two, at a column of its own."""
    rows, columns = node.shape
    bands = _in_tiles(node, 0, chance) if rows > 1 and columns > 1 else None
    if not bands:
        return None
    depth, joined = chance.randint(1, 3), []
    for band in bands:
        cut = chance.choice([columns // 2, chance.randrange(1, columns)])
        halves = tuple(moved_inside(band, 1, half, depth) for half in (tile(0, cut), tile(cut, columns)))
        if not all(halves):
            return None
        joined.append(Cat(halves, 1))
    return Cat(tuple(joined), 0)


RULES = [along_one_axis, along_one_axis, along_one_axis, along_both_axes]
