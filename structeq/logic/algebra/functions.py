"""Powers, exponentials, logarithms and other functions. Each identity holds wherever its left side is defined."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from fractions import Fraction
from typing import NamedTuple

from structeq.ir import intervals
from structeq.ir.primitives import TRUNCATIONS, image
from structeq.logic.algebra.ring import ONE, Ring, accumulate, add, as_number, atom, number, scaled, subtract
from structeq.logic.algebra.terms import Args, Atom, Head, Monomial, OutOfBudget, Poly, Rational, size_of
from structeq.logic.literals import Exact, Symbol

_ODD = frozenset({"sin", "erf", "asin", "atan", "asinh", "atanh", "erfinv", "round"})
_EVEN = frozenset({"cos"})
_MAX_EXPANDED_POWER = 16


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
        factors += [(prime, count)] * bool(count)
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
            name = head.payload if head.kind == "fn" else head.kind
            head.range, head.is_integer = image(name, ranges[0]), name in TRUNCATIONS

    # Constants.

    def _symbol(self, symbol: Symbol) -> Head:
        value = float(Exact(Fraction(1), ((symbol, Fraction(1)),)))
        return self.head("constant", symbol, range=intervals.near(value), is_constant=True)

    def constant(self, value: Exact) -> Poly:
        factors = [number(value.rational)]
        for (kind, integer), exponent in value.symbols:
            base = atom(self._symbol((kind, 0))) if kind == "pi" else number(integer)
            factors.append(self.power(self.log(base) if kind == "log" else base, exponent))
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

    def by_cases(self, function: Callable[..., Poly], *polys: Poly) -> Poly:
        """f(p) = b * f(p where b) + (1 - b) * f(p where not b), so no function's argument holds a comparison."""
        condition = next(self.conditions_in(polys), None)
        if condition is None:
            return function(*polys)
        chosen, other = (
            self.by_cases(function, *(self.assuming(poly, condition, truth) for poly in polys))
            for truth in (True, False)
        )
        return self.choose({((*condition, 1),): 1}, chosen, other)

    def content(self, poly: Poly, may_pull: Callable[[Head, Rational], bool]) -> Monomial:
        """The least power of each atom among the monomials."""
        rows = [{(index, args): exponent for index, args, exponent in monomial} for monomial in poly]
        atoms: dict[Atom, None] = {key: None for row in rows for key in row if not self.heads[key[0]].is_constant}
        least = ((*key, min(row.get(key, 0) for row in rows)) for key in atoms)
        return tuple(sorted(factor for factor in least if factor[2] and may_pull(self.heads[factor[0]], factor[2])))

    def divided(self, poly: Poly, monomial: Monomial) -> Poly:
        inverse = [(index, args, -exponent) for index, args, exponent in monomial]
        self.spend(len(poly))
        total: Poly = {}
        for term, coefficient in poly.items():
            accumulate(total, self.product_of([*term, *inverse]), coefficient)
        return total

    def leading(self, poly: Poly) -> list[tuple[Monomial, Rational]]:
        """The constant parts of the monomials that come first by a measure that ignores the names of indices."""

        def shape(monomial: Monomial) -> list[tuple[int, Rational]]:
            return sorted((index, exponent) for index, _, exponent in monomial if not self.heads[index].is_constant)

        least = min(map(shape, poly))
        leaders = ((m, coefficient) for m, coefficient in poly.items() if shape(m) == least)
        return list(dict.fromkeys((tuple(f for f in m if self.heads[f[0]].is_constant), c) for m, c in leaders))

    def units(self, kind: str, poly: Poly, keep_sign: bool, leaders: Poly | None = None) -> list[Unit]:
        """Each way of making a leading coefficient 1, with the canonical one first. `leaders` limits the choice."""
        found = []
        for constants, coefficient in self.leading(leaders or poly):
            coefficient = -coefficient if keep_sign and coefficient < 0 else coefficient
            body = scaled(self.divided(poly, constants) if constants else poly, 1 / Fraction(coefficient))
            found.append(Unit({constants: coefficient}, *self.close(kind, None, [body])))
        return sorted(found, key=lambda unit: (unit.head.id, unit.args))

    # Powers.

    def power(self, poly: Poly, exponent: Rational) -> Poly:
        if exponent.denominator == 1 and exponent >= 0:
            if exponent > _MAX_EXPANDED_POWER and len(poly) > 1:
                raise OutOfBudget
            if len(poly) != 1 or not exponent:
                return self.multiply_all([poly] * int(exponent))
            ((monomial, coefficient),) = poly.items()
            return scaled(self._raised(monomial, exponent), coefficient ** int(exponent))
        return self.by_cases(lambda base: self._power(base, exponent), poly)

    def _raised(self, monomial: Monomial, exponent: Rational) -> Poly:
        return self.product_of((index, args, power * exponent) for index, args, power in monomial)

    def _power(self, poly: Poly, exponent: Rational) -> Poly:
        is_root = exponent.denominator != 1
        value = as_number(poly)
        if value == 0:
            return {} if exponent > 0 else self._undefined("1 / 0")
        if value is not None and not is_root:
            return number(Fraction(value) ** int(exponent))
        if value is not None:
            if value < 0:
                return self._undefined("a root of a negative number")
            return self.product_of(
                (self._symbol(("root", p)).id, (), count * exponent) for p, count in _factorised(value)
            )
        # (a * p) ** e = a ** e * p ** e. Under a root, `a` must not be negative.
        pulled = self.content(poly, lambda head, power: not is_root or _is_nonnegative(head, power))
        if len(poly) == 1:
            ((monomial, coefficient),) = poly.items()
            signed = [f for f in monomial if f not in pulled and not self.heads[f[0]].is_constant]
            if (not signed and (coefficient > 0 or not is_root)) or (
                len(signed) == 1
                and signed[0][2] % 2 == 1
                and coefficient > 0
                and len(monomial) - sum(self.heads[i].range.is_positive for i, _, _ in monomial) == 1
            ):
                return self.multiply(self._power(number(coefficient), exponent), self._raised(monomial, exponent))
        if pulled:
            return self.multiply(self._raised(pulled, exponent), self.power(self.divided(poly, pulled), exponent))
        unit = self.units("base", poly, keep_sign=is_root)[0]
        if is_root:
            opposite = self.close("base", None, [scaled(self.body(unit.head, unit.args), -1)])[0]
            opposite.negation = unit.head.id
        return self.multiply(self._power(unit.scale, exponent), self.product_of([(unit.head.id, unit.args, exponent)]))

    # Exponentials and logarithms.

    def exp(self, poly: Poly) -> Poly:
        return self.by_cases(self._exp, poly)

    def _exp(self, poly: Poly) -> Poly:
        """exp(a + b) = exp(a) * exp(b), and exp(c * log(u)) = u ** c. So a subtracted maximum cancels."""
        factors, powers = [], []
        for monomial, coefficient in poly.items():
            head = self.heads[monomial[0][0]] if len(monomial) == 1 and monomial[0][2] == 1 else None
            if head and head.kind == "log":
                powers.append(self.power(self.body(head, monomial[0][1]), coefficient))
            elif head and head.kind == "constant" and head.payload[0] == "log":
                powers.append(self.power(number(head.payload[1]), coefficient))
            else:
                head, args = self.close("exp", None, [{monomial: 1}])
                factors.append((head.id, args, coefficient))
        return self.multiply_all([self.product_of(factors), *powers])

    def log(self, poly: Poly) -> Poly:
        return self.by_cases(self._log, poly)

    def softplus(self, poly: Poly) -> Poly:
        return self.by_cases(self._softplus, poly)

    def _softplus(self, poly: Poly) -> Poly:
        """log(1 + exp(p)) = p + log(1 + exp(-p)). With p = -log(u), the left would divide by a `u` of unknown sign."""
        weights = [c for monomial, c in poly.items() if len(monomial) == 1 and self.heads[monomial[0][0]].kind == "log"]
        if weights and max(weights) < 0:
            return add(poly, self.log(add(ONE, self.exp(scaled(poly, -1)))))
        return self.log(add(ONE, self.exp(poly)))

    def _log(self, poly: Poly) -> Poly:
        value = as_number(poly)
        if value is not None:
            if value <= 0:
                return (
                    self._undefined("log(0)")
                    if value < 0 or self.refuses_undefined
                    else atom(*self.close("log", None, [{}]))
                )
            return add(*(scaled(atom(self._symbol(("log", p))), count) for p, count in _factorised(value)))
        pulled = self.content(poly, _is_nonnegative)
        if len(poly) == 1:
            ((monomial, coefficient),) = poly.items()
            signed = [f for f in monomial if f not in pulled and not self.heads[f[0]].is_constant]
            if coefficient > 0 and (not signed or (len(signed) == 1 and signed[0][2] % 2 == 1)):
                return add(self._log(number(coefficient)), self._log_of_factors(monomial))
        if pulled:  # log(a * p) = log(a) + log(p), for an `a` that is not negative
            return add(self._log_of_factors(pulled), self.log(self.divided(poly, pulled)))
        unit = self.units("log", poly, keep_sign=True)[0]
        return add(self._log(unit.scale), atom(unit.head, unit.args))

    def _log_of_factors(self, monomial: Monomial) -> Poly:
        total: Poly = {}
        for index, args, exponent in monomial:
            head = self.heads[index]
            if head.kind == "exp":
                logarithm = self.body(head, args)
            elif head.kind == "base":
                logarithm = self._log(self.body(head, args))
            elif head.kind == "constant" and head.payload[0] == "root":
                logarithm = atom(self._symbol(("log", head.payload[1])))
            else:
                logarithm = atom(*self.close("log", None, [atom(head, args)]))
            accumulate(total, logarithm, exponent)
        return total

    # Other functions.

    def floor(self, poly: Poly) -> Poly:
        return self.by_cases(self._floor, poly)

    def _floor(self, poly: Poly) -> Poly:
        """floor(n + p) = n + floor(p), and a `p` that stays between two integers has one floor."""
        whole = {m: math.floor(c) for m, c in poly.items() if self.has_integer_atoms({m: 1}) and math.floor(c)}
        rest = subtract(poly, dict(whole))
        bounds = intervals.floor(self.range_of(rest))
        is_decided = bounds.low == bounds.high and self.has_integer_atoms(rest)
        return add(dict(whole), number(int(bounds.low)) if is_decided else atom(*self.close("floor", None, [rest])))

    def function(self, name: Hashable, arguments: Sequence[Poly]) -> Poly:
        """A function of which at most its symmetry is known."""
        return self.by_cases(lambda *polys: self._function(name, polys), *arguments)

    def _function(self, name: Hashable, polys: Sequence[Poly]) -> Poly:
        if name not in _ODD | _EVEN:
            return atom(*self.close("fn", name, polys))
        if not polys[0]:
            return {} if name in _ODD else ONE
        if name in ("sin", "cos") and all(abs(coefficient) in (2, 4) for coefficient in polys[0].values()):
            sine, cosine = (self._function(own, [scaled(polys[0], Fraction(1, 2))]) for own in ("sin", "cos"))
            doubled = scaled(self.multiply(sine if name == "sin" else cosine, cosine), 2)
            return doubled if name == "sin" else subtract(doubled, ONE)
        signs = {1 if coefficient > 0 else -1 for _, coefficient in self.leading(polys[0])}
        closed = [(*self.close("fn", name, [scaled(polys[0], sign)]), sign) for sign in sorted(signs)]
        head, args, sign = min(closed, key=lambda entry: (entry[0].id, entry[1]))
        return scaled(atom(head, args), sign if name in _ODD else 1)

    def sigmoid(self, poly: Poly) -> Poly:
        return self.power(add(ONE, self.exp(scaled(poly, -1))), -1)


def _is_nonnegative(head: Head, exponent: Rational) -> bool:
    return head.range.low >= 0
