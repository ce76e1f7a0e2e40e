"""Drawing both graphs side by side. Roles differ in outline and words as well as in colour."""

from __future__ import annotations

import html
import os
import re
import shutil
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import pydot

from structeq.report.diagram import Diagram, Shape, fold
from structeq.report.result import Result
from structeq.report.saving import write_whole
from structeq.report.terminal import headline

# Fill, outline, outline width, style and meaning. The hues are from Okabe and Ito's palette.
_ROLES = {
    "matched": ("#eeeeee", "#777777", 1, "filled,rounded", "the same on both sides"),
    "proved": ("#d6ebf8", "#0072b2", 1, "filled,rounded", "proved equal"),
    "agrees": ("#e3f4ee", "#009e73", 1, "filled,rounded,dashed", "right on the input"),
    "open": ("#ffffff", "#333333", 1, "filled,dashed", "no counterpart"),
    "blamed": ("#fde3c2", "#d55e00", 4, "filled", "where they part"),
    "following": ("#fff7ec", "#d55e00", 1, "filled,dashed", "follows from that"),
    "wrong": ("#ffffff", "#d55e00", 2, "filled", ""),
    "variables": ("#ffffff", "#777777", 1, "filled", ""),
    "results": ("#ffffff", "#777777", 1, "filled", ""),
}
_FONT = {"fontname": "Courier", "fontsize": "11"}
_UNPRINTABLE = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_PYGRAPHVIZ = (
    "import sys, pygraphviz; "
    "sys.stdout.buffer.write(pygraphviz.AGraph(string=sys.stdin.buffer.read().decode()).draw(format='svg', prog='dot'))"
)


def save(result: Result, path: Path) -> Path:
    return draw(to_dot(result), path, result.input_files)


def draw(dot: str, path: Path, inputs: list[Path]) -> Path:
    if drawing := _render(dot):
        write_whole(path, drawing, inputs)
        return path
    path = path.with_suffix(".dot")
    write_whole(path, dot, inputs)
    warnings.warn(
        f"no Graphviz was found, so {path} holds the drawing's source; get one from graphviz.org", stacklevel=4
    )
    return path


def _render(dot: str) -> str | None:
    """Use the system's Graphviz, or else pygraphviz's. A process of its own keeps its font warnings out of sight."""
    system = shutil.which("dot")
    for command in ([[system, "-Tsvg"]] if system else []) + [[sys.executable, "-P", "-c", _PYGRAPHVIZ]]:
        try:
            done = subprocess.run(command, input=dot.encode(), capture_output=True, check=True, timeout=120)
        except (OSError, subprocess.SubprocessError):
            continue
        return done.stdout.decode()
    return None


def to_dot(result: Result) -> str:
    subtitles = [entry.problem for entry in result.divergences] or [entry.reason for entry in result.obstacles]
    graph = new_graph(headline(result), subtitles[:1])
    picture = result.picture
    if picture is None:
        reasons = [entry.reason for entry in result.obstacles] or ["the programs were compared by running them"]
        _add_shape(graph, "note", Shape("open", "", ["no graphs to draw", *reasons]))
        return graph.to_string()
    wrong = [name for entry in result.divergences or result.obstacles for name in entry.outputs]
    sides = (("reference", result.reference, picture.reference), ("production", result.production, picture.production))
    status, cleared = picture.status(), {node for entry in result.divergences for node in entry.cleared}
    status |= {node: "agrees" for node in cleared if status.get(node) == "open"}
    for position, (role, name, side) in enumerate(sides):
        marked = [node for entry in (result.divergences or result.obstacles)[:2] if (node := entry.nodes[position])]
        diagram = fold(side, status, marked, wrong, is_refuted=result.verdict == "different")
        add_side(graph, role, f"{role}: {os.path.basename(name)}", diagram)
    return graph.to_string()


def new_graph(title: str, subtitles: list[str], legend: bool = True) -> pydot.Dot:
    rows = [
        f'<tr><td><font point-size="15"><b>{_escaped(line)}</b></font></td></tr>' for line in textwrap.wrap(title, 90)
    ]
    rows += [f"<tr><td>{_escaped(line)}</td></tr>" for subtitle in subtitles for line in textwrap.wrap(subtitle, 120)]
    if legend:
        cells = [
            f'<td border="{width}" color="{outline}" bgcolor="{fill}" '
            f'style="{"dashed" if "dashed" in style else "solid"}">{meaning}</td>'
            for fill, outline, width, style, meaning in _ROLES.values()
            if meaning
        ]
        rows.append(
            f'<tr><td><table border="0" cellspacing="6" cellpadding="3"><tr>{"".join(cells)}</tr></table></td></tr>'
        )
    label = f'<<table border="0">{"".join(rows)}</table>>'
    graph = pydot.Dot(
        "structeq", label=label, labelloc="t", newrank="true", ranksep="0.35", nodesep="0.25", pad="0.2", **_FONT
    )
    graph.set_node_defaults(shape="box", margin='"0.12,0.06"', **_FONT)
    graph.set_edge_defaults(color='"#888888"', arrowsize="0.6")
    return graph


def add_side(graph: pydot.Dot, key: str, title: str, diagram: Diagram) -> None:
    side = pydot.Subgraph(
        f"cluster_{key}", label=f"<<b>{_escaped(title)}</b>>", color='"#bbbbbb"', tooltip=_quoted(title), margin="12"
    )
    passes = {
        phase: pydot.Subgraph(
            f"cluster_{key}_{phase}", label=phase, labeljust="l", style="filled", color=f'"{colour}"', tooltip=phase
        )
        for phase, colour in (("forward", "#f7f7f2"), ("backward", "#f0f0f8"))
        if any(shape.phase == phase for shape in diagram.shapes)
    }
    for number, shape in enumerate(diagram.shapes):
        _add_shape(passes.get(shape.phase, side), f"{key}{number}", shape)
    for cluster in passes.values():
        side.add_subgraph(cluster)
    graph.add_subgraph(side)
    for source, target in diagram.edges:
        graph.add_edge(pydot.Edge(f"{key}{source}", f"{key}{target}", tooltip='" "'))


def _add_shape(parent: pydot.Graph, name: str, shape: Shape) -> None:
    fill, outline, width, style, _ = _ROLES[shape.role]
    title, *details = shape.lines
    lines = [f"<b>{_escaped(title)}</b>", *(_escaped(line) for text in details for line in textwrap.wrap(text, 34))]
    node = pydot.Node(
        name, label=f"<{'<br/>'.join(lines)}>", tooltip=_quoted(shape.tooltip or title), penwidth=str(width)
    )
    for attribute, value in (("fillcolor", fill), ("color", outline), ("style", style)):
        node.set(attribute, f'"{value}"')
    parent.add_node(node)


def _escaped(text: str) -> str:
    return html.escape(_UNPRINTABLE.sub("?", text)).replace("\\", "&#92;&#92;").replace("]", "&#93;") or " "


def _quoted(text: str) -> str:
    """A tooltip. Graphviz expands backslash escapes and then entities in it, and both twice."""
    escaped = html.escape(_UNPRINTABLE.sub("?", text)).replace("\\", "\\\\\\\\").replace("\n", "&#10;")
    return f'"{escaped}"'
