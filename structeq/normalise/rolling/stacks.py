"""Variables that the trips of a loop read one each, such as the weights of layers, as the rows of one variable."""

from __future__ import annotations

import dataclasses
from collections.abc import Container, Hashable, Iterable

from structeq.ir.graph import Meta, Variable
from structeq.normalise.nest import Nest
from structeq.normalise.rolling.families import Loop

Stacks = dict[Variable, tuple[Variable, int]]
"""For a variable, its stack and its row. It is the same for both programs."""


def stacks_for(loops: Iterable[Loop], defined: Container[Nest]) -> Stacks:
    """The leaves that are `defined` by a recurrence are no free variables."""
    stacks: Stacks = {}
    for column in (column for loop in loops for family in loop for column in family.columns):
        if not all(own.node.op == "variable" and own.node not in defined for own in column):
            continue
        rows: list[Variable] = [own.node.attr for own in column if own.node.attr not in stacks]
        if (
            len(set(rows)) == len(rows) > 1
            and len(set(map(_what_is_known_of, rows))) == 1
            and not rows[0].meta.is_expanded
        ):
            meta = Meta.contiguous([len(rows), *rows[0].meta.shape], rows[0].meta.dtype)
            stack = dataclasses.replace(rows[0], name=f"{rows[0].name} to {rows[-1].name}", meta=meta, example=None)
            stacks |= {row: (stack, place) for place, row in enumerate(rows)}
    return stacks


def _what_is_known_of(variable: Variable) -> Hashable:
    return (
        variable.kind,
        variable.meta.numel,
        variable.meta.dtype,
        variable.meta.is_expanded,
        variable.bounds,
        variable.infinities,
        variable.holds_nan,
    )
