"""Reading float literals as exact numbers.

The algebra is exact, so `0.79788456` must become `sqrt(2 / pi)`, and `0.1070322243` the product that it was folded
from. Each literal gets one meaning that is the same constant as the literal. A wrong guess can lose a proof, but
cannot make a false one.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from fractions import Fraction
from typing import NamedTuple

from structeq.normalise.constants import DOUBLE_TOLERANCE, SINGLE_TOLERANCE, are_same

Symbol = tuple[str, int]  # ("root", n), ("log", n) or ("pi", 0)

_FOLDING_ERROR = 1e-13  # what a few operations in Python can do to a constant, `1 - 0.999` included
_MAX_GENERATORS = 16


class Exact(NamedTuple):
    """A rational times powers of symbols."""

    rational: Fraction
    symbols: tuple[tuple[Symbol, Fraction], ...] = ()

    def __float__(self) -> float:
        value = float(self.rational)
        for (kind, number), exponent in self.symbols:
            value *= (math.pi if kind == "pi" else math.log(number) if kind == "log" else number) ** float(exponent)
        return value

    def times(self, other: Exact, exponent: int = 1) -> Exact:
        symbols = dict(self.symbols)
        for symbol, power in other.symbols:
            symbols[symbol] = symbols.get(symbol, Fraction(0)) + power * exponent
        return Exact(self.rational * other.rational**exponent, tuple(sorted(s for s in symbols.items() if s[1])))

    def root(self) -> Exact:
        """The square root, of a positive number."""
        parts = ((self.rational.numerator, 1), (self.rational.denominator, -1))
        roots = tuple(sorted((("root", n), Fraction(sign, 2)) for n, sign in parts if n > 1))
        halved = tuple((symbol, exponent / 2) for symbol, exponent in self.symbols)
        return Exact(Fraction(1), roots).times(Exact(Fraction(1), halved))

    def __str__(self) -> str:
        rational = self.rational
        factors = [str(rational) if rational.denominator * abs(rational.numerator) < 10**6 else repr(float(rational))]
        for (kind, number), exponent in self.symbols:
            name = {"pi": "pi", "log": f"log({number})", "root": str(number)}[kind]
            factors.append(name if exponent == 1 else f"{name}**{float(exponent):g}")
        return " * ".join(factors[1:] if rational == 1 and self.symbols else factors)


def exact(rational: int | Fraction) -> Exact:
    return Exact(Fraction(rational))


def logarithm(number: int) -> Exact:
    return Exact(Fraction(1), ((("log", number), Fraction(1)),))


class _Effort(NamedTuple):
    """How complex a guess may be. The looser the tolerance, the likelier a coincidence."""

    tolerance: float
    digits: int
    height: int  # of a fraction: numerator times denominator
    root_height: int
    ratio_digits: int
    ratio_height: int


class Literals:
    def __init__(self, literals: Iterable[float], bases: Iterable[int], is_double: bool) -> None:
        """`bases` are integers whose logarithms may have been folded into literals."""
        self._limit = DOUBLE_TOLERANCE if is_double else SINGLE_TOLERANCE
        self._meanings: dict[float, Exact] = {}
        self._generators = [(float(g), g) for g in map(logarithm, dict.fromkeys([2, 10, *bases]))]
        self._factors: list[tuple[float, Exact]] = []
        tight = _Effort(min(_FOLDING_ERROR, self._limit), 9, 10**9, 10**7, 7, 10**6)
        loose = _Effort(self._limit, 4, 10**4, 2 * 10**4, 0, 50)
        pending = [value for value in dict.fromkeys(map(abs, literals)) if math.isfinite(value)]
        self.has_huge_constants = any(value >= 1e30 for value in pending)
        truncated = [value for value in pending if not is_double and 6 <= _digits(value) <= 12 and value % 2**-12]
        for value in pending:
            if value not in truncated:
                self._learn(value, _alone(value, tight))
        for value in sorted(truncated, key=_digits):
            guesses = itertools.chain(
                self._products(value, tight._replace(ratio_digits=1, ratio_height=50)),
                _alone(value, loose),
                self._products(value, loose),
            )
            self._learn(value, itertools.chain(guesses, [exact(Fraction(repr(value)))]))
        for value in pending:
            guesses = itertools.chain(self._products(value, tight), _alone(value, loose), self._products(value, loose))
            self._learn(value, itertools.chain(guesses, [exact(Fraction(value))]))

    def __getitem__(self, value: float) -> Exact:
        meaning = self._meanings.get(abs(value)) or exact(Fraction(abs(value)))
        return meaning._replace(rational=-meaning.rational) if value < 0 else meaning

    @property
    def readings(self) -> list[str]:
        """The literals that were taken for something other than the decimal that they print as."""
        changed = (
            (value, meaning) for value, meaning in self._meanings.items() if meaning != exact(Fraction(repr(value)))
        )
        return [
            f"{value!r} is {meaning}"
            for value, meaning in changed
            if repr(value) != str(meaning) and meaning != exact(Fraction(value))
        ]

    def _learn(self, value: float, guesses: Iterable[Exact]) -> None:
        if value in self._meanings:
            return
        for guess in guesses:
            if are_same(float(guess), value, self._limit):
                self._meanings[value] = guess
                if guess.symbols or guess.rational.numerator * guess.rational.denominator > 10**12:
                    self._generators.append((value, guess))
                elif value not in (0, 1) and math.log2(value) % 1:
                    self._factors.append((value, guess))
                return

    def _products(self, value: float, effort: _Effort) -> Iterator[Exact]:
        """A simple ratio times one or two known constants, 1 minus one of them, or the square root of one."""
        known = [*self._generators[-_MAX_GENERATORS:], *self._factors[-_MAX_GENERATORS:]]
        for number, meaning in known:
            if not meaning.symbols and math.isclose(
                abs(1 - number), value, rel_tol=min(effort.tolerance, _FOLDING_ERROR)
            ):
                yield exact(abs(1 - meaning.rational))
        signed = [
            (number**sign, exact(1).times(meaning, sign))
            for number, meaning in known
            if 1e-30 < number < 1e30
            for sign in (1, -1)
        ]
        for number, meaning in signed:  # attention may scale both queries and keys, each by the root
            if math.isclose(math.sqrt(number), value, rel_tol=min(effort.tolerance, _FOLDING_ERROR)):
                yield meaning.root()
        for count in (1, 2):
            lesser = (
                effort
                if count == 1
                else effort._replace(
                    ratio_digits=min(effort.ratio_digits, 4), ratio_height=min(effort.ratio_height, 10**4)
                )
            )
            for chosen in itertools.combinations_with_replacement(signed, count):
                ratio = _simple(
                    value / math.prod(n for n, _ in chosen), effort.tolerance, lesser.ratio_digits, lesser.ratio_height
                )
                if ratio is not None:
                    yield exact(ratio).times(chosen[0][1]).times(chosen[-1][1], count - 1)


def _digits(value: float) -> int:
    return len(repr(value).partition("e")[0].replace(".", "").strip("0"))


def _alone(value: float, effort: _Effort) -> Iterator[Exact]:
    """A simple rational, or the square root of one, times a power of pi."""
    if value % 2**-20 == 0 and (value < 8 or value % 2**-10 == 0) and value < 2**53:
        yield exact(Fraction(value))
    if (rational := _simple(value, effort.tolerance, effort.digits, effort.height)) is not None:
        yield exact(rational)
    if not 1e-30 < value < 1e30:
        return
    for bits in (
        range(8, 64, 8) if value < 2**-20 and effort.tolerance <= _FOLDING_ERROR else ()
    ):  # over a count of tokens
        if (rational := _simple(value * 2**bits, effort.tolerance, 0, effort.root_height)) is not None:
            yield exact(rational / 2**bits)
    for halves in (0, -1, 1, 2, -2):
        height = effort.root_height if not halves else max(effort.root_height // 100, 1)
        square = _simple(value * value / math.pi**halves, 2 * effort.tolerance, 0, height)
        if square is not None:
            powers_of_pi = ((("pi", 0), Fraction(halves)),) if halves else ()
            yield Exact(square, powers_of_pi).root()


def _simple(value: float, tolerance: float, digits: int, height: int) -> Fraction | None:
    """A short decimal or a low fraction within the tolerance, by continued fractions."""
    if not 0 < value < math.inf:
        return None
    (p, q), (before_p, before_q), rest = (1, 0), (0, 1), value
    while rest < 1e15:
        whole = int(rest)
        (p, q), (before_p, before_q) = (whole * p + before_p, whole * q + before_q), (p, q)
        if max(p, 1) * q > height:
            break
        if abs(p / q - value) <= tolerance * value:
            return Fraction(p, q)
        if rest == whole:
            break
        rest = 1 / (rest - whole)
    decimal = f"{value:.{digits}g}"
    return Fraction(decimal) if digits and abs(float(decimal) - value) <= tolerance * value else None
