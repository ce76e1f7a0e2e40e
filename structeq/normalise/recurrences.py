"""What a loop carries, in the normal form: two leaves, and the equations that define them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from structeq.ir.scans import Scan
from structeq.normalise.batching import Batch
from structeq.normalise.builder import Builder
from structeq.normalise.nest import Nest, NormalGraph, Recurrence, Region, nests_under
from structeq.normalise.substitution import Substitution
from structeq.normalise.value import Value


class Moments(NamedTuple):
    """A carried tensor, as `[loops around, trips, elements]`. The first and the last have one trip."""

    initial: Value
    before: Value
    after: Value
    final: Value


def new_leaves(builder: Builder, shape: tuple[int, int, int], dtype: torch.dtype) -> tuple[Nest, Nest]:
    """For the values before each trip, and for the final one."""
    return builder.unknown("carried", shape, dtype).node, builder.unknown("final", [shape[0], shape[2]], dtype).node


def moments_of(builder: Builder, recurrence: Recurrence) -> Moments:
    around, count, size = recurrence.shape
    leaves = [Region(leaf, leaf.box) for leaf in (recurrence.before, recurrence.final)]
    regions = zip((recurrence.initial, leaves[0], recurrence.after, leaves[1]), (1, count, count, 1))
    return Moments(*(builder.view(region, (around, trips, size), recurrence.before.dtype) for region, trips in regions))


def scanned(
    builder: Builder, scan: Scan, arguments: Sequence[Value], run: Callable[[list[Value]], list[Value]]
) -> list[Value]:
    """A scan's results. `run` gives the updates and what is collected, for values of the parameters.

    Raises `NotBatchable`.
    """
    count, origin = scan.count, builder.origin
    initials, rows, shared = scan.by_kind(arguments)
    carried = [builder.variable(parameter.op) for parameter in scan.carried]
    leaves = [new_leaves(builder, (1, count, own.numel), own.dtype) for own in carried]
    batches, slices = {own.node: before for own, (before, _) in zip(carried, leaves)}, []
    for parameter, whole in zip(scan.sliced, rows):
        is_alike_in_all_trips = not any(stride for _, stride in whole.dims[0])
        slices.append(whole.select(0, 0) if is_alike_in_all_trips else builder.variable(parameter.op))
        if not is_alike_in_all_trips:
            batches[slices[-1].node] = builder.copy(whole).node
    known, uses = len(builder.recurrences), len(builder.index_uses)
    results = run([*carried, *slices, *shared])
    inner, inner_uses = builder.recurrences[known:], builder.index_uses[uses:]
    del builder.recurrences[known:], builder.index_uses[uses:]

    builder.origin = origin
    shapes = [(count * own.shape[0], *own.shape[1:]) for own in inner]
    inner_leaves = [new_leaves(builder, shape, own.before.dtype) for own, shape in zip(inner, shapes)]
    for own, (before, final) in zip(inner, inner_leaves):
        batches |= {own.before: before, own.final: final}
    batch = Batch(builder, count, batches)
    values = list(map(batch.value, results))
    recurrences = [
        Recurrence(shape, *new, batch.region(own.initial), batch.region(own.after), own.runs_backwards)
        for own, shape, new in zip(inner, shapes, inner_leaves)
    ]
    for state, new, initial, after in zip(carried, leaves, initials, values):
        recurrences.append(Recurrence((1, count, state.numel), *new, initial.region, after.region))
    builder.index_uses += [use._replace(indices=batch.region(use.indices)) for use in inner_uses]
    builder.recurrences += recurrences
    finals = (builder.view(Region(final, final.box), own.shape, own.dtype) for own, (_, final) in zip(carried, leaves))
    return [*finals, *values[len(carried) :]]


def needed_among(recurrences: Sequence[Recurrence], roots: Iterable[Region]) -> list[Recurrence]:
    """Those whose leaves the roots read, or the others that are needed do."""
    if not recurrences:
        return []
    owners = {leaf: own for own in recurrences for leaf in (own.before, own.final)}
    pending, seen = [region.node for region in roots], set[Nest]()
    while pending:
        reached = [node for node in nests_under(pending, seen.__contains__) if node not in seen]
        seen.update(reached)
        pending = [end.node for node in reached if node in owners for end in (owners[node].initial, owners[node].after)]
    return [own for own in recurrences if own.before in seen or own.final in seen]


def with_one_trip(graph: NormalGraph, builder: Builder) -> Substitution:
    """Not the same values, but the same ops in the same order, from each loop's start to its end."""
    replacements = {}
    for recurrence in graph.recurrences:
        moments = moments_of(builder, recurrence)
        replacements[recurrence.before] = builder.copy(moments.initial.expand(recurrence.shape)).node
        replacements[recurrence.final] = builder.copy(moments.after.narrow(1, 0, 1)).node
    return Substitution(builder, replacements)
