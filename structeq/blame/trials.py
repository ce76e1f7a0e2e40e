"""Trying out changes to production's nodes: does one result then come out as the reference's?"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from structeq.blame.evidence import Values, as_numbers
from structeq.core.graph import Draw, Node, Position, ancestors, map_nodes
from structeq.core.precision import widened

Read = Callable[[Node], Any]
Change = Callable[[Node, Read], Any]
"""Gives a node's new value, from the values of other nodes."""

_BUDGET = 250_000  # evaluations of one small node
_ELEMENTS_PER_UNIT = 4096
_FITTING_STEPS = 8


class OutOfTrials(Exception):
    pass


class Goal(NamedTuple):
    """A node of production's, and the reference's that it ought to equal."""

    actual: Node
    expected: Node


def compute(op: Any, args: Any, kwargs: Mapping[str, Any], read: Read) -> Any:
    options = {name: widened(value) if isinstance(value, torch.dtype) else value for name, value in kwargs.items()}
    return op(*map_nodes(args, read), **map_nodes(options, read))


def recompute(node: Node, read: Read) -> Any:
    return compute(node.op, node.args, node.kwargs, read)


class Trials:
    def __init__(self, goal: Goal, samples: Sequence[Values], is_settled: Callable[[Node], bool]) -> None:
        """`samples` hold both graphs' values on each input. No change reaches behind the nodes that are settled."""
        self._samples, self._is_settled, self._budget = samples, is_settled, _BUDGET
        self.aim_at(goal)

    def aim_at(self, goal: Goal) -> None:
        self.goal = goal
        nodes = ancestors([goal.actual], stop=self._is_settled)
        self._nodes = [node for node in nodes if not isinstance(node.op, Draw | Position)]
        self._affected = functools.lru_cache(maxsize=64)(self._find_affected)
        self._errors = [self._error({}, values) for values in self._samples]

    def _find_affected(self, changed: frozenset[Node]) -> list[Node]:
        affected, reached = [], set(changed)
        for node in self._nodes:
            if node in reached or not reached.isdisjoint(node.inputs):
                reached.add(node)
                affected.append(node)
        return affected

    def _error(self, changes: Mapping[Node, Change], values: Values) -> torch.Tensor | None:
        """How far off the goal is after the changes. None if they do not fit."""
        fresh: Values = {}

        def read(node: Node) -> Any:
            return fresh[node] if node in fresh else values[node]

        if self._budget < 0:
            raise OutOfTrials
        try:
            for node in self._affected(frozenset(changes)):
                self._budget -= 1 + getattr(node.meta, "numel", 0) // _ELEMENTS_PER_UNIT
                fresh[node] = changes.get(node, recompute)(node, read)
            actual, expected = as_numbers(read(self.goal.actual)), as_numbers(values[self.goal.expected])
            return None if actual is None or expected is None else actual.reshape(-1) - expected.reshape(-1)
        except Exception:  # most changes give some op arguments that it rejects
            return None

    def _is_small(self, error: torch.Tensor | None, sample: int) -> bool:
        before, expected = self._errors[sample], as_numbers(self._samples[sample].get(self.goal.expected))
        if error is None or before is None or expected is None:
            return sample > 0 and before is None
        noise = 1e-6 * float(expected.norm())
        return float(error.norm()) <= max(
            1e-4 * float(before.norm()), min(noise, float(before.norm()) / 20) if sample == 0 else noise
        )

    def repairs(self, changes: Mapping[Node, Change]) -> bool:
        return all(self._is_small(self._error(changes, values), k) for k, values in enumerate(self._samples))

    def fit(self, changes: Callable[[float], Mapping[Node, Change]], start: float) -> float | None:
        """The number for which the changes repair the goal, by the secant method. `start` changes nothing."""
        old, old_error, new = start, self._errors[0], start * 1.01 or 1e-3
        for step in range(_FITTING_STEPS):
            error = self._error(changes(new), self._samples[0])
            if error is None or old_error is None or not float((slope := error - old_error).norm()):
                break
            if step and self._is_small(error, 0) and float(slope.norm()) < 1e-3 * float(self._errors[0].norm()):  # type: ignore[union-attr]
                break
            share = float(slope @ error / (slope @ slope))
            if (
                step < 2
                and float((error - share * slope).norm()) > 0.9 * float(error.norm())
                and not self._is_small(error, 0)
            ):
                return None
            old, old_error, new = new, error, new - share * (new - old)
        return new if self.repairs(changes(new)) else None
