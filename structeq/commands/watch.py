"""`structeq watch`: comparing again at each save, in forks of a process that has torch imported."""

from __future__ import annotations

import difflib
import importlib.util
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from structeq.commands.jobs import warm_up
from structeq.errors import StructeqError
from structeq.report import Report
from structeq.report.summary import SummarisedReport
from structeq.runtime.source import short_path

_POLL = 0.1  # seconds

Versions = dict[Path, bytes | None]


class Round(NamedTuple):
    outcome: Report | StructeqError
    seconds: float
    changes: str  # since the last proof, as a diff


def rounds(files: Sequence[Path], compare: Callable[[], Report]) -> Iterator[Round]:
    """One now, and one whenever these files, or the siblings that they import, have changed."""
    warm_up()
    versions, proved = _versions_of(files), Versions()
    while True:
        start, outcome = time.monotonic(), _outcome_of(compare)
        if isinstance(outcome, SummarisedReport):
            versions = _versions_of(file for file in outcome.inputs if file not in versions) | versions
        yield Round(outcome, time.monotonic() - start, "".join(_changes(proved, versions)))
        if isinstance(outcome, Report) and outcome.passed:
            proved = versions
        versions = _after_a_save(versions)


def _outcome_of(compare: Callable[[], Report]) -> Report | StructeqError:
    try:
        return compare()
    except StructeqError as error:
        return error


def _after_a_save(old: Versions) -> Versions:
    """Editors save in steps, so the files must be the same at two looks in a row."""
    last, now = old, _versions_of(old)
    while now == old or now != last:
        time.sleep(_POLL)
        last, now = now, _versions_of(old)
    return now


def _versions_of(files: Iterable[Path]) -> Versions:
    return {file: _version_of(file) for file in files}


def _version_of(file: Path) -> bytes | None:
    """An archive may be too large to read again and again."""
    try:
        return file.read_bytes() if file.suffix == ".py" else str(file.stat().st_mtime_ns).encode()
    except OSError:
        return None


def _changes(old: Versions, new: Versions) -> Iterator[str]:
    for file, before in old.items():
        if file.suffix == ".py" and before is not None and (after := new[file]) not in (None, before):
            name = short_path(str(file))
            try:
                first, second = (importlib.util.decode_source(text or b"").split("\n") for text in (before, after))
            except (SyntaxError, UnicodeDecodeError):  # the comparison has said so
                continue
            yield from (f"{row}\n" for row in difflib.unified_diff(first, second, name, name, n=1, lineterm=""))
