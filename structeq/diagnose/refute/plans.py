"""How one search gets both sides' results, and tells a gap between them from rounding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from structeq.diagnose.refute.executors import Executor, ProductionRaised, on_graphs
from structeq.diagnose.refute.gaps import THOROUGH, Runs, real_gaps
from structeq.diagnose.refute.samples import Sample
from structeq.ir.findings import Case, Gap
from structeq.ir.graph import Opaque
from structeq.ir.precision import RESULT_SLACK, Noise
from structeq.ir.ways import Way


@dataclass(frozen=True)
class Plan:
    execute: Executor  # in float64
    has_kernels: bool  # or reads of bits, which may not run in float64
    noisy_runs: int
    way: Way
    case: Case | None  # whose graphs `execute` evaluates. None where it runs the programs' own code
    slack: float = RESULT_SLACK

    @staticmethod
    def for_graphs(case: Case, noisy_runs: int = THOROUGH) -> Plan:
        ops = (node.op for graph in (case.reference, case.production) for node in graph.nodes)
        has_kernels = any(isinstance(op, Opaque) or op is torch.ops.aten.view.dtype for op in ops)
        return Plan(on_graphs(case), has_kernels, noisy_runs, case.way, case)

    def gaps(self, samples: Sequence[Sample]) -> list[Gap] | None:
        """None for an input outside the domain."""
        runs, on_grid = self.execute(samples), bool(samples[-1].recipe.grid)

        def disturbed(number: int) -> Runs | None:
            reference, production = (Noise(2 * number + side, self.slack, on_grid) for side in (0, 1))
            try:
                return self.execute(samples, (reference, production))
            except ProductionRaised:
                return None

        return None if runs is None else real_gaps(runs, disturbed, on_grid, self.noisy_runs)
