"""Lane-wise kernels that have too many lanes to enumerate, and are read with another block size."""

import pytest
import torch

import structeq

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from structeq.frontends.triton import coverage, known  # noqa: E402


@triton.jit
def lanewise(X, B, Y, n, width, channels, WAY: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    row, column, mask = at // width, at % width, at < n
    y = tl.load(X + at, mask, other=0.0) + tl.load(B + row % channels, mask, other=0.0)
    mirrored = row * width + width - 1 - column
    if WAY == "plainly":
        tl.store(Y + at, y, mask)
    elif WAY == "in place":
        tl.store(Y + at, y + tl.load(Y + at, mask), mask)
    elif WAY == "mirrored":
        tl.store(Y + mirrored, y, mask)
    elif WAY == "by atomics":
        tl.atomic_add(Y + row, y, mask)
    elif WAY == "mirrored in place":
        tl.store(Y + at, y + tl.load(Y + mirrored, mask), mask)
    elif WAY == "once for each row":
        tl.store(Y + row, row.to(tl.float32), mask)
    elif WAY == "by lane":
        tl.store(Y + at, y + tl.arange(0, BLOCK), mask)
    elif WAY == "by program":
        tl.store(Y + at, y + tl.program_id(0), mask)
    elif WAY == "by block":
        tl.store(Y + at, y + tl.sum(y), mask)
    elif WAY == "counting programs":
        tl.atomic_add(Y + at, y, mask)
        tl.atomic_add(Y, 1.0)
    elif WAY == "unmasked":
        tl.store(Y + at, y)


def launching(way, block=32, missing=0):
    def production(x, b):
        y = x.clone()
        programs = triton.cdiv(x.numel(), block) - missing
        lanewise[(programs,)](x, b, y, x.numel(), x.shape[2], x.shape[1], way, block)
        return y

    return production


def eagerly(way, x, b, missing, block=32):
    width, y = x.shape[2], x.flatten().clone()
    at = torch.arange(min(x.numel(), (triton.cdiv(x.numel(), block) - missing) * block))
    row, column, values = at // width, at % width, (x + b[:, None]).flatten()[at]
    mirrored = row * width + width - 1 - column
    target = {"plainly": at, "in place": at, "mirrored": mirrored, "by atomics": row}[way]
    return y.index_put_((target,), values, accumulate=way in ("in place", "by atomics")).view_as(x)


def lower_the_limits(monkeypatch):
    monkeypatch.setattr(known, "MAX_ENUMERATED", 200)
    monkeypatch.setattr(coverage, "_MAX_EXAMINED", 0)


@pytest.mark.parametrize("way", ["plainly", "in place", "mirrored", "by atomics"])
@pytest.mark.parametrize(("width", "missing"), [(21, 0), (47, 0), (21, 1), (31, 2)])
def test_another_block_size_computes_the_same(monkeypatch, way, width, missing):
    inputs, production = [torch.randn(4, 5, width), torch.randn(5)], launching(way, missing=missing)
    enumerated = structeq.capture(production, inputs)(*inputs)["output"]
    lower_the_limits(monkeypatch)
    retiled = structeq.capture(production, inputs)(*inputs)["output"]
    torch.testing.assert_close(retiled, enumerated)
    torch.testing.assert_close(retiled, eagerly(way, *inputs, missing))


@pytest.mark.parametrize(
    "way",
    ["mirrored in place", "once for each row", "by lane", "by program", "by block", "counting programs", "unmasked"],
)
def test_a_kernel_that_depends_on_its_block_size_is_refused(monkeypatch, way):
    lower_the_limits(monkeypatch)
    with pytest.raises(structeq.StructeqError, match="cannot be lifted: its offsets are not affine"):
        structeq.capture(launching(way), [torch.randn(4, 5, 21), torch.randn(5)])


def test_at_a_real_size_only_a_lanewise_kernel_is_proved():
    def inputs():
        return [torch.empty(128, 64, 126 * 126), torch.empty(64)]

    report = structeq.compare(lambda x, b: x + b[:, None], launching("plainly", block=1024), inputs)
    assert report.verdict == "equivalent", report
    report = structeq.compare(lambda x, b: x + b[:, None], launching("by lane", block=1024), inputs)
    assert report.verdict == "unknown" and "--set" in str(report), report
