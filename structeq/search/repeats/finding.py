"""The loops of both programs, each as long as it is regular, and cut to the trips that the other program has too."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Hashable, Iterator, Sequence

from structeq.normalise.nest import COMMUTATIVE, Access, Nest, NormalGraph, nests_under
from structeq.normalise.rolling import Family, Loop
from structeq.search.repeats.boundaries import choose_shifts, lag_of
from structeq.search.repeats.templates import Lines, Strand, Template

SHORTEST = 10  # loop that is rolled
_HEAD = 3  # trips at its start that may be unlike the rest
_MAX_STEP = 3  # nests of one line in one trip


def loops_in(graphs: Sequence[NormalGraph]) -> list[list[Loop]]:
    loops = [_without_circles(list(_loops_of(nodes)), nodes) for nodes in map(_nests_of, graphs)]
    for _ in range(2):  # one loop may be two in the other program
        for first, second in itertools.product(*loops):
            _cut_alike(first, second)
    return loops


def _nests_of(graph: NormalGraph) -> Sequence[Nest]:
    ends = [end for own in graph.recurrences for end in (own.initial, own.after)] + [*itertools.chain(*graph.steps)]
    return nests_under(region.node for region in (*graph.roots, *ends)) if ends else graph.nodes


def _without_circles(loops: list[Loop], nodes: Sequence[Nest]) -> list[Loop]:
    """A trip may not need an earlier one by way of a nest outside the loop, as one line of each layer does."""
    bits, bits_of_the_loop = dict[Nest, int](), dict[Nest, int]()  # one bit for each family
    numbers = itertools.count()
    for loop in loops:
        own = {member: 1 << number for family, number in zip(loop, numbers) for member in family.members}
        bits |= own
        bits_of_the_loop |= dict.fromkeys(own, sum(set(own.values())))
    needs, needs_from_outside, circular = dict[Nest, int](), dict[Nest, int](), 0
    for node in nodes if loops else ():
        needed = outside = 0
        for operand in node.operands:
            needed, outside = needed | needs[operand.node], outside | needs_from_outside[operand.node]
        circular |= outside & bits.get(node, 0)
        needs[node], needs_from_outside[node] = (
            needed | bits.get(node, 0),
            outside | needed & ~bits_of_the_loop.get(node, 0),
        )
    return [loop for loop in loops if not circular & bits_of_the_loop[loop[0].members[0]]]


def _loops_of(nodes: Sequence[Nest]) -> Iterator[Loop]:
    lines = Lines(nodes, SHORTEST)
    taken, hopeless = set[Nest](), set[int]()
    for group in lines.groups:
        start = 0
        while start + SHORTEST <= len(group) and id(group) not in hopeless:
            if not taken.isdisjoint(group[start : start + SHORTEST]):
                start += 1
                continue
            strands, trips = _loop_from(lines, group[start:], taken)
            if not trips:
                hopeless.update([id(group), *(id(strand.group) for strand in strands)])
                continue
            if totals := [strand for strand in strands if _is_a_total(lines, strand)]:
                longer = _regular_trips(lines, [strand for strand in strands if strand not in totals], taken)
                if len(totals) < len(strands) and len(longer) > len(trips):
                    trips = longer
                    taken.update(*(strand.group for strand in totals))
            taken.update(member for trip in trips for member, _ in trip)
            start += 1
            families = [Family([member for member, _ in column], [own for _, own in column]) for column in zip(*trips)]
            yield _forwards(families)


def _is_a_total(lines: Lines, strand: Strand) -> bool:
    """A sum of the trips' terms that no trip reads. From zero, it has one addition fewer than they have."""
    members = set(strand.group)
    is_a_chain = strand.group[0].op == "add" and any(edge and edge.source is strand for edge in strand.edges)
    return is_a_chain and all(members.issuperset(lines.users[member]) for member in strand.group[:-1])


Trip = list[tuple[Nest, Sequence[Access]]]  # for each strand, its nest and what that reads


