"""Putting into words why a pair is neither proved nor refuted, and what to try."""

from __future__ import annotations

import dataclasses
import math

from structeq.diagnose.refute import SearchResult
from structeq.ir.findings import Obstacle
from structeq.ir.graph import GENERATOR, Node, Opaque, Position, ancestors
from structeq.ir.hints import CutPoint
from structeq.ir.printing import formula
from structeq.logic.prover import Open
from structeq.normalise.nest import Nest
from structeq.pipeline.proving import Attempt
from structeq.pipeline.suggesting import Suggestions
from structeq.programs.references import registration_stub

_NOT_SHOWN = "these two values were not shown equal"
_SIMPLIFY = "write this step more like the reference's, or move it into a function and register a reference for it"

_REASONS = {
    "unequal": (_NOT_SHOWN, None),
    "unproved": ("no rule shows these two values equal", _SIMPLIFY),
    "undefined": (
        "this may give NaN or an infinity, or read uninitialised memory, on an input that the reference handles",
        "guard it as the reference does, or rule such inputs out with RANGES",
    ),
    "index": (
        "this index may be out of range on an input that the reference handles",
        "mask it as the reference does, or bound the input with RANGES",
    ),
    "assertion": ("this assertion may fail on an input that the reference handles", "bound the input with RANGES"),
    "presumption": (
        "this was captured for sizes or indices that fit, and those from data were not shown to",
        "bound the input with RANGES, or state what holds of it with an assert in the reference",
    ),
    "loop": (
        "no closed form was proved for what this loop carries, and it is too long to unroll",
        "state what it carries with structeq.invariant, or check the pair with fewer trips, with --set",
    ),
    "layout": (
        "the programs cut this tensor up in ways that have too little in common",
        "check the pair at smaller sizes, with --set",
    ),
}
_DISPUTED = "the algebra proved a step here that is false when it is evaluated. That is a bug in structeq"
_RAN_OUT = {"unproved": _NOT_SHOWN}
_MAX_LISTED = 3


def raw_node(node: Nest | None) -> Node | None:
    return node.origins[0] if node is not None and node.origins else None


def obstacles_of(attempt: Attempt) -> list[Obstacle]:
    """In the order in which production computes what they are about."""
    if dispute := dispute_in(attempt):
        return [dispute]
    hinted = attempt.with_hints or attempt
    marks = [cut for graph in (attempt.case.reference, attempt.case.production) for cut in graph.hints.cut_points]
    found = list(attempt.hint_obstacles)
    for obstacle, entry in _in_the_proof(hinted):
        if entry and entry.cause in ("unproved", "unequal"):
            advised = _with_advice(obstacle, entry, hinted, marks)
            obstacle = dataclasses.replace(advised, next_step=None) if attempt.hint_obstacles else advised
        found.append(obstacle)
    return found


def _in_the_proof(attempt: Attempt) -> list[tuple[Obstacle, Open | None]]:
    """Each with what the prover left open, if it is about that."""
    case, settled = attempt.case, {*attempt.proved, *attempt.reference.auxiliary}
    unproved = [name for name in attempt.matching.unmatched if name not in settled]
    status = attempt.status()
    roots = [graph.results[name] for graph in (case.production, case.reference) for name in unproved]
    opaque = {
        n.op.op: n
        for n in ancestors(roots)
        if isinstance(n.op, Opaque) and n.op.op.namespace != "aten" and status.get(n) == "open"
    }
    found = [
        Obstacle(f"{node.name} has no reference, so it matches only itself", registration_stub(op), _where(node))
        for op, node in opaque.items()
    ]
    if attempt.proof is None:
        first = next((node for node in case.production.nodes if status.get(node) == "open"), None)
        next_step = "allow algebra, by leaving out --level structural"
        found.append(Obstacle("the graphs are not isomorphic", next_step, _where(first), outputs=unproved))
        return [(obstacle, None) for obstacle in found]
    entries = [_without(entry, attempt.reference.auxiliary) for entry in attempt.proof.open]
    entries = [entry for entry, whole in zip(entries, attempt.proof.open) if entry.results or not whole.results]
    if found:
        return [(obstacle, None) for obstacle in found]
    distinct: dict[tuple[str, str | None], tuple[Obstacle, Open | None]] = {}
    for entry in sorted(entries, key=_forward_order)[:20]:
        obstacle = _obstacle(entry)
        distinct.setdefault((obstacle.reason, obstacle.where), (obstacle, entry))
    return list(distinct.values())[:_MAX_LISTED]


