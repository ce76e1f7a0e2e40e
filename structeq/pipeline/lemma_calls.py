"""Proving each call of a function that has a lemma by itself, and reading it as the readable function in the whole.

Such a proof is about numbers on which the readable function gives no NaN. That the call has only those is a premise,
which becomes one more result of the whole: a tensor that must be proved to be zero.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from structeq.diagnose.refute import SearchResult, on_graphs_alone
from structeq.diagnose.refute.full_size import at_some_elements
from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.findings import Case, Obstacle
from structeq.ir.graph import Graph, Meta, Node, Variable, ancestors
from structeq.ir.hints import Claim, Held, Hints, LemmaCall, name_of
from structeq.ir.infinities import Infinities
from structeq.ir.numbering import Numbering
from structeq.options import Options
from structeq.pipeline.obstacles import describe_search, obstacles_of
from structeq.pipeline.proving import Attempt, Support, undisputed_attempt
from structeq.pipeline.rewriting import Rewriting, stand_in, value_of, with_strides_of, zeros_like
from structeq.pipeline.trust import assumptions_in
from structeq.runtime.source import Frame, Site

aten = torch.ops.aten


@dataclass
class Reading:
    """Two graphs, in the second of which calls are read as their readable functions."""

    case: Case
    used: list[LemmaCall] = field(default_factory=list)
    support: Support = field(default_factory=Support)
    obstacles: list[Obstacle] = field(default_factory=list)  # one for each lemma that is left out somewhere
    premises: dict[str, tuple[LemmaCall, str]] = field(default_factory=dict)  # by result: the call, and which tensor


@dataclass
class _Standing:
    """Of a lemma, at one signature."""

    support: Support = field(default_factory=Support)
    holds_everywhere: bool = False  # at NaNs and infinities too
    obstacles: list[Obstacle] = field(default_factory=list)  # with any, it is not used


class LemmaCalls:
    """Those of one comparison. Calls that have the same graphs, as in each layer, are settled once."""

    def __init__(self, options: Options) -> None:
        self._options, self._numbering, self._infinities = options, Numbering(), Infinities()
        self._leaves: dict[Hashable, Node] = {}
        self._standings: dict[Hashable, _Standing] = {}
        self._refuted: set[Frame] = set()  # at some signature, so that they are assumed at no other

    def read(self, reference: Graph, production: Graph) -> Reading:
        reading, claims, required = Reading(Case(reference, production)), list[Claim](), production.requirements
        conditions: dict[Node, tuple[Node, LemmaCall, str]] = {}
        for call, own, standing in list(self._settled_calls(production.hints.calls, _Uses(production), production)):
            reading.obstacles += [entry for entry in standing.obstacles if entry not in reading.obstacles]
            if standing.obstacles or (standing.support.assumes_a_lemma and call.frame in self._refuted):
                continue
            reading.used.append(call)
            reading.support.add(standing.support)
            claims += own
            required = [*(node for node in required if node not in call.requirements), *call.readable_requirements]
            for name, value in [] if standing.holds_everywhere else _values_of(call, own):
                if condition := _premise(value, self._infinities.of(value)):
                    conditions.setdefault(value, (condition, call, name))
        premises = {f"premise {number + 1}": entry for number, entry in enumerate(conditions.values())}
        reading.premises = {result: (call, name) for result, (_, call, name) in premises.items()}
        actual = {result: condition for result, (condition, _, _) in premises.items()}
        expected = {result: zeros_like(condition) for result, condition in actual.items()}
        other_hints = dataclasses.replace(production.hints, calls=())
        whole = Graph(production.results | actual, required, production.path_count, other_hints)
        reading.case = Case(
            dataclasses.replace(reference, results=reference.results | expected, auxiliary=frozenset(expected)),
            whole.copied(_rewriting_for(claims).copy),
        )
        return reading

    def _settled_calls(
        self, calls: Sequence[LemmaCall], uses: _Uses, graph: Graph
    ) -> Iterator[tuple[LemmaCall, list[Claim], _Standing]]:
        """With the claims that the graph needs. Where a lemma fails, those of the calls inside it may still serve."""
        for call in calls:
            claims = [claim for claim in call.claims if uses.allows(claim)]
            if claims or call.problem:
                standing = self._standing(call, claims, graph.path_count)
                yield call, claims, standing
                if standing.obstacles:
                    yield from self._settled_calls(call.inner, uses, graph)

    def _standing(self, call: LemmaCall, claims: Sequence[Claim], path_count: int) -> _Standing:
        problem = "it branches on data" if call.asks_about_data and path_count > 1 else call.problem
        if problem:
            reason = f"the lemma for {call.name} cannot be checked: {problem}"
            return _Standing(obstacles=[Obstacle(reason, None, call.frame.excerpt())])
        case = self._by_itself(call, claims)
        graphs = (case.reference, case.production)
        numbers = (tuple(map(self._numbering.of, (*graph.results.values(), *graph.requirements))) for graph in graphs)
        key = (call.frame, call.lemma.is_assumed, *numbers)
        if key not in self._standings:
            self._standings[key] = self._settled(call, case)
        return self._standings[key]

    def _by_itself(self, call: LemmaCall, claims: Sequence[Claim]) -> Case:
        """The readable function and the marked one, with a variable for each tensor that they compute from."""
        variables = {node: with_strides_of(node, self._leaf(name, node)) for name, node in call.operands}
        readable = Graph({claim.name: claim.readable for claim in claims}, list(call.readable_requirements))
        marked = Graph({claim.name: _total(claim) for claim in claims}, list(call.requirements))
        marked.hints = Hints(calls=call.inner)
        return Case(readable.replacing(variables), marked.replacing(variables))

    def _leaf(self, name: str, node: Node) -> Node:
        meta, infinities = Meta.contiguous(node.meta.shape, node.meta.dtype), self._infinities.of(node)
        example, bounds = (node.op.example, node.op.bounds) if isinstance(node.op, Variable) else (None, (None, None))
        if (key := (name, meta, bounds, infinities)) not in self._leaves:
            variable = Variable(
                name, "cotangent" if ".grad" in name else "input", meta, False, example, bounds, infinities
            )
            self._leaves[key] = Node(variable, (), {}, meta, Site())
        return self._leaves[key]

    def _settled(self, call: LemmaCall, case: Case) -> _Standing:
        inner = self.read(case.reference, case.production)
        options = dataclasses.replace(self._options, ignore_kinks=False)  # an argument may well lie at a kink
        attempt, support = undisputed_attempt(inner.case, options), inner.support
        if not attempt.level and inner.used:
            attempt, support = undisputed_attempt(case, options), Support()
        found = SearchResult()
        if not attempt.level or support.assumes_a_lemma or attempt.excludes_poles:
            found = on_graphs_alone(case, self._options.ignore_kinks)
        if found.too_large and not attempt.level:
            found.counterexample = at_some_elements(case, attempt.reference, attempt.production, attempt.proved)
        if found.counterexample:
            self._refuted.add(call.frame)
            return _Standing(obstacles=[_refutation(call, case, found)])
        if attempt.level:
            support.add(Support([attempt], list(_assumptions(call, attempt))))
            return _Standing(support, holds_everywhere=attempt.level == "structural")
        if not call.lemma.is_assumed:
            return _Standing(obstacles=[_left_open(call, case, attempt, found), *inner.obstacles])
        gradients = (
            ", with the same gradients" if any(name.endswith(".grad") for name in case.reference.results) else ""
        )
        claim = f"{call.name} computes what {name_of(call.lemma.readable)} does{gradients}, for {_signature(case)}"
        samples = describe_search(found, "the functions")
        text = f"{claim}: the lemma at {call.frame} is assumed, and not proved (samples: {samples})"
        return _Standing(Support([], [Assumption(Topic.REFERENCE, text)], assumes_a_lemma=True), holds_everywhere=True)


class _Uses:
    def __init__(self, graph: Graph) -> None:
        self._readers: dict[Node, list[Node | None]] = collections.defaultdict(list)
        for node in graph.nodes:
            for parent in node.inputs:
                self._readers[parent].append(node)
        for root in (*graph.results.values(), *graph.requirements):
            self._readers[root].append(None)
        calls = (call for outer in graph.hints.calls for call in outer.with_inner_calls())
        self._terms = collections.Counter(t.node for call in calls for claim in call.claims for t in _several(claim))

    def allows(self, claim: Claim) -> bool:
        """Whether the graph reads the result. Of several terms only the sum is claimed, so it must read only that."""
        if len(claim.terms) == 1:
            return bool(self._readers[claim.terms[0].node])
        return all(self._terms[term.node] == 1 and self._is_only_added(term.node) for term in claim.terms)

    def _is_only_added(self, node: Node) -> bool:
        if len(self._readers[node]) != 1 or (reader := self._readers[node][0]) is None:
            return False
        return reader.op is aten.add.Tensor or (reader.op is aten.alias.default and self._is_only_added(reader))


def _several(claim: Claim) -> Sequence[Held]:
    return claim.terms if len(claim.terms) > 1 else ()


def _total(claim: Claim) -> Node:
    total, *others = map(value_of, claim.terms)
    for term in others:
        meta = Meta.contiguous(total.meta.shape, total.meta.dtype)
        total = Node(aten.add.Tensor, (total, term), {}, meta, term.site)
    return total


def _rewriting_for(claims: Sequence[Claim]) -> Rewriting:
    """The last term becomes the whole sum, and the others zero."""
    rewriting = Rewriting()
    for claim in sorted(claims, key=lambda claim: max(term.node.serial for term in claim.terms)):
        *others, last = claim.terms
        readable = rewriting.copy(claim.readable)
        if others and any(rewriting.has_copied(term.node) for term in claim.terms):
            continue  # some copy holds a part of the sum already
        for term in others:
            rewriting.replace(term.node, zeros_like(term.node))
        rewriting.replace(last.node, stand_in(readable, last))
    return rewriting


def _values_of(call: LemmaCall, claims: Sequence[Claim]) -> list[tuple[str, Node]]:
    """What the readable function reads and gives, short of the whole program's variables."""
    names = {node: name for name, node in call.operands}
    roots = [*(claim.readable for claim in claims), *(term.node for claim in claims for term in claim.terms)]
    read = ancestors([*roots, *call.requirements, *call.readable_requirements], stop=names.__contains__)
    operands = [(names[node], node) for node in read if node in names and not isinstance(node.op, Variable)]
    return [*operands, *((claim.name, claim.readable) for claim in claims)]


