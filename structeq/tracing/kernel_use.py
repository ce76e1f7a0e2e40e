"""What one traced call did with Triton's kernels. It needs no Triton to import."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from structeq.ir.assumptions import Assumption
from structeq.ir.findings import Imprecision
from structeq.runtime.source import Frame


@dataclass
class KernelUse:
    """What was seen of Triton kernels."""

    were_launched: bool = False
    has_failed: bool = False  # a launch raised, which it would not in Triton's interpreter
    launched: dict[Any, None] = field(default_factory=dict)  # the jitted functions, with or without a reference
    read: dict[str, None] = field(default_factory=dict)  # the names of those whose bodies were lifted
    configurations: dict[str, list[dict[str, Any]]] = field(default_factory=dict)  # of each that is autotuned
    is_timed: bool = False  # an autotuner has a choice, so on the first call it runs its kernel many times
    block_sizes: dict[int, None] = field(default_factory=dict)  # and other integers that are compiled in
    exercised: dict[tuple[Frame, str], bool] = field(default_factory=dict)  # whether each mask and loop did its job
    imprecisions: list[Imprecision] = field(default_factory=list)
    assumptions: list[Assumption] = field(default_factory=list)

    def add(self, other: KernelUse) -> None:
        self.configurations |= other.configurations
        self.launched |= other.launched
        self.read |= other.read
        self.block_sizes |= other.block_sizes
        self.note(other.exercised)
        self.is_timed |= other.is_timed
        self.imprecisions += other.imprecisions
        self.assumptions += other.assumptions

    def note(self, exercised: Mapping[tuple[Frame, str], bool]) -> None:
        self.exercised |= {place: was or self.exercised.get(place, False) for place, was in exercised.items()}


@dataclass(frozen=True)
class Tuning:
    """What the autotuners do in one call."""

    choices: Mapping[str, int] = field(default_factory=dict)  # by kernel; the first configuration by default
    times_first: bool = False
