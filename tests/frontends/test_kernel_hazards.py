"""What a kernel's values alone do not show: wrapping offsets, races, and the precision of single ops."""

import pytest
import torch

import structeq

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402


def assumed(report):
    return " ".join(report.to_dict()["assumptions"])


@triton.jit
def lookup(TABLE, IDS, Y, stride, WIDTH: tl.constexpr, INDEX: tl.constexpr, BATCH: tl.constexpr):
    batch, columns = tl.program_id(0).to(BATCH), tl.arange(0, WIDTH)
    index = tl.load(IDS + batch).to(INDEX)
    if BATCH.primitive_bitwidth == 32:
        row = TABLE + (batch * stride + index * WIDTH + columns)
    else:
        row = TABLE + batch * stride + index * WIDTH + columns
    tl.store(Y + batch * WIDTH + columns, tl.load(row))


def looked_up(shape, ids, index, batch=tl.int64, **options):
    def reference(table, ids):
        return table.gather(1, ids.long()[:, None, None].expand(2, 1, shape[-1]))[:, 0]

    def production(table, ids):
        y = table.new_empty(2, shape[-1])
        lookup[(2,)](table, ids, y, table.stride(0), shape[-1], index, batch)
        return y

    return structeq.compare(reference, production, lambda: [torch.randn(2, *shape), ids()], **options)


@pytest.mark.parametrize(
    ("rows", "width", "dtype", "index", "verdict"),
    [
        (32, 8, torch.uint8, tl.uint8, "equivalent"),
        (64, 8, torch.uint8, tl.uint8, "different"),
        (256, 8, torch.uint8, tl.int32, "equivalent"),
        (16, 8, torch.int8, tl.int8, "equivalent"),
        (17, 8, torch.int8, tl.int8, "different"),
        (1024, 32, torch.int16, tl.int16, "equivalent"),
        (2048, 32, torch.int16, tl.int16, "different"),
    ],
)
def test_a_narrow_index_times_a_width(rows, width, dtype, index, verdict):
    report = looked_up((rows, width), lambda: torch.randint(rows, (2,), dtype=dtype), index)
    assert report.verdict == verdict, report


def test_a_sum_of_terms_that_each_fit():
    def compared(stop, batch, **options):
        return looked_up((300_000, 4096), lambda: torch.randint(stop, (2,)).int(), tl.int32, batch, **options)

    assert compared(300_000, tl.int64).verdict == "equivalent"
    report = compared(300_000, tl.int32)
    assert report.verdict == "different" and "index of 224,288" in str(report)
    assert compared(224_288, tl.int32).verdict == "unknown"  # nothing shows that the reference takes larger ones
    assert compared(224_288, tl.int32, ranges={"ids": (0, 224_287)}).verdict == "equivalent"


@triton.jit
def shifting(X, N: tl.constexpr, WAITS: tl.constexpr):
    at = tl.arange(0, N)
    following = tl.load(X + at + 1)
    if WAITS == "barrier":
        tl.debug_barrier()
    if WAITS == "sum":
        following += 0 * tl.sum(following)
    tl.store(X + at, following)


@triton.jit
def reversing(X, N: tl.constexpr, WAITS: tl.constexpr):
    at = tl.arange(0, N)
    tl.store(X + at, 2 * tl.load(X + at))
    if WAITS == "barrier":
        tl.debug_barrier()
    tl.store(X + N + at, tl.load(X + N - 1 - at))


@triton.jit
def pivoting(X, N: tl.constexpr, WAITS: tl.constexpr):
    at = tl.arange(0, N)
    differences = tl.load(X + at) - tl.load(X)
    if WAITS == "barrier":
        tl.debug_barrier()
    tl.store(X + at, differences)


@triton.jit
def overwriting(X, N: tl.constexpr, WAITS: tl.constexpr):
    tl.store(X + tl.arange(0, N), 0.0)
    if WAITS == "barrier":
        tl.debug_barrier()
    tl.store(X + N - 1, 1.0)


@triton.jit
def counting(X, N: tl.constexpr, WAITS: tl.constexpr):
    at, count = tl.arange(0, N), tl.load(X + N)
    tl.store(X + at, tl.load(X + at) * count)
    if WAITS == "barrier":
        tl.debug_barrier()
    tl.store(X + N, count + 1)


REFERENCES = {
    counting: lambda x, n: torch.cat([x[:n] * x[n], x[n : n + 1] + 1, x[n + 1 :]]),
    shifting: lambda x, n: torch.cat([x[1 : n + 1], x[n:]]),
    reversing: lambda x, n: torch.cat([2 * x[:n], 2 * x[:n].flip(0)]),
    pivoting: lambda x, n: torch.cat([x[:n] - x[0], x[n:]]),
    overwriting: lambda x, n: torch.cat([x.new_zeros(n - 1), x.new_ones(1), x[n:]]),
}


def in_place(kernel, waits, n=512, **options):
    def production(x):
        y = x.clone()
        kernel[(1,)](y, N=n, WAITS=waits, **options)
        return y

    reference = REFERENCES[kernel if isinstance(kernel, triton.JITFunction) else kernel.fn]
    return structeq.compare(lambda x: reference(x, n), production, [torch.randn(2 * n)])


