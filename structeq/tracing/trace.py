"""What tracing a program gives."""

from __future__ import annotations

from dataclasses import dataclass, field

from structeq.errors import StructeqError
from structeq.ir.assumptions import Assumption
from structeq.ir.graph import Graph, History
from structeq.ir.ways import ORDINARY, Layout, Way
from structeq.programs.references import Registration
from structeq.programs.step import Outcome
from structeq.runtime.source import Site
from structeq.tracing.kernel_use import KernelUse


@dataclass
class Variant:
    """Another way in which the program may be called, or its results be taken, which must agree too."""

    graph: Graph
    outcome: Outcome
    way: Way
    history: History = field(default_factory=History)


@dataclass
class Trace:
    graph: Graph  # holds outputs and gradients; `align` adds final values
    outcome: Outcome
    changed: set[str]  # the inputs, parameters and buffers that the program wrote
    aliases: set[tuple[str, str]]
    references: list[Registration]
    history: History
    kernels: KernelUse
    way: Way = ORDINARY
    variants: list[Variant] = field(default_factory=list)
    needs: dict[str, Site] = field(default_factory=dict)  # of its caller, in words
    has_own_backward: bool = False  # code of the user's or of a library's runs in the backward pass
    runs_functions: bool = False  # an `autograd.Function`, whose backward runs once an input requires grad
    asks_for_strides: bool = False  # of a gradient as it arrives
    changes_state: bool = False  # when the call has ended, hidden state is not as it was
    keeps_state: bool = False  # when its forward has run, hidden state is not as it was
    drifting_state: list[str] = field(default_factory=list)  # hidden state that the call changed
    failing_ways: dict[Way, StructeqError] = field(default_factory=dict)
    rejected_layouts: set[Layout] = field(default_factory=set)  # of gradients, by a check of its own
    assumptions: list[Assumption] = field(default_factory=list)

    def as_variant(self, choice: str = "") -> Variant:
        return Variant(self.graph, self.outcome, self.way.with_choice(choice), self.history)

    def learn_from(self, other: Trace) -> None:
        """Take over what another path or another call of the same program showed."""
        self.changed |= other.changed
        self.aliases |= other.aliases
        self.references += other.references
        self.kernels.add(other.kernels)
        self.needs = other.needs | self.needs
        self.has_own_backward |= other.has_own_backward
        self.runs_functions |= other.runs_functions
        self.asks_for_strides |= other.asks_for_strides
        self.changes_state |= other.changes_state
        self.keeps_state |= other.keeps_state
        self.assumptions += other.assumptions

    @property
    def every_call(self) -> list[Trace | Variant]:
        return [self, *self.variants]
