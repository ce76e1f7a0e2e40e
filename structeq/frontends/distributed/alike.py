"""Tensors of ranks that are traced once for a whole axis of the mesh.

Such a tensor has a value for each place on the axis. Three kinds of node move between that and ordinary dimensions, and
`stages.py` takes them out again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NoReturn

import torch

from structeq.errors import CaptureError
from structeq.frontends.distributed.collectives import Contribution, Tensors
from structeq.ir.graph import Arrival, Meta
from structeq.ir.mesh import Mesh, Placement, Ranks, reduced
from structeq.tracing.recorder import Recorder


@dataclass(frozen=True)
class OwnRow(Arrival):
    """Each rank along the axis takes its row."""

    axis: str


@dataclass(frozen=True)
class AllRows(Arrival):
    """The values of the ranks along the axis, stacked."""

    axis: str


@dataclass(frozen=True)
class AnyRow(Arrival):
    """The value of whichever rank along the axis."""

    axis: str


class AlikeRanks:
    def __init__(self, recorder: Recorder, mesh: Mesh) -> None:
        self._recorder, self._mesh = recorder, mesh

    def refuse(self, axes: Sequence[str]) -> NoReturn:
        """The capture then begins again, with each rank along these axes traced."""
        self._mesh.questions.add(self._mesh.peers(0, axes))
        raise CaptureError(f"the ranks along {' and '.join(axes)} are not alike")

    def _marked(self, marker: OwnRow | AllRows | AnyRow, tensor: torch.Tensor) -> torch.Tensor:
        shapes = {
            OwnRow: tensor.shape[1:],
            AllRows: (self._mesh.axes[marker.axis], *tensor.shape),
            AnyRow: tensor.shape,
        }
        meta = Meta.contiguous(shapes[type(marker)], tensor.dtype)
        return self._recorder.tensor(self._recorder.emit(marker, (self._recorder.read(tensor),), {}, meta))

    # Placements.

    def shard(self, whole: torch.Tensor, axis: str, dim: int) -> torch.Tensor:
        if whole.shape[dim] % self._mesh.axes[axis] or not whole.numel():
            self.refuse([axis])
        dim %= whole.dim()
        return self._marked(OwnRow(axis), whole.unflatten(dim, (self._mesh.axes[axis], -1)).movedim(dim, 0))

    def together(self, part: torch.Tensor, axis: str, placement: Placement) -> torch.Tensor:
        if placement.kind in ("replicate", "stage"):
            return self._marked(AnyRow(axis), part)
        if placement.kind == "partial":
            return self._reduced([part], [axis], placement.reduction)
        dim = range(part.dim())[placement.dim]
        return self._marked(AllRows(axis), part).movedim(0, dim).flatten(dim, dim + 1)

    def _reduced(self, parts: Tensors, axes: Sequence[str], reduction: str) -> torch.Tensor:
        total, count = reduced(parts, "sum" if reduction == "avg" else reduction), len(parts)
        for axis in axes:
            rows, count = self._marked(AllRows(axis), total), count * self._mesh.axes[axis]
            if reduction in ("max", "min") or rows.dtype == torch.bool:
                total = rows.amin(0) if reduction in ("min", "product") else rows.amax(0)
            else:
                total = (torch.prod if reduction == "product" else torch.sum)(rows, 0, dtype=rows.dtype)
        if reduction != "avg":
            return total
        return total.div(count, rounding_mode=None if total.is_floating_point() or total.is_complex() else "trunc")

    # Collectives.

    def spans_any(self, group: Ranks) -> bool:
        return len(self._mesh.traced_among(group)) < len(group)

    def check(self, call: Contribution) -> None:
        """Every rank must have a part like this one's, in a group like this one."""
        axes = self._mesh.axes_of(call.group) if len(call.group) > 1 else ()
        if axes is None or list(call.group) != sorted(call.group):
            self.refuse(self._mesh.alike)
        is_even = len({tensor.shape for tensor in (*call.inputs, *call.outputs)}) <= 1
        is_symmetric = call.kind in ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")
        if self.spans_any(call.group) and not (is_even and is_symmetric):
            self.refuse(axes)

    def received(self, calls: Sequence[Contribution]) -> list[Tensors]:
        """As `collectives.received`, for the members that are traced."""
        first, axes = calls[0], self._mesh.axes_of(calls[0].group) or ()
        alike = [axis for axis in axes if axis in self._mesh.alike]
        if len({tensor.shape for call in calls for tensor in call.inputs}) > 1:
            self.refuse(axes)
        match first.kind:
            case "all_reduce":
                return [[self._reduced([call.inputs[0] for call in calls], alike, str(first.option))]] * len(calls)
            case "all_gather":
                return [list(self._of_all([call.inputs[0] for call in calls], axes).unbind())] * len(calls)
            case "reduce_scatter":
                total = self._reduced([torch.stack(call.inputs) for call in calls], alike, str(first.option))
                return [[own] for own in self._for_each(total, axes)]
            case "all_to_all":
                sent = self._of_all([torch.stack(call.inputs) for call in calls], axes)
                return [list(own.unbind()) for own in self._for_each(sent.transpose(0, 1), axes)]
        return [[] for _ in calls]

    def _of_all(self, parts: Tensors, axes: Sequence[str]) -> torch.Tensor:
        """From a tensor of each traced member, one with a row for each member."""
        parts = [part.unsqueeze(0) for part in parts]
        for axis in reversed(axes):
            if axis in self._mesh.alike:
                parts = [self.together(part, axis, Placement("shard")) for part in parts]
            else:
                ways = self._mesh.axes[axis]
                parts = [torch.cat(parts[start : start + ways]) for start in range(0, len(parts), ways)]
        return parts[0]

    def _for_each(self, rows: torch.Tensor, axes: Sequence[str]) -> Tensors:
        """The other way."""
        parts = [rows]
        for axis in axes:
            if axis in self._mesh.alike:
                parts = [self.shard(part, axis, 0) for part in parts]
            else:
                parts = [own for part in parts for own in part.tensor_split(self._mesh.axes[axis])]
        return [part.squeeze(0) for part in parts]
