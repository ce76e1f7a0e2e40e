"""Applying the table of identities, and making an atom of what no identity rewrites."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

from structeq.ir import intervals
from structeq.ir.primitives import TRUNCATIONS, image
from structeq.logic.algebra.identities import IDENTITIES
from structeq.logic.algebra.ring import Ring, add, as_factor, as_number, atom, number, scaled, subtract
from structeq.logic.algebra.rules import Bindings, Identity, by_function
from structeq.logic.algebra.terms import Args, Head, Monomial, OutOfBudget, Poly, Rational, size_of
from structeq.logic.budgets import BUDGETS
from structeq.logic.literals import Exact, Symbol

_IDENTITIES_OF = by_function(IDENTITIES)


class Undefined(Exception):
    """A substitution reached a division by zero, or the logarithm or root of something that has none."""


class Unit(NamedTuple):
    """A polynomial as `scale` times an atom whose leading coefficient is 1, or -1."""

    scale: Poly
    head: Head
    args: Args


@functools.lru_cache(maxsize=1 << 10)
def _prime_factors(value: int) -> tuple[tuple[int, int], ...]:
    """What trial division leaves over counts as a prime, which at worst loses a proof."""
    factors = []
    for prime in range(2, 1 << 12):
        count = 0
        while value % prime == 0:
            value, count = value // prime, count + 1
        if count:
            factors.append((prime, count))
        if value == 1:
            return tuple(factors)
    root = math.isqrt(value)
    return (*factors, (root, 2) if root * root == value else (value, 1))


def _factorised(value: Rational) -> list[tuple[int, int]]:
    return [*_prime_factors(value.numerator), *((prime, -count) for prime, count in _prime_factors(value.denominator))]


class Functions(Ring):
    def __init__(self) -> None:
        super().__init__()
        self.refuses_undefined = False

    def describe(self, head: Head) -> None:
        ranges = [self.range_of(body) for body in head.bodies]
        if head.kind in ("base", "subject", "item", "sup"):
            head.range, head.is_integer = ranges[0], self.is_integer(head.bodies[0])
        elif head.kind == "sum":
            head.range = intervals.times(ranges[0], intervals.point(math.prod(map(size_of, head.bound))))
            head.is_integer = self.is_integer(head.bodies[0])
        elif head.kind == "greatest":
            items = [self.heads[monomial[0][0]] for monomial in head.bodies[0]]
            head.range = functools.reduce(intervals.larger, [item.range for item in items])
        elif head.kind == "at":
            leaf = self.heads[head.payload]
            head.range, head.is_integer = leaf.range, leaf.is_integer
        else:
            head.range, head.is_integer = image(head.function, ranges[0]), head.function in TRUNCATIONS

    # Constants.

    def _symbol(self, symbol: Symbol) -> Head:
        value = float(Exact(Fraction(1), ((symbol, Fraction(1)),)))
        return self.head("constant", symbol, range=intervals.near(value), is_constant=True)

    def constant(self, value: Exact) -> Poly:
        factors = [number(value.rational)]
        for (kind, integer), exponent in value.symbols:
            base = atom(self._symbol((kind, 0))) if kind == "pi" else number(integer)
            factors.append(self.power(self.apply("log", base) if kind == "log" else base, exponent))
        return self.multiply_all(factors)

    def as_constant(self, monomial: Monomial, coefficient: Rational) -> Exact | None:
        if not all(self.heads[index].is_constant for index, _, _ in monomial):
            return None
        return Exact(Fraction(coefficient), tuple(sorted((self.heads[i].payload, Fraction(e)) for i, _, e in monomial)))

    def _undefined(self, what: str) -> Poly:
        """It stands in a case that a `where` rules out, or else the check for definedness fails."""
        if self.refuses_undefined:
            raise Undefined
        return atom(self.head("leaf", what))

    # Shared steps.

    def by_cases(self, function: Callable[..., Poly], *polys: Poly, depth: int = 0) -> Poly:
        """f(p) = b * f(p where b) + (1 - b) * f(p where not b), so no function's argument holds a comparison."""
        condition = next(self.conditions_in(polys), None)
        if condition is None:
            return function(*polys)
        if depth == BUDGETS.nesting.amount:
            raise OutOfBudget(BUDGETS.nesting)
        chosen, other = (
            self.by_cases(function, *(self.assuming(poly, condition, truth) for poly in polys), depth=depth + 1)
            for truth in (True, False)
        )
        return self.choose({((*condition, 1),): 1}, chosen, other)

    def units(self, kind: str, poly: Poly, keep_sign: bool, leaders: Poly | None = None) -> list[Unit]:
        """Each way of making a leading coefficient 1, with the canonical one first. `leaders` limits the choice."""
        found = []
        for constants, coefficient in self.leading(leaders or poly):
            coefficient = -coefficient if keep_sign and coefficient < 0 else coefficient
            body = scaled(self.divided(poly, constants) if constants else poly, 1 / Fraction(coefficient))
            found.append(Unit({constants: coefficient}, *self.close(kind, None, [body])))
        return sorted(found, key=lambda unit: (unit.head.id, unit.args))

    # Identities.

    def apply(self, function: Hashable, *arguments: Poly) -> Poly:
        """The normal form of any function, of which nothing is known but its identities."""
        identities = _IDENTITIES_OF.get(function)
        if identities and identities[0].is_a_definition:  # the functions that define it split their own cases
            return self.rewrite(function, arguments)
        return self.by_cases(lambda *polys: self.rewrite(function, polys), *arguments)

    def rewrite(self, function: Hashable, arguments: Sequence[Poly]) -> Poly:
        rewritten = self._by_an_identity(function, arguments)
        return self.irreducible(function, arguments) if rewritten is None else rewritten

    def reduced_square(self, head: Head, args: Args) -> Poly | None:
        square = ("square", head.payload)
        return self._by_an_identity(square, self.open(head, args)[0]) if square in _IDENTITIES_OF else None

    def _by_an_identity(self, function: Hashable, arguments: Sequence[Poly]) -> Poly | None:
        for identity in _IDENTITIES_OF.get(function, ()):
            if (bindings := identity.match(self, arguments)) is not None:
                return self.right_side(identity, bindings)
        return None

    def right_side(self, identity: Identity, bindings: Bindings) -> Poly:
        return self._value(identity.right, bindings)

    def _value(self, expression: ast.expr, bindings: Bindings) -> Poly:
        match expression:
            case ast.Name(letter):
                return bindings[letter]
            case ast.Constant(int(value)):
                return number(value)
            case ast.Call(ast.Name(function), arguments):
                return self.apply(function, *(self._value(argument, bindings) for argument in arguments))
            case ast.UnaryOp(ast.USub(), operand):
                return scaled(self._value(operand, bindings), -1)
            case ast.BinOp(left, operator, right) | ast.Compare(left, [operator], [right]):
                return self._operation(operator, self._value(left, bindings), self._value(right, bindings))
        raise ValueError(f"an identity cannot hold `{ast.unparse(expression)}`")

    def _operation(self, operator: ast.operator | ast.cmpop, left: Poly, right: Poly) -> Poly:
        match operator:
            case ast.Add():
                return add(left, right)
            case ast.Sub():
                return subtract(left, right)
            case ast.Mult():
                return self._times(left, right)
            case ast.Div():
                return self._times(left, self.power(right, -1))
            case ast.Pow() if (exponent := as_number(right)) is not None:
                return self.power(left, exponent)
            case ast.Gt():
                return self.is_positive(subtract(left, right))
            case ast.Lt():
                return self.is_positive(subtract(right, left))
            case ast.Eq():
                return self.is_zero(subtract(left, right))
        raise ValueError(f"an identity cannot apply {type(operator).__name__} to these operands")

    def _times(self, left: Poly, right: Poly) -> Poly:
        for factor, other in ((left, right), (right, left)):
            if (value := as_number(factor)) is not None:
                return scaled(other, value)
        return self.multiply(left, right)

    def is_positive(self, poly: Poly) -> Poly:
        return self.apply("gt", poly)

    def is_zero(self, poly: Poly) -> Poly:
        return self.apply("eq", poly)

    def power(self, poly: Poly, exponent: Rational) -> Poly:
        if exponent.denominator != 1 or exponent < 0:
            return self.apply("power", poly, number(exponent))
        if exponent > BUDGETS.power.amount and len(poly) > 1:
            raise OutOfBudget(BUDGETS.power)
        if len(poly) != 1 or not exponent:
            return self.multiply_all([poly] * int(exponent))
        ((monomial, coefficient),) = poly.items()
        raised = self.product_of((index, args, power * exponent) for index, args, power in monomial)
        return scaled(raised, coefficient ** int(exponent))

    # What no identity rewrites. Numbers are split into primes, and a polynomial gives up its leading coefficient.

    def irreducible(self, function: Hashable, arguments: Sequence[Poly]) -> Poly:
        if function == "power":
            return self._power_atom(arguments[0], arguments[1][()])
        if function == "log":
            return self._log_atom(arguments[0])
        if function in ("exp", "floor"):
            return atom(*self.close(str(function), None, arguments))
        return atom(*self.close("fn", function, arguments))

    def _power_atom(self, poly: Poly, exponent: Rational) -> Poly:
        if (value := as_number(poly)) is not None:
            return self._power_of_a_number(value, exponent)
        if (factor := as_factor(poly)) and factor[2] == 1:
            return self.product_of([(*factor[:2], exponent)])
        is_root = exponent.denominator != 1
        unit = self.units("base", poly, keep_sign=is_root)[0]
        if is_root:
            opposite = self.close("base", None, [scaled(self.body(unit.head, unit.args), -1)])[0]
            opposite.negation = unit.head.id
        return self._times(self.power(unit.scale, exponent), self.product_of([(unit.head.id, unit.args, exponent)]))

    def _power_of_a_number(self, value: Rational, exponent: Rational) -> Poly:
        if value == 0:
            return {} if exponent > 0 else self._undefined("1 / 0")
        if exponent.denominator == 1:
            return number(Fraction(value) ** int(exponent))
        if value < 0:
            return self._undefined("a root of a negative number")
        return self.product_of((self._symbol(("root", p)).id, (), count * exponent) for p, count in _factorised(value))

    def _log_atom(self, poly: Poly) -> Poly:
        if (value := as_number(poly)) is not None:
            return self._log_of_a_number(value)
        if (factor := as_factor(poly)) and factor[2] == 1:
            return atom(*self.close("log", None, [poly]))
        unit = self.units("log", poly, keep_sign=True)[0]
        return add(self.apply("log", unit.scale), atom(unit.head, unit.args))

    def _log_of_a_number(self, value: Rational) -> Poly:
        if value > 0:
            return add(*(scaled(atom(self._symbol(("log", p))), count) for p, count in _factorised(value)))
        if value < 0 or self.refuses_undefined:
            return self._undefined("log(0)")
        return atom(*self.close("log", None, [{}]))
