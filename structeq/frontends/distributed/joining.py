"""Replacing each stand-in by what it stands for, which makes one graph of the ranks' traces."""

from __future__ import annotations

import collections
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import torch

from structeq.errors import Fault
from structeq.frontends.distributed.stages import RanksDiffer, in_stages
from structeq.frontends.distributed.tracing_ranks import TracedJob
from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.graph import Graph, History, Meta, Node, Table, Variable, map_nodes
from structeq.ir.mesh import Mesh, Ranks, name_ranks
from structeq.programs.program import Instance
from structeq.tracing.trace import Trace, Variant

_MAX_KEPT_APART = 40_000  # nodes. Beyond that nothing can run, so blame has no use for each rank's own copy


def join_ranks(trace: Trace, job: Instance, leaf: Callable[[Variable], Node]) -> None:
    """Also adds a variant for each further replica of the results, unless it is plainly the same as the first."""
    mesh = job.program.mesh
    assert isinstance(job, TracedJob) and mesh is not None
    job.check_keys()
    merges = len(trace.history.nodes) > _MAX_KEPT_APART or bool(mesh.alike)
    for call in trace.every_call:
        joiner, graph = _Joiner(job.network.definitions, call.history, merges), call.graph
        call.history = joiner.history()
        call.graph = joiner.graph(graph)
        others: dict[Ranks, dict[Node, Node]] = collections.defaultdict(dict)
        for marker in (node for node in graph.nodes if node in job.replicas):
            for ranks, replica in job.replicas[marker].items():
                if not joiner.are_same(marker.inputs[0], replica):
                    others[ranks][marker] = replica
        for ranks, replacements in others.items():
            way = call.way.with_choice(f"the results are taken from {name_ranks(ranks)}")
            trace.variants.append(Variant(joiner.graph(graph.replacing(replacements)), call.outcome, way, call.history))
    apart = "the ranks, which were traced in one process, share no Python state inside libraries"
    trace.assumptions.append(Assumption(Topic.SURROUNDINGS, apart))
    trace.assumptions += job.network.assumptions
    if mesh.alike:
        _stand_for_all(trace, job, mesh, leaf)


def _stand_for_all(trace: Trace, job: TracedJob, mesh: Mesh, leaf: Callable[[Variable], Node]) -> None:
    """Ranks that keep state, or branch on data, may part ways although none asks for its place."""
    try:
        if trace.changes_state or any(call.graph.path_count > 1 for call in trace.every_call):
            raise RanksDiffer
        for call in trace.every_call:
            call.graph = in_stages(call.graph, mesh, lambda axis: leaf(_place_on(axis, mesh.axes[axis])))
    except RanksDiffer:
        job.network.alike.refuse(mesh.alike)
    evidence = "none was seen to ask for its place, and the first and the last agree"
    text = f"the ranks along {' and '.join(mesh.alike)} run the same Python: {evidence}"
    trace.assumptions.append(Assumption(Topic.SURROUNDINGS, text))


@functools.cache
def _place_on(axis: str, size: int) -> Variable:
    return Variable(f"the rank along {axis}", "input", Meta.contiguous([1], torch.int64), bounds=(0, size - 1))


class _Joiner:
    def __init__(self, definitions: Mapping[Node, Node], history: History, merges: bool) -> None:
        self._definitions, self._history, self._merges = definitions, history, merges
        self._copies: dict[Node, Node] = {}
        self._classes: dict[Node, int] = {}  # equal for what the same line computes from the same operands
        self._first: dict[Hashable, tuple[int, Node]] = {}

    def history(self) -> History:
        if self._merges:
            return History(products=self._history.products)
        history = self._history
        self.copy([*history.nodes, *(node for write in history.writes for node in write[1:])])
        return History(
            [self._copies[node] for node in history.nodes],
            [w._replace(before=self._copies[w.before], after=self._copies[w.after]) for w in history.writes],
            [r._replace(given=self._copies[r.given], result=self._copies[r.result]) for r in history.reductions],
            history.suspicions,
            history.mesh,
            history.products,
        )

    def graph(self, graph: Graph) -> Graph:
        self.copy([*graph.results.values(), *graph.requirements, *graph.hints.nodes])
        joined = graph.copied(self._copies.__getitem__)
        joined.requirements = list(dict.fromkeys(joined.requirements))
        return joined

    def are_same(self, first: Node, second: Node) -> bool:
        self.copy([first, second])
        return self._classes[first] == self._classes[second]

    def _sources(self, node: Node) -> tuple[Node, ...]:
        return (self._definitions[node],) if node in self._definitions else node.inputs

    def copy(self, roots: list[Node]) -> list[Node]:
        for start in self._in_lockstep(roots):
            pending, open_nodes = [start], set[Node]()
            while pending:
                node = pending[-1]
                missing = [] if node in self._copies else [n for n in self._sources(node) if n not in self._copies]
                if missing and node in open_nodes:
                    raise Fault("deadlock: what this rank receives depends on what it does afterwards", node.site)
                open_nodes.add(node)
                pending += missing
                if not missing and pending.pop() not in self._copies:
                    self._add(node)
        return [self._copies[root] for root in roots]

    def _in_lockstep(self, roots: Iterable[Node]) -> list[Node]:
        """The nodes that are needed, as if all ranks took each step together."""
        seen = {root for root in roots if root not in self._copies}
        pending = list(seen)
        while pending:
            new = [node for node in self._sources(pending.pop()) if node not in seen and node not in self._copies]
            seen.update(new)
            pending += new
        counts: collections.Counter[int | None] = collections.Counter()
        steps, step = {}, 0
        for node in sorted(seen, key=operator.attrgetter("serial")):
            if node.site.rank is not None:
                step = counts[node.site.rank] = counts[node.site.rank] + 1
            steps[node] = step
        return sorted(steps, key=steps.__getitem__)

    def _add(self, node: Node) -> None:
        op, args, kwargs = node.op, node.args, node.kwargs
        if node in self._definitions:
            op, args = torch.ops.aten.reshape.default, (self._definitions[node], list(node.meta.shape))
        label: Any = op.digest if isinstance(op, Table) and not op.value.is_meta else op
        operands = repr(map_nodes((args, kwargs), lambda parent: (self._classes[parent],)))
        key = (label, operands, node.site.stack, node.site.expression, node.site.derived)
        if key in self._first and self._merges:
            self._classes[node], self._copies[node] = self._first[key]
            return
        new_args, new_kwargs = map_nodes((args, kwargs), self._copies.__getitem__)
        is_shared = not node.inputs and node.site.rank is None and node not in self._definitions
        copy = self._copies[node] = node if is_shared else Node(op, new_args, new_kwargs, node.meta, node.site)
        self._classes[node] = self._first.setdefault(key, (len(self._first), copy))[0]
