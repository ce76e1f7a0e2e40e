"""Locks, addresses, descriptors, bits and subclasses: each is proved where it is right, and not in a near miss."""

import itertools

import pytest
import torch

import structeq
from tests.oracles import unchecked

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402
from triton.tools.tensor_descriptor import TensorDescriptor  # noqa: E402

from tests import sample_kernels  # noqa: E402


def assumed(report):
    return " ".join(report.to_dict()["assumptions"])


# Locks.


@triton.jit
def locked_sum(X, SUMS, LOCKS, SLIP: tl.constexpr):
    row, at = tl.program_id(0), tl.arange(0, 8)
    term, lock = tl.load(X + row * 8 + at), LOCKS
    if SLIP == "two locks":
        lock += row % 2
    if SLIP == "loads before the lock":
        old = tl.load(SUMS + at)
    while tl.atomic_cas(lock, 0, 1, sem="relaxed" if SLIP == "relaxed" else "acq_rel") == 1:
        pass
    if SLIP != "loads before the lock":
        old = tl.load(SUMS + at)
    if SLIP == "decays":
        old *= 0.5
    if SLIP == "releases early":
        tl.atomic_xchg(lock, 0)
    tl.store(SUMS + at, old + term)
    if SLIP == "stores twice":
        tl.store(SUMS + at, old + 0 * term)
    if SLIP != "no barrier":
        tl.debug_barrier()
    if SLIP != "never releases" and SLIP != "releases early":
        tl.atomic_xchg(lock, 0)


def summed_under_a_lock(slip, new_locks=torch.zeros):
    def production(x):
        sums = x.new_zeros(8)
        locked_sum[(len(x),)](x, sums, new_locks(2, dtype=torch.int32), slip)
        return sums

    return unchecked(lambda x: x.sum(0), production, [torch.randn(300, 8)])


def test_a_sum_under_a_lock():
    report = summed_under_a_lock("")
    assert report.verdict == "equivalent" and "no barrier" not in assumed(report)
    assert "no barrier" in assumed(summed_under_a_lock("no barrier"))


@pytest.mark.parametrize(
    "slip",
    ["two locks", "loads before the lock", "relaxed", "decays", "stores twice", "releases early", "never releases"],
)
def test_a_lock_that_does_not_guard_a_sum(slip):
    assert summed_under_a_lock(slip).verdict != "equivalent"


@pytest.mark.parametrize("new_locks", [torch.ones, torch.empty])
def test_a_lock_must_start_out_free(new_locks):
    report = summed_under_a_lock("", new_locks)
    assert report.verdict != "equivalent" and "not known to be a free lock" in str(report)


@pytest.mark.parametrize(("count", "is_proved"), [(0, True), (1, False)])
def test_the_first_holder_stores_and_later_ones_add(count, is_proved):
    def production(x):
        sums, locks = x.new_empty(3, 8), torch.tensor([0, 0, 0, 0, count, 0], dtype=torch.int32)
        sample_kernels._partial_sums[(len(x),)](x, sums, locks, GROUPS=3, BLOCK=8)
        return sums

    report = unchecked(lambda x: x.view(-1, 3, 8).sum(0), production, [torch.randn(600, 8)])
    assert (report.verdict == "equivalent") == is_proved


# Addresses.


def stacked_through(addresses):
    def production(x, z):
        y = x.new_empty(2, 8)
        sample_kernels._through_addresses[(2,)](torch.tensor(addresses(x, z)), y, BLOCK=8)
        return y

    return unchecked(lambda x, z: torch.stack([x[1], z]), production, [torch.randn(2, 8), torch.randn(8)])


@pytest.mark.parametrize(
    ("addresses", "verdict", "words"),
    [
        (lambda x, z: [x.data_ptr() + 32, z.data_ptr()], "equivalent", "used only as a pointer"),
        (lambda x, z: [x.data_ptr() + 8, z.data_ptr()], "different", ""),
        (lambda x, z: [x.data_ptr() + 36, z.data_ptr()], "different", "outside its 16 elements"),
        (lambda x, z: [x.data_ptr() + 30, z.data_ptr()], "unknown", "not aligned"),
        (lambda x, z: [x[1].data_ptr(), z.clone().data_ptr()], "unknown", "may have been freed"),
    ],
)
def test_a_table_of_addresses(addresses, verdict, words):
    report = stacked_through(addresses)
    assert report.verdict == verdict and words in str(report)


