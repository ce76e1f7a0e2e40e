"""Computing both sides of a claim from its blocks, in any arithmetic."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from fractions import Fraction

import numpy as np

from structeq.ir.intervals import Interval
from structeq.logic.blocks import BOOLEAN, REAL, Block, Ref
from structeq.logic.literals import exact
from structeq.logic.second_opinion.arithmetic import Arithmetic
from structeq.logic.second_opinion.axes import Axes
from structeq.logic.second_opinion.claims import CannotEvaluate, Claim
from structeq.logic.second_opinion.instances import Array, Instances


class Evaluation:
    def __init__(self, claim: Claim, axes: Axes, instances: Instances, arithmetic: Arithmetic) -> None:
        """The values of `instances` are numbers of the arithmetic."""
        self._claim, self._axes, self._instances, self._arithmetic = claim, axes, instances, arithmetic
        self._values = {block: self._rounded(block, values) for block, values in instances.values.items()}
        self._radii: dict[Block, Array] = {}  # how far a value that is linear along a run gets from that at its middle
        self._opaque_functions: dict[Hashable, int] = {}

    def sides(self) -> tuple[Array, Array]:
        """They broadcast against each other. Raises `CannotEvaluate`."""
        claim, arithmetic = self._claim, self._arithmetic
        for block in claim.opened:
            self._values[block] = self._rounded(block, self._compute(block))
        rank = max((*claim.left[1], *claim.right[1], -1)) + 1
        left, right = (self._operand(ref, rank) for ref in (claim.left, claim.right))
        return left, arithmetic.multiply(arithmetic.constant(claim.ratio), right)

    def _rounded(self, block: Block, values: Array) -> Array:
        return self._arithmetic.rounded(values) if block.kind == REAL else values

    def _operand(self, ref: Ref, rank: int) -> Array:
        """NaN on a run along which it changes."""
        block, args = ref
        values = self._values[block]
        if block in self._radii:
            values = np.where(self._arithmetic.compare(self._radii[block], self._number(0)) == 0, values, np.nan)
        return _aligned(values, args, rank)

    def _compute(self, block: Block) -> Array:
        arithmetic, rank = self._arithmetic, len(block.sizes) + len(block.inner)
        moving = self._radii and [ref for ref in block.operands if ref[0] in self._radii]
        if moving and (block.op in ("add", "gt", "eq") or (block.op == "mul" and len(moving) == 1)):
            return self._along_runs(block, moving)
        operands = [self._operand(ref, rank) for ref in block.operands]
        match block.op:
            case "const":
                return arithmetic.constant(block.attr)
            case "lowest":
                return arithmetic.lowest()
            case "affine":
                return self._affine(block)
            case "add":
                return functools.reduce(arithmetic.add, operands)
            case "mul":
                return functools.reduce(arithmetic.multiply, operands)
            case "maximum" | "greatest":
                return functools.reduce(arithmetic.maximum, operands)
            case "pow":
                return arithmetic.power(operands[0], block.attr)
            case "fn":
                return self._function(block, operands)
            case "sum":
                return _reduced(arithmetic.add, self._weighted(block, operands), block)
            case "max":
                return _reduced(arithmetic.maximum, operands[0], block)
            case "where":
                truth = self._truth(block.operands[0], operands[0])
                return np.where(truth == 1, operands[1], np.where(truth == 0, operands[2], np.nan))
            case "row":
                return arithmetic.numbers(self._ranking(block, operands[0], operands[2]))
        return arithmetic.numbers(self._condition(block, operands))

    def _along_runs(self, block: Block, moving: list[Ref]) -> Array:
        """Sums and multiples of positions stay linear. A comparison counts only if it is the same along a whole run."""
        arithmetic, rank = self._arithmetic, len(block.sizes)
        operands = [_aligned(self._values[operand], args, rank) for operand, args in block.operands]
        radius = functools.reduce(arithmetic.add, [_aligned(self._radii[own], args, rank) for own, args in moving])
        if block.op in ("gt", "eq"):
            left, right = operands
            least = arithmetic.compare(left, arithmetic.add(right, radius))
            greatest = arithmetic.compare(arithmetic.add(left, radius), right)
            return arithmetic.numbers(_truth_of(block.op, np.where(least == greatest, least, np.nan)))
        if block.op == "mul":
            factors = [values for ref, values in zip(block.operands, operands) if ref not in moving]
            radius = arithmetic.function("abs", functools.reduce(arithmetic.multiply, factors, radius))
        values: Array = functools.reduce(arithmetic.add if block.op == "add" else arithmetic.multiply, operands)
        self._radii[block] = np.broadcast_to(radius, (*values.shape[:-1], radius.shape[-1]))
        return values

    def _condition(self, block: Block, operands: list[Array]) -> Array:
        """In floats: 0, 1 or NaN."""
        if block.op in ("gt", "eq"):
            return _truth_of(block.op, self._arithmetic.compare(*operands))
        truths = [self._truth(ref, operand) for ref, operand in zip(block.operands, operands)]
        match block.op:
            case "not":
                return 1 - truths[0]
            case "and":
                return functools.reduce(np.minimum, truths)
            case "or":
                return functools.reduce(np.maximum, truths)
            case "any":
                return _reduced(np.maximum, truths[0], block)
        raise CannotEvaluate(block.op)

    def _truth(self, ref: Ref, values: Array) -> Array:
        """A count may serve as a condition, where it is 0 or 1."""
        truth = self._arithmetic.floats(values)
        return truth if ref[0].kind == BOOLEAN else np.where((truth == 0) | (truth == 1), truth, np.nan)

    def _number(self, value: int | Fraction) -> Array:
        return self._arithmetic.constant(exact(value))

    def _affine(self, block: Block) -> Array:
        arithmetic, total = self._arithmetic, self._number(block.attr[0])
        radii, rank = [], len(block.sizes)
        for index, (axis, stride) in enumerate(zip(self._axes.of[block], block.attr[1])):
            positions = _aligned(arithmetic.numbers(self._instances.positions[axis]), (index,), rank)
            total = arithmetic.add(total, arithmetic.multiply(self._number(stride), positions))
            if axis.runs:
                reach = _aligned(arithmetic.numbers((self._instances.weights[axis] - 1) / 2), (index,), rank)
                radii.append(arithmetic.multiply(self._number(abs(stride)), reach))
        if radii:
            self._radii[block] = np.broadcast_to(functools.reduce(arithmetic.add, radii), (*total.shape[:-1], 1))
        return total

    def _weighted(self, block: Block, factors: list[Array]) -> Array:
        arithmetic, axes, weights = self._arithmetic, self._axes.of[block], self._instances.weights
        counts = [
            _aligned(arithmetic.numbers(weights[axis]), (index,), len(axes))
            for index, axis in enumerate(axes)
            if index >= len(block.sizes) and axis in weights
        ]
        return functools.reduce(arithmetic.multiply, [*counts, *factors])

    def _function(self, block: Block, operands: list[Array]) -> Array:
        arithmetic = self._arithmetic
        if isinstance(block.attr, tuple):
            return self._opaque(block, operands)
        if block.attr == "floordiv":
            return arithmetic.function("floor", arithmetic.divide(*operands))
        if len(operands) != 1:
            raise CannotEvaluate(block.attr)
        return arithmetic.function(block.attr, operands[0])

    def _opaque(self, block: Block, operands: list[Array]) -> Array:
        """A wave, of another phase for each function. It is smooth, so that equal arguments survive rounding."""
        arithmetic = self._arithmetic
        serial = self._opaque_functions.setdefault(block.attr, len(self._opaque_functions))
        phase = self._number(Fraction(2 * serial + 1, 7))
        for place, operand in enumerate(operands):
            phase = arithmetic.add(phase, arithmetic.multiply(self._number(Fraction(11, 13 + 4 * place)), operand))
        traits = block.attr[-1]
        low, high = _inside(traits.range)
        if traits.kind != REAL:
            low, high = Fraction(math.ceil(low)), Fraction(math.floor(high) + 1)
        wave = arithmetic.multiply(self._number((high - low) * Fraction(15, 32)), arithmetic.function("sin", phase))
        value: Array = arithmetic.add(self._number((low + high) / 2), wave)
        return value if traits.kind == REAL else arithmetic.function("floor", value)

    def _ranking(self, block: Block, position: Array, scores: Array) -> Array:
        """In floats: the index of the score that comes at the position. Of equal scores, the first comes first."""
        arithmetic, kind, rank = self._arithmetic, block.attr[0], len(block.sizes)
        if kind[0] not in ("argmax", "topk", "argsort") or block.operands[1][0].attr != (0, (1,)):
            raise CannotEvaluate(kind)
        if kind[0] == "argmax" or kind[2 if kind[0] == "topk" else 1]:
            scores = arithmetic.multiply(self._number(-1), scores)
        (length,) = block.inner
        scores, wanted = (
            values.reshape((1,) * (rank + 2 - values.ndim) + values.shape).swapaxes(-1, -2)
            for values in (scores, arithmetic.floats(position))
        )
        order = arithmetic.order(np.broadcast_to(scores, (*scores.shape[:-1], length)))
        is_inside = (wanted >= 0) & (wanted < length)
        found = np.take_along_axis(order, np.where(is_inside, wanted, 0).astype(int), -1)
        return np.where(is_inside, found, np.nan)[..., 0]


def _truth_of(relation: str, sign: Array) -> Array:
    return np.maximum(sign, 0) if relation == "gt" else 1 - np.abs(sign)


def _inside(bounds: Interval) -> tuple[Fraction, Fraction]:
    """A short part of the range, near zero."""
    centre = Fraction(min(max(0, bounds.low), bounds.high))
    return Fraction(max(centre - 4, bounds.low)), Fraction(min(centre + 4, bounds.high))


def _aligned(values: Array, args: tuple[int, ...], rank: int) -> Array:
    """An operand's values, with an axis for each index of its user."""
    if not args:
        return values
    subscripts, spread = _alignment(args, rank)
    if subscripts is None:
        return values[spread] if spread else values
    if len(subscripts) == len(args) + 1:
        return values.transpose(subscripts)[spread]
    grids = np.ix_(*(range(values.shape[args.index(var)]) for var in sorted(set(args))))
    diagonal: Array = values[tuple(grids[sorted(set(args)).index(var)] for var in args)]
    return diagonal[spread]


@functools.lru_cache(maxsize=1 << 12)
def _alignment(args: tuple[int, ...], rank: int) -> tuple[tuple[int, ...] | None, tuple[slice | None, ...]]:
    """How to transpose an operand, if at all, and how to index it then."""
    names = sorted(set(args))
    spread = () if len(names) == rank else tuple(slice(None) if var in args else None for var in range(rank))
    return None if list(args) == names else (*map(args.index, names), len(args)), spread


def _reduced(operation: np.ufunc, values: Array, block: Block) -> Array:
    rows = values.reshape(*values.shape[: len(block.sizes)], -1, values.shape[-1])
    reduced: Array = operation.reduce(rows, axis=-2)
    return reduced
