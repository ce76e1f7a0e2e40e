"""Each command's work on files, done in a worker process."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

from structeq.commands.draft import verified_draft
from structeq.commands.run import RunOptions, RunReport, run_pair
from structeq.errors import OutputError
from structeq.gpu import libraries
from structeq.ir.findings import Obstacle
from structeq.options import Options
from structeq.pipeline import compare_pair, normal_form_of
from structeq.programs.loading import FilePair
from structeq.report import Report, listing
from structeq.report.result import Result
from structeq.report.summary import Extras, SummarisedReport, Summary, summarised
from structeq.runtime.progress import Listener, limited
from structeq.workers import Allowance, Stopped, Worker, run_in_worker

T = TypeVar("T")


class Written(NamedTuple):
    text: str
    inputs: list[Path]  # the files that were read


def compare(
    pair: FilePair,
    options: Options,
    memory: float | None,
    listener: Listener | None = None,
    extras: Extras = Extras(),  # noqa: B008
    is_quiet: bool = False,
) -> Report:
    """`extras` says what will be saved. A second worker makes anything else that is costly, if it is asked for."""
    allowance, folder = Allowance(options.timeout, memory), os.getcwd()
    try:
        summary = in_a_worker(partial(_compare, pair, options, extras), allowance, listener, is_quiet)
    except Stopped as stop:
        if stop.interim is None and stop.reason == "failure":
            raise stop.error from None
        summary = _what_stands(stop, pair, extras)
    versions = _versions_of(summary.inputs)

    def again(wanted: Extras) -> Summary:
        if _versions_of(summary.inputs) != versions:
            raise OutputError("the files have changed since they were compared", fix="compare them again")
        brief = dataclasses.replace(options, blames=options.blames and wanted.drawing)
        try:
            return in_a_worker(partial(_compare_in, folder, pair, brief, wanted), allowance, None, is_quiet=True)
        except Stopped as stop:
            if stop.interim is None:
                raise stop.error from None
            return stop.interim  # type: ignore[no-any-return]

    return SummarisedReport(summary, again)


def _compare(pair: FilePair, options: Options, extras: Extras, worker: Worker) -> Summary:
    def offer(result: Result) -> None:
        if result.verdict == "different" or result.is_too_large:
            worker.offer(summarised(dataclasses.replace(result, shrink=None), extras))

    result = compare_pair(pair, options, worker.listen, offer)
    worker.lift_timeout()
    if extras.repro_folder is not None:
        offer(result)
    worker.listen("writing the report", None)
    return summarised(result, extras)


def _compare_in(folder: str, pair: FilePair, options: Options, extras: Extras, worker: Worker) -> Summary:
    with contextlib.chdir(folder):
        return _compare(pair, options, extras, worker)


def _what_stands(stop: Stopped, pair: FilePair, extras: Extras) -> Summary:
    error = stop.error
    if isinstance(stop.interim, Summary):
        return stop.interim.with_hint(f"the verdict stands, but the search for its cause was cut short: {error.cause}")
    return summarised(Result(obstacles=[Obstacle(error.cause, error.fix, error.where)], input_files=pair.files), extras)


def _versions_of(files: list[Path]) -> list[bytes | None]:
    return [file.read_bytes() if file.suffix == ".py" and file.is_file() else None for file in files]


def run(pair: FilePair, options: RunOptions, allowance: Allowance, listener: Listener | None = None) -> RunReport:
    return _answer(lambda: run_pair(pair, options), allowance, listener)


def draft(pair: FilePair, options: Options, memory: float | None, listener: Listener | None = None) -> Written:
    return _answer(
        lambda: Written(verified_draft(pair, options), pair.files), Allowance(options.timeout, memory), listener
    )


def graph(
    pair: FilePair, options: Options, memory: float | None, listener: Listener, is_production: bool, title: str | None
) -> Written:
    """The normal form as text, or with a `title`, as the source of a drawing."""

    def work() -> Written:
        normal, raw = normal_form_of(pair, options, is_production)
        return Written(listing.as_text(normal) if title is None else listing.as_dot(normal, raw, title), pair.files)

    return _answer(work, Allowance(options.timeout, memory), listener)


def _answer(work: Callable[[], T], allowance: Allowance, listener: Listener | None) -> T:
    def job(worker: Worker) -> T:
        with limited(allowance.timeout, worker.listen):
            return work()

    try:
        return in_a_worker(job, allowance, listener, is_quiet=False)
    except Stopped as stop:
        raise KeyboardInterrupt if stop.reason == "interrupt" else stop.error from None


def warm_up() -> None:
    """Import what each of many forks would import again."""
    with contextlib.suppress(ImportError):
        importlib.import_module("structeq.frontends.triton.interception")


def in_a_worker(job: Callable[[Worker], T], allowance: Allowance, listener: Listener | None, is_quiet: bool) -> T:
    if "triton.runtime.jit" in sys.modules:  # or else every fork would import it again
        importlib.import_module("structeq.frontends.triton.interception")
    try:
        return run_in_worker(partial(_as_a_worker, job, False), allowance, listener, is_quiet)
    except Stopped as stop:
        if not isinstance(stop.error, libraries.NeedsANewProcess):
            raise
    return run_in_worker(partial(_as_a_worker, job, True), allowance, listener, is_quiet)


def _as_a_worker(job: Callable[[Worker], T], starts_on_a_gpu: bool, worker: Worker) -> T:
    libraries.process.is_a_worker, libraries.process.starts_on_a_gpu = True, starts_on_a_gpu
    return job(worker)
