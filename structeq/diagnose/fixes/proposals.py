"""Corrections of one statement, for the slips that people make. A cost of 1 more is about a third as likely."""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections.abc import Collection, Iterator

from structeq.diagnose.fixes.edits import SYMBOLS, Code, Edit, code_of, is_on_one_line, pieces, tightness_needed
from structeq.diagnose.fixes.vocabulary import Scope, Vocabulary, variable_at
from structeq.runtime.statements import Statement, loop_around

Option = tuple[Code, float]
"""What could stand in a node's place, and at what cost."""

_OTHER_OPERATORS: dict[str, dict[str, float]] = {
    "+": {"-": 0.5, "*": 3},
    "-": {"+": 0.5},
    "*": {"/": 0.5, "+": 3, "@": 4},
    "/": {"*": 0.5, "//": 3},
    "//": {"%": 0.5, "/": 3, "*": 3},
    "%": {"//": 0.5},
    "&": {"|": 1},
    "|": {"&": 1},
    "<": {"<=": 0, ">": 2},
    "<=": {"<": 0, ">=": 2},
    ">": {">=": 0, "<": 2},
    ">=": {">": 0, "<=": 2},
    "==": {"!=": 0},
    "!=": {"==": 0},
}
_CONFUSED = """
    sum mean, max min, amax amin, argmax argmin, maximum minimum, exp exp2 expm1, log log2 log1p, sqrt rsqrt, sin cos,
    tanh sigmoid, softmax log_softmax, relu gelu silu, floor ceil round trunc, tril triu, any all, var std,
    zeros empty ones, zeros_like empty_like ones_like, new_zeros new_empty new_ones, repeat repeat_interleave,
    store atomic_add, add_ copy_ sub_ mul_, scatter scatter_add, scatter_ scatter_add_, index_copy index_add,
    index_copy_ index_add_, clamp_min clamp_max, int32 int64, SUM AVG MAX MIN, get_rank get_world_size
"""
_FAMILIES = [family.split() for family in _CONFUSED.split(",")]
_USUAL_KEYWORDS = {
    "load": ("other=0.0", 'other=-float("inf")'),
    "index_put_": ("accumulate=True",),
    "var": ("correction=0",),
    **dict.fromkeys(("sum", "mean", "amax"), ("keepdim=True",)),
}
_USUAL_SUFFIXES = {".detach()": 5.5, ".clone()": 5.5, ".contiguous()": 5.5, ".mT": 6.0}
_MODES = ("reduction", "reduce", "rounding_mode", "mode", "approximate")  # other strings may name files
_UNUSED = 4.0  # a variable that nothing reads was meant to be read somewhere
_WANTED = 6.0  # an edit of the graph that worked brought in this name or number


