"""The line on which an imprecision would be fixed or waived. It may come before the line that computes."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Iterable

import torch

from structeq.normalise.nest import MOVES, Nest
from structeq.runtime.source import Frame, Site
from structeq.runtime.statements import Statement, definition, statement_at

WAIVER = re.compile(r"#\s*structeq:\s*accept\b([\w ,]*)")
_NO_OPS = frozenset({"contiguous", "clone", "detach", "to"})


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def site_of(node: Nest) -> Site | None:
    return next((origin.site for origin in node.origins if origin.site.stack), None)


def accepted_kinds(site: Site) -> set[str]:
    """The words after `# structeq: accept`, anywhere in the statement."""
    if site.frame is None:
        return set()
    statement = statement_at(site.frame)
    lines = range(statement.frame.line, statement.last_line + 1) if statement else [site.frame.line]
    comments = (WAIVER.search(linecache.getline(site.frame.file, line)) for line in lines)
    return {word for comment in comments if comment for word in re.findall(r"\w+", comment[1])}


class Places:
    def __init__(self, nodes: Iterable[Nest]) -> None:
        computing = (node for node in nodes if node.op not in MOVES)
        self._computing = {frame for node in computing for origin in node.origins for frame in origin.site.stack}

    def idle_definitions(self, site: Site) -> list[Statement]:
        """The assignments that this line reads, and that hand on a tensor without computing anything."""
        user = None if site.derived else statement_at(site.frame)
        if user is None:
            return []
        sources = (definition(name, user) for name in user.names() if name[0] != ".")
        return [s for s in sources if s and s.scope and _hands_on(s) and not any(map(s.covers, self._computing))]


def _hands_on(statement: Statement) -> bool:
    """As in `rows = x.view(-1, width)`, unlike `width = x.shape[-1]` or `x, y = saved`."""
    value = getattr(statement.tree, "value", None)
    while isinstance(value, ast.Call | ast.Subscript):
        is_a_method = isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute)
        value = value.func.value if is_a_method else getattr(value, "value", None)  # type: ignore[union-attr]
    is_a_tensor = isinstance(value, ast.Name) and value.id not in ("torch", "tl", "math")
    return is_a_tensor and len(statement.names(ast.Store)) == 1 and ".size" not in statement.names()


def is_alias(statement: Statement) -> bool:
    """Such a line has no purpose but the cast or the shift that it lacks."""
    methods = {name[1:] for name in statement.names() if name[0] == "."}
    return methods <= _NO_OPS and not any(isinstance(part, ast.Subscript) for part in statement.parts)


def moved_to(frame: Frame, site: Site) -> Site:
    return site._replace(stack=(frame, *site.stack[1:]))
