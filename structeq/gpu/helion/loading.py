"""Making a module of the source that Helion generates, with no file, and with the lines of the user's kernel."""

from __future__ import annotations

import ast
import hashlib
import linecache
import os
import re
import sys
from collections.abc import Callable
from typing import Any

from structeq.runtime.source import Frame, Site, note_origins

_ORIGIN = re.compile(r"\s*# src\[(?:.*?:(\d+)(?:-\d+)?|unknown)\]: ")
_WRITTEN_AS = "_structeq_written_as"


def host_function(source: str, written: Callable[..., Any], name: str) -> Callable[..., Any]:
    """The function that stands for the kernel: it runs the user's code around the loops, and launches Triton."""
    origins = _origins(source, written)
    file = f"<helion {name} {hashlib.sha256(repr((source, origins)).encode()).hexdigest()[:16]}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # where Triton looks for it
    note_origins(file, origins)
    scope: dict[str, Any] = {"__name__": f"helion.{name}", _WRITTEN_AS: written}
    for statement in ast.parse(source).body:
        is_the_host = isinstance(statement, ast.FunctionDef) and statement.name == name
        if is_the_host:
            _move_to_origins(statement, origins)
        exec(compile(ast.Module([statement], []), written.__code__.co_filename if is_the_host else file, "exec"), scope)
    jitted = scope.get(f"_helion_{name}")
    if isinstance(jitted, sys.modules["triton"].JITFunction):  # under TRITON_INTERPRET=1 it is not, and needs its name
        jitted.__name__ = name
    host: Callable[..., Any] = scope[name]
    host.__defaults__ = written.__defaults__
    return host


def written_as(jitted: Any) -> Callable[..., Any] | None:
    """The user's function from which Helion generated a Triton kernel, if it did."""
    written: Callable[..., Any] | None = jitted.fn.__globals__.get(_WRITTEN_AS)
    return written


def without_the_launcher(site: Site) -> Site:
    """Helion's own lines between a kernel and its launch tell the user nothing."""
    folders = tuple(os.path.join(path, "") for path in getattr(sys.modules.get("helion.runtime"), "__path__", ()))
    return site._replace(stack=tuple(frame for frame in site.stack if not frame.file.startswith(folders)))


def _origins(source: str, written: Callable[..., Any]) -> list[Frame]:
    """One for each line. A comment quotes the lines of the kernel from which the statements below it come."""
    code = written.__code__
    line, follows_a_comment, origins = code.co_firstlineno, False, []
    for text in source.splitlines():
        comment = _ORIGIN.match(text)
        if comment and not follows_a_comment:
            line = int(comment[1] or 0) or code.co_firstlineno
        elif text.startswith(("@", "def ")):
            line = code.co_firstlineno
        follows_a_comment = comment is not None
        origins.append(Frame(code.co_filename, line, code.co_name))
    return origins


def _move_to_origins(function: ast.AST, origins: list[Frame]) -> None:
    """A negative column is an unknown one. Defaults and annotations may name what only the user's file has."""
    node: Any
    for node in ast.walk(function):
        if hasattr(node, "lineno"):
            node.lineno = node.end_lineno = origins[node.lineno - 1].line
            node.col_offset = node.end_col_offset = -1
        if isinstance(node, ast.arg):
            node.annotation = None
    assert isinstance(function, ast.FunctionDef)
    function.returns, function.args.defaults = None, []
