"""Capture, each rule of the normal form and each lowering, against real execution of PyTorch's own samples."""

import warnings

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves

from benchmarks.samples import as_program, run_eagerly, samples_of
from structeq.errors import CaptureError
from structeq.ir.evaluate import evaluate
from structeq.ir.graph import GENERATOR
from structeq.logic.lowering import TooManyBlocks
from structeq.normalise import Constants, normalise
from tests.normal_form_oracle import NotEvaluable, work_to_evaluate
from tests.oracles import Uninterpreted, run_blocks, run_normal_form, traced

SAMPLES = {torch.float64: 3, torch.int8: 2, torch.bool: 2}

UNDETERMINED = {
    "linalg.eig",
    "empty",
    "empty_like",
    "empty_strided",
    "empty_permuted",
    "new_empty",
    "new_empty_strided",
}
# Their samples reach past the tensors that they are given, which are a program's whole world.
OUTSIDE_MEMORY = {"as_strided.partial_views", "resize_", "resize_as_"}
SPARSE = {"sparse.sampled_addmm", "sparse.mm.reduce", "to_sparse"}

OPS = [
    op
    for op in op_db
    if torch.float64 in op.supported_dtypes("cpu") and op.full_name not in UNDETERMINED | OUTSIDE_MEMORY | SPARSE
    if not op.name.startswith("jiterator")  # CUDA only
]
DISCRETE_OPS = [
    pytest.param(op, dtype, id=f"{op.full_name}-{dtype}")
    for op in OPS
    for dtype in (torch.int8, torch.bool)
    if dtype in op.supported_dtypes("cpu") and not op.name.startswith(("fft", "special"))
    if op.name != "polygamma"  # half of the integers are its poles
]


def assert_close(form, actual, expected, only_where_finite=False):
    for name, value in actual.items():
        wanted = expected[name].detach().to_dense().resolve_conj().reshape(-1)
        value = value.reshape(-1).to(wanted.dtype)
        if only_where_finite:
            value = torch.where(wanted.isfinite(), value, wanted)
        torch.testing.assert_close(
            value, wanted, rtol=1e-5, atol=1e-6, equal_nan=True, msg=lambda text, name=name: f"{form}, {name}: {text}"
        )


def check(program, inputs):
    """Whether the sample could be captured at all. If so, every form of it agrees with eager execution."""
    try:
        expected, cotangents = run_eagerly(program, inputs)
        trace = traced(program, inputs)
    except (CaptureError, NotImplementedError):
        return False
    values = dict(zip(trace.inputs, (tensor.detach() for tensor in inputs)))
    values |= {variable: cotangents[name] for name, variable in trace.cotangents.items()}
    names = [name for name in expected if name != GENERATOR]
    replayed = dict(zip(trace.graph.results, evaluate(list(trace.graph.results.values()), values)))
    assert_close("raw graph", {name: replayed[name] for name in names}, expected)

    of_inputs = [node for node in trace.graph.nodes if node.inputs and node.inputs[0].op in values]
    has_two = any(word in node.name for node in trace.graph.nodes for word in ("conv", "col", "pool", "max", "min"))
    for spelling in ("compact", "by hand")[: 1 + has_two]:
        normal = normalise(trace.graph, Constants(), spelling)
        if work_to_evaluate(normal.nodes) > 2e6 or any(tensor.is_complex() for tensor in expected.values()):
            break
        try:
            assert_close("normal form", run_normal_form(normal, names, values), expected, only_where_finite=True)
            if any(node.name == "logsumexp" and values[node.inputs[0].op].max() > 700 for node in of_inputs):
                break  # blocks are over the reals, so they subtract no maximum, and float64 overflows
            assert_close("blocks", run_blocks(normal, names, values), expected, only_where_finite=True)
        except (NotEvaluable, Uninterpreted, TooManyBlocks):
            continue
    return True


def check_samples(op, dtype):
    differentiable = dtype in op.supported_backward_dtypes("cpu") and op.supports_autograd
    captured = []
    with warnings.catch_warnings(action="ignore"):
        for sample in samples_of(op, dtype, SAMPLES[dtype], differentiable):
            program, inputs = as_program(op.op, sample)
            if all(tensor.layout == torch.strided for tensor in inputs):
                captured.append(check(program, inputs))
    if not any(captured):
        pytest.skip("refused by name: it needs data, or a sparse tensor")


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS, ids=lambda op: op.full_name)
def test_floats(op):
    check_samples(op, torch.float64)


@pytest.mark.slow
@pytest.mark.parametrize(("op", "dtype"), DISCRETE_OPS)
def test_integers_and_booleans(op, dtype):
    check_samples(op, dtype)


F = torch.nn.functional
KINKED = {
    **{
        name: getattr(F, name)
        for name in ["relu", "relu6", "hardtanh", "leaky_relu", "elu", "celu", "selu", "softplus", "hardsigmoid"]
    },
    **{
        name: getattr(F, name)
        for name in ["hardswish", "hardshrink", "softshrink", "logsigmoid", "mish", "silu", "gelu", "softsign"]
    },
    "threshold": lambda x: F.threshold(x, 0.5, -2.0),
    "prelu": lambda x: F.prelu(x, x[:1]),
    "clamp": lambda x: x.clamp(-1, 3),
    "abs": torch.abs,
    "sign": torch.sign,
    "maximum": lambda x: torch.maximum(x, x.flip(0)),
    "amax": lambda x: x.clamp(max=1).amax(),
    "huber": lambda x: F.huber_loss(x, x.detach() * 0, reduction="none", delta=0.5),
    "smooth_l1": lambda x: F.smooth_l1_loss(x, x.detach() * 0, reduction="none"),
    "l1": lambda x: F.l1_loss(x, x.detach() * 0),
    "bce": lambda x: F.binary_cross_entropy(x.clamp(0, 1), x.detach().flip(0).clamp(0, 1), reduction="none"),
    "logit": lambda x: torch.logit(x, eps=0.25),
    "xlogy": lambda x: torch.xlogy(x, x.abs() + 1),
    "norm": lambda x: (x * 0).norm(),
    "rounding": lambda x: (x.round(), x.floor(), x.ceil(), x.trunc(), x % 2, x.fmod(-2), x.long()),
}


@pytest.mark.parametrize("name", KINKED)
def test_kinks(name):
    points = torch.tensor([-20, -6, -3, -1, -0.5, -0.25, 0, 0.25, 0.5, 0.75, 1, 3, 6, 20], dtype=torch.float64)
    assert check(lambda *tensors: tree_leaves(KINKED[name](*tensors)), [points.requires_grad_()])


PRIMS = {
    "var": lambda x, y: torch.ops.prims.var(x, [1], 1),
    "fmod": lambda x, y: torch.ops.prims.fmod(x, y),
    "remainder": lambda x, y: torch.ops.prims.remainder(x, y),
    "as_strided": lambda x, y: torch.ops.prims.as_strided(x, [2, 2], [1, 2], 1),
}


@pytest.mark.parametrize("name", PRIMS)
def test_prims(name):
    inputs = torch.randn(2, 3, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    assert check(lambda *tensors: [PRIMS[name](*tensors)], [tensor.clone() for tensor in inputs])
