"""The normal form takes `x + 0` for `x`, although the sum turns -0.0 into 0.0. Only a division shows that."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import torch

from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.graph import Graph, Node, op_names
from structeq.ir.primitives import FUNCTIONS, PRIMITIVES
from structeq.normalise.nest import Nest, NormalGraph
from structeq.runtime import private

_KEEPING_SIGNS = op_names("""
    mul div pow where masked_fill clone _to_copy cat stack flip roll
    index index_select gather as_strided_scatter _unsafe_view
""")


def _keeps_signs(node: Node) -> bool:
    """Whether the sign of a zero among its operands may show in its result."""
    return node.name in _KEEPING_SIGNS or node.is_view or (node.name in FUNCTIONS and _tells_zeros_apart(node.name))


@functools.cache
def _tells_zeros_apart(name: str) -> bool:
    with private.outside_modes():
        results = PRIMITIVES[name].function(torch.tensor([-0.0, 0.0], device="cpu"))
        return bool(results[0].signbit() != results[1].signbit())


def sign_of_zero(division: Node) -> Assumption:
    return Assumption(Topic.DOMAIN, f"the divisor at {division.site.frame} is not a zero whose sign matters")


def about_zeros(reference: NormalGraph, production: NormalGraph) -> list[Assumption]:
    """For each divisor that only one of the programs has added zero to."""
    both = reference.unsigned_divisors | production.unsigned_divisors
    shared = reference.unsigned_divisors.keys() & production.unsigned_divisors.keys()
    return [sign_of_zero(division) for label, division in both.items() if label not in shared]


def unsigned_divisors(graph: Graph, added_zero: Mapping[Node, Nest]) -> dict[int, Node]:
    """For the label of each such sum that reaches a divisor, the division."""
    if not added_zero:
        return {}
    divisions: dict[Node, Node] = {}
    for node in reversed(graph.nodes):
        if node in divisions and _keeps_signs(node):
            divisions |= dict.fromkeys(node.inputs, divisions[node])
        if isinstance(divisor := _divisor(node), Node) and divisor.varies:
            divisions[divisor] = node
    return {term.label: divisions[node] for node, term in added_zero.items() if node in divisions}


def _divisor(node: Node) -> object:
    if not node.inputs:
        return None
    if node.name == "pow":
        return node.args[0] if isinstance(node.args[1], int | float) and node.args[1] < 0 else None
    position = {"div": 1, "addcdiv": 2, "reciprocal": 0, "rsqrt": 0}.get(node.name)
    return None if position is None else node.args[position]
