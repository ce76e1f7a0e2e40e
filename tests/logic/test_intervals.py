"""Bounds enclose the exact value, since comparisons are decided on them."""

from fractions import Fraction

from hypothesis import given, settings
from hypothesis import strategies as st

from structeq.ir import intervals

NUMBERS = st.fractions(max_denominator=10**30) | st.floats(-1e100, 1e100)


def holds(bounds, value):
    return intervals.point(value).lies_in(bounds)


@settings(derandomize=True, deadline=None)
@given(NUMBERS, NUMBERS, st.integers(1, 4))
def test_arithmetic_encloses_the_exact_result(x, y, exponent):
    a, b = intervals.point(x), intervals.point(y)
    assert holds(intervals.plus(a, b), Fraction(x) + Fraction(y))
    assert holds(intervals.times(a, b), Fraction(x) * Fraction(y))
    assert holds(intervals.power(a, exponent), Fraction(x) ** exponent)
    assert not x or holds(intervals.power(a, -1), 1 / Fraction(x))


def test_large_integer_ends_stay_exact():
    assert intervals.point(Fraction(2**63 - 1)).ends == (2**63 - 1, 2**63 - 1)
