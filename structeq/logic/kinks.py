"""How each block depends on the real inputs, which says whether an equation about it holds only at kinks."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Sequence

from structeq.index.strided import Box, are_disjoint
from structeq.ir.graph import Variable
from structeq.ir.primitives import NOWHERE_CONSTANT
from structeq.logic.algebra import dependence
from structeq.logic.algebra.dependence import Dependence
from structeq.logic.blocks import REAL, Block, blocks_under


class Kinks:
    def __init__(self) -> None:
        self._known: dict[Block, Dependence] = {}
        self._boxes: dict[Variable, list[tuple[Box, int]]] = collections.defaultdict(list)  # each with its own bit
        self._bits = (1 << position for position in itertools.count())

    def dependence(self, root: Block) -> Dependence:
        for block in blocks_under([root], self._known):
            self._known[block] = self._describe(block).within(block.range)
        return self._known[root]

    def relations(self, blocks: Sequence[Block]) -> Hashable:
        """All that a lemma which waives a kink may use about how its unknowns depend on each other."""
        parts = [self.dependence(block) for block in blocks]

        def readers(bits: int) -> tuple[bool, ...]:
            return tuple(bool(bits & part.sources) for part in parts)

        drivers = (frozenset((apart, readers(bits)) for bits, apart in part.drivers.items()) for part in parts)
        return tuple(zip(drivers, (part.is_nonzero for part in parts)))

    def _describe(self, block: Block) -> Dependence:
        op = block.op
        if op == "leaf":
            return self._of_leaf(block)
        operands = list(dict.fromkeys(block.operands)) if op in ("mul", "sum") else block.operands  # x * x is a power
        parts = [self._known[operand].renamed(args) for operand, args in operands]
        if op == "add":
            return dependence.of_sum(parts)
        if op == "mul":
            return dependence.of_product(parts)
        if op == "sum":
            bound = range(len(block.sizes), len(block.sizes) + len(block.inner))
            return dependence.of_reduction(dependence.of_product(parts), bound)
        if op in ("pow", "require"):
            return parts[0]
        if op == "where":
            return dependence.of_choice(parts[1:], parts[:1])
        if op in ("max", "maximum", "greatest"):
            return dependence.of_choice(parts)
        if op == "fn" and block.attr in NOWHERE_CONSTANT:
            return dependence.of_nowhere_constant(parts[0])
        return dependence.of_any_function(parts)

    def _of_leaf(self, block: Block) -> Dependence:
        source, box = block.attr[:2]
        if isinstance(source, Block):  # a value that may be undefined
            return dependence.of_any_function([self.dependence(source)])
        if not isinstance(source, Variable) or block.kind != REAL or block.range.low == block.range.high:
            return Dependence()
        if source.kind == "carried":  # it is computed, so it may lie at a kink on a whole region of inputs
            return Dependence(-1)
        own, is_expanded = next(self._bits), source.meta.is_expanded
        bits = own + sum(bit for other, bit in self._boxes[source] if is_expanded or not are_disjoint(box, other))
        self._boxes[source].append((box, own))
        apart = range(len(block.sizes) if box.is_nested and not is_expanded else 0)
        return Dependence(bits, {bits: frozenset(apart)}, True)
