"""What structeq takes a GPU to do, against a real one. Without a GPU these are skipped."""

import contextlib
import importlib.util
import itertools
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_map_only

import structeq
from benchmarks.pairs import pairs_in
from benchmarks.samples import as_program, samples_of
from structeq.gpu.cuda import Gpu

if not torch.cuda.is_available():
    pytest.skip("there is no GPU", allow_module_level=True)

from torch.testing._internal.common_methods_invocations import op_db

from tests import sample_kernels

# Autocast.


def dtypes_under_autocast(program, inputs, dtypes, device):
    narrow = dtypes[0]
    casts = itertools.cycle(dtypes[1:])
    inputs = [t.detach().to(device, next(casts) if t.dtype == torch.float32 else t.dtype) for t in inputs]
    with Gpu().pretended() if device == "cpu" else contextlib.nullcontext(), torch.autocast("cuda", narrow):
        try:
            return [output.dtype for output in program(*inputs)]
        except (RuntimeError, TypeError, AssertionError):
            return None


@pytest.mark.parametrize("part", range(8))
def test_autocast_gives_the_dtypes_that_cuda_does(part):
    single, half, brain = torch.float32, torch.float16, torch.bfloat16
    mixes = [(brain, single), (brain, brain), (brain, brain, single), (brain, single, brain), (half, half)]
    mismatches, compared = set(), 0
    warnings.simplefilter("ignore")
    for op in op_db[part::8]:
        if single not in op.dtypes or op.name.startswith(("jiterator", "sparse", "to_sparse")) or op.name == "to":
            continue
        for sample, mix in itertools.product(samples_of(op, single, 2), mixes):
            program, inputs = as_program(op.op, sample)
            real, pretended = (dtypes_under_autocast(program, inputs, mix, device) for device in ("cuda", "cpu"))
            if real is not None and pretended is not None:
                compared += 1
                if real != pretended:
                    mismatches.add(f"{op.full_name} on {mix}: {real} on CUDA, but {pretended}")
    print(f"compared {compared} calls")
    assert compared > 100 and not mismatches, "\n".join(sorted(mismatches))


# Triton.


@pytest.mark.parametrize("name", sample_kernels.LAUNCHERS)
def test_a_lifted_kernel_computes_what_the_gpu_does(name):
    import triton

    triton.set_allocator(lambda size, alignment, stream: torch.empty(size, dtype=torch.int8, device="cuda"))
    function, inputs = sample_kernels.LAUNCHERS[name][0], sample_kernels.inputs_of(name)
    lifted = structeq.capture(function, inputs)(*inputs)["output"]
    tolerance = 5e-2 if name == "grouped_product" else 1e-4  # TF32
    torch.testing.assert_close(lifted, function(*(t.cuda() for t in inputs)).cpu(), rtol=tolerance, atol=tolerance)


FLOATS = [-300.25, -7.5, -2.5, -1.5, -1.0, -0.5, -0.25, 0.0, 0.25, 0.5, 0.75, 1.0, 1.5, 2.5, 7.5, 100.5]
INTEGERS = [-128, -100, -9, -8, -7, -2, -1, 0, 1, 2, 3, 7, 8, 9, 100, 127]
BUILT_IN = "exp exp2 log log2 sqrt sqrt_rn rsqrt sin cos erf floor ceil"
LIBDEVICE = """exp exp2 exp10 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan tanh sinh cosh asin acos atan asinh
    acosh atanh erf erfc erfinv floor ceil trunc rint nearbyint round lgamma abs isnan isinf finitef fast_expf"""
