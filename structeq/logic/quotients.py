"""Quotients that are 0 / 0 wherever their divisor is 0, as a mean over no tokens is.

That is NaN and no infinity, so such inputs lie outside the domain, and production may guard against them as it likes.
"""

from __future__ import annotations

import collections
import functools

from structeq.logic.blocks import Block, Ref

_MAX_DEPTH = 16  # of the ops between a quotient and the mask that both its parts have

Place = tuple[int | None, ...]  # for each index of a block, the quotient's that it is given, or None for all values


def divisor_of_zero_by_zero(product: Block) -> Block | None:
    """The divisor, if the block is a quotient that is NaN wherever that is 0."""
    if product.op != "mul":
        return None
    for numerator, (inverse, args) in (product.operands, product.operands[::-1]):
        if inverse.op != "require" or inverse.attr != "nonzero" or inverse.operands[0][0].op != "pow":
            continue
        divisor, place = _operand(inverse.operands[1], args)
        if numerator[0].varies and not divisor.may_be_undefined and _Zeros(divisor, place).has(*numerator):
            return divisor
    return None


def _operand(operand: Ref, place: Place) -> tuple[Block, Place]:
    """Indices beyond the place are reduced over."""
    block, args = operand
    return block, tuple(place[var] if var < len(place) else None for var in args)


def _zero_with(block: Block) -> list[Ref]:
    """The operands that are 0 if the block is."""
    op, operands = block.op, list(dict.fromkeys(block.operands))
    if op in ("mul", "sum"):
        factors = [operand for operand in operands if not operand[0].range.is_positive]
        is_a_square = len(operands) < len(block.operands)
        return factors if len(factors) == 1 and (op == "mul" or is_a_square or factors[0][0].range.low >= 0) else []
    if op in ("add", "max", "maximum", "greatest", "or", "any"):
        return operands if all(operand.range.low >= 0 for operand, _ in operands) else []
    return operands if op == "pow" or (op == "fn" and block.attr == "abs") else []


class _Zeros:
    """What is 0, given that one block is."""

    def __init__(self, root: Block, place: Place) -> None:
        self._known: dict[Block, set[Place]] = collections.defaultdict(set)
        self._true: dict[Block, set[Place]] = collections.defaultdict(set)
        self.has = functools.cache(self._has)
        pending = [(root, place)]
        while pending:
            block, place = pending.pop()
            if place not in self._known[block]:
                self._known[block].add(place)
                pending += [_operand(operand, place) for operand in _zero_with(block)]
                if block.op == "not":
                    condition, where = _operand(block.operands[0], place)
                    self._true[condition].add(where)

    def _has(self, block: Block, place: Place, depth: int = 0) -> bool:
        if _covers(self._known[block], place) or (block.op == "const" and not block.attr.rational):
            return True
        if depth == _MAX_DEPTH:
            return False
        operands = [_operand(operand, place) for operand in block.operands]
        are_zero = (self.has(*operand, depth + 1) for operand in operands)
        if block.op == "where":
            (condition, where), (is_false, chosen, other) = operands[0], are_zero
            return (chosen or is_false) and (other or _covers(self._true[condition], where))
        if block.op in ("mul", "sum", "and"):
            return any(are_zero)
        return block.op == "add" and all(are_zero)


def _covers(known: set[Place], place: Place) -> bool:
    return any(all(own is None or own == asked for own, asked in zip(other, place)) for other in known)
