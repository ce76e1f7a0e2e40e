"""Running maxima and running choices, whose links look alike on samples: a late tile seldom changes anything."""

from __future__ import annotations

import itertools

from structeq.logic.blocks import Block

_MAX_SHORT = 5  # options. So few are often redundant, as the bounds of two clamps are


def _options_among(block: Block) -> list[Block]:
    """The operands that the block chooses from."""
    start = {"maximum": 0, "greatest": 0, "where": 1}.get(block.op, len(block.operands))
    return [operand for operand, _ in block.operands[start:]]


class Chains:
    """Tells the links of a long chain apart by the values that they choose from. Blocks come after their operands."""

    def __init__(self) -> None:
        self._options: dict[Block, int] = {}  # one bit for each
        self._bits = (1 << position for position in itertools.count())
        self._by_options: dict[int, Block] = {}

    def _of(self, block: Block) -> int:
        if block not in self._options:
            options = 0
            for operand in _options_among(block):
                options |= self._options.get(operand) or self._options.setdefault(operand, next(self._bits))
            if not options:
                return 0
            self._options[block] = options
        return self._options[block]

    def add(self, block: Block) -> None:
        if (options := self._of(block)).bit_count() > _MAX_SHORT:
            self._by_options.setdefault(options, block)

    def twins(self, block: Block) -> list[Block]:
        """An earlier link with the same options, which the many that look like it would hide."""
        twin = self._by_options.get(self._of(block))
        return [] if twin is None else [twin]

    def are_apart(self, first: Block, second: Block) -> bool:
        """Whether one is a long chain, and the other has only some of its options."""
        own, theirs = self._of(first), self._of(second)
        both = own | theirs
        return 0 != own != theirs != 0 and both in (own, theirs) and both.bit_count() > _MAX_SHORT
