"""The shape of a grouped matrix product, and what its kernels reject. Fake tensors know it in bfloat16 alone."""

from __future__ import annotations

from typing import Any

import torch

from structeq.ir.graph import Meta

_ALIGNMENT = 16  # bytes


def grouped_result(
    left: Meta, right: Meta, offsets: Meta | None = None, bias: Any = None, dtype: torch.dtype | None = None
) -> Meta:
    """As in ATen's `GroupedMMUtils.h`."""
    ranks, groups = (len(left.shape), len(right.shape)), offsets.shape[0] if offsets and offsets.shape else None
    checks = {
        "float32, float16 or bfloat16 throughout": {left.dtype, right.dtype, dtype or left.dtype}
        in ({torch.float32}, {torch.float16}, {torch.bfloat16}),
        "matrices of 2 or 3 dimensions": set(ranks) <= {2, 3},
        "a vector of int32 offsets, if and only if a matrix has 2 dimensions": (2 in ranks)
        == (offsets is not None and len(offsets.shape) == 1 and offsets.dtype == torch.int32),
        "no bias": bias is None,
    }
    for expected in (text for text, holds in checks.items() if not holds):
        raise RuntimeError(f"grouped_mm expects {expected}")
    batches = {own.shape[0] for own in (left, right) if len(own.shape) == 3} | ({groups} - {None})
    if len(batches) > 1 or (ranks != (2, 2) and left.shape[-1] != right.shape[-2]):
        raise RuntimeError(f"grouped_mm cannot multiply {left} by {right}")
    for matrix in (left, right):
        _check_strides(matrix)
    rows, columns, step = left.shape[-2], right.shape[-1], _ALIGNMENT // left.dtype.itemsize
    padded = -(-columns // step) * step
    if ranks[0] != ranks[1]:
        return Meta((rows, columns), (padded, 1), 0, left.dtype)
    return Meta((groups or left.shape[0], rows, columns), (rows * padded, padded, 1), 0, left.dtype)


def _check_strides(matrix: Meta) -> None:
    for fast, slow in ((-2, -1), (-1, -2)):
        if matrix.strides[fast] == 1 and matrix.strides[slow] >= max(matrix.shape[fast], 1):
            if matrix.strides[slow] * matrix.dtype.itemsize % _ALIGNMENT:
                raise RuntimeError("grouped_mm: strides should be multiple of 16 bytes")
            return
    raise RuntimeError(f"grouped_mm: invalid strides {list(matrix.strides)} for {matrix}")
