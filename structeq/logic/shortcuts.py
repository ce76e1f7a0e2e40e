"""Where a proof read floats as tamer than they are. Each place that it leaned on becomes an assumption."""

from __future__ import annotations

import collections
from collections.abc import Container, Iterator, Sequence

from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.graph import Position
from structeq.logic.blocks import Block, blocks_under
from structeq.logic.definedness import always_shown
from structeq.logic.infinities import Extended
from structeq.logic.lowering import Lowering
from structeq.logic.sweep import Sweep
from structeq.normalise.nest import PASSING, Nest, Region
from structeq.normalise.zeros import sign_of_zero

SMOOTH_SOFTPLUS = Assumption(
    Topic.CONSTANT,
    "under a function that has levelled off, such as tanh, softplus is log1p(exp(x)) above its threshold too: "
    "they agree to 24 digits",
)


def unknowns_in_algebra(nodes: Sequence[Nest], matched: Container[Nest]) -> set[Nest]:
    """The float results of ops with no rule that reach arithmetic which only one of the programs has."""
    calls = {
        node
        for node in nodes
        if node.op == "call" and node.dtype.is_floating_point and not isinstance(node.attr.function, Position)
    }
    if not calls:
        return calls
    # Production reads a matched node under its own name, so labels stand for nodes.
    reached: set[int] = set()
    for node in reversed(nodes):
        passes_on = node.label in reached and node.dtype.is_floating_point and node.op != "call"
        if passes_on or (node not in matched and node.op not in PASSING and node.op != "call"):
            reached.update(operand.node.label for operand in node.operands)
    return {call for call in calls if call.label in reached}


def about_unknowns(
    unknowns: Container[Nest],
    nodes: Sequence[Nest],
    lowering: Lowering,
    results: Sequence[tuple[Sequence[Region], list[Block]]],
) -> Iterator[Assumption]:
    """The algebra takes them for real numbers. That needs no saying for a result that is finite only if they are.

    Each result comes as both programs' regions, and the blocks of the reference's.
    """
    beneath: dict[int, frozenset[Nest]] = collections.defaultdict(frozenset)  # by label
    for node in nodes:
        own = [node] if node in unknowns else []
        operands = [] if node.op == "call" else [beneath[operand.node.label] for operand in node.operands]
        beneath[node.label] = frozenset(own).union(*operands)
    blocks: dict[Nest, set[Block]] = collections.defaultdict(set)
    for (node, _), value in lowering.done.items():
        if node in unknowns and isinstance(value, Extended):
            blocks[node].add(value.finite[0])
    hidden: set[Nest] = set()
    for regions, expected in results:
        if read := {node for region in regions for node in beneath[region.node.label]} - hidden:
            shown = always_shown(expected)
            hidden.update(node for node in read if not blocks[node] <= shown)
    for origin in dict.fromkeys(node.origins[0] for node in nodes if node in hidden and node.origins):
        yield Assumption(Topic.OPAQUE, f"{origin.name} at {origin.site.frame}, which has no rule, gives finite numbers")


def about_rankings(lowering: Lowering, sweep: Sweep) -> Iterator[Assumption]:
    """Two rankings were taken for one, although they rank different rising functions of a row."""
    spellings: dict[tuple[Block, ...], dict[tuple[object, ...], Nest]] = collections.defaultdict(dict)
    for block, node, dropped in lowering.rankings:
        merged = sweep.image[block][0] if block in sweep.image else block
        spellings[tuple(operand for operand, _ in merged.operands[1:])][dropped] = node
    rounding = (nodes[max(nodes, key=len)] for nodes in spellings.values() if len(nodes) > 1)
    for frame in dict.fromkeys(node.origins[0].site.frame for node in rounding):
        yield Assumption(Topic.DOMAIN, f"rounding makes no ties among the values that are ranked at {frame}")


def about_zeros(lowering: Lowering, sweep: Sweep, unmatched: Container[Nest]) -> Iterator[Assumption]:
    """The reference goes on from a division by zero, and production spells that divisor in another way."""
    poles = {block.operands[0][0] for block in sweep.passed_poles if block.attr == "nonzero"}
    if not poles:
        return
    for (node, _), value in lowering.done.items():
        is_respelled = node.op in ("div", "rsqrt", "pow") and node.operands[node.op == "div"].node in unmatched
        if is_respelled and isinstance(value, Extended) and not poles.isdisjoint(blocks_under([value.finite[0]])):
            yield sign_of_zero(node.origins[0])
