"""One attempt to prove the unmatched results of two normal graphs equal."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch

from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.graph import Variable
from structeq.logic.algebra import OutOfBudget, Poly
from structeq.logic.algebra.comparisons import Domain
from structeq.logic.algebra.ring import ONE, number
from structeq.logic.blocks import INTEGER, Block, Blocks, Ref, blocks_under
from structeq.logic.domains import Domains, intersection
from structeq.logic.infinities import Extended
from structeq.logic.literals import Literals
from structeq.logic.lowering import Lowering, TooManyBlocks
from structeq.logic.polynomials import Polynomials
from structeq.logic.real_ops import RealOps
from structeq.normalise.isomorphism import Matching
from structeq.normalise.nest import IndexUse, Nest, NormalGraph, Region, nests_under
from structeq.runtime.progress import tracked
from structeq.search import shortcuts
from structeq.search.axes import Axes
from structeq.search.fingerprints import Fingerprints, aligned
from structeq.search.lemmas import Lemmas, agree
from structeq.search.sweep import Sweep

Cause = Literal["unequal", "unproved", "budget", "undefined", "index", "assertion", "layout"]


@dataclass
class Open:
    """Something that was not proved. `unequal` means that the samples disagree too."""

    cause: Cause
    results: list[str]
    reference: Nest | None
    production: Nest | None


@dataclass
class Proof:
    proved: list[str] = field(default_factory=list)
    open: list[Open] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)
    partners: dict[Nest, Nest] = field(default_factory=dict)  # production's nodes that equal one of the reference's
    excludes_poles: bool = False


def prove(reference: NormalGraph, production: NormalGraph, matching: Matching, ignore_kinks: bool = False) -> Proof:
    try:
        with np.errstate(all="ignore"):
            prover = _Prover(reference, production, matching, ignore_kinks, smooths_softplus=True)
            proof = prover.run()
            if prover.smoothed_a_softplus and not proof.open:
                exact = _Prover(reference, production, matching, ignore_kinks, smooths_softplus=False).run()
                if not exact.open:
                    return exact
                proof.assumptions.append(shortcuts.SMOOTH_SOFTPLUS)
            return proof
    except TooManyBlocks as error:
        return Proof(open=[Open("layout", list(matching.unmatched), None, error.node)])


class _Prover:
    def __init__(
        self,
        reference: NormalGraph,
        production: NormalGraph,
        matching: Matching,
        ignore_kinks: bool,
        smooths_softplus: bool,
    ) -> None:
        self._production, self._matching = production, matching
        self._reference = reference = dataclasses.replace(
            reference, index_uses=[use for use in reference.index_uses if use.is_certain]
        )
        self._proof, self._domains = Proof(), Domains()
        self._pairs = {name: (reference.results[name], production.results[name]) for name in matching.unmatched}
        graphs = (reference, production)
        conditions = [
            region for graph in graphs for region in (*graph.requirements, *(u.indices for u in graph.index_uses))
        ]
        self._same = functools.partial(_stand_in, matching.partners, {})
        reached = nests_under(region.node for graph in graphs for region in (*graph.results.values(), *conditions))
        self._nodes = [node for node in reached if self._same(node) is node]
        self._axes = Axes(
            self._nodes, self._same, [*self._pairs.values(), *((region, region) for region in conditions)]
        )
        self._numbers = read_numbers(self._nodes)
        self._find_domains()
        self._polynomials = Polynomials(self._domains, ignore_kinks)
        self._lowering = self._new_lowering(self._polynomials, self._domains, smooths_softplus)
        self._blocks = self._lowering.blocks

    @property
    def smoothed_a_softplus(self) -> bool:
        return self._lowering.real_ops.smoothed_a_softplus

    def _new_lowering(self, polynomials: Polynomials, domains: Domains, smooths_softplus: bool = False) -> Lowering:
        real_ops = RealOps(Blocks(polynomials.decide), smooths_softplus)
        return Lowering(real_ops, self._axes, self._same, self._numbers, domains, len(self._nodes))

    def run(self) -> Proof:
        lowering, proof = self._lowering, self._proof
        pieces = {
            name: lowering.regions(*pair) for name, pair in tracked("lowering", self._pairs.items(), len(self._pairs))
        }
        expected, actual = (
            [part[0] for piece in pieces.values() for values in piece for part in values[side]] for side in (0, 1)
        )
        # A matched result needs no proof, but what the reference divides by there is still known not to be zero.
        if any(block.may_be_undefined for block in (*expected, *actual)):
            matched = (lowering.regions(self._reference.results[name]) for name in self._matching.matched)
            expected += [values[0].finite[0] for piece in matched for values in piece]
        given, needed = (self._conditions(lowering, graph) for graph in (self._reference, self._production))

        fingerprints = Fingerprints(self._nodes, blocks_under([*expected, *actual]), self._domains)
        lemmas = Lemmas(self._polynomials, fingerprints)
        forward = (piece for name, piece in pieces.items() if not name.endswith(".grad"))
        values = [part[0] for piece in forward for pair in piece for value in pair for part in value]
        sweep = Sweep(self._blocks, fingerprints, lemmas, values)
        sweep.add_reference(expected, [condition[0] for condition, _, _ in given])
        sweep.add_production([*actual, *(condition[0] for condition, _, _ in needed)])

        sources = _Sources(lowering, sweep, set(self._reference.nodes))
        for condition, cause, node in needed:
            if (
                condition[0] in sweep.doubts
                or condition[0] in sweep.assumed
                or not sweep.holds(sweep.merged(condition))
            ):
                proof.open.append(Open(cause, [], None, node))
        for name, piece in pieces.items():
            failures = (
                self._failure(name, a, b, sweep, fingerprints, sources)
                for first, second in piece
                for a, b in zip(first, second)
            )
            if failure := next(filter(None, failures), None):
                self._add_open(failure)
            else:
                proof.proved.append(name)
        proof.partners = sources.partners()
        proof.assumptions += [Assumption(Topic.CONSTANT, reading) for reading in self._numbers.readings]
        if lowering.real_ops.assumes_no_overflow:
            proof.assumptions.append(Assumption(Topic.OVERFLOW, "int64 arithmetic does not overflow"))
        proof.excludes_poles = sweep.excludes_poles
        if sweep.excludes_poles:
            proof.assumptions.append(
                Assumption(Topic.DOMAIN, "the reference divides by no zero, and takes no logarithm of one")
            )
        if lowering.real_ops.masks.were_used:
            proof.assumptions.append(
                Assumption(Topic.DOMAIN, "scores stay far below 1e30, so a mask that low hides them as -inf does")
            )
        if unknowns := shortcuts.unknowns_in_algebra(self._nodes, set(self._matching.partners.values())):
            results = [(self._pairs[name], [pair[0].finite[0] for pair in piece]) for name, piece in pieces.items()]
            proof.assumptions += shortcuts.about_unknowns(unknowns, self._nodes, lowering, results)
        proof.assumptions += shortcuts.about_rankings(lowering, sweep)
        proof.assumptions += shortcuts.about_zeros(
            lowering, sweep, set(self._production.nodes) - self._matching.partners.keys()
        )
        if self._polynomials.algebra.ignored_a_kink:
            proof.assumptions.append(Assumption(Topic.WAIVER, "no value lies exactly at a kink or a tie"))
        return proof

    def _failure(
        self, name: str, expected: Ref, actual: Ref, sweep: Sweep, fingerprints: Fingerprints, sources: _Sources
    ) -> Open | None:
        pair = sweep.assumed.get(actual[0])
        if pair is None and sweep.are_equal(expected, actual):
            doubt = sweep.doubts.get(actual[0]) or sweep.doubts.get(expected[0])
            return Open("undefined", [name], None, sources.lowered.get(doubt.origin)) if doubt else None
        rank = max((*expected[1], *actual[1], -1)) + 1
        arrays = (aligned(fingerprints[block], args, rank) for block, args in map(sweep.merged, (expected, actual)))
        if pair is None and not agree(*arrays):
            return Open("unequal", [name], *(region.node for region in self._pairs[name]))
        if sweep.open_pairs and (pair or len(self._proof.open) < 20):
            below = set(blocks_under([(pair.new if pair else sweep.merged(actual)[0])]))
            pair = next((candidate for candidate in sweep.open_pairs if candidate.new in below), pair)
        if pair is None:
            return Open("unproved", [name], *(region.node for region in self._pairs[name]))
        return Open(
            "budget" if pair.ran_out else "unproved",
            [name],
            sources.reference.get(pair.old),
            sources.production.get(pair.new),
        )

    def _add_open(self, failure: Open) -> None:
        for earlier in self._proof.open:
            if (earlier.cause, earlier.production) == (failure.cause, failure.production):
                earlier.results += failure.results
                return
        self._proof.open.append(failure)

    # The conditions under which a program runs.

    def _conditions(self, lowering: Lowering, graph: NormalGraph) -> list[tuple[Ref, Cause, Nest]]:
        found: list[tuple[Ref, Cause, Nest]] = []
        for region in graph.requirements:
            found += [(value.finite, "assertion", region.node) for (value,) in lowering.regions(region)]
        for use in {use[:4]: use for use in graph.index_uses}.values():
            found += [(condition, "index", use.indices.node) for condition in _in_range(lowering, use)]
        return [entry for entry in found if entry[0] != lowering.blocks.one]

    def _find_domains(self) -> None:
        """Where the reference needs a condition on one integer input, that input's other values are no concern."""
        for graph in (self._reference, self._production):
            polynomials = Polynomials(Domains())
            lowering = self._new_lowering(polynomials, Domains())
            uses = [use for use in graph.index_uses if _is_discrete(use.indices)]
            simple = NormalGraph({}, [region for region in graph.requirements if _is_discrete(region)], uses)
            for condition, cause, _ in self._conditions(lowering, simple):
                if not (solved := _solve(polynomials, condition[0])):
                    continue
                (variable, box, _, _), allowed = solved[0].attr, solved[1]
                if graph is self._reference:
                    self._domains.restrict(variable, box, allowed)
                    continue
                # `table[ids]` takes negative ids, and `F.embedding` raises on them. That is loud, so it is only noted.
                known = self._domains.of(variable, box)
                wraps = len(known) == 1 and -math.inf < known[0][0] < 0 and known[0][0] == -known[0][1] - 1
                if cause == "index" and wraps and intersection(known, allowed) == [(0, known[0][1])]:
                    self._domains.restrict(variable, box, allowed)
                    note = Assumption(
                        Topic.DOMAIN, f"{variable.name} holds no negative index: production raises on one"
                    )
                    self._proof.assumptions += [note] * (note not in self._proof.assumptions)