ON_FLOATS = [
    *(f"libdevice.{name}(x.to(tl.float32))" for name in LIBDEVICE.split()),
    *(f"libdevice.{name}(x.to(tl.float32), y.to(tl.float32))" for name in ("pow", "atan2", "fmod", "copysign")),
    *(f"tl.{name}(x.to(tl.float32))" for name in BUILT_IN.split()),
    *(
        "x % y",
        "x / y",
        "tl.fma(x, y, x)",
        "tl.clamp(x, -1.0, 2.0)",
        "tl.sigmoid(x.to(tl.float32))",
        "tl.softmax(x / 64)",
    ),
    *("x.to(tl.int32)", "x.to(tl.int1)", "x.to(tl.float8e5).to(tl.float32)", "x.to(tl.float8e4nv).to(tl.float32)"),
    *("(x * 4).to(tl.float8e4nv).to(tl.float32)", "(x * 200).to(tl.float8e5).to(tl.float32)"),
    *("tl.argmax(tl.abs(x) < 2, 0) + x", "tl.argmin(tl.minimum(y, -1.0), 0) + x", "tl.cumprod(x / 4, 0)"),
    *("tl.argmax(tl.minimum(x, 1.0), 0, tie_break_left=False) + x", "tl.maximum(x, y)", "x * 0.1", "x + 1000.3"),
]
ON_INTEGERS = [
    *("x // y", "x % y", "x / y", "tl.cdiv(x, y)", "x >> 1", "x << 2", "x & y", "x | y", "x ^ y", "~x", "-x", "x * y"),
    *("x + y", "x - y", "x < y", "x >= 3", "tl.abs(x)", "tl.maximum(x, y)", "tl.minimum(x, 3)", "x * 0.5", "x + 100"),
    *("tl.sum(x, 0) + x", "tl.max(x, 0) + x", "tl.min(x, 0) + x", "tl.cumsum(x, 0)", "tl.argmax(x, 0) + x"),
    *("x.to(tl.int8)", "x.to(tl.uint8)", "x.to(tl.int64)", "x.to(tl.int1)", "(x > 0) + (y > 0)", "(x > 0) - (y > 0)"),
    *("tl.sum(x > 0, 0) + x", "tl.max(x > 0, 0) + x", "(x > 0) < (y > 0)", "tl.where(x, x, y)", "tl.xor_sum(x, 0) + x"),
    *("x + (lane - 8) // 3", "x + (lane - 8) % 3", "x + ((lane - 8) >> 1)", "x + (lane * 40).to(tl.int8)"),
]
KERNEL = """
@triton.jit
def kernel_{number}(X, Y, Z):
    lane = tl.arange(0, 16)
    x, y = tl.load(X + lane), tl.load(Y + lane)
    tl.store(Z + lane, ({expression}).to(tl.float32))
"""


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16, torch.int8, torch.uint8, torch.int32, torch.int64], ids=str
)
def test_lifted_arithmetic_is_the_gpus(dtype, write):
    import triton

    expressions = ON_FLOATS if dtype.is_floating_point else ON_INTEGERS
    source = "import triton\nimport triton.language as tl\nfrom triton.language.extra import libdevice\n"
    source += "".join(KERNEL.format(number=number, expression=text) for number, text in enumerate(expressions))
    spec = importlib.util.spec_from_file_location("arithmetic", write("arithmetic.py", source))
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    x = torch.tensor(FLOATS if dtype.is_floating_point else INTEGERS).to(dtype)
    y = x.where(x != 0, 5).roll(5)
    tolerance = 2 * torch.finfo(dtype).eps + 1e-5 if dtype.is_floating_point else 1e-6
    mismatches, compared = [], 0
    for number, expression in enumerate(expressions):

        def launch(x, y, kernel=getattr(module, f"kernel_{number}")):  # noqa: B008
            z = x.new_empty(16, dtype=torch.float32)
            kernel[(1,)](x, y, z)
            return z

        try:
            real, lifted = launch(x.cuda(), y.cuda()).cpu(), structeq.capture(launch, [x, y])(x, y)["output"]
        except (triton.CompilationError, structeq.StructeqError):
            continue
        compared += 1
        if not (close := torch.isclose(real, lifted, rtol=tolerance, atol=1e-4, equal_nan=True)).all():
            mismatches.append(f"{expression} at {x[~close]}, {y[~close]}: {real[~close]}, but {lifted[~close]}")
    print(f"compared {compared} of {len(expressions)} expressions")
    assert compared > len(expressions) / 2 and not mismatches, "\n".join(mismatches)


@pytest.mark.parametrize(
    "pair", [pair for pair in pairs_in("triton", "liger") if pair.kind == "correct"], ids=lambda pair: pair.name
)
def test_a_proved_kernel_agrees_with_its_reference_on_the_gpu(pair, tmp_path):
    if pair.case.parent.name == "liger":
        pytest.importorskip("liger_kernel")
    report = structeq.run_files(*pair.write(tmp_path), device="cuda").to_dict()
    print(report)
    assert not report["problems"] and report["results"]


# A user's own tensors on the GPU.


class Block(nn.Module):
    def __init__(self, activation):
        super().__init__()
        torch.manual_seed(0)
        self.linear, self.norm, self.activation = nn.Linear(6, 5), nn.BatchNorm1d(5), activation
        self.table = torch.linspace(1, 2, 5, device="cuda")

    def forward(self, x):
        return F.dropout(self.activation(self.norm(self.linear(x))), 0.25) * self.table


