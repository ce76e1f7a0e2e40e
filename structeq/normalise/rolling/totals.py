"""Chains of additions that gather one term from each trip of a loop, as single sums of all their terms."""

from __future__ import annotations

import collections
from collections.abc import Container, Sequence

from structeq.ir.graph import contiguous_strides
from structeq.normalise.nest import Access, Nest


def totals_in(nodes: Sequence[Nest], in_loops: Container[Nest], fewest: int) -> dict[Nest, tuple[Access, ...]]:
    """For the last addition of each chain outside the loops, its terms, if at least `fewest` of them are trips'."""
    uses = collections.Counter(operand.node for node in nodes for operand in node.operands)

    def is_a_sum(node: Nest) -> bool:
        return node.op == "add" and node.dtype.is_floating_point and node not in in_loops

    def continues(end: Nest, read: Access) -> bool:
        link = read.node
        is_whole = (link.sizes, link.dtype, *read[1:]) == (end.sizes, end.dtype, 0, contiguous_strides(end.sizes))
        return is_a_sum(link) and is_whole and uses[link] == 1

    totals, links = {}, set[Nest]()
    for end in (node for node in reversed(nodes) if is_a_sum(node) and node not in links):
        terms, pending = [], list(end.operands)
        while pending:
            if continues(end, read := pending.pop()):
                links.add(read.node)
                pending += read.node.operands
            else:
                terms.append(read)
        if len(terms) > len(end.operands) and sum(term.node in in_loops for term in terms) >= fewest:
            totals[end] = tuple(terms)
    return totals
