"""Narrowing a difference down to its root causes.

A node is cleared if the prover equated it with one of the reference's, if the reference has its value on the
counterexample, or if it feeds such a node. Among the rest, the earliest that one of the reference's values can stand
in for bounds the search, and small edits are tried until one repairs it.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Iterator, Sequence

import torch

from structeq.blame import symptoms
from structeq.blame.evidence import Values, cleared, disturbed, values_of
from structeq.blame.lines import Lines
from structeq.blame.repairs import Repair, Repairs
from structeq.blame.trials import Goal, OutOfTrials, Trials
from structeq.core.findings import Case, Counterexample, Divergence, Status
from structeq.core.formulas import formula
from structeq.core.graph import GENERATOR, Meta, Node, Variable, ancestors
from structeq.core.precision import default_float64
from structeq.core.source import Frame

_MAX_CAUSES = 3
_MAX_SUSPECTS = 400
_MAX_CUTS = 60


def blame(
    case: Case, wrong: Sequence[str], status: dict[Node, Status], made: Sequence[Node], found: Counterexample | None
) -> list[Divergence]:
    """The causes of the `wrong` results, likeliest first. `made` holds production's nodes, the unused ones too."""
    remaining = [name for name in wrong if name in case.production.results and name in case.reference.results]
    inquiry, causes = _Inquiry(case, remaining, status, made, found), list[Divergence]()
    while remaining and len(causes) < _MAX_CAUSES:
        cause = inquiry.cause_of(remaining)
        remaining = [name for name in remaining if name not in cause.outputs]
        place = cause.production and cause.production.frame
        if same := next((c for c in causes if not place or (c.production and c.production.frame == place)), None):
            same.outputs += cause.outputs
        else:
            causes.append(cause)
    return causes


