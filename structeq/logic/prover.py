"""One attempt to prove the unmatched results of two normal graphs equal."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

import torch

from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.findings import Check
from structeq.logic import shortcuts
from structeq.logic.blocks import Block, Blocks, Ref
from structeq.logic.budgets import Budget
from structeq.logic.cuts import Cutter
from structeq.logic.domains import Domains
from structeq.logic.infinities import Extended
from structeq.logic.lemmas import Lemmas, Simplifier
from structeq.logic.literals import Literals
from structeq.logic.lowering import Lowering
from structeq.logic.polynomials import Polynomials
from structeq.logic.preconditions import find_domains, preconditions, presumptions
from structeq.logic.real_ops import RealOps
from structeq.logic.second_opinion import SecondOpinion
from structeq.logic.second_opinion.origins import node_of
from structeq.logic.sweep import Strategy, Sweep
from structeq.normalise.isomorphism import Matching
from structeq.normalise.nest import Nest, NormalGraph, Region, nests_under
from structeq.runtime.progress import tracked

Cause = Literal["unequal", "unproved", "undefined", "index", "assertion", "presumption", "layout", "loop", "disputed"]
Pieces = dict[str, list[list[Extended]]]  # for each result and each box of it, both programs' values


@dataclass
class Open:
    """Something that was not proved. `unequal` means that the samples disagree too.

    `disputed` means that the algebra proved a lemma which the second opinion refuted.
    """

    cause: Cause
    results: list[str]
    reference: Nest | None
    production: Nest | None
    ran_out: Budget | None = None


@dataclass
class Proof:
    proved: list[str] = field(default_factory=list)
    open: list[Open] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)
    partners: dict[Nest, Nest] = field(default_factory=dict)  # production's nodes that equal one of the reference's
    excludes_poles: bool = False
    has_an_open_step: bool = False  # of an induction, so the graphs need not say what the programs do
    lemmas: Mapping[Check, int] = field(default_factory=dict)  # how many

    @property
    def is_disputed(self) -> bool:
        return any(entry.cause == "disputed" for entry in self.open)


class Guide(Protocol):
    """All that the prover asks of the search. No answer can make a proof wrong."""

    def cutter(
        self, nodes: Sequence[Nest], same: Callable[[Nest], Nest], pairs: Sequence[tuple[Region, Region]]
    ) -> Cutter: ...

    def strategy(
        self, lowering: Lowering, lemmas: Lemmas, domains: Domains, results: list[Block], pairs: list[tuple[Ref, Ref]]
    ) -> Strategy:
        """`pairs` are what is to be shown equal."""

    def explain(self, sweep: Sweep, name: str, expected: Ref, actual: Ref, are_equal: bool) -> Open:
        """Why a piece of a result is not proved. If the two are equal, then one may be undefined."""

    def partners(self, sweep: Sweep) -> dict[Nest, Nest]: ...


class Prover:
    def __init__(
        self,
        reference: NormalGraph,
        production: NormalGraph,
        matching: Matching,
        guide: Guide,
        ignore_kinks: bool,
        smooths_softplus: bool,
    ) -> None:
        """Raises `TooManyBlocks`, as `run` does."""
        self._production, self._matching, self._guide = production, matching, guide
        self._reference = reference = dataclasses.replace(
            reference, index_uses=[use for use in reference.index_uses if use.is_certain]
        )
        self._pairs = {name: (reference.results[name], production.results[name]) for name in matching.unmatched}
        graphs = (reference, production)
        assert not any(graph.recurrences for graph in graphs), "nothing is known of what its loops carry"
        self._inductions = [
            *zip(reference.carried, production.carried, strict=True),
            *reference.steps,
            *production.steps,
        ]
        conditions = [*reference.conditions, *production.conditions]
        self._same = functools.partial(stand_in, matching.partners, {})
        roots = itertools.chain(conditions, *self._inductions, *(graph.results.values() for graph in graphs))
        reached = nests_under(region.node for region in roots)
        self._nodes = [node for node in reached if self._same(node) is node]
        compared = [*self._pairs.values(), *self._inductions, *((region, region) for region in conditions)]
        self._cutter = guide.cutter(self._nodes, self._same, compared)
        self._literals = read_literals(self._nodes)
        self._second_opinion, self._lowerings = SecondOpinion(), list[Lowering]()
        self._domains, self._about_domains = find_domains(reference, production, self._new_lowering)
        self._polynomials = Polynomials(self._domains, ignore_kinks)
        self._lowering = self._new_lowering(self._polynomials, self._domains, smooths_softplus)

    def _new_lowering(self, polynomials: Polynomials, domains: Domains, smooths_softplus: bool = False) -> Lowering:
        real_ops = RealOps(Blocks(Simplifier(polynomials, self._second_opinion)), smooths_softplus)
        self._lowerings.append(Lowering(real_ops, self._cutter, self._same, self._literals, domains, len(self._nodes)))
        return self._lowerings[-1]

    def run(self) -> Proof:
        lowering, proof = self._lowering, Proof()
        pieces = {
            name: lowering.regions(*pair) for name, pair in tracked("lowering", self._pairs.items(), len(self._pairs))
        }
        # An auxiliary result is no output of the reference's, so a NaN there puts no input outside the domain.
        auxiliary = self._reference.auxiliary
        own = {name: piece for name, piece in pieces.items() if name not in auxiliary}
        expected, actual = (
            [part[0] for piece in own.values() for values in piece for part in values[side]] for side in (0, 1)
        )
        actual += [
            part[0] for name in pieces if name in auxiliary for pair in pieces[name] for value in pair for part in value
        ]
        inductions = [lowering.regions(*pair) for pair in self._inductions]
        in_lockstep, steps = inductions[: len(self._reference.carried)], inductions[len(self._reference.carried) :]
        carried = [pair[0].finite[0] for piece in in_lockstep for pair in piece]
        actual += [value.finite[0] for piece in in_lockstep for pair in piece for value in pair]
        # A matched result needs no proof, but what the reference divides by there is still known not to be zero.
        if auxiliary or any(block.may_be_undefined for block in (*expected, *actual)):
            names = (name for name in self._matching.matched if name not in auxiliary)
            matched = (lowering.regions(self._reference.results[name]) for name in names)
            expected += [values[0].finite[0] for piece in matched for values in piece]
        given, needed = (preconditions(lowering, graph) for graph in (self._reference, self._production))
        needed += presumptions(lowering, self._reference) + presumptions(lowering, self._production)

        lemmas = Lemmas(self._polynomials, self._second_opinion)
        goals = [(first.finite, second.finite) for piece in (*pieces.values(), *in_lockstep) for first, second in piece]
        strategy = self._guide.strategy(lowering, lemmas, self._domains, [*expected, *actual], goals)
        forward = (piece for name, piece in own.items() if not name.endswith(".grad"))
        values = [part[0] for piece in forward for pair in piece for value in pair for part in value]
        values += [value.finite[0] for piece in self._forward_among(inductions) for pair in piece for value in pair]
        sweep = Sweep(lowering.blocks, lemmas, strategy, values)
        sweep.add_reference(expected, [condition[0] for condition, _, _ in given], carried)
        sweep.add_production([*actual, *(condition[0] for condition, _, _ in needed)])
        sweep.add_steps([value.finite[0] for piece in steps for pair in piece for value in pair])

        unproved = (pair for pair, piece in zip(self._inductions, inductions) if not self._carry_alike(piece, sweep))
        open_step = next((own.node for _, own in unproved), None)
        for condition, cause, node in needed:
            is_in_doubt = condition[0] in sweep.failures or condition[0] in sweep.assumed
            if is_in_doubt or not sweep.holds(sweep.merged(condition)):
                proof.open.append(Open(cause, [], None, node))
        for name, piece in pieces.items():
            if (failure := next(self._failures(name, piece, sweep), None)) is None:
                proof.proved.append(name)
            else:
                _add_open(proof, failure)
        if open_step is not None:
            proof.proved, proof.has_an_open_step = [], True
            proof.open.append(Open("loop", list(self._production.results), None, open_step))
        proof.partners, proof.excludes_poles = self._guide.partners(sweep), sweep.excludes_poles
        proof.assumptions = [*self._about_domains, *self._assumptions(sweep, pieces)]
        proof.lemmas = self._second_opinion.counts
        if (claim := self._second_opinion.disputed) is not None:
            proof.proved = []
            proof.open.append(Open("disputed", list(pieces), None, node_of(claim, self._lowerings, sweep.image)))
        return proof

    def _forward_among(self, inductions: list[list[list[Extended]]]) -> list[list[list[Extended]]]:
        origins = (own.node.origins for _, own in self._inductions)
        return [piece for piece, own in zip(inductions, origins) if not own or own[0].site.phase != "backward"]

    def _carry_alike(self, piece: list[list[Extended]], sweep: Sweep) -> bool:
        """The leaves of a recurrence are read as ordinary numbers, so both sides must be that too."""
        for value in (value for pair in piece for value in pair):
            block = value.finite[0]
            if not self._lowering.real_ops.infinities.is_finite(value) or block.may_be_nan:
                return False
            if block in sweep.assumed or block in sweep.failures:
                return False
        return all(sweep.are_equal(expected.finite, actual.finite) for expected, actual in piece)

    def _failures(self, name: str, piece: list[list[Extended]], sweep: Sweep) -> Iterator[Open]:
        if name in self._reference.auxiliary and any(pole.attr == "nonzero" for pole in sweep.passed_poles):
            yield Open("undefined", [name], None, None)  # equal numbers may be zeros of other signs, which would show
        for first, second in piece:
            for expected, actual in zip(first, second):
                is_in_doubt = actual[0] in sweep.assumed or expected[0] in sweep.assumed
                are_equal = not is_in_doubt and sweep.are_equal(expected, actual)
                if not are_equal or actual[0] in sweep.failures or expected[0] in sweep.failures:
                    yield self._guide.explain(sweep, name, expected, actual, are_equal)

    def _assumptions(self, sweep: Sweep, pieces: Pieces) -> Iterator[Assumption]:
        lowering, partners = self._lowering, self._matching.partners
        for reading in self._literals.readings:
            yield Assumption(Topic.CONSTANT, reading)
        if lowering.real_ops.assumes_no_overflow:
            yield Assumption(Topic.OVERFLOW, "int64 arithmetic does not overflow")
        if sweep.excludes_poles:
            yield Assumption(Topic.DOMAIN, "the reference divides by no zero, and takes no logarithm of one")
        if lowering.real_ops.masks.were_used:
            yield Assumption(Topic.DOMAIN, "scores stay far below 1e30, so a mask that low hides them as -inf does")
        if unknowns := shortcuts.unknowns_in_algebra(self._nodes, set(partners.values())):
            results = [
                (self._pairs[name], [pair[0].finite[0] for pair in piece if name not in self._reference.auxiliary])
                for name, piece in pieces.items()
            ]
            yield from shortcuts.about_unknowns(unknowns, self._nodes, lowering, results)
        yield from shortcuts.about_rankings(lowering, sweep)
        yield from shortcuts.about_zeros(lowering, sweep, set(self._production.nodes) - partners.keys())
        if self._polynomials.algebra.ignored_a_kink:
            yield Assumption(Topic.WAIVER, "no value lies exactly at a kink or a tie")
        if lowering.real_ops.smoothed_a_softplus:
            yield shortcuts.SMOOTH_SOFTPLUS


def _add_open(proof: Proof, failure: Open) -> None:
    for earlier in proof.open:
        if (earlier.cause, earlier.production) == (failure.cause, failure.production):
            earlier.results += failure.results
            return
    proof.open.append(failure)


def stand_in(partners: dict[Nest, Nest], leaves: dict[object, Nest], node: Nest) -> Nest:
    return leaves.setdefault(node.attr, node) if node.op == "variable" else partners.get(node, node)


def read_literals(nodes: Sequence[Nest]) -> Literals:
    literals = [node.attr[1] for node in nodes if node.op == "const" and isinstance(node.attr[1], float)]
    bases = [
        node.operands[0].node.attr[1] for node in nodes if node.op == "pow" and node.operands[0].node.op == "const"
    ]
    is_double = any(node.dtype == torch.float64 and node.varies for node in nodes)
    return Literals(literals, [int(base) for base in bases if 1 < base < 2**53 and base == int(base)], is_double)
