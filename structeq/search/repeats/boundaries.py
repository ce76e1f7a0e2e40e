"""Where one trip ends and the next begins: where the least is carried, which both programs are likely to agree on."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterator, Sequence

from structeq.search.repeats.templates import Edge, Strand

_REACH = 3  # trips, by which a pass may be moved against the earlier ones
_TOO_FAR = 1000  # the cost of a read that skips a trip


def choose_shifts(strands: Sequence[Strand]) -> bool:
    """False if some read then skips a trip."""
    costs = _Costs(strands)
    for one_pass in _passes(strands):
        _place(one_pass, costs)
    return costs.carried < _TOO_FAR


def _times(strand: Strand, trips: range) -> list[int]:
    return [node.serial for trip in trips if (node := strand.at(trip))]


def _passes(strands: Sequence[Strand]) -> Iterator[list[Strand]]:
    """Strands that take turns in time, as those of the forward do, and later those of the backward."""
    spans = sorted(((sorted(_times(strand, range(3))), strand) for strand in strands), key=lambda span: span[0])
    together: list[Strand] = []
    end = -1
    for times, strand in spans:
        if together and (times[0] > end or (strand.step > 0) != (together[0].step > 0)):
            yield together
            together = []
        together.append(strand)
        end = max(end, times[-1])
    yield together


def _place(strands: list[Strand], costs: _Costs) -> None:
    """Slides the boundary along the order of execution, one strand at a time."""
    direction, start = (1 if strands[0].step > 0 else -1), _times(strands[len(strands) // 2], range(1, 2))[0]
    firsts = {}
    for strand in strands:
        later = [(node.serial, trip) for trip in range(-8, 9) if (node := strand.at(trip)) and node.serial >= start]
        firsts[strand] = min(later, default=(start, 0))
    order = sorted(strands, key=firsts.__getitem__)
    natural = 1 + order.index(max(order, key=_last_time))
    reach = _REACH if costs.has_strands else 0
    for strand in order:
        costs.move(strand, firsts[strand][1] - reach * direction)
    tried = []
    for period in range(-reach, reach + 1):
        for place, strand in enumerate(order):
            tried.append(
                (costs.carried, len(costs.positions), (place - natural) % len(order), abs(period), period, place)
            )
            costs.move(strand, strand.shift + direction)
    *_, period, boundary = min(tried)
    for place, strand in enumerate(order):
        costs.move(strand, firsts[strand][1] + (period + (place < boundary)) * direction)


def _last_time(strand: Strand) -> int:
    step = abs(strand.step)
    return strand.group[len(strand.group) - 1 - (len(strand.group) - 1 - strand.start) % step].serial


class _Costs:
    """Of the strands that have a shift so far."""

    def __init__(self, strands: Sequence[Strand]) -> None:
        self._edges: dict[Strand, list[tuple[Strand, Edge]]] = collections.defaultdict(list)
        for strand in strands:
            for edge in filter(None, strand.edges):
                for end in {strand, edge.source}:
                    self._edges[end].append((strand, edge))
        self._placed: set[Strand] = set()
        self._lags: collections.Counter[Hashable] = collections.Counter()
        self.positions: collections.Counter[int] = collections.Counter()  # at which one trip slices tensors
        self.carried = 0

    @property
    def has_strands(self) -> bool:
        return bool(self._placed)

    def move(self, strand: Strand, shift: int) -> None:
        if strand in self._placed:
            self._count(strand, -1)
        self._placed.add(strand)
        strand.shift = shift
        self._count(strand, 1)

    def _count(self, strand: Strand, sign: int) -> None:
        for reader, edge in self._edges[strand]:
            if reader in self._placed and edge.source in self._placed and (lag := lag_of(reader, edge)):
                self._lags[edge.source, lag] += sign
                if self._lags[edge.source, lag] == max(sign, 0):
                    self.carried += sign * (1 if abs(lag) == 1 else _TOO_FAR)
        for first, second in zip(*strand.reads):
            if first.node is second.node and (step := second.offset - first.offset):
                position = (first.offset + strand.shift * step) // abs(step)
                self.positions[position] += sign
                if not self.positions[position]:
                    del self.positions[position]


def lag_of(reader: Strand, edge: Edge) -> int:
    """In the loop's trips."""
    return edge.lag + reader.shift - edge.source.shift