def _loop_from(lines: Lines, nests: Sequence[Nest], taken: set[Nest]) -> tuple[list[Strand], list[Trip]]:
    """There are no trips if none is found. A line may make several nests that are alike in each trip."""
    tried = []
    for step in range(1, min(_MAX_STEP, len(nests) // SHORTEST) + 1):
        strands = Template(lines, nests[_HEAD * step : (_HEAD + 3) * step : step], taken).strands
        trips = _regular_trips(lines, strands, taken) if strands and choose_shifts(strands) else []
        members = [member for trip in trips for member, _ in trip]
        if len(trips) >= SHORTEST - _HEAD and len(set(members)) == len(members):
            return strands, trips
        tried += strands
    return tried, []


def _regular_trips(lines: Lines, strands: Sequence[Strand], taken: set[Nest]) -> list[Trip]:
    halves: list[list[Trip]] = [[], []]
    for half, numbers, outwards in zip(halves, (itertools.count(-1, -1), itertools.count()), (-1, 1)):
        for number in numbers:
            trip, is_the_end = _trip_at(lines, strands, number, outwards)
            if not trip or not taken.isdisjoint(member for member, _ in trip):
                break
            half.append(trip)
            if is_the_end:
                break
    return halves[0][::-1] + halves[1]


def _trip_at(lines: Lines, strands: Sequence[Strand], number: int, outwards: int) -> tuple[Trip, bool]:
    """Nothing if it is irregular. Also says whether it reads an initial value in the place of a trip further out."""
    trip, is_the_end = Trip(), False
    for strand in strands:
        own = number + strand.shift
        if (member := strand.at(own)) is None:
            return [], True
        expected = [_expected(strand, place, own) for place in range(len(strand.edges))]
        reads: Sequence[Access] = member.operands
        if list(reads) != expected and list(reads := reads[::-1] if member.op in COMMUTATIVE else reads) != expected:
            reads = lines.ordered_like(member, [own or model for own, model in zip(expected, strand.reads[0])])
            for read, wanted, edge, *models in zip(reads, expected, strand.edges, *strand.reads):
                if read == wanted:
                    continue
                if edge and lag_of(strand, edge) == outwards and _may_start(read, models[0]):
                    is_the_end = True
                elif edge or read.strides != models[0].strides or (wanted and not _are_labels(read, wanted)):
                    return [], True
        trip.append((member, reads))
    return trip, is_the_end


def _expected(strand: Strand, place: int, trip: int) -> Access | None:
    """What the operand is, if the trips before say."""
    (first, second), edge = (reads[place] for reads in strand.reads), strand.edges[place]
    if edge is not None:
        node = edge.source.at(trip + edge.lag)
        return None if node is None else Access(node, first.offset, first.strides)
    if first.node is not second.node:
        return None
    return Access(first.node, first.offset + trip * (second.offset - first.offset), first.strides)


def _are_labels(read: Access, wanted: Access) -> bool:
    """Shifted labels are the tokens themselves in most chunks, and end in padding in the others."""
    return read.node.dtype == wanted.node.dtype and not read.node.dtype.is_floating_point


def _may_start(read: Access, model: Access) -> bool:
    return read[1:] == model[1:] and read.node.numel == model.node.numel and read.node.op != "iota"


def _forwards(loop: Loop) -> Loop:
    """In the direction in which it walks through tensors, whatever its direction in time."""
    pairs = (column[:2] for family in loop for column in zip(*family.operands[:2]))
    votes = sum(
        (second.offset > first.offset) - (second.offset < first.offset)
        for first, second in pairs
        if first.node is second.node
    )
    is_later = min(loop, key=lambda family: family.members[0].serial).members
    if votes < 0 or (not votes and is_later[0].serial > is_later[1].serial):
        return [Family(family.members[::-1], family.operands[::-1]) for family in loop]
    return loop


def _cut_alike(first: Loop, second: Loop) -> None:
    """To the trips in which both read the same variables, or the same rows of a tensor."""
    theirs = dict(_landmarks(first))
    shifts = collections.Counter(theirs[mark] - trip for mark, trip in _landmarks(second) if mark in theirs)
    for shift, _ in shifts.most_common(1):
        start, end = max(shift, 0), min(len(first[0].members), len(second[0].members) + shift)
        if end - start >= max(len(loop[0].members) for loop in (first, second)) - 2 * _HEAD and end - start > _HEAD:
            for loop, kept in ((first, slice(start, end)), (second, slice(start - shift, end - shift))):
                for family in loop:
                    family.members, family.operands = family.members[kept], family.operands[kept]


def _landmarks(loop: Loop) -> Iterator[tuple[Hashable, int]]:
    """Of its first few trips."""
    for family in loop:
        for column in zip(*family.operands[: 4 * _HEAD]):
            first, step = column[0].node, column[1].offset - column[0].offset
            if first is column[1].node and step:
                yield from (((first.numel, step, read.offset // abs(step)), trip) for trip, read in enumerate(column))
            elif first is not column[1].node and first.op == "variable":
                yield from ((read.node.attr, trip) for trip, read in enumerate(column))
