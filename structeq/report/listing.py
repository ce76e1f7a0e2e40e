"""One program's normal graph, as text or as a drawing."""

from __future__ import annotations

import os

from structeq.index.strided import Box
from structeq.ir.graph import GENERATOR, Graph, Position, contiguous_strides, describe_tensor
from structeq.normalise.nest import Nest, NormalGraph, Uninterpreted
from structeq.report import svg
from structeq.report.diagram import Diagram, Shape, fold
from structeq.report.page import printable

_MAX_DRAWN = 120  # nodes; a larger graph is folded by module
_INLINED = ("variable", "const", "iota")


def as_text(graph: NormalGraph) -> str:
    """One line for each node. `x{4; 3, 1}` reads `x` from offset 4, with a stride for each loop."""
    names = _names(graph)
    lines = [f"{names[n]}: {n.attr.meta}  # {n.attr.kind}" for n in graph.nodes if n.op == "variable"]
    for node in (node for node in graph.nodes if node.op not in _INLINED and not _is_the_generator(node)):
        operands = (_read(names, operand.node, node.reads(k)) for k, operand in enumerate(node.operands))
        loops = f" over {list(node.inner)}" if node.inner else ""
        line = f"{names[node]}: {describe_tensor(node.sizes, node.dtype)} = {_op(node)}({', '.join(operands)}){loops}"
        lines.append(f"{line:<72}  # {place}" if (place := _place(node)) else line)
    results = ((name, region) for name, region in graph.results.items() if name != GENERATOR)
    lines += [f"return {name} = {_read(names, *region)}" for name, region in results]
    return printable("\n".join(lines))


def as_dot(normal: NormalGraph, raw: Graph, title: str) -> str:
    drawing = svg.new_graph(os.path.basename(title), [f"{len(normal.nodes):,} nodes in normal form"], legend=False)
    diagram = _in_full(normal) if len(normal.nodes) <= _MAX_DRAWN else fold(raw, None, [], [])
    svg.add_side(drawing, "program", "", diagram)
    return drawing.to_string()


def _in_full(graph: NormalGraph) -> Diagram:
    diagram, names = Diagram(), _names(graph)
    places = {
        node: place
        for place, node in enumerate(n for n in graph.nodes if n.op not in _INLINED[1:] and not _is_the_generator(n))
    }
    for node in places:
        site = node.origins[0].site if node.origins else None
        if node.op == "variable" or site is None:
            diagram.shapes.append(Shape("variables", "", [names[node], str(getattr(node.attr, "meta", ""))]))
            continue
        numbers = " ".join(names[operand.node] for operand in node.operands if operand.node.op == "const")
        lines = [f"{_op(node)} {numbers}".strip(), describe_tensor(node.sizes, node.dtype)]
        if site.frame:
            lines.append(os.path.basename(str(site.frame)))
        phase = "backward" if site.phase == "backward" else "forward"
        diagram.shapes.append(Shape("matched", phase, lines, "\n".join(frame.excerpt() for frame in site.stack)))
    sources = ((o.node, node) for node in places for o in node.operands if o.node in places)
    diagram.edges = list(dict.fromkeys((places[source], places[node]) for source, node in sources))
    for name, region in graph.results.items():
        if name != GENERATOR and region.node in places:
            diagram.edges.append((places[region.node], len(diagram.shapes)))
            diagram.shapes.append(Shape("results", "", [name]))
    return diagram


def _names(graph: NormalGraph) -> dict[Nest, str]:
    names = {node: f"%{k}" for k, node in enumerate(n for n in graph.nodes if n.op not in _INLINED)}
    for node in graph.nodes:
        if node.op == "variable":
            names[node] = node.attr.name
        elif node.op == "const":
            names[node] = node.attr[0]
        elif node.op in _INLINED:
            names[node] = "iota"
    return names


def _is_the_generator(node: Nest) -> bool:
    return isinstance(node.attr, Uninterpreted) and isinstance(node.attr.function, Position) and not node.attr.args


def _op(node: Nest) -> str:
    if isinstance(node.attr, Uninterpreted):
        return node.origins[0].name if node.origins else node.op
    return str(node.attr[0]) if node.op == "row" else node.op


def _read(names: dict[Nest, str], source: Nest, box: Box) -> str:
    is_plain = not source.sizes or (
        box.canonical() == source.box.canonical() and box.strides == contiguous_strides(box.sizes)
    )
    if is_plain and source.op != "iota":
        return names[source]
    return f"{names[source]}{{{f'{box.offset}; ' if box.offset else ''}{', '.join(map(str, box.strides))}}}"


def _place(node: Nest) -> str:
    site = node.origins[0].site if node.origins else None
    if site is None or site.frame is None:
        return ""
    return f"{site.frame}{', backward' if site.phase == 'backward' else ''}"
