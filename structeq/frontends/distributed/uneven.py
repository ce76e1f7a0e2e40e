"""An all-to-all whose split sizes come from data. Each part travels whole, with the place of its live rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from structeq.errors import CaptureError, NotReplayable
from structeq.programs import ranks
from structeq.runtime.patching import patched
from structeq.tracing.ragged.dispatch import has_sizes_from_data
from structeq.tracing.ragged.shapes import Shapes, refusal
from structeq.tracing.ragged.sizes import ZERO
from structeq.tracing.ragged.tensor import Piece
from structeq.tracing.recorder import Recorder

aten, functional = torch.ops.aten, torch.ops._c10d_functional

Exchange = Callable[[list[torch.Tensor]], list[torch.Tensor]]
"""An all-to-all of static tensors, in which each rank receives what it sends in shape."""


def exchanged(
    shapes: Shapes, exchange: Exchange, rows: torch.Tensor, incoming: Sequence[Any], outgoing: Sequence[Any]
) -> Any:
    parts, places = [], []
    for part in aten.split_with_sizes(rows, outgoing):
        extent, (padded, extents) = shapes.extent_along(part, 0), shapes.parts(part)
        if extents.keys() - {0}:
            raise refusal(functional.all_to_all_single.default)
        if len(extent) > 1:
            padded, extent = shapes.aligned(padded, 0, extent, compact := shapes.compact_extent(extent)), compact
        parts.append(padded.contiguous())
        places.append(torch.stack([shapes.recorder.tensor(shapes.sizes.node_of(own)) for own in extent[0][1:]]))
    pieces, received = [], exchange(parts)
    for part, (start, size), expected in zip(received, exchange(places), map(shapes.size, incoming), strict=True):
        first, count = (shapes.sizes.of(shapes.recorder.read(own)) for own in (start, size))
        shapes.require(shapes.compared(aten.eq, count, expected))
        shapes.require(shapes.compared(aten.ge, expected, ZERO))
        pieces.append((Piece(len(part), first, shapes.sizes.simplest(expected)),))
    return shapes.settled(shapes.wrapped(torch.cat(received), {0: shapes.joined(pieces)}))


@contextmanager
def uneven_splits_taken(recorder: Recorder) -> Iterator[None]:
    """A process group's own method would ask for the sizes as numbers, so the functional op stands in."""

    def taking_sizes(method: Callable[..., Any]) -> Callable[..., Any]:
        def all_to_all(group: Any, out: Any, rows: Any, incoming: Any, outgoing: Any, options: Any) -> Any:
            if not has_sizes_from_data((out, rows, list(incoming), list(outgoing))):
                return method(group, out, rows, incoming, outgoing, options)
            if options.asyncOp or not (incoming and outgoing):
                problem = "an all_to_all of sizes from data that is asynchronous, or has no split sizes,"
                raise recorder.refuse(CaptureError(f"{problem} cannot be captured"))
            if not (rows.is_contiguous() and out.is_contiguous()):
                raise recorder.refuse(NotReplayable("a collective is given a tensor that is not contiguous"))
            shapes = recorder.shapes
            splits = ([shapes.number(shapes.size(size)) for size in sizes] for sizes in (incoming, outgoing))
            with torch.no_grad():
                out.copy_(functional.wait_tensor(functional.all_to_all_single(rows, *splits, group.group_name)))
            return ranks.Work()

        return lambda *args: (
            all_to_all(*args) if len(args) == 6 and isinstance(args[5], dist.AllToAllOptions) else method(*args)
        )

    names = [name for name in ("alltoall_base", "all_to_all_single") if hasattr(dist.ProcessGroup, name)]
    with patched(dist.ProcessGroup, **{name: taking_sizes(getattr(dist.ProcessGroup, name)) for name in names}):
        yield
