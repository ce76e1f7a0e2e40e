"""A program with a mesh is one program for each rank."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from structeq.errors import LoadError
from structeq.ir.mesh import MAX_REPLAYED_RANKS, Mesh, Placements, placement_from
from structeq.programs.program import Program
from structeq.runtime.releases import importing_private_api

MAX_RANKS = 16_384

Context = Callable[[], AbstractContextManager[Any]]


def checked_mesh(axes: Any, placements: Any) -> Mesh:
    is_mapping = isinstance(axes, Mapping) and axes and all(isinstance(name, str) for name in axes)
    if not is_mapping or not all(type(size) is int and size > 0 for size in axes.values()):
        raise LoadError(f"MESH is {axes!r}", fix='map names to sizes, as in MESH = {"dp": 2, "tp": 2}')
    if not isinstance(placements, Mapping):
        raise LoadError(f"PLACEMENTS is a {type(placements).__name__}", fix='write {"weight": [Shard(0)]}')
    mesh = Mesh(dict(axes), {str(key): _checked_placements(key, own, len(axes)) for key, own in placements.items()})
    if mesh.size > MAX_RANKS:
        raise LoadError(
            f"MESH has {mesh.size:,} ranks, and the limit is {MAX_RANKS:,}", fix="check a smaller mesh, with --set"
        )
    return mesh


def _checked_placements(key: str, given: Any, count: int) -> Placements:
    placements = [placement_from(placement) for placement in given] if isinstance(given, list | tuple) else []
    known = tuple(placement for placement in placements if placement is not None)
    if not len(known) == len(placements) == count:
        raise LoadError(
            f"PLACEMENTS gives {given!r} for {key!r}",
            fix=f"give a list with a Shard, Replicate, Partial or HeldByStage for each of the mesh's {count} axes",
        )
    return known


def rank_context(number: int, mesh: Mesh) -> Context:
    """In a large mesh, it notes what the rank asks about its place."""
    if not torch.distributed.is_available():
        raise LoadError("MESH needs torch.distributed, which this build of torch lacks")
    with importing_private_api():
        from structeq.programs.ranks import Rank  # only now, since torch.distributed is slow to import

    return Rank(number, mesh.size, mesh.questions if mesh.size > MAX_REPLAYED_RANKS else None).active


class RankPrograms(Sequence[Program]):
    """In a large mesh, each is loaded when it is first needed."""

    def __init__(self, load: Callable[[int], Program], size: int) -> None:
        self._load, self._size = functools.cache(load), size
        for number in range(size if size <= MAX_REPLAYED_RANKS else 1):
            self._load(number)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, number: Any) -> Any:
        return self._load(range(self._size)[number])


def on_a_rank(program: Program, rank: Context) -> Program:
    @contextmanager
    def environment() -> Iterator[None]:
        with program.environment(), rank():
            yield

    return dataclasses.replace(program, environment=environment)


def together(programs: RankPrograms, mesh: Mesh, environment: Context) -> Program:
    """The first rank's conversions serve for the whole job."""
    first: Program = programs[0]

    def as_first_rank(hook: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(hook)
        def convert(*args: Any) -> Any:
            with first.environment():
                return hook(*args)

        return convert

    hooks: dict[str, Any] = {name: as_first_rank(hook) for name, hook in vars(first.hooks).items() if callable(hook)}
    changed = dataclasses.replace(first.hooks, **hooks)
    return dataclasses.replace(first, hooks=changed, environment=environment, namespaces=(), mesh=mesh, ranks=programs)
