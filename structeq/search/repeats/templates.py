"""One trip of a loop, found by following three trips side by side through operands and users."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from structeq.normalise.nest import COMMUTATIVE, Access, Nest
from structeq.normalise.rolling.families import form_of

_MAX_LAG = 4  # beyond which the same line is taken to be in another loop


class Lines:
    """The nests that one line made in one form, each in the order of execution."""

    def __init__(self, nodes: Sequence[Nest], shortest: int) -> None:
        by_line: dict[Hashable, list[Nest]] = collections.defaultdict(list)
        for node in nodes:
            if node.operands and node.op != "call":
                site = node.origins[0].site if node.origins else None
                strides = frozenset([operand.strides for operand in node.operands])
                by_line[form_of(node), strides, site and (site.stack, site.expression, site.derived)].append(node)
        self.groups = sorted((group for group in by_line.values() if len(group) >= shortest), key=len)
        self.places = {node: (group, place) for group in self.groups for place, node in enumerate(group)}
        self.users: dict[Nest, list[Nest]] = collections.defaultdict(list)
        for node in self.places:
            for operand in node.operands:
                self.users[operand.node].append(node)

    def ordered_like(self, node: Nest, model: Sequence[Access]) -> Sequence[Access]:
        """Its operands, each in the place of the model's that is most like it."""
        if node.op not in COMMUTATIVE:
            return node.operands
        left, ordered = sorted(node.operands, key=_age), dict[int, Access]()
        places = sorted(enumerate(model), key=lambda place: _age(place[1]))
        for kind in (_itself, self._line_of, _layout_of):
            for place, theirs in places:
                if place not in ordered:
                    wanted = kind(theirs)
                    if (found := next((own for own in left if kind(own) == wanted), None)) is not None:
                        left.remove(found)
                        ordered[place] = found
            if not left:
                break
        return tuple([ordered.get(place) or left.pop() for place in range(len(model))])

    def _line_of(self, read: Access) -> Hashable:
        place = self.places.get(read.node)
        return (id(place[0]), read.offset) if place else (read.node.op, read.node.sizes), read.strides


def _age(read: Access) -> tuple[int, int]:
    return read.node.serial, read.offset


def _itself(read: Access) -> Hashable:
    return read.node, read.strides


def _layout_of(read: Access) -> Hashable:
    return read.strides


class Edge(NamedTuple):
    """A trip reads what the source makes `lag` trips later."""

    source: Strand
    lag: int


@dataclass(eq=False)
class Strand:
    """Every `step`th nest of a line. Trip 0 has the one at `start`."""

    group: list[Nest]
    start: int
    step: int
    reads: list[Sequence[Access]] = field(default_factory=list)  # in the trips 0 and 1
    edges: list[Edge | None] = field(default_factory=list)  # for each operand
    shift: int = 0  # the trip of its own that is the loop's trip 0

    def at(self, trip: int) -> Nest | None:
        place = self.start + trip * self.step
        return self.group[place] if 0 <= place < len(self.group) else None


class Template:
    def __init__(self, lines: Lines, seed: Sequence[Nest], taken: set[Nest]) -> None:
        """`seed` is what one line made in three trips in a row."""
        self._lines, self._taken = lines, taken
        self.strands: list[Strand] = []
        self._by_line: dict[int, list[Strand]] = collections.defaultdict(list)
        self._edge_to(seed)
        for strand in self.strands:
            self._follow(strand)

    def _follow(self, strand: Strand) -> None:
        lines, members = self._lines, [strand.group[strand.start + trip * strand.step] for trip in range(3)]
        reads = [lines.ordered_like(member, members[0].operands) for member in members]
        strand.reads = reads[:2]
        for column in zip(*reads):
            is_alike = column[0][1:] == column[1][1:] == column[2][1:]
            strand.edges.append(self._edge_to([read.node for read in column]) if is_alike else None)
        users: dict[int, list[list[Nest]]] = collections.defaultdict(lambda: [[], [], []])
        for trip, member in enumerate(members):
            for user in dict.fromkeys(lines.users[member]):
                users[id(lines.places[user][0])][trip].append(user)
        for columns in users.values():
            if len(columns[0]) == len(columns[1]) == len(columns[2]):
                for column in zip(*columns):
                    self._edge_to(column)

    def _edge_to(self, nodes: Sequence[Nest]) -> Edge | None:
        """If they are three of one strand, which may be new."""
        places = [self._lines.places.get(node) for node in nodes if node not in self._taken]
        if len(places) < 3 or not (places[0] and places[1] and places[2]):
            return None
        (group, start), step = places[0], places[1][1] - places[0][1]
        if not (step and group is places[1][0] is places[2][0] and places[2][1] == start + 2 * step):
            return None
        for known in self._by_line[id(group)]:
            lag, rest = divmod(start - known.start, known.step)
            if known.step == step and not rest and abs(lag) <= _MAX_LAG:
                return Edge(known, lag)
            if abs(known.step) != abs(step):
                return None
        self.strands.append(strand := Strand(group, start, step))
        self._by_line[id(group)].append(strand)
        return Edge(strand, 0)
