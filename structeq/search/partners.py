"""Guessing which of the reference's recurrences each of production's runs in lockstep with."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from structeq.logic.induction import can_be_partners
from structeq.normalise.nest import Recurrence

_MAX_PAIRINGS = 2
_MAX_PERMUTED = 6  # recurrences


def partners_of(
    theirs: Sequence[Recurrence], own: Sequence[Recurrence]
) -> Iterator[list[tuple[Recurrence, Recurrence]]]:
    """In the order in which the programs compute them, and then in others."""
    if len(theirs) == len(own):
        orders = itertools.permutations(theirs) if len(theirs) <= _MAX_PERMUTED else iter([tuple(theirs)])
        fitting = (order for order in orders if all(map(can_be_partners, own, order)))
        yield from (list(zip(order, own)) for order in itertools.islice(fitting, _MAX_PAIRINGS))
