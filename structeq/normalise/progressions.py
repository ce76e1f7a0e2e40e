"""Many reads that step evenly through one buffer, as one read with one more loop."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from structeq.index.strided import Box
from structeq.normalise.nest import Access, Region

T = TypeVar("T")

_SHORTEST = 3  # that is worth a loop, where the order is free


class Progression(NamedTuple):
    start: int
    length: int
    steps: tuple[int, ...]  # of each offset


def in_order(keys: Sequence[Hashable], offsets: Sequence[Sequence[int]]) -> Iterator[Progression]:
    """Cuts a list into stretches with one key each, along which every offset steps evenly."""
    start = 0
    while start < len(keys):
        end, steps = start + 1, (0,) * len(offsets[start])
        while end < len(keys) and keys[end] == keys[start]:
            own = tuple(after - before for before, after in zip(offsets[end - 1], offsets[end]))
            if end > start + 1 and own != steps:
                break
            end, steps = end + 1, own
        yield Progression(start, end - start, steps)
        start = end


def in_any_order(
    items: Iterable[T], key: Callable[[T], Hashable], offsets: Callable[[T], tuple[int, ...]]
) -> Iterator[tuple[list[T], tuple[int, ...]]]:
    """Each item is in one of the lists, which come with their steps. Those with no steps have one item."""
    groups = collections.defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    for group in groups.values():
        group.sort(key=offsets)
        for start, length, steps in in_order([None] * len(group), list(map(offsets, group))):
            if length >= _SHORTEST and any(steps):
                yield group[start : start + length], steps
            else:
                yield from (([item], ()) for item in group[start : start + length])


def joined(
    items: Iterable[T], regions: Callable[[T], Sequence[Region]], label: Callable[[T], Hashable]
) -> Iterator[tuple[T, list[Region]]]:
    """For items with equal labels whose regions all step evenly: the first, and regions that hold those of all."""

    def key(item: T) -> Hashable:
        return label(item), *((region.node, region.box[1:]) for region in regions(item))

    for run, steps in in_any_order(items, key, lambda item: tuple(region.box.offset for region in regions(item))):
        firsts = regions(run[0])
        boxes = (with_a_loop(region.box, len(run), step) for region, step in zip(firsts, steps))
        yield run[0], [Region(region.node, box) for region, box in zip(firsts, boxes)] or list(firsts)


def with_a_loop(box: Box, length: int, step: int) -> Box:
    return Box(box.offset, (length, *box.sizes), (step, *box.strides))


def joined_pieces(pieces: Sequence[tuple[Box, Access]]) -> list[tuple[Box, Access]]:
    """Of an overlay, where no two overlap."""
    found = []
    for run, steps in in_any_order(pieces, _form_of_a_piece, lambda piece: (piece[0].offset, piece[1].offset)):
        (box, source), loops = run[0], list[tuple[int, int, int]]()
        if steps:
            loops = sorted([(steps[0], len(run), steps[1]), *zip(box.strides, box.sizes, source.strides)], reverse=True)
            strides, sizes, reads = zip(*loops)
            box, source = Box(box.offset, sizes, strides), source._replace(strides=reads)
        found += [(box, source)] if box.is_nested else run
    return sorted(found, key=lambda piece: piece[0])


def _form_of_a_piece(piece: tuple[Box, Access]) -> Hashable:
    return piece[0][1:], piece[1].node, piece[1].strides
