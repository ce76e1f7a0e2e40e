"""Which floats hold their values exactly, such as integers that are small enough for their dtype."""

from __future__ import annotations

import math

import torch

from structeq.diagnose.numerics.stretches import operands_of
from structeq.ir.primitives import Result, names_where
from structeq.normalise.nest import MOVES, Nest, NormalGraph
from structeq.runtime import private

SELECTING = MOVES | {"max"} | names_where(lambda primitive: primitive.result is Result.OPERAND)
"""Ops whose elements are among their operands', up to sign."""

_KEEPING = SELECTING | {"remainder", "fmod"}
_TO_WHOLE_NUMBERS = names_where(lambda primitive: primitive.gives_whole_numbers)
_MAX_DEPTH = 12


def whole_numbers_in(dtype: torch.dtype) -> float:
    """The magnitude up to which the dtype holds every integer."""
    return 2 / torch.finfo(dtype).eps


class Exactness:
    def __init__(self, *graphs: NormalGraph) -> None:
        """An input that a program uses whole as an index is no larger than that allows."""
        uses = (use for graph in graphs for use in graph.index_uses if use.indices.node.op == "variable")
        self._indices = {use.indices.node.attr: max(-use.low, use.high - 1, abs(use.ignored or 0)) for use in uses}
        self._magnitudes: dict[Nest, float | None] = {}

    def magnitude(self, node: Nest, depth: int = 0) -> float | None:
        """A guess at a bound on the node's values, if they are whole numbers."""
        if node not in self._magnitudes:
            bound = self._magnitude(node, depth) if depth < _MAX_DEPTH else None
            if not node.dtype.is_floating_point:
                limit = 1 if node.dtype == torch.bool else torch.iinfo(node.dtype).max
                bound = limit if bound is None else min(bound, limit)
            self._magnitudes[node] = bound
        return self._magnitudes[node]

    def _magnitude(self, node: Nest, depth: int) -> float | None:
        op = node.op
        if op in ("const", "variable", "table"):
            return self._of_leaf(node)
        if op == "row":
            return node.inner[0]
        if op in _TO_WHOLE_NUMBERS:
            return 1  # whatever it is, its dtype holds it
        first = 1 if op == "where" else 0
        bounds = [self._read(node, position, depth) for position in range(first, len(node.operands))]
        known = [bound for bound in bounds if bound is not None]
        if not known or len(known) < len(bounds):
            return None
        if op == "remainder":
            return known[1]
        if op in _KEEPING or op in ("cast", "floordiv", "truncdiv") or node.attr == "select":
            return max(known)
        if op in ("mul", "contract", "sum"):
            return math.prod(known) * math.prod(node.inner)
        return sum(known) if op == "add" else None

    def _read(self, node: Nest, position: int, depth: int) -> float | None:
        operand = node.operands[position].node
        return (
            max(map(abs, node.reads(position).bounds)) if operand.op == "iota" else self.magnitude(operand, depth + 1)
        )

    def _of_leaf(self, node: Nest) -> float | None:
        if node.op == "const":
            return abs(node.attr[1]) if float(node.attr[1]).is_integer() else None
        if node.dtype.is_floating_point or node.dtype == torch.bool:
            return None
        if node.op == "table":
            with private.outside_modes():
                return None if node.attr.value.is_meta else float(node.attr.value.double().abs().max())
        declared = math.inf if None in node.attr.bounds else max(map(abs, node.attr.bounds))
        return min(declared, self._indices.get(node.attr, math.inf))

    def loses_integers(self, node: Nest) -> bool:
        """Whether the node is a float that is given whole numbers beyond those that it can hold."""
        return node.dtype.is_floating_point and (self.magnitude(node) or 0) > whole_numbers_in(node.dtype)

    def first_rounding(self, node: Nest, depth: int = 0) -> Nest | None:
        """What makes the node's value inexact: a loss of integers if there is one, or else the last op that rounds."""
        if not node.operands or not node.dtype.is_floating_point or node.op in _TO_WHOLE_NUMBERS or depth > _MAX_DEPTH:
            return None
        operands = operands_of(node)[1:] if node.op == "where" else operands_of(node)
        is_whole = self.magnitude(node) is not None
        if is_whole and not self.loses_integers(node):
            return None
        is_exact = node.op in _KEEPING or node.attr == "select" or _scales_exactly(node)
        if not is_exact and not any(map(self.loses_integers, operands)):
            return node
        inherited = (self.first_rounding(operand, depth + 1) for operand in operands)
        return next(filter(None, inherited), None if is_exact else node)


def _scales_exactly(node: Nest) -> bool:
    if node.op not in ("mul", "div"):
        return False
    factors = operands_of(node)[1:] if node.op == "div" else operands_of(node)
    return any(factor.op == "const" and abs(math.frexp(factor.attr[1])[0]) == 0.5 for factor in factors)
