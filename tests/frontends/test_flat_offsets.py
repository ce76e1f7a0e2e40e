"""Kernels that take `//` and `%` of a flat offset, with too many lanes to enumerate."""

import pytest
import torch

import structeq
from structeq.gpu.jitted import kernels_interpreted

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from structeq.frontends.triton import coverage  # noqa: E402
from structeq.index import enumeration  # noqa: E402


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
    monkeypatch.setattr(enumeration, "MAX_ENUMERATED", 200)
    monkeypatch.setattr(coverage, "_MAX_EXAMINED", 0)


@pytest.mark.parametrize("way", ["plainly", "in place", "mirrored", "by atomics"])
@pytest.mark.parametrize(("width", "missing"), [(21, 0), (47, 0), (21, 1), (31, 2)])
def test_nothing_is_enumerated(monkeypatch, way, width, missing):
    inputs, production = [torch.randn(4, 5, width), torch.randn(5)], launching(way, missing=missing)
    lower_the_limits(monkeypatch)
    lifted = structeq.capture(production, inputs)(*inputs)["output"]
    torch.testing.assert_close(lifted, eagerly(way, *inputs, missing))


@pytest.mark.parametrize("way", ["by lane", "by program", "by block", "counting programs"])
def test_a_kernel_may_depend_on_its_block_size(monkeypatch, way):
    inputs = [torch.randn(4, 5, 21), torch.randn(5)]
    with kernels_interpreted():
        expected = launching(way)(*inputs)
    lower_the_limits(monkeypatch)
    torch.testing.assert_close(structeq.capture(launching(way), inputs)(*inputs)["output"], expected)


def at_a_real_size(way):
    inputs = [torch.empty(shape, device="meta") for shape in ((127, 63, 126 * 126), 63)]
    return structeq.compare(lambda x, b: x + b[:, None], launching(way, block=1024), inputs)


@pytest.mark.parametrize(
    ("way", "verdict", "words"),
    [
        ("plainly", "equivalent", ""),
        ("mirrored in place", "different", "a race: program 0 writes Y at offset 0, which program 15 reads"),
        ("unmasked", "different", "program 124046 writes Y at offset 127,024,127, outside its 127,023,876 elements"),
        ("once for each row", "unknown", "unless the values are equal: program"),
    ],
)
def test_faults_are_found_at_a_real_size(way, verdict, words):
    report = at_a_real_size(way)
    assert report.verdict == verdict and words in " ".join(str(report).split()), report


@triton.jit
def by_digits(X, Y, n, W: tl.constexpr, C: tl.constexpr, WAY: tl.constexpr, SLIP: tl.constexpr):
    """As Inductor writes it."""
    at = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    mask, x0, x1, x2 = at < n, at % W, at // W % (C - SLIP), at // (W * C)
    source, target = at, at
    if WAY == "gathering":
        source = x1 + C * x0 + W * C * x2
    elif WAY == "scattering":
        target = x1 + C * x0 + W * C * x2
    elif WAY == "clamping":
        source = at - x0 + tl.minimum(x0 + 1, W - 1 - SLIP)
    elif WAY == "upsampling":
        source = at - x0 + (x0.to(tl.float32) * (0.5 - 0.25 * SLIP)).to(tl.int32)
    elif WAY == "swapping":
        source = at - x0 + (x0 ^ (1 - SLIP))
    if WAY == "rotating":
        first = tl.load(X + at + W // 2, mask & (x0 < W // 2), other=0.0)
        y = tl.where(x0 < W // 2 - SLIP, -first, tl.load(X + at - W // 2, mask & (x0 >= W // 2), other=0.0))
    else:
        y = tl.load(X + source, mask)
    if WAY == "weighing":
        y *= (x0 + SLIP).to(tl.float32)
    tl.store(Y + target, y, mask)


BY_DIGITS = {
    "gathering": lambda x: x.view(-1, 750, 12).transpose(1, 2).contiguous(),
    "scattering": lambda x: x.transpose(1, 2).reshape(x.shape),
    "clamping": lambda x: torch.cat([x[..., 1:], x[..., -1:]], -1),
    "upsampling": lambda x: x[..., :375, None].expand(-1, -1, -1, 2).reshape(x.shape),
    "swapping": lambda x: x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2),
    "rotating": lambda x: torch.cat([-x[..., 375:], x[..., :375]], -1),
    "weighing": lambda x: x * torch.arange(750),
}


def launching_by_digits(way, slip=0):
    def production(x):
        y = torch.empty_like(x)
        by_digits[(triton.cdiv(x.numel(), 1024),)](x, y, x.numel(), 750, 12, way, slip)
        return y

    return production


@pytest.mark.parametrize("way", BY_DIGITS)
def test_digits_of_two_billion_offsets(monkeypatch, way):
    large, small = torch.empty(230_001, 12, 750, device="meta"), torch.randn(3, 12, 750)
    assert structeq.compare(BY_DIGITS[way], launching_by_digits(way), [large]).verdict == "equivalent"
    assert structeq.compare(BY_DIGITS[way], launching_by_digits(way, slip=1), [large]).verdict != "equivalent"
    monkeypatch.setattr(enumeration, "MAX_ENUMERATED", 10_000)
    monkeypatch.setattr(coverage, "_MAX_EXAMINED", 0)
    lifted = structeq.capture(launching_by_digits(way), [small])(small)["output"]
    torch.testing.assert_close(lifted, BY_DIGITS[way](small))


@triton.jit
def lower_triangle(X, Y, n, SLIP: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * 128 + tl.arange(0, 128)
    tl.store(Y + row * n + column, tl.load(X), column <= row + SLIP)


@pytest.mark.parametrize(
    ("slip", "verdict", "words"),
    [(1, "different", "program (99999, 781) writes Y at offset 10,000,000,000"), (0, "unknown", "--set")],
)
def test_a_stray_is_found_in_an_access_that_is_no_few_boxes(slip, verdict, words):
    def production(x):
        y = x.new_zeros(100_000, 100_000)
        lower_triangle[100_000, 782](x, y, 100_000, slip)
        return y

    report = structeq.compare(lambda x: x.expand(100_000, 100_000).tril(), production, [torch.empty(1, device="meta")])
    assert report.verdict == verdict and words in " ".join(str(report).split()), report
