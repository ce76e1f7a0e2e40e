"""Building the graph in which each family is one nest. A read of an earlier trip becomes a recurrence."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from structeq.index.strided import Box
from structeq.ir.graph import contiguous_strides
from structeq.normalise import progressions
from structeq.normalise.batching import batched
from structeq.normalise.builder import Builder, are_all_disjoint
from structeq.normalise.nest import Access, Nest, NormalGraph, Recurrence, Region
from structeq.normalise.recurrences import new_leaves
from structeq.normalise.rolling.families import Family, Loop
from structeq.normalise.rolling.stacks import Stacks, stacks_for
from structeq.normalise.rolling.totals import totals_in
from structeq.normalise.substitution import in_dependency_order

_MANY = 6  # operands of a sum or an overlay, for them to be joined
_MAX_RUNS = 16  # of one operand. The prover would take each apart, so more gain nothing


class NotRollable(Exception):
    """What the search proposed is no loop."""


class Rolled(NamedTuple):
    graph: NormalGraph
    copies: dict[Nest, Nest]  # the nest that holds each old one's elements


def rolled(builder: Builder, graphs: Sequence[NormalGraph], loops: Sequence[Sequence[Loop]]) -> list[Rolled]:
    """Of both programs. Results that are rows of one nest in both become one. Raises `NotRollable` or `Circular`."""
    defined = {leaf for graph in graphs for own in graph.recurrences for leaf in (own.before, own.final)}
    stacks = stacks_for(itertools.chain(*loops), defined)
    rollers = [_Roller(builder, graph, own, stacks) for graph, own in zip(graphs, loops)]
    pairs = {
        name: [roller.region(graph.results[name]) for roller, graph in zip(rollers, graphs)]
        for name in graphs[0].results
    }
    auxiliary = graphs[0].auxiliary
    results = dict(
        progressions.joined(pairs, pairs.__getitem__, lambda name: (name.endswith(".grad"), name in auxiliary))
    )
    return [
        roller.finished(graph, {name: regions[side] for name, regions in results.items()})
        for side, (roller, graph) in enumerate(zip(rollers, graphs))
    ]


class _Carried(NamedTuple):
    family: Family
    runs_backwards: bool
    initial: Nest


class _Roller:
    def __init__(self, builder: Builder, graph: NormalGraph, loops: Sequence[Loop], stacks: Stacks) -> None:
        self._builder, self._stacks = builder, stacks
        self._places: dict[Nest, tuple[Family, int]] = {}
        for family in itertools.chain(*loops):
            if not family.is_sound or family.members[0].op == "call" or not family.operands[0]:
                raise NotRollable
            self._places |= {member: (family, trip) for trip, member in enumerate(family.members)}
        if len(self._places) != sum(len(family.members) for family in itertools.chain(*loops)):
            raise NotRollable
        self._totals = totals_in(graph.nodes, self._places, _MANY)
        self._new: dict[Nest | Family, Nest] = {}
        self._leaves: dict[_Carried, tuple[Nest, Nest]] = {}
        self._finals: dict[Nest, Nest] = {}  # for the member that ends a recurrence
        self._columns = {family: list(map(self._classified, family.columns)) for family in itertools.chain(*loops)}

    def _classified(self, column: tuple[Access, ...]) -> tuple[Access, ...] | tuple[Access, int]:
        """For a read of the trip before, the read of the leaf and its step."""
        first, nodes = column[0], [own.node for own in column]
        family, _ = self._places.get(nodes[len(nodes) // 2], (None, 0))
        if family is None or any(own[1:] != first[1:] for own in column):
            return column
        members, model = family.members, family.members[0]
        for runs_backwards, initial, reads in (
            (False, nodes[0], nodes[1:] == members[:-1]),
            (True, nodes[-1], nodes[:-1] == members[1:]),
        ):
            if reads and initial.numel == model.numel and initial.op != "iota":
                carried = _Carried(family, runs_backwards, initial)
                if carried not in self._leaves:
                    self._leaves[carried] = new_leaves(self._builder, (1, len(members), model.numel), model.dtype)
                    self._finals[members[0 if runs_backwards else -1]] = self._leaves[carried][1]
                return first._replace(node=self._leaves[carried][0]), model.numel
        return column

    # The new graph, from its roots.

    def finished(self, graph: NormalGraph, results: dict[str, Region]) -> Rolled:
        recurrences = [
            own._replace(initial=self.region(own.initial), after=self.region(own.after)) for own in graph.recurrences
        ]
        for carried, leaves in sorted(self._leaves.items(), key=lambda entry: entry[0].family.members[0].serial):
            members, after = carried.family.members, self._nest_for(carried.family)
            ends = self.region(Region(carried.initial, carried.initial.box)), Region(after, after.box)
            recurrences.append(Recurrence((1, len(members), members[0].numel), *leaves, *ends, carried.runs_backwards))
        uses = {use._replace(indices=self.region(use.indices)) for use in graph.index_uses}
        in_order = sorted(uses, key=lambda use: (use.origin.serial, use.indices.node.serial, use.indices.box))
        distinct = {(*use[:4], use.paths): use for use in reversed(in_order)}  # a trip may use its indices twice
        joined_uses = progressions.joined(
            distinct.values(), lambda use: [use.indices], lambda use: (*use[1:4], use.paths)
        )
        requirements, presumptions, steps = (
            [regions for _, regions in progressions.joined((tuple(map(self.region, own)) for own in roots), list, len)]
            for roots in (zip(graph.requirements), zip(graph.presumptions), graph.steps)
        )
        assert not graph.carried, "lockstep comes last"
        new = dataclasses.replace(
            graph,
            results=results,
            requirements=[region for (region,) in requirements],
            presumptions=[region for (region,) in presumptions],
            index_uses=[use._replace(indices=indices) for use, (indices,) in joined_uses],
            recurrences=recurrences,
            steps=[(left, right) for left, right in steps],
        )
        copies = {old: own for old, own in self._new.items() if isinstance(old, Nest)}
        copies |= {old: self._new[family] for old, (family, _) in self._places.items() if family in self._new}
        return Rolled(new, copies | self._finals)

    def region(self, region: Region) -> Region:
        for part in self._parts_for([region.node], reads_many=False):
            self._nest_for(part)
        node, offset, _ = self._moved(Access(region.node, region.box.offset, ()), reads_many=False)
        return Region(node, region.box._replace(offset=offset))

    def _nest_for(self, root: Nest | Family) -> Nest:
        for part in in_dependency_order(root, self._sources_of, self._new):
            self._new[part] = self._rolled(part) if isinstance(part, Family) else self._copied(part)
        return self._new[root]

    def _parts_for(self, nodes: Sequence[Nest], reads_many: bool) -> list[Nest | Family]:
        """A read of many trips takes the last from the family too, and any other from the recurrence's leaf."""
        needed = (node for node in nodes if reads_many or node not in self._finals)
        return list({self._places[node][0] if node in self._places else node: None for node in needed})

    def _sources_of(self, part: Nest | Family) -> list[Nest | Family]:
        if isinstance(part, Nest):
            reads = self._totals.get(part, part.operands)
            return self._parts_for([read.node for read in reads], part in self._totals or _reads_many(part))
        columns = (column for column in self._columns[part] if isinstance(column[-1], Access))
        return [source for own in columns for source in self._parts_for([read.node for read in own], _varies(own))]

    def _moved(self, read: Access, reads_many: bool) -> Access:
        node = read.node
        if node in self._finals and not reads_many:
            return read._replace(node=self._finals[node])
        if node in self._places:
            family, row = self._places[node]
            return Access(self._new[family], read.offset + row * node.numel, read.strides)
        row = self._stacks[node.attr][1] if node.op == "variable" and node.attr in self._stacks else 0
        return Access(self._new[node], read.offset + row * node.numel, read.strides)

    # Nests outside the loops.

    def _copied(self, node: Nest) -> Nest:
        builder = self._builder
        if node.op == "variable" and node.attr in self._stacks:
            return builder.variable(self._stacks[node.attr][0]).node
        reads, reads_many = self._totals.get(node, node.operands), node in self._totals or _reads_many(node)
        operands, attr = [self._moved(read, reads_many) for read in reads], node.attr
        if tuple(operands) == node.operands:
            return node
        if node.op == "call":  # it takes whole buffers
            operands = [self._whole(new, old.node) for new, old in zip(operands, node.operands)]
        elif node.op == "add" and reads_many:
            operands = list(self._summed(operands, node))
        elif node.op == "overlay" and reads_many:
            pieces, start = list(zip(attr, operands)), int(attr[0].numel == node.numel)
            if are_all_disjoint(attr[start:]):
                attr, operands = zip(*pieces[:start], *progressions.joined_pieces(pieces[start:]))
        op = "copy" if node.op == "add" and len(operands) == 1 else node.op
        copy = builder.node(op, attr, node.dtype, node.sizes, node.inner, tuple(operands))
        copy.origins = list(node.origins)
        return copy

    def _whole(self, read: Access, old: Nest) -> Access:
        if read.node.numel == old.numel:
            return read
        source = Access(read.node, read.offset, contiguous_strides(old.sizes))
        return Access(self._builder.node("copy", None, old.dtype, old.sizes, (), (source,)), 0, ())

    def _summed(self, terms: list[Access], node: Nest) -> Iterator[Access]:
        for run, steps in progressions.in_any_order(
            terms, lambda own: (own.node, own.strides), lambda own: (own.offset,)
        ):
            if not steps:
                yield run[0]
                continue
            source = run[0]._replace(strides=(*run[0].strides, *steps))
            total = self._builder.node("sum", None, node.dtype, node.sizes, (len(run),), (source,))
            total.origins = list(node.origins)
            yield Access(total, 0, contiguous_strides(node.sizes))

    # Families.

    def _rolled(self, family: Family) -> Nest:
        model = family.members[0]
        operands = [
            self._along_the_trips(column, model.reads(place).sizes) if isinstance(column[-1], Access) else column
            for place, column in enumerate(self._columns[family])
        ]
        node = batched(self._builder, model, len(family.members), operands)
        node.origins = [origin for member in family.members for origin in member.origins]
        return node

    def _along_the_trips(self, column: Sequence[Access], loops: tuple[int, ...]) -> tuple[Access, int]:
        """One read for the whole column, and its step. `loops` are those of one trip's read."""
        reads_many = _varies(column)
        reads = [self._moved(read, reads_many) for read in column]
        if reads_many and all(read.node.op == "const" and type(read.node.attr[1]) is int for read in reads):
            iota = self._builder.iota([2], [1]).node
            reads = [Access(iota, read.node.attr[1], (0,) * len(loops)) for read in reads]
        runs = list(progressions.in_order([(own.node, own.strides) for own in reads], [(own.offset,) for own in reads]))
        if len(runs) == 1:
            return reads[0], runs[0].steps[0]
        if len(runs) > _MAX_RUNS or len({read.node.dtype for read in reads}) > 1:
            raise NotRollable
        moving = [loop for loop in range(len(loops)) if any(read.strides[loop] for read in reads)]
        sizes = tuple(loops[loop] for loop in moving)
        row, strides, boxes, sources = math.prod(sizes), contiguous_strides(sizes), [], []
        for start, length, (step,) in runs:
            box, source = Box(start * row, sizes, strides), reads[start]
            own = tuple(source.strides[loop] for loop in moving)
            boxes.append(progressions.with_a_loop(box, length, row) if length > 1 else box)
            sources.append(source._replace(strides=(step, *own) if length > 1 else own))
        dtype: torch.dtype = reads[0].node.dtype
        gathered = self._builder.node("overlay", tuple(boxes), dtype, (len(reads) * row,), (), tuple(sources))
        steps = dict(zip(moving, strides))
        return Access(gathered, 0, tuple(steps.get(loop, 0) for loop in range(len(loops)))), row


def _reads_many(node: Nest) -> bool:
    return node.op in ("add", "overlay") and len(node.operands) >= _MANY


def _varies(column: Sequence[Access]) -> bool:
    return any(read.node is not column[0].node for read in column)
