"""Walking and editing graphs, and the small expressions that many rewrites build."""

import functools
import operator
from collections.abc import Iterable, Mapping

from benchmarks.fuzzer.nodes import Arange, Constant, Node, Reduce, Unary, Where


def walk(root: Node, into_bodies: bool = False) -> list[Node]:
    """Each node once, after its operands."""
    seen: dict[Node, None] = {}

    def visit(node: Node) -> None:
        if node not in seen:
            for child in node.children if into_bodies else node.operands:
                visit(child)
            seen[node] = None

    visit(root)
    return list(seen)


def substituted(root: Node, replacements: Mapping[Node, Node]) -> Node:
    @functools.cache
    def visit(node: Node) -> Node:
        return replacements.get(node) or node.mapped(visit)

    return visit(root)


def positions(axis: int, length: int) -> Node:
    return Arange(axis, 0, length)


def kept(condition: Node, x: Node) -> Node:
    return Where(condition, x, Constant(0.0))


def as_float(condition: Node) -> Node:
    return kept(condition, Constant(1.0))


def total(terms: Iterable[Node]) -> Node:
    return functools.reduce(operator.add, terms)


def exp(x: Node) -> Node:
    return Unary(x, "exp")


def detached_maximum(x: Node, axis: int) -> Node:
    return Reduce(Unary(x, "detach"), axis, "amax")
