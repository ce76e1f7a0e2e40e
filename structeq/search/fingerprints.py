"""Cheap numeric stand-ins for blocks, whatever their size. They propose pairs, and are no part of any proof.

An array has one axis of samples, then one for each index, along which it holds the positions that `Positions` chose.
"""

from __future__ import annotations

import functools
import itertools
import math
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from structeq.index.strided import Box
from structeq.ir.graph import Table, Variable
from structeq.ir.intervals import ANY
from structeq.ir.primitives import PRIMITIVES
from structeq.logic.algebra.order import is_descending
from structeq.logic.blocks import REAL, Block, blocks_under
from structeq.logic.domains import Domains
from structeq.normalise.nest import PASSING, Nest
from structeq.search.positions import INDEXED_REPRESENTATIVES, Positions, compared_with_data, elements

Array = npt.NDArray[np.float64]

_SCALES = (1.0, 1 / 8, 1 / 64, 1 / 512, 1 / 4096)
_CALIBRATED_BLOCKS = 4000
_MAX_SAMPLES = 8
_MAX_ELEMENTS = 12_000_000  # of all blocks and samples together, for there to be more samples than two
_HUGE = 1e12  # beside which other terms are lost
_WIDEST = 2**31  # of a sample of packed bits
_CANCELLED = 1e-12
_MAX_TERMS = 1 << 14  # of a sum, for them to be held all at once
_MASKING = -1e4  # a constant this low would drown out whatever stands beside it
_MAX_CASES = 16  # values of an integer, for it to keep them where it is made arbitrary
_LOWEST = -37.3
_AT_A_POLE = -math.log(1e-300)


def sampled(name: str, *operands: Array) -> Array:
    """A primitive's values. Beyond an end of its domain it is mirrored, so that every sample has one."""
    sample, domain = PRIMITIVES[name].sample, PRIMITIVES[name].domain
    assert sample is not None, name
    if domain is None or domain == ANY:
        values: Array = sample(*operands)
        return values
    (x,), (low, high) = operands, domain.ends
    mirrored = np.where(x < low, 2 * low - x, np.where(x > high, 2 * high - x, x))
    values = sample(np.clip(mirrored, low, high))
    finite: Array = np.where(np.isinf(values) & np.isfinite(x), np.copysign(_AT_A_POLE, values), values)
    return finite


def _input_scales(nodes: Sequence[Nest]) -> dict[Variable, float]:
    """An input that a long sum multiplies is made small, or every softmax and tanh after it would saturate."""

    def sources(node: Nest, depth: int = 0) -> list[Variable]:
        if node.op == "variable":
            return [node.attr]
        is_scaling = node.op == "mul" and not all(operand.node.varies for operand in node.operands)
        passes = node.op in PASSING or is_scaling
        if depth > 3 or not (passes or (node.op == "add" and depth == 0)):
            return []
        return [source for operand in node.operands for source in sources(operand.node, depth + 1)]

    scales: dict[Variable, float] = {}
    for node in nodes:
        if node.op == "contract" and node.operands[0] != node.operands[1]:
            groups = [[v for v in sources(operand.node) if v.kind != "cotangent"] for operand in node.operands]
            for variable in itertools.chain(*groups):
                scales.setdefault(variable, (0.4 / math.prod(node.inner)) ** (1 / sum(map(bool, groups))))
    return scales


def _index_targets(blocks: Sequence[Block]) -> list[int]:
    """The first few positions of each piece of an axis that data indexes into."""
    targets = set[int]()
    for block in compared_with_data(blocks):
        if block.op == "affine":
            count = block.sizes[-1] if block.sizes[-1] <= INDEXED_REPRESENTATIVES else INDEXED_REPRESENTATIVES - 1
            targets.update(block.attr[0] + step * block.attr[1][-1] for step in range(count))
        elif block.op == "const" and block.kind != REAL and block.range.low >= 0:
            targets.add(int(block.range.low))
    return sorted(targets)


def _seed(*parts: object) -> int:
    return zlib.crc32(repr(parts).encode())


