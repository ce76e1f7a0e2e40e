"""Where a block may be undefined, what it holds there, and whether a result would show that."""

from __future__ import annotations

import enum
from collections.abc import Iterable
from typing import NamedTuple

from structeq.ir.primitives import KEEPING_INFINITY
from structeq.logic.blocks import REAL, Block, Ref, blocks_under


class Gives(enum.IntEnum):
    """What is known of a value where it is undefined. Each says more than the one before."""

    ANYTHING = 0
    NOT_FINITE = 1
    NAN = 2


class Failure(NamedTuple):
    """A block is undefined where `condition` holds."""

    condition: Ref
    origin: Block  # the `require` that it comes from
    gives: Gives


_GIVES = {"nonzero": Gives.NOT_FINITE, "finite": Gives.NOT_FINITE, "nonnegative": Gives.NAN, "true": Gives.NAN}


def what_it_gives(require: Block) -> Gives:
    is_uninitialised = require.operands[0][0].op == "leaf" and require.attr == "true"
    return Gives.ANYTHING if is_uninitialised else _GIVES[require.attr]


def passes_on(block: Block) -> Gives | None:
    """The least that an undefined operand must give for the block to give the same. `exp(-inf)` is an ordinary 0."""
    op, attr = block.op, block.attr
    if op == "require":
        return Gives.NOT_FINITE
    is_arithmetic = op in ("add", "mul", "sum", "pow", "fn", "max", "maximum", "greatest")
    if block.kind != REAL or not is_arithmetic or isinstance(attr, tuple):
        return None
    keeps_infinity = op in ("add", "mul", "sum") or (attr > 0 if op == "pow" else attr in KEEPING_INFINITY)
    return Gives.NOT_FINITE if keeps_infinity else Gives.NAN


def what_shows(results: Iterable[Block]) -> dict[Block, Gives]:
    """The blocks in which a NaN anywhere, or even an infinity, leaves a result that is not finite."""
    shows = dict.fromkeys(results, Gives.NOT_FINITE)
    for block in reversed(blocks_under(shows)):
        if block not in shows or (passed := passes_on(block)) is None:
            continue
        needed = max(shows[block], passed)
        values = block.operands[:1] if block.op == "require" else block.operands
        for operand, _ in values:
            shows[operand] = min(shows.get(operand, needed), needed)
    return shows


def always_shown(results: Iterable[Block]) -> set[Block]:
    """The blocks in which an infinity, as well as a NaN, leaves a result that is not finite."""
    return {block for block, least in what_shows(results).items() if least == Gives.NOT_FINITE}
