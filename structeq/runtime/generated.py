"""Code that FX and Inductor generate, and the lines of the model from which they made it."""

from __future__ import annotations

import linecache
import re
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import NamedTuple

import torch

from structeq.runtime.compiler import is_added_by_dynamo
from structeq.runtime.source import Frame, is_users

MADE_BY = "structeq_made_by"  # in a node's `meta`: the compiler's pass or pattern, in words

_FX = "<eval_with_key>"
_TRACED_LINE = re.compile(r'File "(.+)", line (\d+), in (.+)')

_callers: dict[str, Mapping[int, tuple[Frame, ...]]] = {}


class Origin(NamedTuple):
    stack: tuple[Frame, ...]  # innermost first
    node: str = ""  # the line of an FX graph, and what made it


def note_callers(file: str, callers: Mapping[int, tuple[Frame, ...]]) -> None:
    """For a generated file: the model's lines behind each of its own."""
    _callers[file] = callers


def is_inductors(file: str) -> bool:
    return file in _callers


def is_generated(code: CodeType) -> bool:
    return code.co_filename.startswith(_FX) or is_inductors(code.co_filename)


def is_dynamos(code: CodeType) -> bool:
    """Whether it is the bytecode that stands for a function of the user's, and has that function's file."""
    return any(map(is_added_by_dynamo, code.co_names))


def stack_of(node: torch.fx.Node) -> tuple[Frame, ...]:
    lines = _TRACED_LINE.findall(node.meta.get("stack_trace") or "")
    return tuple(Frame(file, int(line), function) for file, line, function in reversed(lines) if is_users(file))


def origin_of(running: FrameType) -> Origin:
    file = running.f_code.co_filename
    own = Frame(file, running.f_lineno, running.f_code.co_name)
    graph = running.f_locals.get("self") if file.startswith(_FX) else None
    if not isinstance(graph, torch.fx.GraphModule):
        return Origin((own, *_callers.get(file, {}).get(own.line, ())))
    lines = graph.code.splitlines(keepends=True)
    statement = "".join(lines[own.line - 1 : own.line]).strip().partition(";")[0].replace("torch.ops.", "")
    name = re.split(r"[ :]", statement)[0]
    node = next((node for node in graph.graph.nodes if node.name == name), None)
    words = ", from ".join(filter(None, (statement, node and node.meta.get(MADE_BY))))
    if node is not None and (stack := stack_of(node)):
        return Origin(stack, words)
    title = f"<FX graph {file.removeprefix(_FX).partition(' ')[0].lstrip('.')}>"
    linecache.cache[title] = 0, None, lines, title
    return Origin((Frame(title, own.line, f"node {name}"),), words if node and MADE_BY in node.meta else "")
