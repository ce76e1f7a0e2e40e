"""Kernels go through Triton's own launcher and autotuner, so their specialisation and their errors are real."""

import pytest
import torch

import structeq

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402


def outcome(reference, production, *inputs):
    """The verdict with the report, or the error."""
    try:
        report = structeq.compare(reference, production, list(inputs))
    except structeq.StructeqError as error:
        return "different", str(error)
    return report.verdict, str(report)


def launching(kernel, grid, *args, **kwargs):
    def production(x):
        y = torch.empty_like(x)
        kernel[grid](x, y, *args, **kwargs)
        return y

    return production


@triton.jit
def double(X, Y, BLOCK: tl.constexpr):
    at = (tl.program_id(0) + tl.program_id(1)) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + at, 2 * tl.load(X + at))


@pytest.mark.parametrize(
    ("grid", "options", "words"),
    [
        ((1,), {"num_warps": 32, "num_stages": 1}, None),
        ((1,), {"BLOCK_K": 4}, "unrecognised"),
        ((1,), {"num_warps": 3}, "power of 2"),
        ((1,), {"num_warps": 64}, "threads"),
        ((2 / 2,), {}, "float"),
        ((1, 65_535), {}, None),
        ((1, 65_536), {}, "invalid argument"),
    ],
)
def test_a_launch_that_fails_on_a_gpu(grid, options, words):
    x = torch.empty(4 * int(grid[-1]), device="meta")
    verdict, text = outcome(lambda x: 2 * x, launching(double, grid, BLOCK=4, **options), x)
    assert verdict == ("different" if words else "equivalent") and (words or "") in text
    assert not double.device_caches


def test_the_program_can_catch_the_error():
    def production(x):
        try:
            return launching(double, (1,), BLOCK=4, num_warps=64)(x)
        except triton.OutOfResources:
            return 3 * x

    assert outcome(lambda x: 3 * x, production, torch.randn(4))[0] == "equivalent"


def adding_half(X, Y, n, CASTS: tl.constexpr):
    at = tl.arange(0, 4)
    tl.store(Y + at, tl.load(X + at) + (n.to(tl.float32) if CASTS else (n - 2) // 2))


@pytest.mark.parametrize(
    ("unspecialised", "n", "casts", "added"),
    [([], 1, False, -1), (["n"], 1, False, 0), ([], 2, True, 2), (["n"], 1, True, 1), ([], 1, True, None)],
)
def test_an_argument_of_one_is_a_python_integer(unspecialised, n, casts, added):
    production = launching(triton.jit(adding_half, do_not_specialize=unspecialised), (1,), n, casts)
    verdict, text = outcome(lambda x: x + (1 if added is None else added), production, torch.randn(4))
    assert verdict == ("equivalent" if added is not None else "different"), text


def test_tuples_are_arguments():
    @triton.jit
    def kernel(X, Y, strides):
        rows, columns = tl.arange(0, 2)[:, None], tl.arange(0, 4)[None, :]
        tl.store(Y + rows * 4 + columns, tl.load(X + rows * strides[0] + columns * strides[1]))

    assert outcome(torch.clone, launching(kernel, (1,), (4, 1)), torch.randn(2, 4))[0] == "equivalent"
    assert outcome(torch.clone, launching(kernel, (1,), (1, 2)), torch.randn(2, 4))[0] == "different"


@triton.jit
def squaring(X, Y, N: tl.constexpr, STEP: tl.constexpr):
    rows, inner, total = tl.arange(0, N), tl.arange(0, STEP), tl.zeros((N, N), tl.float32)
    for k in range(0, 512, STEP):
        left = tl.load(X + rows[:, None] * 512 + k + inner[None, :])
        total = tl.dot(left, tl.load(X + rows[None, :] * 512 + k + inner[:, None]), total)
    tl.store(Y + rows[:, None] * N + rows[None, :], total)


def test_shared_memory_is_counted_and_an_autotuner_skips_what_needs_too_much():
    def compared(*stages):
        kernel = triton.autotune([triton.Config({"STEP": 128}, num_stages=count) for count in stages], [])(squaring)

        def production(x):
            y = x.new_empty(128, 128)
            kernel[(1,)](x, y, 128)
            return y

        return outcome(lambda x: x @ x.T, production, torch.randn(128, 512).half())

    verdict, text = compared(8)
    assert verdict == "different" and "shared memory" in text
    assert compared(8, 2)[0] == "equivalent"


@triton.jit
def scaled_by_argument(X, Y, num_warps: tl.constexpr):
    tl.store(Y + tl.arange(0, 4), tl.load(X + tl.arange(0, 4)) * (num_warps // 2))


@triton.jit
def scaled_by_builtin(X, Y):
    tl.store(Y + tl.arange(0, 4), tl.load(X + tl.arange(0, 4)) * (tl.extra.cuda.num_warps() // 2))


scaled_by_heuristic = triton.heuristics({"BLOCK": lambda arguments: 16 // arguments["num_warps"]})(double)


@pytest.mark.parametrize("kernel", [scaled_by_argument, scaled_by_builtin, scaled_by_heuristic])
def test_configurations_differ_if_the_kernel_reads_their_warps(kernel):
    def compared(*warps):
        configurations = [triton.Config({}, num_warps=count, num_stages=k + 1) for k, count in enumerate(warps)]
        return outcome(lambda x: 2 * x, launching(triton.autotune(configurations, [])(kernel), (1,)), torch.randn(4))[0]

    assert (compared(4, 4), compared(4, 8)) == ("equivalent", "different")


@pytest.mark.parametrize(("warps", "verdict"), [(64, "equivalent"), (6, "different")])
def test_an_autotuner_forgives_only_a_lack_of_resources(warps, verdict):
    kernel = triton.autotune([triton.Config({"BLOCK": 4}, num_warps=count) for count in (4, warps)], [])(double)
    assert outcome(lambda x: 2 * x, launching(kernel, (1,)), torch.randn(4))[0] == verdict


@pytest.mark.parametrize("sizes", [(2, 8), (8, 2)])
@pytest.mark.parametrize(("resets", "verdict"), [(["Y"], "equivalent"), ([], "different")])
def test_timing_leaves_the_partial_sums_of_another_configuration(sizes, resets, verdict):
    @triton.autotune([triton.Config({"BLOCK": size}) for size in sizes], [], reset_to_zero=resets)
    @triton.jit
    def kernel(X, Y, BLOCK: tl.constexpr):
        tl.store(Y + tl.program_id(0), tl.sum(tl.load(X + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))))

    def production(x):
        partials = x.new_zeros(4)
        kernel[lambda meta: (8 // meta["BLOCK"],)](x, partials)
        return partials.sum()

    assert outcome(torch.sum, production, torch.randn(8))[0] == verdict


@triton.jit
def tripled(X, Y, BLOCK: tl.constexpr):
    tl.store(Y + tl.arange(0, BLOCK), tl.load(X + tl.arange(0, BLOCK)) * 3)


def test_a_compiled_kernel_needs_all_arguments_but_its_last_constants():
    def launched_with(count):
        def production(x):
            arguments = x, torch.empty_like(x), 256
            tripled.warmup(*arguments, grid=(1,))[(1, 1, 1)](*arguments[:count])
            return arguments[1]

        return structeq.compare(lambda x: x * 3, production, [torch.randn(256)])

    assert launched_with(3).passed
    if not triton.__version__.startswith("3.6"):
        assert launched_with(2).passed
    with pytest.raises(structeq.StructeqError, match="takes 3 arguments, not 1"):
        launched_with(1)
