"""What tracing a program gives."""

from __future__ import annotations

from dataclasses import dataclass, field

from structeq.core.assumptions import Assumption
from structeq.core.graph import Graph, History
from structeq.core.references import Registration
from structeq.core.step import Layout, Outcome
from structeq.errors import ProgramError
from structeq.tracing.launched import Kernels


@dataclass
class Variant:
    """Another way in which the program may be called, or its results be taken, which must agree too."""

    description: str
    graph: Graph
    outcome: Outcome
    layout: Layout = "contiguous"
    calls: int = 1
    history: History = field(default_factory=History)


@dataclass
class Trace:
    graph: Graph  # holds outputs and gradients; `Tracer.align` adds final values
    outcome: Outcome
    changed: set[str]  # the inputs, parameters and buffers that the program wrote
    aliases: set[tuple[str, str]]
    references: list[Registration]
    history: History
    kernels: Kernels
    variants: list[Variant] = field(default_factory=list)
    drifting_state: list[str] = field(default_factory=list)  # hidden state that the call changed
    failing_layouts: dict[Layout, ProgramError] = field(default_factory=dict)  # of the output gradients
    assumptions: list[Assumption] = field(default_factory=list)

    def as_variant(self, description: str, layout: Layout = "contiguous", calls: int = 1) -> Variant:
        return Variant(description, self.graph, self.outcome, layout, calls, self.history)

    @property
    def every_call(self) -> list[Trace | Variant]:
        return [self, *self.variants]
