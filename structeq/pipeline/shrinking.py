"""Suggesting smaller sizes, for a pair that is too large to run."""

from __future__ import annotations

import re
from collections.abc import Mapping

_SMALL = 8
_DEPTH = re.compile(r"layer|depth|blocks$", re.IGNORECASE)
_PRIMES = (3, 5, 7)


def smaller_sizes(sizes: Mapping[str, int]) -> dict[str, int]:
    """Small stand-ins for the large constants. One that divides another still does, and evenly where it did."""
    widths = {name: size for name, size in sizes.items() if 0 < size < 2**40 and not _DEPTH.search(name)}
    twos = sorted({0, *(_twos(size) for size in widths.values())})
    odd_parts = sorted({size >> _twos(size) for size in widths.values()} - {1})
    small_odd = {1: 1}
    for part in odd_parts:
        divisors = [small_odd[known] for known in small_odd if part % known == 0]
        inherited = 1
        for prime in _PRIMES:
            inherited *= prime if any(divisor % prime == 0 for divisor in divisors) else 1
        small_odd[part] = inherited if inherited > 1 else part if part in _PRIMES else _PRIMES[len(small_odd) % 3]
    shrunk = {name: small_odd[size >> _twos(size)] << twos.index(_twos(size)) for name, size in widths.items()}
    shrunk |= {name: 2 for name, size in sizes.items() if _DEPTH.search(name) and size > 2}
    changed = {name: shrunk[name] for name in sizes if shrunk.get(name, sizes[name]) != sizes[name]}
    return changed if any(sizes[name] > _SMALL for name in changed) else {}


def _twos(size: int) -> int:
    return (size & -size).bit_length() - 1
