"""Combining functions and loops that are read as a whole: against the interpreter, and with near misses."""

import runpy

import pytest
import torch
import torch.nn.functional as F

import structeq
from structeq.gpu.jitted import kernels_interpreted
from structeq.normalise import Constants, normalise
from tests.oracles import run_normal_form, traced

pytest.importorskip("triton")

VARIANCE = """
import triton
import triton.language as tl

@triton.jit
def merge(mean, squares, count, other_mean, other_squares, other_count):
    gap = tl.where(mean == other_mean, 0.0, other_mean - mean)
    total = count + other_count
    share = tl.where(total == 0.0, 0.0, other_count / total)
    return mean + gap * share, squares + other_squares + gap * gap * count * share, total

@triton.jit
def kernel(X, Y, N: tl.constexpr, BLOCK: tl.constexpr):
    mean, squares, count = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, N, BLOCK):
        at = start + tl.arange(0, BLOCK)
        x = tl.load(X + tl.program_id(0) * N + at, at < N, other=0.0)
        new_mean = mean + (x - mean) / (count + 1)
        squares = tl.where(at < N, squares + (x - mean) * (x - new_mean), squares)
        mean, count = tl.where(at < N, new_mean, mean), tl.where(at < N, count + 1, count)
    _, whole, _ = tl.reduce((mean, squares, count), 0, merge)
    tl.store(Y + tl.program_id(0), whole / N)

def production(x):
    y = x.new_empty(len(x))
    kernel[(len(x),)](x, y, x.shape[1], 16)
    return y
"""

LARGEST = """
import triton
import triton.language as tl

@triton.jit
def larger(a, b):
    return tl.where((a > b) | (a != a), a, b)

@triton.jit
def kernel(X, Y, N: tl.constexpr):
    tl.store(Y + tl.program_id(0), tl.reduce(tl.load(X + tl.program_id(0) * N + tl.arange(0, N)), 0, larger))

def production(x):
    y = x.new_empty(len(x))
    kernel[(len(x),)](x, y, x.shape[1])
    return y
"""


@pytest.fixture
def production(write):
    def load(source, old="", new=""):
        assert old in source
        return runpy.run_path(str(write("kernels.py", source.replace(old, new))))["production"]

    return load


def variance(x):
    return x.var(1, correction=0)


@pytest.mark.parametrize("width", [12, 200])
def test_the_graph_of_welfords_loop_computes_what_the_kernel_does(width, production):
    program, x = production(VARIANCE), torch.randn(2, width)
    captured = structeq.capture(program, [x])(x)["output"]
    with kernels_interpreted():
        torch.testing.assert_close(captured, program(x))


@pytest.mark.parametrize("width", [1 << 20, 1000])
def test_welfords_algorithm_is_proved_at_any_length_with_no_law_assumed(width, production):
    report = structeq.compare(variance, production(VARIANCE), lambda: [torch.randn(2, width)])
    assert report.verdict == "equivalent" and "associative" not in str(report)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("gap * gap * count * share", "gap * gap * other_count * share"),
        ("mean == other_mean, 0.0", "mean == other_mean + 1000.0, 0.0"),
        ("total == 0.0, 0.0", "total == 3.0, 0.0"),
        ("(x - mean) * (x - new_mean)", "(x - mean) * (x - mean)"),
        ("(x - mean) / (count + 1)", "(x - mean) / (count + 2)"),
        ("tl.where(at < N, count + 1, count)", "count + 1"),
        (
            "mean, squares, count = tl.zeros([BLOCK], tl.float32),",
            "mean, squares, count = tl.zeros([BLOCK], tl.float32), 1 +",
        ),
    ],
)
def test_near_misses_of_welfords_algorithm_are_not_proved(old, new, production):
    report = structeq.compare(variance, production(VARIANCE, old, new), [torch.randn(2, 200)], timeout=2)
    assert report.verdict != "equivalent"


GUARDED = ("tl.where(total == 0.0, 0.0, other_count / total)", "other_count / tl.maximum(total, 1)")


