"""Choosing sizes from what the comparisons so far have shown, and closing in on the smallest that differ."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping

from structeq.commands import jobs
from structeq.commands.vary.coverage import with_coverage
from structeq.commands.vary.ranges import Point, Range, corners, moved, sizes_around, usual_sizes
from structeq.commands.vary.trials import Trials
from structeq.errors import LoadError, ProgramError
from structeq.options import Options
from structeq.programs.loading import FilePair
from structeq.report import Report
from structeq.report.summary import Extras
from structeq.runtime.progress import Listener

_MAX_TRIALS = 200


def compare_over(
    pair: FilePair,
    ranges: Mapping[str, Range],
    options: Options,
    memory: float | None,
    listener: Listener | None = None,
    extras: Extras = Extras(),  # noqa: B008
    is_quiet: bool = False,
) -> Report:
    """The report is that of the smallest sizes that fail, or else of the pair's own, with what the others showed."""
    if not ranges:
        return jobs.compare(pair, options, memory, listener, extras, is_quiet)
    trials = Trials(pair, list(ranges), options, memory, listener)
    base = tuple(own.nearest(size) for own, size in zip(ranges.values(), _own_sizes(pair, ranges)))
    sweep = _Sweep(ranges, base, trials)
    sweep.run()
    if (shown := sweep.point_to_show()) is None:
        reason = next(iter(trials.values())).reason
        raise LoadError(f"the reference runs at none of the sizes tried: {reason}", fix="give other ranges, or a step")
    chosen = pair.with_overrides(trials.settings(shown))
    timeout = options.timeout and max(trials.seconds_left or 0, options.timeout / 4)
    options = dataclasses.replace(options, timeout=timeout, mentions_other_sizes=False)
    try:
        report = jobs.compare(chosen, options, memory, listener, extras, is_quiet)
    except ProgramError as error:
        flags = " ".join(f"--set {name}={size}" for name, size in trials.settings(shown).items())
        raise ProgramError(f"with {flags}, {error.cause}", where=error.where, fix=error.fix) from None
    return with_coverage(report, ranges, trials, shown)


def _own_sizes(pair: FilePair, ranges: Mapping[str, Range]) -> Iterator[int]:
    """As they are set or written. One that is computed is taken to be in the middle."""
    for name, own in ranges.items():
        written = (script.source.numbers.get(name) for script in pair.scripts.values())
        sizes = (pair.overrides.get(name), *written, math.isqrt(own.low * own.high))
        yield next(size for size in sizes if type(size) is int)


class _Sweep:
    def __init__(self, ranges: Mapping[str, Range], base: Point, trials: Trials) -> None:
        self._ranges, self._base, self._trials = ranges, base, trials

    def run(self) -> None:
        trials = self._trials
        trials.make([self._base, *self._along_each_axis(lambda own: usual_sizes(own)[:1])])
        while not self._with("different") and len(trials) < _MAX_TRIALS and not trials.is_out_of_time:
            if not (points := [point for point in self._proposals() if point not in trials]):
                break
            trials.make(sorted(points, key=math.prod))
        if failing := self._with("different"):
            self._shrink(failing[0])
        elif not self._with("unknown") and trials[self._base].verdict == "equivalent":
            for name, own in self._ranges.items():
                if not trials.is_out_of_time:
                    trials.try_whole_range(self._base, name, own)

    def point_to_show(self) -> Point | None:
        failing = self._with("different") or self._with("unknown")
        proved = sorted(self._with("equivalent"), key=lambda point: (self._trials[point].passed, point != self._base))
        return next(iter(failing or proved), None)

    def _with(self, verdict: str) -> list[Point]:
        points = (point for point, trial in self._trials.items() if trial.verdict == verdict)
        return sorted(points, key=lambda point: (math.prod(point), point))

    def _along_each_axis(self, sizes_in: Callable[[Range], Iterable[int]]) -> Iterator[Point]:
        for axis, own in enumerate(self._ranges.values()):
            yield from (moved(self._base, axis, size) for size in sizes_in(own))

    def _proposals(self) -> Iterator[Point]:
        yield from self._along_each_axis(usual_sizes)
        yield from corners(self._ranges, self._base)
        outlines = {trial.outline.path: trial.outline for trial in reversed(self._trials.values()) if trial.outline}
        for outline in outlines.values():  # the first of each path
            yield from self._along_each_axis(functools.partial(sizes_around, landmarks=outline.landmarks))
        yield from self._between_paths()

    def _between_paths(self) -> Iterator[Point]:
        """Halfway between two neighbours at which the programs run other lines."""
        for axis, own in enumerate(self._ranges.values()):
            line = {
                point[axis]: trial
                for point, trial in self._trials.items()
                if moved(point, axis, self._base[axis]) == self._base
            }
            paths = [(size, trial.outline.path) for size, trial in sorted(line.items()) if trial.outline]
            changes = [(left, right) for left, right in itertools.pairwise(paths) if left[1] != right[1]]
            is_a_threshold = len(changes) < len({path for _, path in paths})  # or else it goes by divisibility
            for (first, _), (second, _) in changes if is_a_threshold else ():
                if (size := own.between(first, second)) is not None:
                    yield moved(self._base, axis, size)

    def _shrink(self, point: Point) -> None:
        """One name at a time, by halving the gap to a size that does not differ."""
        for axis, own in enumerate(self._ranges.values()):
            alike = (other for other in self._trials if moved(other, axis, point[axis]) == point)
            safe = max((other[axis] for other in alike if other[axis] < point[axis]), default=None)
            while (size := _next_probe(own, safe, point[axis])) is not None and not self._trials.is_out_of_time:
                self._trials.make([probe := moved(point, axis, size)])
                point, safe = (probe, safe) if self._trials[probe].verdict == "different" else (point, size)


def _next_probe(own: Range, safe: int | None, failing: int) -> int | None:
    if safe is None:
        return own.low if own.low < failing else None
    return own.between(safe, failing)
