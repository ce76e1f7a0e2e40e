"""Running the prover with the search as its guide, and saying where a failed proof got stuck."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from structeq.logic.blocks import Block, Ref, blocks_under
from structeq.logic.budgets import BUDGETS
from structeq.logic.domains import Domains
from structeq.logic.infinities import Extended
from structeq.logic.lemmas import Lemmas
from structeq.logic.lowering import Lowering, TooManyBlocks
from structeq.logic.prover import Open, Proof, Prover
from structeq.logic.shortcuts import SMOOTH_SOFTPLUS
from structeq.logic.sweep import Sweep
from structeq.normalise.isomorphism import Matching
from structeq.normalise.nest import Nest, NormalGraph, Region
from structeq.search.axes import Axes
from structeq.search.candidates import look_equal
from structeq.search.fingerprints import Fingerprints, calibrated
from structeq.search.merges import Merges
from structeq.search.positions import Positions, first_choice, second_choice

_MAX_BLOCKS_SAMPLED_AHEAD = 3000  # to see at which positions the results look equal, before any lemma is tried
_MAX_TRACED_BACK = 20  # distinct open pairs that results are traced back to


def prove(reference: NormalGraph, production: NormalGraph, matching: Matching, ignore_kinks: bool = False) -> Proof:
    def attempt(smooths_softplus: bool) -> Proof:
        def guided_by(guide: _Guide) -> Proof:
            return Prover(reference, production, matching, guide, ignore_kinks, smooths_softplus).run()

        proof = guided_by(guide := _Guide(reference, production))
        if proof.open and not proof.is_disputed and (positions := guide.better_positions()):
            second = guided_by(_Guide(reference, production, positions))
            return second if second.is_disputed or len(second.proved) > len(proof.proved) else proof
        return proof

    try:
        with np.errstate(all="ignore"):
            proof = attempt(smooths_softplus=True)
            if SMOOTH_SOFTPLUS not in proof.assumptions or proof.open:
                return proof
            exact = attempt(smooths_softplus=False)
            return proof if exact.open and not exact.is_disputed else exact
    except TooManyBlocks as error:
        return Proof(
            open=[Open("layout", list(matching.unmatched), None, error.node, error.budget)], has_an_open_step=True
        )


class _Guide:
    def __init__(self, reference: NormalGraph, production: NormalGraph, positions: Positions | None = None) -> None:
        self._reference, self._production, self._positions = reference, production, positions
        self._open_pieces: list[tuple[Ref, Ref]] = []
        self._explained: set[Nest | None] = set()
        self._sources = functools.cache(lambda sweep: _Sources(self._lowering, sweep, set(reference.nodes)))

    def cutter(
        self, nodes: Sequence[Nest], same: Callable[[Nest], Nest], pairs: Sequence[tuple[Region, Region]]
    ) -> Axes:
        self._nodes = nodes
        axes = Axes(nodes, same, pairs)
        for region in self._production.carried:
            if axes.cut_of_result(region).count > BUDGETS.pieces_in_lockstep.amount:
                raise TooManyBlocks(region.node, BUDGETS.pieces_in_lockstep)
        return axes

    def strategy(
        self, lowering: Lowering, lemmas: Lemmas, domains: Domains, results: list[Block], pairs: list[tuple[Ref, Ref]]
    ) -> Merges:
        self._lowering: Lowering = lowering
        self._blocks, self._domains = blocks_under(results), domains
        self._fingerprints = calibrated(
            self._nodes, self._blocks, domains, self._positions or first_choice(self._blocks)
        )
        if self._positions is None and len(self._blocks) <= _MAX_BLOCKS_SAMPLED_AHEAD:
            self._open_pieces = [pair for pair in pairs if not look_equal(self._fingerprints, *pair)]
            if better := self._better_samples():
                self._positions, self._fingerprints = better
            self._open_pieces = []
        self._merges = Merges(lowering.blocks, lemmas, self._fingerprints, lowering.most_pieces, len(self._blocks))
        return self._merges

    def better_positions(self) -> Positions | None:
        """Others, at which the results that were not proved look equal."""
        if self._positions is not None:  # they are in use, and what is open may need the representatives
            return first_choice(self._blocks)
        better = self._better_samples()
        return better and better[0]

    def _better_samples(self) -> tuple[Positions, Fingerprints] | None:
        if not self._open_pieces or (positions := second_choice(self._blocks)) is None:
            return None
        fingerprints = calibrated(self._nodes, self._blocks, self._domains, positions)
        return (positions, fingerprints) if all(look_equal(fingerprints, *pair) for pair in self._open_pieces) else None

    def partners(self, sweep: Sweep) -> dict[Nest, Nest]:
        return self._sources(sweep).partners()

    def explain(self, sweep: Sweep, name: str, expected: Ref, actual: Ref, are_equal: bool) -> Open:
        if are_equal:
            failure = sweep.failures.get(actual[0]) or sweep.failures[expected[0]]
            return Open("undefined", [name], None, self._sources(sweep).lowered.get(failure.origin))
        self._open_pieces.append((expected, actual))
        found = self._first_unproved(sweep, name, expected, actual)
        self._explained.add(found.production)
        return found

    def _first_unproved(self, sweep: Sweep, name: str, expected: Ref, actual: Ref) -> Open:
        ends = self._reference.results[name].node, self._production.results[name].node
        pair, open_pairs = sweep.assumed.get(actual[0]), self._merges.open_pairs
        merged = sweep.merged(expected), sweep.merged(actual)
        if pair is None and not look_equal(self._fingerprints, *merged):
            return Open("unequal", [name], *ends)
        if open_pairs and (pair or len(self._explained) < _MAX_TRACED_BACK):
            below = set(blocks_under([pair.new if pair else merged[1][0]]))
            pair = next((candidate for candidate in open_pairs if candidate.new in below), pair)
        if pair is None:
            allowances = self._merges.allowances
            return Open("unproved", [name], *ends, allowances.waste if allowances.is_spent else None)
        sources = self._sources(sweep)
        return Open(
            "unproved", [name], sources.reference.get(pair.old[0]), sources.production.get(pair.new), pair.ran_out
        )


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
