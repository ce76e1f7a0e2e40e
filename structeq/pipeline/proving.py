"""Trying to show one case equivalent: by isomorphism, then by algebra, in each form of the graphs that may help."""

from __future__ import annotations

import collections
from collections.abc import Callable, Container, Iterator, Mapping
from dataclasses import dataclass, field

from structeq.ir.assumptions import Assumption
from structeq.ir.findings import Case, Obstacle, Status
from structeq.ir.graph import Graph, Node
from structeq.ir.scans import scans_in, unrolled_length
from structeq.logic.prover import Open, Proof
from structeq.normalise import Constants, NormalGraph, normalise
from structeq.normalise.builder import Builder, Spelling
from structeq.normalise.fixed_indices import count_fixed_indices
from structeq.normalise.isomorphism import Matching, match
from structeq.normalise.nest import HowOften, Nest
from structeq.normalise.precomputing import with_tables_by_value
from structeq.normalise.routing import assigns_slots
from structeq.normalise.unpacking import packs_tensors
from structeq.options import Level, Options
from structeq.pipeline.loop_forms import Side, Sides, as_computed, in_lockstep, unrolled_case, without_loops
from structeq.search import prove

_MAX_NODES_IF_WRONG = 150  # of a production that is refuted, where algebra only helps to find the line
_MAX_NODES_TO_RETRY = 2000  # of production, for a proof to be tried again in another form
_MAX_NODES_IF_NOTHING_IS_PROVED = 20_000
_MAX_NODES_TO_UNROLL = 100_000
_MAX_NODES_TO_UNROLL_AGAIN = 4000  # where the loops had a form that was not proved


@dataclass
class Support:
    """The proofs that hints led to, and what the lemmas among them take on trust."""

    proofs: list[Attempt] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)
    assumes_a_lemma: bool = False

    def add(self, other: Support) -> None:
        self.proofs = list(dict.fromkeys([*self.proofs, *other.proofs]))
        self.assumptions = list(dict.fromkeys([*self.assumptions, *other.assumptions]))
        self.assumes_a_lemma |= other.assumes_a_lemma


@dataclass(eq=False)
class Attempt:
    case: Case
    reference: NormalGraph
    production: NormalGraph
    matching: Matching
    constants: Constants
    proof: Proof | None = None
    support: Support | None = None  # where hints gave the proof. The first in it is that of the whole programs
    with_hints: Attempt | None = None  # where they gave none: how far they led
    hint_obstacles: list[Obstacle] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # about hints that are not used
    sides: Sides | None = None  # where the graphs are what induction made of two with loops
    keeps_ops: bool = True  # no loop has given way to a closed form

    @property
    def level(self) -> Level | None:
        if self.matching.is_complete and self.keeps_ops:
            return "structural"
        return "algebraic" if self.support or (self.proof is not None and not self.proof.open) else None

    @property
    def is_disputed(self) -> bool:
        return self.proof is not None and self.proof.is_disputed

    @property
    def proved(self) -> list[str]:
        if self.level:
            return list(self.case.production.results)
        if self.matching.has_open_loops and (self.proof is None or self.proof.has_an_open_step):
            return []
        return [*self.matching.matched, *(self.proof.proved if self.proof else ())]

    @property
    def has_the_programs_values(self) -> bool:
        """Whether its graphs can be evaluated in the place of the case's."""
        is_open = self.matching.has_open_loops and (self.proof is None or self.proof.has_an_open_step)
        return not is_open and not self.production.carried

    def as_computed(self) -> tuple[NormalGraph, NormalGraph, Mapping[Nest, Nest], Container[Nest]]:
        """Graphs with the programs' own ops, the partners of production's nodes, and those that round alike too."""
        if self.sides is None:
            return self.reference, self.production, self.partners, self.matching.partners
        return as_computed(self.sides, self.constants, self.partners, self.matching.partners)

    @property
    def proofs(self) -> list[Attempt]:
        """Those that it rests on."""
        return self.support.proofs if self.support else [self]

    @property
    def excludes_poles(self) -> bool:
        return any(attempt.proof is not None and attempt.proof.excludes_poles for attempt in self.proofs)

    @property
    def partners(self) -> dict[Nest, Nest]:
        """Production's nodes that equal one of the reference's."""
        return self.matching.partners | (self.proof.partners if self.proof else {})

    def status(self) -> dict[Node, Status]:
        """What became of each raw node that computes something: the weakest of its normal nodes decides."""
        partners = self.proof.partners if self.proof else {}
        alike = {*self.matching.partners, *self.matching.partners.values()}
        proved = {*partners, *partners.values()}
        for graph in (self.reference, self.production):
            proved.update(graph.results[name].node for name in (graph.results if self.level else self.proved))
            for node in reversed(graph.nodes):
                if node in proved:
                    proved.update(operand.node for operand in node.operands)
        ranks: list[Status] = ["matched", "proved", "open"]
        status: dict[Node, Status] = {}
        for node in (*self.reference.nodes, *self.production.nodes):
            if node.op in ("variable", "copy"):
                continue
            own = ranks[0 if node in alike else 1 if node in proved else 2]
            for origin in node.origins:
                status[origin] = max(status.get(origin, own), own, key=ranks.index)
        return status


def matched(case: Case, spelling: Spelling = "compact") -> Attempt:
    constants = Constants()
    reference, production = (
        normalise(graph, constants, spelling, (case.reference, case.production))
        for graph in (case.reference, case.production)
    )
    return Attempt(case, reference, production, match(reference, production), constants)


