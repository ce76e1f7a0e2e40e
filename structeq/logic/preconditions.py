"""The conditions under which a program runs: its assertions hold, and its indices are in range."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.graph import Variable
from structeq.logic.algebra import OutOfBudget, Poly
from structeq.logic.algebra.ring import ONE, Domain, number
from structeq.logic.blocks import INTEGER, Block, Ref, blocks_under
from structeq.logic.budgets import BUDGETS
from structeq.logic.domains import Domains, intersection
from structeq.logic.lowering import Lowering
from structeq.logic.polynomials import Polynomials
from structeq.normalise.nest import IndexUse, Nest, NormalGraph, Region


class Precondition(NamedTuple):
    condition: Ref
    cause: Literal["assertion", "index", "presumption"]
    node: Nest


def preconditions(lowering: Lowering, graph: NormalGraph) -> list[Precondition]:
    found: list[Precondition] = []
    for region in graph.requirements:
        found += [Precondition(value.finite, "assertion", region.node) for (value,) in lowering.regions(region)]
    for use in {use[:4]: use for use in graph.index_uses}.values():
        found += [Precondition(condition, "index", use.indices.node) for condition in _in_range(lowering, use)]
    return [entry for entry in found if entry.condition != lowering.blocks.one]


def presumptions(lowering: Lowering, graph: NormalGraph) -> list[Precondition]:
    """On which the graph is what its program does."""
    pieces = ((value, region) for region in graph.presumptions for (value,) in lowering.regions(region))
    return [Precondition(value.finite, "presumption", region.node) for value, region in pieces]


def find_domains(
    reference: NormalGraph, production: NormalGraph, new_lowering: Callable[[Polynomials, Domains], Lowering]
) -> tuple[Domains, list[Assumption]]:
    """Where the reference needs a condition on one integer input, that input's other values are no concern."""
    domains, assumptions = Domains(), []
    for graph in (reference, production):
        polynomials = Polynomials(Domains())
        uses = [use for use in graph.index_uses if _is_discrete(use.indices)]
        discrete = NormalGraph({}, [region for region in graph.requirements if _is_discrete(region)], uses)
        for condition, cause, _ in preconditions(new_lowering(polynomials, Domains()), discrete):
            if not (solved := _solve(polynomials, condition[0])):
                continue
            (variable, box, _, _), allowed = solved[0].attr, solved[1]
            if graph is reference:
                domains.restrict(variable, box, allowed)
                continue
            # `table[ids]` takes negative ids, and `F.embedding` raises on them. That is loud, so it is only noted.
            known = domains.of(variable, box)
            wraps = len(known) == 1 and -math.inf < known[0][0] < 0 and known[0][0] == -known[0][1] - 1
            if cause == "index" and wraps and intersection(known, allowed) == [(0, known[0][1])]:
                domains.restrict(variable, box, allowed)
                text = f"{variable.name} holds no negative index: production raises on one"
                assumptions.append(Assumption(Topic.DOMAIN, text))
    return domains, list(dict.fromkeys(assumptions))


def _in_range(lowering: Lowering, use: IndexUse) -> list[Ref]:
    blocks, conditions = lowering.blocks, []
    for (value,) in lowering.regions(use.indices):
        index = value.finite
        inside = blocks.and_(
            blocks.greater(index, blocks.number(use.low - 1)), blocks.greater(blocks.number(use.high), index)
        )
        conditions.append(
            inside if use.ignored is None else blocks.or_(inside, blocks.equal(index, blocks.number(use.ignored)))
        )
    return conditions


def _is_discrete(region: Region) -> bool:
    pending, seen = [region.node], set[Nest]()
    while pending:
        node = pending.pop()
        if node.dtype.is_floating_point:
            return False
        pending += [operand.node for operand in node.operands if operand.node not in seen]
        seen.update(operand.node for operand in node.operands)
    return True


def _solve(polynomials: Polynomials, condition: Block) -> tuple[Block, Domain] | None:
    """For a condition on single elements of one integer input: that input's block, and the values that meet it."""
    blocks = blocks_under([condition])
    leaves = [block for block in blocks if block.op == "leaf"]
    if len(leaves) != 1 or leaves[0].kind != INTEGER or not isinstance(leaves[0].attr[0], Variable):
        return None
    if any(block.op == "require" or block.may_be_undefined for block in blocks):
        return None
    try:
        with polynomials.algebra.within(BUDGETS.decision):
            allowed = _values_that_meet(polynomials, condition)
    except OutOfBudget:
        return None
    return (leaves[0], allowed) if allowed else None


def _values_that_meet(polynomials: Polynomials, condition: Block) -> Domain | None:
    algebra, terms = polynomials.algebra, dict[Block, Poly]()
    polynomials.translate([condition], (), terms)
    conditions = set(algebra.conditions_in([terms[condition]]))
    steps = sorted({int(algebra.heads[index].payload[1]) for index, _ in conditions})
    targets = {
        factor[:2] for index, args in conditions for m in algebra.difference(algebra.heads[index], args) for factor in m
    }
    if len(targets) != 1 or any(algebra.heads[index].kind != "gt" for index, _ in conditions):
        return None
    (target,) = targets
    if algebra.heads[target[0]].kind != "leaf" or any(
        len(algebra.heads[i].payload[0].bodies[0]) != 1 or next(iter(algebra.heads[i].payload[0].bodies[0]))[0][2] != 1
        for i, _ in conditions
    ):
        return None
    if any(algebra.heads[index].kind != "gt" for monomial in terms[condition] for index, _, _ in monomial):
        return None
    allowed: list[tuple[float, float]] = []
    for low, high in zip([-math.inf, *(step + 1 for step in steps)], [*steps, math.inf]):
        if algebra.substitute(terms[condition], target, number(int(high if high < math.inf else low))) == ONE:
            is_adjacent = bool(allowed) and allowed[-1][1] + 1 == low
            allowed.append((allowed.pop()[0] if is_adjacent else low, high))
    return allowed