def _forward_order(entry: Open) -> tuple[bool, float]:
    node = raw_node(entry.production)
    return not entry.results, node.serial if node else math.inf


def _with_advice(obstacle: Obstacle, entry: Open, attempt: Attempt, marks: list[CutPoint]) -> Obstacle:
    """For two values that nothing shows to differ."""
    expected, actual = raw_node(entry.reference), raw_node(entry.production)
    if entry.results in ([], [GENERATOR]):
        return obstacle
    if actual is None:  # a value of the reference's has no partner
        expected, actual = (
            graph.results[entry.results[0]] for graph in (attempt.case.reference, attempt.case.production)
        )
    reason = obstacle.reason
    suggestions = Suggestions(attempt.case, attempt.status())
    ends = expected or attempt.case.reference.results[entry.results[0]], actual
    first = suggestions.first_that_agree(ends)
    needs_trust = _op_with_no_rule(attempt, first)
    if unknown := needs_trust or _op_with_no_rule(attempt, ends):
        reason += f", and {unknown.name.lstrip('_')} at {unknown.site.frame} has no rule"
    cut_point = suggestions.cut_point(first, marks) if first != ends and not needs_trust else None
    theirs = first[0] if expected or first != ends else None
    next_step = cut_point or suggestions.lemma(theirs, first[1], bool(needs_trust)) or obstacle.next_step
    if first != ends or obstacle.nodes[1] is None:
        obstacle = dataclasses.replace(
            obstacle, where=_where(first[1]), equation=(formula(first[0]), formula(first[1])), nodes=first
        )
    return dataclasses.replace(obstacle, reason=reason, next_step=next_step)


def _without(entry: Open, results: frozenset[str]) -> Open:
    return dataclasses.replace(entry, results=[name for name in entry.results if name not in results])


def _op_with_no_rule(attempt: Attempt, ends: tuple[Node, Node]) -> Node | None:
    """One beneath these that the other program has no match for."""
    beneath, matched = set(ancestors(ends)), {*attempt.partners, *attempt.partners.values()}
    calls = (node for node in (*attempt.production.nodes, *attempt.reference.nodes) if node.op in ("call", "fn"))
    unknown = (node for node in calls if node not in matched and not isinstance(node.attr.function, Position))
    return next((origin for node in unknown for origin in node.origins[:1] if origin in beneath), None)


def dispute_in(attempt: Attempt) -> Obstacle | None:
    for entry in attempt.proof.open if attempt.proof else ():
        if entry.cause == "disputed":
            where = _where(raw_node(entry.production))
            return Obstacle(_DISPUTED, "please report it, with both programs", where, outputs=entry.results)
    return None


def _obstacle(entry: Open) -> Obstacle:
    if entry.results == [GENERATOR]:
        return Obstacle("the programs make different random draws", "draw the same shapes, in the same order")
    expected, actual = raw_node(entry.reference), raw_node(entry.production)
    equation = (formula(expected), formula(actual)) if expected and actual else None
    reason, next_step = _REASONS[entry.cause]
    if entry.ran_out is not None:
        reason = f"{_RAN_OUT.get(entry.cause, reason)}: the budget of {entry.ran_out} ran out"
    return Obstacle(reason, next_step, _where(actual or expected), equation, entry.results, (expected, actual))


def _where(node: Node | None) -> str | None:
    frame = node.site.frame if node else None
    return frame.excerpt() if frame else None


def describe_search(found: SearchResult, subjects: str = "the programs") -> str:
    if found.too_large:
        return f"none: {subjects} are too large to run here"
    if found.unconfirmed:
        return "the graphs differ in float64, on inputs where the programs agree in their own dtypes"
    if found.is_coarse:
        return f"a few, in their own dtypes, showed no large gap: {subjects} cannot run in float64"
    if not found.trials:
        both = subjects.replace("the", "both", 1)
        return f"none: no input was found on which {both} run in float64 and the reference gives no NaN"
    kinks = ", except at kinks and ties" if found.waived_kinks else ""
    return f"{subjects} agree on all {found.trials} inputs tried{kinks}"
