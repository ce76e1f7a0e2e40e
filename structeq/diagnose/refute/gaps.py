"""Telling a real difference from rounding."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch

from structeq.ir.findings import Gap
from structeq.programs.eager import Run

Runs = tuple[Run, Run]

THOROUGH, QUICK = 24, 5  # noisy runs: a sign that rounding decides must not survive them all by luck
_MARGINS = {THOROUGH: 2, QUICK: 8}  # a gap must be this many times what the noise can do
_RESIDUE = 30  # noise moves a rounding error by far more than this many times its size
_FLOOR = 1e-6  # and this large, relative to the values


def is_in_domain(reference: Run) -> bool:
    return not reference.precision.overflowed and not any(_has_nan(value) for value in reference.results.values())


def _has_nan(value: torch.Tensor) -> bool:
    return bool((value != value).any())


def real_gaps(runs: Runs, disturbed: Callable[[int], Runs | None], on_grid: bool, count: int) -> list[Gap]:
    """The differences that are far larger than what `disturbed` runs, with nudged constants and results, produce."""
    reference, production = runs
    if production.precision.overflowed:
        return []
    pairs = {name: comparable(runs, name) for name in reference.results if name in production.results}
    suspects = {name: _differs(*pair, on_grid) for name, pair in pairs.items() if pair[0].shape == pair[1].shape}
    if any(run.precision.underflowed for run in runs):  # 0 / 0 and log(0) may be artefacts then
        suspects = {
            name: mask & pairs[name][0].isfinite() & pairs[name][1].isfinite() for name, mask in suspects.items()
        }
    for attempt in range(count):
        suspects = {name: mask for name, mask in suspects.items() if mask.any()}
        noisy = disturbed(attempt) if suspects else None
        if noisy is None or any(map(_is_decided_by_rounding, runs, noisy)):
            return []
        for name in suspects:
            suspects[name] &= _survives(pairs[name], comparable(noisy, name), _MARGINS[count])
    return [gap_in(name, *pairs[name], mask) for name, mask in suspects.items() if mask.any()]


def _is_decided_by_rounding(run: Run, noisy: Run) -> bool:
    """Whether some comparison was made on a mere residue, such as that of `x + y - x - y`."""
    pairs = zip(run.precision.margins, noisy.precision.margins)
    return any(
        old.shape == new.shape and bool(((old != 0) & ((new - old).abs() > _RESIDUE * old.abs())).any())
        for old, new in pairs
    )


def comparable(runs: Runs, name: str) -> tuple[torch.Tensor, torch.Tensor]:
    first, second = (run.results[name] for run in runs)
    if first.is_complex() or second.is_complex():
        first, second = (torch.view_as_real(value.to(torch.complex128).resolve_conj()) for value in (first, second))
    return (
        (first.double(), second.double())
        if first.is_floating_point() or second.is_floating_point()
        else (first, second)
    )


def _differs(expected: torch.Tensor, actual: torch.Tensor, on_grid: bool) -> torch.Tensor:
    if not expected.is_floating_point() or not expected.numel():
        return expected != actual
    # On a grid, exact-looking results are not disturbed, so `1 + tiny` could pass for exact.
    smallest = 1e-11 * max(float(expected.nan_to_num(0, 0, 0).abs().clamp(max=1e6).max()), 1e-1 if on_grid else 1e-30)
    return ~torch.isclose(actual, expected, rtol=_FLOOR, atol=smallest)


def _survives(
    pair: tuple[torch.Tensor, torch.Tensor], noisy: tuple[torch.Tensor, torch.Tensor], margin: int
) -> torch.Tensor:
    if any(old.shape != new.shape for old, new in zip(pair, noisy)):
        return torch.zeros_like(pair[0], dtype=torch.bool)
    if not pair[0].is_floating_point():
        return (pair[0] == noisy[0]) & (pair[1] == noisy[1])
    is_steady = [
        (old == new) | (old.isnan() & new.isnan()) | (old.isfinite() & new.isfinite()) for old, new in zip(pair, noisy)
    ]
    movement = sum(((new - old).abs().nan_to_num(0) for old, new in zip(pair, noisy)), torch.zeros(()))
    gap = (pair[0] - pair[1]).abs().nan_to_num(torch.inf, torch.inf)
    return is_steady[0] & is_steady[1] & (gap > margin * movement)


def gap_in(name: str, expected: torch.Tensor, actual: torch.Tensor, mask: torch.Tensor) -> Gap:
    distance = (expected.double() - actual.double()).abs().nan_to_num(torch.inf, torch.inf)
    flat = int(torch.where(mask, distance, -1).argmax())
    index = tuple(int(position) for position in np.unravel_index(flat, tuple(expected.shape)))
    return Gap(name, index, expected[index].item(), actual[index].item(), int(mask.sum()), mask.numel())
