"""Making a counterexample easy to read: as many zeros and ones, and as few digits, as still show the difference."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator

import torch

from structeq.ir.findings import Counterexample, Gap
from structeq.ir.graph import Variable
from structeq.programs.pins import Pinned

Values = dict[Variable, torch.Tensor]

_HALVINGS = 5


def shrunk(found: Counterexample, gaps_on: Callable[[Values], list[Gap]], trials: int) -> Counterexample:
    values, first = found.calls[-1], found.gaps[0]
    floats = [v for v, value in values.items() if value.dtype == torch.float64 and not v.meta.is_expanded]
    steps = [(step, v) for step in (_uniform, _rounded, _sparse) for v in floats if not isinstance(v, Pinned)]
    for simplify, variable in steps:
        for simpler in simplify(lambda: values[variable]):  # noqa: B023
            if torch.equal(simpler, values[variable]) or not _is_allowed(variable, simpler):
                continue
            if (trials := trials - 1) < 0:
                return found
            gaps = gaps_on(values | {variable: simpler})
            if any(gap.result == first.result and _is_as_plain(gap, first) for gap in gaps):
                values = values | {variable: simpler}
                found = dataclasses.replace(found, calls=[values], gaps=gaps)
                if simplify is not _sparse:
                    break
    return found


def _is_as_plain(new: Gap, old: Gap) -> bool:
    def size(gap: Gap) -> float:
        return abs(gap.reference - gap.production) / (abs(gap.reference) + abs(gap.production))

    return not size(new) < size(old) / 10 and (size(new) == size(new)) == (size(old) == size(old))


def _is_allowed(variable: Variable, value: torch.Tensor) -> bool:
    low, high = variable.bounds
    return (low is None or bool((value >= low).all())) and (high is None or bool((value <= high).all()))


def _uniform(current: Callable[[], torch.Tensor]) -> Iterator[torch.Tensor]:
    yield torch.zeros_like(current())
    yield torch.ones_like(current()) if current().any() else current()


def _rounded(current: Callable[[], torch.Tensor]) -> Iterator[torch.Tensor]:
    """To binary fractions, which every float type holds."""
    mantissa, exponent = current().frexp()
    yield current().round() + 0.0
    yield torch.ldexp((mantissa * 4).round() / 4, exponent)


def _sparse(current: Callable[[], torch.Tensor]) -> Iterator[torch.Tensor]:
    for _ in range(_HALVINGS):
        value = current()
        places = value.reshape(-1).nonzero().reshape(-1)
        if len(value.unique()) > 1:
            for half in places.chunk(2):
                yield current().reshape(-1).index_fill(0, half, 0).reshape(value.shape)
        if current() is value:
            return