@pytest.mark.parametrize(("start", "verdict"), [(4, "equivalent"), (1, "different")])
def test_a_branch_on_alignment_follows_the_offset(start, verdict):
    def production(x):
        part = x[start:]
        return part * (2 if part.data_ptr() % 16 == 0 else 3)

    report = structeq.compare(lambda x: x[start:] * 2, production, [torch.randn(16)])
    assert report.verdict == verdict and (verdict == "different" or "aligned as CUDA" in assumed(report))


def test_an_address_is_no_number():
    with pytest.raises(structeq.StructeqError, match="depends on the allocator"):
        structeq.capture(lambda x: x * (x.data_ptr() % 3), [torch.randn(4)])


# Descriptors, tables and bits.


@pytest.mark.parametrize(("padding", "verdict"), [("zero", "equivalent"), ("nan", "different")])
def test_a_host_descriptor_pads_loads_and_clips_stores(padding, verdict):
    def production(x):
        y = torch.empty_like(x)
        source = TensorDescriptor.from_tensor(x, [64, 64], padding=padding)
        sample_kernels._shift_tiles[(3, 4)](source, TensorDescriptor.from_tensor(y, [64, 64]), TILE=64)
        return y

    def reference(x):
        return torch.nn.functional.pad(x[1:, 4:], (0, 4, 0, 1)) + 1

    report = structeq.compare(reference, production, [torch.randn(130, 200)])
    assert report.verdict == verdict and "offsets that TMA takes" in assumed(report)


@pytest.mark.parametrize(("ends", "verdict"), [([0, 2, 9, 12], "equivalent"), ([0, 2, 8, 12], "different")])
def test_loop_bounds_from_a_constant_table(ends, verdict):
    def production(x):
        y = x.new_empty(3)
        sample_kernels._segment_sums[(3,)](x, torch.tensor(ends, dtype=torch.int32), y)
        return y

    def reference(x):
        return torch.stack([part.sum() for part in x.split([2, 7, 3])])

    assert unchecked(reference, production, [torch.randn(12)]).verdict == verdict


@pytest.mark.parametrize(("axis", "verdict"), [(0, "equivalent"), (1, "different")])
def test_flips_and_sorts(axis, verdict):
    def reference(x):
        return x.flip(axis) + 2 * x.flip(1) + 3 * x.sort().values + 5 * x.sort(descending=True).values

    assert unchecked(reference, sample_kernels.permutations, [torch.randn(4, 128)]).verdict == verdict


@triton.jit
def mask_bits(X, Y, MASK: tl.constexpr):
    at = tl.arange(0, 256)
    tl.store(Y + at, (tl.load(X + at).to(tl.int32, bitcast=True) & MASK).to(tl.float32, bitcast=True))


@pytest.mark.parametrize(("mask", "verdict"), [(0x7F800000, "equivalent"), (0x7FC00000, "different")])
def test_a_bitcast_is_a_view(mask, verdict):
    def production(x):
        y = torch.empty_like(x)
        mask_bits[(1,)](x, y, mask)
        return y

    def reference(x):
        return (x.view(torch.int32) & 0x7F800000).view(torch.float32)

    assert unchecked(reference, production, [torch.randn(256)]).verdict == verdict


def test_rounding_before_a_bitcast_does_not_pass_unnoticed():
    def through(dtype):
        return lambda x: x.to(dtype).float().view(torch.int32) & 0xFFFF

    report = structeq.compare(through(torch.float32), through(torch.bfloat16), [torch.randn(256)])
    assert report.verdict != "equivalent" or report.to_dict()["numerics"]


def test_a_combining_function_on_more_lanes_than_are_taken_in_turn():
    def lifted(a, x):
        y = torch.empty_like(x)
        sample_kernels._combining[(1,)](a, x, y, BLOCK=2048)
        return y

    def scanned(gates, terms):
        return torch.stack(list(itertools.accumulate(zip(gates, terms), lambda h, s: h * s[0] + s[1], initial=0))[1:])

    a, x = torch.rand(2048), torch.randn(2048)
    expected = scanned(a, x) + 2 * scanned(a.flip(0), x.flip(0)).flip(0) + x.var(correction=0)
    actual = structeq.capture(lifted, [a, x])(a, x)["output"] - a[torch.arange(2048) * 3 % 2048]
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@triton.jit
def first_greatest_or_nan(value, index, other, other_index):
    is_nan, other_is_nan = value != value, other != other
    wins = (value > other) | (is_nan & (not other_is_nan)) | ((value == other) & (index < other_index))
    return tl.where(wins, value, other), tl.where(wins, index, other_index)


