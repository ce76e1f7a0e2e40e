"""Narrowing a difference down to its root causes.

A node is cleared if the prover equated it with one of the reference's, if the reference has its value on the
counterexample, or if it feeds such a node. Among the rest, the earliest that one of the reference's values can stand
in for bounds the search, and small edits are tried until one repairs it. A right value may be used in the wrong role,
so the nearest cleared lines are tried too.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import operator
import warnings
from collections.abc import Iterator, Sequence

import torch

from structeq.diagnose.blame import edits, oddities, symptoms
from structeq.diagnose.blame.evidence import TOLERANCE, Values, as_numbers, cleared, relatives_of, values_of
from structeq.diagnose.blame.lines import Lines
from structeq.diagnose.blame.oddities import Oddity
from structeq.diagnose.blame.repairs import Repair, Repairs
from structeq.diagnose.blame.trials import Budget, Goal, OutOfTrials, Trials
from structeq.diagnose.blame.unwritten import unwritten_memory
from structeq.ir.findings import Case, Counterexample, Divergence, Status
from structeq.ir.graph import GENERATOR, Meta, Node, Variable, ancestors
from structeq.ir.mesh import name_ranks
from structeq.ir.moves import only_moves
from structeq.ir.precision import default_float64
from structeq.ir.printing import formula, name_of
from structeq.runtime.source import Frame

_MAX_CAUSES = 3
_MAX_SUSPECTS = 400
_MAX_CUTS = 60
_NEAREST_CLEARED = 14  # lines
_BUDGET = 200_000


def blame(
    case: Case, wrong: Sequence[str], status: dict[Node, Status], found: Counterexample | None
) -> list[Divergence]:
    """The causes of the `wrong` results, likeliest first."""
    remaining = [name for name in wrong if name in case.production.results and name in case.reference.results]
    inquiry, causes = _Inquiry(case, remaining, status, found), list[Divergence]()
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
    def __init__(self, case: Case, wrong: list[str], status: dict[Node, Status], found: Counterexample | None) -> None:
        self._case, self._wrong, self._history, self._found = case, wrong, case.history, found
        reference, production = case.reference.nodes, case.production.nodes
        variables = (node for node in reference if isinstance(node.op, Variable))
        self._made, self._budget = ancestors([*case.history.nodes, *production, *variables]), Budget(_BUDGET)
        self._goals = {n: Goal(node, case.reference.results[n]) for n, node in case.production.results.items()}
        self._samples: list[Values] = []
        if found and case.calls == 1:
            for inputs in (found.calls[-1], *relatives_of(found.calls[-1])):
                parts = (values_of(nodes, inputs, found.seed) for nodes in (self._made, production, reference))
                self._samples.append({node: value for part in parts for node, value in part.items()})
        self._values = self._samples[0] if self._samples else {}
        self._right = set(ancestors(node for node, state in status.items() if state != "open" and node.varies))
        if self._samples:
            tolerance = min([TOLERANCE, *(self._relative_gap(self._goals[name]) / 100 for name in wrong)])
            self._right |= cleared(production, reference, self._values, max(tolerance, 1e-12))
            self._right |= cleared(reference, production, self._values, max(tolerance, 1e-12))
        self._lines = Lines(self._made, self._right.intersection(production))

    def _relative_gap(self, goal: Goal) -> float:
        actual, expected = (as_numbers(self._values.get(node)) for node in goal)
        if actual is None or expected is None or actual.shape != expected.shape:
            return 1
        return float((actual - expected).norm() / (expected.norm() + 1e-300)) or 1

    def _suspects(self, root: Node) -> list[Node]:
        """What makes the root, and what that reads and is not cleared. A wrong value's pieces may look right."""
        making = set(ancestors([root], stop=lambda node: bool(node.site.stack) and not only_moves(node)))
        nodes = ancestors([root], stop=lambda node: node in self._right and node not in making)
        return [node for node in nodes if (node not in self._right or node in making) and node.site.stack]

    def cause_of(self, names: list[str]) -> Divergence:
        """The cause of the first of these results to be computed, with all of them that it reaches."""
        ready: dict[Node, float] = {}
        for node in self._case.production.nodes:
            is_computed = node.site.stack and node.site.phase != "convert" and not only_moves(node)
            ready[node] = node.serial if is_computed else max((ready[parent] for parent in node.inputs), default=0)
        name = min(names, key=lambda n: (n == GENERATOR, n.endswith(".grad"), ready[self._goals[n].actual] or math.inf))
        goal, repair = self._goals[name], None
        oddity = self._certain_oddity(names)
        if self._samples and oddity is None:
            with default_float64(), torch.no_grad(), warnings.catch_warnings(action="ignore"):
                unwritten = unwritten_memory(goal, self._history, self._values)
                if not (unwritten and unwritten.is_whole):
                    goal, repair = self._earliest_goal_and_repair(goal)
            if unwritten and not (repair and repair.is_complete):
                oddity, repair = self._odd_access(goal) or unwritten.oddity, None
        if repair is not None:
            site, problem, inner = self._lines.of_repair(repair), repair.problem, repair.node.site.stack
            if not repair.is_complete:
                problem = symptoms.in_words(name, goal, self._values, self._found)
            elif site.frame in inner[1:] and repair.number is None and repair.call is None and "reduce" not in problem:
                problem = f"`{inner[0].function}` is right for other callers, but not with these arguments"
            oddity = Oddity(repair.node, site, problem)
        return self._describe(name, names, goal, oddity or self._guess(name, names, goal), repair)

    def _earliest_goal_and_repair(self, result: Goal) -> tuple[Goal, Repair | None]:
        goal = result
        with contextlib.suppress(OutOfTrials):
            goal = next(self._earlier_goals(result), result)
        return goal, self._best_repair(goal) or (self._best_repair(result) if goal != result else None)

    def _odd_access(self, goal: Goal) -> Oddity | None:
        return oddities.odd_access(self._history, ancestors([goal.actual]), grave=False)

    def _certain_oddity(self, names: list[str]) -> Oddity | None:
        reference, production = self._case.reference.nodes, self._case.production.nodes
        strays = (oddities.stray_write(self._goals[n], self._history) for n in names if n.endswith("(final value)"))
        return (
            next(filter(None, strays), None)
            or (oddities.other_draws(reference, production) if GENERATOR in names else None)
            or (oddities.assumed_layout(production, self._case.layout) if self._case.layout != "contiguous" else None)
            or oddities.odd_access(self._history, ancestors(self._goals[n].actual for n in names), grave=True)
            or oddities.lost_write(self._history, set(production))
        )

    def _earlier_goals(self, goal: Goal) -> Iterator[Goal]:
        """Nodes of production's that, given the value of one of the reference's, would repair the result."""
        trials = Trials([goal], self._samples, self._budget)
        theirs = [n for n in self._suspects(goal.expected)[:_MAX_SUSPECTS] if isinstance(n.meta, Meta)]
        own = [n for n in self._suspects(goal.actual) if isinstance(n.meta, Meta) and not only_moves(n)]
        own = [n for n in own if self._history.mesh is None or n.site.rank is not None]  # not inside a collective
        for node in own[:_MAX_CUTS]:
            if node is goal.actual:
                continue
            for other in symptoms.most_alike(self._values, node, theirs):
                if trials.repairs({node: edits.as_node(other)}):
                    yield Goal(node, other)

    def _best_repair(self, goal: Goal) -> Repair | None:
        """The first that makes every result right, or else the one that mends the most and breaks none."""
        suspects = self._suspects(goal.actual)[:_MAX_SUSPECTS]
        history = dataclasses.replace(self._history, nodes=[node for node in self._made if node in self._values])
        best, most = None, -1
        with contextlib.suppress(OutOfTrials):
            goals = {name: goal for name, goal in self._goals.items() if name != GENERATOR}
            overall, trials = (Trials(g, self._samples, self._budget) for g in (list(goals.values()), [goal]))
            before = overall.right_after({})
            for repair in Repairs(trials, suspects, self._near(suspects), history):
                after = overall.right_after(repair.changes)
                # Autograd's part would follow an edit of the forward, and a trial leaves it as it is.
                derived = self._reached(repair.node.site.frame, list(goals), only_derived=True)
                keeps_forward = repair.node.site.phase == "backward" or goal.actual.site.phase != "backward"
                after = [is_right or (keeps_forward and name in derived) for name, is_right in zip(goals, after)]
                if all(after):
                    return dataclasses.replace(repair, is_complete=True)
                if sum(after) > most and all(new or not old for old, new in zip(before, after)):
                    best, most = repair, sum(after)
        return best

    def _near(self, suspects: list[Node]) -> list[Node]:
        """The cleared nodes that the suspects read, nearest first."""
        found, seen, lines = list(suspects), set(suspects), set[Frame | None]()
        for node in found:
            for parent in node.inputs:
                if parent not in seen and (parent.site.frame in lines or len(lines) < _NEAREST_CLEARED):
                    seen.add(parent)
                    found.append(parent)
                    lines.add(parent.site.frame)
        return [node for node in found[len(suspects) : len(suspects) + _MAX_SUSPECTS] if node.site.stack]

    def _guess(self, name: str, names: list[str], goal: Goal) -> Oddity:
        """With no repair to go by."""
        suspects, reference = self._suspects(goal.actual), self._case.reference
        problem = symptoms.in_words(name, goal, self._values, self._found)
        if all(n.endswith(".grad") for n in self._wrong) and self._is_autograds(goal, suspects):
            variables = [v for v in reference.variables if f"{v.name}.grad" in names]
            if steering := self._lines.steering_gradients(variables, reference.nodes):
                return Oddity(None, steering, f"the forward is right, but {problem}")
        if odd := self._odd_access(goal):
            return odd
        if reference.path_count == 1 and (branch := oddities.branch_on_data(suspects)):
            return branch
        if skipped := oddities.skipped_elements([*suspects, *self._near(suspects)], self._case.production.nodes):
            return skipped
        if node := self._likeliest(suspects, names):
            return Oddity(node, self._lines.of_guess(node), problem)
        if name.endswith(".grad") and (site := self._lines.returning_none()):
            return Oddity(None, site, problem)
        if unused := self._dropped(goal):
            return Oddity(None, unused.site, f"{problem}: this line's result is not stored")
        sites = (node.site for node in reversed(ancestors([goal.actual])) if node.site.stack)
        return Oddity(None, next(sites, goal.actual.site), problem)

    def _is_autograds(self, goal: Goal, suspects: list[Node]) -> bool:
        """Whether no hand-written gradient is at fault, or one is right but nothing is added to it."""
        written = [node for node in suspects if not node.site.derived and node.site.phase != "convert"]
        has_derived = any(node.site.derived for node in self._case.production.nodes if node.site.stack)
        return not written or (has_derived and symptoms.lacks_a_term(goal, self._values) is not None)

    def _describe(self, name: str, names: list[str], goal: Goal, cause: Oddity, repair: Repair | None) -> Divergence:
        node, ranks = cause.node, {changed.site.rank for changed in repair.changes} if repair else set()
        shown, counterpart = self._counterpart(goal, self._line_value(node, goal) if node else goal.actual)
        instances = [n for n in self._made if node and n.site.stack == node.site.stack and n.name == node.name]
        suspects = self._suspects(goal.actual)[:_MAX_SUSPECTS]
        near, read = self._near(suspects), {parent for own in suspects for parent in own.inputs} - set(suspects)
        lines = {own.site.frame for own in suspects}
        named = [own for own in read if own.site.frame not in (None, *lines) and own.varies and name_of(own)]
        return Divergence(
            list(dict.fromkeys([name, *(self._reached(node.site.frame, names) if node else names)])),
            counterpart.site if counterpart.site.stack else None,
            cause.site if cause.site.stack else None,
            cause.problem + ("" if repair and len(ranks) > 1 else self._on_which_ranks(node)),
            (formula(counterpart), formula(shown)),
            len({n.site.module for n in instances}) or 1,
            (counterpart, node),
            is_checked=repair is not None and repair.is_complete,
            wanted=repair.wanted if repair else (),
            has_formulas_of_its_line=cause.site.frame in shown.site.stack,
            cleared=frozenset(self._right if self._samples else ()),
            last_right=max(named, key=lambda own: own.serial, default=None),
            suspects=tuple(dict.fromkeys(frame for own in (*suspects, *near) for frame in own.site.stack)),
        )

    def _on_which_ranks(self, node: Node | None) -> str:
        same = [
            n for n in self._case.production.nodes if node and n.site.stack == node.site.stack and n.name == node.name
        ]
        everywhere = {n.site.rank for n in same if n.site.rank is not None}
        ranks = everywhere & {n.site.rank for n in same if n not in self._right}
        return f" (on {name_ranks(ranks)} only)" if ranks and ranks < everywhere and self._samples else ""

    def _reached(self, frame: Frame | None, names: list[str], only_derived: bool = False) -> list[str]:
        tainted: set[Node] = set()
        for node in self._case.production.nodes:
            is_a_source = node.site.frame == frame and (node.site.derived or not only_derived)
            if is_a_source or not tainted.isdisjoint(node.inputs):
                tainted.add(node)
        return [name for name in names if self._case.production.results[name] in tainted]

    def _likeliest(self, suspects: list[Node], names: list[str]) -> Node | None:
        """Among the lines that reach the most results, the one with the most to get wrong, and early ones first."""
        by_line = collections.defaultdict(list)
        for node in suspects:
            by_line[node.site.frame].append(node)
        lines = list(by_line)[:24]

        def node_weight(node: Node) -> float:
            if self._is_idle(node):
                return 3
            return 0.4 if only_moves(node) else 1

        def weight(position: int) -> tuple[int, float]:
            nodes = {(n.name, n.site.expression): n for n in by_line[lines[position]] if n.inputs}.values()
            size = sum(map(node_weight, nodes))
            return len(self._reached(lines[position], names)), size * 0.9**position if self._samples else -position

        if not lines:
            return None
        nodes = by_line[lines[max(range(len(lines)), key=weight)]]
        return next((node for node in nodes if not only_moves(node) and node.inputs), nodes[0])

    def _is_idle(self, node: Node) -> bool:
        """A copy that is never written to serves no purpose, so something may be missing there."""
        is_a_copy = node.name == "clone" and not node.kwargs and not node.site.derived
        return is_a_copy and not any(write.before is node for write in self._history.writes)

    def _dropped(self, goal: Goal) -> Node | None:
        """A node that nothing uses, although it has the value that is wanted."""
        used = set(self._case.production.nodes)
        unused = [n for n in self._made if n not in used and n.site.stack and not n.site.derived and not only_moves(n)]
        return next(iter(symptoms.most_alike(self._values, goal.expected, unused)), unused[-1] if unused else None)

    def _line_value(self, node: Node, goal: Goal) -> Node:
        """The last node of the statement that `node` belongs to."""
        for later in self._suspects(goal.actual):
            is_plumbing = later.op is operator.getitem or later.name == "as_strided_scatter"
            if later.site.stack == node.site.stack and node in later.inputs and not is_plumbing:
                node = later
        return node

    def _counterpart(self, goal: Goal, shown: Node) -> Goal:
        """The reference's node that is nearly what the faulty line computes. Failing that, the goal itself."""
        theirs = [n for n in self._suspects(goal.expected) if not only_moves(n) and isinstance(n.meta, Meta)]
        alike = symptoms.most_alike(self._values, shown, theirs, at_least=0.8) if shown is not goal.actual else []
        if alike:
            return Goal(shown, alike[0])
        return Goal(goal.actual if self._samples else shown, theirs[-1] if theirs else goal.expected)
