"""What the two files write elsewhere. A slip usually stands out against that, and its correction does not."""

from __future__ import annotations

import ast
import builtins
import collections
import itertools
import linecache
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from structeq.diagnose.fixes.edits import SYMBOLS, Code, code_of, is_on_one_line
from structeq.runtime.statements import Statement, parameters_of, statements_in

_METADATA = ("shape", "size", "stride", "numel", "dtype", "device")
_TOKEN = re.compile(r"[\w.]+|[-+*/<>=!%&|@~]+|\S")


class Extension(NamedTuple):
    """An operator with its second operand, such as `* scale`."""

    symbol: str
    operand: Code


def phrases_in(line: str) -> set[tuple[str, ...]]:
    """Its runs of two and of three tokens."""
    tokens = _TOKEN.findall(line.partition("#")[0])
    return {*itertools.pairwise(tokens), *zip(tokens, tokens[1:], tokens[2:])}


def names_in(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def variable_at(node: ast.AST) -> str | None:
    """A plain name, or an attribute of `self` or `ctx`."""
    match node:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name(id="self" | "ctx" as owner), attr=name):
            return f"{owner}.{name}"
    return None


class Vocabulary:
    def __init__(self, production: str, reference: str) -> None:
        self.lines, self.statements = linecache.getlines(production), statements_in(production)
        lines = (*self.lines, *linecache.getlines(reference))
        self.phrases = collections.Counter(phrase for line in lines for phrase in phrases_in(line))
        self.numbers: dict[float, str] = {}
        self.functions: set[str] = set()
        self.keywords: dict[str, dict[str, ast.AST]] = collections.defaultdict(dict)  # by the function's last name
        self.extensions: dict[Extension, ast.AST] = {}
        self.wrappers: dict[str, dict[Code, ast.AST]] = collections.defaultdict(dict)  # by the text of an operand
        for file in (production, reference):
            parts = (part for statement in statements_in(file) for part in statement.parts)
            self._read(filter(is_on_one_line, parts), linecache.getlines(file))
        comparing = (s for s in self.statements if _is_a_condition(getattr(s.tree, "value", None)))
        self.masks = {name for statement in comparing for name in statement.names(ast.Store)}
        module = ast.parse("".join(self.lines)).body
        imports = (s for s in module if isinstance(s, ast.Import | ast.ImportFrom))
        self.globals = {(alias.asname or alias.name).partition(".")[0] for s in imports for alias in s.names}
        self.helpers = [s.name for s in module if isinstance(s, ast.FunctionDef) and len(parameters_of(s)) == 1]
        self.globals |= {s.name for s in module if isinstance(s, ast.FunctionDef | ast.ClassDef)} | set(vars(builtins))

    def _read(self, parts: Iterable[ast.AST], lines: list[str]) -> None:
        for part in parts:
            operands: list[ast.expr] = []
            match part:
                case ast.Constant(value=int() | float() as value) if not isinstance(value, bool):
                    self.numbers[value] = code_of(lines, part).text
                case ast.BinOp(left=left, op=operator, right=right):
                    operands = [left, right]
                    for operand in operands if isinstance(operator, ast.Add | ast.Mult | ast.BitAnd) else [right]:
                        self.extensions[Extension(SYMBOLS[type(operator)], code_of(lines, operand))] = operand
                case ast.Call(func=ast.Attribute(value=owner, attr=name), args=arguments, keywords=keywords):
                    operands = [owner, *arguments[:1]]
                    self.functions.add(name)
                    self.keywords[name] |= {code_of(lines, keyword).text: keyword for keyword in keywords}
                case ast.Subscript(value=owner) | ast.UnaryOp(operand=owner):
                    operands = [owner]
            for operand in operands:
                self.wrappers[code_of(lines, operand).text][code_of(lines, part)] = part


class Scope:
    """The variables that one statement could read."""

    def __init__(self, statement: Statement, vocabulary: Vocabulary) -> None:
        line, own = statement.frame.line, [s for s in vocabulary.statements if s.scope == statement.scope]
        self.assigned_at = {name: 0 for scope in statement.scope for name in parameters_of(scope)}
        for other in vocabulary.statements:
            is_visible = other.scope == statement.scope[: len(other.scope)]
            is_earlier = other.frame.line < line or other.scope != statement.scope
            for name in _variables(other, ast.Store):
                is_shared = name.startswith("ctx.") or other.scope[:1] == statement.scope[:1]
                if is_shared if "." in name else is_visible and is_earlier:
                    self.assigned_at[name] = other.frame.line if other.scope == statement.scope else 0
        self._globals, self._reads = vocabulary.globals, collections.Counter[str]()
        local = {name for other in own for name in _variables(other, ast.Store)}
        local.update(parameters_of(statement.scope[-1]) if statement.scope else ())
        for other in vocabulary.statements:
            is_inside = other.scope[: len(statement.scope)] == statement.scope
            for name in _variables(other, ast.Load):
                is_later = is_inside and other.frame.line > self.assigned_at.get(name, 0)
                self._reads[name] += is_later or name not in local or "." in name
        owners = self.assigned_at.keys() & {"self", "ctx"}
        self.variables = [n for n in self.assigned_at if n not in ("self", "ctx", "_") and _is_owned(n, owners)]

    def reads_of(self, name: str) -> int:
        """Of the value that the variable has here."""
        return self._reads[name]

    def can_read(self, node: ast.AST) -> bool:
        return all(name in self.assigned_at or name in self._globals for name in names_in(node))


def _is_a_condition(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Compare) or (isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd))


def _is_owned(name: str, owners: set[str]) -> bool:
    return "." not in name or name.partition(".")[0] in owners


def _variables(statement: Statement, context: type[ast.expr_context]) -> Iterator[str]:
    """Asking a tensor for its size is no use of its value."""
    measured = {part.value for part in statement.parts if isinstance(part, ast.Attribute) and part.attr in _METADATA}
    for part in statement.parts:
        if part not in measured and isinstance(getattr(part, "ctx", None), context) and (name := variable_at(part)):
            yield name
