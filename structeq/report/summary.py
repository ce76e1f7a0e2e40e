"""A report as plain data, which can leave the process that holds the graphs."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from rich.text import Text

from structeq.errors import OutputError
from structeq.options import Level
from structeq.report import repro, svg
from structeq.report.model import Report
from structeq.report.page import Page
from structeq.report.result import Result, Verdict
from structeq.report.saving import write_whole

_ALWAYS_DRAWN = 20_000  # nodes, for which a drawing's source takes about a hundredth of the comparison's time


class Extras(NamedTuple):
    """What is made only on request."""

    drawing: bool = False
    repro_folder: Path | None = None


@dataclasses.dataclass(frozen=True)
class Summary:
    details: dict[str, Any]
    text: Text
    inputs: list[Path]
    drawing: str | None  # in Graphviz's language
    repros: dict[Path, str]  # by the folder that each is written for
    no_repro: str | None  # why there can be none

    def with_hint(self, hint: str) -> Summary:
        return self.with_field("hint", hint, {"hints": [*self.details["hints"], hint]})

    def with_field(self, label: str, words: str, details: dict[str, Any]) -> Summary:
        page = Page()
        page.field(label, words)
        page.text.rstrip()
        return dataclasses.replace(self, details=self.details | details, text=Text("\n").join([self.text, page.text]))


def summarised(result: Result, extras: Extras) -> Summary:
    report, picture, folder = Report(result), result.picture, extras.repro_folder
    is_small = picture is None or len(picture.reference.nodes) + len(picture.production.nodes) <= _ALWAYS_DRAWN
    drawing, no_repro = svg.to_dot(result) if extras.drawing or is_small else None, repro.obstacle_to(result)
    repros = {folder: repro.script(result, folder)} if folder is not None and no_repro is None else {}
    return Summary(report.to_dict(), report.__rich__(), result.input_files, drawing, repros, no_repro)


class SummarisedReport(Report):
    def __init__(self, summary: Summary, compare_again: Callable[[Extras], Summary]) -> None:
        self._summary, self._compare_again = summary, compare_again

    @property
    def verdict(self) -> Verdict:
        return self._summary.details["verdict"]  # type: ignore[no-any-return]

    @property
    def level(self) -> Level | None:
        return self._summary.details["level"]  # type: ignore[no-any-return]

    @property
    def passed(self) -> bool:
        return bool(self._summary.details["passed"])

    @property
    def inputs(self) -> list[Path]:
        """Every file that was read."""
        return self._summary.inputs

    def with_field(self, label: str, words: str, details: dict[str, Any]) -> SummarisedReport:
        return SummarisedReport(self._summary.with_field(label, words, details), self._compare_again)

    def to_dict(self) -> dict[str, Any]:
        return copy.deepcopy(self._summary.details)

    def save_svg(self, path: str | os.PathLike[str]) -> Path:
        drawing = self._summary.drawing or self._again(Extras(drawing=True)).drawing
        assert drawing is not None
        return svg.draw(drawing, Path(path), self._summary.inputs)

    def save_repro(self, path: str | os.PathLike[str]) -> Path:
        summary, folder = self._summary, Path(path).resolve().parent
        if summary.no_repro is None and folder not in summary.repros:
            summary = self._again(Extras(repro_folder=folder))
        if summary.no_repro is not None:
            raise OutputError(f"{path} cannot be written: {summary.no_repro}")
        write_whole(Path(path), summary.repros[folder], summary.inputs)
        return Path(path)

    def _again(self, extras: Extras) -> Summary:
        summary = self._compare_again(extras)
        if summary.details["verdict"] != self.verdict:
            raise OutputError(f"compared again for this file, the programs are {summary.details['verdict']}")
        return summary

    def __rich__(self) -> Text:
        return self._summary.text.copy()