@pytest.mark.parametrize("kernel", REFERENCES, ids=lambda kernel: kernel.__name__)
def test_warps_race_without_a_barrier(kernel):
    report = in_place(kernel, "barrier")
    assert report.verdict == "equivalent" and "debug_barrier" not in assumed(report)
    report = in_place(kernel, "")
    assert report.verdict == "different" and "a race between the 4 warps" in str(report)
    report = in_place(kernel, "", num_warps=1)
    assert report.verdict == "equivalent" and "debug_barrier" in assumed(report)


def test_a_reduction_across_warps_is_a_barrier():
    report = in_place(shifting, "sum")
    assert report.verdict == "equivalent" and "debug_barrier" not in assumed(report)


def test_a_race_under_one_of_the_autotuners_numbers_of_warps():
    kernel = triton.autotune([triton.Config({}, num_warps=count) for count in (1, 2)], [], restore_value=["X"])
    assert "a race between the 2 warps" in str(in_place(kernel(shifting), ""))


@triton.jit
def overlapping(X, Y, TOTAL, SKEW: tl.constexpr):
    at = tl.program_id(0) * 3 + tl.arange(0, 4)
    tl.store(Y + at, tl.exp(tl.load(X + at)) + SKEW * tl.program_id(0) if SKEW else tl.exp(tl.load(X + at)))
    tl.store(TOTAL, tl.sum(tl.load(X + tl.arange(0, 8))))


@triton.jit
def overlapping_in_place(X, Y, TOTAL, SKEW: tl.constexpr):
    at = tl.program_id(0) * 3 + tl.arange(0, 4)
    tl.store(Y + at, tl.exp(tl.load(Y + at)))
    tl.store(TOTAL, tl.sum(tl.load(X + tl.arange(0, 8))))


@triton.jit
def overlapping_totals(X, Y, TOTAL, SKEW: tl.constexpr):
    at = tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.store(Y + at, tl.exp(tl.load(X + at, at < 10)), at < 10)
    if tl.program_id(0) == 0:
        tl.store(TOTAL, tl.sum(tl.load(X + SKEW + tl.arange(0, 8))))
    else:
        tl.store(TOTAL, tl.sum(tl.load(X + tl.arange(0, 8))))


@pytest.mark.parametrize(
    ("kernel", "skew", "verdict"),
    [
        (overlapping, 0, "equivalent"),
        (overlapping, 1, "different"),
        (overlapping_in_place, 0, "different"),
        (overlapping_totals, 0, "equivalent"),
        (overlapping_totals, 1, "different"),
    ],
)
def test_racing_stores_are_harmless_only_if_their_values_are_equal(kernel, skew, verdict):
    def production(x):
        y, total = x.clone(), x.new_empty(())
        kernel[(3,)](x, y, total, skew)
        return y, total

    report = structeq.compare(lambda x: (x.exp(), x[:8].sum()), production, [torch.randn(10)])
    assert report.verdict == verdict
    assert "values are equal" in assumed(report) if verdict == "equivalent" else "a race" in str(report)


@pytest.mark.parametrize(("low", "verdict"), [(0.5, "equivalent"), (None, "different")])
def test_a_fast_power_needs_a_positive_base(low, verdict):
    @triton.jit
    def kernel(X, Y):
        tl.store(Y + tl.arange(0, 8), libdevice.fast_powf(tl.load(X + tl.arange(0, 8)), 2.0))

    def production(x):
        y = torch.empty_like(x)
        kernel[(1,)](x, y)
        return y

    report = structeq.compare(lambda x: x**2, production, [torch.rand(8) + 1], ranges={"x": (low, None)})
    assert report.verdict == verdict, report


@triton.jit
def column_sums(X, Y, HOW: tl.constexpr, WIDE: tl.constexpr):
    rows, columns = tl.arange(0, 16)[:, None], tl.arange(0, 16)
    tile = tl.load(X + rows * 16 + columns)
    if HOW == "tl.sum":
        tl.store(Y + columns, tl.sum(tile.to(WIDE), 0))
    elif HOW == "tl.cumsum":
        tl.store(Y + rows * 0 + columns, tl.cumsum(tile.to(WIDE), 0), rows == 15)
    elif HOW == "tl.dot":
        tl.store(Y + rows * 0 + columns, tl.dot(tl.full((16, 16), 1, tl.float16), tile, out_dtype=WIDE), rows == 0)
    elif HOW == "tl.atomic_add":
        tl.atomic_add(Y + rows * 0 + columns, tile.to(WIDE))
    else:
        total = tl.zeros((16,), WIDE)
        for row in range(16):
            total += tl.load(X + row * 16 + columns)
        tl.store(Y + columns, total)


@pytest.mark.parametrize("how", ["tl.sum", "tl.cumsum", "tl.dot", "tl.atomic_add", "total"])
def test_accumulating_in_16_bits_is_a_numerics_entry(how):
    def lines(dtype, wide):
        def production(x):
            y = x.new_zeros(16, dtype=dtype)
            column_sums[(1,)](x, y, how, wide)
            return y.half()

        report = structeq.compare(lambda x: x.sum(0), production, [torch.randn(16, 16).half()])
        assert report.verdict == "equivalent", report
        return [entry["production"]["source"] for entry in report.to_dict()["numerics"]]

    assert lines(torch.float32, tl.float32) == []
    assert any(how in line for line in lines(torch.float16, tl.float16))
