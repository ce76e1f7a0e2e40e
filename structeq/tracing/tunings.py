"""Which choices of Triton's autotuners are checked."""

from __future__ import annotations

import itertools
import math

from structeq.ir.assumptions import Assumption, Topic
from structeq.tracing.kernel_use import KernelUse, Tuning

MAX_CONFIGURATIONS = 256  # of one kernel
MAX_MIXED = 12  # combinations of several kernels' configurations, where checking each once takes fewer
_MAX_NAMED = 4


def other_tunings(kernels: KernelUse) -> tuple[dict[str, Tuning], list[Assumption]]:
    """Each with its description, and what is assumed about those that are left out.

    Inductor's kernels, which are timed on copies and tuned one by one, are not mixed.
    """
    tuned = kernels.configurations
    counts = [len(own) for own in tuned.values()]
    rounds = min(max(counts, default=0), MAX_CONFIGURATIONS)
    in_step = [tuple(number % count for count in counts) for number in range(rounds)]
    mixed = itertools.islice(itertools.product(*map(range, counts)), MAX_MIXED if kernels.is_timed else 0)
    checked = list(dict.fromkeys([*in_step, *mixed]))[: max(rounds, MAX_MIXED)]

    def described(numbers: tuple[int, ...]) -> str:
        return ", ".join(f"{name} takes {own[number]}" for (name, own), number in zip(tuned.items(), numbers))

    tunings = {described(numbers): Tuning(dict(zip(tuned, numbers))) for numbers in checked[1:]}
    if kernels.is_timed:
        tunings["the autotuner times its kernels, as on the first call"] = Tuning(times_first=True)
    if len(checked) == math.prod(counts):
        return tunings, []
    texts = [
        f"autotuning gives {name} one of its first {rounds} configurations that differ in meaning"
        for name, own in tuned.items()
        if len(own) > rounds
    ]
    if len(names := [name for name, own in tuned.items() if len(own) > 1]) > 1:
        named = ", ".join(names) if len(names) <= _MAX_NAMED else f"{len(names)} kernels"
        texts.append(f"the configurations of {named} do not interact: each is checked, but not in every mix")
    return tunings, [Assumption(Topic.SURROUNDINGS, text) for text in texts]
