"""Writing the calls for the members of a list of modules as a loop."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Mapping, Sequence

from structeq.commands.draft.lines import Call, Line

_Pattern = tuple[int, tuple[int | None, ...]]  # the step, and for each argument the result that it is, if any


def rolled(lines: Sequence[Line], everything: Sequence[Line]) -> list[Line]:
    """`everything` holds each line that may read what these write."""
    if not any(line.call for line in lines):
        return list(lines)
    readers = collections.Counter(name for line in everything for name in line.reads)
    runs: list[tuple[list[Line], _Pattern | None]] = []
    for line in lines:
        pattern = _pattern(runs[-1][0][-1].call, line.call, readers) if runs else None
        if pattern and runs[-1][1] in (None, pattern):
            runs[-1] = [*runs[-1][0], line], pattern
        else:
            runs.append(([line], None))
    return [line for run, pattern in runs for line in (_loop(run, pattern) if pattern else run)]


def _pattern(first: Call | None, second: Call | None, readers: Mapping[str, int]) -> _Pattern | None:
    """How the second call follows from the first, if a loop could make both."""
    if first is None or second is None or first[:2] != second[:2] or abs(second.position - first.position) != 1:
        return None
    results = [name for name in first.results if name != "saved"]
    sources = tuple(results.index(name) if name in results else None for name in second.arguments)
    others = (pair for pair, source in zip(zip(first.arguments, second.arguments), sources) if source is None)
    if any(old != new for old, new in others) or any(readers[name] > 1 for name in results):
        return None
    return (second.position - first.position, sources) if set(results) <= set(second.arguments) else None


def _loop(run: list[Line], pattern: _Pattern) -> Iterator[Line]:
    first, last, (step, sources) = run[0].call, run[-1].call, pattern
    assert first is not None and last is not None
    owner, carried = run[0].owner, dict[str, str]()
    for start, argument, source in zip(first.arguments, last.arguments, sources):
        if source is not None:
            carried[argument] = last.results[source]
            yield Line(f"{last.results[source]} = {start}", owner, "")
    low, high = sorted((first.position, last.position))
    trips = f"range({f'{low}, ' if low else ''}{high + 1})"
    body = run[-1].renamed(carried).text.replace(f"[{last.position}]", "[index]")
    text = f"for index in {trips if step > 0 else f'reversed({trips})'}:\n    {body}"
    yield Line(text, owner, "", any(line.draws for line in run))
