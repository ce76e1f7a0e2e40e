"""Telling from the source whether a number that depends on data goes nowhere but into a log.

Capture has no value for such a number. Where nothing can compute with it, any value will do.
"""

from __future__ import annotations

import ast
import builtins
import functools
import io
import itertools
import linecache
import sys
import types
import warnings

from structeq.runtime.source import is_ours, is_users

_CONVERSIONS = ("float", "int", "round", "str", "repr", "format", "abs", "len", "sum", "min", "max", "list")
_METHODS = ("numpy", "tolist", "format", "mean", "median")
_ADDING = ("append", "appendleft", "extend")
_WRAPPING = (ast.FormattedValue, ast.JoinedStr, ast.BinOp, ast.UnaryOp, ast.Tuple, ast.List, ast.Dict, ast.Starred)
_LOGGERS = ("logging", "torch.utils.tensorboard.writer")


def is_only_logged() -> bool:
    """Whether the number that is being asked for right now is for a log."""
    frame = sys._getframe(1)
    while frame.f_back is not None and is_ours(frame.f_code.co_filename):
        frame = frame.f_back
    file = frame.f_code.co_filename
    if frame.f_globals.get("__name__") in _LOGGERS:
        return True
    source = _Source.of("".join(linecache.getlines(file))) if is_users(file) else None
    expression = source.running_in(frame) if source else None
    return source is not None and _is_a_conversion(expression) and _Flow(source, frame).ends_in_logs(expression)


def _is_a_conversion(expression: ast.AST | None) -> bool:
    match expression:
        case ast.Call(func=ast.Name(id=name)):
            return name in _CONVERSIONS
        case ast.Call(func=ast.Attribute(attr=name)):
            return name in _METHODS
        case ast.BinOp(left=ast.Constant(value=str()), op=ast.Mod()) | ast.Subscript(ctx=ast.Load()):
            return True
    return False


class _Source:
    def __init__(self, tree: ast.Module) -> None:
        self.nodes = list(ast.walk(tree))
        self.parents = {child: node for node in self.nodes for child in ast.iter_child_nodes(node)}

    @staticmethod
    @functools.lru_cache(maxsize=8)
    def of(text: str) -> _Source | None:
        try:
            return _Source(ast.parse(text.removeprefix("\ufeff")))
        except (SyntaxError, ValueError):
            return None

    def running_in(self, frame: types.FrameType) -> ast.AST | None:
        _, line, _, column = next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
        calls = (node for node in self.nodes if isinstance(node, ast.Call | ast.BinOp | ast.Subscript))
        ending_here = [node for node in calls if (node.end_lineno, node.end_col_offset) == (line, column)]
        return next((node for node in ending_here if _is_a_conversion(node)), None)

    def function_around(self, node: ast.AST) -> ast.AST:
        while node in self.parents and not isinstance(node, ast.FunctionDef):
            node = self.parents[node]
        return node


class _Flow:
    """Follows a value through expressions, local variables, and attributes and lists that the file only logs."""

    def __init__(self, source: _Source, frame: types.FrameType) -> None:
        self._source, self._frame = source, frame
        self._followed: set[tuple[ast.AST, str]] = set()

    def ends_in_logs(self, value: ast.AST | None) -> bool:
        parent = self._source.parents.get(value) if value else None
        match parent:
            case ast.Expr():
                return True
            case ast.keyword():
                return self._is_argument_of_a_log(self._source.parents[parent])
            case ast.Call(func=function):
                return self.ends_in_logs(parent) if function is value else self._is_argument_of_a_log(parent)
            case ast.Assign(targets=targets):
                return all(map(self._is_read_by_logs_only, targets))
            case ast.AugAssign(target=target):
                return self._is_read_by_logs_only(target)
            case ast.Subscript(value=container, ctx=ast.Store()):
                return container is value
            case ast.Attribute() | ast.Subscript(ctx=ast.Load()):
                return parent.value is value and self.ends_in_logs(parent)
        return isinstance(parent, _WRAPPING) and self.ends_in_logs(parent)

    def _is_argument_of_a_log(self, call: ast.AST) -> bool:
        if not isinstance(call, ast.Call):
            return False
        if _is_a_conversion(call):
            return self.ends_in_logs(call)
        if isinstance(call.func, ast.Attribute) and call.func.attr in _ADDING:
            return isinstance(self._value_of(call.func.value), list) and self._is_read_by_logs_only(call.func.value)
        function = self._value_of(call.func)
        is_a_stream = isinstance(getattr(function, "__self__", None), io.TextIOBase)
        return function in (print, warnings.warn) or is_a_stream or getattr(function, "__module__", None) in _LOGGERS

    def _is_read_by_logs_only(self, target: ast.AST) -> bool:
        """A local variable is followed through its function, and any other name through the file."""
        while isinstance(target, ast.Subscript):
            target = target.value
        if not isinstance(target, ast.Name | ast.Attribute):
            return False
        is_local = isinstance(target, ast.Name) and target.id in self._frame.f_code.co_varnames
        if is_local and not isinstance(target.ctx, ast.Store):  # a container that may have other names
            return False
        scope, name = self._source.function_around(target) if is_local else self._source.nodes[0], _name_of(target)
        if (scope, name) in self._followed:
            return True
        self._followed.add((scope, name))
        uses = [node for node in ast.walk(scope) if isinstance(node, ast.Name | ast.Attribute)]
        return all(self.ends_in_logs(use) for use in uses if _name_of(use) == name and isinstance(use.ctx, ast.Load))

    def _value_of(self, expression: ast.AST) -> object:
        """Of a dotted name, in the frame that is running."""
        if isinstance(expression, ast.Attribute):
            return getattr(self._value_of(expression.value), expression.attr, None)
        if not isinstance(expression, ast.Name):
            return None
        namespaces = (self._frame.f_locals, self._frame.f_globals, vars(builtins))
        return next((namespace[expression.id] for namespace in namespaces if expression.id in namespace), None)


def _name_of(node: ast.Name | ast.Attribute) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr
