"""Everything that a comparison established, before it is put into words."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from structeq.core.findings import Counterexample, Divergence, Imprecision, Obstacle, Picture
from structeq.core.graph import Variable
from structeq.core.options import Level

Verdict = Literal["equivalent", "different", "unknown"]


@dataclass
class Result:
    verdict: Verdict = "unknown"
    level: Level | None = None
    reference: str = "the reference"
    production: str = "production"
    variables: list[Variable] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    proved: list[str] = field(default_factory=list)
    divergences: list[Divergence] = field(default_factory=list)
    counterexample: Counterexample | None = None
    circumstances: str = ""  # of the difference, where it is not an ordinary first call
    obstacles: list[Obstacle] = field(default_factory=list)
    samples: str = ""  # what the search for a counterexample saw, where it found none
    numerics: list[Imprecision] = field(default_factory=list)
    assumptions: list[str] = field(default_factory=list)
    hints: list[str] = field(default_factory=list)
    picture: Picture | None = None
    input_files: list[Path] = field(default_factory=list)
    strict_numerics: bool = False

    @property
    def passed(self) -> bool:
        return self.verdict == "equivalent" and not (self.strict_numerics and self.numerics)

    @property
    def gradients(self) -> list[str]:
        return [name for name in self.compared if name.endswith(".grad")]
