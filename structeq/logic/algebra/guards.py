"""When the rows of `identities.py` apply. A guard returns the value of each letter of its row, or None.

Its arguments hold no comparison outside a sum or a maximum, since the algebra splits them into cases first.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from fractions import Fraction

from structeq.ir import intervals
from structeq.ir.intervals import Interval
from structeq.logic.algebra.ring import Ring, accumulate, as_factor, atom, number, scaled, subtract, without
from structeq.logic.algebra.rules import Bindings, Guard
from structeq.logic.algebra.terms import Head, Poly

_MAX_MULTIPLE = 8  # of an angle, which becomes a polynomial of that degree
_MAX_ANGLES = 4  # in a sum. Each doubles the number of terms in its sine
_PI = ("constant", ("pi", 0), 1)  # as a factor: its kind, its payload and its exponent


# Signs.


def always_positive(ring: Ring, x: Poly) -> Bindings | None:
    return {"x": x} if ring.range_of(x).is_positive else None


def never_positive(ring: Ring, x: Poly) -> Bindings | None:
    return {"x": x} if ring.range_of(x).high <= 0 else None


def never_zero(ring: Ring, x: Poly) -> Bindings | None:
    bounds = ring.range_of(x)
    return {"x": x} if bounds.is_positive or bounds.is_negative else None


def leading_minus(ring: Ring, poly: Poly) -> Bindings | None:
    """`-x`. Of a polynomial and its negation, exactly one counts as having the minus."""
    if not poly:
        return None
    signs = {coefficient > 0 for _, coefficient in ring.leading(poly)}
    if signs == {True}:
        return None
    x = scaled(poly, -1)
    if signs == {False}:
        return {"x": x}
    (first, first_args), (second, second_args) = (ring.close("item", None, [body]) for body in (x, poly))
    return {"x": x} if (first.id, first_args) < (second.id, second_args) else None


# Terms.


def several_terms(ring: Ring, poly: Poly) -> Bindings | None:
    """`a + b`."""
    terms, half = list(poly.items()), len(poly) // 2
    return {"a": dict(terms[:half]), "b": dict(terms[half:])} if half else None


def rational_multiple(ring: Ring, poly: Poly) -> Bindings | None:
    """`c * x`, for one term whose coefficient `c` is not 1."""
    if len(poly) != 1:
        return None
    ((monomial, coefficient),) = poly.items()
    return {"c": number(coefficient), "x": {monomial: 1}} if coefficient != 1 else None


def small_multiple(ring: Ring, poly: Poly) -> Bindings | None:
    """`n * x`, where `n` is the greatest common divisor of integer coefficients."""
    if any(coefficient.denominator != 1 for coefficient in poly.values()):
        return None
    n = math.gcd(*map(int, poly.values()))
    return {"n": number(n), "x": {m: c // n for m, c in poly.items()}} if 2 <= n <= _MAX_MULTIPLE else None


def few_angles(ring: Ring, poly: Poly) -> Bindings | None:
    """`a + b`, where the sine of the whole is a small polynomial in the sines and cosines of the terms."""
    multiples = [small_multiple(ring, {monomial: coefficient}) for monomial, coefficient in poly.items()]
    degree = sum(found["n"][()] if found else 1 for found in multiples)
    return several_terms(ring, poly) if len(poly) <= _MAX_ANGLES and degree <= _MAX_MULTIPLE else None


def right_angles(ring: Ring, x: Poly) -> Bindings | None:
    """A multiple of `pi / 2`, whose sine is `s` and whose cosine is `c`."""
    if len(x) != 1:
        return None
    ((monomial, coefficient),) = x.items()
    is_pi = [(ring.heads[index].kind, ring.heads[index].payload, e) for index, _, e in monomial] == [_PI]
    if not is_pi or (2 * coefficient).denominator != 1:
        return None
    sine, cosine = [(0, 1), (1, 0), (0, -1), (-1, 0)][int(2 * coefficient) % 4]
    return {"x": x, "s": number(sine), "c": number(cosine)}


def integer_terms(ring: Ring, poly: Poly) -> Bindings | None:
    """`n + x`, where `n` is some of the terms."""
    n = {monomial: coefficient for monomial, coefficient in poly.items() if ring.is_integer({monomial: coefficient})}
    return {"n": n, "x": subtract(poly, n)} if n else None


def integers_and_a_half(ring: Ring, poly: Poly) -> Bindings | None:
    """`x + 1 / 2`, for an `x` that is made of integers. Signed integers wrap there."""
    half = Fraction(1, 2)
    return {"x": subtract(poly, number(half))} if poly.get(()) == half and ring.has_integer_atoms(poly) else None


def integer_part(ring: Ring, poly: Poly) -> Bindings | None:
    """`n + x`, for an integer `n`."""
    n: Poly = {m: math.floor(c) for m, c in poly.items() if ring.has_integer_atoms({m: 1}) and math.floor(c)}
    return {"n": n, "x": subtract(poly, n)} if n else None


def between_two_integers(ring: Ring, x: Poly) -> Bindings | None:
    """`n <= x < n + 1`, for an `x` that is made of integers."""
    if not ring.has_integer_atoms(x):
        return None
    for bounds in (ring.range_of, functools.partial(_range_through_floors, ring)):
        floors = intervals.floor(bounds(x))
        if floors.low == floors.high:
            return {"x": x, "n": number(int(floors.low))}
    return None


def _range_through_floors(ring: Ring, poly: Poly) -> Interval:
    """With each floor as its argument less a fraction, `x - 8 * floor(x / 8)` is seen to lie in `[0, 7]`."""
    rest, lost = dict(poly), intervals.point(0)
    for monomial, coefficient in poly.items():
        if (found := call_of("floor")(ring, {monomial: 1})) and ring.has_integer_atoms(found["x"]):
            step = Fraction(1, math.lcm(*(c.denominator for c in found["x"].values())))
            accumulate(rest, subtract(found["x"], {monomial: 1}), coefficient)
            lost = intervals.plus(lost, intervals.times(intervals.point(-coefficient), Interval(0, 1 - step)))
    return intervals.plus(ring.range_of(rest), lost)


def fraction_of_a_floor(ring: Ring, poly: Poly) -> Bindings | None:
    """`(floor(x) + k) / n`, for an integer `k` and a positive integer `n`."""
    for monomial, coefficient in poly.items():
        found = call_of("floor")(ring, {monomial: 1}) if coefficient.numerator == 1 else None
        if found and ring.is_integer(k := subtract(scaled(poly, coefficient.denominator), {monomial: 1})):
            return found | {"k": k, "n": number(coefficient.denominator)}
    return None


# Factors.


def _factor(ring: Ring, poly: Poly, may_pull: Callable[[Head], bool]) -> Bindings | None:
    """`a * p`, where `a` is a positive number or is made of atoms that may be pulled out."""
    if len(poly) != 1:
        pulled = ring.content(poly, lambda head, _: may_pull(head))
        return {"a": {pulled: 1}, "p": ring.divided(poly, pulled)} if pulled else None
    ((monomial, coefficient),) = poly.items()
    if monomial and abs(coefficient) != 1:
        return {"a": number(max(coefficient, -coefficient)), "p": {monomial: 1 if coefficient > 0 else -1}}
    factor = next((factor for factor in monomial if may_pull(ring.heads[factor[0]])), None)
    if factor is None or as_factor(poly):
        return None
    return {"a": {(factor,): 1}, "p": {without(monomial, factor): coefficient}}


def nonnegative_factor(ring: Ring, poly: Poly) -> Bindings | None:
    """`a * p`, for an `a` that is not negative."""
    return _factor(ring, poly, lambda head: head.range.low >= 0)


def factor_of_a_base(ring: Ring, base: Poly, e: Poly) -> Bindings | None:
    """`a * p`. Under a root, `a` must not be negative."""
    found = _factor(ring, base, lambda head: True) if ring.is_integer(e) else nonnegative_factor(ring, base)
    return None if found is None else found | {"e": e}


def positive_factor(ring: Ring, poly: Poly) -> Bindings | None:
    """`a * p`, for a positive `a` that is not a constant."""
    pulled = ring.content(poly, lambda head, _: head.range.is_positive)
    return {"a": {pulled: 1}, "p": ring.divided(poly, pulled)} if pulled else None


def real_factor(ring: Ring, poly: Poly) -> Bindings | None:
    """`a * p`, for an atom `a` that divides each of several terms, which are not all integers."""
    if len(poly) < 2 or ring.has_integer_atoms(poly):
        return None
    pulled = ring.content(poly, lambda _, exponent: exponent == 1)[:1]
    return {"a": ring.product_of(pulled), "p": ring.divided(poly, pulled)} if pulled else None


def power_that_keeps_its_sign(ring: Ring, poly: Poly) -> Bindings | None:
    """`x ** k`, where `k` is odd or `x` is not negative."""
    if (factor := as_factor(poly)) is None:
        return None
    index, args, k = factor
    if k == 1 or not (k % 2 == 1 or ring.heads[index].range.low >= 0):
        return None
    return {"x": ring.product_of([(index, args, 1)]), "k": number(k)}


def power_as_a_base(ring: Ring, base: Poly, e: Poly) -> Bindings | None:
    """`x ** k`. Under a root, `k` must be odd or `x` not negative."""
    if (factor := as_factor(base)) is None:
        return None
    index, args, k = factor
    head = ring.heads[index]
    if k == 1 or not (ring.is_integer(e) or k % 2 == 1 or head.range.low >= 0):
        return None
    return {"x": atom(head, args), "k": number(k), "e": e}


def even_power_under_a_root(ring: Ring, base: Poly, e: Poly) -> Bindings | None:
    """`x ** k`, for an even `k` that makes `k * e` whole."""
    if (factor := as_factor(base)) is None or factor[2] % 2 or not ring.is_integer(scaled(e, factor[2])):
        return None
    return {"x": atom(ring.heads[factor[0]], factor[1]), "k": number(factor[2]), "e": e}


# Functions of functions.


def call_of(function: str) -> Guard:
    """`function(x)`."""

    def guard(ring: Ring, poly: Poly) -> Bindings | None:
        if (factor := as_factor(poly)) is None or factor[2] != 1:
            return None
        head = ring.heads[factor[0]]
        return {"x": ring.body(head, factor[1])} if head.function == function else None

    return guard


def multiple_of_a_logarithm(ring: Ring, poly: Poly) -> Bindings | None:
    """`c * log(x)`, for a rational `c`."""
    if len(poly) != 1:
        return None
    ((monomial, coefficient),) = poly.items()
    if len(monomial) != 1 or monomial[0][2] != 1:
        return None
    head = ring.heads[monomial[0][0]]
    if head.is_constant and head.payload[0] == "log":
        return {"c": number(coefficient), "x": number(head.payload[1])}
    return {"c": number(coefficient), "x": ring.body(head, monomial[0][1])} if head.kind == "log" else None


def two_exponentials(ring: Ring, poly: Poly) -> Bindings | None:
    """`c * (a - b)`, for a positive `c`, where `a` and `b` are products of exponentials, or 1."""
    if len(poly) != 2 or any(ring.heads[f[0]].kind != "exp" for m in poly for f in m):
        return None
    b, a = sorted(poly, key=poly.__getitem__)
    return {"c": number(poly[a]), "a": {a: 1}, "b": {b: 1}} if poly[a] == -poly[b] else None


def subtracts_its_logarithms(ring: Ring, x: Poly) -> Bindings | None:
    weights = [c for monomial, c in x.items() if len(monomial) == 1 and ring.heads[monomial[0][0]].kind == "log"]
    return {"x": x} if weights and max(weights) < 0 else None