def _stand_in(partners: dict[Nest, Nest], leaves: dict[object, Nest], node: Nest) -> Nest:
    return leaves.setdefault(node.attr, node) if node.op == "variable" else partners.get(node, node)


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
    algebra, terms = polynomials.algebra, dict[Block, Poly]()
    algebra.budget = 20_000
    try:
        polynomials.translate([condition], (), terms)
        conditions = set(algebra.conditions_in([terms[condition]]))
        steps = sorted({int(algebra.heads[index].payload[1]) for index, _ in conditions})
        targets = {
            factor[:2]
            for index, args in conditions
            for m in algebra.difference(algebra.heads[index], args)
            for factor in m
        }
        if len(targets) != 1 or any(algebra.heads[index].kind != "gt" for index, _ in conditions):
            return None
        (target,) = targets
        if algebra.heads[target[0]].kind != "leaf" or any(
            len(algebra.heads[i].payload[0].bodies[0]) != 1
            or next(iter(algebra.heads[i].payload[0].bodies[0]))[0][2] != 1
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
    except OutOfBudget:
        return None
    return (leaves[0], allowed) if allowed else None


def read_numbers(nodes: Sequence[Nest]) -> Literals:
    literals = [node.attr[1] for node in nodes if node.op == "const" and isinstance(node.attr[1], float)]
    bases = [
        node.operands[0].node.attr[1] for node in nodes if node.op == "pow" and node.operands[0].node.op == "const"
    ]
    is_double = any(node.dtype == torch.float64 and node.varies for node in nodes)
    return Literals(literals, [int(base) for base in bases if 1 < base < 2**53 and base == int(base)], is_double)


class _Sources:
    """Which node of the normal form each block came from."""

    def __init__(self, lowering: Lowering, sweep: Sweep, in_reference: set[Nest]) -> None:
        self.lowered: dict[Block, Nest] = {}
        self.reference: dict[Block, Nest] = {}
        self.production: dict[Block, Nest] = {}
        self._images: dict[Nest, list[Block]] = {}
        for (node, _), value in lowering.done.items():
            if isinstance(value, Extended) and (block := value.finite[0]) in sweep.image:
                image = sweep.image[block][0]
                for part in (block, *(operand for operand, _ in block.operands if operand.op == "require")):
                    self.lowered.setdefault(part, node)
                (self.reference if node in in_reference else self.production).setdefault(image, node)
                if node not in in_reference:
                    self._images.setdefault(node, []).append(block if block in sweep.assumed else image)

    def partners(self) -> dict[Nest, Nest]:
        found = {}
        for node, images in self._images.items():
            varying = [image for image in images if image.op != "const"]
            if varying and all(image in self.reference for image in varying):
                found[node] = self.reference[varying[0]]
        return found
