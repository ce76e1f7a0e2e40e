"""A grid of ranks, and how a whole tensor is spread over it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import torch

from structeq.ir.globs import matches_any

Ranks = tuple[int, ...]
Held = tuple[Ranks, torch.Tensor | None]
Questions = set[Ranks | None]
"""The groups within which ranks have asked for their places. None stands for the whole job."""

MAX_REPLAYED_RANKS = 16

REDUCTIONS: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "sum": torch.add,
    "avg": torch.add,
    "product": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


def reduced(parts: Sequence[torch.Tensor], reduction: str) -> torch.Tensor:
    total = functools.reduce(REDUCTIONS[reduction], (part.reshape(parts[0].shape) for part in parts))
    if reduction != "avg":
        return total
    return total.div(len(parts), rounding_mode=None if total.is_floating_point() or total.is_complex() else "trunc")


class Placement(NamedTuple):
    """Along one axis of the mesh."""

    kind: Literal["replicate", "shard", "partial", "stage"] = "replicate"
    dim: int = 0
    reduction: str = "sum"
    is_inner: bool = False  # it cuts the shards of the later axes, as FSDP cuts those of tensor parallelism


Placements = tuple[Placement, ...]


def placement_from(placement: Any) -> Placement | None:
    """From one of DTensor's. None for a kind that has no meaning here, such as a strided shard."""
    kind = type(placement).__name__
    if kind == "Shard":
        return Placement("shard", placement.dim)
    if kind == "Partial" and placement.reduce_op in REDUCTIONS:
        return Placement("partial", reduction=placement.reduce_op)
    return {"Replicate": Placement(), "HeldByStage": Placement("stage")}.get(kind)


def name_ranks(ranks: Iterable[int]) -> str:
    *others, last = map(str, sorted(ranks))
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


class Alike(Protocol):
    """For an axis along which one rank stands for all."""

    def shard(self, whole: torch.Tensor, axis: str, dim: int) -> torch.Tensor: ...

    def together(self, part: torch.Tensor, axis: str, placement: Placement) -> torch.Tensor: ...