class _Inquiry:
    def __init__(
        self,
        case: Case,
        wrong: list[str],
        status: dict[Node, Status],
        made: Sequence[Node],
        found: Counterexample | None,
    ) -> None:
        self._case, self._found = case, found
        reference, production = case.reference.nodes, case.production.nodes
        self._made = ancestors([*made, *production])
        self._samples: list[Values] = []
        for inputs in (found.calls[-1], disturbed(found.calls[-1])) if found and case.calls == 1 else ():
            assert found is not None
            parts = (values_of(nodes, inputs, found.seed) for nodes in (self._made, production, reference))
            self._samples.append({node: value for part in parts for node, value in part.items()})
        self._right = set(ancestors(node for node, state in status.items() if state != "open" and node.varies))
        if self._samples:
            self._right |= cleared(production, reference, self._samples[0])
            self._right |= cleared(reference, production, self._samples[0])
        self._lines = Lines(self._made, self._right.intersection(production))
        self._wrong = wrong

    def _suspects(self, root: Node) -> list[Node]:
        nodes = ancestors([root], stop=self._right.__contains__)
        return [node for node in nodes if node not in self._right and node.site.stack]

    def cause_of(self, names: list[str]) -> Divergence:
        """The cause of the first of these results to be computed, with all of them that it reaches."""
        results = self._case.production.results
        name = min(
            names, key=lambda n: (n == GENERATOR, n.endswith(".grad"), not results[n].site.stack, results[n].serial)
        )
        goal, repair = Goal(results[name], self._case.reference.results[name]), None
        if self._samples:
            with contextlib.suppress(OutOfTrials), default_float64(), torch.no_grad():
                trials = Trials(goal, self._samples, self._right.__contains__)
                goal = next(self._earlier_goals(trials), goal)
                trials.aim_at(goal)
                valued = [node for node in self._made if node in self._samples[0]]
                repair = Repairs(trials, self._suspects(goal.actual)[:_MAX_SUSPECTS], valued).first()
        return self._describe(name, names, goal, repair)

    def _earlier_goals(self, trials: Trials) -> Iterator[Goal]:
        """Nodes of production's that, given the value of one of the reference's, would repair the result."""
        actual, expected = trials.goal
        theirs = [n for n in self._suspects(expected)[:_MAX_SUSPECTS] if isinstance(n.meta, Meta)]
        own = [n for n in self._suspects(actual) if isinstance(n.meta, Meta) and not _only_views(n)]
        for node in own[:_MAX_CUTS]:
            likely = symptoms.most_alike(self._samples[0], node, theirs)
            for other in likely if node is not actual else ():
                if trials.repairs({node: lambda n, read: read(other).reshape(n.meta.shape)}):  # noqa: B023
                    yield Goal(node, other)

    def _describe(self, name: str, names: list[str], goal: Goal, repair: Repair | None) -> Divergence:
        suspects = self._suspects(goal.actual)
        node = repair.node if repair else self._likeliest(suspects, names)
        site = self._lines.of_repair(repair) if repair else self._lines.of_node(node) if node else None
        values = self._samples[0] if self._samples else {}
        problem = repair.problem if repair else symptoms.in_words(name, goal, values, self._found)
        is_autograds = all(n.site.derived or n.site.phase == "convert" for n in suspects)
        if is_autograds and all(n.endswith(".grad") for n in self._wrong):
            variables = [v for v in self._case.reference.variables if f"{v.name}.grad" in names]
            if steering := self._lines.steering_gradients(variables, self._case.reference.nodes):
                site, problem = (
                    steering,
                    f"the forward is right, but {symptoms.in_words(name, goal, values, self._found)}",
                )
        if site is None and name.endswith(".grad"):
            site = self._lines.returning_none()
        if site is None and (unused := self._dropped(goal)):
            node, site, problem = unused, unused.site, f"{problem}: this line's result is not stored"
        if site is None:
            site = next((n.site for n in reversed(ancestors([goal.actual])) if n.site.stack), None)
        counterpart = self._counterpart(goal, node)
        instances = [n for n in self._made if node and n.site.stack == node.site.stack and n.name == node.name]
        reached = self._reached(node.site.frame if node else None, names) if repair or suspects else []
        shown = self._line_value(node, goal) if node else goal.actual
        return Divergence(
            list(dict.fromkeys([name, *reached])),
            counterpart.site if counterpart.site.stack else None,
            site,
            problem,
            (formula(counterpart), formula(shown)),
            len({n.site.module for n in instances}) or 1,
            (counterpart, node),
        )

    def _reached(self, frame: Frame | None, names: list[str]) -> list[str]:
        tainted: set[Node] = set()
        for node in self._case.production.nodes:
            if (node.site.frame == frame and node not in self._right) or not tainted.isdisjoint(node.inputs):
                tainted.add(node)
        return [name for name in names if self._case.production.results[name] in tainted]

    def _likeliest(self, suspects: list[Node], names: list[str]) -> Node | None:
        """With no repair to go by: the first line that computes something, among those that reach the most results."""
        lines = list(dict.fromkeys(node.site.frame for node in suspects))[:24]
        reach = {frame: len(self._reached(frame, names)) for frame in lines}
        ranked = [node for node in suspects if reach.get(node.site.frame) == max(reach.values())]
        computing = (node for node in ranked if not _only_views(node) and node.inputs and node.site.phase != "convert")
        return next(computing, ranked[0] if ranked else None)

    def _dropped(self, goal: Goal) -> Node | None:
        """A node that nothing uses, although it has the value that is wanted."""
        used, values = set(self._case.production.nodes), self._samples[0] if self._samples else {}
        unused = [node for node in self._made if node not in used and node.site.stack and not _only_views(node)]
        return next(iter(symptoms.most_alike(values, goal.expected, unused)), unused[-1] if unused else None)

    def _line_value(self, node: Node, goal: Goal) -> Node:
        """The last node of the statement that `node` belongs to."""
        for later in self._suspects(goal.actual):
            if later.site.stack == node.site.stack and node in later.inputs and later.op is not operator.getitem:
                node = later
        return node

    def _counterpart(self, goal: Goal, node: Node | None) -> Node:
        theirs = [n for n in self._suspects(goal.expected) if not _only_views(n) and isinstance(n.meta, Meta)]
        if node is None or not theirs:
            return goal.expected
        shown = self._line_value(node, goal)
        if shown is goal.actual:
            return theirs[-1]
        alike = symptoms.most_alike(self._samples[0], shown, theirs) if self._samples else []
        fitting = (
            n for n in theirs if n.meta.numel == getattr(shown.meta, "numel", 0) and n.site.phase == shown.site.phase
        )
        return alike[0] if alike else next(fitting, theirs[0])


def _only_views(node: Node) -> bool:
    if node.op is operator.getitem:
        return _only_views(node.inputs[0])
    return isinstance(node.op, Variable) or getattr(node.op, "is_view", False) or node.name in ("clone", "_to_copy")
