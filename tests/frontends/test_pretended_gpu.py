"""Code for a GPU gets one consistent device, and CUDA's ops."""

import math
import sys

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import structeq
from structeq.gpu import models
from structeq.gpu.cuda import Gpu

aten = torch.ops.aten


@pytest.mark.parametrize("name", models.MODELS)
def test_all_answers_describe_one_device(name):
    triton = pytest.importorskip("triton")
    with models.chosen(name), Gpu().pretended():
        x, properties, driver = torch.ones(2), torch.cuda.get_device_properties(0), triton.runtime.driver.active
        assert x.is_cuda and x.get_device() == torch.accelerator.current_device_index() == x.device.index == 0
        assert torch.accelerator.current_accelerator().type == x.device.type == "cuda" and torch.version.cuda
        assert driver.get_current_target().arch == 10 * properties.major + properties.minor
        assert driver.utils.get_device_properties(0)["multiprocessor_count"] == properties.multi_processor_count
        assert name in torch.cuda.get_device_name().replace(" ", "")
    assert not x.is_cuda


def test_the_compiler_can_be_called_after_a_process_group_has_started():
    torch._dynamo.trace_rules.clear_lru_cache()
    with Gpu().pretended():
        torch._dynamo.trace_rules.clear_lru_cache()  # as `init_process_group` does
        assert callable(torch.compile(lambda x: x, backend="eager"))


# CUDA's attention ops, against the CPU's own.


def heads(length, dtype=torch.float16, requires_grad=False):
    return torch.randn(1, 2, length, 8, dtype=dtype, requires_grad=requires_grad)


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("backend", ["flash", "efficient", "cudnn"])
def test_a_fused_attention_op_computes_what_the_cpus_does(backend, is_causal):
    tensors = [heads(130, requires_grad=True) for _ in range(3)]
    expected = F.scaled_dot_product_attention(*(tensor.float() for tensor in tensors), is_causal=is_causal, scale=0.3)
    gradient = torch.randn_like(tensors[0])
    op = getattr(aten, f"_scaled_dot_product_{backend}_attention")
    with Gpu().pretended():
        output = op(*tensors, *(() if backend == "flash" else (None, True)), is_causal=is_causal, scale=0.3)[0]
    actual = output, *torch.autograd.grad(output, tensors, gradient)
    wanted = expected.half(), *torch.autograd.grad(expected, tensors, gradient.float())
    torch.testing.assert_close(actual, wanted, rtol=1e-2, atol=1e-2)


def test_the_flash_backward_op_gives_autograds_gradients():
    tensors, gradient = [heads(130, requires_grad=True) for _ in range(3)], heads(130)
    expected = F.scaled_dot_product_attention(*(tensor.float() for tensor in tensors), is_causal=True)
    with Gpu().pretended(), torch.no_grad():
        output, logsumexp, *packing, seed, offset, _ = aten._scaled_dot_product_flash_attention(*tensors, 0.0, True)
        backward = aten._scaled_dot_product_flash_attention_backward
        actual = backward(gradient, *tensors, output, logsumexp, *packing, 0.0, True, seed, offset)
    torch.testing.assert_close(actual, torch.autograd.grad(expected, tensors, gradient.float()), rtol=1e-2, atol=1e-2)


def test_a_fused_op_has_no_backward_without_its_logsumexp():
    def program(q):
        return aten._scaled_dot_product_efficient_attention(q.cuda(), q, q, None, False)[0]

    with pytest.raises(structeq.StructeqError, match="needs the logsumexp"):
        structeq.capture(program, [heads(4, requires_grad=True)])


def test_a_forced_backend_takes_only_its_dtypes():
    def production(q, k, v):
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(q.cuda(), k, v)

    def reference(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    assert structeq.compare(reference, production, [heads(4) for _ in range(3)]).verdict == "equivalent"
    with pytest.raises(structeq.StructeqError, match=r"(?s)No available kernel.*if it raises on a GPU too"):
        structeq.compare(reference, production, [heads(4, torch.float32) for _ in range(3)])


def test_the_statistics_of_a_norm_are_float32():
    x = torch.randn(3, 200, dtype=torch.bfloat16)
    with Gpu().pretended():
        output, mean, rstd = torch.native_layer_norm(x, [200], None, None, 1e-5)
    torch.testing.assert_close(output, F.layer_norm(x, [200]))
    torch.testing.assert_close(mean, x.float().mean(-1, keepdim=True))
    torch.testing.assert_close(rstd, (x.float().var(-1, correction=0, keepdim=True) + 1e-5).rsqrt())


# flex_attention.


def capped_causal_attention(q, k, v):
    scores = 5 * torch.tanh(q @ k.mT / math.sqrt(q.shape[-1]) / 5)
    return scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf).softmax(-1) @ v


@pytest.mark.parametrize(("n", "reach", "verdict"), [(130, 0, "equivalent"), (6, 1, "different")])
def test_flex_attention_forward_and_backward(n, reach, verdict):
    def production(q, k, v):
        mask = create_block_mask(lambda b, h, row, column: row + reach >= column, None, None, n, n, device="cuda")
        return flex_attention(q, k, v, lambda score, *place: 5 * torch.tanh(score / 5), mask)

    inputs = [heads(n, torch.float32, requires_grad=True) for _ in range(3)]
    assert structeq.compare(capped_causal_attention, production, inputs).verdict == verdict


