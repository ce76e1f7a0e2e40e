"""Truncations, comparisons and rankings of values that only one of the programs has rounded.

There the smallest error becomes another index or another choice, which a proof over the reals does not see.
"""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

from structeq.diagnose.numerics.exactness import Exactness, whole_numbers_in
from structeq.diagnose.numerics.places import dtype_name, site_of
from structeq.diagnose.numerics.stretches import Stretches, operands_of
from structeq.ir.findings import Imprecision
from structeq.ir.primitives import TRUNCATIONS, names_where
from structeq.normalise.nest import Nest

SEVERITY = 2

_DIVIDING = frozenset({"floordiv", "truncdiv"})
_COMPARING = frozenset({"gt", "ge", "eq"})
_CHOOSING = _COMPARING | {"row", "max", "maximum", "minimum", "sign"}
_SATURATING = names_where(lambda primitive: primitive.is_monotonic)  # in floats, each gives some neighbours one result
_MAX_CHAIN = 16


def is_truncation(node: Nest) -> bool:
    reads_floats = bool(node.operands) and node.operands[0].node.dtype.is_floating_point
    if node.op in _DIVIDING:
        return node.dtype.is_floating_point
    return reads_floats and (node.op in TRUNCATIONS or (node.op == "cast" and not node.dtype.is_floating_point))


def rounded_truncations(
    suspects: Sequence[Nest], stretches: Stretches, exactness: Exactness
) -> Iterator[tuple[Nest, Nest]]:
    """Each truncation whose argument is rounded where the other program's is not, and the node that rounds."""

    def rounding(node: Nest) -> Nest | None:
        found = exactness.first_rounding(node.operands[0].node)
        return found or (node if node.op in _DIVIDING and exactness.magnitude(node) is None else None)

    def does_likewise(theirs: Nest) -> bool:
        is_a_remainder = theirs.op in ("remainder", "fmod") and theirs.dtype.is_floating_point
        return (is_truncation(theirs) or is_a_remainder) and rounding(theirs) is not None

    for node in suspects:
        if node.varies and is_truncation(node) and (cause := rounding(node)):
            theirs = [*stretches.around(node), *stretches.readers_of(node.operands[0].node)]
            if not any(map(does_likewise, theirs)):
                yield node, cause


def truncations(suspects: Sequence[Nest], stretches: Stretches, exactness: Exactness) -> Iterator[Imprecision]:
    for node, cause in rounded_truncations(suspects, stretches, exactness):
        if exactness.loses_integers(cause):
            problem = f"integers pass through {dtype_name(cause.dtype)}, which cannot hold them all"
        else:
            problem = f"arithmetic in {dtype_name(cause.dtype)} feeds a truncation, which its rounding can move by one"
        yield from _entry(cause if site_of(cause) else node, problem, stretches.around(node), "is exact there")


def integer_comparisons(suspects: Sequence[Nest], stretches: Stretches, exactness: Exactness) -> Iterator[Imprecision]:
    """Large integers that are compared with each other, or ranked, as floats."""

    def loss(node: Nest) -> Nest | None:
        compared = operands_of(node)[: 1 if node.op == "row" else 2] if node.op in (*_COMPARING, "row") else []
        losses = filter(exactness.loses_integers, filter(None, map(exactness.first_rounding, compared)))
        worst = min(losses, key=lambda cause: whole_numbers_in(cause.dtype), default=None)
        # Beside a small number, a large one stays large.
        matters = worst and all((exactness.magnitude(side) or 0) > whole_numbers_in(worst.dtype) for side in compared)
        return worst if matters else None

    for node in suspects:
        if node.varies and (cause := loss(node)) and not any(map(loss, stretch := stretches.around(node))):
            problem = f"integers are compared in {dtype_name(cause.dtype)}, which cannot hold them all"
            yield from _entry(cause, problem, stretch, "is exact there")


def saturated_choices(suspects: Sequence[Nest], stretches: Stretches) -> Iterator[Imprecision]:
    for node in suspects:
        is_ranking = node.op == "row"
        if not node.varies or not (is_ranking or node.op in _COMPARING) or not (own := _rising_steps(node)):
            continue
        arguments = [operand for operand in operands_of(node) if operand.varies]
        if any(reader.op in _CHOOSING for argument in arguments for reader in stretches.readers_of(argument)):
            continue
        stretch = stretches.around(node)
        theirs = [step for other in stretch if other.op in _CHOOSING for step in _rising_steps(other)]
        surplus = collections.Counter(step.op for step in own) - collections.Counter(step.op for step in theirs)
        saturating = [step for step in own if step.op in surplus and step.op in _SATURATING]
        causes = saturating or [step for step in own if is_ranking and step.op in surplus and len(own) > len(theirs)]
        if causes and (origin := next((origin for origin in causes[0].origins if origin.site.stack), None)):
            # A function that serves nothing else is what to take out. Otherwise the choice should read another value.
            is_private = all(len(set(stretches.own.users[argument])) == 1 for argument in arguments)
            is_private = is_private and stretches.own.results.isdisjoint(arguments)
            verb, name = "ranks" if is_ranking else "compares", origin.name.strip("_")
            problem = f"production {verb} the results of {name}, which rounds different values into ties"
            yield from _entry(causes[0] if is_private else node, problem, stretch, f"{verb} without it")


def _rising_steps(choice: Nest) -> list[Nest]:
    """The functions of one tensor that lead to the choice and can merge values, last first. Scalings are not listed."""
    steps = []
    for node in operands_of(choice)[: 1 if choice.op == "row" else 2]:
        for _ in range(_MAX_CHAIN):
            moving = [operand for operand in operands_of(node) if operand.varies and operand.numel >= node.numel]
            is_narrowing = node.op == "cast" and node.dtype.itemsize == 2
            if len(moving) != 1 or not node.dtype.is_floating_point:
                break
            if node.op in _SATURATING or node.op == "add" or is_narrowing:
                steps.append(node)
            elif node.op not in ("cast", "copy", "mul", "div", "neg"):
                break
            node = moving[0]
    return steps


def _entry(node: Nest, problem: str, stretch: Sequence[Nest], instead: str) -> Iterator[Imprecision]:
    if site := site_of(node):
        theirs = next(filter(None, map(site_of, stretch)), None)
        yield Imprecision("rounding", site, problem, theirs, instead, SEVERITY)
