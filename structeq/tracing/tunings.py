"""Which choices of Triton's autotuners are checked."""

from __future__ import annotations

import itertools
import math

from structeq.ir.assumptions import Assumption, Topic
from structeq.tracing.kernel_use import KernelUse, Tuning

MAX_COMBINATIONS = 12


def other_tunings(kernels: KernelUse) -> tuple[dict[str, Tuning], list[Assumption]]:
    """Each with its description, and what is assumed about those that are left out."""
    tuned = kernels.configurations
    counts = [len(own) for own in tuned.values()]
    in_step = (tuple(number % count for count in counts) for number in range(max(counts, default=0)))
    mixed = itertools.islice(itertools.product(*map(range, counts)), MAX_COMBINATIONS)
    checked = list(dict.fromkeys([*in_step, *mixed]))[:MAX_COMBINATIONS]

    def described(numbers: tuple[int, ...]) -> str:
        return ", ".join(f"{name} takes {own[number]}" for (name, own), number in zip(tuned.items(), numbers))

    tunings = {described(numbers): Tuning(dict(zip(tuned, numbers))) for numbers in checked[1:]}
    if kernels.is_timed:
        tunings["the autotuner times its kernels, as on the first call"] = Tuning(times_first=True)
    if len(checked) == math.prod(counts):
        return tunings, []
    return tunings, [
        Assumption(
            Topic.SURROUNDINGS, f"autotuning makes one of the choices checked: {'; '.join(map(described, checked))}"
        )
    ]
