"""Kernels whose loops and grids have bounds from memory: against the interpreter, and with near misses."""

import pytest
import torch

import structeq
from structeq.gpu.jitted import kernels_interpreted

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

WIDTH = 4


@triton.jit
def pool(x, offsets, out, FIRST: tl.constexpr, D: tl.constexpr):
    sequence, columns = tl.program_id(0), tl.arange(0, D)
    total = tl.zeros([D], tl.float32)
    for row in range(tl.load(offsets + sequence) + FIRST, tl.load(offsets + sequence + 1)):
        total += tl.load(x + row * D + columns)
    tl.store(out + sequence * D + columns, total)


@triton.jit
def spread(x, offsets, out, EARLY: tl.constexpr, D: tl.constexpr):
    sequence, columns = tl.program_id(0), tl.arange(0, D)
    value = tl.load(x + sequence * D + columns)
    for row in range(tl.maximum(tl.load(offsets + sequence) - EARLY, 0) if EARLY else tl.load(offsets + sequence),
                     tl.load(offsets + sequence + 1)):  # fmt: skip
        tl.store(out + row * D + columns, value)


@triton.jit
def sum_of_a_prefix(x, lengths, out, T, EXTRA: tl.constexpr, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    length, at = tl.load(lengths + row), x + row * T + lanes
    total = tl.zeros([BLOCK], tl.float32)
    for start in range(0, length - EXTRA, BLOCK):
        total += tl.load(at, mask=start + lanes < length, other=0.0)
        at += BLOCK
    tl.store(out + row, tl.sum(total))


@triton.jit
def counts_its_trips(lengths, out):
    trips = 0
    for _ in range(0, tl.load(lengths + tl.program_id(0))):
        trips += 1
    tl.store(out + tl.program_id(0), trips)


@triton.jit
def doubles_a_row(x, out, D: tl.constexpr):
    at = tl.program_id(0) * D + tl.arange(0, D)
    tl.store(out + at, tl.load(x + at) * tl.num_programs(0))


def offsets_of(lengths):
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def is_inside(lengths, rows):
    ends, at = lengths.cumsum(0)[:, None], torch.arange(rows)
    return (at >= ends - lengths[:, None]) & (at < ends)


def pooling(longest, miss):
    def production(x, lengths):
        out = x.new_empty(3, WIDTH)
        pool[(3,)](x, offsets_of(lengths), out, miss, WIDTH)
        return out

    return lambda x, lengths: is_inside(lengths, 3 * longest).float() @ x, production, (3 * longest, WIDTH)


def spreading(longest, miss):
    def production(x, lengths):
        out = x.new_zeros(3 * longest, WIDTH)
        spread[(3,)](x, offsets_of(lengths), out, miss, WIDTH)
        return out

    return lambda x, lengths: is_inside(lengths, 3 * longest).float().T @ x, production, (3, WIDTH)


def summing(longest, miss):
    def production(x, lengths):
        out = x.new_empty(3)
        sum_of_a_prefix[(3,)](x, lengths, out, longest, miss, 2)
        return out

    return lambda x, lengths: (x * (torch.arange(longest) < lengths[:, None])).sum(1), production, (3, longest)


def launching(longest, miss):
    def production(x, lengths):
        out = torch.zeros_like(x)
        doubles_a_row[(lengths[miss].item(),)](x, out, WIDTH)
        return out

    return (
        lambda x, lengths: x * lengths[0] * (torch.arange(longest) < lengths[0])[:, None],
        production,
        (longest, WIDTH),
    )


PAIRS = [pooling, spreading, summing, launching]


def compared(reference, production, shape, longest):
    inputs = [torch.randn(shape), torch.tensor([longest, 1, 2])]
    return structeq.compare(reference, production, inputs, ranges={"lengths": (0, longest)})


@pytest.mark.parametrize("longest", [3, 41])
@pytest.mark.parametrize("pair", PAIRS)
def test_the_graph_computes_what_the_interpreter_does(pair, longest):
    _, production, shape = pair(longest, 0)

    def bounded(x, lengths):
        return production(x, lengths.clamp(0, longest))

    graph = structeq.capture(bounded, [torch.randn(shape), torch.tensor([1, 1, 1])])
    for lengths in ([0, 0, 0], [longest] * 3, [1, 0, longest], [2, longest - 1, 1]):
        inputs = [torch.randn(shape), torch.tensor(lengths)]
        with kernels_interpreted():
            torch.testing.assert_close(graph(*inputs)["output"], bounded(*inputs), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("longest", [3, 1001])
@pytest.mark.parametrize("pair", PAIRS)
def test_they_are_proved_for_all_lengths(pair, longest):
    assert compared(*pair(longest, 0), longest).verdict == "equivalent"


@pytest.mark.parametrize("longest", [3, 41])
@pytest.mark.parametrize("pair", PAIRS)
def test_near_misses_are_not_proved(pair, longest):
    assert compared(*pair(longest, 1), longest).verdict != "equivalent"


def test_a_counter_is_not_taken_to_run_to_the_widest_bound():
    def production(x, lengths):
        out = torch.empty(3, dtype=torch.int32)
        counts_its_trips[(3,)](lengths, out)
        return out.float()

    assert compared(lambda x, lengths: torch.full((3,), 41.0), production, (1,), 41).verdict == "different"
