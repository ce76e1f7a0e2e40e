"""What an identity is. Its statement is the code that runs: the algebra computes the right side as it is written."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterable, Sequence

from structeq.logic.algebra.ring import Ring, as_number
from structeq.logic.algebra.terms import Poly

Bindings = dict[str, Poly]
Guard = Callable[..., Bindings | None]
"""Takes the ring and the function's arguments. If the identity applies to them, gives each letter its value."""


class Identity:
    """`left = right`, wherever the left side is defined and the guard accepts it.

    The left side is `f(...)`, `x ** e`, `x > 0`, `x == 0`, or `f(x) ** 2`, which is replaced in every product.
    Without a guard, its arguments must be distinct letters, which match anything, or integers.
    """

    def __init__(self, name: str, statement: str, guard: Guard | None = None) -> None:
        self.name, self.statement, self.guard = name, statement, guard
        if statement.count(" = ") != 1:
            raise ValueError(f"{name}: the statement must be `left = right`")
        self.left, self.right = (ast.parse(side, mode="eval").body for side in statement.split(" = "))
        self.function, self._patterns = _function_and_arguments(self.left)
        letters = [pattern.id for pattern in self._patterns if isinstance(pattern, ast.Name)]
        integers = [pattern for pattern in self._patterns if isinstance(pattern, ast.Constant)]
        if guard is None and len(set(letters)) + len(integers) != len(self._patterns):
            raise ValueError(f"{name}: `{ast.unparse(self.left)}` needs a guard that finds its letters")
        self.is_a_definition = guard is None and not integers

    def match(self, ring: Ring, arguments: Sequence[Poly]) -> Bindings | None:
        if self.guard is not None:
            return self.guard(ring, *arguments)
        bindings = {}
        for pattern, argument in zip(self._patterns, arguments, strict=True):
            if isinstance(pattern, ast.Name):
                bindings[pattern.id] = argument
            elif as_number(argument) != ast.literal_eval(pattern):
                return None
        return bindings


def _function_and_arguments(left: ast.expr) -> tuple[Hashable, list[ast.expr]]:
    match left:
        case ast.Call(ast.Name(name), arguments):
            return name, arguments
        case ast.BinOp(ast.Call(ast.Name(name), arguments), ast.Pow(), ast.Constant(2)):
            return ("square", name), arguments
        case ast.BinOp(base, ast.Pow(), exponent):
            return "power", [base, exponent]
        case ast.Compare(subject, [ast.Gt()], [ast.Constant(0)]):
            return "gt", [subject]
        case ast.Compare(subject, [ast.Eq()], [ast.Constant(0)]):
            return "eq", [subject]
    raise ValueError(f"`{ast.unparse(left)}` cannot be the left side of an identity")


def by_function(identities: Iterable[Identity]) -> dict[Hashable, list[Identity]]:
    table: dict[Hashable, list[Identity]] = {}
    for identity in identities:
        table.setdefault(identity.function, []).append(identity)
    return table
