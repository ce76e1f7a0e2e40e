"""What tracing a program gives."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from structeq.core.findings import Imprecision
from structeq.core.graph import Graph, History
from structeq.core.references import Registration
from structeq.core.step import Layout, Outcome
from structeq.errors import ProgramError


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
class Kernels:
    """What was seen of Triton kernels."""

    were_launched: bool = False
    configurations: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # of each that is autotuned
    is_timed: bool = False  # an autotuner has a choice, so on the first call it runs its kernel many times
    imprecisions: list[Imprecision] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)

    def add(self, other: Kernels) -> None:
        self.configurations |= other.configurations
        self.is_timed |= other.is_timed
        self.imprecisions += other.imprecisions
        self.assumptions += other.assumptions


@dataclass(frozen=True)
class Tuning:
    """What the autotuners do in one call."""

    choices: Mapping[str, int] = field(default_factory=dict)  # by kernel; the first configuration by default
    times_first: bool = False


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
    assumptions: list[str] = field(default_factory=list)

    def as_variant(self, description: str, layout: Layout = "contiguous", calls: int = 1) -> Variant:
        return Variant(description, self.graph, self.outcome, layout, calls, self.history)

    @property
    def every_call(self) -> list[Trace | Variant]:
        return [self, *self.variants]
