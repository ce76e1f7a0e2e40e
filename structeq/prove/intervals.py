"""Sign analysis: bounds on a value, wherever it is defined."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple


class Interval(NamedTuple):
    low: float
    high: float
    open_low: bool = False
    open_high: bool = False

    @property
    def is_positive(self) -> bool:
        return self.low > 0 or (self.low == 0 and self.open_low)

    @property
    def is_negative(self) -> bool:
        return self.high < 0 or (self.high == 0 and self.open_high)

    def lies_in(self, other: Interval) -> bool:
        above = (self.low, self.open_low) >= (other.low, other.open_low) or other.low == -math.inf
        return above and ((-self.high, self.open_high) >= (-other.high, other.open_high) or other.high == math.inf)

    def negated(self) -> Interval:
        return Interval(-self.high, -self.low, self.open_high, self.open_low)


ANY = Interval(-math.inf, math.inf)
NONNEGATIVE = Interval(0, math.inf)
POSITIVE = Interval(0, math.inf, open_low=True)
UNIT = Interval(0, 1)


def point(value: float) -> Interval:
    return Interval(value, value)


@functools.lru_cache(maxsize=1 << 12, typed=True)
def plus(a: Interval, b: Interval) -> Interval:
    return Interval(a.low + b.low, a.high + b.high, a.open_low or b.open_low, a.open_high or b.open_high)


@functools.lru_cache(maxsize=1 << 12, typed=True)
def times(a: Interval, b: Interval) -> Interval:
    corners = []
    for x, open_x in ((a.low, a.open_low), (a.high, a.open_high)):
        for y, open_y in ((b.low, b.open_low), (b.high, b.open_high)):
            if x == 0 or y == 0:
                corners.append((0.0, (x != 0 or open_x) and (y != 0 or open_y)))
            else:
                corners.append((x * y, open_x or open_y or x * y == 0))
    low, open_low = min(corners)
    high, open_high = min((-value, is_open) for value, is_open in corners)
    return Interval(low, -high, open_low, open_high)


def either(a: Interval, b: Interval) -> Interval:
    low, open_low = min((a.low, a.open_low), (b.low, b.open_low))
    high, open_high = min((-a.high, a.open_high), (-b.high, b.open_high))
    return Interval(low, -high, open_low, open_high)


def larger(a: Interval, b: Interval) -> Interval:
    low, open_low = max((a.low, a.open_low), (b.low, b.open_low))
    return either(a, b)._replace(low=low, open_low=open_low)


def magnitude(a: Interval) -> Interval:
    if a.low >= 0 or a.high <= 0:
        return a if a.low >= 0 else a.negated()
    return either(a, a.negated())._replace(low=0, open_low=False)


def rising(function: Callable[[float], float], a: Interval, limits: Interval) -> Interval:
    """The image under an increasing function whose values lie strictly within `limits`."""

    def end(value: float, is_open: bool, limit: float) -> tuple[float, bool]:
        try:
            result = function(value) if math.isfinite(value) else limit
        except (OverflowError, ValueError, ZeroDivisionError):
            result = limit
        return (result, is_open) if limits.low < result < limits.high else (limit, True)

    (low, open_low), (high, open_high) = end(a.low, a.open_low, limits.low), end(a.high, a.open_high, limits.high)
    return Interval(low, high, open_low, open_high)


@functools.lru_cache(maxsize=1 << 12)
def power(a: Interval, exponent: int | Fraction) -> Interval:
    if exponent == 1:
        return a
    if exponent.denominator != 1:
        a = larger(a, point(0))
    elif exponent % 2 == 0:
        a = magnitude(a)
    elif a.low < 0:
        return power(a.negated(), exponent).negated() if a.high <= 0 else ANY
    scaled = rising(lambda value: float(value ** abs(float(exponent))), a, NONNEGATIVE)
    if exponent > 0:
        return scaled if a.is_positive else scaled._replace(open_low=False)
    return rising(lambda value: -1 / value, scaled, Interval(-math.inf, 0)).negated()


def of_function(name: str, a: Interval) -> Interval:
    if name in _RISING:
        return rising(_RISING[name][0], a, _RISING[name][1])
    if name == "floor":
        low, high = (math.floor(end) if math.isfinite(end) else end for end in (a.low, a.high))
        return Interval(low, high)
    return magnitude(a) if name == "abs" else _BOUNDED.get(name, ANY)


_RISING: dict[str, tuple[Callable[[float], float], Interval]] = {
    "exp": (math.exp, NONNEGATIVE),
    "expm1": (math.expm1, Interval(-1, math.inf)),
    "log": (math.log, ANY),
    "log1p": (math.log1p, ANY),
    "sigmoid": (lambda value: 1 / (1 + math.exp(-value)), UNIT),
    "tanh": (math.tanh, Interval(-1, 1)),
    "erf": (math.erf, Interval(-1, 1)),
}
_BOUNDED = {"sin": Interval(-1, 1), "cos": Interval(-1, 1), "sign": Interval(-1, 1), "cosh": Interval(1, math.inf)}
