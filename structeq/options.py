"""The settings of one comparison."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from structeq.errors import LoadError

Level = Literal["structural", "algebraic"]
Stage = Literal["source", "dynamo", "aot", "graph", "triton"]
STAGES: tuple[Stage, ...] = get_args(Stage)


@dataclass(frozen=True)
class Options:
    level: Level = "algebraic"
    forward_only: bool = False
    evaluation_mode: bool = False
    ignore_kinks: bool = False
    strict_numerics: bool = False
    timeout: float | None = None  # in seconds
    untrusted: bool = False  # production may not excuse itself, and numerics are strict
    pin: Sequence[str] = ()  # globs of the tensors that keep their example's value, beside the reference's PINNED
    gpu: str | None = None  # the device to pretend, whatever the files say
    compiled_stage: Stage = "triton"  # at which production's `torch.compile` is stopped
    blames: bool = True  # finding the line takes longer than the verdict, which is all that some benchmarks need
    fixes: bool = True  # look for an edit of production's file that is proved, where it `blames`
    replays: bool = True  # the real programs, after a proof. Of a range of sizes, one is enough
    mentions_other_sizes: bool = True  # that would exercise more of the code
    outlines: bool = False  # for choosing other sizes
    checks_proofs: bool = True  # on one sample; the fuzzer turns this off, so that it hides no false proof

    def __post_init__(self) -> None:
        if self.level not in ("structural", "algebraic"):
            raise LoadError(f"there is no level {self.level!r}", fix='use "structural" or "algebraic"')
        if self.compiled_stage not in STAGES:
            raise LoadError(
                f"there is no compiled stage {self.compiled_stage!r}", fix=f"use one of {', '.join(STAGES)}"
            )
        pin = [self.pin] if isinstance(self.pin, str) else self.pin
        if not isinstance(pin, list | tuple | set) or not all(isinstance(name, str) for name in pin):
            raise LoadError(f"pin is {self.pin!r}", fix='list names of tensors, as in pin=["cu_seqlens", "norm.*"]')
        object.__setattr__(self, "pin", tuple(pin))
        if self.timeout is not None and not (isinstance(self.timeout, int | float) and 0 < self.timeout < 1e9):
            raise LoadError(f"the timeout is {self.timeout!r}", fix="give a positive number of seconds")
