"""The lines that decide where a kernel reads and writes. They compute integers, and so make no node."""

from __future__ import annotations

import ast

from structeq.runtime.source import Site
from structeq.runtime.statements import Statement, definition, statement_at, statements_in


def at(statement: Statement, site: Site) -> Site:
    return site._replace(stack=(statement.frame, *site.stack[1:]), expression=None)


def of_mask(access: Site) -> Site:
    user = statement_at(access.frame)
    masks = [p.value for p in user.parts if isinstance(p, ast.keyword) and p.arg == "mask"] if user else []
    return _of_name(masks[0], access) if masks else access


def of_advance(loop: Statement, access: Site) -> Site:
    """The `pointer += step` of a loop."""
    user, end = statement_at(access.frame), loop.tree.end_lineno or 0
    for statement in statements_in(loop.frame.file):
        is_inside = loop.frame.line < statement.frame.line <= end and isinstance(statement.tree, ast.AugAssign)
        if is_inside and user and set(statement.names(ast.Store)) & set(user.names()) - set(user.names(ast.Store)):
            return at(statement, access)
    return access


def of_launch_argument(launch: Site, name: str, position: int) -> Site:
    call = _launch_call(launch)
    if call is None:
        return launch
    starred = [argument.value for argument in call.args[: position + 1] if isinstance(argument, ast.Starred)]
    named = [keyword.value for keyword in call.keywords if keyword.arg == name]
    passed = [*named, *starred[-1:], *call.args[position : position + 1]]
    return _of_name(passed[0], launch) if passed else launch


def of_grid(launch: Site) -> Site:
    """The line that computes the number of programs."""
    call, user = _launch_call(launch), statement_at(launch.frame)
    expression: ast.AST | None = getattr(call.func, "slice", None) if call else None
    while user is not None and expression is not None and not _computes(expression):
        names = [part.id for part in ast.walk(expression) if isinstance(part, ast.Name)]
        sources = [source for name in names if (source := definition(name, user)) and source.scope == user.scope]
        source = next((s for s in sources if _computes(s.tree)), sources[0] if len(sources) == 1 else None)
        if source is None:
            break
        user, expression = source, getattr(source.tree, "value", None)
    return at(user, launch) if user else launch


def _launch_call(launch: Site) -> ast.Call | None:
    user = statement_at(launch.frame)
    calls = (part for part in user.parts if isinstance(part, ast.Call)) if user else ()
    return next((call for call in calls if isinstance(call.func, ast.Subscript)), None)


def _of_name(expression: ast.AST, site: Site) -> Site:
    user = statement_at(site.frame)
    source = definition(expression.id, user) if user and isinstance(expression, ast.Name) else None
    return at(source, site) if source else site


def _computes(tree: ast.AST) -> bool:
    return any(isinstance(part, ast.BinOp) or getattr(part, "attr", "") == "cdiv" for part in ast.walk(tree))
