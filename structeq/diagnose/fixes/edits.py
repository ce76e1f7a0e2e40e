"""An edit of one line, and spelling it with no more brackets than it needs."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any, NamedTuple

SYMBOLS: dict[type[ast.AST], str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Mod: "%",
    ast.MatMult: "@",
    ast.Pow: "**",
    ast.BitAnd: "&",
    ast.BitOr: "|",
    ast.BitXor: "^",
    ast.LShift: "<<",
    ast.RShift: ">>",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.Eq: "==",
    ast.NotEq: "!=",
}
_LEVELS = ("< <= > >= == !=", "|", "^", "&", "<< >>", "+ -", "* / // % @", "unary", "**")
_TIGHTNESS = {symbol: level for level, symbols in enumerate(_LEVELS, start=1) for symbol in symbols.split()}
_ATOMIC = len(_LEVELS) + 1


class Edit(NamedTuple):
    line: int
    text: str  # what the line becomes: nothing, one line or two
    problem: str  # in words
    cost: float  # how unlikely it is, as a negated logarithm

    def applied_to(self, lines: Sequence[str]) -> str:
        return "".join([*lines[: self.line - 1], self.text, *lines[self.line :]])


class Code(NamedTuple):
    """The text of an expression."""

    text: str
    tightness: int = _ATOMIC  # of its outermost operator

    def bound(self, tightness: int = _ATOMIC) -> str:
        return self.text if self.tightness >= tightness else f"({self.text})"

    def combined(self, symbol: str, other: Code) -> Code:
        level = _TIGHTNESS[symbol]
        return Code(f"{self.bound(level + (symbol == '**'))} {symbol} {other.bound(level + 1)}", level)

    def prefixed(self, symbol: str) -> Code:
        return Code(symbol + self.bound(_TIGHTNESS["unary"]), _TIGHTNESS["unary"])

    def suffixed(self, suffix: str) -> Code:
        return Code(self.bound() + suffix)


def tightness_of(node: ast.AST) -> int:
    match node:
        case ast.BinOp(op=operator):
            return _TIGHTNESS[SYMBOLS[type(operator)]]
        case ast.Compare():
            return _TIGHTNESS["<"]
        case ast.UnaryOp(op=ast.Not()) | ast.BoolOp() | ast.IfExp() | ast.Lambda() | ast.NamedExpr():
            return 0
        case ast.UnaryOp():
            return _TIGHTNESS["unary"]
    return _ATOMIC


def tightness_needed(node: ast.AST, parent: ast.AST | None) -> int:
    """For what takes the node's place to need no brackets."""
    match parent:
        case ast.BinOp(left=left, op=operator):
            return tightness_of(parent) + (left is not node or isinstance(operator, ast.Pow))
        case ast.Compare():
            return tightness_of(parent) + 1
        case ast.UnaryOp():
            return tightness_of(parent)
        case ast.Attribute(value=owner) | ast.Subscript(value=owner) | ast.Call(func=owner) if owner is node:
            return _ATOMIC
    return 0


def is_on_one_line(node: Any) -> bool:
    return hasattr(node, "lineno") and bool(node.lineno == node.end_lineno)


def pieces(lines: Sequence[str], node: Any) -> tuple[str, str, str]:
    """The line of a node that has only one: before it, itself, and after it."""
    line, start, end = lines[node.lineno - 1].encode(), node.col_offset, node.end_col_offset
    return line[:start].decode(), line[start:end].decode(), line[end:].decode()


def code_of(lines: Sequence[str], node: ast.AST) -> Code:
    return Code(pieces(lines, node)[1], tightness_of(node))