@pytest.mark.parametrize("width", [12, 1000])
def test_a_count_may_be_guarded_by_a_maximum(width, production):
    program, x = production(VARIANCE, *GUARDED), torch.randn(2, width)
    with kernels_interpreted():
        torch.testing.assert_close(program(x), variance(x))
    report = structeq.compare(variance, program, [x])
    assert report.verdict == "equivalent" and "associative" not in str(report)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("tl.maximum(total, 1)", "tl.maximum(total, 3)"),
        ("(mean, squares, count), 0, merge)", "(mean, squares / 4, count / 4), 0, merge)\n    whole *= 4"),
    ],
)
def test_a_guard_that_changes_a_count_is_not_proved(old, new, production):
    program, x = production(VARIANCE.replace(*GUARDED), old, new), torch.randn(2, 12)
    with kernels_interpreted():
        assert not torch.allclose(program(x), variance(x))
    assert structeq.compare(variance, program, [x], timeout=2).verdict != "equivalent"


def test_a_maximum_that_passes_nan_on_is_one_op(production):
    program, x = production(LARGEST), torch.randn(2, 1024)
    assert structeq.compare(lambda x: x.amax(1), program, [x]).level == "structural"
    x[0, 5] = torch.nan
    assert structeq.capture(program, [x])(x)["output"].isnan().tolist() == [True, False]


@pytest.mark.parametrize(("old", "new"), [("a > b", "a < b"), (", a, b)\n", ", b, a)\n"), ("a != a", "a != b")])
def test_near_misses_of_a_maximum_are_not_proved(old, new, production):
    assert (
        structeq.compare(lambda x: x.amax(1), production(LARGEST, old, new), [torch.randn(2, 8)]).verdict
        != "equivalent"
    )


def test_a_function_that_the_interpreter_lacks_refutes_nothing(write):
    source = """
        import triton
        import triton.language as tl
        from triton.language.extra import libdevice

        @triton.jit
        def kernel(X, Y):
            x = tl.load(X + tl.arange(0, 8))
            tl.store(Y + tl.arange(0, 8), tl.where(libdevice.ilogb(x * 0 + 1) != 0, 0.0, x))

        def production(x):
            kernel[(1,)](x, y := torch.empty_like(x))
            return y
    """
    program = runpy.run_path(str(write("kernels.py", source)))["production"]
    assert structeq.compare(torch.clone, program, [torch.randn(8)]).verdict == "unknown"


def test_native_dropout_draws_what_dropout_does():
    x = torch.randn(64)
    torch.manual_seed(0)
    expected = torch.native_dropout(x, 0.3, True)
    graph = structeq.capture(lambda x: torch.native_dropout(x, 0.3, True), [x])
    torch.manual_seed(0)
    torch.testing.assert_close(tuple(graph(x).values())[:2], expected)
    assert structeq.compare(lambda x: F.dropout(x, 0.3), lambda x: torch.native_dropout(x, 0.3, True)[0], [x]).passed


@pytest.mark.parametrize("settings", [(2,), (2, 1, 1), (3, 2, 1), (2, 1, 0, 2), (2, 2, 0, 1, True)])
def test_a_pool_by_hand_chooses_the_indices_that_torch_does(settings):
    def pool(x):
        return torch.ops.aten.max_pool2d_with_indices(x, *settings)

    x = torch.randint(3, (2, 2, 5, 5)).double().where(torch.rand(2, 2, 5, 5) < 0.6, -torch.inf).requires_grad_()
    values, indices = pool(x)
    (gradient,) = torch.autograd.grad(values, x, arriving := torch.randn_like(values))
    trace, names = traced(pool, [x]), ["output.0", "output.1", "x.grad"]
    normal = normalise(trace.graph, Constants(), "pools by hand")
    results = run_normal_form(normal, names, dict(zip([*trace.inputs, *trace.cotangents.values()], (x, arriving))))
    assert not any(node.op == "call" and node.operands for node in normal.nodes)
    for name, expected in zip(names, (values, indices, gradient)):
        torch.testing.assert_close(results[name].double(), expected.flatten().double())
