"""Holding claims against their instances. Floats raise a suspicion, and only exact arithmetic confirms it."""

from __future__ import annotations

import collections
from collections.abc import Callable
from typing import Literal

import numpy as np

from structeq.ir.findings import Check
from structeq.logic.second_opinion.arithmetic import CoarseFloats, Floats
from structeq.logic.second_opinion.axes import Axes
from structeq.logic.second_opinion.claims import CannotEvaluate, Claim
from structeq.logic.second_opinion.enclosures import Enclosures, exactly
from structeq.logic.second_opinion.evaluation import Evaluation
from structeq.logic.second_opinion.instances import Array, Drawing, Instances, allows
from structeq.logic.second_opinion.shortening import shortened
from structeq.logic.second_opinion.thresholds import Thresholds, thresholds_of

Outcome = Literal["holds", "fails", "open"]

# Elements that are computed for one instance.
_SHORT = 1_500
_LONGEST = 400_000

# For all the instances of one claim.
_USUAL_ELEMENTS = 40_000
_MAX_EXACT_ELEMENTS = 20_000  # after the first suspect

# Instances of one claim.
_FEWEST = 8
_WITHOUT_CASES = 16
_WITH_CASES = 192
_MAX_SUSPECTS = 6

_TOLERANCE = 1e-11
_GROSS = 1e-9  # of the largest value
_STEADINESS = 30  # how many times greater a gap must be than what coarser floats do to it


class SecondOpinion:
    def __init__(self) -> None:
        self.counts: collections.Counter[Check] = collections.Counter()
        self.disputed: Claim | None = None
        self._rng = np.random.default_rng(0)

    def accepts(self, claim: Claim, is_proved: Callable[[Claim], bool]) -> bool:
        """False if an instance refutes it, and from then on, since the algebra is then known to be wrong.

        `is_proved` asks the algebra about another claim.
        """
        if self.disputed is None:
            with np.errstate(all="ignore"):
                check = self._check(claim, is_proved)
            if check is None:
                self.disputed = claim
            else:
                self.counts[check] += 1
        return self.disputed is None

    def _check(self, claim: Claim, is_proved: Callable[[Claim], bool]) -> Check | None:
        """By the cheapest way that tells. None if the claim is false."""
        axes, thresholds = Axes(claim), thresholds_of(claim)
        is_long = axes.elements > _SHORT and any(axis.is_positional and axis.is_reduced for axis in axes.all)
        outcome: Outcome = "open"
        if is_long and (in_runs := Axes(claim)).cut_into_runs(thresholds.integers):
            outcome = self._outcome(claim, in_runs, thresholds)
        if outcome == "open":
            outcome = self._outcome(claim, axes, thresholds)
            # In full, long axes leave room for few instances, which may miss a threshold.
            on_short_axes = self._on_short_axes(claim, axes, is_proved) if is_long and outcome != "fails" else "open"
            if on_short_axes == "fails":
                return None
            if on_short_axes == "holds" and outcome == "open":
                return "checked_on_shorter_axes"
        return None if outcome == "fails" else "checked" if outcome == "holds" else "not_checked"

    def _on_short_axes(self, claim: Claim, axes: Axes, is_proved: Callable[[Claim], bool]) -> Outcome:
        short = shortened(claim, axes)
        outcome = self._outcome(short, Axes(short), thresholds_of(short))
        return "open" if outcome == "fails" and not is_proved(short) else outcome

    def _outcome(self, claim: Claim, axes: Axes, thresholds: Thresholds) -> Outcome:
        elements = axes.elements
        if elements > _LONGEST:
            return "open"
        count = max(_FEWEST, min(_USUAL_ELEMENTS // elements, _WITH_CASES if thresholds.has_cases else _WITHOUT_CASES))
        instances = Drawing(claim, axes, thresholds, count, self._rng).instances()
        try:
            agreeing, suspects = _screened(claim, axes, instances, is_costly=elements > _MAX_EXACT_ELEMENTS)
            examined = suspects[: min(_MAX_SUSPECTS, 1 + _MAX_EXACT_ELEMENTS // elements)]
            if any(_refutes(claim, axes, instances.only(index)) for index in examined):
                return "fails"
        except CannotEvaluate:
            return "open"
        return "holds" if agreeing > len(suspects) - len(examined) else "open"


def _screened(claim: Claim, axes: Axes, instances: Instances, is_costly: bool) -> tuple[int, list[int]]:
    """In floats: on how many instances the sides are defined and agree, and on which they seem to differ.

    Where exact arithmetic is costly, it is kept for gaps that rounding hardly explains.
    """

    def in_each(truths: Array) -> Array:
        found: Array = truths.reshape(-1, truths.shape[-1]).any(0) | np.zeros(instances.size, dtype=bool)
        return found

    left, right = Evaluation(claim, axes, instances, Floats()).sides()
    gap = np.abs(left - right)
    is_defined, differs = in_each(np.isfinite(gap)), gap > _TOLERANCE * (np.abs(left) + np.abs(right))
    if not differs.any():
        return int(is_defined.sum()), []
    coarse_left, coarse_right = Evaluation(claim, axes, instances, CoarseFloats()).sides()
    noise = np.abs(coarse_left - left) + np.abs(coarse_right - right)
    if is_costly:
        is_suspect = in_each(gap > _STEADINESS * noise + _GROSS * np.nanmax(np.abs(left) + np.abs(right)))
        return int((is_defined & ~is_suspect).sum()), np.flatnonzero(is_suspect).tolist()
    is_suspect = in_each(differs & (gap > _STEADINESS * noise))
    if not is_suspect.any() and not (is_defined & ~in_each(differs)).any():  # rounding may hide anything
        is_suspect = is_defined & (np.cumsum(is_defined) == 1)
    return int((is_defined & ~is_suspect).sum()), np.flatnonzero(is_suspect).tolist()


def _refutes(claim: Claim, axes: Axes, instance: Instances) -> bool:
    """Whether the instance is one that the claim is about, and its sides are defined and certainly differ."""
    values = {}
    for block, floats in instance.values.items():
        if not np.isfinite(floats).all():
            return False
        numbers = {value: instance.meanings.get(value) or exactly(value) for value in np.unique(floats).tolist()}
        if not all(allows(claim.unknowns[block], number) for number in numbers.values()):
            return False
        values[block] = np.frompyfunc(numbers.__getitem__, 1, 1)(floats)
    arithmetic = Enclosures()
    left, right = Evaluation(claim, axes, instance._replace(values=values), arithmetic).sides()
    return bool((np.abs(arithmetic.compare(left, right)) == 1).any())
