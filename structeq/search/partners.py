"""Guessing which of the reference's recurrences each of production's runs in lockstep with, and in which layout."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from structeq.ir.graph import contiguous_strides
from structeq.logic.induction import Partners, can_be_partners
from structeq.logic.prover import stand_in
from structeq.normalise.loops import Dim
from structeq.normalise.nest import NormalGraph, Region, nests_under
from structeq.search.axes import Axes, Axis

_MAX_PAIRINGS = 2
_MAX_PERMUTED = 6  # recurrences


def partners_of(reference: NormalGraph, production: NormalGraph) -> Iterator[list[Partners]]:
    """In the order in which the programs compute them, and then in others."""
    theirs, own = reference.recurrences, production.recurrences
    orders = itertools.permutations(theirs) if len(theirs) <= _MAX_PERMUTED else iter([tuple(theirs)])
    fitting = (order for order in orders if len(order) == len(own) and all(map(can_be_partners, own, order)))
    axes = None
    for order in itertools.islice(fitting, _MAX_PAIRINGS):
        axes = axes or _axes_of(reference, production)
        factors = (tuple(axes.factors_of(side.before, side.shape[2]) for side in pair) for pair in zip(order, own))
        yield [Partners(*pair, _layout(*both)) for pair, both in zip(zip(order, own), factors)]


def _axes_of(reference: NormalGraph, production: NormalGraph) -> Axes:
    """The programs' axes meet in their variables and their results."""
    pairs = [(region, production.results[name]) for name, region in reference.results.items()]
    for own in (*reference.recurrences, *production.recurrences):
        around, count, size = own.shape
        first = own.before.box._replace(sizes=(around, size), strides=(count * size, 1)).canonical()
        pairs += [(Region(own.before, own.before.box), own.after), (Region(own.before, first), own.initial)]
        pairs.append((Region(own.final, own.final.box), own.initial))
    same = functools.partial(stand_in, {}, {})
    nodes = nests_under(region.node for region in itertools.chain(*pairs))
    return Axes([node for node in nodes if same(node) is node], same, pairs)


def _layout(theirs: Sequence[Axis], own: Sequence[Axis]) -> Dim:
    """Factors that nothing relates pair by size. If some are left even so, the layouts are taken to be alike."""
    strides = contiguous_strides(tuple(axis.size for axis in theirs))
    free, steps = dict(enumerate(theirs)), dict[int, int]()
    for is_related in (lambda a, b: a is b, lambda a, b: a.size == b.size):
        for place, axis in enumerate(own):
            partner = next((other for other, known in free.items() if is_related(axis, known)), None)
            if place not in steps and partner is not None:
                steps[place] = strides[partner]
                del free[partner]
    if free or len(steps) < len(own):
        return ((math.prod(axis.size for axis in own), 1),)
    return tuple((axis.size, steps[place]) for place, axis in enumerate(own))
