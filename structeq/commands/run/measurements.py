"""What a run measured, for programs and for people."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, field
from typing import Any

import torch
from rich.text import Text

from structeq.commands.run.departures import FirstDifference
from structeq.commands.run.reference_checks import ReferenceTest
from structeq.report.model import json_number, json_place
from structeq.report.page import Page, listed, plural

FORMAT_VERSION = 1
_MAX_ROWS, _MAX_DEPARTURES = 24, 3


@dataclass
class Measurement:
    name: str
    dtype: torch.dtype
    size: int
    unequal: int  # elements
    ulps: float = 0
    errors: tuple[float, float] | None = None  # against float64: the reference's, then production's
    departure: FirstDifference | None = None

    def passes(self, within: float | None) -> bool:
        if not self.unequal or within is None or self.errors is None:
            return not self.unequal
        return self.errors[1] <= within * self.errors[0] and self.errors[1] < math.inf


@dataclass
class RunResult:
    device: str
    within: float | None
    measurements: list[Measurement] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # differences that no tolerance covers, such as a shape
    references: list[ReferenceTest] | None = None  # where those were tested instead
    notes: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        lies = any(test.problem for test in self.references or ())
        return not self.problems and not lies and all(entry.passes(self.within) for entry in self.measurements)


class RunReport:
    """The outcome of running both programs on one input. It proves nothing about other inputs."""

    def __init__(self, result: RunResult) -> None:
        """It keeps plain data alone, so that it can leave a worker process."""
        self._details, self._text, self._headline = _details(result), _text(result), _headline(result)

    @property
    def passed(self) -> bool:
        """Whether the bits are equal, or the errors are `within` their bound, or every reference held."""
        return bool(self._details["passed"])

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return copy.deepcopy(self._details)

    def __rich__(self) -> Text:
        return self._text.copy()

    def __str__(self) -> str:
        return self._text.plain

    def __repr__(self) -> str:
        return f"<RunReport {self._headline}>"


def _details(result: RunResult) -> dict[str, Any]:
    return {
        "format": FORMAT_VERSION,
        "passed": result.passed,
        "device": result.device,
        "within": result.within,
        "results": [_measurement(entry, result.within) for entry in result.measurements],
        "problems": list(result.problems),
        "references": [_reference(test) for test in result.references or ()],
        "notes": list(result.notes),
    }


def _text(result: RunResult) -> Text:
    page = Page()
    page.add(_headline(result), "bold green" if result.passed else "bold red")
    for problem in result.problems:
        page.field("differs", problem)
    for test in result.references or ():
        entry = test.registration
        outcome = test.problem or f"agrees on {test.calls} {plural('call', test.calls)}"
        page.field("lies" if test.problem else "holds", f"{entry.name} ({entry.frame}): {outcome}")
    if unequal := [entry for entry in result.measurements if entry.unequal]:
        _table(page, unequal, result.within)
        _departures(page, [entry for entry in unequal if not entry.passes(result.within)] or unequal)
    page.add("")
    if equal := [entry.name for entry in result.measurements if not entry.unequal]:
        page.field("equal bits", listed(equal, 10))
    page.field("ran", f"on {result.device}, on the example inputs alone")
    for note in result.notes:
        page.field("note", note)
    page.text.rstrip()
    return page.text


def _headline(result: RunResult) -> str:
    if result.references is not None:
        count, lies = len(result.references), sum(bool(test.problem) for test in result.references)
        if not count:
            return "no registered reference is called"
        return f"references that disagree with their kernels: {lies or 'none'} of {count}"
    failed = [entry.name for entry in result.measurements if not entry.passes(result.within)]
    if result.problems and not failed:
        return "the results differ"
    if not any(entry.unequal for entry in result.measurements):
        return "the bits are equal"
    if result.within is None:
        return f"the bits differ in {listed(failed)}"
    bound = f"{result.within:g} times the reference's"
    if exceeding := [entry.name for entry in result.measurements if entry.errors and entry.name in failed]:
        return f"production's error exceeds {bound} in {listed(exceeding)}"
    if failed:
        return f"the bits differ in {listed(failed)}, and the errors could not be measured"
    return f"every error is within {bound}"


def _table(page: Page, entries: list[Measurement], within: float | None) -> None:
    shown = sorted(entries, key=lambda entry: entry.passes(within))[:_MAX_ROWS]
    rows = [("", "unequal", "ulps", "reference's error", "production's error")]
    for entry in shown:
        errors = [f"{error:.2g}" for error in entry.errors] if entry.errors else ["?", "?"]
        rows.append((entry.name, f"{entry.unequal} of {entry.size}", f"{entry.ulps:.6g}", errors[0], errors[1]))
    widths = [max(map(len, column)) for column in zip(*rows)]
    page.add("")
    for row, style in zip(rows, ["cyan", *("" if entry.passes(within) else "bold" for entry in shown)]):
        cells = [row[0].ljust(widths[0]), *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:]))]
        page.add("  " + "   ".join(cells), style)
    if len(entries) > len(shown):
        page.add(f"  and {len(entries) - len(shown)} more, which --json lists")


def _departures(page: Page, entries: list[Measurement]) -> None:
    by_line: dict[Any, list[Measurement]] = {}
    for entry in entries:
        if entry.departure:
            by_line.setdefault(entry.departure.production.frame, []).append(entry)
    for group in list(by_line.values())[:_MAX_DEPARTURES]:
        assert group[0].departure is not None
        page.add("")
        page.add(f"first departure behind {listed([entry.name for entry in group])}", "bold")
        page.excerpt("production", group[0].departure.production)
        page.excerpt("reference", group[0].departure.reference)


def _measurement(entry: Measurement, within: float | None) -> dict[str, Any]:
    errors = dict(zip(("reference", "production"), map(json_number, entry.errors))) if entry.errors else None
    sites = entry.departure
    return {
        "name": entry.name,
        "dtype": str(entry.dtype).removeprefix("torch."),
        "passed": entry.passes(within),
        "equal_bits": not entry.unequal,
        "unequal_elements": entry.unequal,
        "ulps": json_number(entry.ulps),
        "errors": errors,
        "departure": sites and {"production": json_place(sites.production), "reference": json_place(sites.reference)},
    }


def _reference(test: ReferenceTest) -> dict[str, Any]:
    entry = test.registration
    return {"name": entry.name, "where": str(entry.frame), "calls": test.calls, "problem": test.problem}
