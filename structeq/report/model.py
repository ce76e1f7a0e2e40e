"""The public report."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, get_args

from rich.text import Text

from structeq.ir.findings import Check, Compiled, Counterexample, Divergence, Imprecision, Obstacle, Replay
from structeq.options import Level
from structeq.report import repro, svg, terminal
from structeq.report.result import Result, Verdict
from structeq.runtime.source import Site, short_path

FORMAT_VERSION = 1


class Report:
    """The outcome of a comparison. `str(report)` is the text that the command prints."""

    def __init__(self, result: Result) -> None:
        self._result = result

    @property
    def verdict(self) -> Verdict:
        """`"equivalent"`, `"different"` or `"unknown"`."""
        return self._result.verdict

    @property
    def level(self) -> Level | None:
        """`"structural"` or `"algebraic"` where the verdict is `"equivalent"`, and otherwise None."""
        return self._result.level

    @property
    def passed(self) -> bool:
        """Whether the verdict is `"equivalent"`, and under `strict_numerics`, production is nowhere less precise."""
        return self._result.passed

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        result = self._result
        return {
            "format": FORMAT_VERSION,
            "verdict": result.verdict,
            "level": result.level,
            "passed": result.passed,
            "divergences": [_divergence(entry) for entry in result.divergences],
            "fix": result.fix._asdict() if result.fix else None,
            "numerics": [_imprecision(entry) for entry in result.numerics],
            "assumptions": [assumption.text for assumption in result.assumptions],
            "checked": {
                "reference": result.objects[0],
                "production": result.objects[1],
                "kernels": list(result.kernels),
            },
            "compiled": _compiled(result.compiled) if result.compiled else None,
            "varied": None,
            "replay": _replay(result.replay) if result.replay else None,
            "lemmas": {check: result.lemmas.get(check, 0) for check in get_args(Check)},
            "shapes": {variable.name: str(variable.meta) for variable in result.variables},
            "compared": list(result.compared),
            "proved": list(result.proved),
            "counterexample": _counterexample(result.counterexample) if result.counterexample else None,
            "obstacles": [_obstacle(entry) for entry in result.obstacles],
            "samples": result.samples or None,
            "hints": list(result.hints),
        }

    def save_svg(self, path: str | os.PathLike[str]) -> Path:
        """Draw both graphs, and return the file's path. Without Graphviz, that is a `.dot` file beside `path`."""
        return svg.save(self._result, Path(path))

    def save_repro(self, path: str | os.PathLike[str]) -> Path:
        """Write a script that shows the counterexample without structeq. The programs must have come from files."""
        return repro.save(self._result, Path(path))

    def __rich__(self) -> Text:
        return terminal.render(self._result)

    def __str__(self) -> str:
        return self.__rich__().plain

    def __repr__(self) -> str:
        return f"<Report {self.verdict}{f' ({self.level})' if self.level else ''}>"


def json_place(site: Site | None) -> dict[str, Any] | None:
    if site is None or site.frame is None:
        return None
    return {
        "file": short_path(site.frame.file),
        "line": site.frame.line,
        "source": site.frame.text.strip(),
        "module": site.module,
        "pass": site.phase,
        "node": site.node or None,
        "stack": [{"file": short_path(f.file), "line": f.line, "function": f.function} for f in site.stack],
    }


def _divergence(entry: Divergence) -> dict[str, Any]:
    return {
        "outputs": list(entry.outputs),
        "reference": json_place(entry.reference),
        "production": json_place(entry.production),
        "problem": entry.problem,
        "formulas": dict(zip(("reference", "production"), entry.formulas)) if entry.formulas else None,
        "repeats": entry.repeats,
        "last_right": json_place(entry.last_right.site) if entry.last_right else None,
    }


def _imprecision(entry: Imprecision) -> dict[str, Any]:
    return {
        "kind": entry.kind,
        "production": json_place(entry.production),
        "reference": json_place(entry.reference),
        "problem": entry.problem,
        "instead": entry.instead,
    }


def _obstacle(entry: Obstacle) -> dict[str, Any]:
    return {
        "reason": entry.reason,
        "where": entry.where,
        "equation": dict(zip(("reference", "production"), entry.equation)) if entry.equation else None,
        "outputs": list(entry.outputs),
        "next_step": entry.next_step,
    }


def _compiled(compiled: Compiled) -> dict[str, Any]:
    return {
        "stage": compiled.stage or "backend",
        "backends": list(compiled.backends),
        "graphs": compiled.graphs,
        "first_wrong_stage": compiled.differs_from,
    }


def _replay(replay: Replay) -> dict[str, Any]:
    return {"ways": list(replay.ways), "sizes": dict(replay.sizes), "limitation": replay.limitation or None}


def json_number(value: float) -> float | str:
    """JSON has no NaN and no infinity."""
    return value if math.isfinite(value) else str(value)


def _counterexample(found: Counterexample) -> dict[str, Any]:
    return {
        "input": found.description,
        "integers": found.small_integers,
        "calls": len(found.calls),
        "gradient_layout": found.layout,
        "replayed": found.replayed,
        "at_kink": found.at_kink,
        "error": found.error.cause if found.error else None,
        "gaps": [
            {
                "output": gap.result,
                "index": list(gap.index),
                "reference": json_number(gap.reference),
                "production": json_number(gap.production),
                "elements": gap.count,
            }
            for gap in found.gaps
        ],
    }
