"""Integers from data as polynomials, so that most questions about shapes are answered without a node."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch

from structeq.ir.graph import Meta, Node
from structeq.ir.integers import Integers, Linear

aten = torch.ops.aten

Term = tuple[tuple[int, ...], int]  # the numbers of some atoms, and a coefficient
Size = tuple[Term, ...]

ZERO: Size = ()


def constant(value: int) -> Size:
    return (((), value),) if value else ZERO


def as_a_number(size: Size) -> int | None:
    return 0 if not size else size[0][1] if len(size) == 1 and not size[0][0] else None


def _collected(terms: Any) -> Size:
    total = collections.Counter[tuple[int, ...]]()
    for atoms, coefficient in terms:
        total[atoms] += coefficient
    return tuple(sorted(term for term in total.items() if term[1]))


@functools.lru_cache(maxsize=1 << 12)
def plus(left: Size, right: Size) -> Size:
    return _collected((*left, *right))


@functools.lru_cache(maxsize=1 << 12)
def times(left: Size, right: Size) -> Size:
    return _collected((tuple(sorted(a + b)), first * second) for a, first in left for b, second in right)


def minus(left: Size, right: Size) -> Size:
    return plus(left, times(right, constant(-1)))


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    if len(divisor) != 1:
        return constant(1) if size == divisor != ZERO else None
    ((factors, scale),), terms = divisor, []
    for atoms, coefficient in size:
        left = collections.Counter(atoms)
        left.subtract(factors)
        if coefficient % scale or min(left.values(), default=0) < 0:
            return None
        terms.append((tuple(sorted(left.elements())), coefficient // scale))
    return tuple(sorted(terms))


class Sizes:
    """The atoms of one call: integer nodes with one element."""

    def __init__(self, emit: Callable[..., Node], integers: Callable[[], Integers]) -> None:
        self._emit, self._integers = emit, integers
        self._atoms: list[Node] = []
        self._by_form: dict[Hashable, Size] = {}
        self._nodes: dict[Size, Node] = {}
        self._simplest: dict[Size, Size] = {}
        self._ranges: dict[Size, tuple[float, float]] = {}

    def forget(self) -> None:
        """After a new fact."""
        self._ranges, self._simplest = {}, {}

    def of(self, node: Node) -> Size:
        form = self._integers().form_of(node)
        if form is not None and (value := form.value) is not None:
            return constant(int(value.item()))
        key = node if form is None else form.key
        if key not in self._by_form:
            self._by_form[key] = (((len(self._atoms),), 1),)
            self._atoms.append(node)
        return self._by_form[key]

    def form_of(self, size: Size) -> Linear | None:
        total = Linear.of(0)
        for atoms, coefficient in size:
            form = self._integers().form_of(self._atoms[atoms[0]]) if len(atoms) == 1 else Linear.of(1)
            if form is None or len(atoms) > 1 or abs(coefficient) > 2**24:
                return None
            total = total + form.taken(np.array(0)) * coefficient
        return total if total.is_modest else None

    def simplest(self, size: Size) -> Size:
        """One spelling for sizes that are known to be equal."""
        if size not in self._simplest:
            form, (low, high) = self.form_of(size), self.range_of(size)
            known = self._by_form.setdefault(form.key, size) if form and low < high else size
            self._simplest[size] = constant(int(low)) if low == high else known
        return self._simplest[size]

    def range_of(self, size: Size) -> tuple[float, float]:
        if (number := as_a_number(size)) is not None:
            return number, number
        if size not in self._ranges:
            form, (low, high) = self.form_of(size), map(sum, zip(*map(self._range_of_a_term, size)))
            least, most = form.ends if form else (low, high)
            self._ranges[size] = max(low, float(least)), min(high, float(most))
        return self._ranges[size]

    def _range_of_a_term(self, term: Term) -> tuple[float, float]:
        low, high = term[1] * 1.0, term[1] * 1.0
        for atom in term[0]:
            ends = self._integers().range_of(self._atoms[atom])
            corners = [first * second if first and second else 0 for first in (low, high) for second in ends]
            low, high = min(corners), max(corners)
        return (low if low > -(2**50) else -math.inf), (high if high < 2**50 else math.inf)

    def are_equal(self, left: Size, right: Size) -> bool:
        return left == right or self.range_of(minus(left, right)) == (0, 0)

    def is_at_most(self, left: Size, right: Size) -> bool:
        return self.range_of(minus(right, left))[0] >= 0

    def smaller(self, left: Size, right: Size) -> Size:
        if self.is_at_most(left, right) or self.is_at_most(right, left):
            return left if self.is_at_most(left, right) else right
        return self.of(self.apply(aten.minimum.default, self.node_of(left), self.node_of(right)))

    def larger(self, left: Size, right: Size) -> Size:
        if self.is_at_most(left, right) or self.is_at_most(right, left):
            return right if self.is_at_most(left, right) else left
        return self.of(self.apply(aten.maximum.default, self.node_of(left), self.node_of(right)))

    def apply(self, op: Any, *operands: Any, dtype: torch.dtype = torch.int64, **options: Any) -> Node:
        """To scalars."""
        options |= {"dtype": dtype} if op in (aten._to_copy.default, aten.full.default) else {}
        return self._emit(op, operands, options, Meta((), (), 0, dtype))

    def node_of(self, size: Size) -> Node:
        """A scalar of int64."""
        if size not in self._nodes:
            self._nodes[size] = self._new_node(size)
        return self._nodes[size]

    def _new_node(self, size: Size) -> Node:
        if (number := as_a_number(size)) is not None:
            return self.apply(aten.full.default, [], number)
        if len(size) > 1:
            return self.apply(aten.add.Tensor, self.node_of(size[:-1]), self.node_of(size[-1:]))
        (((first, *others), coefficient),) = size
        if others or coefficient != 1:
            rest = self.node_of(((tuple(others), coefficient),))
            return self.apply(aten.mul.Tensor, self.node_of((((first,), 1),)), rest)
        return self._atoms[first]
