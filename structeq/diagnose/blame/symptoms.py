"""Saying in words how a value differs from the reference's."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from structeq.diagnose.blame.evidence import Values, are_close, as_numbers
from structeq.diagnose.blame.trials import Goal
from structeq.ir.findings import Counterexample
from structeq.ir.graph import GENERATOR, Node, Variable, ancestors
from structeq.ir.printing import name_of

_MAX_ALIKE = 3


def most_alike(values: Values, node: Node, others: Iterable[Node], at_least: float = -1) -> list[Node]:
    """The few nodes of the same size whose values correlate best with this one's."""
    own, scores = as_numbers(values.get(node)), {}
    if own is None:
        return []
    for other in others:
        theirs = as_numbers(values.get(other))
        if theirs is not None and theirs.numel() == own.numel():
            a, b = own.reshape(-1), theirs.reshape(-1)
            cosine = float((a @ b).abs() / (a.norm() * b.norm() + 1e-300))
            scores[other] = cosine - 0.1 * float((a - b).norm() / (a.norm() + b.norm() + 1e-300))
    alike = [other for other in scores if scores[other] >= at_least]
    return sorted(alike, key=lambda other: -scores[other])[:_MAX_ALIKE]


def times_too_large(ratio: float) -> str:
    if abs(ratio + 1) < 1e-4:
        return "has the wrong sign"
    size = f"{abs(ratio):.7g} times too large" if abs(ratio) > 1 else f"{1 / abs(ratio):.7g} times too small"
    return f"is {size}" + (", and has the wrong sign" if ratio < 0 else "")


def in_words(result: str, goal: Goal, values: Values, found: Counterexample | None) -> str:
    if result == GENERATOR:
        return "the programs make different random draws"
    is_plain = not goal.actual.site.stack or isinstance(goal.actual.op, Variable)
    if is_plain:
        subject = result
    else:
        name = name_of(goal.actual)
        subject = f"`{name}`" if name else "the value"
    actual, expected = values.get(goal.actual), values.get(goal.expected)
    if not isinstance(actual, torch.Tensor) or not isinstance(expected, torch.Tensor):
        return f"{subject} differs from the reference's" if found else "this is the first line that was not proved"
    if actual.is_floating_point() and bool((actual.isnan().reshape(-1) & ~expected.isnan().reshape(-1)).any()):
        reads_blank = any(node.name.startswith("empty") for node in ancestors([goal.actual]))
        return f"{subject} is NaN" + (", or reads uninitialised memory" if reads_blank else "")
    own, theirs = as_numbers(actual), as_numbers(expected)
    if own is None or theirs is None or own.numel() != theirs.numel():
        return f"{subject} differs from the reference's"
    return f"{subject} {_relation(own, theirs.reshape(own.shape), goal, values, bool(found and found.at_kink))}"


def lacks_a_term(goal: Goal, values: Values) -> Node | None:
    own, theirs = (as_numbers(values.get(node)) for node in goal)
    if own is None or theirs is None or own.numel() != theirs.numel() or own.numel() == 1:
        return None
    for node in reversed(ancestors([goal.expected])[:-1]):
        term = as_numbers(values.get(node))
        fits = term is not None and term.numel() == own.numel() and bool(term.any())
        if term is not None and fits and are_close(own.reshape(-1) + term.reshape(-1), theirs.reshape(-1)):
            return node
    return None


def _relation(own: torch.Tensor, theirs: torch.Tensor, goal: Goal, values: Values, at_kink: bool) -> str:
    if not own.any() or not theirs.any():
        return "should be zero" if own.any() else "is zero, and should not be"
    ratio = float((own * theirs).sum() / (theirs * theirs).sum())
    if own.numel() > 1 and ratio and abs(ratio - 1) > 1e-5 and are_close(own, theirs * ratio):
        return times_too_large(ratio)
    if own.dim() > 1 and own.mT.shape == own.shape and are_close(own.mT, theirs):
        return "is transposed"
    if are_close(own.reshape(-1).sort().values, theirs.reshape(-1).sort().values):
        return "has the right elements in the wrong order"
    if term := lacks_a_term(goal, values):
        return f"lacks a term, the reference's `{name_of(term) or term.name}`"
    differs = ~torch.isclose(own, theirs, rtol=1e-6, atol=1e-9 * float(theirs.abs().mean()))
    for node in ancestors([goal.expected]):
        other = as_numbers(values.get(node))
        if other is None or other.numel() != own.numel() or own.numel() == 1:
            continue
        other = other.reshape(own.shape)
        spots = other[differs].unique().tolist() if isinstance(node.op, Variable) and not differs.all() else []
        if len(spots) == 1 and (int(differs.sum()) > 1 or spots[0].is_integer()):
            return f"is wrong only where {node.name} is {spots[0]:g}"
    if at_kink:
        return "is wrong only at a kink or a tie"
    count = int(differs.sum())
    return "differs from the reference's" + (
        f" in {count} of {own.numel()} elements" if count < own.numel() / 2 else ""
    )
