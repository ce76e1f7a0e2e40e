"""The numbers that a window is computed in. NaN stands for whatever is undefined, or cannot be told."""

from __future__ import annotations

from fractions import Fraction
from typing import Protocol

import numpy as np

from structeq.ir.primitives import PRIMITIVES
from structeq.logic.literals import Exact
from structeq.logic.second_opinion.claims import CannotEvaluate
from structeq.logic.second_opinion.instances import Array

_COARSE_STEPS = 2.0**43  # in a power of two: ten bits fewer than float64 has


class Arithmetic(Protocol):
    add: np.ufunc
    multiply: np.ufunc
    maximum: np.ufunc

    def numbers(self, floats: Array) -> Array: ...

    def floats(self, integers: Array) -> Array:
        """For values that are meant to be small whole numbers."""

    def constant(self, value: Exact) -> Array: ...

    def lowest(self) -> Array: ...

    def divide(self, dividend: Array, divisor: Array) -> Array: ...

    def power(self, base: Array, exponent: int | Fraction) -> Array: ...

    def function(self, name: str, operand: Array) -> Array: ...

    def compare(self, left: Array, right: Array) -> Array:
        """The sign of their difference, in floats."""

    def order(self, scores: Array) -> Array:
        """The stable rising order along the last axis, in floats."""

    def rounded(self, reals: Array) -> Array: ...


class Floats:
    """Fast, and good enough to raise a suspicion."""

    add: np.ufunc = np.add
    multiply: np.ufunc = np.multiply
    maximum: np.ufunc = np.maximum

    def numbers(self, floats: Array) -> Array:
        return floats

    def floats(self, integers: Array) -> Array:
        return integers

    def constant(self, value: Exact) -> Array:
        try:
            return np.array([float(value)])
        except OverflowError:
            return np.array([np.nan])

    def lowest(self) -> Array:
        return np.array([-(2.0**1000)])

    def divide(self, dividend: Array, divisor: Array) -> Array:
        return _if_finite(dividend / divisor)

    def power(self, base: Array, exponent: int | Fraction) -> Array:
        return _if_finite(base ** float(exponent))

    def function(self, name: str, operand: Array) -> Array:
        if name not in PRIMITIVES or (sample := PRIMITIVES[name].sample) is None:
            raise CannotEvaluate(name)
        return _if_finite(sample(operand))

    def compare(self, left: Array, right: Array) -> Array:
        signs: Array = np.sign(left - right)
        return signs

    def order(self, scores: Array) -> Array:
        order: Array = np.argsort(scores, kind="stable") + 0 * scores.sum(-1, keepdims=True)
        return order

    def rounded(self, reals: Array) -> Array:
        return reals


class CoarseFloats(Floats):
    """A gap that changes with the precision is rounding. Equal floats stay equal, so ties stay too."""

    def rounded(self, reals: Array) -> Array:
        fraction, exponent = np.frexp(reals)
        coarse: Array = np.ldexp(np.rint(fraction * _COARSE_STEPS) / _COARSE_STEPS, exponent)
        return coarse


def _if_finite(values: Array) -> Array:
    finite: Array = values + 0 * values
    return finite