@pytest.mark.parametrize(("reference", "verdict"), [(torch.argmax, "equivalent"), (torch.argmin, "different")])
def test_an_argmax_with_a_combining_function_of_its_own(reference, verdict):
    @triton.jit
    def kernel(X, Y):
        at = tl.arange(0, 512)
        tl.store(Y, tl.reduce((tl.load(X + at), at), 0, first_greatest_or_nan)[1])

    def production(x):
        y = x.new_empty((), dtype=torch.int64)
        kernel[(1,)](x, y)
        return y

    assert unchecked(lambda x: reference(x), production, [torch.randn(512)]).verdict == verdict


@triton.jit
def assemble(X, Y, TEXT: tl.constexpr):
    at = tl.arange(0, 256)
    tl.store(Y + at, tl.inline_asm_elementwise(TEXT, "=r,r", [tl.load(X + at)], tl.float32, is_pure=True, pack=1))


LEAKY_EXPONENTIAL = """{
    .reg .pred p; .reg .f32 t;
    setp.gt.f32 p, $1, 1.;
    mul.f32 t, $1, 0f3F000000;  // a half
    @p mov.f32 $0, t;
    @!p ex2.approx.ftz.f32 $0, $1;
    @!p fma.rn.f32 $0, $0, t, -2.0;
}"""


@pytest.mark.parametrize(
    ("old", "new", "verdict"),
    [
        ("", "", "equivalent"),
        ("@p mov.f32 $0, t;", "selp.f32 $0, t, $1, p;", "equivalent"),
        ("@!p fma", "fma", "different"),
        ("@!p fma", "setp.gt.f32 p, $1, 0.; @!p fma", "different"),
        ("@p mov.f32 $0, t;", "", "unknown"),
        ("mul.f32 t,", "mul.f32 $1,", "unknown"),
        ("t, -2.0", "t", "unknown"),
        ("mul.f32", "mul.sat.f32", "unknown"),
    ],
)
def test_inline_assembly(old, new, verdict):
    def production(x):
        y = torch.empty_like(x)
        assemble[(1,)](x, y, LEAKY_EXPONENTIAL.replace(old, new))
        return y

    def reference(x):
        return torch.where(x > 1, x / 2, x.exp2() * x / 2 - 2)

    assert structeq.compare(reference, production, [torch.randn(256)]).verdict == verdict


# Subclasses.


@triton.jit
def scale(X, Y, FACTOR: tl.constexpr):
    at = tl.arange(0, 16)
    tl.store(Y + at, FACTOR * tl.load(X + at))


