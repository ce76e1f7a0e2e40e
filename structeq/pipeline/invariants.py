"""Opening a scan at the invariants that a user states, so that each trip starts from the stated values."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch

from structeq.ir.graph import Meta, Node, Variable, substitute
from structeq.ir.scans import Scan

aten = torch.ops.aten


def opened(node: Node, stated: Mapping[int, Node]) -> tuple[Node, dict[int, Node]]:
    """`stated` has a row for each trip, with what a carried parameter is after it, by the parameter's position.

    Also gives the rows that the trips then compute. If those are the stated ones, both scans have one result.
    """
    scan: Scan = node.op
    initials, rows, shared = scan.by_kind(node.args)
    befores, afters = ({place: _row_like(scan.carried[place]) for place in stated} for _ in range(2))
    replacements = {scan.carried[place]: before for place, before in befores.items()}
    results = substitute([*scan.updates, *scan.collected], replacements)
    updates, collected = results[: len(scan.updates)], results[len(scan.updates) :]
    new = Scan(
        scan.count,
        scan.carried,
        (*scan.sliced, *befores.values(), *afters.values()),
        scan.shared,
        tuple(afters.get(place, update) for place, update in enumerate(updates)),
        (*collected, *(updates[place] for place in stated)),
    )
    shifted = [_before_each_trip(initials[place], after) for place, after in stated.items()]
    whole = Node(new, (*initials, *rows, *shifted, *stated.values(), *shared), {}, new.meta, node.site)
    positions = enumerate(stated, start=len(scan.meta))
    return whole, {place: Node(operator.getitem, (whole, at), {}, new.meta[at], node.site) for at, place in positions}


def _row_like(parameter: Node) -> Node:
    return Node(Variable("row", "input", parameter.meta), (), {}, parameter.meta, parameter.site)


def _before_each_trip(initial: Node, after: Node) -> Node:
    count, *shape = after.meta.shape

    def rows(op: Any, length: int, *args: Any) -> Node:
        return Node(op, args, {}, Meta.contiguous([length, *shape], after.meta.dtype), after.site)

    parts = [rows(aten.unsqueeze.default, 1, initial, 0), rows(aten.slice.Tensor, count - 1, after, 0, 0, count - 1)]
    return rows(aten.cat.default, count, parts)
