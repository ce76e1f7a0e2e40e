"""Reading sizes from the inputs. The reference is drafted at another size too, and the numbers are fitted."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from structeq.commands.draft.lines import Line

FACTOR = 3
"""By which a size is multiplied for the second draft. That keeps whatever it was divisible by."""

_NUMBER = re.compile(r"(?<![\w.'\"])(\d+\.\d*(?:e[-+]\d+)?|\d+e[-+]\d+|\d+)(?![\w.'\"])")
_POWERS = (1, -1, 2, -2, 0.5, -0.5)


class Size(NamedTuple):
    constant: str  # of the reference's file
    value: int
    source: str  # the code that reads it from an input
    texts: list[str]  # of the lines, where it is `FACTOR` times as large


class _Factor(NamedTuple):
    """`(size + offset) ** power`."""

    offset: int
    power: float


def is_explained(size: Size, lines: Sequence[Line]) -> bool:
    """Whether the two drafts differ only in numbers that follow from the size."""
    if [_NUMBER.sub("", text) for text in size.texts] != [_NUMBER.sub("", line.text) for line in lines]:
        return False
    pairs = (zip(_NUMBER.findall(line.text), _NUMBER.findall(text)) for line, text in zip(lines, size.texts))
    return all(old == new or _factor(old, new, size.value) for numbers in pairs for old, new in numbers)


def with_sizes(lines: Sequence[Line], sizes: dict[str, Size]) -> list[Line]:
    """`sizes` are by the names that they get."""
    written = []
    for place, line in enumerate(lines):
        pieces, others = (
            _NUMBER.split(line.text),
            {name: _NUMBER.split(size.texts[place]) for name, size in sizes.items()},
        )
        for spot in range(1, len(pieces), 2):
            old = pieces[spot]
            factors = {n: f for n in sizes if (f := _factor(old, others[n][spot], sizes[n].value))}
            if factors:
                code = _spelled(old, factors, sizes)
                stands_alone = pieces[spot - 1].rstrip()[-1:] in "([,:=" and pieces[spot + 1][:1] in ")],:"
                pieces[spot] = code if stands_alone or code.isidentifier() else f"({code})"
        written.append(line.with_text("".join(pieces)))
    return written


def _factor(old: str, new: str, size: int) -> _Factor | None:
    before, after = float(old), float(new)
    if before == after or not before or not after:
        return None
    for power in (power for power in _POWERS if not old.isdigit() or power in (1, 2)):
        ratio = (after / before) ** (1 / power)
        offset = size * (FACTOR - ratio) / (ratio - 1)
        if math.isclose(offset, round(offset), abs_tol=1e-6) and (abs(offset) < 1.5 or power == 1):
            return _Factor(round(offset), power)
    return None


def _spelled(number: str, factors: dict[str, _Factor], sizes: dict[str, Size]) -> str:
    terms, rest = [], float(number)
    for name, (offset, power) in factors.items():
        base = f"({name} {'+' if offset > 0 else '-'} {abs(offset)})" if offset else name
        terms.append(base if power == 1 else f"{base} ** {power}")
        rest /= (sizes[name].value + offset) ** power
    if not number.isdigit():
        return " * ".join([*[f"{rest:.15g}"] * (not math.isclose(rest, 1)), *terms])
    ratio = Fraction(rest).limit_denominator(1 << 20)
    code = " * ".join([*terms, *[str(ratio.numerator)] * (ratio.numerator != 1)])
    if ratio == 1 and len(terms) == 1 and code.endswith(")"):
        return code[1:-1]
    return code + f" // {ratio.denominator}" * (ratio.denominator != 1)
