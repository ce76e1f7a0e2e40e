"""What the stages find, as the report receives it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from structeq.errors import ProgramError
from structeq.ir.graph import Graph, History, Node, Variable
from structeq.ir.ways import ORDINARY, Layout, Way
from structeq.options import Level, Stage
from structeq.runtime.source import Frame, Site

_READABLE = 48  # elements


@dataclass(frozen=True, eq=False)
class Case:
    """Two graphs that must agree, and the circumstances in which they are the programs' graphs."""

    reference: Graph
    production: Graph
    description: str = ""  # empty for an ordinary first call
    way: Way = ORDINARY
    history: History = field(default_factory=History)  # production's

    @property
    def layout(self) -> Layout:
        return self.way.layout

    @property
    def calls(self) -> int:
        return self.way.calls


@dataclass(frozen=True)
class Gap:
    """An element at which the programs differ by far more than rounding."""

    result: str
    index: tuple[int, ...]
    reference: float
    production: float
    count: int  # of such elements in this result
    size: int


@dataclass
class Counterexample:
    description: str
    calls: list[dict[Variable, torch.Tensor]]  # the inputs of each call; the last one shows the gaps
    seed: int
    way: Way
    gaps: list[Gap]
    error: ProgramError | None = None  # what production raises, where that is the difference
    replayed: bool = False  # on the programs' own code
    at_kink: bool = False
    is_native: bool = False  # seen in the programs' own dtypes, since they do not run in float64
    is_faint: bool = False  # in their own dtypes the bits differ, but by no more than rounding
    limitation: str = ""  # why their own code did not run, or what stood in for a part of it

    @property
    def layout(self) -> Layout:
        return self.way.layout

    @property
    def small_integers(self) -> dict[str, list[Any]]:
        """The integer and boolean tensors of the last call that are short enough to read."""
        given = self.calls[-1] if self.calls else {}
        exact = {v: value for v, value in given.items() if not (value.is_floating_point() or value.is_complex())}
        return {v.name: value.tolist() for v, value in exact.items() if value.numel() <= _READABLE}


@dataclass
class Divergence:
    """One root cause."""

    outputs: list[str]
    reference: Site | None = None
    production: Site | None = None
    problem: str = ""
    formulas: tuple[str, str] | None = None  # the reference's, then production's
    repeats: int = 1
    nodes: tuple[Node | None, Node | None] = (None, None)
    is_checked: bool = False  # the repair that `problem` names makes the programs agree on all inputs tried
    last_right: Node | None = None  # a named value on the way there that the reference has too
    has_formulas_of_its_line: bool = True  # and not of a later result
    cleared: frozenset[Node] = frozenset()  # the nodes of both programs that are not at fault
    suspects: tuple[Frame, ...] = ()  # other lines at which the fault may lie, the likeliest first
    wanted: tuple[str | float, ...] = ()  # names, numbers and operators that a repair of the graph brought in


class Fix(NamedTuple):
    """An edit of production's file after which the programs are proved equivalent."""

    file: str
    line: int
    diff: str  # unified
    level: Level


@dataclass(frozen=True)
class Imprecision:
    """A place where production's rounding or range is worse than the reference's."""

    kind: Literal["rounding", "overflow", "cancellation"]
    production: Site
    problem: str
    reference: Site | None = None
    instead: str = ""  # what the reference does there
    severity: float = 0.0
    is_waived: bool = False  # by a comment on its line


@dataclass
class Obstacle:
    """Why a verdict is `unknown`."""

    reason: str
    next_step: str | None = None
    where: str | None = None
    equation: tuple[str, str] | None = None
    outputs: list[str] = field(default_factory=list)
    nodes: tuple[Node | None, Node | None] = (None, None)  # the reference's, then production's


@dataclass(frozen=True)
class Replay:
    """How far the real programs were run, in their own dtypes."""

    ways: tuple[str, ...] = ()  # of calling them. Empty if they did not run
    sizes: Mapping[str, int] = field(default_factory=dict)  # the constants that were made smaller for it
    limitation: str = ""  # why they did not run, or what stood in for a part of them


class Outline(NamedTuple):
    """How a pair depends on its sizes, as far as one capture shows."""

    path: str  # a digest of the lines that ran
    landmarks: tuple[int, ...]  # the sizes at which something may change, the likeliest first


class Compiled(NamedTuple):
    """How far production's `torch.compile` was followed."""

    stage: Stage | None  # None where other backends than Inductor have run to their end
    backends: tuple[str, ...]
    graphs: int  # of Dynamo's, in all ways of calling
    differs_from: str | None = None  # the first stage that is wrong, or "backend"


Check = Literal["checked", "checked_on_shorter_axes", "not_checked"]
"""How far a lemma was evaluated, apart from the algebra that proved it."""

Status = Literal["matched", "proved", "agrees", "open"]
"""A node that `agrees` is not proved, but the other program has its value on the counterexample."""


@dataclass
class Picture:
    """The two graphs, with what became of each node that computes something."""

    reference: Graph
    production: Graph
    status: Callable[[], dict[Node, Status]]
