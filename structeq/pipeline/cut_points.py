"""Making each pair of cut points, and each invariant, a result to prove and one value thereafter."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from structeq.ir.findings import Case
from structeq.ir.graph import Graph, Meta, Node
from structeq.ir.hints import CutPoint, Held, Hints
from structeq.pipeline.invariants import opened
from structeq.pipeline.rewriting import Rewriting, stand_in, value_of

_ROUNDING_TYPES = {torch.float16, torch.bfloat16, torch.float32, torch.float64}


class CutPair(NamedTuple):
    reference: CutPoint
    production: CutPoint
    result: str  # the name under which it is proved

    @property
    def name(self) -> str:
        return self.production.name

    @property
    def node(self) -> Node:
        """What it replaces."""
        return self.production.tensor.node

    @property
    def description(self) -> str:
        theirs, own = self.reference, self.production
        occurrence = f", occurrence {own.occurrence + 1}," if own.occurrence else ""
        return f"the cut point {own.name!r}{occurrence} at {theirs.site.frame} and {own.site.frame}"


class StatedPair(NamedTuple):
    description: str
    tensor: Held
    stated: Node
    is_carried: bool
    result: str

    @property
    def name(self) -> str:
        return self.description

    @property
    def node(self) -> Node:
        return self.tensor.node.inputs[0] if self.is_carried else self.tensor.node


Pair = CutPair | StatedPair


def hinted_pairs(reference: Graph, production: Graph) -> tuple[list[Pair], list[str]]:
    """The pairs, and in words, the hints that make none."""
    cuts, notes = _paired_cut_points(reference, production)
    pairs: list[Pair] = [*cuts]
    for variable, site, tensor, stated, problem in production.hints.invariants:
        description = f"the invariant at {site.frame}"
        if tensor is None or stated is None:
            notes.append(f"{description} is not used: {problem}")
        else:
            pairs.append(StatedPair(description, tensor, stated, bool(variable), f"invariant {len(pairs) + 1}"))
    return pairs, list(dict.fromkeys(notes))


def _paired_cut_points(reference: Graph, production: Graph) -> tuple[list[CutPair], list[str]]:
    theirs, own = _by_name(reference.hints), _by_name(production.hints)
    if theirs and reference.path_count > 1:
        return [], ["no cut point is used, because the reference branches on data"]
    pairs, notes = list[CutPair](), list[str]()
    for name in theirs | own:
        notes += _about_counts(name, theirs[name], own[name])
        partners = {cut.occurrence: cut for cut in reversed(theirs[name])}
        misfits = []
        for cut in (cut for cut in own[name] if cut.occurrence in partners):
            pair = CutPair(partners[cut.occurrence], cut, f"cut point {len(pairs) + 1}")
            expected, actual = pair.reference.tensor.window, cut.tensor.window
            if _are_comparable(expected, actual):
                pairs.append(pair)
            elif cut.is_written or pair.reference.is_written:
                problem = f"the reference's tensor is {expected}, and production's is {actual}"
                misfits.append(f"{pair.description} is not used: {problem}. Mark views that have one shape")
        notes += misfits[:1]
    return pairs, notes


def _by_name(hints: Hints) -> dict[str, list[CutPoint]]:
    found = collections.defaultdict(list)
    for cut in hints.cut_points:
        found[cut.name].append(cut)
    return found


def _about_counts(name: str, theirs: Sequence[CutPoint], own: Sequence[CutPoint]) -> Iterator[str]:
    """Autograd carries a gradient through many a tensor for which a hand-written backward has no mark."""
    written = next((cut for cut in (*own, *theirs) if cut.is_written), None)
    expected, actual = (len({cut.occurrence for cut in side}) for side in (theirs, own))
    if written is None or expected == actual:
        return
    if expected and actual:
        counts = f"{expected} in the reference and {actual} in production"
        yield f"the cut points named {name!r} number {counts}, so only the first {min(expected, actual)} are paired"
    else:
        other = "production" if expected else "the reference"
        yield f"the cut point {name!r} at {written.site.frame} is not used: {other} marks no tensor with that name"


def _are_comparable(expected: Meta, actual: Meta) -> bool:
    is_same_kind = expected.dtype == actual.dtype or {expected.dtype, actual.dtype} <= _ROUNDING_TYPES
    return expected.shape == actual.shape and is_same_kind


def with_pairs(reference: Graph, production: Graph, pairs: Sequence[Pair]) -> Case:
    """Production reads the reference's tensor, or the stated one, in the place of its own. Each pair is a result.

    Each of those rests on the earlier ones alone. So if all are proved, the other results are production's own.
    """
    rewriting, expected, actual = Rewriting(), dict[str, Node](), dict[str, Node]()
    for node, group in itertools.groupby(sorted(pairs, key=lambda pair: pair.node.serial), lambda pair: pair.node):
        carried: dict[int, StatedPair] = {}
        for pair in group:
            if isinstance(pair, CutPair):
                theirs, own = value_of(pair.reference.tensor), pair.production.tensor
            else:
                theirs, own = rewriting.copy(pair.stated), pair.tensor
            expected[pair.result] = theirs
            if isinstance(pair, StatedPair) and pair.is_carried:
                carried[own.node.args[1]] = pair
            else:
                actual[pair.result] = value_of(own.copied(rewriting.copy))
                rewriting.replace(node, stand_in(theirs, own))
        if carried:
            scan, rows = opened(rewriting.copy(node), {place: expected[own.result] for place, own in carried.items()})
            actual |= {carried[place].result: computed for place, computed in rows.items()}
            rewriting.replace(node, scan)
    production = dataclasses.replace(production, hints=Hints()).copied(rewriting.copy)
    auxiliary = reference.auxiliary.union(expected)
    return Case(
        dataclasses.replace(reference, results=reference.results | expected, hints=Hints(), auxiliary=auxiliary),
        dataclasses.replace(production, results=production.results | actual),
    )
