"""Finding the first line at which production's values leave the reference's. Only the report relies on this."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from structeq.commands.run.distances import bits_of
from structeq.gpu.jitted import launches_handled
from structeq.ir.evaluate import UNINITIALISED, poison_
from structeq.runtime import private
from structeq.runtime.source import Site
from structeq.tracing.provenance import Provenance


class Digest(NamedTuple):
    """Of a tensor's elements in any order, so that layout does not count."""

    size: int
    dtype: torch.dtype
    digest: int
    total: float
    magnitude: float

    @staticmethod
    def of(tensor: torch.Tensor) -> Digest:
        bits, values = bits_of(tensor), (tensor.abs() if tensor.is_complex() else tensor).detach().double()
        mixed = (bits ^ (bits >> 31)) * 0x5851F42D4C957F2D
        digest, values = int(((mixed ^ (mixed >> 29)) * 0x2545F4914F6CDD1D).sum()), values.nan_to_num(0, 0, 0)
        return Digest(tensor.numel(), tensor.dtype, digest, float(values.sum()), float(values.abs().sum()))

    @property
    def key(self) -> tuple[int, torch.dtype, int]:
        return self.size, self.dtype, self.digest

    def is_near(self, other: Digest) -> bool:
        if self[:2] != other[:2] or not self.dtype.is_floating_point:
            return False
        slack = 4 * torch.finfo(self.dtype).eps * self.magnitude
        return abs(self.total - other.total) <= slack and abs(self.magnitude - other.magnitude) <= slack


@dataclass(eq=False)
class Observed:
    """One op or launch."""

    number: int
    site: Site
    reads: list[Read]
    blank: Digest | None = None  # what it left in memory, if it only allocated


class Read(NamedTuple):
    value: Digest
    writer: Observed | None


class FirstDifference(NamedTuple):
    production: Site
    reference: Site | None  # where the reference computes nearly the same value


class Log(private.DispatchMode):
    """Which values each op of a real run read, and which op had written them."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[Any, Read] = {}  # all that were seen, by their summary's key
        self._writers: dict[StorageWeakRef, Observed] = {}
        self._provenance, self._count = Provenance(), 0
        self._provenance.phase = "forward"

    @contextmanager
    def kept(self) -> Iterator[None]:
        with launches_handled(self._launch), self:
            yield

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view or op.namespace == "profiler":
            return op(*args, **kwargs)
        return self._note(functools.partial(op, *args, **kwargs), (args, kwargs), op in UNINITIALISED)

    def _launch(self, kernel: Any, arguments: dict[str, Any], launch: Callable[[dict[str, Any]], Any]) -> Any:
        with private.outside_modes():
            return self._note(functools.partial(launch, arguments), arguments, is_blank=False)

    def _note(self, call: Callable[[], Any], arguments: Any, is_blank: bool) -> Any:
        given, self._count = [] if is_blank else _tensors_in(arguments), self._count + 1
        event = Observed(self._count, self._provenance.site(), [self.read(tensor) for tensor in given])
        result = poison_(call()) if is_blank else call()  # or a kernel might seem to change nothing
        changed = [tensor for tensor, read in zip(given, event.reads) if Digest.of(tensor).key != read.value.key]
        for tensor in (*changed, *_tensors_in(result)):
            self._writers[StorageWeakRef(tensor.untyped_storage())] = event
            if is_blank:
                event.blank = Digest.of(tensor)
            else:
                self.read(tensor)
        return result

    def read(self, tensor: torch.Tensor) -> Read:
        value, writer = Digest.of(tensor), self._writers.get(StorageWeakRef(tensor.untyped_storage()))
        first = self.values.setdefault(value.key, Read(value, writer))
        return first if writer is None or not writer.site.stack else Read(value, writer)


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    leaves = (leaf for leaf in private.tree_leaves(tree) if isinstance(leaf, torch.Tensor))
    return [leaf for leaf in leaves if leaf.layout == torch.strided and leaf.numel() and not leaf.is_meta]


def departure_of(result: torch.Tensor, production: Log, reference: Log) -> FirstDifference | None:
    """Of the values behind `result` that the reference never has, the first that is nearly one of the reference's.

    Otherwise the first of all. An equal value hides what came before it, since that did no harm.
    """
    pending, seen, strangers = [production.read(result)], set(), []
    while pending:
        read = pending.pop()
        if read.writer is not None and read.value.key not in reference.values and read.writer not in seen:
            seen.add(read.writer)
            pending += read.writer.reads
            strangers += (
                [(read.writer, read.value)] if read.writer.site.frame and read.value != read.writer.blank else []
            )
    strangers.sort(key=lambda stranger: stranger[0].number)
    for writer, value in strangers:
        for known in reference.values.values():
            if known.writer is not None and value.is_near(known.value):
                return FirstDifference(writer.site, known.writer.site)
    return FirstDifference(strangers[0][0].site, None) if strangers else None
