"""Proofs and counterexamples are held against the real programs, in their own dtypes."""

import contextlib
import os
from math import sqrt

import numpy as np
import pytest
import torch
from torch.nn.functional import one_hot

import structeq
from structeq.ir.graph import Meta
from structeq.tracing.recorder import trace_function
from tests.oracles import unchecked

X = [torch.randn(4, 8)]


def test_a_report_says_what_was_replayed():
    replay = structeq.compare(torch.exp, lambda x: x.exp(), [torch.randn(3, requires_grad=True)]).to_dict()["replay"]
    assert {"an ordinary call", "no gradients are needed", "gradients accumulate over steps"} <= set(replay["ways"])
    assert replay["sizes"] == {} and replay["limitation"] is None


FALLBACK = """
import numpy as np
def forward(x):
    try:
        return torch.from_numpy(np.from_dlpack(x) * {})
    except Exception:
        return x * 2
"""


@pytest.mark.parametrize(
    ("factor", "rows", "verdict"), [(3, 4, "different"), (3, 2**20, "unknown"), (2, 2**20, "equivalent")]
)
def test_a_program_that_departs_from_its_graph(write, factor, rows, verdict):
    reference = (
        f"ROWS = {rows}\ndef forward(x):\n    return x * 2\ndef get_inputs():\n    return [torch.randn(ROWS, 4096)]"
    )
    report = structeq.compare_files(write("ref.py", reference), write("prod.py", FALLBACK.format(factor)))
    assert report.verdict == verdict and bool(report.to_dict()["replay"]["sizes"]) == (rows > 4)


def test_a_pair_that_cannot_be_made_smaller_says_so():
    report = structeq.compare(torch.exp, lambda x: x.exp(), lambda: [torch.randn(2**20, 2**12)])
    assert report.verdict == "equivalent" and "too large" in report.to_dict()["replay"]["limitation"]


@pytest.mark.parametrize(
    ("reference", "production", "dtype"),
    [
        (torch.round, lambda x: (x + 12582912.0) - 12582912.0, torch.float32),
        (torch.abs, lambda x: (x.view(torch.int32) & 0x7FFFFFFF).view(torch.float32), torch.float32),
        (lambda x: x * torch.tensor(3072**0.5, dtype=x.dtype), lambda x: x * 55.5, torch.bfloat16),
        (lambda x: x * torch.tensor(3072**0.5, dtype=x.dtype) / 3, lambda x: x / 3 * 55.5, torch.bfloat16),
    ],
)
def test_what_differs_in_float64_alone_is_not_different(reference, production, dtype):
    inputs = [torch.randn(4, 8).to(dtype)]
    assert (
        structeq.compare(
            reference, production, inputs, ranges={"args.0": (-99, 99)} if reference is torch.round else None
        ).verdict
        != "different"
    )


def test_a_wrong_trick_with_bits_is_different():
    report = structeq.compare(torch.abs, lambda x: (x.view(torch.int32) & 0x7FBFFFFF).view(torch.float32), X)
    assert report.verdict == "different"


def test_a_fault_below_the_rounding_of_bfloat16_is_still_different():
    report = structeq.compare(lambda x: x * 1.1, lambda x: x * 1.101, [torch.randn(200).bfloat16()])
    assert report.verdict == "different" and report.to_dict()["counterexample"]["replayed"]


def large(dtype, *shape):
    return torch.empty(shape or (4096, 4096), dtype=dtype)


RAISING = {
    "mixed matmul": lambda: large(torch.float32) @ large(torch.bfloat16),
    "mixed addmm_": lambda: large(torch.float32).addmm_(large(torch.bfloat16), large(torch.bfloat16)),
    "wider out": lambda: torch.mm(large(torch.bfloat16), large(torch.bfloat16), out=large(torch.float32)),
    "index_add": lambda: large(torch.float32).index_add(0, large(torch.int64, 4096), large(torch.bfloat16)),
    "fill of half": lambda: large(torch.half).masked_fill(large(torch.bool), -1e9),
    "layer norm": lambda: torch.layer_norm(large(torch.float32), [4096], large(torch.bfloat16, 4096)),
    "group norm": lambda: torch.group_norm(large(torch.float32, 8, 512, 64), 32, large(torch.bfloat16, 512)),
    "depthwise": lambda: torch.conv1d(large(torch.float32, 8, 64, 99), large(torch.half, 64, 1, 3), groups=64),
    "int32 labels": lambda: torch.nn.functional.cross_entropy(large(torch.float32), large(torch.int32, 4096)),
}


