"""Taking the loops out of a normal graph.

The equations of a recurrence have one solution, so whatever meets them can stand for its leaves. Each rule puts such a
value there, and adds to the graph what the prover must show for it to meet them.

| rule | the carried value is | to show |
| --- | --- | --- |
| fold | its start and the terms so far, joined by `+`, `max`, `min` or `or` | nothing: the body is read as that op |
| delay | what the trip before computed, if that does not read it | nothing |
| scaled sum | a known scale times a running sum | the base, and the step for any value of the sum |
| lockstep | what a loop of the reference carries | that both bodies are equal, whatever earlier trips left |
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from structeq.index.strided import merge_contiguous
from structeq.normalise import folding, loops
from structeq.normalise.builder import Builder
from structeq.normalise.nest import Nest, NormalGraph, Recurrence, Region, nests_under
from structeq.normalise.recurrences import Moments, moments_of
from structeq.normalise.rules.layout import concatenate
from structeq.normalise.substitution import Substitution
from structeq.normalise.value import Number, Value

_TRIPS = 1  # the dimension
_FOLDS = frozenset({"add", "maximum", "minimum", "or"})
_MAX_DEPTH = 64  # of the ops between a carried value and its update


class Shift(NamedTuple):
    """The scale `function(-rate * state)`, for another carried tensor, such as a running maximum."""

    state: Recurrence
    offset: int
    elements: loops.Dim  # with the offset: the state's element for each of the scaled tensor's
    function: str  # `exp` or `exp2`
    rate: Value


class ScaledSum(NamedTuple):
    """A guess. The scale is the product of the shifts, and of the exponential of the gates so far."""

    shifts: Sequence[Shift]
    gate: Value | None
    term: Value  # without the shifts


Guess = Callable[[Builder, Recurrence, Sequence[Recurrence]], ScaledSum | None]


class _Solution(NamedTuple):
    before: Value
    final: Value
    steps: Sequence[tuple[Value, Value]] = ()


def closed_forms(graph: NormalGraph, builder: Builder, guess: Guess | None) -> tuple[NormalGraph, Substitution] | None:
    """The graph without the recurrences that have one now. None if none has. Raises `Circular`."""
    replacements, steps = dict[Nest, Nest](), list(graph.steps)
    for recurrence in graph.recurrences:
        builder.origin = next(iter(recurrence.after.node.origins or recurrence.before.origins), None)
        solution = _folded(builder, recurrence)
        if solution is None and guess and (guessed := guess(builder, recurrence, graph.recurrences)):
            solution = _scaled(builder, recurrence, guessed)
        if solution is None:
            continue
        before, final = builder.copy(solution.before).node, builder.copy(solution.final).node
        if not _leads_back(recurrence, [before, final], replacements):
            replacements |= {recurrence.before: before, recurrence.final: final}
            steps += [(left.region, right.region) for left, right in solution.steps]
    builder.origin = None
    if not replacements:
        return None
    substitution = Substitution(builder, replacements)
    return substitution.graph(dataclasses.replace(graph, steps=steps)), substitution


def _leads_back(recurrence: Recurrence, roots: list[Nest], replacements: Mapping[Nest, Nest]) -> bool:
    seen, oldest = set[Nest](), recurrence.before.serial
    while roots:
        reached = set(nests_under(roots, lambda node: node in seen or node.serial < oldest)) - seen
        seen.update(reached)
        roots = [replacements[node] for node in reached if node in replacements]
    return recurrence.before in seen or recurrence.final in seen


def readers_of(leaf: Nest, root: Nest) -> set[Nest]:
    """The leaf, and the nodes beneath the root that depend on it."""
    readers = {leaf}
    for node in nests_under([root], lambda node: node.serial < leaf.serial):
        if any(operand.node in readers for operand in node.operands):
            readers.add(node)
    return readers


# Folds.


class _Fold(NamedTuple):
    """A value as `op(carried, term)`. With no op, it is the carried value itself."""

    op: str | None = None
    term: Value | None = None


def _folded(builder: Builder, recurrence: Recurrence) -> _Solution | None:
    moments = moments_of(builder, recurrence)
    readers = readers_of(recurrence.before, moments.after.node)
    if moments.after.node not in readers:
        return _shifted(builder, recurrence, moments.after)
    fold = _as_a_fold(moments.after, moments.before, readers, 0)
    if fold is None:
        return None
    if fold.op is None or fold.term is None:
        return _Solution(moments.initial.expand(recurrence.shape), moments.initial)
    running = _running(builder, fold.op, moments.initial, fold.term.to(moments.before.dtype), recurrence.runs_backwards)
    return _Solution(running.before, running.final)


def _as_a_fold(value: Value, before: Value, readers: set[Nest], depth: int) -> _Fold | None:
    value = value.forwarded()
    node = value.node
    if value.region == before.region:
        return _Fold()
    only_rounds = all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in (node.dtype, before.dtype))
    if (
        node.op not in _FOLDS | {"cast", "where"}
        or depth > _MAX_DEPTH
        or not (only_rounds or node.dtype == before.dtype)
    ):
        return None
    operands = folding.operands_of(value) or []
    carrying = [operand for operand in operands if operand.node in readers]
    folds = [_as_a_fold(operand, before, readers, depth + 1) for operand in carrying]
    ops = {fold.op for fold in folds if fold and fold.op} | ({node.op} & _FOLDS)
    if not folds or None in folds or len(ops) > 1:
        return None
    if not ops:
        return _Fold() if node.op == "cast" or carrying == operands[1:] else None
    (op,), terms = ops, [fold and fold.term for fold in folds]
    if node.op == "where":
        chosen = [value.like(_neutral(op, value.dtype)) if term is None else term for term in terms]
        return _Fold(op, operands[0].to(torch.bool).where(*chosen)) if carrying == operands[1:] else None
    if len(carrying) > 1:
        return None
    others = [*(term for term in terms if term is not None), *(own for own in operands if own is not carrying[0])]
    return _Fold(op, functools.reduce(lambda left, right: left.apply(op, right), others))


def _neutral(op: str, dtype: torch.dtype) -> Number:
    if op in ("add", "or"):
        return 0
    if dtype.is_floating_point:
        return -math.inf if op == "maximum" else math.inf
    return torch.iinfo(dtype).min if op == "maximum" else torch.iinfo(dtype).max


def _running(builder: Builder, op: str, initial: Value, terms: Value, runs_backwards: bool) -> Moments:
    count = terms.shape[_TRIPS]
    ahead = builder.iota([count, count, 1], [1, -1, 0] if runs_backwards else [-1, 1, 0])
    earlier = (ahead < 0).where(terms.unsqueeze(_TRIPS), _neutral(op, terms.dtype))
    before = initial.apply(op, _reduced(op, earlier, _TRIPS + 1).squeeze([_TRIPS + 1]))
    return Moments(initial, before, before.apply(op, terms), initial.apply(op, _reduced(op, terms, _TRIPS)))


def _reduced(op: str, terms: Value, dim: int) -> Value:
    if op != "minimum":
        return {"add": terms.sum, "maximum": terms.max, "or": terms.any}[op]([dim])
    if terms.dtype.is_floating_point:
        return -(-terms).max([dim])
    return -1 - (-1 - terms).max([dim])  # which wraps for no integer


# Scaled sums.


def _scaled(builder: Builder, recurrence: Recurrence, guess: ScaledSum) -> _Solution | None:
    """Until a shift has left -inf, the value is still the initial one, and the sum is 0."""
    own, dtype, term = moments_of(builder, recurrence), recurrence.before.dtype, guess.term
    one, never = builder.constant(1, dtype), builder.constant(False, torch.bool)
    scales, unstarted = [one] * 4, [never] * 4  # at each of the moments
    for shift in guess.shifts:
        if (states := _states(builder, shift, recurrence)) is None:
            return None
        rate = shift.rate.narrow(_TRIPS, 0, 1)
        for moment, state in enumerate(states):
            is_lowest = state.equals(-math.inf)
            scales[moment] *= (-rate * is_lowest.where(0, state)).apply(shift.function)
            unstarted[moment] |= is_lowest
    if guess.gate is not None:
        exponents = _running(builder, "add", own.initial.like(0), guess.gate, recurrence.runs_backwards)
        scales = [scale * exponent.apply("exp") for scale, exponent in zip(scales, exponents)]
        term = term * (-exponents.after).apply("exp")

    def value_at(moment: int, total: Value) -> Value:
        scaled = (scales[moment] * total).to(dtype)
        return scaled if own.initial.number == 0 else unstarted[moment].where(own.initial, scaled)

    start = own.initial if own.initial.number == 0 else unstarted[0].where(0, own.initial / scales[0])
    sums = _running(builder, "add", start, term.expand(recurrence.shape), recurrence.runs_backwards)
    any_sum = builder.unknown("sum", recurrence.shape, dtype)
    so_far = unstarted[1].where(0, any_sum)
    body = Substitution(builder, {recurrence.before: builder.copy(value_at(1, so_far)).node})
    steps = [
        (value_at(0, start), own.initial),
        (value_at(2, so_far + term), body.value(own.after)),
        (unstarted[2].where(0, so_far + term), so_far + term),
    ]
    return _Solution(value_at(1, sums.before), value_at(3, sums.final), steps)


def _states(builder: Builder, shift: Shift, scaled: Recurrence) -> list[Value] | None:
    """The shift's tensor at each moment, with the scaled tensor's shape."""
    state, box = shift.state, loops.box_of(shift.offset, (shift.elements,))
    is_alike = (state.shape[:2], state.runs_backwards) == (scaled.shape[:2], scaled.runs_backwards)
    if not is_alike or box.numel != scaled.shape[2] or box.bounds[0] < 0 or box.bounds[1] >= state.shape[2]:
        return None
    wholes = map(builder.copy, moments_of(builder, state))
    return [_laid_out(whole, shift.elements, shift.offset) for whole in wholes]


# Lockstep.


class Partners(NamedTuple):
    reference: Recurrence
    production: Recurrence
    layout: loops.Dim  # where the reference keeps each of production's elements


def in_lockstep(
    graphs: Sequence[NormalGraph], builder: Builder, partners: Sequence[Partners], hides_updates: bool
) -> list[tuple[NormalGraph, Substitution]]:
    """Both recurrences of each pair are read as one unknown, which has a row for each trip.

    With `hides_updates`, the rest of a trip reads the unknown too, in the place of the nest that computes it.
    """
    for side, graph in enumerate(graphs):
        if sorted(id(pair[side]) for pair in partners) != sorted(map(id, graph.recurrences)):
            raise AssertionError("each recurrence needs one partner")
    replacements: tuple[dict[Nest, Nest], ...] = {}, {}
    updates: tuple[list[Region], ...] = [], []
    for theirs, own, layout in partners:
        box = loops.box_of(0, (layout,))
        if (
            not can_be_partners(theirs, own)
            or not box.is_nested
            or (box.numel, *box.bounds) != (own.shape[2], 0, own.shape[2] - 1)
        ):
            raise AssertionError("two recurrences that are not alike were proposed as partners")
        unknown = builder.unknown("carried", theirs.shape, theirs.before.dtype)
        for recurrence, after, replaced in zip((theirs, own), (unknown, _laid_out(unknown, layout)), replacements):
            before, final, _ = _shifted(builder, recurrence, after)
            replaced |= {recurrence.before: builder.copy(before).node, recurrence.final: builder.copy(final).node}
            node, elements = recurrence.after
            if (
                hides_updates
                and node.operands
                and loops.flattened(elements.offset, loops.dims_of(*elements[1:])) == node.box.canonical()
            ):
                replaced[node] = builder.copy(after).node
        updates[0].append(theirs.after)
        updates[1].append(own.after)
    substitutions = [Substitution(builder, replaced) for replaced in replacements]
    expected, actual = (list(map(substitution.beneath, own)) for substitution, own in zip(substitutions, updates))
    for place, (theirs, _, layout) in enumerate(partners):
        update = builder.copy(builder.view(expected[place], theirs.shape, theirs.before.dtype))
        expected[place] = _laid_out(update, layout).region
    return [
        (dataclasses.replace(substitution.graph(graph), carried=carried), substitution)
        for graph, substitution, carried in zip(graphs, substitutions, (expected, actual))
    ]


def _laid_out(whole: Value, elements: loops.Dim, offset: int = 0) -> Value:
    return whole.with_dims((*whole.dims[:2], merge_contiguous(elements)), offset).forwarded()


def _shifted(builder: Builder, recurrence: Recurrence, after: Value) -> _Solution:
    """Given its values after each trip."""
    initial, rest = moments_of(builder, recurrence).initial, recurrence.shape[_TRIPS] - 1
    if recurrence.runs_backwards:
        return _Solution(
            concatenate(builder, [after.narrow(_TRIPS, 1, rest), initial], _TRIPS), after.narrow(_TRIPS, 0, 1)
        )
    return _Solution(
        concatenate(builder, [initial, after.narrow(_TRIPS, 0, rest)], _TRIPS), after.narrow(_TRIPS, rest, 1)
    )


def can_be_partners(first: Recurrence, second: Recurrence) -> bool:
    dtypes = first.before.dtype, second.before.dtype
    only_round = all(dtype.is_floating_point and dtype.itemsize > 1 for dtype in dtypes)
    is_alike = (first.shape, first.runs_backwards) == (second.shape, second.runs_backwards)
    return is_alike and (only_round or dtypes[0] == dtypes[1])
