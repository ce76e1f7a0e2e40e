"""A counterexample for programs that are too large to run, from a few elements of their results.

The input is a function of each element's place, so it exists at any size without being stored.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import torch

from structeq.diagnose.refute.elements import Budget, Elements, Unevaluable
from structeq.diagnose.refute.enclosures import is_defined_on
from structeq.diagnose.refute.gaps import QUICK, THOROUGH, Runs, real_gaps
from structeq.ir.findings import Case, Counterexample, Gap
from structeq.ir.graph import GENERATOR, Variable, digest_of
from structeq.ir.intervals import ANY, Interval
from structeq.ir.ways import FINAL
from structeq.normalise.nest import NormalGraph
from structeq.programs.eager import Run
from structeq.runtime.progress import tracked

_READS = 1 << 25  # for all results together
_FEW_READS = 1 << 18  # with these, more elements and more noisy runs are affordable
_MAX_PLACES = 256
_MAX_RESULTS = 8
_LIMITATION = "the programs are too large to run, so only what these elements read was evaluated"


@dataclass(frozen=True)
class _Input:
    """Uniform numbers between two ends. A weight's are scaled down. A buffer may be a variance, so its are positive."""

    low: float
    high: float

    def range_of(self, variable: Variable) -> Interval:
        meta, low, high = variable.meta, self.low, self.high
        if not meta.dtype.is_floating_point:
            low, high = 0, 1
        elif variable.kind == "buffer":
            low, high = 0.5, 2
        elif variable.kind == "parameter" and len(meta.shape) > 1:
            scale = 2 ** (math.prod(meta.shape[1:]).bit_length() // 2 + 2)
            low, high = low / scale, high / scale
        least, most = (default if end is None else end for end, default in zip(variable.bounds, ANY.ends))
        if not meta.dtype.is_floating_point:
            least, most = np.ceil(least), np.floor(most)
        return Interval(float(min(max(low, least), most)), float(min(max(high, least), most)))

    def values(self, variable: Variable, places: torch.Tensor) -> torch.Tensor:
        low, high = self.range_of(variable).ends
        shares = _uniform(places, int(digest_of(variable.name, self)[:15], 16))
        if not variable.meta.dtype.is_floating_point:
            return torch.where(shares < 0.5, int(low), int(high))
        return (low + (high - low) * shares).to(variable.meta.dtype).double().clamp(low, high)


_INPUTS = (_Input(-4, 4), _Input(-4, -0.25), _Input(0.25, 1), _Input(4, 64))


def at_some_elements(
    case: Case, reference: NormalGraph, production: NormalGraph, proved: Collection[str]
) -> Counterexample | None:
    """The normal forms are the case's. The counterexample holds no values."""
    graphs = case.reference, case.production
    if case.calls > 1 or any(g.path_count > 1 or any(v.kind == "stale" for v in g.variables) for g in graphs):
        return None
    inputs = [candidate for candidate in _INPUTS if is_defined_on(reference, candidate.range_of)]
    names = [name for name in reference.results if name in production.results and name not in (GENERATOR, *proved)]
    names = sorted(names, key=lambda name: not name.endswith(FINAL))[:_MAX_RESULTS] if inputs else []
    budget = Budget(_READS)
    for name in tracked("evaluating single elements", names, len(names)):
        theirs, own = (graph.results[name].meta for graph in graphs)
        if theirs.shape != own.shape or not theirs.numel or theirs.dtype.is_complex:
            continue
        with contextlib.suppress(Unevaluable):
            probe = _Probe(name, theirs.shape, (reference, production), budget)
            for candidate in inputs:
                if gap := probe.gap_on(candidate):
                    description = f"random values between {candidate.low:g} and {candidate.high:g}"
                    return Counterexample(description, [{}], 0, case.way, [gap], limitation=_LIMITATION)
    return None


class _Probe:
    """The same elements of both programs' result."""

    def __init__(
        self, name: str, shape: tuple[int, ...], graphs: tuple[NormalGraph, NormalGraph], budget: Budget
    ) -> None:
        self._name, self._shape, self._graphs = name, shape, graphs
        reads = self._plan(1, budget)
        self._noisy_runs = THOROUGH if reads <= _FEW_READS else QUICK
        if (count := min(_FEW_READS // max(reads, 1), _MAX_PLACES)) > 1:
            self._plan(count, budget)

    def _plan(self, count: int, budget: Budget) -> int:
        """The last element is among them, since a fault is often in a tail."""
        size, before = math.prod(self._shape), budget.reads
        drawn = torch.randint(size, (count - 1,), generator=torch.Generator().manual_seed(0))
        self._places = torch.cat([drawn, torch.tensor([size - 1])]).unique()
        self._sides = [Elements(graph.results[self._name], self._places, budget) for graph in self._graphs]
        return before - budget.reads

    def gap_on(self, candidate: _Input) -> Gap | None:
        runs = self._runs(candidate, None)
        gaps = runs and real_gaps(runs, functools.partial(self._runs, candidate), False, self._noisy_runs)
        if not gaps or not math.isfinite(gaps[0].reference - gaps[0].production):
            return None
        index = np.unravel_index(int(self._places[gaps[0].index]), self._shape)
        return dataclasses.replace(gaps[0], index=tuple(map(int, index)))

    def _runs(self, candidate: _Input, seed: int | None) -> Runs | None:
        noise = None if seed is None else torch.Generator().manual_seed(seed)
        try:
            reference, production = (Run({self._name: side.evaluate(candidate.values, noise)}) for side in self._sides)
        except (Unevaluable, RuntimeError):  # an overflow, or an integer that is divided by zero
            return None
        return reference, production


def _uniform(places: torch.Tensor, seed: int) -> torch.Tensor:
    """A number in [0, 1) for each place, by the SplitMix64 hash."""
    bits = places.numpy().astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy((bits >> np.uint64(11)) / 2.0**53)
