"""Short formulas for nodes, in the names that the user's code gives them."""

from __future__ import annotations

import ast
import functools
import linecache
import operator
from typing import Any

import torch

from structeq.ir.graph import Meta, Node, Table, Variable
from structeq.runtime.source import Frame

_INFIX = {
    "add": ("+", 2),
    "sub": ("-", 2),
    "mul": ("*", 3),
    "div": ("/", 3),
    "pow": ("**", 4),
    "mm": ("@", 3),
    "bmm": ("@", 3),
    "mv": ("@", 3),
    "dot": ("@", 3),
    "remainder": ("%", 3),
    "gt": (">", 1),
    "ge": (">=", 1),
    "lt": ("<", 1),
    "le": ("<=", 1),
    "eq": ("==", 1),
    "ne": ("!=", 1),
}
_SILENT = frozenset(
    ["alias", "clone", "reshape", "view", "expand", "squeeze", "unsqueeze", "_to_copy", "as_strided", "lift_fresh"]
)
_ATOMIC = 9
_MAX_LENGTH = 96


def formula(node: Node, depth: int = 3) -> str:
    """As deep as fits on a line."""
    text = _write(node, depth, _silent_source(node).site.frame)[0]
    return text if len(text) <= _MAX_LENGTH or depth == 1 else formula(node, depth - 1)


def name_of(node: Node) -> str | None:
    """The variable that the node's line assigns, if the node is a variable or the line's value."""
    if isinstance(node.op, Variable):
        return node.op.name
    frame = node.site.frame
    name = assigned_at(frame) if frame and not node.site.fused else None
    return None if node.site.derived else name


@functools.lru_cache(maxsize=1 << 12)
def _assignment(text: str) -> str | None:
    try:
        statement = ast.parse(text.strip()).body[0]
    except (SyntaxError, IndexError, ValueError):
        return None
    if isinstance(statement, ast.AugAssign | ast.AnnAssign):
        target: ast.expr = statement.target
    elif isinstance(statement, ast.Assign):
        target = statement.targets[0]
    else:
        return None
    return ast.unparse(target) if isinstance(target, ast.Name | ast.Attribute) else None


def assigned_at(frame: Frame) -> str | None:
    return _assignment(linecache.getline(frame.file, frame.line))


def _silent_source(node: Node) -> Node:
    while node.inputs and node.name in _SILENT:
        node = node.inputs[0]
    return node


def _write(value: Any, depth: int, line: Frame | None) -> tuple[str, int]:
    """The text, and how tightly it binds."""
    if isinstance(value, list | tuple):
        items = [_write(item, depth, line)[0] for item in value[:4]]
        if len(value) > 4:
            items.append("...")
        return f"[{', '.join(items)}]", _ATOMIC
    if not isinstance(value, Node):
        return (f"{value:.8g}" if isinstance(value, float) else str(value).removeprefix("torch.")), _ATOMIC
    outer, node = value, _silent_source(value)
    for candidate in (outer, node):
        if (isinstance(candidate.op, Variable) or candidate.site.frame != line) and (name := name_of(candidate)):
            return name, _ATOMIC
    if isinstance(node.op, Table):
        return (
            f"{node.op.value.item():.8g}" if node.meta.numel == 1 and not node.op.value.is_meta else "table"
        ), _ATOMIC
    if node.name in ("scalar_tensor", "full", "full_like", "new_full", "fill"):
        return _write(node.args[-1], depth, line)
    if node.name.removeprefix("new_").removesuffix("_like") in ("zeros", "ones"):
        return "0" if "zeros" in node.name else "1", _ATOMIC
    if node.op is operator.getitem:
        text = _write(node.inputs[0], depth, line)[0]
        return (f"{text}[{node.args[1]}]" if node.args[1] else text), _ATOMIC
    if node.name in ("t", "transpose"):
        return f"{_bound(node.inputs[0], depth, line, _ATOMIC)}.T", _ATOMIC
    if depth == 0:
        return f"{node.name.strip('_')}(...)", _ATOMIC
    if node.name == "neg":
        return f"-{_bound(node.args[0], depth, line, 4)}", 3
    options = {
        key: item for key, item in node.kwargs.items() if not isinstance(item, torch.layout | torch.memory_format)
    }
    if node.name in _INFIX and not options:
        symbol, strength = _INFIX[node.name]
        left, right = (
            _bound(node.args[0], depth - 1, line, strength),
            _bound(node.args[1], depth - 1, line, strength + 1),
        )
        return f"{left} {symbol} {right}", strength
    parts = [
        _write(item, depth - 1, line)[0] for item in node.args if item is not None and not isinstance(item, bool | Meta)
    ]
    parts += [
        f"{key}={_write(item, 0, line)[0]}" for key, item in options.items() if item is not None and key != "dtype"
    ]
    return f"{node.name.strip('_')}({', '.join(parts)})", _ATOMIC


def _bound(value: Any, depth: int, line: Frame | None, strength: int) -> str:
    text, own = _write(value, depth, line)
    return text if own >= strength else f"({text})"
