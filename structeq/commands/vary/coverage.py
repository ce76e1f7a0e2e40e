"""What a report says of the sizes that its verdict covers."""

from __future__ import annotations

from collections.abc import Mapping

from structeq.commands.vary.ranges import Point, Range
from structeq.commands.vary.trials import Trials
from structeq.report import Report
from structeq.report.page import listed
from structeq.report.summary import SummarisedReport

_MAX_LISTED = 24


def with_coverage(report: Report, ranges: Mapping[str, Range], trials: Trials, shown: Point) -> Report:
    assert isinstance(report, SummarisedReport)
    points = {
        verdict: sorted(point for point, trial in trials.items() if trial.verdict == verdict)
        for verdict in ("equivalent", "different", "unknown", "skipped")
    }
    flags = " ".join(f"--set {name}={size}" for name, size in trials.settings(shown).items())
    details = {
        "ranges": {name: list(own) for name, own in ranges.items()},
        "whole_ranges": list(trials.whole_ranges),
        "shown": trials.settings(shown),
        **{verdict: list(map(trials.settings, own)) for verdict, own in points.items()},
    }

    def sizes(verdict: str) -> str:
        spelled = [str(point[0]) if len(point) == 1 else str(point) for point in points[verdict]]
        return (
            f"{trials.names[0] if len(ranges) == 1 else f'({listed(trials.names)})'} = {listed(spelled, _MAX_LISTED)}"
        )

    lines = [", ".join(f"{name}={own}" for name, own in ranges.items())]
    if report.verdict == "different":
        lines.append(f"these are the smallest sizes found that differ:\n {flags}")
    elif report.verdict == "unknown":
        lines.append(f"these are the smallest sizes that are not proved:\n {flags}")
    for name, point in trials.whole_ranges.items():
        others = "".join(f", with {other}={size}" for other, size in trials.settings(point).items() if other != name)
        lines.append(f"proved for every {name} in {ranges[name]}{others}")
    if points["equivalent"] and (len(ranges) > 1 or not trials.whole_ranges):
        lines.append(f"proved at these sizes only, and not for those between: {sizes('equivalent')}")
    if points["unknown"]:
        lines.append(f"unknown at {sizes('unknown')}")
    if skipped := points["skipped"]:
        lines.append(f"left out: {sizes('skipped')}, as {trials[skipped[0]].reason.splitlines()[0]}")
    return report.with_field("varied", "\n".join(lines), {"varied": details})
