"""Everything that a comparison established, before it is put into words."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from structeq.ir.assumptions import Assumption
from structeq.ir.findings import (
    Check,
    Compiled,
    Counterexample,
    Divergence,
    Fix,
    Imprecision,
    Obstacle,
    Outline,
    Picture,
    Replay,
)
from structeq.ir.graph import Variable
from structeq.ir.mesh import Mesh
from structeq.options import Level
from structeq.programs.signature import Signature

Verdict = Literal["equivalent", "different", "unknown"]


class Sources(NamedTuple):
    reference: Path
    production: Path
    overrides: Mapping[Path, Mapping[str, Any]]  # by file
    mesh: Mesh | None = None
    ranks_are_explicit: bool = False  # in their backward


@dataclass
class Result:
    verdict: Verdict = "unknown"
    level: Level | None = None
    reference: str = "the reference"
    production: str = "production"
    objects: tuple[str, str] = ("", "")  # the names of the classes or functions that were compared
    sources: Sources | None = None
    is_sharded: bool = False
    is_on_a_gpu: bool = False  # a pretended one
    explicit: list[str] = field(default_factory=list)  # the sides that have an explicit backward
    signature: Signature | None = None
    compared: list[str] = field(default_factory=list)
    proved: list[str] = field(default_factory=list)
    divergences: list[Divergence] = field(default_factory=list)
    fix: Fix | None = None
    counterexample: Counterexample | None = None
    shrink: Callable[[], Counterexample] | None = None
    circumstances: str = ""  # of the difference, where it is not an ordinary first call
    obstacles: list[Obstacle] = field(default_factory=list)
    samples: str = ""  # what the search for a counterexample saw, where it found none
    is_too_large: bool = False  # for that search
    numerics: list[Imprecision] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)
    kernels: list[str] = field(default_factory=list)  # whose bodies were read
    compiled: Compiled | None = None
    outline: Outline | None = None
    replay: Replay | None = None
    lemmas: Mapping[Check, int] = field(default_factory=dict)  # how many
    hints: list[str] = field(default_factory=list)
    picture: Picture | None = None
    input_files: list[Path] = field(default_factory=list)
    strict_numerics: bool = False

    @property
    def variables(self) -> list[Variable]:
        return self.signature.variables if self.signature else []

    @property
    def passed(self) -> bool:
        return self.verdict == "equivalent" and not (self.strict_numerics and self.numerics)

    @property
    def gradients(self) -> list[str]:
        return [name for name in self.compared if name.endswith(".grad")]
