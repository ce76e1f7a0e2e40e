"""Telling from its source whether a program was written for a GPU. Both sides are then run as if on one."""

from __future__ import annotations

import ast
import inspect
import textwrap
from pathlib import Path
from typing import Any

import torch

from structeq.runtime.source import is_installed, is_users

_ABOUT_DEVICES = frozenset({"cuda", "is_cuda", "is_cpu", "accelerator"})


def mentions_cuda(tree: ast.AST) -> bool:
    """Or asks whether it is on the CPU, so that it has another way for a GPU."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in _ABOUT_DEVICES:
            return True
        is_a_test = isinstance(node, ast.Compare | ast.MatchValue)
        if is_a_test and any(isinstance(part, ast.Constant) and part.value == "cpu" for part in ast.walk(node)):
            return True
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node.value.partition(":")[0] == "cuda":
            return True
    return False


def file_mentions_cuda(tree: ast.AST, folder: Path, seen: set[Path] | None = None) -> bool:
    """The file does, or a sibling that it imports."""
    seen = set() if seen is None else seen
    if mentions_cuda(tree):
        return True
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = getattr(node, "module", None) or ""
            for name in (module, *(f"{module}.{alias.name}" for alias in node.names)):
                base = folder.joinpath(*name.split("."))
                for path in (Path(f"{base}.py"), base / "__init__.py"):
                    if path not in seen and path.is_file():
                        seen.add(path)
                        if (sibling := _parsed(path.read_bytes())) and file_mentions_cuda(sibling, folder, seen):
                            return True
    return False


def object_mentions_cuda(program: Any) -> bool:
    """The function does, or a class of the module's, or a function or class that these name."""
    pending = [type(module) for module in program.modules()] if isinstance(program, torch.nn.Module) else [program]
    pending += [getattr(program, name, None) for name in ("forward", "backward", "forward_backward")]
    seen = set()
    for thing in pending:
        if id(thing) in seen or not (inspect.isroutine(thing) or inspect.isclass(thing)):
            continue
        seen.add(id(thing))
        thing = inspect.unwrap(getattr(thing, "__func__", thing))
        if inspect.isclass(thing):
            pending += vars(thing).values()
        elif inspect.isfunction(thing) and is_users(file := thing.__code__.co_filename) and not is_installed(file):
            try:
                tree = _parsed(textwrap.dedent(inspect.getsource(thing)))
            except OSError:
                tree = None
            if mentions_cuda(tree) if tree else _ABOUT_DEVICES & {*thing.__code__.co_names, *thing.__code__.co_consts}:
                return True
            variables = inspect.getclosurevars(thing)
            pending += [*variables.nonlocals.values(), *variables.globals.values()]
    return False


def _parsed(source: str | bytes) -> ast.AST | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError):
        return None
