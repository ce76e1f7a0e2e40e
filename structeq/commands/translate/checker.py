"""Judging a candidate in a worker process."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import NamedTuple

from structeq.commands import jobs
from structeq.errors import StructeqError
from structeq.options import Options
from structeq.programs.loading import FilePair


class Judgement(NamedTuple):
    passed: bool
    report: str


def judged(pair: FilePair, candidate: Path, options: Options, gigabytes: float) -> Judgement:
    strict = dataclasses.replace(options, untrusted=True)
    try:
        report = jobs.compare(pair.with_production(candidate), strict, gigabytes, is_quiet=True)
    except StructeqError as error:
        return Judgement(False, f"error: {error}")
    return Judgement(report.passed, str(report))
