"""Lifting Triton kernels: against Triton's interpreter, and the verdicts that only kernels have."""

import os
import subprocess
import sys
import uuid

import pytest
import torch

import structeq
from benchmarks.pairs import CASES
from structeq.gpu.jitted import kernels_interpreted

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.language.extra import libdevice  # noqa: E402

from tests import sample_kernels as kernels  # noqa: E402


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    """By Triton alone, with nothing of ours in the process."""
    path = tmp_path_factory.mktemp("interpreter") / "results.pt"
    subprocess.run([sys.executable, kernels.__file__, path], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
    return torch.load(path)


def test_lifted_kernels_compute_what_the_interpreter_does(interpreted):
    for name, (function, _) in kernels.LAUNCHERS.items():
        if name == "block_pointers" and isinstance(interpreted[name], str):
            continue  # this release of Triton has none
        if "only 0-dimensional arrays" in str(interpreted[name]):
            continue  # Triton 3.6's interpreter cannot run a loop under this NumPy
        inputs = kernels.inputs_of(name)
        lifted = structeq.capture(function, inputs)(*inputs)["output"]
        with kernels_interpreted():
            replayed = function(*inputs)
        for own in (lifted, replayed):
            torch.testing.assert_close(own, interpreted[name], rtol=1e-4, atol=1e-4, msg=lambda text, n=name: n + text)


@triton.jit
def double(X, Y, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(Y + at, 2 * tl.load(X + at, mask=at < n), mask=at < n)


def launching(kernel, programs=None, **keywords):
    def production(x):
        y = torch.empty_like(x)
        kernel[programs or (lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),))](x, y, x.numel(), **keywords)
        return y

    return production


def against_doubling(production, shape=(10,), requires_grad=False):
    return structeq.compare(lambda x: 2 * x, production, [torch.randn(shape, requires_grad=requires_grad)])


