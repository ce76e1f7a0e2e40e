"""Counting outcomes."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from benchmarks.fuzzer.judging import FAILURES, Outcome
from benchmarks.fuzzer.programs import Trial


class Totals:
    def __init__(self) -> None:
        self._by_family: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._by_transformation: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        self._alone: dict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
        self._all: Counter[str] = Counter()
        self._timeouts: Counter[str] = Counter()
        self._seconds = 0.0

    @property
    def has_failures(self) -> bool:
        return any(self._all[name] for name in FAILURES)

    def add(self, trial: Trial, side: str, outcome: Outcome) -> None:
        self._all[outcome.name] += 1
        self._by_family[side, trial.family][outcome.name] += 1
        self._timeouts[side] += outcome.timed_out
        self._seconds += outcome.seconds
        if side == "rewrite" and outcome.name != "unconfirmed":
            for heading in {*trial.transformations, *((kind,) for kind, _ in trial.transformations)}:
                self._by_transformation[heading][outcome.name] += 1
                self._alone[heading][outcome.name] += len(trial.transformations) == 1

    def lines(self) -> Iterator[str]:
        yield f"{'rewrites proved':<32}{'that use it':>24}{'that use it alone':>24}"
        for heading, counts in sorted(self._by_transformation.items()):
            title = heading[0] if len(heading) == 1 else f"  {heading[1]}"
            yield f"{title:<32}{_rate(counts):>24}{_rate(self._alone[heading]):>24}"
        for (side, family), counts in sorted(self._by_family.items()):
            yield f"{family} {side}s: " + ", ".join(f"{count} {name}" for name, count in counts.most_common())
        yield f"out of time, so unknown: {self._timeouts['rewrite']} rewrites, {self._timeouts['mutation']} mutations"
        pairs = self._all.total()
        yield (
            f"{pairs} pairs, {self._all['WRONG']} wrong verdicts, {self._all['ERROR']} errors, "
            f"{self._seconds / max(pairs, 1):.2f} processor seconds for a pair"
        )


def _rate(counts: Counter[str]) -> str:
    proved, tried = counts["equivalent"], counts.total()
    return f"{proved} of {tried} {proved / tried:4.0%}" if tried else ""
