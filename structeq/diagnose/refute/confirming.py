"""Confirming a gap on the programs' own code, and in their own dtypes, before it is called a counterexample."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from structeq.diagnose.refute.executors import (
    ProductionRaised,
    attempt,
    on_graphs,
    on_graphs_natively,
    on_programs,
    precision_of,
)
from structeq.diagnose.refute.gaps import QUICK, Runs
from structeq.diagnose.refute.native import gross_gaps, not_numbers, shown_natively, standing_of
from structeq.diagnose.refute.plans import Plan
from structeq.diagnose.refute.samples import EXAMPLES, Examples, Sample
from structeq.errors import ProgramError, is_lacking_on_the_cpu
from structeq.ir.findings import Counterexample, Gap
from structeq.ir.graph import Meta
from structeq.ir.precision import Unwidened
from structeq.ir.ways import Way
from structeq.programs.eager import Runner
from structeq.programs.program import Program
from structeq.programs.signature import Signature

_HALF_PRECISION = torch.finfo(torch.bfloat16).eps


class RealPrograms:
    def __init__(
        self,
        programs: tuple[Program, Program],
        signature: Signature,
        has_triton: bool,
        is_compiled: bool,
        stand_ins: str,
        obstacle: str,
    ) -> None:
        """`stand_ins` says what replaces parts of them here, and `obstacle` why they cannot run, if they cannot."""
        reference, production = programs
        self.signature, self.examples, self._stand_ins, self._obstacle = signature, Examples(), stand_ins, obstacle
        self.run_in_float64 = production.mesh is None and not has_triton and not is_compiled
        self.run_natively_only = not self.run_in_float64 and not obstacle
        self.exact = Runner(reference, signature, in_float64=True), Runner(production, signature, in_float64=True)
        self._native = (
            Runner(reference, signature, in_float64=False, interprets=has_triton),
            Runner(production, signature, in_float64=False, interprets=has_triton),
        )
        self._mean_something_else = False  # in float64, as an earlier input showed

    def run_examples(self) -> Runs:
        sample = Sample(EXAMPLES, 1, self.examples)
        reference, production = (runner.run([sample.__getitem__], sample.seed) for runner in self._native)
        return reference, production

    def confirmed(self, plan: Plan, samples: Sequence[Sample], gaps: list[Gap]) -> Counterexample | None:
        """With no gaps, production raised in float64."""
        if gaps and not _survive_rounded_constants(plan, samples):
            return None
        if self._obstacle or plan.way.choice:
            return self._on_graphs(plan, samples, gaps, self._obstacle or "a real run cannot be made to go that way")
        must_be_shown = plan.has_kernels
        if gaps and plan.case is not None and self.run_in_float64:
            exact = dataclasses.replace(plan, execute=on_programs(self.exact, plan.way), noisy_runs=QUICK)
            try:
                in_programs = exact.gaps(samples)
            except ProductionRaised:
                in_programs = None
            must_be_shown |= in_programs == []
            gaps = in_programs or gaps
        try:
            native = self._run_natively(plan.way, samples)
        except ProductionRaised as raised:
            error = raised.__cause__
            if (not gaps or plan.case is None) and self._is_its_own_fault(error):
                return self._found(plan.way, samples, [], error=error, is_native=True)
            return self._on_graphs(plan, samples, gaps, str(getattr(error, "cause", error)).partition("\n")[0])
        if native is None:
            can_run = attempt(lambda: self.run_examples()[0]) is not None
            return None if can_run else self._on_graphs(plan, samples, gaps, "the reference cannot run here")
        if not must_be_shown:
            return self._held_against(native, plan, samples, gaps)
        if shown := shown_natively(gaps, native):
            return self._found(plan.way, samples, shown, is_native=True)
        is_plain = plan.has_kernels and samples[-1].recipe.scale == 1 and not samples[-1].recipe.grid
        return self._gross(plan.way, samples, native) if is_plain else None

    def gross_difference(self, way: Way, samples: Sequence[Sample]) -> Counterexample | None:
        """For a production that runs in its own dtypes only."""
        try:
            native = self._run_natively(way, samples)
        except ProductionRaised as raised:
            is_real = self._is_its_own_fault(raised.__cause__)
            return self._found(way, samples, [], error=raised.__cause__, is_native=True) if is_real else None
        return None if native is None else self._gross(way, samples, native)

    def _is_its_own_fault(self, error: BaseException | None) -> bool:
        """A production that raises on the examples too may only lack its device."""
        if not isinstance(error, ProgramError) or is_lacking_on_the_cpu(error.__cause__ or error):
            return False
        return attempt(lambda: self.run_examples()[1]) is not None

    def _run_natively(self, way: Way, samples: Sequence[Sample], poisons: bool = True) -> Runs | None:
        with Unwidened(poisons):
            return on_programs(self._native, way)(samples)

    def _gross(self, way: Way, samples: Sequence[Sample], native: Runs) -> Counterexample | None:
        truth = attempt(lambda: self.exact[0].run([s.__getitem__ for s in samples], samples[-1].seed, way))
        gaps = [] if truth is None else gross_gaps(truth, native)
        if not gaps and (lost := not_numbers(native)):
            with contextlib.suppress(ProductionRaised):
                zeroed = self._run_natively(way, samples, poisons=False)
                gaps = lost if zeroed and not not_numbers(zeroed) else []
        return self._found(way, samples, gaps, is_native=True) if gaps else None

    def _on_graphs(self, plan: Plan, samples: Sequence[Sample], gaps: list[Gap], why: str) -> Counterexample | None:
        """The graphs stand in for programs that cannot run here."""
        if not gaps or plan.has_kernels or plan.case is None:
            return None
        try:
            native = on_graphs_natively(plan.case)(samples)
        except ProductionRaised:
            native = None
        found = self._held_against(native, plan, samples, gaps) if native else self._found(plan.way, samples, gaps)
        return found and dataclasses.replace(found, replayed=False, limitation=why)

    def _held_against(
        self, native: Runs, plan: Plan, samples: Sequence[Sample], gaps: list[Gap]
    ) -> Counterexample | None:
        exact = plan.execute(samples) if gaps else None
        if exact is None:
            return None
        precision = precision_of(plan.case.reference, plan.case.production) if plan.case else _HALF_PRECISION
        standing = standing_of(gaps, exact, native, precision)
        self._mean_something_else |= standing == "contradicted"
        if standing == "shown" or (standing == "faint" and not self._mean_something_else):
            return self._found(plan.way, samples, gaps, is_faint=standing == "faint")
        return None

    def _found(self, way: Way, samples: Sequence[Sample], gaps: list[Gap], **details: Any) -> Counterexample:
        variables = [*self.signature.variables, *self.signature.cotangents_in(way).values()]
        calls = [{variable: sample[variable] for variable in [*variables, *sample]} for sample in samples]
        last = samples[-1]
        return Counterexample(
            last.recipe.description, calls, last.seed, way, gaps, replayed=True, limitation=self._stand_ins, **details
        )


def _survive_rounded_constants(plan: Plan, samples: Sequence[Sample]) -> bool:
    """One program may write out the number that the other gets by rounding."""
    if plan.case is None:
        return True
    constants = (
        node for graph in (plan.case.reference, plan.case.production) for node in graph.nodes if not node.varies
    )
    if not any(
        isinstance(node.meta, Meta) and node.meta.dtype in (torch.float16, torch.bfloat16) for node in constants
    ):
        return True
    rounding = dataclasses.replace(plan, execute=on_graphs(plan.case, rounds_constants=True), noisy_runs=QUICK)
    try:
        return bool(rounding.gaps(samples))
    except ProductionRaised:
        return False
