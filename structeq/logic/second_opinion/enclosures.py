"""Arithmetic that is never wrong: a number is a fraction, or a narrow interval that holds it, or else NaN."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from mpmath.ctx_iv import MPIntervalContext
from mpmath.ctx_mp import MPContext
from mpmath.libmp import NoConvergence

from structeq.logic.literals import Exact
from structeq.logic.second_opinion.claims import CannotEvaluate
from structeq.logic.second_opinion.instances import Array

Number = Any  # an int, a Fraction, one of mpmath's intervals, or NaN

_BITS = 256
_MAX_EXACT_BITS = 4096  # of a fraction
_MAX_ARGUMENT = 1 << 1200
_LOWEST = -(1 << 1100)  # below every float

# Contexts of their own, since the compared programs may use mpmath too.
_INTERVALS, _POINTS = MPIntervalContext(), MPContext()
_INTERVALS.prec, _POINTS.prec = _BITS, _BITS + 64

_STEPS: dict[str, Callable[[Fraction], int]] = {
    "floor": math.floor,
    "round": round,
    "sign": lambda x: (x > 0) - (x < 0),
}
_SMOOTH: dict[str, Callable[[Any], Any]] = {
    **{
        name: getattr(_POINTS, name)
        for name in ("exp", "expm1", "log", "log1p", "sigmoid", "tanh", "erf", "erfinv", "sin", "cos", "sinh", "cosh")
    },
    **{name: getattr(_POINTS, name) for name in ("asin", "acos", "atan", "asinh", "acosh", "atanh")},
    "i0": functools.partial(_POINTS.besseli, 0),
    "special_i1": functools.partial(_POINTS.besseli, 1),
}
_TURNING = frozenset({"sin", "cos", "cosh", "i0"})
_COSTLY = frozenset({"erf", "tanh", "i0", "special_i1"})  # far from zero


def _is_exact(x: Number) -> bool:
    return type(x) is int or type(x) is Fraction


def _is_nan(x: Number) -> bool:
    return isinstance(x, float)


def _interval(x: Number) -> Number:
    return _INTERVALS.mpf(x.numerator) / x.denominator if _is_exact(x) else x


def _ends(x: Number) -> tuple[Any, Any]:
    interval = _interval(x)
    return _POINTS.mpf(interval.a), _POINTS.mpf(interval.b)


def _bits(x: int | Fraction) -> int:
    return max(x.numerator.bit_length(), x.denominator.bit_length())


def _short(x: int | Fraction) -> Number:
    return x if _bits(x) <= _MAX_EXACT_BITS else _interval(x)


def _add(x: Number, y: Number) -> Number:
    if _is_nan(x) or _is_nan(y):
        return math.nan
    if _is_exact(x) and _is_exact(y):
        return _short(x + y)
    x, y = (y, x) if _is_exact(x) else (x, y)
    return x if _is_exact(y) and y == 0 else x + _interval(y)


def _multiply(x: Number, y: Number) -> Number:
    if _is_nan(x) or _is_nan(y):
        return math.nan
    if _is_exact(x) and _is_exact(y):
        return _short(x * y)
    x, y = (y, x) if _is_exact(x) else (x, y)
    if _is_exact(y) and y in (0, 1):
        return x if y else 0
    return x * _interval(y)


def _compare(x: Number, y: Number) -> float:
    """Two intervals that overlap are equal only if they are one and the same result."""
    if _is_nan(x) or _is_nan(y):
        return math.nan
    if _is_exact(x) and _is_exact(y):
        return float((x > y) - (x < y))
    if x is y:
        return 0.0
    low, high = _ends(_interval(x) - _interval(y))
    return 1.0 if low > 0 else -1.0 if high < 0 else math.nan


def _maximum(x: Number, y: Number) -> Number:
    if _is_nan(x) or _is_nan(y):
        return math.nan
    if not math.isnan(sign := _compare(x, y)):
        return x if sign >= 0 else y
    return _INTERVALS.mpf([max(ends) for ends in zip(_ends(x), _ends(y))])


def _power(base: Number, exponent: int | Fraction) -> Number:
    if _is_nan(base):
        return math.nan
    sign, is_root = _compare(base, 0), exponent.denominator != 1
    if sign == 0:
        return 0 if exponent > 0 else math.nan
    if (is_root and sign != 1) or (exponent < 0 and math.isnan(sign)):
        return math.nan
    if exponent.denominator == 2 and _is_exact(base):
        root = Fraction(math.isqrt(base.numerator), math.isqrt(base.denominator))
        if root * root == base:
            return _power(root, exponent.numerator)
    if is_root:
        return _INTERVALS.exp(_INTERVALS.log(_interval(base)) * _interval(exponent))
    if _is_exact(base) and _bits(base) * abs(int(exponent)) <= _MAX_EXACT_BITS:
        return Fraction(base) ** int(exponent)
    return _interval(base) ** int(exponent)


def _step(name: str, x: Number) -> Number:
    if _is_nan(x):
        return math.nan
    if _is_exact(x):
        return _STEPS[name](x)
    ends = _ends(x)
    if not all(end == 0 or 1 / _POINTS.mpf(_MAX_ARGUMENT) < abs(end) < _MAX_ARGUMENT for end in ends):
        return math.nan
    low, high = (_STEPS[name](int(_POINTS.sign(end)) * abs(int(end.man)) * Fraction(2) ** int(end.exp)) for end in ends)
    return low if low == high else math.nan


def _smooth(name: str, x: Number) -> Number:
    """The values at both ends, widened by their rounding, and by how far a function can turn in between."""
    if _is_nan(x):
        return math.nan
    low, high = _ends(x)
    if max(-low, high) > (1 << 64 if name in _COSTLY else _MAX_ARGUMENT) or (name in _TURNING and high - low > 1e-9):
        return math.nan
    try:
        values = [_SMOOTH[name](end) for end in ((low,) if low == high else (low, high))]
    except (ValueError, ArithmeticError, NoConvergence):
        return math.nan
    if not all(isinstance(value, _POINTS.mpf) and _POINTS.isfinite(value) for value in values):
        return math.nan
    if _is_exact(x) and x in (0, 1) and values[0] in (0, 0.5, 1):  # as exp(0) and log(1) are
        return Fraction(float(values[0]))
    size = max(map(abs, values))
    slack = _POINTS.ldexp(size, -_BITS) + ((high - low) * (1 + size) if name in _TURNING else 0)
    return _INTERVALS.mpf([min(values) - slack, max(values) + slack])


def _absolute(x: Number) -> Number:
    return math.nan if _is_nan(x) else abs(x)


def _as_a_float(x: Number) -> float:
    return float(x) if _is_exact(x) and x.denominator == 1 and _bits(x) < 53 else math.nan


def _order(scores: Array) -> list[float]:
    def compare(first: int, second: int) -> int:
        return int(_compare(scores[first], scores[second]))

    try:
        return [float(place) for place in sorted(range(len(scores)), key=functools.cmp_to_key(compare))]
    except ValueError:  # NaN is no integer
        return [math.nan] * len(scores)


def _each(function: Callable[..., Number], *arrays: Array) -> Array:
    result: Array = np.frompyfunc(function, len(arrays), 1)(*arrays)
    return result


def _one(value: Number) -> Array:
    array = np.empty(1, dtype=object)
    array[0] = value
    return array


def exactly(value: float) -> Number:
    return math.nan if not math.isfinite(value) else int(value) if value.is_integer() else Fraction(value)


class Enclosures:
    add: np.ufunc = np.frompyfunc(_add, 2, 1)
    multiply: np.ufunc = np.frompyfunc(_multiply, 2, 1)
    maximum: np.ufunc = np.frompyfunc(_maximum, 2, 1)

    def __init__(self) -> None:
        # Equal arguments give the very same interval, which is then known to equal itself.
        self._smooth, self._power = functools.cache(_smooth), functools.cache(_power)

    def numbers(self, floats: Array) -> Array:
        return _each(exactly, floats)

    def floats(self, integers: Array) -> Array:
        return _each(_as_a_float, integers).astype(float)

    def constant(self, value: Exact) -> Array:
        product: Number = value.rational.numerator if value.rational.denominator == 1 else value.rational
        for (kind, number), exponent in value.symbols:
            if kind not in ("pi", "log", "root"):
                raise CannotEvaluate(kind)
            base = +_INTERVALS.pi if kind == "pi" else _smooth("log", number) if kind == "log" else number
            product = _multiply(product, _power(base, exponent))
        return _one(product)

    def lowest(self) -> Array:
        return _one(_LOWEST)

    def divide(self, dividend: Array, divisor: Array) -> Array:
        return _each(_multiply, dividend, self.power(divisor, -1))

    def power(self, base: Array, exponent: int | Fraction) -> Array:
        return _each(lambda x: (self._power if _is_exact(x) else _power)(x, exponent), base)

    def function(self, name: str, operand: Array) -> Array:
        if name == "abs":
            return _each(_absolute, operand)
        if name in _STEPS:
            return _each(functools.partial(_step, name), operand)
        if name not in _SMOOTH:
            raise CannotEvaluate(name)
        return _each(lambda x: (self._smooth if _is_exact(x) else _smooth)(name, x), operand)

    def compare(self, left: Array, right: Array) -> Array:
        return _each(_compare, left, right).astype(float)

    def order(self, scores: Array) -> Array:
        return np.array([_order(row) for row in scores.reshape(-1, scores.shape[-1])]).reshape(scores.shape)

    def rounded(self, reals: Array) -> Array:
        return reals