def test_reading_out_of_bounds_is_a_difference_although_the_values_are_right():
    @triton.jit
    def kernel(X, Y, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(Y + at, 2 * tl.load(X + at), mask=at < n)

    report = against_doubling(launching(kernel, BLOCK=4))
    (cause,) = report.to_dict()["divergences"]
    assert report.verdict == "different" and "program 2 reads X at offset 11" in cause["problem"]
    assert "tl.load(X + at)" in cause["production"]["source"]


def test_offsets_that_wrap_in_32_bits():
    def rows_of(widen):
        @triton.jit
        def kernel(X, Y, n, BLOCK: tl.constexpr, WIDEN: tl.constexpr):
            row = tl.program_id(0)
            if WIDEN:
                row = row.to(tl.int64)
            at = row * BLOCK + tl.arange(0, BLOCK)
            tl.store(Y + at, 2 * tl.load(X + at))

        production = launching(kernel, BLOCK=1 << 15, WIDEN=widen)
        return structeq.compare(lambda x: 2 * x, production, [torch.empty((1 << 16) + 1, 1 << 15, device="meta")])

    assert rows_of(True).verdict == "equivalent"
    report = rows_of(False)
    assert report.verdict == "different" and "32 bits" in str(report)


def test_two_programs_writing_one_place():
    @triton.jit
    def kernel(X, Y, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * (BLOCK - 1) + tl.arange(0, BLOCK)
        tl.store(Y + at, tl.where(tl.arange(0, BLOCK) == 0, 0.0, 2 * tl.load(X + at)))

    report = against_doubling(launching(kernel, (3,), BLOCK=4))
    assert report.verdict == "different" and "a race" in str(report) and "offset 3" in str(report)


def test_output_left_unwritten():
    report = against_doubling(launching(double, (2,), BLOCK=4))
    assert report.verdict == "different" and "never written" in str(report)


def test_a_masked_lane_without_other_reaches_a_sum():
    @triton.jit
    def kernel(X, Y, n, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(Y + at, tl.sum(tl.load(X + at, mask=at < n)), mask=at < n)

    report = structeq.compare(lambda x: x.sum().expand(10), launching(kernel, BLOCK=16), [torch.randn(10)])
    assert report.verdict == "equivalent" and "masked lanes read as zero" in " ".join(report.to_dict()["assumptions"])
    shifted = structeq.compare(lambda x: x.sum().expand(10) + 1, launching(kernel, BLOCK=16), [torch.randn(10)])
    assert shifted.verdict == "different"
    assert "masked lanes" not in str(against_doubling(launching(double, BLOCK=4)))


@pytest.mark.parametrize(("prepare", "verdict"), [(torch.Tensor.contiguous, "equivalent"), (lambda t: t, "different")])
def test_output_gradients_need_not_be_contiguous(prepare, verdict):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return launching(double, BLOCK=4)(x)

        @staticmethod
        def backward(ctx, dy):
            return launching(double, BLOCK=4)(prepare(dy))

    report = against_doubling(Double.apply, (3, 5), requires_grad=True)
    assert report.verdict == verdict
    assert verdict == "equivalent" or "arrive expanded" in str(report)


def test_every_autotune_configuration_is_checked():
    @triton.jit
    def kernel(X, Y, n, BLOCK: tl.constexpr, FACTOR: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(Y + at, FACTOR * tl.load(X + at, mask=at < n), mask=at < n)

    def tuned(*factors):
        configs = [triton.Config({"BLOCK": 2 << k, "FACTOR": factor}) for k, factor in enumerate(factors)]
        return against_doubling(launching(triton.autotune(configs, key=["n"])(kernel)))

    assert tuned(2, 2, 2).verdict == "equivalent"
    report = tuned(2, 2, 3)
    assert report.verdict == "different" and "'BLOCK': 8" in str(report)
    assert tuned(*[2] * 13, 3).verdict == "different"


def test_heuristics():
    kernel = triton.heuristics({"BLOCK": lambda arguments: triton.next_power_of_2(arguments["n"])})(double)
    assert against_doubling(launching(kernel)).verdict == "equivalent"


@pytest.mark.parametrize(("programs", "verdict"), [(3, "equivalent"), (2, "different")])
def test_triton_op_and_wrap_triton(programs, verdict):
    def wrapped(x: torch.Tensor) -> torch.Tensor:
        return launching(torch.library.wrap_triton(double), (programs,), BLOCK=4)(x)

    op = torch.library.triton_op(f"lib_{uuid.uuid4().hex}::double", wrapped, mutates_args=())
    op.register_autograd(lambda ctx, dy: op(dy.contiguous()))
    assert against_doubling(wrapped).verdict == verdict
    assert against_doubling(op, requires_grad=True).verdict == verdict


def test_libdevice():
    @triton.jit
    def kernel(X, Y, n, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        x = tl.load(X + at)
        tl.store(Y + at, libdevice.tanh(x) * libdevice.rsqrt(x * x + 1) + libdevice.log1p(libdevice.exp(x)))

    def reference(x):
        return x.tanh() / (x * x + 1).sqrt() + x.exp().log1p()

    assert structeq.compare(reference, launching(kernel, BLOCK=8), [torch.randn(8)]).verdict == "equivalent"


def test_tf32_is_a_numerics_entry():
    report = structeq.compare(torch.mm, kernels.grouped_product, kernels.inputs_of("grouped_product"))
    (entry,) = report.to_dict()["numerics"]
    assert report.verdict == "equivalent" and "TF32" in entry["problem"] and "tl.dot" in entry["production"]["source"]


@triton.jit
def locking(X, Y, n, BLOCK: tl.constexpr):
    while tl.atomic_cas(Y.to(tl.pointer_type(tl.int32)), 0, 1) == 1:
        pass
    tl.store(Y + tl.arange(0, BLOCK), 2 * tl.load(X + tl.arange(0, BLOCK)))


@triton.jit
def assembling(X, Y, n, BLOCK: tl.constexpr):
    x = tl.load(X + tl.arange(0, BLOCK))
    y = tl.inline_asm_elementwise("add.sat.f32 $0, $1, $1;", "=r,r", [x], tl.float32, is_pure=True, pack=1)
    tl.store(Y + tl.arange(0, BLOCK), y)


@triton.jit
def looping(X, Y, n, BLOCK: tl.constexpr):
    left = tl.load(X)
    while left > 1:
        left /= 2
    tl.store(Y + tl.arange(0, BLOCK), 2 * tl.load(X + tl.arange(0, BLOCK)) + 0 * left)


@pytest.mark.parametrize(("kernel", "words"), [(locking, "lock"), (assembling, "assembly"), (looping, "of a loop")])
def test_what_cannot_be_lifted_is_named_with_the_registration_to_write(kernel, words):
    report = against_doubling(launching(kernel, BLOCK=8), (8,))
    assert report.verdict == "unknown"
    assert words in report.to_dict()["obstacles"][0]["reason"].partition(":")[2]
    assert f"@structeq.reference_for({kernel.__name__})" in str(report)


def test_a_registered_reference_replaces_the_kernel_and_is_listed():
    kernel = triton.jit(assembling.fn)
    structeq.reference_for(kernel)(lambda x, y, n: y.copy_(x + x))
    report = against_doubling(launching(kernel, BLOCK=8), (8,))
    assert report.verdict == "equivalent" and "assembling" in " ".join(report.to_dict()["assumptions"])


@triton.jit
def mapping(X, Y, FUNCTION: tl.constexpr):
    tl.store(Y + tl.arange(0, 4), FUNCTION(tl.load(X + tl.arange(0, 4))))


@triton.jit
def zero_for_255(x):
    return tl.where(x == 255, 0.0, x.to(tl.float32))


@triton.jit
def as_signed(x):
    return x.to(tl.int8).to(tl.float32)


@triton.jit
def sum_of_bits(x):
    return ((x > 0) + (x > 1)).to(tl.float32)


@triton.jit
def leaky(x):
    return tl.where(x >= 0, x, 0.044715 * x)


@triton.jit
def tripled_in_a_loop(x):
    total, count = x, 1
    while count < 3:
        total, count = total + x, count + 1
    return total


@triton.jit
def centred(x):
    return x - tl.sum(tl.reshape(x, (2, 2))) / 4


@pytest.mark.parametrize(
    ("function", "dtype", "right", "wrong"),
    [
        (zero_for_255, torch.uint8, lambda x: torch.where(x == 255, 0.0, x.float()), lambda x: x.float()),
        (as_signed, torch.uint8, lambda x: x.to(torch.int8).float(), lambda x: x.float()),
        (sum_of_bits, torch.float32, lambda x: ((x > 0) ^ (x > 1)).float(), lambda x: ((x > 0) + (x > 1)).float()),
        (leaky, torch.half, lambda x: x.where(x >= 0, 0.044715 * x).float(), lambda x: x.where(x >= 0, x / 20).float()),
        (tripled_in_a_loop, torch.float32, lambda x: 3 * x, lambda x: 2 * x),
        (centred, torch.float32, lambda x: x - x.mean(), lambda x: x - x.sum()),
    ],
)
def test_what_the_ir_leaves_unsaid(function, dtype, right, wrong):
    def production(x):
        y = torch.empty(4)
        mapping[(1,)](x, y, function)
        return y

    inputs = [torch.tensor([255, 200, 3, 0], dtype=dtype)]
    assert structeq.compare(right, production, inputs).verdict == "equivalent"
    assert structeq.compare(wrong, production, inputs).verdict == "different"


def test_a_constexpr_that_depends_on_data_is_not_guessed():
    report = structeq.compare(
        lambda x, n: 2 * x, lambda x, n: launching(double, (1,), BLOCK=n.item())(x), [torch.ones(1), torch.tensor(1)]
    )
    assert report.verdict == "unknown" and "constexpr BLOCK" in str(report)


@triton.jit
def summing(X, Y, BLOCK: tl.constexpr):
    tl.atomic_add(Y, tl.sum(tl.load(X + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))))


@pytest.mark.parametrize(("resets", "verdict"), [(["Y"], "equivalent"), ([], "different")])
def test_the_autotuners_timing_runs_count(resets, verdict):
    kernel = triton.autotune([triton.Config({"BLOCK": size}) for size in (2, 4)], [], reset_to_zero=resets)(summing)

    def production(x):
        total = torch.zeros(())
        kernel[lambda meta: (8 // meta["BLOCK"],)](x, total)
        return total

    assert structeq.compare(torch.sum, production, [torch.randn(8)]).verdict == verdict


def test_autotuners_choose_independently():
    @triton.jit
    def scaled(X, Y, n, BLOCK: tl.constexpr, FACTOR: tl.constexpr):
        tl.store(Y + tl.arange(0, BLOCK), FACTOR * tl.load(X + tl.arange(0, BLOCK)))

    def tuned(*factors):
        return launching(triton.autotune([triton.Config({"BLOCK": 8, "FACTOR": k}) for k in factors], [])(scaled))

    first, second = tuned(1, 2), tuned(2, 1)
    assert against_doubling(lambda x: second(first(x)), (8,)).verdict == "different"


def test_the_configuration_of_an_autotuned_reference_is_an_assumption():
    kernel = triton.autotune([triton.Config({"BLOCK": size}) for size in (4, 8)], [])(double)
    report = structeq.compare(launching(kernel), lambda x: 2 * x, [torch.randn(8)])
    assert report.verdict == "equivalent" and "the reference's double" in " ".join(report.to_dict()["assumptions"])


@triton.jit
def truncated(x):
    return x.to(tl.float8e5, fp_downcast_rounding="rtz").to(tl.float32)


@triton.jit
def scaled_erfc(x):
    return libdevice.erfcx(x.to(tl.float64))


@pytest.mark.parametrize(
    ("function", "lookalike"), [(truncated, lambda x: x.to(torch.float8_e5m2).float()), (scaled_erfc, torch.erfc)]
)
def test_an_op_is_not_taken_for_its_lookalike(function, lookalike):
    def production(x):
        y = torch.empty(4)
        mapping[(1,)](x, y, function)
        return y

    assert structeq.compare(lookalike, production, [torch.randn(4)]).verdict == "unknown"


@pytest.mark.parametrize("rows", [8191, 8192])
def test_a_long_sum_whose_last_program_takes_fewer_rows(rows):
    case = CASES / "triton" / "rmsnorm_partials"
    report = structeq.compare_files(case / "ref.py", case / "prod.py", overrides={"ROWS": rows, "D": 4096})
    assert report.verdict == "equivalent", report


@triton.jit
def doubling_tiles(X, n, STEP: tl.constexpr):
    rows = tl.program_id(0) * 64 + tl.arange(0, 64)[:, None]
    columns = tl.program_id(1) * STEP + tl.arange(0, 64)[None, :]
    at, mask = X + rows * n + columns, (rows < n) & (columns < n)
    tl.store(at, tl.load(at, mask) * 2, mask)


@pytest.mark.parametrize(("n", "step", "verdict"), [(9001, 64, "equivalent"), (100, 63, "different")])
def test_tiles_are_kept_apart_without_enumerating_them(n, step, verdict):
    def production(x):
        y = x.clone()
        doubling_tiles[(triton.cdiv(n, 64), triton.cdiv(n, step))](y, n, step)
        return y

    report = structeq.compare(lambda x: x * 2, production, lambda: [torch.randn(n, n)])
    assert report.verdict == verdict and (verdict == "equivalent" or "a race" in str(report)), report


def test_questions_for_the_driver_get_listed_answers():
    """As the softmax of Triton's tutorial sizes its grid."""

    def production(x):
        driver, y = triton.runtime.driver.active, torch.empty_like(x)
        properties = driver.utils.get_device_properties(driver.get_active_torch_device().index)
        compiled = double.warmup(x, y, 10, BLOCK=4, grid=(1,))
        compiled._init_handles()
        compiled[(min(properties["max_num_regs"] // compiled.n_regs, 3), 1, 1)](x, y, 10, 4)
        return y

    report = against_doubling(production)
    assert report.verdict == "equivalent" and "32 registers" in str(report) and "H100" in str(report)


@pytest.mark.parametrize(("dtype", "n", "words"), [(torch.float16, 10, "fp16"), (torch.float32, 1, "that is 1")])
def test_a_compiled_kernel_must_get_what_it_was_compiled_for(dtype, n, words):
    def production(x):
        y = torch.empty_like(x)
        double.warmup(dtype, dtype, n, BLOCK=4, grid=(1,))[(3, 1, 1)](x, y, 10, 4)
        return y

    report = against_doubling(production)
    assert report.verdict == "unknown" and words in str(report)


@triton.jit
def difference(left, right):
    return left - right


@triton.jit
def positive_total(left, right):
    return tl.maximum(left + right, 0.0)


@triton.jit
def halfway(left, right):
    return (left + right) * 0.5


@triton.jit
def farther(left, right):
    return tl.where(tl.abs(left) >= tl.abs(right), left, right)


@pytest.mark.parametrize(
    ("combine", "dtype", "law"),
    [
        (difference, torch.float32, "associative"),
        (positive_total, torch.float32, "associative"),
        (halfway, torch.bfloat16, "associative"),
        (farther, torch.float32, "commutative"),
    ],
    ids=["anywhere", "below zero", "in 16 bits", "at ties"],
)
def test_a_combining_function_that_depends_on_the_order_is_refused(combine, dtype, law):
    @triton.jit
    def folding(X, Y):
        tl.store(Y, tl.reduce(tl.load(X + tl.arange(0, 4)), 0, combine))

    def production(x):
        y = x.new_empty(())
        folding[(1,)](x, y)
        return y

    report = structeq.compare(lambda x: x[0], production, [torch.randn(4, dtype=dtype)])
    assert report.verdict == "unknown" and f"not {law}" in str(report)


def test_an_atomic_maximum_races_with_a_store_but_not_with_itself():
    @triton.jit
    def kernel(X, Y, n, STORES: tl.constexpr):
        at = tl.program_id(0) * 4 + tl.arange(0, 4)
        if STORES and tl.program_id(0) == 0:
            tl.store(Y, -float("inf"))
        tl.atomic_max(Y, tl.max(tl.load(X + at, mask=at < n, other=-float("inf"))))

    def compared(stores):
        def production(x):
            y = torch.full((), -torch.inf)
            kernel[(3,)](x, y, 10, stores)
            return y

        return structeq.compare(lambda x: x.max(), production, [torch.randn(10)])

    assert compared(stores=False).verdict == "equivalent"
    assert "a race" in str(compared(stores=True))


def test_a_loaded_index_whose_offset_may_wrap():
    def looking_up(table, ids):
        y = table.new_empty(2, 1 << 10)
        kernels._lookup[(2,)](table, ids, y, torch.zeros_like(table), BLOCK=1 << 10)
        return y

    table = torch.empty((1 << 21) + 1, 1 << 10, device="meta")
    report = structeq.compare(lambda table, ids: table[ids], looking_up, [table, torch.zeros(2, dtype=torch.int32)])
    assert report.verdict == "unknown" and "may wrap" in str(report)


def test_hints_and_missing_barriers_are_assumptions():
    @triton.jit
    def kernel(X, Y, n, BLOCK: tl.constexpr):
        at = tl.multiple_of(tl.program_id(0) * BLOCK, BLOCK) + tl.arange(0, BLOCK)
        tl.store(Y + at, tl.load(X + at))
        mirrored = BLOCK - 1 - at
        tl.store(Y + mirrored, 2 * tl.load(Y + mirrored))

    report = against_doubling(launching(kernel, BLOCK=8), (8,))
    assumptions = " ".join(report.to_dict()["assumptions"])
    assert report.verdict == "equivalent" and "the hint" in assumptions and "tl.debug_barrier" in assumptions


def test_more_lanes_than_can_be_enumerated():
    @triton.jit
    def kernel(X, BIAS, Y, n, channels, area, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(Y + at, tl.load(X + at, mask=at < n) + tl.load(BIAS + at // area % channels, mask=at < n), mask=at < n)

    def production(x, bias):
        y = torch.empty_like(x)
        kernel[(triton.cdiv(x.numel(), 1024),)](x, bias, y, x.numel(), *x.shape[1:], BLOCK=1024)
        return y

    def compared(area):
        inputs = [torch.empty(shape, device="meta") for shape in ((64, 64, area), 64)]
        return structeq.compare(lambda x, bias: x + bias[:, None], production, inputs)

    assert compared(1 << 16).verdict == "equivalent"
    assert compared(126 * 251).verdict == "equivalent"
    ragged = structeq.compare(lambda x: 2 * x, launching(double, BLOCK=1024), [torch.empty(10**8 + 1, device="meta")])
    assert ragged.verdict == "equivalent"
