"""Repairs for sharded programs: another reduction, one where there is none, or an offset for each rank."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Iterator, Sequence

from structeq.diagnose.blame.trials import Change, Changes, Read, recompute
from structeq.ir.graph import History, Meta, Node
from structeq.ir.mesh import Mesh, reduced

_KINDS = ("sum", "avg", "max")

Executions = list[dict[int, Node]]
"""For each time that a line ran, its node on each rank."""


def _executions(nodes: Sequence[Node], mesh: Mesh) -> Executions:
    by_rank = collections.defaultdict(list)
    for node in nodes:
        by_rank[node.site.rank].append(node)
    lists = [by_rank[rank] for rank in range(mesh.size)]
    return [dict(enumerate(own)) for own in zip(*lists)] if len(set(map(len, lists))) == 1 else []


def _reducing(sources: Sequence[Node], kind: str, afresh: bool) -> Change:
    def change(node: Node, read: Read) -> object:
        return reduced([recompute(n, read) if afresh else read(n) for n in sources], kind).reshape(node.meta.shape)

    return change


def other_reductions(group: Sequence[Node], history: History, of_sums: bool) -> Iterator[tuple[Changes, str]]:
    """For the nodes that one all-reduce of the source gave. `of_sums` asks for a sum to become something else."""
    records, mesh = {record.result: record for record in history.reductions if record.result in group}, history.mesh
    if mesh is None or not records:
        return
    group = [node for node in group if node in records]
    used_axes, used_kind = mesh.axes_of(records[group[0]].group), records[group[0]].reduction
    others = [(axes, used_kind) for axes in ((), *mesh.spans) if axes != used_axes and not of_sums]
    if of_sums == (used_kind == "sum"):
        others += [(used_axes or (), kind) for kind in _KINDS if kind != used_kind]
    for axes, kind in others:
        changes = {
            node: _reducing([records[nodes[peer]].given for peer in mesh.peers(rank, axes)], kind, afresh=False)
            for nodes in _executions(group, mesh)
            for rank, node in nodes.items()
        }
        if not axes:
            yield changes, "this value is already complete: the all-reduce should not be there"
        elif kind == used_kind:
            yield changes, f"reduced over {mesh.name_group(records[group[0]].group)}, should be {' and '.join(axes)}"
        else:
            yield changes, f"reduced with {used_kind}, should be {kind}"


def rank_offsets(group: Sequence[Node], history: History) -> Iterator[tuple[Changes, str]]:
    mesh = history.mesh
    if mesh is None or group[0].name != "arange":
        return
    for position, axis in enumerate(mesh.axes):
        shifts = {node: mesh.coordinates[node.site.rank or 0][position] * node.meta.numel for node in group}
        changes = dict.fromkeys(group, functools.partial(_shifted, shifts))
        yield changes, f"the positions start afresh on every rank: the offset of its shard along {axis} is missing"


def _shifted(shifts: dict[Node, int], node: Node, read: Read) -> object:
    return recompute(node, read) + shifts[node]


def missing_reductions(group: Sequence[Node], history: History) -> Iterator[tuple[Changes, str]]:
    mesh = history.mesh
    if mesh is None or not isinstance(group[0].meta, Meta):
        return
    for kind, axes in itertools.product(_KINDS, mesh.spans):
        changes = {
            node: _reducing([nodes[peer] for peer in mesh.peers(rank, axes)], kind, afresh=True)
            for nodes in _executions(group, mesh)
            for rank, node in nodes.items()
        }
        reduction = "an all-reduce" if kind == "sum" else f"an all-reduce ({kind})"
        yield changes, f"the value is still partial over {' and '.join(axes)}: {reduction} belongs here"
