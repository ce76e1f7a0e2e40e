"""Which node of the programs a disputed claim is about."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from structeq.logic.blocks import Block, Ref, blocks_under
from structeq.logic.infinities import Extended
from structeq.logic.lowering import Lowering
from structeq.logic.second_opinion.claims import Claim
from structeq.normalise.nest import Nest


def node_of(claim: Claim, lowerings: Iterable[Lowering], image: Mapping[Block, Ref]) -> Nest | None:
    """The first that computes its left side, or else the newest block of its window that some node computes."""
    nodes: dict[Block, Nest] = {}
    seen: set[Block] = set()
    for lowering in lowerings:
        for (node, _), value in lowering.done.items():
            if not isinstance(value, Extended):
                continue
            for block in blocks_under((part for part, _ in value), seen):
                seen.add(block)
                if node.origins and block.op != "const":
                    nodes.setdefault(block, node)
                    nodes.setdefault(image[block][0] if block in image else block, node)
    newest_first = sorted([*claim.opened, *claim.unknowns], key=lambda block: -block.serial)
    return next((nodes[block] for block in (claim.left[0], *newest_first) if block in nodes), None)
