"""Finding the isomorphic parts of two normal graphs.

networkx's matchers do not scale to a whole model, and a hash is no proof. So nodes are paired by their labels, the
paired nodes are cut into small regions, and networkx checks each distinct pair of regions once, with everything
outside the region pinned to its partner.
"""

from __future__ import annotations

import collections
import operator
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import networkx as nx

from structeq.normalise.nest import Nest, NormalGraph, Region

_MAX_REGION = 12

# A region: for each node its description, and for each operand the operand's number, offset and strides.
Outline = tuple[tuple[Hashable, tuple[tuple[int, int, tuple[int, ...]], ...]], ...]


@dataclass
class Matching:
    partners: dict[Nest, Nest]  # from production's nodes to the reference's that compute the same
    matched: list[str]
    unmatched: list[str]
    unmatched_requirements: list[Region]
    has_open_loops: bool  # induction has left something to show, so even a matched result may differ

    @property
    def is_complete(self) -> bool:
        return not self.unmatched and not self.unmatched_requirements and not self.has_open_loops


def match(reference: NormalGraph, production: NormalGraph) -> Matching:
    assert reference.results.keys() == production.results.keys(), "a result would go uncompared"
    by_label = {node.label: node for node in reference.nodes}
    proposed = {node: by_label[node.label] for node in production.nodes if node.label in by_label}
    partners: dict[Nest, Nest] = {}
    verdicts: dict[tuple[Outline, Outline], bool] = {}
    for members in _regions(production, proposed):
        pins = list(dict.fromkeys(o.node for node in members for o in node.operands if o.node not in members))
        if any(pin not in partners for pin in pins):
            continue
        own = _outline(members, pins)
        theirs = _outline([proposed[node] for node in members], [partners[pin] for pin in pins])
        if own is None or theirs is None:
            continue
        own, theirs = _with_relative_offsets(own, theirs)
        if (own, theirs) not in verdicts:
            verdicts[own, theirs] = _are_isomorphic(own, theirs)
        if verdicts[own, theirs]:
            partners |= {node: proposed[node] for node in members}

    def in_reference(region: Region) -> tuple[Nest | None, Any]:
        return partners.get(region.node), region.box

    matched = [name for name, region in production.results.items() if in_reference(region) == reference.results[name]]
    has_open_loops = list(map(in_reference, production.carried)) != reference.carried
    has_open_loops |= any(graph.recurrences or graph.steps for graph in (reference, production))
    unmatched = [name for name, region in production.results.items() if in_reference(region) != reference.results[name]]
    requirements = [region for region in production.requirements if in_reference(region) not in reference.requirements]
    uses: dict[Hashable, Hashable] = {use[:4]: use.paths for use in reference.index_uses}
    requirements += [
        use.indices
        for use in production.index_uses
        if uses.get((in_reference(use.indices), *use[1:4]), "nowhere") not in (None, use.paths)
    ]
    requirements += [*reference.presumptions, *production.presumptions]
    return Matching(partners, matched, unmatched, requirements, has_open_loops)


def _regions(graph: NormalGraph, proposed: dict[Nest, Nest]) -> list[list[Nest]]:
    """Trees of paired nodes, each with its root last, in an order that puts operands first."""
    users = collections.Counter(operand.node for node in graph.nodes for operand in node.operands)
    users.update(region.node for region in graph.roots)
    regions: dict[Nest, list[Nest]] = {}
    for node in graph.nodes:
        if node in proposed:
            members: list[Nest] = []
            for operand in node.operands:
                inner = regions.get(operand.node)
                if (
                    inner
                    and operand.node.operands
                    and users[operand.node] == 1
                    and len(members) + len(inner) < _MAX_REGION
                ):
                    members += regions.pop(operand.node)
            regions[node] = [*members, node]
    return list(regions.values())


def _outline(members: list[Nest], pins: list[Nest]) -> Outline | None:
    """None if a member reads a node that is neither a member nor a pin."""
    numbers = {node: number for number, node in enumerate([*pins, *members])}
    if any(operand.node not in numbers for node in members for operand in node.operands):
        return None
    pinned = [(("pin", number), ()) for number in range(len(pins))]
    described = [
        (
            (node.op, node.attr, node.dtype, node.sizes, node.inner),
            tuple((numbers[operand.node], operand.offset, operand.strides) for operand in node.operands),
        )
        for node in members
    ]
    return (*pinned, *described)


def _with_relative_offsets(first: Outline, second: Outline) -> tuple[Outline, Outline]:
    """Equal offsets become zeros, so that the trips of a loop ask one question."""
    if first != second:
        return first, second
    zeroed = tuple((kind, tuple((source, 0, strides) for source, _, strides in reads)) for kind, reads in first)
    return zeroed, zeroed


def _are_isomorphic(first: Outline, second: Outline) -> bool:
    matcher = nx.isomorphism.DiGraphMatcher(_digraph(first), _digraph(second), operator.eq, operator.eq)
    return matcher.is_isomorphic()


def _digraph(outline: Outline) -> nx.DiGraph[int]:
    graph: nx.DiGraph[int] = nx.DiGraph()
    for number, (description, operands) in enumerate(outline):
        # The number pins every node to its proposed partner, since any of them may be taken as a match later.
        graph.add_node(number, description=description, number=number)
        for position, (source, offset, strides) in enumerate(operands):
            earlier = graph.get_edge_data(source, number, {}).get("reads", ())
            graph.add_edge(source, number, reads=(*earlier, (position, offset, strides)))
    return graph
