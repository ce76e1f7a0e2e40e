"""Finding, by fingerprint, the earlier blocks that a new one may equal, or be a multiple of."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterator

import numpy as np

from structeq.logic.blocks import REAL, Block, Ref
from structeq.logic.budgets import BUDGETS
from structeq.search.chains import Chains
from structeq.search.fingerprints import Array, Fingerprints, aligned

_BUCKETS = 1e8  # per unit of a key's logarithm
_MAX_INSPECTED = 12


def agree(first: Array, second: Array) -> bool:
    return bool(np.abs(first - second).max() <= 1e-11 * np.abs(first).max())


def look_equal(fingerprints: Fingerprints, left: Ref, right: Ref) -> bool:
    rank = max((*left[1], *right[1], -1)) + 1
    return agree(*(aligned(fingerprints[block], args, rank) for block, args in (left, right)))


def _mixed(numbers: list[float]) -> float:
    """One number for all samples, which changes if they change places."""
    return sum(number * (1 + sample / 7) for sample, number in enumerate(numbers)) / len(numbers)


class _Index:
    """Blocks by a positive number that is known to about twelve digits."""

    def __init__(self) -> None:
        self._buckets: dict[tuple[Hashable, int], list[Block]] = {}

    def add(self, group: Hashable, key: float, block: Block) -> None:
        self._buckets.setdefault((group, round(math.log(key) * _BUCKETS)), []).append(block)

    def near(self, group: Hashable, key: float) -> list[Block]:
        position = math.log(key) * _BUCKETS
        buckets = {round(position - 0.01), round(position + 0.01)}
        return [
            block
            for bucket in sorted(buckets)
            for block in self._buckets.get((group, bucket), ())[: -_MAX_INSPECTED - 1 : -1]
        ]


class Candidates:
    def __init__(self, fingerprints: Fingerprints) -> None:
        self._fingerprints = fingerprints
        self._equal, self._proportional, self._scalars = _Index(), _Index(), _Index()
        self._chains = Chains()
        self._last: tuple[Block, tuple[float, float] | None] | None = None

    def _keys(self, block: Block) -> tuple[float, float] | None:
        """Two summaries that ignore the order of indices. The second ignores each sample's scale too."""
        if self._last is None or self._last[0] is not block:
            values = self._fingerprints[block]
            values = values.reshape(len(values), -1)
            squares, totals = np.einsum("ij,ij->i", values, values).tolist(), values.sum(1).tolist()
            keys = None
            if 1e-280 < (square := _mixed(squares)) < 1e280:
                shapes = [total * total / (own or 1) for total, own in zip(totals, squares)]
                keys = (math.sqrt(square) * values.shape[1] + 0.1 * _mixed(totals), 1 + _mixed(shapes))
            self._last = block, keys
        return self._last[1]

    def add(self, block: Block, as_multiple: bool) -> None:
        self._chains.add(block)
        if keys := self._keys(block):
            group = tuple(sorted(block.sizes))
            self._equal.add(group, keys[0], block)
            if as_multiple and block.sizes and block.kind == REAL and block.varies:
                self._proportional.add(group, keys[1], block)
            first, second = self._fingerprints[block][:2] if not block.sizes and block.varies else (0, 0)
            if first and second:
                self._scalars.add((), abs(first / second), block)

    def equal_to(self, block: Block) -> Iterator[Ref]:
        if keys := self._keys(block):
            array = self._fingerprints[block]
            found = (ref for ref, other in self._orders(block, self._equal, keys[0]) if agree(array, other))
            found = (ref for ref in found if not self._only_absorbs(block, ref))
            yield from itertools.islice(found, BUDGETS.candidates)

    def _only_absorbs(self, block: Block, other: Ref) -> bool:
        """Whether the block is the other plus positive terms, which were lost in rounding."""
        terms = [term for term in block.operands if term != other]
        return block.op == "add" and len(terms) < len(block.operands) and all(t.range.is_positive for t, _ in terms)

    def multiples(self, block: Block) -> Iterator[tuple[Ref, float, Block | None, int]]:
        """(other, k, scalar, e) where the block seems to be `k * scalar ** e * other`."""
        if not (keys := self._keys(block)) or not block.sizes or block.kind != REAL:
            return
        array = self._fingerprints[block]
        for ref, other in self._orders(block, self._proportional, keys[1]):
            own, theirs = array.reshape(len(array), -1), other.reshape(len(array), -1)
            ratios = (own * theirs).sum(1) / (theirs * theirs).sum(1)
            if not np.all(np.isfinite(ratios) & (ratios != 0)) or not agree(own, theirs * ratios[:, None]):
                continue
            if np.allclose(ratios, ratios[0], rtol=1e-9, atol=0):
                yield ref, float(ratios[0]), None, 0
                continue
            for exponent in (1, -1):
                for scalar in self._scalars.near((), abs(ratios[0] / ratios[1]) ** exponent)[-1:]:
                    yield ref, float(ratios[0] / self._fingerprints[scalar][0] ** exponent), scalar, exponent

    def _orders(self, block: Block, index: _Index, key: float) -> Iterator[tuple[Ref, Array]]:
        """The blocks with this key, under each pairing of indices that keeps their sizes."""
        group, chains = tuple(sorted(block.sizes)), self._chains
        for other in dict.fromkeys([*chains.twins(block), *index.near(group, key)]):
            if chains.are_apart(block, other) or tuple(sorted(other.sizes)) != group:
                continue
            choices = [[var for var, own in enumerate(block.sizes) if own == size] for size in other.sizes]
            for args in itertools.islice(itertools.product(*choices), 4096):
                if len(set(args)) == len(args):
                    yield (other, args), aligned(self._fingerprints[other], args, len(args))