def _uniform(count: int, seed: int, positions: npt.NDArray[np.int64]) -> Array:
    """Numbers in [0, 1) that depend on the seed, the sample and the position alone."""
    samples = np.arange(count, dtype=np.uint64).reshape(-1, *[1] * positions.ndim)
    mixed = (positions.astype(np.uint64) + np.uint64(seed << 32) * (2 * samples + 1) + samples) * np.uint64(
        0x9E3779B97F4A7C15
    )
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return (mixed >> np.uint64(11)).astype(np.float64) / 2**53


def _signed(uniform: Array) -> Array:
    return np.where(uniform < 0.5, 2 * uniform - 1.4, 2 * uniform - 0.6)


@functools.lru_cache(maxsize=1 << 12)
def _alignment(args: tuple[int, ...], rank: int) -> tuple[tuple[int, ...], tuple[Any, ...]] | None:
    if args == tuple(range(rank)):
        return None
    order = sorted(range(len(args)), key=args.__getitem__)
    return (0, *(axis + 1 for axis in order)), (
        slice(None),
        *(slice(None) if var in args else None for var in range(rank)),
    )


def aligned(array: Array, args: tuple[int, ...], rank: int) -> Array:
    """An operand's array, with an axis for each of its user's indices."""
    how = _alignment(args, rank)
    return array if how is None else array.transpose(how[0])[how[1]]


