"""The statements of a draft as text, and laying them out."""

from __future__ import annotations

import ast
import dataclasses
import functools
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from structeq.commands.draft.names import Identifiers
from structeq.commands.draft.spelling import tuple_of

WIDTH = 120


class Call(NamedTuple):
    """Of the function for one member of a list of modules."""

    function: str
    modules: str  # the list
    position: int
    arguments: list[str]
    results: list[str]


@dataclasses.dataclass(frozen=True, eq=False)
class Line:
    text: str
    owner: str = ""  # the path of the module that it belongs to
    comment: str | None = None
    draws: bool = False  # random numbers
    call: Call | None = None

    @functools.cached_property
    def _names(self) -> list[ast.Name]:
        names = (node for node in ast.walk(ast.parse(self.text)) if isinstance(node, ast.Name))
        return sorted(names, key=lambda node: (node.lineno, node.col_offset))

    @functools.cached_property
    def reads(self) -> list[str]:
        return list(dict.fromkeys(node.id for node in self._names if isinstance(node.ctx, ast.Load)))

    @functools.cached_property
    def writes(self) -> list[str]:
        return [node.id for node in self._names if isinstance(node.ctx, ast.Store) and node.id != "_"]

    def with_text(self, text: str) -> Line:
        return dataclasses.replace(self, text=text)

    def renamed(self, names: Mapping[str, str]) -> Line:
        rows = self.text.encode().split(b"\n")
        for node in (node for node in reversed(self._names) if node.id in names):
            row = rows[node.lineno - 1]
            rows[node.lineno - 1] = row[: node.col_offset] + names[node.id].encode() + row[node.end_col_offset :]
        return self.with_text(b"\n".join(rows).decode())


def reads_of(lines: Iterable[Line]) -> list[str]:
    return list(dict.fromkeys(name for line in lines for name in line.reads))


def writes_of(lines: Iterable[Line]) -> list[str]:
    return list(dict.fromkeys(name for line in lines for name in line.writes))


def with_path_replaced(text: str, path: str, name: str) -> str:
    return re.sub(rf"(?<![\w.]){re.escape(path)}(?!\w)", name, text)


def local_names(names: Iterable[str], namespace: Identifiers) -> dict[str, str]:
    """Without the numbers that set them apart in the whole program. A gradient stays named after its value."""
    local: dict[str, str] = {}
    for name in dict.fromkeys(names):
        value, part, _ = name.removeprefix("d_").partition("_part")
        wish = f"d_{local[value]}{part}" if name.startswith("d_") and value in local else re.sub(r"_\d+", "", name)
        local[name] = namespace.fresh(wish)
    return local


def laid_out(lines: Iterable[Line]) -> list[str]:
    rows, previous = [], None
    for line in lines:
        if line.comment not in (None, previous):
            rows += ["", line.comment or ""][: 1 + bool(line.comment)]
            previous = line.comment
        rows += line.text.split("\n")
    return rows[1:] if rows[:1] == [""] else rows


def indented(rows: Sequence[str]) -> list[str]:
    return [f"    {row}" if row else "" for row in rows]


def wrapped(before: str, items: Sequence[str], after: str = "", brackets: str = "()") -> str:
    enclosed = tuple_of(list(items)) if brackets == "()" else f"{brackets[0]}{', '.join(items)}{brackets[1]}"
    line = f"{before}{enclosed}{after}"
    if len(line) <= WIDTH - 8:
        return line
    rows = textwrap.wrap(", ".join(items) + ",", WIDTH - 12) if brackets == "()" else [f"{item}," for item in items]
    return "\n".join([before + brackets[0], *indented(rows), brackets[1] + after])
