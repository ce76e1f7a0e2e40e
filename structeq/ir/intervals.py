"""Sign analysis: bounds on a value, wherever it is defined.

Comparisons are decided on these bounds, so they are exact where that is cheap, and otherwise rounded outwards.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

import numpy as np

End = float | Fraction

_MAX_BITS = 64  # of an exact end
_SLACK = 1e-14  # the relative error of a function that was computed in floats
_EXACT_POINTS = {(0, 0), (0, 0.5), (0, 1), (1, 0), (1, 1)}  # a rising function that seems to pass through one does


class Interval(NamedTuple):
    low: End
    high: End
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

    @property
    def ends(self) -> tuple[float, float]:
        """Without fractions: exact for a range of integers, and good enough for samples."""
        return _plain(self.low), _plain(self.high)

    def negated(self) -> Interval:
        return Interval(-self.high, -self.low, self.open_high, self.open_low)


ANY = Interval(-math.inf, math.inf)
NONNEGATIVE = Interval(0, math.inf)
UNIT = Interval(0, 1)


def point(value: End) -> Interval:
    return Interval(value, value)


def near(value: float) -> Interval:
    return Interval(value - abs(value) * _SLACK, value + abs(value) * _SLACK)


def _plain(end: End) -> float:
    if not isinstance(end, Fraction):
        return end
    return end.numerator if end.denominator == 1 else float(end)


def _exact(end: End) -> End:
    """In a type whose arithmetic does not round."""
    if isinstance(end, float) and math.isfinite(end):
        return int(end) if end.is_integer() else Fraction(end)
    return end


def _at_most(end: End) -> End:
    """A short number, which is `end` or just below it."""
    if isinstance(end, float) or max(end.numerator.bit_length(), end.denominator.bit_length()) <= _MAX_BITS:
        return end
    return _float_at_most(end)


def _float_at_most(end: End) -> float:
    if isinstance(end, float):
        return end
    if abs(end) > sys.float_info.max:
        return sys.float_info.max if end > 0 else -math.inf
    return float(end) if float(end) <= end else math.nextafter(float(end), -math.inf)


def _enclosing(low: End, high: End, open_low: bool, open_high: bool) -> Interval:
    lower, upper = _at_most(low), -_at_most(-high)
    return Interval(lower, upper, open_low or lower != low, open_high or upper != high)


def _is_infinite(end: End) -> bool:
    return abs(end) == math.inf


def _sum(x: End, y: End) -> End:
    return x if _is_infinite(x) else y if _is_infinite(y) else _exact(x) + _exact(y)


@functools.lru_cache(maxsize=1 << 12, typed=True)
def plus(a: Interval, b: Interval) -> Interval:
    return _enclosing(_sum(a.low, b.low), _sum(a.high, b.high), a.open_low or b.open_low, a.open_high or b.open_high)


@functools.lru_cache(maxsize=1 << 12, typed=True)
def times(a: Interval, b: Interval) -> Interval:
    corners: list[tuple[End, bool]] = []
    for x, open_x in ((a.low, a.open_low), (a.high, a.open_high)):
        for y, open_y in ((b.low, b.open_low), (b.high, b.open_high)):
            if x == 0 or y == 0:
                corners.append((0, (x != 0 or open_x) and (y != 0 or open_y)))
            elif _is_infinite(x) or _is_infinite(y):
                corners.append((math.inf if (x > 0) == (y > 0) else -math.inf, open_x or open_y))
            else:
                corners.append((_exact(x) * _exact(y), open_x or open_y))
    low, open_low = min(corners)
    high, open_high = min((-value, is_open) for value, is_open in corners)
    return _enclosing(low, -high, open_low, open_high)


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


def rising(function: Callable[[End], End], a: Interval, limits: Interval) -> Interval:
    """The image under an increasing function whose values lie strictly within `limits`. A float result is inexact."""

    def end(value: End, is_open: bool, side: int) -> tuple[End, bool]:
        try:
            result = limits[side] if _is_infinite(value) else function(_exact(value))
        except (OverflowError, ValueError, ZeroDivisionError):
            result = limits[side]
        if isinstance(result, float) and math.isfinite(result) and (value, result) not in _EXACT_POINTS:
            result = near(result)[side] if abs(result) > 1e-300 else limits[side]
        return (result, is_open) if limits.low < result < limits.high else (limits[side], True)

    (low, open_low), (high, open_high) = end(a.low, a.open_low, 0), end(a.high, a.open_high, 1)
    return _enclosing(low, high, open_low, open_high)


def _raised(base: End, exponent: int | Fraction) -> End:
    if exponent.denominator == 1 and exponent <= _MAX_BITS:
        whole: End = base ** int(exponent)
        return whole
    rough = float(float(base) ** float(exponent))
    root = Fraction(rough).limit_denominator(1 << 20)
    is_short = max(exponent.numerator, exponent.denominator) <= _MAX_BITS
    return root if is_short and root**exponent.denominator == base**exponent.numerator else rough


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
    scaled = rising(lambda value: _raised(value, max(exponent, -exponent)), a, NONNEGATIVE)
    if exponent > 0:
        return scaled if a.is_positive else scaled._replace(open_low=False)
    return rising(lambda value: Fraction(-1) / value, scaled, Interval(-math.inf, 0)).negated()


def floor(a: Interval) -> Interval:
    low, high = (math.floor(end) if math.isfinite(end) else end for end in (a.low, a.high))
    return Interval(low, high)


def rising_in_floats(function: Callable[[float], float], a: Interval, limits: Interval) -> Interval:
    """The image under an increasing NumPy function whose values lie in `limits`, closed ends included."""
    around = a._replace(low=_float_at_most(a.low), high=-_float_at_most(-a.high))
    with np.errstate(all="ignore"):
        image = rising(lambda value: float(function(float(value))), around, limits)
    return image._replace(
        open_low=image.open_low and (limits.open_low or image.low != limits.low or _is_infinite(image.low)),
        open_high=image.open_high and (limits.open_high or image.high != limits.high or _is_infinite(image.high)),
    )