def _matched_in(sides: Sides, form: Attempt, keeps_ops: bool = False) -> Attempt:
    graphs = sides[0].graph, sides[1].graph
    return Attempt(form.case, *graphs, match(*graphs), form.constants, sides=sides, keeps_ops=keeps_ops)


def _isomorphic(form: Attempt) -> Attempt | None:
    """Two loops are isomorphic if their bodies are."""
    if not form.production.recurrences:
        return form if form.level else None
    sides = Side(form.reference, form.reference), Side(form.production, form.production)
    attempts = (_matched_in(paired, form, keeps_ops=True) for paired in in_lockstep(sides, Builder(form.constants)))
    return next((attempt for attempt in attempts if attempt.level), None)


def are_isomorphic(first: Graph, second: Graph) -> bool:
    return _isomorphic(matched(Case(second, first))) is not None


def attempt_proof(
    case: Case,
    options: Options,
    on_match: Callable[[Attempt], None] | None = None,
    seems_wrong: Callable[[Case], bool] | None = None,
) -> Attempt:
    """The first attempt that succeeds, or else the one that proves the most. A case that seems wrong gets one at most.

    An attempt that fails is about the case with its scans unrolled, unless they are too long for that.
    """
    best = _best_attempt(case, options, on_match, seems_wrong)
    nodes = [*case.reference.nodes, *case.production.nodes]
    if best.level or best.is_disputed or not scans_in(nodes):
        return best
    limit = _MAX_NODES_TO_UNROLL_AGAIN if best.sides else _MAX_NODES_TO_UNROLL
    if unrolled_length(nodes) - len(nodes) <= limit:
        return _best_attempt(unrolled_case(case), options, None, seems_wrong)
    if best.proof is None and (open_loops := [*best.production.recurrences, *best.reference.recurrences]):
        entry = Open("loop", best.matching.unmatched, None, open_loops[0].after.node)
        best.proof = Proof(open=[entry], has_an_open_step=True)
    return best


def _best_attempt(
    case: Case, options: Options, on_match: Callable[[Attempt], None] | None, seems_wrong: Callable[[Case], bool] | None
) -> Attempt:
    first = matched(case)
    if on_match:
        on_match(first)
    if isomorphic := _isomorphic(first):
        return isomorphic
    if _differ_in_constants_only(first) and (folded := _by_value(case)) and folded.level:
        return folded
    if options.level == "structural" and not case.way.needs_algebra:
        return first
    if len(case.production.nodes) > _MAX_NODES_IF_WRONG and seems_wrong and seems_wrong(case):
        return first
    best = first
    for form in _forms(first):
        for attempt in _without_loops(form):
            attempt.proof = prove(attempt.reference, attempt.production, attempt.matching, options.ignore_kinks)
            if attempt.level or attempt.is_disputed:
                return attempt
            is_of_the_results = not (attempt.sides and attempt.sides[0].is_rolled)
            if is_of_the_results and (best.proof is None or len(attempt.proved) > len(best.proved)):
                best = attempt
        if best.proof and seems_wrong and seems_wrong(case):
            break
        seems_wrong = None
    return best


def _without_loops(form: Attempt) -> Iterator[Attempt]:
    yield from (_matched_in(sides, form) for sides in without_loops(form.reference, form.production, form.constants))
    if not (form.reference.recurrences or form.production.recurrences):
        yield form


class Disputed(Exception):
    """The second opinion refuted a step of a proof that hints led to."""

    def __init__(self, attempt: Attempt) -> None:
        self.attempt = attempt


def undisputed_attempt(case: Case, options: Options) -> Attempt:
    if (attempt := attempt_proof(case, options)).is_disputed:
        raise Disputed(attempt)
    return attempt


def _by_value(case: Case) -> Attempt | None:
    graphs = with_tables_by_value(case.reference), with_tables_by_value(case.production)
    return None if graphs[0] is case.reference and graphs[1] is case.production else matched(Case(*graphs))


def _differ_in_constants_only(attempt: Attempt) -> bool:
    graphs = (attempt.reference, attempt.production)
    first, second = (collections.Counter(node.op for node in graph.nodes if node.varies) for graph in graphs)
    return first == second


def _pools(graph: Graph) -> bool:
    return any(node.name.startswith("max_pool") for node in graph.nodes)


def _forms(first: Attempt) -> Iterator[Attempt]:
    case, size = first.case, len(first.case.production.nodes)
    reference, production = first.reference.written_by_hand, first.production.written_by_hand
    one_side_is_by_hand = (HowOften.USUALLY in reference) != (HowOften.USUALLY in production)
    one_side_is_by_hand |= bool(reference) != bool(production) and assigns_slots(case.production)
    fixed_indices = count_fixed_indices(case.reference), count_fixed_indices(case.production)
    if packs_tensors(case.production):
        yield matched(case, "unpacked")
    if fixed_indices[0] != fixed_indices[1]:
        yield matched(case, "by views")
    if _pools(case.reference) != _pools(case.production):
        yield matched(case, "pools by hand")
    if one_side_is_by_hand:
        yield matched(case, "by hand")
    yield first
    if fixed_indices[0] == fixed_indices[1] > 0 and size < _MAX_NODES_TO_RETRY:
        yield matched(case, "by views")
    if (reference or production) and not one_side_is_by_hand and size < _MAX_NODES_TO_RETRY:
        yield matched(case, "by hand")
    has_own_tables = any(
        not node.varies and (node.sizes or node.op == "table") and node not in first.matching.partners
        for node in first.production.nodes
    )
    limit = _MAX_NODES_TO_RETRY if first.proof and first.proof.proved else _MAX_NODES_IF_NOTHING_IS_PROVED
    if has_own_tables and size < limit and (folded := _by_value(case)):
        yield folded
