"""A grid of ranks, and how a whole tensor is spread over it."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from structeq.ir.globs import matches_any

Ranks = tuple[int, ...]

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

    kind: Literal["replicate", "shard", "partial"] = "replicate"
    dim: int = 0
    reduction: str = "sum"


Placements = tuple[Placement, ...]


def placement_from(placement: Any) -> Placement | None:
    """From one of DTensor's. None for a kind that has no meaning here, such as a strided shard."""
    kind = type(placement).__name__
    if kind == "Shard":
        return Placement("shard", placement.dim)
    if kind == "Partial" and placement.reduce_op in REDUCTIONS:
        return Placement("partial", reduction=placement.reduce_op)
    return Placement() if kind == "Replicate" else None


def name_ranks(ranks: Iterable[int]) -> str:
    *others, last = map(str, sorted(ranks))
    return f"ranks {', '.join(others)} and {last}" if others else f"rank {last}"


@dataclass(frozen=True)
class Mesh:
    axes: Mapping[str, int]
    declared: Mapping[str, Placements]

    @property
    def size(self) -> int:
        return math.prod(self.axes.values())

    @functools.cached_property
    def coordinates(self) -> list[tuple[int, ...]]:
        """Of each rank, in row-major order."""
        return list(itertools.product(*map(range, self.axes.values())))

    def peers(self, rank: int, axes: Sequence[str]) -> Ranks:
        """The ranks that differ from this one along these axes only."""
        fixed, own = [k for k, name in enumerate(self.axes) if name not in axes], self.coordinates[rank]
        return tuple(other for other, at in enumerate(self.coordinates) if all(at[k] == own[k] for k in fixed))

    @property
    def spans(self) -> list[tuple[str, ...]]:
        """Each choice of one or more axes."""
        names = [name for name, size in self.axes.items() if size > 1]
        return [axes for count in range(len(names)) for axes in itertools.combinations(names, count + 1)]

    def axes_of(self, group: Ranks) -> tuple[str, ...] | None:
        return next((axes for axes in self.spans if self.peers(group[0], axes) == tuple(sorted(group))), None)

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

    def piece(self, whole: torch.Tensor, placements: Placements, rank: int) -> torch.Tensor:
        """Shards are cut as DTensor cuts them, so the last may be short or empty."""
        for placement, ways, position in zip(placements, self.axes.values(), self.coordinates[rank]):
            if placement.kind == "shard":
                length = whole.shape[placement.dim]
                start, end = (min(-(-length // ways) * k, length) for k in (position, position + 1))
                whole = whole.narrow(placement.dim, start, end - start)
        return whole

    def wholes(self, pieces: Sequence[torch.Tensor], placements: Placements) -> dict[Ranks, torch.Tensor]:
        """The tensor that each replica's ranks hold together."""
        replicas: list[list[tuple[Ranks, torch.Tensor]]] = [[((rank,), piece) for rank, piece in enumerate(pieces)]]
        for placement, ways in reversed(list(zip(placements, self.axes.values()))):
            grouped = [[held[start : start + ways] for start in range(0, len(held), ways)] for held in replicas]
            if placement.kind == "replicate":
                replicas = [[group[position] for group in groups] for groups in grouped for position in range(ways)]
            else:
                replicas = [[_together(group, placement) for group in groups] for groups in grouped]
        return dict(held[0] for held in replicas)


def _together(group: Sequence[tuple[Ranks, torch.Tensor]], placement: Placement) -> tuple[Ranks, torch.Tensor]:
    ranks, parts = tuple(rank for held, _ in group for rank in held), [part for _, part in group]
    if placement.kind == "shard":
        return ranks, torch.cat(parts, placement.dim)
    if any(part.shape != parts[0].shape for part in parts):
        raise RuntimeError("partial values must have one shape")
    return ranks, reduced(parts, placement.reduction)
