"""Folding a graph of any size into a few dozen boxes: the nodes near a divergence, and counts for the rest."""

from __future__ import annotations

import collections
import operator
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, field

import networkx as nx

from structeq.ir.findings import Status
from structeq.ir.graph import GENERATOR, Graph, Meta, Node, Position, Variable
from structeq.ir.printing import formula
from structeq.report.page import listed, plural

_MAX_SHOWN = 6  # nodes near each divergence
_MAX_FOLDS = 7  # for each pass


@dataclass
class Shape:
    role: str  # variables, results, wrong, blamed, or a status
    phase: str
    lines: list[str]
    tooltip: str = ""


@dataclass
class Diagram:
    shapes: list[Shape] = field(default_factory=list)
    edges: list[tuple[int, int]] = field(default_factory=list)


def fold(
    graph: Graph,
    status: dict[Node, Status] | None,
    blamed: Sequence[Node],
    wrong: Sequence[str],
    is_refuted: bool = True,
) -> Diagram:
    """With no `status`, the graph is not compared with another. Unless it is refuted, `wrong` results are only open."""
    words, status = _WORDS if status is not None else {}, status or {}
    sources = _visible_sources(graph, status, blamed)
    visible = [node for node in graph.nodes if sources[node] == (node,)]
    parents = {node: list(dict.fromkeys(s for parent in node.inputs for s in sources[parent])) for node in visible}
    blamed = [source for node in blamed for source in sources.get(node, ())]
    downstream = set(blamed)
    for node in visible:
        if any(parent in downstream for parent in parents[node]):
            downstream.add(node)
    shown = _neighbourhood(blamed, parents, status)
    rest = [node for node in visible if node not in shown and not isinstance(node.op, Variable)]

    diagram, place = Diagram(), {}

    def add(shape: Shape, members: Sequence[Node]) -> int:
        diagram.shapes.append(shape)
        place.update(dict.fromkeys(members, len(diagram.shapes) - 1))
        return len(diagram.shapes) - 1

    for kinds, title in (
        (("input", "stale"), "inputs"),
        (("parameter", "buffer"), "state"),
        (("cotangent",), "output gradients"),
    ):
        if leaves := [node for node in visible if isinstance(node.op, Variable) and node.op.kind in kinds]:
            names = [node.name for node in leaves]
            add(Shape("variables", "", [title, listed(names, 3)], listed(names, 40)), leaves)
    for (phase, state, module, follows), members in _folds(rest, status, downstream).items():
        state = "following" if follows and state == "open" else state
        add(_folded(members, phase, state if words else "matched", module, words.get(state, "")), members)
    for node in visible:
        if node in shown:
            add(_single(node, "blamed" if node in blamed else status.get(node, "open")), [node])
    edges = {(place[parent], place[node]): None for node in visible for parent in parents[node]}
    for role, title in (
        ("results", "results"),
        ("wrong", "results that differ" if is_refuted else "results not proved"),
    ):
        if names := [name for name in graph.results if (name in wrong) == (role == "wrong") and name != GENERATOR]:
            target = add(Shape(role, "", [title, listed(names, 3)], listed(names, 40)), [])
            edges |= {(place[source], target): None for name in names for source in sources[graph.results[name]]}
    diagram.edges = _thinned([edge for edge in edges if edge[0] != edge[1]], {place[node] for node in shown})
    return diagram


def _thinned(edges: list[tuple[int, int]], single: set[int]) -> list[tuple[int, int]]:
    """Without the edges that would close a cycle, and those between folds that a longer way implies."""
    graph: nx.DiGraph[int] = nx.DiGraph()
    graph.add_nodes_from(end for edge in edges for end in edge)
    for source, target in edges:
        if not nx.has_path(graph, target, source):
            graph.add_edge(source, target)
    needed = nx.transitive_reduction(graph)
    return [edge for edge in edges if edge in needed.edges or (edge in graph.edges and edge[1] in single)]


def _visible_sources(graph: Graph, status: dict[Node, Status], blamed: Sequence[Node]) -> dict[Node, tuple[Node, ...]]:
    """Each node, or for a view or a copy that computes nothing, the nodes that it shows."""
    sources: dict[Node, tuple[Node, ...]] = {}
    for node in graph.nodes:
        computes = node in status if status else bool(node.inputs) and not node.is_view
        computes &= node.op is not operator.getitem and not isinstance(node.op, Position)
        is_visible = isinstance(node.op, Variable) or node in blamed or computes
        sources[node] = (node,) if is_visible else tuple(dict.fromkeys(s for p in node.inputs for s in sources[p]))[:8]
    return sources


def _neighbourhood(blamed: Sequence[Node], parents: dict[Node, list[Node]], status: dict[Node, Status]) -> set[Node]:
    """The blamed nodes, what they read, and the nodes without a counterpart that lead to them."""
    shown: set[Node] = set()
    for centre in blamed:
        near = [centre]
        for node in near:
            for other in parents[node]:
                is_new = other not in near and not isinstance(other.op, Variable)
                if is_new and len(near) < _MAX_SHOWN and (status.get(other) == "open" or node is centre):
                    near.append(other)
        shown.update(near)
    return shown


def _folds(
    nodes: list[Node], status: dict[Node, Status], downstream: set[Node]
) -> dict[tuple[str, str, str, bool], list[Node]]:
    """Group by module, at the greatest depth that leaves few boxes. Repeated layers share theirs."""
    paths = {
        module: re.sub(r"(?<![^.])\d+(?![^.])", "*", module).split(".") for module in {n.site.module for n in nodes}
    }
    for depth in (4, 3, 2, 1, 0):
        groups: dict[tuple[str, str, str, bool], list[Node]] = collections.defaultdict(list)
        for node in nodes:
            phase = "backward" if node.site.phase == "backward" else "forward"
            module = ".".join(paths[node.site.module][:depth])
            groups[phase, status.get(node, "open"), module, node in downstream].append(node)
        if max(collections.Counter(key[0] for key in groups).values(), default=0) <= _MAX_FOLDS:
            break
    return dict(groups)


_WORDS = {
    "matched": "matched",
    "proved": "proved equal",
    "agrees": "right",
    "open": "not matched",
    "following": "downstream",
}


def _folded(members: list[Node], phase: str, status: str, module: str, words: str) -> Shape:
    counts = collections.Counter(node.name for node in members)
    frames = collections.Counter(frame for node in members if (frame := node.site.frame))
    tooltip = [", ".join(f"{count} {name}" for name, count in counts.most_common(10))]
    tooltip += [frame.excerpt() for frame in sorted(frames)[:12]]
    title = f"{len(members):,} {plural('op', len(members))} {words}".strip()
    return Shape(
        status, phase, [title, module or ", ".join(name for name, _ in counts.most_common(3))], "\n".join(tooltip)
    )


def _source_of(node: Node) -> str:
    site = node.site
    text = site.parts[1] if site.parts else site.frame.text if site.frame else formula(node)
    return textwrap.shorten(f"backward of {text}" if site.derived else text, 100, placeholder=" ...")


def _single(node: Node, role: str) -> Shape:
    site = node.site
    meta = node.meta if isinstance(node.meta, Meta) else next((m for m in node.meta or () if isinstance(m, Meta)), "")
    lines = [
        node.name,
        _source_of(node) if role == "blamed" else "",
        str(meta),
        str(site.frame).rpartition("/")[2] if site.frame else "",
    ]
    tooltip = "\n".join(filter(None, [site.module, *(frame.excerpt() for frame in site.stack)]))
    return Shape(role, "backward" if site.phase == "backward" else "forward", list(filter(None, lines)), tooltip)
