"""Putting into words why a pair is neither proved nor refuted, and what to try."""

from __future__ import annotations

from structeq.diagnose.refute import SearchResult
from structeq.ir.findings import Obstacle
from structeq.ir.graph import GENERATOR, Node, Opaque, ancestors
from structeq.ir.printing import formula
from structeq.logic.prover import Open
from structeq.normalise.nest import Nest
from structeq.pipeline.proving import Attempt
from structeq.programs.references import registration_stub

_SIMPLIFY = "write this step more like the reference's, or move it into a function and register a reference for it"

_REASONS = {
    "unequal": ("the programs seem to compute different values", None),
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
    "layout": (
        "the programs cut this tensor up in ways that have too little in common",
        "check the pair at smaller sizes, with --set",
    ),
}
_DISPUTED = "the algebra proved a step here that is false when it is evaluated. That is a bug in structeq"
_RAN_OUT = {"unproved": "these two values were not shown equal"}
_MAX_LISTED = 3


def raw_node(node: Nest | None) -> Node | None:
    return node.origins[0] if node is not None and node.origins else None


def obstacles_of(attempt: Attempt, is_located: bool) -> list[Obstacle]:
    """`is_located` says that the results that seem to differ have an entry of their own in the report."""
    if dispute := dispute_in(attempt):
        return [dispute]
    case, unproved = attempt.case, [name for name in attempt.matching.unmatched if name not in attempt.proved]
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
        return [*found, Obstacle("the graphs are not isomorphic", next_step, _where(first), outputs=unproved)]
    unequal = [entry for entry in attempt.proof.open if entry.cause == "unequal"]
    if unequal and is_located:
        reason = "the programs seem to compute different values, and are too large to run"
        found.append(Obstacle(reason, outputs=[name for entry in unequal for name in entry.results]))
    others = [entry for entry in attempt.proof.open if entry not in unequal or not is_located]
    distinct = {(o.reason, o.where): o for o in map(_obstacle, sorted(others, key=lambda e: not e.results)[:20][::-1])}
    return found or sorted(distinct.values(), key=lambda obstacle: -len(obstacle.outputs))[:_MAX_LISTED]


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
    return Obstacle(reason, next_step, _where(actual or expected), equation, entry.results)


def _where(node: Node | None) -> str | None:
    frame = node.site.frame if node else None
    return frame.excerpt() if frame else None


def describe_search(found: SearchResult) -> str:
    if found.too_large:
        return "none: the programs are too large to run here"
    if found.unconfirmed:
        return "the graphs differ in float64, on inputs where the programs agree in their own dtypes"
    if not found.trials:
        return "none: no input was found on which both programs run in float64 and the reference gives no NaN"
    kinks = ", except at kinks and ties" if found.waived_kinks else ""
    return f"the programs agree on all {found.trials} inputs tried{kinks}"
