"""Small tensors of integers as linear functions of vectors from data, and the values that those can take."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

from structeq.ir.graph import Node

Array = npt.NDArray[Any]
Ends = tuple[Array, Array]

LARGEST = 2**36  # bound, weight or constant that is kept, so that float64 adds them up exactly


class Parts(NamedTuple):
    """A vector as numbers that are bounded below: its elements, or for one that rises, its first and its steps."""

    are_steps: bool
    low: Array
    high: Array
    total: tuple[float, float]

    def weights_for(self, weights: Array) -> Array:
        """From those of the vector's elements."""
        return np.flip(np.flip(weights, -1).cumsum(-1), -1) if self.are_steps else weights


class Base:
    """A vector of integers from data: the elements of a node, or the counts of each value of a key."""

    def __init__(self, node: Node | None, length: int, low: float, high: float) -> None:
        self.node, self.length = node, length
        self.low, self.high = np.full(length, float(low)), np.full(length, float(high))
        self.steps = np.full(length - 1, -math.inf)  # the least by which each exceeds the one before
        self.total = -math.inf, math.inf

    @property
    def parts(self) -> list[Parts]:
        found = []
        if np.isfinite(self.steps).all() and np.isfinite(self.low[0]) and self.length > 1:
            low, high = np.append(self.low[0], self.steps), np.append(self.high[0], np.full(len(self.steps), math.inf))
            found.append(Parts(True, low, high, (self.low[-1], self.high[-1])))
        if np.isfinite(self.low).all():
            found.append(Parts(False, self.low, self.high, (self.total[0], min(self.total[1], self.high.sum()))))
        return found

    def least_of(self, weights: Array) -> Array:
        """A lower bound on each weighted sum of its elements."""
        least = _least(weights, self.low, self.high)
        for parts in self.parts:
            own, is_free = parts.weights_for(weights), parts.low < parts.high
            if is_free.any():  # what the total leaves over goes where it weighs least
                slack = np.maximum(np.array(parts.total) - parts.low.sum(), 0)
                lightest = own[..., is_free].min(-1, keepdims=True)
                least = np.maximum(least, own @ parts.low + _least(lightest, slack[:1], slack[1:]))
        return least


def _least(weights: Array, low: Array, high: Array) -> Array:
    total: Array = (weights * np.where(weights > 0, low, np.where(weights < 0, high, 0))).sum(-1)
    return total


@dataclass(frozen=True, eq=False)
class Linear:
    """`constant + sum(weights[base] @ base)`. The weights have the constant's shape, and then the base's length."""

    constant: Array
    weights: Mapping[Base, Array] = field(default_factory=dict)

    @staticmethod
    def of(numbers: Any) -> Linear:
        return Linear(np.asarray(numbers, dtype=np.int64))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.constant.shape

    @property
    def is_modest(self) -> bool:
        small_weights = all(np.abs(own).max(initial=0) <= 2**12 for own in self.weights.values())
        return small_weights and bool(np.abs(self.constant.astype(float)).max(initial=0) <= LARGEST)

    def __add__(self, other: Linear | int) -> Linear:
        other = other if isinstance(other, Linear) else Linear.of(other)
        constant, weights = np.asarray(self.constant + other.constant), {}
        for base in {**self.weights, **other.weights}:
            total = np.add(self.weights.get(base, 0), other.weights.get(base, 0))
            if total.any():
                weights[base] = np.broadcast_to(total, (*constant.shape, base.length))
        return Linear(constant, weights)

    def __mul__(self, factor: Array | int) -> Linear:
        factors = np.asarray(factor)
        weights = {base: own * factors[..., None] for base, own in self.weights.items() if factors.any()}
        return Linear(np.asarray(self.constant * factors), weights)

    def __sub__(self, other: Linear | int) -> Linear:
        return self + other * -1

    def mapped(self, function: Callable[[Array], Array]) -> Linear:
        """By a linear function, which leaves the last dimension of an array alone."""
        weights = {base: function(own) for base, own in self.weights.items()}
        return Linear(function(self.constant[..., None])[..., 0], {b: w for b, w in weights.items() if w.any()})

    def taken(self, positions: Array) -> Linear:
        """The elements at these flat positions."""
        return self.mapped(lambda array: array.reshape(-1, array.shape[-1])[positions])

    @functools.cached_property
    def ends(self) -> Ends:
        """Bounds on each element."""
        low = high = self.constant.astype(float)
        for base, weights in self.weights.items():
            least = base.least_of(np.stack([weights, -weights]))
            low, high = low + least[0], high - least[1]
        return np.asarray(low), np.asarray(high)

    @property
    def value(self) -> Array | None:
        """If it has but one."""
        low, high = self.ends
        return low.astype(np.int64) if (low == high).all() else None

    @property
    def key(self) -> Hashable:
        """Equal for forms that are written alike."""
        return self.constant.tobytes(), frozenset((base, own.tobytes()) for base, own in self.weights.items())


def side_by_side(forms: list[Linear]) -> Linear:
    """A vector of all their elements."""
    flat = [form.taken(np.arange(form.constant.size)) for form in forms]
    weights = {
        base: np.concatenate([own.weights.get(base, np.zeros((*own.shape, base.length), np.int64)) for own in flat])
        for base in dict.fromkeys(base for own in flat for base in own.weights)
    }
    return Linear(np.concatenate([own.constant for own in flat]), weights)