class Fingerprints:
    def __init__(
        self, nodes: Sequence[Nest], blocks: Sequence[Block], domains: Domains, positions: Positions, scale: float
    ) -> None:
        """`scale` multiplies all real inputs."""
        self._scales, self._scale, self._domains = _input_scales(nodes), scale, domains
        self._samples = min(max(_MAX_ELEMENTS // (1 + elements(blocks, positions.count)), 2), _MAX_SAMPLES)
        self._positions, self._targets = positions, _index_targets(blocks)
        self._reads_high_bits = any(b.attr == "floordiv" and b.varies and not b.continuous for b in blocks)
        self._arrays: dict[Block, Array] = {}
        self.cancelled: set[Block] = set()  # sums whose terms cancel

    def __getitem__(self, block: Block) -> Array:
        arrays = self._arrays
        if block not in arrays:
            is_ready = all(operand in arrays for operand, _ in block.operands)
            for missing in [block] if is_ready else blocks_under([block], arrays):
                arrays[missing] = self.compute(
                    missing, [arrays[operand] for operand, _ in missing.operands], is_real=True
                )
        return arrays[block]

    def explodes_at(self, block: Block) -> bool:
        """Whether a product of products, or an exponential, is so large that a sum would lose the terms beside it."""
        if block.attr != "exp" and block.op != "sum":
            return False
        if block.may_be_huge or not block.continuous or block.kind != REAL:
            return False
        size = np.abs(self[block])
        return not size.max() < _HUGE or (block.attr == "exp" and size.min() < _HUGE**-3)

    def forget(self, block: Block) -> None:
        self._arrays.pop(block, None)

    def arbitrary(self, block: Block) -> Array:
        """Other values of the same sign and magnitude."""
        array, (low, high) = self[block], block.range.ends
        uniform = _uniform(self._samples, block.serial, np.arange(array[0].size).reshape(array.shape[1:]))
        if block.kind != REAL and high - low < _MAX_CASES:
            return np.floor(low + uniform * (high - low + 1))
        size = float(np.abs(array).mean()) or 1.0
        values = size * (_signed(uniform) if low < 0 < high else (0.4 + uniform) * (1 if low >= 0 else -1))
        if low >= -1 and high <= 1:
            return np.clip(
                values,
                low + (high - low) * 0.1 * uniform * size,
                high - (high - low) * 0.1 * uniform * size,
            )
        return values

    def compute(self, block: Block, arrays: list[Array], is_real: bool = False) -> Array:
        op, rank = block.op, len(block.sizes) + len(block.inner)
        if op in ("leaf", "result", "const", "affine", "lowest"):
            return self._leaf(block, arrays)
        if op in ("call", "row"):
            return self._call(block, arrays) if op == "call" else self._row(block, arrays)
        values = [aligned(array, args, rank) for array, (_, args) in zip(arrays, block.operands)]
        if op in ("add", "gt", "eq") and all(operand.kind != REAL for operand, _ in block.operands):
            # Among integers, a very low constant is an offset, such as that of a shard of the vocabulary, and no mask.
            constants = (operand.attr if operand.op == "const" else None for operand, _ in block.operands)
            values = [v if c is None else np.full_like(v, float(c)) for v, c in zip(values, constants)]
        if op in ("add", "sum"):
            return self._total(block, values, is_real)
        inner = tuple(range(-len(block.inner), 0))
        result: Array
        match op:
            case "mul" | "and":
                result = functools.reduce(np.multiply, values)
            case "pow":
                result = (values[0] if block.attr.denominator == 1 else np.abs(values[0])) ** float(block.attr)
            case "fn":
                result = sampled(block.attr, *values) if block.attr in PRIMITIVES else self._opaque(block, values)
            case "where":
                result = np.where(*values)
            case "gt" | "eq":
                gap = values[0] - values[1]
                margin = _CANCELLED * np.abs(values[0]) if block.operands[0][0].kind == REAL else 0
                result = (gap > margin if op == "gt" else np.abs(gap) <= margin).astype(np.float64)
            case "not":
                result = 1 - values[0]
            case "max" | "any":
                result = values[0].max(inner)
            case _:
                result = functools.reduce(np.maximum, values)
        return result

    def _total(self, block: Block, values: list[Array], is_real: bool) -> Array:
        total: Array
        if block.op == "add":
            total, largest = functools.reduce(np.add, values), values[0]
        elif math.prod(np.broadcast_shapes(*(value.shape for value in values))) > _MAX_TERMS:
            axes = list(range(values[0].ndim))
            factors = [values[0] * self._positions.weights(block.inner), *values[1:]]
            operands: list[Any] = [part for factor in factors for part in (factor, axes)]
            total = np.einsum(*operands, axes[: 1 + len(block.sizes)], optimize=True)
            largest = np.array(math.prod(np.abs(factor).max() for factor in factors))
        else:
            weights = self._positions.weights(block.inner)
            terms = functools.reduce(np.multiply, values) * weights
            total, largest = terms.reshape(*terms.shape[: terms.ndim - weights.ndim], -1).sum(-1), terms
        if abs(total.flat[-1]) <= _CANCELLED * abs(largest.flat[-1]) and block.kind == REAL:
            scale = np.abs(largest).max()
            if scale > 0 and np.abs(total).max() <= _CANCELLED * scale:
                if is_real:
                    self.cancelled.add(block)
                return np.zeros_like(total)
        return total

    def _leaf(self, block: Block, arrays: list[Array]) -> Array:
        op, attr = block.op, block.attr
        if op in ("const", "lowest"):
            return np.full(self._samples, float(attr) if op == "const" and float(attr) > _MASKING else _LOWEST)
        if op == "affine":
            addresses = self._positions.addresses(Box(attr[0], block.sizes, attr[1]))
            return np.stack([addresses] * self._samples).astype(np.float64)
        source, box = attr[:2]
        if isinstance(source, Variable):
            name = source.name
        else:
            name = source.digest if isinstance(source, Table) else getattr(source, "serial", op)
        uniform = _uniform(
            self._samples, _seed(name, attr[2] if op == "leaf" else source), self._positions.addresses(box)
        )
        if op == "result":
            uniform = np.sin(7 * uniform + arrays[0].reshape(-1, *[1] * len(block.sizes))) ** 2
        if op == "leaf" and attr[2] != "value":
            return (uniform < 0.15).astype(np.float64)
        if block.kind != REAL:
            domain = self._domains.of(source, box) if isinstance(source, Variable) else [block.range.ends]
            return self._integers(block, uniform, domain)
        low, high = block.range.ends
        scale = self._scale * self._scales.get(source, 1.0) if op == "leaf" else 1.0
        if low == -math.inf and high == math.inf:
            return scale * _signed(uniform)
        low = low if low > -math.inf else high - 2 * scale
        return (
            low
            + (min(high, max(low, 0) + 2 * scale) - max(low, -2 * scale)) * (0.1 + 0.8 * uniform)
            + max(low, -2 * scale)
            - low
        )

    def _integers(self, block: Block, uniform: Array, domain: Sequence[tuple[float, float]]) -> Array:
        """An index names a representative that stands for itself alone. One label in each block is ignored."""
        low, high = max(domain[-1][0], block.range.ends[0]), min(domain[-1][1], block.range.ends[1])
        choices: list[float] = [t for t in self._targets if low <= t <= high] if high - low > 1 else []
        if len(choices) < 2 and self._reads_high_bits and high - low > 2:
            choices = np.unique(np.linspace(max(low, -_WIDEST), min(high, max(low, 0) + _WIDEST), 251).round()).tolist()
        if len(choices) < 2:
            start = max(low, min(0, high))
            choices = [min(start + step, high) for step in range(3)]
        values: Array = np.array(choices, dtype=np.float64)[(uniform * 0.999 * len(choices)).astype(int)]
        if len(domain) > 1:
            values.flat[int(uniform.item(0) * 1e6) % values.size] = domain[0][0]
        return values

    def _opaque(self, block: Block, values: list[Array]) -> Array:
        seed = _seed(block.attr if isinstance(block.attr, str) else str(block.attr[0])[:200], block.kind) % 1000
        mixed: Array = np.sin(sum((np.arcsinh(value) * (1 + k / 7) for k, value in enumerate(values)), np.array(seed)))
        return mixed if block.kind == REAL else (mixed > -0.7).astype(np.float64)

    def _call(self, block: Block, arrays: list[Array]) -> Array:
        """Unchanged by the order of an operand's indices, as the order of its elements is another operand."""
        marks = [np.arcsinh(array).reshape(self._samples, -1).mean(1) * (1 + k / 7) for k, array in enumerate(arrays)]
        return sum(
            marks,
            np.full(
                self._samples, _seed(getattr(block.attr[0].function, "label", ""), block.attr[0].result) % 1009 / 100
            ),
        )

    def _row(self, block: Block, arrays: list[Array]) -> Array:
        rank, positions = len(block.sizes), self._positions
        shape = (self._samples, *map(positions.count, block.sizes))
        (position, (_, args)), *parts = zip(arrays, block.operands)
        wanted = np.broadcast_to(aligned(position, args, rank), shape).astype(int)
        places, scores, weights, start = [], [], [], 0
        for is_finite in block.attr[1]:
            (where, (where_block, inner)), *own = parts[start : start + (2 if is_finite else 4)]
            start += 1 + len(own)
            names = {var: rank + k for k, var in enumerate(inner)}
            value, *ends = (
                aligned(array, tuple(names.get(var, var) for var in args), rank + len(inner))
                for array, (_, args) in own
            )
            if ends and positions.keeps_order:
                value = np.where(ends[0], -math.inf, np.where(ends[1], math.inf, value))
            scores.append(np.broadcast_to(value, shape + where.shape[1:]).reshape(*shape, -1))
            places.append(where[0].reshape(-1))
            weights.append(positions.weights(where_block.sizes).reshape(-1))
        score, place = np.concatenate(scores, -1), np.concatenate(places)
        if positions.keeps_order:
            return _ranked(block.attr[0], score[..., place.argsort()], np.sort(place), wanted)
        is_single = np.concatenate(weights) == 1
        is_single |= not is_single.any()
        return _shuffled(score[..., is_single], place[is_single], wanted)


def calibrated(nodes: Sequence[Nest], blocks: Sequence[Block], domains: Domains, positions: Positions) -> Fingerprints:
    """On the largest inputs at which the first blocks do not explode: in a saturated softmax, all looks equal."""
    tried = []
    for scale in _SCALES:
        tried.append(fingerprints := Fingerprints(nodes, blocks, domains, positions, scale))
        if not any(fingerprints.explodes_at(block) for block in blocks[:_CALIBRATED_BLOCKS]):
            return fingerprints
    return tried[0]


def _ranked(ranking: tuple[Any, ...], scores: Array, places: Array, wanted: npt.NDArray[np.int64]) -> Array:
    """The places of a row in their true order. The last position of a shorter axis stands for the last of the row."""
    order = np.argsort(-scores if is_descending(ranking) else scores, -1, kind="stable")
    chosen: Array = places[np.take_along_axis(order, wanted.clip(max=len(places) - 1)[..., None], -1)[..., 0]]
    return chosen


def _shuffled(scores: Array, places: Array, wanted: npt.NDArray[np.int64]) -> Array:
    """An order that depends on the scores, and tells apart rows that are nearly alike, as representatives make them."""
    order = np.argsort(np.sin(1e7 * np.arcsinh(scores)).round(4), -1, kind="stable")
    chosen: Array = places[np.take_along_axis(order, wanted[..., None] % len(places), -1)[..., 0]]
    return chosen