class TakingTheFirst(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        return self.fn.run(*args, **kwargs, **self.configs[0].all_kwargs())


class TimingByItself(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        best = self.configs[0]
        if len(self.configs) > 1:
            best = min(self.configs, key=lambda own: self._bench(*args, config=own, **kwargs))
        return self.fn.run(*args, **kwargs, **best.all_kwargs())


class Delegating(triton.runtime.Autotuner):
    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs)


class TimingWithoutHooks(triton.runtime.Autotuner):
    def _bench(self, *args, config, **kwargs):
        return self.do_bench(lambda: self.fn.run(*args, **kwargs, **config.all_kwargs()), quantiles=[0.5])


@pytest.mark.parametrize(
    ("tuner", "factors", "verdict"),
    [
        *((tuner, (2, 2.0), "equivalent") for tuner in (TimingByItself, Delegating)),
        *((tuner, (2, 3), "different") for tuner in (TimingByItself, Delegating)),
        (TakingTheFirst, (2, 3), "equivalent"),
        (TakingTheFirst, (3, 2), "different"),
        (TimingWithoutHooks, (2, 2.0), "different"),
    ],
)
def test_a_subclass_of_the_autotuner(tuner, factors, verdict):
    kernel = tuner(scale, scale.arg_names, [triton.Config({"FACTOR": f}) for f in factors], [], None, ["X"])

    def production(x):
        y = x.clone()
        kernel[(1,)](y, y)
        return y

    assert structeq.compare(lambda x: 2 * x, production, [torch.randn(16)]).verdict == verdict


@pytest.mark.parametrize(("key", "is_proved"), [(["n"], True), ([], False)])
def test_a_choice_holds_for_every_launch_with_its_key(key, is_proved):
    def covering(configurations, arguments, **keywords):
        return [own for own in configurations if own.kwargs["BLOCK"] >= arguments["n"]]

    configurations = [triton.Config({"BLOCK": size}) for size in (8, 32)]

    @triton.autotune(configurations, key, prune_configs_by={"early_config_prune": covering})
    @triton.jit
    def copy(X, Y, n, BLOCK: tl.constexpr):
        at = tl.arange(0, BLOCK)
        tl.store(Y + at, tl.load(X + at, at < n), at < n)

    def production(x):
        y = torch.zeros_like(x)
        copy[(1,)](x, y, 8)
        copy[(1,)](x[8:], y[8:], 32)
        return y

    assert (unchecked(lambda x: x.clone(), production, [torch.randn(40)]).verdict == "equivalent") == is_proved


@pytest.mark.parametrize(("has_a_hook", "is_proved"), [(True, True), (False, False)])
def test_any_configuration_may_win_after_the_timing_runs(has_a_hook, is_proved):
    def clear(arguments):
        arguments["Y"].zero_()

    @triton.autotune(
        [triton.Config({"N": 1}, pre_hook=clear), triton.Config({"N": 2}, pre_hook=clear if has_a_hook else None)], []
    )
    @triton.jit
    def add(X, Y, N: tl.constexpr):
        tl.atomic_add(Y + tl.arange(0, 16), tl.load(X + tl.arange(0, 16)))

    def production(x):
        y = torch.zeros_like(x)
        add[(1,)](x, y)
        return y

    report = unchecked(lambda x: x.clone(), production, [torch.randn(16)])
    assert (report.verdict == "equivalent") == is_proved and "a kernel gets is on the GPU" in assumed(report)


@pytest.mark.parametrize(("factor", "verdict"), [(2, "equivalent"), (3, "different")])
def test_a_subclass_of_a_jitted_function(factor, verdict):
    class WithAFactor(triton.JITFunction):
        def run(self, *args, **kwargs):
            return super().run(*args, **kwargs, FACTOR=factor)

    kernel = WithAFactor(scale.fn)

    def production(x):
        y = torch.empty_like(x)
        kernel[(1,)](x, y)
        return y

    assert structeq.compare(lambda x: 2 * x, production, [torch.randn(16)]).verdict == verdict


@pytest.mark.parametrize(("stretch", "verdict"), [(1, "equivalent"), (2, "different")])
def test_a_configurations_hook_sizes_the_descriptors(stretch, verdict):
    def size_blocks(arguments):
        arguments["source"].block_shape = arguments["target"].block_shape = [arguments["TILE"]] * 2

    configurations = [triton.Config({"TILE": tile}, pre_hook=size_blocks) for tile in (8, 16)]
    kernel = triton.autotune(configurations, key=[])(sample_kernels._shift_tiles)

    def production(x):
        y = torch.zeros_like(x)
        descriptors = [TensorDescriptor.from_tensor(tensor, [1, 4]) for tensor in (x, y)]
        kernel[lambda meta: [triton.cdiv(32, meta["TILE"] * (stretch if meta["TILE"] == 16 else 1))] * 2](*descriptors)
        return y

    def reference(x):
        return torch.nn.functional.pad(x[1:, 4:], (0, 4, 0, 1)) + 1

    assert structeq.compare(reference, production, [torch.randn(32, 32)]).verdict == verdict


def test_a_kernel_on_the_pretended_gpu_is_replayed_for_that_target_and_makes_no_host_tensor():
    @triton.jit
    def kernel(X, Y):
        at = tl.arange(0, 16)
        tl.store(Y + at, tl.where(at < 99, tl.load(X + at) * (2.0 if tl.target_info.is_cuda() else 3.0), 0.0) + at)

    def production(x):
        y = torch.empty(16, device="cuda")
        kernel[(1,)](x, y)
        return y

    report = structeq.compare(lambda x: 2 * x + torch.arange(16, device="cuda"), production, [torch.randn(16)])
    assert report.verdict == "equivalent" and "on the CPU" not in assumed(report)


@pytest.mark.parametrize(("factor", "verdict"), [(2, "equivalent"), (3, "different")])
def test_a_custom_op_that_launches_a_kernel_is_read_through_decorators_and_helpers(factor, verdict, write):
    reference = write("ref.py", "def forward(x):\n    return x * 2\ndef get_inputs():\n    return [torch.randn(256)]\n")
    source = f"""
        import triton
        import triton.language as tl

        def as_an_op(function):
            def body(*args):
                return function(*args)
            return torch.library.custom_op("wrapped::scale", body, mutates_args=(), schema="(Tensor x) -> Tensor")

        @triton.jit
        def scale(X, Y):
            tl.store(Y + tl.arange(0, 256), tl.load(X + tl.arange(0, 256)) * {factor})

        def launch(x, y):
            scale[(1,)](x, y)

        @as_an_op
        def scaled(x):
            y = torch.empty_like(x)
            (lambda: launch(x, y))()
            return y

        def forward(x):
            return scaled(x)
    """
    assert structeq.compare_files(reference, write("prod.py", source), fix=False).verdict == verdict
