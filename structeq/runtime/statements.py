"""Reading the user's source, to find lines that matter although they make no node. Only reports rely on this."""

from __future__ import annotations

import ast
import bisect
import functools
import linecache
from collections.abc import Iterator
from dataclasses import dataclass

from structeq.runtime.source import Frame

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)


@dataclass(frozen=True)
class Statement:
    """A simple statement, or the header of a compound one."""

    frame: Frame  # its first line
    last_line: int
    scope: tuple[ast.AST, ...]  # the classes and functions around it, outermost first
    tree: ast.stmt

    def covers(self, frame: Frame | None) -> bool:
        return frame is not None and frame.file == self.frame.file and self.frame.line <= frame.line <= self.last_line

    @functools.cached_property
    def parts(self) -> list[ast.AST]:
        children = (child for child in ast.iter_child_nodes(self.tree) if not isinstance(child, ast.stmt))
        return [part for child in children for part in ast.walk(child)]

    @property
    def text(self) -> str:
        lines = range(self.frame.line, self.last_line + 1)
        return " ".join(linecache.getline(self.frame.file, line).partition("#")[0].strip() for line in lines)

    def names(self, context: type[ast.expr_context] = ast.Load) -> list[str]:
        """The variables that it reads or assigns. An attribute counts as `.name`, whatever its owner."""
        return list(self._names_by_context.get(context, ()))

    @functools.cached_property
    def _names_by_context(self) -> dict[type[ast.expr_context], dict[str, None]]:
        found: dict[type[ast.expr_context], dict[str, None]] = {}
        for part in self.parts:
            if isinstance(part, ast.Name | ast.Attribute):
                name = part.id if isinstance(part, ast.Name) else f".{part.attr}"
                found.setdefault(type(part.ctx), {})[name] = None
        return found

    @property
    def numbers(self) -> list[float]:
        constants = (part.value for part in self.parts if isinstance(part, ast.Constant))
        return [value for value in constants if isinstance(value, int | float) and not isinstance(value, bool)]


def statements_in(file: str) -> list[Statement]:
    return _parsed(file, "".join(linecache.getlines(file)))


@functools.lru_cache(maxsize=32)
def _parsed(file: str, text: str) -> list[Statement]:
    def walk(parent: ast.AST, scope: tuple[ast.AST, ...]) -> Iterator[Statement]:
        for child in ast.iter_child_nodes(parent):
            if isinstance(child, (*_FUNCTIONS, ast.ClassDef)):
                yield from walk(child, (*scope, child))
                continue
            if isinstance(child, ast.stmt):
                body = getattr(child, "body", None)
                last = max(body[0].lineno - 1, child.lineno) if body else child.end_lineno or child.lineno
                function = getattr(scope[-1], "name", "") if scope else "<module>"
                yield Statement(Frame(file, child.lineno, function), last, scope, child)
            if not isinstance(child, ast.expr):
                yield from walk(child, scope)

    try:
        return list(walk(ast.parse(text.removeprefix("\ufeff")), ()))
    except (SyntaxError, ValueError, RecursionError):
        return []


def statement_at(frame: Frame | None) -> Statement | None:
    if frame is None:
        return None
    statements = statements_in(frame.file)
    started = bisect.bisect_right(statements, frame.line, key=lambda statement: statement.frame.line)
    return next((s for s in reversed(statements[:started]) if s.covers(frame)), None)


def loop_around(frame: Frame | None) -> Statement | None:
    loops = [s for s in statements_in(frame.file) if isinstance(s.tree, ast.For | ast.While)] if frame else []
    return next((s for s in loops[::-1] if frame and s.frame.line <= frame.line <= (s.tree.end_lineno or 0)), None)


def definition(name: str, user: Statement) -> Statement | None:
    """The assignment that most likely gave a name the value that `user` reads."""
    assigning = [
        statement
        for statement in statements_in(user.frame.file)
        if isinstance(statement.tree, ast.Assign | ast.AnnAssign) and name in statement.names(ast.Store)
    ]
    if name.startswith("."):
        related = [s for s in assigning if s.scope[:1] == user.scope[:1]] or assigning
        return related[-1] if related else None
    for depth in range(len(user.scope), -1, -1):
        own = [s for s in assigning if s.scope == user.scope[:depth] and (not depth or s.frame.line < user.frame.line)]
        if own:
            return own[-1]
        if depth and name in parameters_of(user.scope[depth - 1]):
            return None
    return None


def parameters_of(scope: ast.AST) -> list[str]:
    if not isinstance(scope, _FUNCTIONS):
        return []
    return [parameter.arg for parameter in (*scope.args.posonlyargs, *scope.args.args, *scope.args.kwonlyargs)]


def catches(statement: Statement) -> bool:
    """Whether it is a `try` that has an `except`, or a `with suppress`."""
    if isinstance(statement.tree, ast.Try):
        return bool(statement.tree.handlers)
    return isinstance(statement.tree, ast.With) and not {"suppress", ".suppress"}.isdisjoint(statement.names())


def is_guarded(frame: Frame) -> bool:
    """Whether a statement of the line's own function catches what it raises."""
    return any(
        statement.tree.lineno <= frame.line <= (statement.tree.body[-1].end_lineno or 0)
        for statement in statements_in(frame.file)
        if isinstance(statement.tree, ast.Try | ast.With) and statement.frame.function == frame.function
        if catches(statement)
    )
