"""Comparing a pair at several sizes, in worker processes that each stay warm for their share."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Literal, NamedTuple

import torch

from structeq.commands import jobs
from structeq.commands.vary import whole_range
from structeq.commands.vary.ranges import Point, Range
from structeq.errors import LoadError, ProgramError, StructeqError
from structeq.gpu.libraries import NeedsANewProcess
from structeq.ir.findings import Outline
from structeq.options import Options
from structeq.pipeline import capture_one, compare_pair
from structeq.programs.loading import FilePair
from structeq.runtime.progress import Listener
from structeq.workers import Allowance, Stopped, Worker

_MAX_WORKERS = 8
_PATIENCE = 8  # for a whole range, in comparisons at one size


class Trial(NamedTuple):
    verdict: Literal["equivalent", "different", "unknown", "skipped"]
    reason: str = ""  # for the last two
    outline: Outline | None = None
    passed: bool = False
    seconds: float = 0


class Trials(dict[Point, Trial]):
    """All that have been made."""

    def __init__(
        self, pair: FilePair, names: Sequence[str], options: Options, memory: float | None, listener: Listener | None
    ) -> None:
        self._pair, self.names, self._memory, self._listener = pair, names, memory, listener
        self._options = dataclasses.replace(options, blames=False, replays=False, outlines=True)
        self.whole_ranges: dict[str, Point] = {}  # that are proved, and the point through which each runs
        self._deadline = None if options.timeout is None else time.monotonic() + options.timeout

    @property
    def seconds_left(self) -> float | None:
        return None if self._deadline is None else max(self._deadline - time.monotonic(), 1e-3)

    @property
    def is_out_of_time(self) -> bool:
        return self._deadline is not None and time.monotonic() > self._deadline

    def settings(self, point: Point) -> dict[str, int]:
        return dict(zip(self.names, point))

    def make(self, points: Sequence[Point]) -> None:
        """In order. A worker stops at its first difference, so some may be left."""
        points = [point for point in dict.fromkeys(points) if point not in self]
        count = min(len(points), os.cpu_count() or 1, _MAX_WORKERS)
        if count:
            with ThreadPoolExecutor(count) as pool:
                list(pool.map(self._make_in_turn, (points[start::count] for start in range(count))))

    def _make_in_turn(self, points: list[Point]) -> None:
        while points:
            options = dataclasses.replace(self._options, timeout=self.seconds_left)
            job = partial(_in_turn, self._pair, list(map(self.settings, points)), options)
            try:
                made = jobs.in_a_worker(job, Allowance(options.timeout, self._memory), self._on_progress, is_quiet=True)
            except Stopped as stop:  # a crash costs the one size
                made = [*(stop.interim or ()), Trial("unknown", stop.error.cause)]
            self.update(zip(points, made))
            points = [] if made[-1].verdict == "different" or self.is_out_of_time else points[len(made) :]

    def try_whole_range(self, base: Point, name: str, sizes: Range) -> None:
        """With the other names as they are at that point."""
        timeout = min(self.seconds_left or math.inf, _PATIENCE * (1 + self[base].seconds))
        options = dataclasses.replace(self._options, timeout=timeout, outlines=False, mentions_other_sizes=False)
        job = partial(_over_a_whole_range, self._pair.with_overrides(self.settings(base)), name, sizes, options)
        with contextlib.suppress(Stopped):
            if jobs.in_a_worker(job, Allowance(timeout, self._memory), self._on_progress, is_quiet=True):
                self.whole_ranges[name] = base

    def _on_progress(self, stage: str, share: float | None) -> None:
        if self._listener is not None:
            self._listener(stage, share)


def _in_turn(pair: FilePair, settings: Sequence[Mapping[str, int]], options: Options, worker: Worker) -> list[Trial]:
    torch.set_num_threads(1)  # the workers share the cores, and torch's idle threads spin
    made: list[Trial] = []
    for own in settings:
        sizes = ", ".join(f"{name}={size}" for name, size in own.items())
        listener = partial(_tell, worker, sizes)
        made.append(_trial(pair.with_overrides(own), options, listener))
        if made[-1].verdict == "different":
            break
        worker.offer(made)
    return made


def _over_a_whole_range(pair: FilePair, name: str, sizes: Range, options: Options, worker: Worker) -> bool:
    return whole_range.is_proved(pair, name, sizes, options, partial(_tell, worker, f"{name}={sizes}"))


def _tell(worker: Worker, sizes: str, stage: str, share: float | None) -> None:
    worker.listen(f"at {sizes}, {stage}", share)


def _trial(pair: FilePair, options: Options, listener: Listener) -> Trial:
    start = time.monotonic()
    try:
        result = compare_pair(pair, options, listener)
    except NeedsANewProcess:
        raise
    except StructeqError as error:
        if isinstance(error, LoadError) or not _runs(pair, options):
            return Trial("skipped", error.cause)
        return Trial("different" if isinstance(error, ProgramError) else "unknown", error.cause)
    reason = result.obstacles[0].reason if result.obstacles else ""
    return Trial(result.verdict, reason, result.outline, result.passed, time.monotonic() - start)


def _runs(pair: FilePair, options: Options) -> bool:
    """Whether the reference does."""
    try:
        capture_one(pair, options)
    except (LoadError, ProgramError):
        return False
    except StructeqError:
        return True
    return True