@pytest.mark.parametrize(("reach", "is_proved"), [(0, True), (-300, False)])
def test_compiled_flex_attention_visits_only_the_listed_blocks(reach, is_proved):
    def production(q, k, v):
        def listed(batch, head, row, column):
            return (row + reach >= column) | (row == column)

        mask = create_block_mask(listed, None, None, 384, 384, device="cuda")
        mask.mask_mod = lambda batch, head, row, column: row >= column
        compiled, options = torch.compile(flex_attention), {"ROWS_GUARANTEED_SAFE": True}
        return compiled(q, k, v, lambda score, *place: 5 * torch.tanh(score / 5), mask, kernel_options=options)

    inputs = [heads(384, torch.float32) for _ in range(3)]
    report = structeq.compare(capped_causal_attention, production, inputs)
    assert (report.verdict == "equivalent") == is_proved
    assert "ROWS_GUARANTEED_SAFE" in " ".join(report.to_dict()["assumptions"])


# Libraries.


@pytest.mark.parametrize(
    ("body", "context", "verdict"),
    [
        ("x + 0", "no_grad()", "equivalent"),
        ("x + 1", "no_grad()", "different"),
        ("x.contiguous()", "no_grad()", "unknown"),
        ("x + 0", "autocast('cuda')", "unknown"),
    ],
)
def test_an_op_that_is_registered_for_cuda_alone(body, context, verdict, write):
    reference = write("ref.py", "def forward(x): return 2 * x\ndef get_inputs(): return [torch.randn(4)]")
    source = f"""
        @torch.library.custom_op("only_cuda::scale", mutates_args=(), device_types="cuda")
        def scale(x: torch.Tensor) -> torch.Tensor:
            assert x.is_cuda
            return {body}

        torch.library.register_autocast(scale, "cuda", torch.bfloat16)

        def forward(x):
            with torch.{context}:
                return 2 * scale(x)
    """
    assert structeq.compare_files(reference, write("prod.py", source), forward_only=True).verdict == verdict


@pytest.mark.parametrize(
    ("usual", "key", "words"),
    [
        ("CompositeImplicitAutograd", "CUDA", "capture cannot choose it"),
        ("CompositeImplicitAutograd", "AutogradCUDA", "capture cannot choose it"),
        ("CPU", "CUDA", "the one for the CPU is not checked"),
    ],
)
def test_an_op_with_two_kernels_is_not_proved_by_one_in_silence(usual, key, words, write):
    reference = write("ref.py", "def forward(x): return 2 * x\ndef get_inputs(): return [torch.randn(4)]")
    source = f"""
        library = torch.library.Library("two_kernels", "DEF")
        library.define("scale(Tensor x) -> Tensor")
        library.impl("scale", lambda x: 2 * x, "{usual}")
        library.impl("scale", lambda x: x + x, "{key}")

        def forward(x):
            return torch.ops.two_kernels.scale(x.cuda())
    """
    assert words in " ".join(
        str(structeq.compare_files(reference, write("prod.py", source), forward_only=True)).split()
    )


@pytest.mark.parametrize(("factor", "verdict"), [(2, "equivalent"), (3, "different")])
def test_a_library_that_asks_for_the_device_as_it_is_imported(factor, verdict, write, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    source = f"""
        import triton
        import triton.language as tl

        BACKEND = triton.runtime.driver.active.get_current_target().backend if torch.cuda.is_available() else "cpu"

        @triton.jit
        def kernel(X, Y):
            tl.store(Y + tl.arange(0, 4), {factor} * tl.load(X + tl.arange(0, 4)))

        def double(x):
            if BACKEND == "cpu":
                return 2 * x
            y = torch.empty_like(x)
            kernel[(1,)](x, y)
            return y
    """
    write("site-packages/doubling/__init__.py", source)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    reference = write("ref.py", "def forward(x): return 2 * x\ndef get_inputs(): return [torch.randn(4)]")
    production = write("prod.py", "import doubling\ndef forward(x): return doubling.double(x)")
    report = structeq.compare_files(reference, production, forward_only=True)
    assert report.verdict == verdict and report.to_dict()["checked"]["kernels"] == ["kernel"]
    assert "doubling" not in sys.modules


def test_the_first_compilation_of_a_process_may_be_under_the_pretence():
    stock = torch._dynamo.variables
    for table in (
        torch.overrides._get_overridable_functions,
        torch.overrides.get_testing_overrides,
        stock.torch.get_overridable_functions,
        stock.TorchInGraphFunctionVariable._get_handlers,
    ):
        table.cache_clear()

    def production(x):
        with torch.device("cuda"):
            return torch.compile(lambda x: torch.add(x, x), backend="aot_eager")(x)

    assert structeq.compare(lambda x: 2 * x, production, [torch.randn(3)], gpu="H100").passed


def test_a_histogram_of_integers_is_replayed():
    def production(x):
        return torch.histc(x.int(), bins=4, min=0, max=3).long()

    inputs, options = [torch.randint(4, (20,))], {"ranges": {"x": (0, 3)}, "gpu": "H100"}
    report = structeq.compare(lambda x: (x[:, None] == torch.arange(4)).sum(0), production, inputs, **options)
    assert report.verdict == "equivalent" and "both real programs" in str(report)


def test_an_op_with_several_results_is_checked_for_its_cuda_kernel():
    def pooled(x):
        return torch.nn.functional.max_pool2d(x, 2)

    assert structeq.compare(pooled, pooled, [torch.randn(1, 2, 4, 4)], gpu="H100").passed
