"""Which positions of each axis the fingerprints take, and how much each weighs in a sum.

Equal values look equal only in a true model. All positions are one. Where they are too many, there are two cheap
models, each true of one kind of identity:

- a few *representatives*, whose weights add up to the axis's length, count correctly, but know nothing of masks;
- a *shorter axis*, whose positions all weigh 1, keeps masks and sorting orders, but miscounts.
"""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import numpy.typing as npt

from structeq.index.strided import Box
from structeq.logic.blocks import Block

INDEXED_REPRESENTATIVES = 8  # for a size that data indexes into, so that tokens seldom coincide
_REPRESENTATIVES = 3
_SHORTER_AXIS = 8
_MAX_ROUTED = 64
_CHOICES_OF_EACH_PIECE = 6  # on average
_MAX_ELEMENTS = 6_000_000  # of all blocks together, in one sample
_MAX_ELEMENTS_AT_A_SECOND_TRY = 24_000_000
_PRODUCTS_PER_ELEMENT = 64  # a matrix product is cheap, for its number of terms


class Positions:
    def __init__(
        self,
        counts: dict[int, int],
        uneven: Collection[int] = (),
        unweighted: Collection[int] = (),
        masked: Collection[int] = (),
    ) -> None:
        """All four are by the size of the axis."""
        self._counts, self._uneven, self._unweighted, self._masked = counts, uneven, unweighted, masked
        self.keeps_order = bool(unweighted)
        self.weights = functools.cache(self._weights)

    def count(self, size: int) -> int:
        return min(size, self._counts.get(size, _REPRESENTATIVES))

    def along(self, size: int) -> npt.NDArray[np.int64]:
        """The first few, and the last. Shifted labels leave one query fewer than there are keys, and under a sliding
        window the last query would see none of the keys' positions, so both axes end at the same one."""
        count = self.count(size)
        ends_early = count < size and size in self._masked and size - 1 in self._masked
        return np.append(np.arange(count - 1), size - 2 if ends_early else size - 1)

    def addresses(self, box: Box) -> npt.NDArray[np.int64]:
        total = np.array(box.offset)
        for size, stride in zip(box.sizes, box.strides):
            total = total[..., None] + stride * self.along(size)
        return total

    def _weights(self, sizes: tuple[int, ...]) -> npt.NDArray[np.float64]:
        return functools.reduce(np.multiply.outer, map(self._weights_along, sizes), np.ones(()))

    def _weights_along(self, size: int) -> npt.NDArray[np.float64]:
        count = self.count(size)
        if size in self._unweighted or size == count:
            return np.ones(count)
        if size in self._uneven:  # or the numbers of tokens that experts get would coincide
            weights = 1 + np.random.default_rng(size).random(count)
        elif size in self._counts:  # an index in the data names a position that stands for itself alone
            weights = np.array([1.0] * (count - 1) + [size - count + 1])
        else:
            weights = np.linspace(1, 1.5, count)
        scaled: npt.NDArray[np.float64] = weights * (size / weights.sum())
        return scaled


def first_choice(blocks: Sequence[Block]) -> Positions:
    """All positions, if positions matter and they fit. Otherwise representatives."""
    if (sizes := _sizes_whose_positions_matter(blocks)) and elements(blocks, int) <= _MAX_ELEMENTS:
        return _all_positions(blocks)
    indexed, routed = _indexed_sizes(blocks), _routed_counts(blocks)
    counts = dict.fromkeys(indexed, INDEXED_REPRESENTATIVES) | routed
    return Positions(counts, uneven=routed.keys() - indexed, masked=sizes)


def second_choice(blocks: Sequence[Block]) -> Positions | None:
    """Axes whose positions matter are whole, if that fits, and otherwise shorter. None if the first choice was true."""
    sizes = _sizes_whose_positions_matter(blocks)
    if not sizes or (cost := elements(blocks, int)) <= _MAX_ELEMENTS:
        return None
    if cost <= _MAX_ELEMENTS_AT_A_SECOND_TRY:
        return _all_positions(blocks)
    counts = dict.fromkeys(sizes, _SHORTER_AXIS) | _routed_counts(blocks)
    for size in sorted(sizes):
        if elements(blocks, Positions(counts | {size: size}).count) > _MAX_ELEMENTS:
            break
        counts[size] = size
    return Positions(counts, uneven=counts.keys() - sizes, unweighted=sizes, masked=sizes)


def _all_positions(blocks: Sequence[Block]) -> Positions:
    sizes = {size for block in blocks for size in block.sizes}
    return Positions({size: size for size in sizes}, unweighted=sizes)


def elements(blocks: Sequence[Block], count: Callable[[int], int]) -> int:
    """What a sample costs, given how many positions it takes of an axis of each size."""
    shapes = collections.Counter((block.sizes, block.inner) for block in blocks)
    return sum(
        repeats * math.prod(map(count, sizes)) * (1 + math.prod(map(count, inner)) // _PRODUCTS_PER_ELEMENT)
        for (sizes, inner), repeats in shapes.items()
    )


def _sizes_whose_positions_matter(blocks: Sequence[Block]) -> set[int]:
    """Those of masks and rankings, and of boxes that may overlap, as a tensor and its shift do."""
    sizes = {size for block in blocks if block.op == "affine" for size in block.sizes}
    boxes = collections.defaultdict(set)
    for block in blocks:
        if block.op == "leaf":
            boxes[block.attr[0]].add(block.attr[1])
    for own in boxes.values():
        span = max(box.bounds[1] for box in own) - min(box.bounds[0] for box in own) + 1
        if sum(box.numel for box in own) > span:
            sizes.update(size for box in own for size in box.sizes)
    return sizes


def compared_with_data(blocks: Sequence[Block]) -> list[Block]:
    return [operand for block in blocks if block.op == "eq" and block.varies for operand, _ in block.operands]


def _indexed_sizes(blocks: Sequence[Block]) -> set[int]:
    return {size for block in compared_with_data(blocks) if block.op == "affine" for size in block.sizes}


def _routed_counts(blocks: Sequence[Block]) -> dict[int, int]:
    """Enough rows that each piece of a ranked row is sometimes chosen. One that never was would look like no term.

    So a router sends some tokens to every expert, whichever op ranks them.
    """
    rankings = [block for block in blocks if block.op == "row" and block.sizes]
    places_read: dict[object, float] = collections.defaultdict(float)
    for block in rankings:
        position = block.operands[0][0]
        places_read[block.attr] = max(places_read[block.attr], position.range.ends[1] + 1)
    counts = {}
    for block in rankings:
        pieces = len(block.attr[1])
        if pieces > 2:
            enough = int(_CHOICES_OF_EACH_PIECE * pieces / places_read[block.attr])
            counts[max(block.sizes)] = min(max(enough, INDEXED_REPRESENTATIVES), _MAX_ROUTED)
    return counts