class Proposals:
    def __init__(self, statement: Statement, vocabulary: Vocabulary, wanted: Collection[str | float]) -> None:
        self._statement, self._vocabulary, self._wanted = statement, vocabulary, wanted
        self._lines, self._scope = vocabulary.lines, Scope(statement, vocabulary)
        self._parents = {child: p for p in (statement.tree, *statement.parts) for child in ast.iter_child_nodes(p)}
        self._masks = [name for name in self._scope.variables if name in vocabulary.masks]
        self._syllables = {part for word in re.findall(r"\w+", statement.text) for part in _syllables_of(word)}

    def __iter__(self) -> Iterator[Edit]:
        for node in filter(is_on_one_line, self._statement.parts):
            if isinstance(node, ast.expr) and not isinstance(self._parents[node], ast.JoinedStr | ast.FormattedValue):
                kinds = (
                    self._variables,
                    self._numbers,
                    self._operators,
                    self._functions,
                    self._keywords,
                    self._arguments,
                )
                for code, cost in itertools.chain(*(kind(node) for kind in kinds), self._additions(node)):
                    yield self._replacing(node, code, cost)
        yield from self._exchanges()
        if is_on_one_line(self._statement.tree):
            yield from self._other_statements(self._statement.tree)
            yield from self._reductions(self._statement.tree)

    def _code(self, node: ast.AST) -> Code:
        return code_of(self._lines, node)

    def _replacing(self, node: ast.expr | ast.stmt, code: Code, cost: float) -> Edit:
        (before, old, after), needed = pieces(self._lines, node), tightness_needed(node, self._parents.get(node))
        has_brackets = self._code(node).tightness < needed
        text = code.text if has_brackets else code.bound(needed)
        return Edit(node.lineno, before + text + after, f"`{old}` should be `{code.text}`", cost)

    def _cost_of_reading(self, name: str) -> float:
        cost = -_UNUSED * (not self._scope.reads_of(name)) - _WANTED * (name in self._wanted)
        return cost - 0.7 * (0 < self._statement.frame.line - self._scope.assigned_at[name] <= 3)

    def _cost_of_dropping(self, node: ast.AST) -> float:
        names = (name for part in ast.walk(node) if (name := variable_at(part)) in self._scope.variables)
        return 1.5 * any(self._scope.reads_of(name) == 1 for name in names if name)

    def _variables(self, node: ast.expr) -> Iterator[Option]:
        old, parent = variable_at(node), self._parents[node]
        is_none = isinstance(node, ast.Constant) and node.value is None and not isinstance(parent, ast.Compare)
        if not (is_none or (old in self._scope.variables and isinstance(getattr(node, "ctx", None), ast.Load))):
            return
        items = getattr(parent, "args", getattr(parent, "elts", []))
        is_repeated = old is not None and [variable_at(item) for item in items].count(old) > 1
        role = getattr(parent, "arg", None) or ""
        for name in (name for name in self._scope.variables if name != old):
            own = _syllables_of(name)
            likeness = bool(own & _syllables_of(old or "")) + 2 * bool(own & _syllables_of(role))
            is_akin = bool(own & self._syllables) and len(own) > 1
            cost = 4.5 + self._cost_of_dropping(node) + self._cost_of_reading(name) + 1.5 * is_none
            yield Code(name), cost - 1.2 * likeness - 0.5 * is_akin - 2 * is_repeated

    def _numbers(self, node: ast.expr) -> Iterator[Option]:
        match node:
            case ast.Constant(value=bool() as flag):
                yield Code(str(not flag)), 2
                return
            case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as size)):
                value = -size
            case ast.Constant(value=int() | float() as value) if not isinstance(self._parents[node], ast.UnaryOp):
                pass
            case _:
                return
        is_a_setting = not self._statement.scope or (getattr(self._parents[node], "arg", None) or "").isupper()
        if isinstance(value, int) and value > 1 and is_a_setting:
            return  # at another size of tile or chunk, a fault may only be hidden
        wanted = [number for number in self._wanted if not isinstance(number, str)]
        near = {value * 2: 3.0, value / 2: 2.0, value / 10: 2.5, value * 10: 4.0, 0: 2.0, 1: 2.5, value + 1: 2.0}
        near |= {value - 1: 1.0} | ({-1: 1.5} if isinstance(value, int) and value <= 2 else {})
        written = {number: 4.5 for number in self._vocabulary.numbers if isinstance(number, type(value))}
        for number, cost in (written | near | dict.fromkeys(wanted, 3 - _WANTED)).items():
            number = float(f"{number:.7g}") if number in wanted else float(f"{number:.12g}")
            if number != value and math.isfinite(number) and (isinstance(value, float) or number.is_integer()):
                spelled = self._vocabulary.numbers.get(abs(number), "")
                is_alike = bool(spelled) and spelled.isdigit() == isinstance(value, int)
                code = Code(spelled if is_alike else repr(abs(type(value)(number))))
                yield code.prefixed("-") if number < 0 else code, cost - 0.7 * bool(spelled)
        for name in self._scope.variables:
            yield Code(name), 7.5 + self._cost_of_reading(name)

    def _operators(self, node: ast.expr) -> Iterator[Option]:
        match node:
            case ast.BinOp(left=left, op=op, right=right) | ast.Compare(left=left, ops=[op], comparators=[right]):
                symbol, first, second = SYMBOLS.get(type(op), ""), self._code(left), self._code(right)
                for other, cost in _OTHER_OPERATORS.get(symbol, {}).items():
                    yield first.combined(other, second), 1 + cost
                if symbol in ("-", "/", "@"):
                    yield second.combined(symbol, first), 3
                if symbol == "//" and "triton" in self._vocabulary.globals:
                    decorators = (d for scope in self._statement.scope for d in getattr(scope, "decorator_list", ()))
                    module = "tl" if any("jit" in ast.unparse(decorator) for decorator in decorators) else "triton"
                    yield Code(f"{module}.cdiv({first.text}, {second.text})"), 0.5
                if isinstance(node, ast.BinOp):
                    is_a_number = isinstance(right, ast.Constant)
                    yield first, 3 - 1.5 * is_a_number + self._cost_of_dropping(right)
                    yield second, 4 + self._cost_of_dropping(left)
            case ast.UnaryOp(operand=operand):
                yield self._code(operand), 2.5
            case ast.Attribute(value=owner, attr="T" | "mT" | "data"):
                yield self._code(owner), 2.5

    def _functions(self, node: ast.expr) -> Iterator[Option]:
        match node:
            case ast.Attribute(value=owner, attr=name):
                for other in (other for family in _FAMILIES if name in family for other in family if other != name):
                    is_written = other in self._vocabulary.functions
                    cost = 2 - 0.7 * is_written - _WANTED * (other in self._wanted) - 2 * ("empty" in name)
                    yield self._code(owner).suffixed(f".{other}"), cost
            case ast.Call(func=ast.Attribute(value=owner, attr=name), args=arguments):
                is_a_method = not (isinstance(owner, ast.Name) and owner.id in self._vocabulary.globals)
                for operand in [owner] if is_a_method else arguments[:1]:
                    yield self._code(operand), 0 if name == "detach" else 4.5
            case ast.Call(func=ast.Name(id=name), args=[operand]) if name in self._vocabulary.helpers:
                yield self._code(operand), 3.5

    def _keywords(self, node: ast.expr) -> Iterator[Option]:
        """The value that other calls give the same keyword."""
        keyword = self._parents[node]
        is_text = isinstance(getattr(node, "value", None), str)
        if isinstance(keyword, ast.keyword) and (keyword.arg in _MODES or not is_text):
            called = getattr(getattr(self._parents[keyword], "func", None), "attr", "")
            for text in self._keywords_for(called):
                name, _, value = text.partition("=")
                if name == keyword.arg and not name.isupper():
                    yield Code(value), 2.5

    def _keywords_for(self, function: str) -> dict[str, float]:
        """With their costs."""
        masks = [f"mask={name}" for name in self._masks if function in ("load", "store")]
        usual = dict.fromkeys([*_USUAL_KEYWORDS.get(function, ()), *masks], 4.0)
        return usual | {
            text: 3 for text, tree in self._vocabulary.keywords[function].items() if self._scope.can_read(tree)
        }

    def _arguments(self, node: ast.expr) -> Iterator[Option]:
        line = self._lines[node.lineno - 1].encode()

        def text(start: int | None, end: int | None) -> str:
            return line[start:end].decode()

        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
            return
        arguments: list[ast.expr | ast.keyword] = [*node.args, *node.keywords]
        for earlier, keyword in itertools.pairwise(arguments):
            if isinstance(keyword, ast.keyword):
                kept = text(node.col_offset, earlier.end_col_offset), text(keyword.end_col_offset, node.end_col_offset)
                yield Code("".join(kept)), 4.5
        given = {keyword.arg for keyword in node.keywords}
        missing = {
            text: cost
            for text, cost in self._keywords_for(node.func.attr).items()
            if text.partition("=")[0] not in given
        }
        masks, fillings = ([text for text in missing if text.startswith(name)] for name in ("mask=", "other="))
        missing |= {f"{mask}, {filling}": 4 for mask, filling in itertools.product(masks, fillings)}
        for addition, cost in missing.items():
            yield Code(f"{self._code(node).text[:-1]}{', ' * bool(arguments)}{addition})"), cost

    def _additions(self, node: ast.expr) -> Iterator[Option]:
        """Something is missing around the node: a term, a factor, a sign or a call."""
        parent, code = self._parents[node], self._code(node)
        is_a_value = isinstance(node, ast.BinOp | ast.Call | ast.Subscript | ast.Compare | ast.UnaryOp)
        is_a_value |= variable_at(node) in self._scope.variables or isinstance(node, ast.Constant)
        is_unused = isinstance(parent, ast.Expr) or isinstance(getattr(node, "ctx", None), ast.Store)
        if not is_a_value or is_unused or isinstance(getattr(node, "value", 0), str | None):
            return
        base = 0 if isinstance(parent, ast.stmt) else 1 if isinstance(parent, ast.BinOp) else 1.5
        for wrapper, tree in self._vocabulary.wrappers[code.text].items():
            if self._scope.can_read(tree) and tree is not parent and not isinstance(node, ast.Constant):
                yield wrapper, base + 5.5
        for (symbol, operand), tree in self._vocabulary.extensions.items():
            if self._scope.can_read(tree) and operand.text not in self._scope.variables:
                names = (name for part in ast.walk(tree) if (name := variable_at(part)) in self._scope.variables)
                reading = min((self._cost_of_reading(name) for name in names if name), default=0)
                yield code.combined(symbol, operand), base + 8.5 + reading
        for name, (symbol, cost) in itertools.product(
            self._scope.variables, {"*": 0, "+": 0.3, "-": 1, "/": 1}.items()
        ):
            yield (
                code.combined(symbol, Code(name)),
                base + 6.5 + cost - 3 * (symbol in self._wanted) + self._cost_of_reading(name),
            )
        for name in self._masks if isinstance(node, ast.Compare) or code.text in self._masks else ():
            yield code.combined("&", Code(name)), base + 6.5 + self._cost_of_reading(name)
        for helper in self._vocabulary.helpers:
            yield Code(f"{helper}({code.text})"), base + 5.5 - 3 * ("all_reduce" in self._wanted)
        if "tl" in self._vocabulary.globals and isinstance(parent, ast.stmt | ast.Call):
            for mask in self._masks:
                yield Code(f"tl.where({mask}, {code.text}, 0.0)"), base + 5.5 - 3 * (mask in self._wanted)
        for symbol in "+-":
            yield code.combined(symbol, Code("1")), base + 5.5
        for number in (number for number in self._wanted if not isinstance(number, str) and number > 0):
            yield code.combined("*", Code(f"{number:.7g}")), base + 3
        yield code.prefixed("-"), base + 5.5
        if not isinstance(node, ast.Constant):
            yield from ((code.suffixed(suffix), base + cost) for suffix, cost in _USUAL_SUFFIXES.items())

    def _exchanges(self) -> Iterator[Edit]:
        """Two variables or two numbers on a line stand in each other's places."""
        parts = [part for part in self._statement.parts if isinstance(part, ast.expr) and is_on_one_line(part)]
        variables = [part for part in parts if variable_at(part) in self._scope.variables]
        nones = [part for part in parts if isinstance(part, ast.Constant) and part.value is None]
        axes = [part for part in parts if isinstance(part, ast.Slice) and not any(ast.iter_child_nodes(part))]
        targets = [part for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store)]
        numbers = [part for part in parts if isinstance(part, ast.Constant) and isinstance(part.value, int | float)]
        for alike, cost in (([*variables, *nones], 5), (numbers, 5), (targets, 2), ([*axes, *nones], 3)):
            for a, b in itertools.combinations(sorted(alike, key=lambda part: (part.lineno, part.col_offset)), 2):
                (before, first, _), (ahead, second, after) = pieces(self._lines, a), pieces(self._lines, b)
                if a.lineno == b.lineno:
                    text = before + second + ahead[len(before + first) :] + first + after
                    yield Edit(a.lineno, text, f"`{first}` and `{second}` are swapped", cost)

    def _other_statements(self, tree: ast.stmt) -> Iterator[Edit]:
        match tree:
            case ast.AugAssign(target=target, op=op, value=value):
                for symbol, cost in {**_OTHER_OPERATORS.get(SYMBOLS[type(op)], {}), "": 2}.items():
                    code = Code(f"{self._code(target).text} {symbol}= {self._code(value).text}")
                    yield self._replacing(tree, code, 1.5 + cost)
            case ast.Assign(targets=[target], value=value) if not isinstance(target, ast.Tuple):
                was_set = isinstance(target, ast.Subscript) or variable_at(target) in self._scope.variables
                if was_set:
                    code = Code(f"{self._code(target).text} += {self._code(value).text}")
                    yield self._replacing(tree, code, 1 if loop_around(self._statement.frame) else 3.5)
        if isinstance(tree, ast.AugAssign | ast.Expr):
            yield Edit(tree.lineno, "", "this line should not be there", 4)

    def _reductions(self, tree: ast.stmt) -> Iterator[Edit]:
        """A sum over ranks is missing after the line."""
        if "dist" not in self._vocabulary.globals or not isinstance(tree, ast.Assign):
            return
        indent, _, rest = pieces(self._lines, tree)
        written = {text: k for own in self._vocabulary.keywords.values() for text, k in own.items()}
        groups = [f", {text}" for text, k in written.items() if text.startswith("group=") and self._scope.can_read(k)]
        for name, group in itertools.product(self._statement.names(ast.Store), (*groups, "")):
            call, cost = f"dist.all_reduce({name}{group})", 5 - _WANTED * ("all_reduce" in self._wanted)
            text = f"{self._lines[tree.lineno - 1]}{indent}{call}\n"
            if rest.endswith("\n") and not name.startswith("."):
                yield Edit(tree.lineno, text, f"`{call}` is missing after this line", cost)


def _syllables_of(name: str) -> set[str]:
    return set(filter(None, re.split(r"[_.]", name.lower()))) - {"self", "ctx"}
