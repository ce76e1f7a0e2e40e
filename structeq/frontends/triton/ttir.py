"""Triton's IR as records. `parsing.py` makes them from its text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from structeq.errors import CaptureError

BARRIERS = frozenset({"gpu.barrier", "ttg.barrier"})
WRITES = frozenset({"tt.store", "tt.atomic_rmw"})

Attributes = dict[str, Any]
"""Booleans, integers, strings, tuples of integers, and the types that a loop carries. Others are kept as printed."""


class Place(NamedTuple):
    file: str
    line: int
    column: int


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype | None  # of the elements, or of what they point to. None if torch does not have it
    is_pointer: bool = False
    layout: str | None = None  # its name, once the kernel is laid out for a GPU


class Jump(NamedTuple):
    label: str
    arguments: list[str]


@dataclass
class BasicBlock:
    parameters: list[str] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)


Body = dict[str, BasicBlock]
"""By label. The first block is the entry."""


@dataclass
class Op:
    name: str
    results: list[str] = field(default_factory=list)
    operands: list[str] = field(default_factory=list)
    keywords: list[str] = field(default_factory=list)  # bare words, such as `slt` and `allow_reorder`
    attributes: Attributes = field(default_factory=dict)
    types: list[Type] = field(default_factory=list)  # as printed, so the result's is last
    places: list[Place] = field(default_factory=list)  # innermost first
    regions: list[Body] = field(default_factory=list)
    jumps: list[Jump] = field(default_factory=list)

    @property
    def word(self) -> str:
        """What stands before the operands: a predicate, an axis of the grid, or the kind of an atomic."""
        return self.keywords[0] if self.keywords else ""

    @property
    def axis(self) -> int:
        """Of the block."""
        return int(self.attributes.get("axis", 0))

    @property
    def constant(self) -> bool | int | float:
        """What an `arith.constant` has in every lane."""
        number: bool | int | float | None = self.attributes["value"]
        if number is None:
            raise CaptureError("a constant is of a kind that cannot be read")
        return number


class Module(NamedTuple):
    functions: list[Op]
    blocked_layouts: dict[str, Attributes]  # by name

    @property
    def kernel(self) -> Body:
        return next(function for function in self.functions if function.word == "public").regions[0]


def variable_name(value: str) -> str:
    """In the source, where Triton keeps it. A number at the end tells values of one name apart."""
    return re.sub(r"^%|_\d+$", "", value)


def entry_of(region: Body) -> BasicBlock:
    return next(iter(region.values()))


def ops_in(region: Body) -> Iterator[Op]:
    """Each comes before those in its regions."""
    for block in region.values():
        for op in block.ops:
            yield op
            for inner in op.regions:
                yield from ops_in(inner)
