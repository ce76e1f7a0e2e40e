"""The normal form.

Each node is a loop nest that fills a flat buffer in row-major order, reading its operands' buffers at strided
addresses. Views, broadcasting and layout are therefore labels on edges, not nodes.

| op | meaning |
| --- | --- |
| `variable`, `table`, `const`, `blank` | leaves; `blank` is uninitialised memory |
| `iota` | the leaf whose value at each address is that address |
| `add`, `mul`, `exp`, `where`, `gt`, ... | see `ir/primitives.py`; a narrower operand is widened exactly |
| `cast` | a conversion that may lose something |
| `shift` | an amount that its users add and subtract again, such as the maximum in a softmax |
| `fn` | an elementwise ATen op with no rule |
| `sum`, `contract`, `max`, `any`, `prod`, `logsumexp` | reductions over the `inner` loops; `contract` sums a product |
| `row` | a function of a whole row, such as its sorting order, at the position that the second operand gives |
| `overlay` | operands written into boxes of the buffer, later ones on top |
| `call` | one result of an op with no rule, on whole tensors |
"""

from __future__ import annotations

import enum
import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from structeq.index.overlaps import Overlaps
from structeq.index.strided import Box
from structeq.ir.graph import Meta, Node, contiguous_strides
from structeq.ir.primitives import names_where

MOVES = frozenset({"copy", "overlay"})
"""Ops that only put elements in other places."""

PASSING = MOVES | {"cast"}
"""Ops whose elements are their operands', but for rounding."""

REDUCTIONS = frozenset({"sum", "contract", "max", "any", "prod", "logsumexp"})
COMMUTATIVE = names_where(lambda primitive: primitive.commutes) | {"contract"}


class Access(NamedTuple):
    """An edge. It has one stride for each loop of the reader: `sizes`, then `inner`, or an overlay's box."""

    node: Nest
    offset: int
    strides: tuple[int, ...]


_serials = itertools.count()


class Nest:
    __slots__ = (
        "_overlaps",
        "attr",
        "dtype",
        "inner",
        "label",
        "op",
        "operands",
        "origins",
        "serial",
        "sizes",
        "varies",
    )

    def __init__(
        self,
        op: str,
        attr: Any,
        dtype: torch.dtype,
        sizes: tuple[int, ...],
        inner: tuple[int, ...],
        operands: tuple[Access, ...],
        label: int,
    ) -> None:
        self.op, self.attr, self.dtype, self.sizes, self.inner, self.operands = op, attr, dtype, sizes, inner, operands
        self.label = label  # a hash of the whole computation, equal for equal nodes of both programs
        self.serial = next(_serials)
        self.varies: bool = op in ("variable", "blank", "call") or any(operand.node.varies for operand in operands)
        self.origins: list[Node] = []
        self._overlaps: Overlaps | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def box(self) -> Box:
        return Box(0, self.sizes, contiguous_strides(self.sizes))

    def reads(self, position: int) -> Box:
        """The addresses that the node reads from one operand."""
        operand = self.operands[position]
        if self.op == "call":
            return operand.node.box
        loops = self.attr[position].sizes if self.op == "overlay" else self.sizes + self.inner
        return Box(operand.offset, loops, operand.strides)

    def writes_near(self, box: Box) -> Iterator[tuple[Box, Access]]:
        """Of an op in `MOVES`: the boxes that may meet this one, each with what is written there, the topmost first."""
        top = len(self.operands) - 1
        yield self.box if self.op == "copy" else self.attr[top], self.operands[top]
        if top:  # most overlays are only written over, and are not worth an index
            self._overlaps = self._overlaps or Overlaps(self.attr[:top])
            yield from ((self.attr[below], self.operands[below]) for below in reversed(self._overlaps.near(box)))

    def __repr__(self) -> str:
        return f"<{self.op} {list(self.sizes)}>"


class Placeholder(NamedTuple):
    """Where an operand goes in the arguments of a `call` or an `fn`."""

    position: int
    meta: Meta


class Literal(NamedTuple):
    """A Python number as an argument. Unlike the number, it tells `1` from `1.0` and `True`, and `0.0` from `-0.0`."""

    text: str
    value: Any


class Uninterpreted(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    result: tuple[int, ...] = ()  # the path to this tensor among the results


class Region(NamedTuple):
    """Some of a node's elements, in an order."""

    node: Nest
    box: Box


class IndexUse(NamedTuple):
    """The program raises unless these integers lie in `[low, high)`, or equal `ignored`."""

    indices: Region
    low: int
    high: int
    ignored: int | None
    origin: Node
    paths: tuple[frozenset[int | None], int] | None = None  # those that it is on, of how many; None for all

    @property
    def is_certain(self) -> bool:
        """Whether it happens on every path through the program's branches."""
        return self.paths is None


class Recurrence(NamedTuple):
    """A tensor that a loop carries. Each trip begins with what the one before it left, or else with `initial`.

    Two `variable` leaves stand for it, and nests that have a loop over the trips read them.
    """

    shape: tuple[int, int, int]  # the trips of the loops around it, its own trips, and its elements
    before: Nest  # its value before each trip
    final: Nest
    initial: Region
    after: Region  # its value after each trip
    runs_backwards: bool = False  # the last of the trips comes first


class HowOften(enum.Enum):
    """How often a program that does without an op has the op's second spelling in its place."""

    SOMETIMES = enum.auto()
    USUALLY = enum.auto()


@dataclass
class NormalGraph:
    results: dict[str, Region]
    requirements: list[Region] = field(default_factory=list)
    index_uses: list[IndexUse] = field(default_factory=list)
    unsigned_divisors: dict[int, Node] = field(default_factory=dict)  # by label: a zero there has lost its sign
    written_by_hand: set[HowOften] = field(default_factory=set)  # of its ops that have a second spelling
    auxiliary: frozenset[str] = frozenset()  # results that only serve a proof, and do not narrow the domain
    recurrences: list[Recurrence] = field(default_factory=list)  # no graph that has one is proved
    carried: list[Region] = field(default_factory=list)  # by loops in lockstep: each must equal the other program's
    steps: list[tuple[Region, Region]] = field(default_factory=list)  # of inductions: each pair must be equal
    presumptions: list[Region] = field(default_factory=list)  # of capture's: each must be true
    ignored_overflow: bool = False  # in an assertion about offsets

    @functools.cached_property
    def nodes(self) -> list[Nest]:
        return nests_under(region.node for region in self.roots)

    @property
    def roots(self) -> list[Region]:
        return [*self.results.values(), *self.conditions, *self.carried]

    @property
    def conditions(self) -> list[Region]:
        return [*self.requirements, *(use.indices for use in self.index_uses), *self.presumptions]


def nests_under(roots: Iterable[Nest], stop: Callable[[Nest], bool] | None = None) -> list[Nest]:
    """The roots and all that they read, operands first. `stop` marks nodes not to look behind."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if stop is not None and stop(node):
            continue
        for operand in node.operands:
            if operand.node not in seen:
                seen.add(operand.node)
                pending.append(operand.node)
    return sorted(seen, key=operator.attrgetter("serial"))
