"""`run`: real kernels, bits, and registered references against their kernels."""

import json
import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from click.testing import CliRunner

import structeq
from benchmarks.pairs import CASES
from structeq.cli import main
from structeq.commands.run.distances import ulps_between, unequal_elements


def files(case):
    return [str(CASES / case / name) for name in ("ref.py", "prod.py")]


def results(report):
    return {entry["name"]: entry for entry in report.to_dict()["results"]}


def normal(*shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0)).to(dtype).requires_grad_()


def test_a_recomputing_stack_has_equal_bits():
    outcome = CliRunner().invoke(main, ["run", *files("structural/checkpointed_stack"), "--json"])
    entries = json.loads(outcome.stdout)["results"]
    assert outcome.exit_code == 0 and len(entries) == 8 and all(entry["equal_bits"] for entry in entries)


def test_a_closed_form_passes_only_within_a_factor():
    strict, tolerant = (
        CliRunner().invoke(main, ["run", *files("algebraic/layernorm_two_pass"), *flags])
        for flags in ([], ["--within", "8"])
    )
    assert (strict.exit_code, tolerant.exit_code) == (1, 0)
    assert "ulps" in strict.stdout and "equivalent" not in strict.stdout + tolerant.stdout


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_ulps_count_the_numbers_between(dtype):
    values, up = torch.tensor([-1.0, 0.0, 2.0], dtype=dtype), torch.tensor(math.inf, dtype=dtype)
    assert ulps_between(values, values.nextafter(up).nextafter(up)) == 2
    tiny = values[1:2].nextafter(up)
    assert ulps_between(-tiny, tiny) == 2
    assert ulps_between(values, values * math.nan) == math.inf
    assert unequal_elements(values[1:2], -values[1:2]) == 1
    assert unequal_elements(values * math.nan, -(values * math.nan)) == 0


def test_the_first_departure_is_the_line_that_rounds(write):
    source = "def forward(x):\n    a = {}\n    b = {}\n    return b.tanh() + x\n"
    reference = write("ref.py", source.format("x * 2", "a.exp()") + "def get_inputs(): return [torch.randn(64)]")
    production = write("prod.py", source.format("x * 4 / 2", "a.half().exp().float()"))
    (entry,) = structeq.run_files(reference, production).to_dict()["results"]
    assert entry["departure"]["production"]["line"] == 4
    assert entry["errors"]["production"] > 100 * entry["errors"]["reference"]


def test_float64_gets_the_same_random_numbers():
    report = structeq.run(
        lambda x: x * torch.rand(64) * 3, lambda x: x * (torch.rand(64) * 3.1), [normal(64)], within=4
    )
    assert not report.passed and results(report)["output"]["errors"]["reference"] < 1e-5


def test_a_nan_is_within_no_bound():
    assert not structeq.run(lambda x: x * 1.1, lambda x: x * math.nan, [normal(4)], within=1e30).passed


def test_shapes_draws_and_writes_are_compared():
    def overwriting(x):
        return x.mul_(2) * 1

    assert "float32[4, 1]" in str(structeq.run(lambda x: x * 2, lambda x: x[:, None] * 2, [normal(4)]))
    assert not structeq.run(lambda x: x * 2, lambda x: x * 2 + torch.rand(4) * 0, [normal(4)]).passed
    assert not structeq.run(lambda x: x * 2, overwriting, [normal(4).detach()]).passed
    assert structeq.run(lambda x: x * 2, overwriting, [normal(4).detach()], donated=["x"]).passed


def test_what_cannot_be_captured_still_runs_and_is_left_as_it_was():
    module = torch.nn.BatchNorm1d(4)
    report = structeq.run(lambda x: x[x > 0], lambda x: x.masked_select(x > 0), [normal(8)])
    assert report.passed and structeq.run(module, module, [normal(3, 4)]).passed
    assert module.num_batches_tracked == 0 and module.weight.grad is None