@pytest.mark.parametrize("call", RAISING)
def test_dtypes_are_checked_at_full_size(call):
    with pytest.raises(RuntimeError):
        trace_function(RAISING[call], (), {})


def test_an_op_that_only_the_cpu_lacks_is_no_fault():
    _, result = trace_function(
        lambda: torch.fft.rfft(large(torch.float32)).abs().half().nextafter(large(torch.half, 1)), (), {}
    )
    assert result.meta.dtype == torch.half


@pytest.mark.parametrize("op", [lambda x: x.roll(1, 2), lambda x: x.flip(1), lambda x: x.tril(), lambda x: x.cumsum(1)])
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (3, 2, 1, 0), (1, 0, 2, 3)])
def test_strides_are_those_of_the_real_kernel(op, order):
    x = torch.randn(3, 4, 5, 130).permute(order).contiguous().permute(np.argsort(order).tolist())
    _, result = trace_function(op, (Meta.of(x),), {})
    assert result.meta.strides == op(x).stride()


@pytest.mark.parametrize("is_plain", [lambda x: type(x) is torch.Tensor, lambda x: x.__class__ is torch.Tensor])
@pytest.mark.parametrize(("factor", "verdict"), [(2, "equivalent"), (3, "different")])
def test_a_traced_tensor_passes_for_a_plain_one(is_plain, factor, verdict):
    assert unchecked(lambda x: x * 2, lambda x: x * factor if is_plain(x) else x * 2, X).verdict == verdict
    assert "type" not in globals()


def test_functions_that_are_imported_by_name_are_captured_too():
    def production(x):
        return x * sqrt(x.square().sum().item())

    assert unchecked(lambda x: x * x.square().sum().sqrt(), production, X).verdict == "equivalent"
    labels = [torch.tensor([0, 2])]
    assert (
        unchecked(lambda i: (i[:, None] == torch.arange(3)).long(), lambda i: one_hot(i, 3), labels).verdict
        != "equivalent"
    )


@pytest.mark.parametrize(
    ("on_the_cpu", "on_a_gpu", "verdict"), [(2, 2, "equivalent"), (2, 3, "different"), (3, 2, "different")]
)
def test_both_answers_about_the_device_count(on_the_cpu, on_a_gpu, verdict):
    def production(x):
        return x * (on_the_cpu if x.device.type == "cpu" else on_a_gpu)

    assert structeq.compare(lambda x: x * 2, production, X).verdict == verdict


def test_an_answer_that_is_not_followed_is_listed():
    report = structeq.compare(lambda x: x * 2, lambda x: x * (3 if os.getenv("FAST_PATH") else 2), X)
    assert any("`getenv`" in text for text in report.to_dict()["assumptions"])


def with_a_try(x):
    try:
        return x * 2
    except RuntimeError:
        return x


def with_a_suppress(x):
    with contextlib.suppress(RuntimeError):
        return x * 2
    return x


def with_a_finally(x):
    try:
        return x * 2
    finally:
        del x


@pytest.mark.parametrize(("production", "listed"), [(with_a_try, 1), (with_a_suppress, 1), (with_a_finally, 0)])
def test_what_catches_errors_is_listed(production, listed):
    report = structeq.compare(lambda x: x * 2, production, X).to_dict()
    assert sum("catches what it caught here" in text for text in report["assumptions"]) == listed


def test_nothing_to_compare_is_an_error():
    with pytest.raises(structeq.StructeqError, match="nothing to compare"):
        structeq.compare(lambda x: None, lambda x: None, [torch.randn(3, requires_grad=True)])
    with pytest.raises(structeq.StructeqError, match="nothing to compare"):
        structeq.compare(lambda x: None, lambda x: None, X)


