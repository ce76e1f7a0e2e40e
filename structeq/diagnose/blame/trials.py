"""Trying out changes to production's nodes: do results then come out as the reference's?"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from structeq.diagnose.blame.evidence import TOLERANCE, Values, as_numbers
from structeq.ir.graph import Draw, Node, Opaque, Position, ancestors, map_nodes, op_names
from structeq.ir.precision import widened
from structeq.runtime import private

Read = Callable[[Node], Any]
Change = Callable[[Node, Read], Any]
"""Gives a node's new value, from the values of other nodes."""
Changes = Mapping[Node, Change]

_ELEMENTS_PER_UNIT = 4096
_FITTING_STEPS = 8
_CHECKING = op_names("""
    sum mean amax amin max min any all argmax argmin cumsum logsumexp var _softmax _log_softmax topk sort mm bmm addmm
    baddbmm mv dot cat stack flip roll tril triu repeat clone _to_copy masked_fill index index_select index_add gather
    index_put scatter scatter_add embedding as_strided_scatter constant_pad_nd arange full full_like zeros_like
    floor_divide nll_loss_forward
""")


class OutOfTrials(Exception):
    pass


class Budget:
    """In evaluations of one small node."""

    def __init__(self, amount: int) -> None:
        self._left = amount

    def spend(self, nodes: Sequence[Node]) -> None:
        self._left -= 2 + sum(1 + getattr(node.meta, "numel", 0) // _ELEMENTS_PER_UNIT for node in nodes)
        if self._left < 0:
            raise OutOfTrials


class Goal(NamedTuple):
    """A node of production's, and the reference's that it ought to equal."""

    actual: Node
    expected: Node


def checks_its_arguments(node: Node) -> bool:
    """Other kernels, such as a pooling's backward, trust their indices and sizes, and crash the process on bad ones."""
    op = node.op
    is_plain = isinstance(op, private.Op) and (op.is_view or torch.Tag.pointwise in op.tags)
    return is_plain or node.name in _CHECKING or op is operator.getitem


def compute(node: Node, op: Any, args: Any, kwargs: Mapping[str, Any], read: Read) -> Any:
    """A call in the node's place. Every trial reaches a kernel through here."""
    options = {name: widened(value) if isinstance(value, torch.dtype) else value for name, value in kwargs.items()}
    if checks_its_arguments(node) or not isinstance(node.op, private.Op | Opaque):
        return op(*map_nodes(args, read), **map_nodes(options, read))
    schema = private.schema(node.op.op if isinstance(node.op, Opaque) else node.op)
    names = [parameter.name for parameter in schema.arguments]
    traced = dict(zip(names, node.args)) | node.kwargs
    positional = [_as_traced(value, traced.get(name), read) for name, value in zip(names, args)]
    return op(*positional, **{name: _as_traced(value, traced.get(name), read) for name, value in options.items()})


def _as_traced(argument: Any, traced: Any, read: Read) -> Any:
    """The argument's value, if it has the shape and dtype that the op was validated for, and holds no other indices."""
    if isinstance(argument, list | tuple) and isinstance(traced, list | tuple):
        return [_as_traced(item, model, read) for item, model in zip(argument, traced, strict=True)]
    if not isinstance(argument, Node | torch.Tensor):
        return argument
    value = read(argument) if isinstance(argument, Node) else argument
    fits = isinstance(traced, Node) and value.shape == traced.meta.shape
    if not fits or widened(value.dtype) != widened(traced.meta.dtype):
        raise ValueError("the op was not validated for this operand")
    if argument is not traced and value.dtype in (torch.int32, torch.int64):
        raise ValueError("the op trusts its indices")
    return value.contiguous()


def recompute(node: Node, read: Read) -> Any:
    return compute(node, node.op, node.args, node.kwargs, read)


class Trials:
    def __init__(self, goals: Sequence[Goal], samples: Sequence[Values], budget: Budget) -> None:
        """`samples` hold both graphs' values on each input, the counterexample first."""
        self.goals, self._budget = goals, budget
        self._samples = [values for values in samples if all(node in values for goal in goals for node in goal)]
        nodes = ancestors(goal.actual for goal in goals)
        self._nodes = [node for node in nodes if not isinstance(node.op, Draw | Position)]
        self._affected = functools.lru_cache(maxsize=64)(self._find_affected)
        self._wanted = [[as_numbers(values[goal.expected]) for goal in goals] for values in self._samples]
        self._before = [self._errors({}, sample) for sample in range(len(self._samples))]

    def _find_affected(self, changed: frozenset[Node]) -> list[Node]:
        affected, reached = [], set(changed)
        for node in self._nodes:
            if node in reached or not reached.isdisjoint(node.inputs):
                reached.add(node)
                affected.append(node)
        return affected

    def _errors(self, changes: Changes, sample: int) -> list[torch.Tensor] | None:
        """How far off each goal is after the changes. None if they do not fit."""
        values, fresh, affected = self._samples[sample], Values(), self._affected(frozenset(changes))

        def read(node: Node) -> Any:
            return fresh[node] if node in fresh else values[node]

        try:
            for position, node in enumerate(affected):
                is_trusting = not checks_its_arguments(node)
                if is_trusting and any(_has_other_indices(fresh.get(n), values[n]) for n in node.inputs):
                    return None
                value = changes.get(node, recompute)(node, read)
                fresh[node] = value
                if len(changes) == 1 and not position and _is_unchanged(value, values[node]):
                    break
            if any(read(goal.actual).shape != values[goal.actual].shape for goal in self.goals):
                return None
            found = [as_numbers(read(goal.actual)) for goal in self.goals]
            return [
                torch.zeros(1) if actual is None or wanted is None else actual.reshape(-1) - wanted.reshape(-1)
                for actual, wanted in zip(found, self._wanted[sample])
            ]
        except Exception:  # most changes give some op arguments that it rejects
            return None
        finally:
            self._budget.spend(affected[: len(fresh)])

    def _are_right(self, errors: list[torch.Tensor] | None, sample: int) -> list[bool]:
        before = self._before[sample]
        if errors is None or before is None:
            return [before is None and sample > 0] * len(self.goals)
        verdicts = []
        for error, old, wanted in zip(errors, before, self._wanted[sample]):
            size = float(wanted.norm()) if wanted is not None else 0
            noise, earlier = TOLERANCE * size, min(float(old.norm()), size or math.inf)
            must_shrink = sample == 0 and len(self.goals) == 1
            verdicts.append(
                float(error.norm()) <= max(1e-4 * earlier, min(noise, earlier / 20) if must_shrink else noise)
            )
        return verdicts

    def right_after(self, changes: Changes) -> list[bool]:
        """For each goal, whether it is met on every sample."""
        verdicts = [self._are_right(self._errors(changes, k), k) for k in range(len(self._samples))]
        return list(map(all, zip(*verdicts))) if verdicts else [False] * len(self.goals)

    def repairs(self, changes: Changes) -> bool:
        samples = range(len(self._samples))
        return bool(samples) and all(all(self._are_right(self._errors(changes, k), k)) for k in samples)

    def fit(self, changes: Callable[[float], Changes], start: float) -> float | None:
        """The number for which the changes repair the first goal, by the secant method. `start` changes nothing."""
        if not self._samples or self._before[0] is None:
            return None
        initial = self._before[0][0]
        old, old_error, new = start, initial, start * 1.01 or 1e-3
        for step in range(_FITTING_STEPS):
            errors = self._errors(changes(new), 0)
            if errors is None or not float((slope := errors[0] - old_error).norm()):
                break
            error, is_right = errors[0], self._are_right(errors, 0)[0]
            if step and is_right and float(slope.norm()) < 1e-3 * float(initial.norm()):
                break
            share = float(slope @ error / (slope @ slope))
            if step < 2 and float((error - share * slope).norm()) > 0.9 * float(error.norm()) and not is_right:
                return None
            old, old_error, new = new, error, new - share * (new - old)
        zero = [0.0] if abs(new) < abs(start) else []
        rounded = [round(new, 2)] if new and abs(round(new, 2) / new - 1) < 1e-4 else []
        return next((number for number in (*zero, *rounded, new) if self.repairs(changes(number))), None)


def _has_other_indices(new: Any, old: Any) -> bool:
    if not isinstance(new, torch.Tensor):
        return False
    return new.dtype in (torch.int32, torch.int64) and bool(new.min() < old.min() or new.max() > old.max())


def _is_unchanged(new: Any, old: Any) -> bool:
    return isinstance(new, torch.Tensor) and new.dtype == old.dtype and torch.equal(new, old)