@pytest.mark.parametrize(
    "case",
    [
        "structural/kernelbench_renamed",
        "control/cuda_autocast_mlp",
        "algebraic/fused_qkv_gqa",
        "algebraic/microbatch_bce",
    ],
)
def test_each_convention_runs(case):
    assert structeq.run_files(*files(case), within=100).passed


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ([*files("algebraic/rmsnorm"), "--device", "nowhere"], "cannot be used"),
        ([*files("algebraic/rmsnorm"), "--within", "-1"], "positive"),
        ([*files("steps/llama"), "--set", "VOCAB=4000000000"], "too large"),
    ],
)
def test_bad_input_names_its_cause(arguments, words):
    outcome = CliRunner().invoke(main, ["run", *arguments])
    assert outcome.exit_code == 2 and words in outcome.stderr


@pytest.mark.parametrize("case", sorted(path.name for path in (CASES / "fused").iterdir()))
def test_true_references_hold(case):
    report = structeq.run_files(*files(f"fused/{case}"), references=True)
    assert report.passed and report.to_dict()["references"], str(report)


TARGETS = {
    "op": """
        @torch.library.custom_op("lying::softsign", mutates_args=())
        def kernel(x: torch.Tensor) -> torch.Tensor:
            return x / (1.001 + x.abs())
        kernel.register_autograd(lambda ctx, g: g / (1 + ctx.x.abs()) ** 2,
                                 setup_context=lambda ctx, inputs, output: setattr(ctx, "x", inputs[0]))
        target = kernel
    """,
    "callable": """
        def kernel(x):
            return x / (1.001 + x.abs())
        target = kernel
    """,
    "backward of a Function": """
        class target(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x / (1 + x.abs())
            @staticmethod
            def backward(ctx, g):
                return g / (1 + ctx.saved_tensors[0].abs())
        kernel = target.apply
    """,
}


@pytest.mark.parametrize("kind", TARGETS)
def test_a_reference_that_lies_is_caught(kind, write):
    reference = write(
        "ref.py", "forward = torch.nn.functional.softsign\nget_inputs = lambda: [torch.randn(9, requires_grad=True)]"
    )
    production = write(
        "prod.py",
        TARGETS[kind]
        + """
        import structeq
        structeq.reference_for(target)(lambda x: x / (1 + x.abs()))
        def forward(x):
            return kernel(x)
    """.replace("\n    \n", "\n"),
    )
    report = structeq.compare_files(reference, production)
    if "1.001" in TARGETS[kind]:  # too small a lie for a replay to tell from rounding
        assert report.verdict == "equivalent" and "what its reference" in report.to_dict()["assumptions"][0]
    else:
        assert report.verdict == "unknown" and "run --references" in " ".join(str(report).split())
    outcome = CliRunner().invoke(main, ["run", str(reference), str(production), "--references"])
    assert outcome.exit_code == 1 and "is off by" in " ".join(outcome.stdout.split())


def test_a_write_that_the_reference_leaves_out_is_caught():
    def kernel(x, residual):
        return F.relu(residual.add_(x))

    structeq.reference_for(kernel)(lambda x, residual: F.relu(residual + x))
    inputs = [torch.ones(3), torch.ones(3)]
    assert "argument residual is off" in str(structeq.run(kernel, kernel, inputs, references=True))


KERNEL = """
import structeq, triton, triton.language as tl
@triton.jit
def scale(source, target, count, BLOCK: tl.constexpr):
    at = tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < count) * 2.5, at < count)
@structeq.reference_for(scale)
def _(source, target):
    target.copy_(source * 2)
def forward(x):
    y = torch.empty_like(x)
    scale[(1,)](x, y, len(x), BLOCK=8)
    return y + 1
"""


def test_triton_kernels_run_in_the_interpreter(write):
    pytest.importorskip("triton")
    reference = write("ref.py", "forward = lambda x: x * 2 + 1\nget_inputs = lambda: [torch.randn(5)]")
    paths = f"{str(reference)!r}, {str(write('prod.py', KERNEL))!r}"
    script = f"import structeq; print(structeq.run_files({paths}), structeq.run_files({paths}, references=True))"
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    printed = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    words = " ".join(printed.stdout.split())
    assert "prod.py:12 " in words and "argument target is off" in words, printed.stdout + printed.stderr
    if not torch.cuda.is_available():
        with pytest.raises(structeq.StructeqError, match="TRITON_INTERPRET"):
            structeq.run_files(reference, reference.with_name("prod.py"))
