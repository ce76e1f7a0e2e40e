"""Judging a candidate in a process of its own."""

from __future__ import annotations

import ast
import json
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from structeq.core.options import Options
from structeq.errors import StructeqError
from structeq.loading import FilePair
from structeq.pipeline import compare_pair
from structeq.report import Report
from structeq.translating.processes import run_within

_ENTRY = f"import sys, {__name__} as checker; checker.main(*sys.argv[1:])"


class Judgement(NamedTuple):
    passed: bool
    report: str


def judged(request: Mapping[str, Any], seconds: float, gigabytes: float) -> Judgement:
    """`request` holds `files`, `overrides` and `eval`. Only a report counts as a pass, never an exit status."""
    with tempfile.TemporaryDirectory() as folder:
        answer = Path(folder) / "answer.json"
        command = [sys.executable, "-P", "-c", _ENTRY, str(answer), str(int(gigabytes * 2**30))]
        package = str(Path(__file__).parents[2])
        path = os.pathsep.join(filter(None, (os.environ.get("PYTHONPATH"), package)))
        finished = run_within(command, repr(dict(request)), seconds, os.environ | {"PYTHONPATH": path})
        if finished.status == 0 and answer.exists():
            return Judgement(*json.loads(answer.read_text(encoding="utf-8")))
    return Judgement(False, f"error: the check, which may use {gigabytes:g} GB, gave no report. It {finished.failure}")


def main(answer: str, limit: str) -> None:
    """The checking process."""
    request = ast.literal_eval(sys.stdin.buffer.read().decode())
    if os.name == "posix":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (int(limit), int(limit)))
    try:
        files: Sequence[Any] = request["files"]
        pair = FilePair(files[0], files[1], files[2:], request["overrides"])
        report = Report(compare_pair(pair, Options(evaluation_mode=request["eval"], untrusted=True)))
        judgement = Judgement(report.passed, str(report))
    except StructeqError as error:
        judgement = Judgement(False, f"error: {error}")
    Path(answer).write_text(json.dumps(judgement), encoding="utf-8")