@pytest.mark.parametrize(
    ("activation", "verdict"), [(lambda x: x * x.sigmoid(), "equivalent"), (F.gelu, "different")], ids=["same", "other"]
)
def test_modules_and_inputs_on_the_gpu(activation, verdict):
    reference, production = Block(F.silu).cuda(), Block(activation).cuda()
    inputs = [torch.randn(4, 6, device="cuda", requires_grad=True)]
    state, generator = tree_map_only(torch.Tensor, torch.clone, production.state_dict()), torch.cuda.get_rng_state()
    report = structeq.compare(reference, production, inputs)
    assert report.verdict == verdict, report
    torch.testing.assert_close(production.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(generator, torch.cuda.get_rng_state()) and inputs[0].grad is None


@pytest.mark.parametrize(("narrow", "is_quiet"), [(torch.bfloat16, True), (torch.float32, False)])
def test_tensors_on_the_gpu_get_cudas_autocast(narrow, is_quiet):
    x, w = torch.randn(4, 6, device="cuda"), torch.randn(6, 5, device="cuda")
    kind = x.device.type

    def reference(x, w):
        with torch.autocast(kind, torch.bfloat16):
            return (x @ w).softmax(-1)

    def production(x, w):
        return (x.to(narrow) @ w.to(narrow)).softmax(-1, dtype=torch.float32)

    report = structeq.compare(reference, production, [x, w], level="structural")
    assert (report.verdict == "equivalent") == is_quiet, report


def test_a_branch_on_the_device_takes_the_gpus_side():
    def production(x):
        return x * 2 if x.is_cpu else x * 3

    assert structeq.compare(lambda x: x * 2, production, [torch.randn(4, device="cuda")]).verdict == "different"


def test_a_generator_on_the_gpu():
    generator = torch.Generator("cuda")

    def noisy(x):
        return x + torch.randn(4, device=x.device, generator=generator)

    report = structeq.compare(noisy, noisy, [torch.randn(4, device="cuda")])
    assert report.verdict == "unknown" and "lives on a GPU" in str(report)


def test_capture_of_a_module_on_the_gpu():
    module, x = nn.Linear(6, 5).cuda(), torch.randn(4, 6, device="cuda")
    graph = structeq.capture(module, [x], forward_only=True)
    torch.testing.assert_close(graph(x.cpu(), module.weight.cpu(), module.bias.cpu())["output"], module(x).cpu())


def test_run_on_the_gpu():
    inputs = [torch.randn(64, 6, requires_grad=True)]
    same = structeq.run(Block(F.silu), Block(F.silu), inputs, device="cuda")
    assert same.passed, same
    rewritten = Block(F.silu), Block(lambda x: x * x.sigmoid())
    assert not structeq.run(*rewritten, inputs, device="cuda").passed
    close = structeq.run(*rewritten, inputs, device="cuda", within=10)
    assert close.passed, close
    assert not structeq.run(Block(F.silu), Block(F.gelu), inputs, device="cuda", within=10).passed


def test_run_leaves_the_callers_modules_and_generator_alone():
    module, generator = nn.Linear(6, 5), torch.cuda.get_rng_state()
    assert structeq.run(module, module, [torch.randn(4, 6)], device="cuda").passed
    assert module.weight.is_cpu and torch.equal(generator, torch.cuda.get_rng_state())


def test_run_takes_modules_that_are_on_the_gpu_already():
    module = nn.Linear(6, 5).cuda()
    for device in ("cuda", "cpu"):
        assert structeq.run(module, module, [torch.randn(4, 6, device="cuda")], device=device).passed
    assert module.weight.is_cuda


def test_a_device_that_the_source_does_not_name(write):
    header = "def get_inputs():\n    return [torch.randn(8, device=torch.accelerator.current_accelerator())]\n"
    reference = write("ref.py", header + "def forward(x):\n    return x * 2\n")
    production = write("prod.py", "def forward(x):\n    return x * (2 if x.is_cpu else 3)\n")
    assert structeq.compare_files(reference, production).verdict == "different"


def test_run_sees_an_extra_draw_on_the_gpu():
    def production(x):
        torch.rand_like(x)
        return x * 2

    assert not structeq.run(lambda x: x * 2, production, [torch.randn(4)], device="cuda").passed


def test_a_repro_script_shows_a_kernels_fault_on_the_gpu(write, tmp_path):
    header = "def get_inputs():\n    return [torch.randn(8, device='cuda')]\n"
    reference = write("ref.py", header + "def forward(x):\n    return x * 2\n")
    source = """
        import triton
        import triton.language as tl

        @triton.jit
        def kernel(X, Y):
            tl.store(Y + tl.arange(0, 8), tl.load(X + tl.arange(0, 8)) * 3)

        def forward(x):
            y = torch.empty_like(x)
            kernel[(1,)](x, y)
            return y
    """
    script = structeq.compare_files(reference, write("prod.py", source)).save_repro(tmp_path / "repro.py")
    finished = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert finished.returncode == 1 and "1 of the 1 results" in finished.stdout, finished.stderr
