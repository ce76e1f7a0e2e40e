"""Holding a gap that was seen in float64 against the programs' own dtypes, in which code may mean something else.

`view(dtype)`, rounding by a magic number and a constant that is rounded on purpose all do.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

import torch

from structeq.diagnose.refute.gaps import Runs, comparable, gap_in
from structeq.ir.findings import Gap
from structeq.programs.eager import Run

Standing = Literal["shown", "faint", "invisible", "contradicted"]


def standing_of(gaps: Sequence[Gap], exact: Runs, native: Runs, precision: float) -> Standing:
    """`precision` is that of the narrowest float type in the programs.

    A gap is faint where rounding hides it in each element, but the programs are at least as far apart as it says.
    """
    if shown_natively(gaps, native):
        return "shown"
    standings: set[Standing] = set()
    for name in (gap.result for gap in gaps if all(gap.result in run.results for run in (*exact, *native))):
        wide, narrow = (torch.stack([side.double() for side in comparable(runs, name)]) for runs in (exact, native))
        if wide.shape != narrow.shape:
            return "contradicted"
        is_finite = (wide.isfinite() & narrow.isfinite()).all(0)
        if not is_finite.any():
            continue
        wide, narrow = wide[:, is_finite], narrow[:, is_finite]
        if (narrow - wide).abs().max() > max(1e-3, 32 * precision) * wide.abs().max():
            standings.add("contradicted")
        elif (narrow[0] - narrow[1]).abs().sum() >= (wide[0] - wide[1]).abs().sum() / 4 > 0:
            standings.add("faint")
    if "contradicted" in standings:
        return "contradicted"
    return "faint" if standings else "invisible"


def shown_natively(gaps: Iterable[Gap], native: Runs) -> list[Gap]:
    """The gaps that the programs show in their own dtypes too."""
    shown = []
    for gap in (gap for gap in gaps if all(gap.result in run.results for run in native)):
        pair = comparable(native, gap.result)
        if any(side.dim() != len(gap.index) or any(map(int.__ge__, gap.index, side.shape)) for side in pair):
            continue
        expected, actual = (float(value[gap.index]) for value in pair)
        size = gap.reference - gap.production
        if size != size or abs(size) == torch.inf:
            is_the_same = repr((expected, actual)) == repr((gap.reference, gap.production))
            is_shown = is_the_same or (actual != actual) != (expected != expected)
        else:
            is_shown = abs(expected - actual - size) < abs(size) / 2
        if is_shown:
            shown.append(gap)
    return shown


def gross_gaps(exact: Run, native: Runs) -> list[Gap]:
    """For kernels that cannot run in float64: errors far beyond both the reference's own and the dtype's."""
    gaps = []
    for name, truth in exact.results.items():
        if all(name in run.results and run.results[name].shape == truth.shape for run in native) and truth.numel():
            expected, actual = comparable(native, name)
            if truth.dtype == torch.float64 and truth.isfinite().all() and actual.isfinite().all():
                precision = max(torch.finfo(run.results[name].dtype).eps for run in native)
                allowed = 32 * (expected - truth).abs().max() + max(32 * precision, 1e-2) * truth.abs().max()
                if (mask := (actual - truth).abs() > allowed + 1e-3).any():
                    gaps.append(gap_in(name, expected, actual, mask))
    return gaps


def not_numbers(native: Runs) -> list[Gap]:
    """Where production alone has NaN, as it does if it returns memory that it has not written."""
    shared = (
        name for name, own in native[1].results.items() if own.shape == native[0].results.get(name, own[None]).shape
    )
    pairs = {name: comparable(native, name) for name in shared}
    masks = {name: actual.isnan() & expected.isfinite() for name, (expected, actual) in pairs.items()}
    return [gap_in(name, *pairs[name], mask) for name, mask in masks.items() if mask.any()]
