"""DTensors say themselves how they are spread."""

from __future__ import annotations

import math

import torch
from torch.distributed.tensor import DTensor, Replicate, Shard

from structeq.errors import CaptureError
from structeq.ir.mesh import Mesh, Placement, Placements, placement_from
from structeq.programs import ranks


def placements_of(tensor: torch.Tensor, declared: Placements, mesh: Mesh) -> Placements:
    """Along the axes that its own mesh does not span, a DTensor is placed as declared."""
    if not isinstance(tensor, DTensor):
        return declared
    by_axis: dict[str, Placement] = dict(zip(mesh.axes, declared))
    spanned: list[str] = []
    for dim, placement in enumerate(tensor.placements):
        group = ranks.ranks_of(tensor.device_mesh.get_group(dim))
        axes = mesh.axes_of(group) if len(group) > 1 else ()
        own = placement_from(placement) or _inner_shard(tensor, dim)
        if axes is None or own is None or list(group) != sorted(group):
            raise CaptureError(f"a DTensor is {placement!r} over ranks {list(group)}, which MESH cannot express")
        by_axis |= dict.fromkeys(axes, own)
        spanned += axes
    if spanned != [axis for axis in mesh.axes if axis in spanned]:
        raise CaptureError("a DTensor's mesh has its axes in another order than MESH")
    return tuple(by_axis.values())


def _inner_shard(tensor: DTensor, axis: int) -> Placement | None:
    """A strided shard whose stretches are the shards of the later axes."""
    own, mesh = tensor.placements[axis], tensor.device_mesh
    if (stretches := getattr(own, "split_factor", None)) is None:
        return None
    dim: int = own.dim  # type: ignore[attr-defined]
    later = [mesh.size(other) for other in range(axis + 1, mesh.ndim) if tensor.placements[other] == Shard(dim)]
    is_alone = (
        sum(hasattr(other, "split_factor") for other in tensor.placements) == 1
        and Shard(dim) not in tensor.placements[:axis]
    )
    fits = is_alone and math.prod(later) == stretches and not tensor.shape[dim] % stretches
    return Placement("shard", dim, is_inner=True) if fits else None


def spans(tensor: torch.Tensor, mesh: Mesh) -> bool:
    return isinstance(tensor, DTensor) and tensor.device_mesh.size() == mesh.size


def gradient_for(output: torch.Tensor, piece: torch.Tensor) -> torch.Tensor:
    if not isinstance(output, DTensor):
        return piece
    placements = [Replicate() if placement.is_partial() else placement for placement in output.placements]
    return DTensor.from_local(piece, output.device_mesh, placements, shape=output.shape, stride=output.stride())
