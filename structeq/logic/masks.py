"""Masks that add `finfo.min` where others add `-inf`.

Next to such a number any realistic score vanishes, so its exponential is 0. That fails in a row that is masked
entirely, where the subtracted maximum is as low, so the rule applies only where every such term is accounted for.
"""

from __future__ import annotations

from structeq.logic.blocks import REAL, Block, Blocks, Ref, renamed

MASK_LEVEL = -1e30
"""A constant at or below this is such a mask."""

_MAX_DEPTH = 24


class Masks:
    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._known: dict[Block, Ref | None] = {}
        self.were_used = False

    def exp(self, exponent: Ref) -> Ref:
        blocks = self._blocks
        value, condition = blocks.make("fn", "exp", [exponent]), self.is_masked(exponent)
        if condition is None or condition == blocks.zero or (exponent[0].may_be_undefined and condition == blocks.one):
            return value
        self.were_used = True
        unmasked = blocks.make("fn", "exp", [self._given_no_mask(exponent)])
        return blocks.where(condition, blocks.mul(blocks.zero, value), unmasked)

    def _given_no_mask(self, ref: Ref) -> Ref:
        """An equal value wherever `is_masked` is false: no term of a sum is masked then, nor the chosen branch."""
        blocks, block = self._blocks, ref[0]
        if not block.may_be_huge or block.op not in ("add", "where"):
            return ref
        operands = [renamed(operand, ref[1]) for operand in block.operands]
        if block.op == "add":
            return blocks.add(*map(self._given_no_mask, operands))
        branches = [branch for branch in operands[1:] if self.is_masked(branch) != blocks.one]
        return self._given_no_mask(branches[0]) if len(branches) == 1 else ref

    def is_masked(self, ref: Ref, depth: int = 0) -> Ref | None:
        """When the value has such a mask in it, all else being moderate. None where that is not known."""
        block = ref[0]
        if not block.may_be_huge:
            return self._blocks.zero
        if block not in self._known:
            self._known[block] = self._analyse(block, depth) if depth < _MAX_DEPTH else None
        condition = self._known[block]
        return None if condition is None else renamed(condition, ref[1])

    def _analyse(self, block: Block, depth: int) -> Ref | None:
        blocks, op = self._blocks, block.op
        if op == "const":
            return blocks.one if block.range.high <= MASK_LEVEL else None
        parts = [self.is_masked(operand, depth + 1) for operand in block.operands]
        known = [part for part in parts if part is not None]
        if len(known) < len(parts):
            return None
        if all(part == blocks.zero for part in known):
            return blocks.zero
        if op == "where":
            condition = block.operands[0]
            return blocks.or_(blocks.and_(condition, known[1]), blocks.and_(blocks.not_(condition), known[2]))
        if op == "require":
            return known[0]
        if op in ("add", "maximum", "greatest"):
            return blocks.or_(*known) if op == "add" else blocks.and_(*known)
        if op == "max":
            bound = dict(enumerate(block.inner, len(block.sizes)))
            return blocks.not_(blocks.reduce("any", None, [blocks.not_(known[0])], bound))
        if op == "mul" and blocks.zero in known:
            factor, condition = block.operands[known.index(blocks.zero)], known[1 - known.index(blocks.zero)]
            if factor[0].range.low >= 1e-3:
                return condition
            if factor[0].kind != REAL and factor[0].range.low >= 0:  # as in `(1 - mask) * finfo.min`
                return blocks.and_(blocks.greater(factor, blocks.zero), condition)
        return None
