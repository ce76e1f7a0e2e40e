"""Rounding inside single ops of a kernel, which torch's ops do not have and so the graph does not show."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import torch

from structeq.frontends.triton.buffers import Buffers
from structeq.frontends.triton.pieces import are_distinct
from structeq.frontends.triton.ttir import Op, ops_in
from structeq.ir.findings import Imprecision
from structeq.runtime.source import Site

_TF32 = "tl.dot rounds float32 operands to TF32, which has 10 bits of mantissa"
_HALVES = (torch.float16, torch.bfloat16)
_MAX_COMPARED = 64  # boxes. An atomic with more is taken to add to some element twice


def imprecisions_in(executed: Iterable[tuple[Op, Site]], buffers: Buffers) -> Iterator[Imprecision]:
    for op, site in executed:
        if op.name == "tt.dot":
            if op.attributes.get("inputPrecision") == "tf32" and op.types[0].dtype == torch.float32:
                yield Imprecision("rounding", site, _TF32, None, "multiplies in float32", 0.1)
            if op.types[-1].dtype in _HALVES:
                yield _accumulation("tl.dot", op.types[-1].dtype, site)
        elif "tanh.approx" in op.attributes.get("assembly", ""):
            yield Imprecision("rounding", site, "tanh.approx has 11 bits of precision", None, "has all 24", 0.1)
        elif op.name in ("tt.reduce", "tt.scan") and op.types[0].shape[op.axis] > 2:
            steps = [inner for inner in ops_in(op.regions[0]) if inner.name in ("arith.addf", "arith.mulf")]
            halves = [step.types[-1].dtype for step in steps if step.types[-1].dtype in _HALVES]
            if halves:
                yield _accumulation("a reduction" if op.name == "tt.reduce" else "a scan", halves[0], site)
    for buffer in buffers.all:
        additions = [access for access in buffer.accesses if access.kind == "adds to"]
        if additions and buffer.flat.dtype in _HALVES:
            boxes = [piece.memory for access in additions for piece in access.pieces]
            if len(boxes) > _MAX_COMPARED or not are_distinct(boxes):
                yield from (_accumulation("tl.atomic_add", buffer.flat.dtype, access.site) for access in additions)


def _accumulation(what: str, dtype: torch.dtype | None, site: Site) -> Imprecision:
    assert dtype is not None
    problem = f"{what} accumulates in {str(dtype).removeprefix('torch.')}"
    return Imprecision("rounding", site, problem, None, "accumulates in float32", 300 * torch.finfo(dtype).eps)
