"""One-line slips in a program's source, of the kinds that people make. `benchmarks.reports` has structeq find them."""

import ast
import random
from collections.abc import Iterator
from typing import NamedTuple

OPERATORS = {ast.Add: "-", ast.Sub: "+", ast.Mult: "/", ast.Div: "*", ast.FloorDiv: "%", ast.Mod: "//"}
COMPARISONS = {ast.Lt: "<=", ast.LtE: "<", ast.Gt: ">=", ast.GtE: ">", ast.Eq: "!=", ast.NotEq: "=="}
FUNCTIONS = {
    "sum": "mean",
    "mean": "sum",
    "exp": "exp2",
    "rsqrt": "sqrt",
    "sqrt": "rsqrt",
    "sin": "cos",
    "tanh": "sigmoid",
    "sigmoid": "tanh",
    "maximum": "minimum",
    "amax": "amin",
    "zeros": "empty",
    "zeros_like": "empty_like",
    "new_zeros": "new_empty",
    "atomic_add": "store",
    "tril": "triu",
    "triu": "tril",
}
COLLECTIVES = {"SUM": "MAX", "MAX": "SUM", "AVG": "SUM"}


class Mutation(NamedTuple):
    kind: str
    line: int
    source: str

    def is_at(self, line: int | None) -> bool:
        """A deleted line is `pass` now, so the lines on either side of it count."""
        is_deleted = self.source.splitlines()[self.line - 1].strip() == "pass"
        return line is not None and abs(line - self.line) <= is_deleted


def mutations_of(source: str) -> list[Mutation]:
    """All of them, the same on every call. Some raise, and some change nothing."""
    lines, chance, found = source.splitlines(keepends=True), random.Random(source), {}
    for function in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)):
        if function.name.startswith(("get_", "convert_")):
            continue
        for kind, node, new in _slips(function, chance):
            if node.lineno == node.end_lineno:
                old = lines[node.lineno - 1].encode()
                line = (old[: node.col_offset] + new.encode() + old[node.end_col_offset :]).decode()
                text = "".join([*lines[: node.lineno - 1], line, *lines[node.lineno :]])
                found.setdefault(text, Mutation(kind, node.lineno, text))
    return [mutation for text, mutation in found.items() if text != source]


def _slips(function: ast.FunctionDef, chance: random.Random) -> Iterator[tuple[str, ast.AST, str]]:
    nodes = [node for statement in function.body for node in ast.walk(statement)]
    stored = [node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]
    parameters = [parameter.arg for parameter in function.args.args if parameter.arg not in ("self", "ctx")]
    has_autograd = not function.decorator_list and "backward" not in function.name
    for node in nodes:
        known = sorted({*parameters, *(name.id for name in stored if name.lineno < getattr(node, "lineno", 0))})
        match node:
            case ast.Name(id=name, ctx=ast.Load()) if name in known and len(known) > 1:
                alike = [other for other in known if other != name and ("stride" in other) == ("stride" in name)]
                if alike:
                    yield "stride" if "stride" in name else "operand", node, chance.choice(alike)
            case ast.Constant(value=value) if type(value) in (int, float):
                yield "constant", node, repr(chance.choice([value + 1, value * 2 or 1, value * 10 or 1]))
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=1)):
                yield "axis", node, chance.choice(["0", "-2"])
            case ast.BinOp(left=left, op=operator, right=right) if type(operator) in OPERATORS:
                yield "operator", node, _spelled(left, OPERATORS[type(operator)], right)
                yield "term", node, ast.unparse(left) if isinstance(left, ast.Name) else f"({ast.unparse(left)})"
            case ast.Compare(left=left, ops=[operator], comparators=[right]) if type(operator) in COMPARISONS:
                yield "mask", node, _spelled(left, COMPARISONS[type(operator)], right)
            case ast.keyword(arg="mask"):
                yield "mask", node, "mask=None"
            case ast.keyword(arg="other"):
                yield "mask", node, "other=1.0"
            case ast.Call(func=ast.Subscript(slice=ast.Tuple(elts=[first, *_]))):
                yield "grid", first, f"{ast.unparse(first)} - 1"
            case ast.Call(func=ast.Attribute(attr="cdiv"), args=[size, block]):
                yield "grid", node, _spelled(size, "//", block)
            case ast.Attribute(value=owner, attr=name) if name in FUNCTIONS or name in COLLECTIVES:
                kind = "collective" if name in COLLECTIVES else "function"
                yield kind, node, ast.unparse(ast.Attribute(owner, (FUNCTIONS | COLLECTIVES)[name]))
            case ast.AugAssign() | ast.Expr(value=ast.Call()):
                yield "collective" if "dist." in ast.unparse(node) else "deletion", node, "pass"
            case ast.Assign(targets=[ast.Name(id=name)]) if name in known:
                yield "deletion", node, "pass"
            case ast.Assign(value=ast.Call() as value) if has_autograd:
                yield "detach", value, f"{ast.unparse(value)}.detach()"


def _spelled(left: ast.expr, operator: str, right: ast.expr) -> str:
    tree = ast.parse(f"({ast.unparse(left)}) {operator} ({ast.unparse(right)})", mode="eval")
    return f"({ast.unparse(tree)})"