UNUSED_KERNEL = """
import triton
import triton.language as tl
@triton.jit
def twice(x):
    return x * 2
@triton.jit
def scale(X, Y):
    tl.store(Y + tl.arange(0, 8), twice(tl.load(X + tl.arange(0, 8))))
def forward(x):
    if len(x) > {}:
        return x * 2, None
    scale[(1,)](x, y := torch.empty_like(x))
    return y, None
def backward(saved, dy):
    return dy * 2
"""


def test_a_kernel_that_never_runs_is_listed_and_refused_if_untrusted(write):
    pytest.importorskip("triton")
    reference = write("ref.py", "def forward(x):\n    return x * 2\ndef get_inputs():\n    return [torch.randn(8)]")
    report = structeq.compare_files(reference, write("runs.py", UNUSED_KERNEL.format(8)), untrusted=True).to_dict()
    assert report["checked"] == {"reference": "forward", "production": "forward", "kernels": ["scale"]}
    assert report["assumptions"] == ["each tensor that a kernel gets is on the GPU"]
    assert "interpreter" in report["replay"]["limitation"]
    idle = write("idle.py", UNUSED_KERNEL.format(4))
    assert "the kernel scale" in " ".join(structeq.compare_files(reference, idle).to_dict()["assumptions"])
    with pytest.raises(structeq.StructeqError, match="never runs"):
        structeq.compare_files(reference, idle, untrusted=True)


ON_THE_HOST = """
import triton
import triton.language as tl
@triton.jit
def scale(X, S, Y):
    tl.store(Y + tl.arange(0, 8), tl.load(X + tl.arange(0, 8)) * tl.load(S))
def forward(x):
    scale[(1,)](x, torch.full([1], 2.0{}), y := torch.empty_like(x))
    return y + torch.zeros(8{})
"""


def test_a_tensor_that_code_for_a_gpu_leaves_on_the_cpu(write):
    pytest.importorskip("triton")
    reference = write(
        "ref.py", "def forward(x):\n    return x * 2\ndef get_inputs():\n    return [torch.randn(8).cuda()]"
    )

    def assumptions(*devices):
        return " ".join(
            structeq.compare_files(reference, write("prod.py", ON_THE_HOST.format(*devices))).to_dict()["assumptions"]
        )

    assert "puts on the CPU" not in assumptions(", device=x.device", ").to(x")
    assert "puts on the CPU" in assumptions(").cuda(", "")
    with pytest.raises(structeq.StructeqError, match="puts on the CPU"):
        assumptions("", ", device='cuda'")


def test_a_float_reaches_a_kernel_in_32_bits(write):
    pytest.importorskip("triton")
    reference = write(
        "ref.py", "def forward(x):\n    return x * 0.1\ndef get_inputs():\n    return [torch.randn(8).double()]"
    )
    source = (
        ON_THE_HOST.replace("tl.load(S)", "S")
        .replace("torch.full([1], 2.0{})", "0.1")
        .replace(" + torch.zeros(8{})", "")
    )
    report = structeq.compare_files(reference, write("prod.py", source)).to_dict()
    assert report["verdict"] != "equivalent" or report["assumptions"]


def test_two_files_with_the_same_text_keep_their_own_lines(write):
    text = "from config import K\ndef forward(x):\n    return x * K\ndef get_inputs():\n    return [torch.randn(3)]"
    write("a/config.py", "K = 2"), write("b/config.py", "K = 3")
    (entry,) = structeq.compare_files(write("a/one.py", text), write("b/two.py", text)).to_dict()["divergences"]
    assert entry["production"]["file"].endswith(("two.py", "config.py")) and "a/" not in entry["production"]["file"]


def test_sparse_gradients_are_compared_by_value():
    def sparse(table, ids):
        return torch.nn.functional.embedding(ids, table, sparse=True)

    inputs = [torch.randn(6, 4, requires_grad=True), torch.tensor([1, 2, 1])]
    assert structeq.compare(sparse, sparse, inputs).verdict != "different"
    assert structeq.compare(sparse, lambda table, ids: 2 * sparse(table, ids), inputs).verdict == "different"