def _premise(value: Node, infinities: tuple[float, ...]) -> Node | None:
    """A tensor that is zero unless the value holds a NaN or another infinity. None if its dtype has neither."""
    meta = Meta.contiguous(value.meta.shape, value.meta.dtype)
    if not (meta.dtype.is_floating_point or meta.dtype.is_complex):
        return None
    if meta.dtype.itemsize == 1:
        meta = meta._replace(dtype=torch.float32)
        value = Node(aten._to_copy.default, (value,), {"dtype": meta.dtype}, meta, Site())
    for end in infinities:
        value = Node(aten.clamp_min.default if end < 0 else aten.clamp_max.default, (value, 0), {}, meta, Site())
    return Node(aten.mul.Tensor, (value, 0), {}, meta, Site())


def _assumptions(call: LemmaCall, attempt: Attempt) -> Iterator[Assumption]:
    for topic, text in assumptions_in(attempt):
        yield Assumption(topic, f"in the lemma for {call.name}, {text}")


def _signature(case: Case) -> str:
    variables = dict.fromkeys([*case.reference.variables, *case.production.variables])
    return ", ".join(f"{v.name} {v.meta}" for v in variables if v.kind == "input") or "constants"


def _refutation(call: LemmaCall, case: Case, found: SearchResult) -> Obstacle:
    assert found.counterexample is not None
    gap, readable = found.counterexample.gaps[0], name_of(call.lemma.readable)
    index = f"[{', '.join(map(str, gap.index))}]" if gap.index else ""
    values = f"{gap.result}{index} is {gap.reference:.8g} in {readable}, and {gap.production:.8g} in {call.name}"
    return Obstacle(
        f"the lemma for {call.name} is false for {_signature(case)}: on {found.counterexample.description}, {values}",
        "mend one of the two. If they agree only on the values that they get, move the code that makes those into both",
        call.frame.excerpt(),
    )


def _left_open(call: LemmaCall, case: Case, attempt: Attempt, found: SearchResult) -> Obstacle:
    cause = next(iter(obstacles_of(attempt)), Obstacle(""))
    samples = describe_search(found, "the functions")
    return Obstacle(
        f"the lemma for {call.name} is not proved for {_signature(case)}: {cause.reason} (samples: {samples})",
        f"write {name_of(call.lemma.readable)} more like {call.name}, or take the lemma on trust with `assumed=True`",
        call.frame.excerpt(),
        cause.equation,
    )