@dataclass(frozen=True)
class Mesh:
    axes: Mapping[str, int]
    declared: Mapping[str, Placements]
    questions: Questions = field(default_factory=set, compare=False)
    met: dict[str, Placements] = field(default_factory=dict, compare=False)  # for each tensor that a job has had
    alike: tuple[str, ...] = ()  # the axes along which only the first rank is traced
    traces_the_last: bool = False  # in its place

    @property
    def size(self) -> int:
        return math.prod(self.axes.values())

    @functools.cached_property
    def coordinates(self) -> list[tuple[int, ...]]:
        """Of each rank, in row-major order."""
        return list(itertools.product(*map(range, self.axes.values())))

    def peers(self, rank: int, axes: Sequence[str]) -> Ranks:
        """The ranks that differ from this one along these axes only."""
        ranks = [0]
        for (name, size), own in zip(self.axes.items(), self.coordinates[rank]):
            ranks = [other * size + place for other in ranks for place in (range(size) if name in axes else [own])]
        return tuple(ranks)

    @functools.cached_property
    def traced(self) -> Ranks:
        return self.peers(
            self.size - 1 if self.traces_the_last else 0, [own for own in self.axes if own not in self.alike]
        )

    def traced_among(self, group: Ranks) -> Ranks:
        return tuple(filter(set(self.traced).__contains__, group)) if self.alike else group

    def axes_asked_for(self) -> set[str]:
        """Of those along which the ranks are taken to be alike."""
        spans = (group and (self.axes_of(group) if len(group) > 1 else ()) for group in self.questions)
        return {axis for axes in spans for axis in self.alike if axes is None or axis in axes}

    @property
    def spans(self) -> list[tuple[str, ...]]:
        """Each choice of one or more axes."""
        names = [name for name, size in self.axes.items() if size > 1]
        return [axes for count in range(len(names)) for axes in itertools.combinations(names, count + 1)]

    def axes_of(self, group: Ranks) -> tuple[str, ...] | None:
        fitting = (axes for axes in self.spans if math.prod(map(self.axes.__getitem__, axes)) == len(group))
        return next((axes for axes in fitting if self.peers(group[0], axes) == tuple(sorted(group))), None)

    def name_group(self, group: Ranks) -> str:
        return " and ".join(self.axes_of(group) or [name_ranks(group)])

    def key_for(self, name: str) -> str | None:
        """An exact key counts before a glob, and a later glob before an earlier. `w` does not cover `w.grad`."""
        if name in self.declared:
            return name
        fitting = (key for key in reversed(list(self.declared)) if key.endswith(".grad") == name.endswith(".grad"))
        return next((key for key in fitting if matches_any(name, [key])), None)

    def placements_of(self, name: str) -> Placements:
        key = self.key_for(name) or self.key_for(name.removesuffix(".grad"))
        return (Placement(),) * len(self.axes) if key is None else self.declared[key]

    def piece(self, whole: torch.Tensor, placements: Placements, rank: int, alike: Alike | None = None) -> torch.Tensor:
        """Shards are cut as DTensor cuts them, so the last may be short or empty."""
        for number, axis, placement in self.in_the_order_of_cutting(placements):
            ways, position = self.axes[axis], self.coordinates[rank][number]
            if placement.kind == "shard" and alike and axis in self.alike:
                whole = alike.shard(whole, axis, placement.dim)
            elif placement.kind == "shard":
                length = whole.shape[placement.dim]
                start, end = (min(-(-length // ways) * k, length) for k in (position, position + 1))
                whole = whole.narrow(placement.dim, start, end - start)
        return whole

    def wholes(
        self, pieces: Sequence[torch.Tensor | None], placements: Placements, alike: Alike | None = None
    ) -> dict[Ranks, torch.Tensor]:
        """The tensor that each replica's ranks hold together, from the pieces of those that are traced.

        A rank of another stage has None.
        """
        replicas: list[dict[Ranks, Held]] = [
            {self.coordinates[rank]: ((rank,), own) for rank, own in zip(self.traced, pieces)}
        ]
        for number, axis, placement in reversed(self.in_the_order_of_cutting(placements)):
            grouped = [_along(number, held) for held in replicas]
            if alike and axis in self.alike:
                replicas = [
                    {
                        key: (ranks, own if own is None else alike.together(own, axis, placement))
                        for key, [(ranks, own)] in groups.items()
                    }
                    for groups in grouped
                ]
            elif placement.kind in ("replicate", "stage"):
                places = range(self.axes[axis])
                replicas = [{key: own[place] for key, own in groups.items()} for groups in grouped for place in places]
            else:
                replicas = [{key: _together(own, placement) for key, own in groups.items()} for groups in grouped]
        return {ranks: whole for held in replicas for ranks, whole in held.values() if whole is not None}

    def in_the_order_of_cutting(self, placements: Placements) -> list[tuple[int, str, Placement]]:
        """Rows come last, so that FSDP's shards are stretches of one tensor."""
        are_distinct = all(placement.dim >= 0 for placement in placements)

        def lateness(entry: tuple[int, str, Placement]) -> tuple[bool, bool]:
            return are_distinct and entry[2].kind == "shard" and entry[2].dim == 0, entry[2].is_inner

        return sorted(zip(itertools.count(), self.axes, placements), key=lateness)

    def is_for_whole_stages(self, holders: Sequence[bool], placements: Placements) -> bool:
        """Whether the traced ranks that hold a tensor differ from the others only along axes of stages."""
        axes = [axis for axis, placement in enumerate(placements) if placement.kind == "stage"]
        stages = [tuple(self.coordinates[rank][axis] for axis in axes) for rank in self.traced]
        return len(set(zip(stages, holders))) == len(set(stages))


def _along(axis: int, held: Mapping[Ranks, Held]) -> dict[Ranks, list[Held]]:
    """By their other coordinates."""
    groups: dict[Ranks, list[Held]] = {}
    for place, own in held.items():
        groups.setdefault((*place[:axis], 0, *place[axis + 1 :]), []).append(own)
    return groups


def _together(group: Sequence[Held], placement: Placement) -> Held:
    ranks = tuple(rank for held, _ in group for rank in held)
    if not (parts := [part for _, part in group if part is not None]):
        return ranks, None
    if len(parts) < len(group):
        raise RuntimeError("some ranks lack their pieces")
    if placement.kind == "shard":
        return ranks, torch.cat(parts, placement.dim)
    if any(part.shape != parts[0].shape for part in parts):
        raise RuntimeError("partial values must have one shape")
    return ranks, reduced(parts, placement.reduction)
