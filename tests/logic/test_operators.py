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
    words = ("conv", "col", "pool", "max", "min", "prod", "reduce", "upsample")
    has_two = any(word in node.name for node in trace.graph.nodes for word in words)
    for spelling in ("compact", "by hand")[: 1 + has_two]:
        normal = normalise(trace.graph, Constants(), spelling)
        if work_to_evaluate(normal.nodes) > 2e6 or any(tensor.is_complex() for tensor in expected.values()):
            break
        try:
            assert_close("normal form", run_normal_form(normal, names, values), expected, only_where_finite=True)
            log_sums = [node for node in of_inputs if node.name in ("logsumexp", "logcumsumexp")]
            if any(values[node.inputs[0].op].max() > 700 for node in log_sums):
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
    "round_to_decimals": lambda x: (x.round(decimals=1), (x * 5).round(decimals=-1), x.frac()),
    "xlogy_of_numbers": lambda x: (torch.xlogy(0, x), torch.xlogy(2, x), torch.xlogy(x, 0), torch.xlogy(x, 2)),
    "xlog1py_of_numbers": lambda x: [torch.special.xlog1py(*pair) for pair in ((0, x), (2, x), (x, -1), (x, 2))],
    "entr": torch.special.entr,
    "log_ndtr": torch.special.log_ndtr,
    "mvlgamma": lambda x: (x.abs() + 1.5).mvlgamma(3),
    "sinc": torch.sinc,
    "degrees": lambda x: (x.deg2rad(), x.rad2deg()),
    "ldexp": lambda x: x.ldexp(x.flip(0)),
    "heaviside": lambda x: x.detach().heaviside(x.detach().flip(0)),
    "nan_to_num": lambda x: (x.nan_to_num(), x.nan_to_num(1, 2, 3)),
    "copysign": lambda x: (x.copysign(x.flip(0)), x.copysign(-x), x.copysign(-0.0), x.copysign(0)),
    "hypot": lambda x: (x.hypot(x), x.hypot(x.flip(0))),
    "atan2": lambda x: (x.atan2(x * x + 1), x.atan2(x.flip(0))),
    "nansum": lambda x: x.view(2, -1).nansum(1),
    "aminmax": lambda x: x.detach().clamp(-1, 1).view(2, -1).aminmax(dim=1),
    "count_nonzero": lambda x: (x.count_nonzero(), x.view(2, -1).count_nonzero(1)),
    "dist": lambda x: [x.dist(other, p) for other in (x, x.flip(0)) for p in (1, 2, 3, torch.inf)],
    "pairwise_distance": lambda x: F.pairwise_distance(x[:, None], x[:, None] * 0, eps=0),
    "renorm": lambda x: x[:, None].renorm(2, 0, 1),
    "weight_norm": lambda x: [
        torch._weight_norm(x.view(-1, 2), x[:2].view(1, 2), 1),
        torch._weight_norm(*[x[:, None]] * 2),
    ],
    "bucketize": lambda x: (
        torch.bucketize(x, x.detach()[4:7]),
        torch.bucketize(x, x.detach()[2:7].roll(2), right=True),
    ),
    "isin": lambda x: (torch.isin(x.detach(), x.detach() * 2), torch.isin(x.detach(), 3, invert=True)),
    "take": lambda x: x.view(2, -1).t().take(torch.tensor([-1, 0, 3, 3])),
    "adaptive_max_pool": lambda x: [
        F.adaptive_max_pool2d(x.clamp(-1, 1).view(1, 2, -1), size, return_indices=True)
        for size in (1, (1, len(x) // 2))
    ],
    "upsampling": lambda x: [
        F.interpolate(x.view(1, 1, 2, -1), scale_factor=(2, 4), mode=mode) for mode in ("bilinear", "nearest-exact")
    ],
    "scatter_reduce": lambda x: [
        x[:4].scatter_reduce(0, torch.arange(len(x)) // 2 % 3, x.clamp(-1, 3), how, include_self=is_included)
        for how, is_included in (("amax", False), ("amin", True), ("mean", False), ("prod", False))
    ],
    "maximum_of_a_bag": lambda x: F.embedding_bag(
        torch.arange(len(x)).view(2, -1), x.clamp(max=1)[:, None], mode="max"
    ),
    "windows": lambda x: [x * torch.hann_window(len(x), periodic, dtype=x.dtype) for periodic in (False, True)],
    "affine_grid": lambda x: [F.affine_grid(x[4:10].view(1, 2, 3), [1, 1, 2, 3], aligns) for aligns in (False, True)],
    "prod": lambda x: (x.prod(), x.view(2, -1).prod(1), x.view(-1, 2).prod(1), x.relu().view(-1, 2).prod(0)),
    "cumprod": lambda x: torch.stack([x, x.clamp(-3, 0), x.flip(0) + 7]).cumprod(1),
    "logcumsumexp": lambda x: (x.logcumsumexp(0), x.flip(0).view(-1, 2).logcumsumexp(0)),
    "cummax": lambda x: (x.clamp(-1, 1).cummax(0), x.flip(0).clamp(-1, 1).view(-1, 2).cummin(0), x.roll(3).cummax(0)),
}


@pytest.mark.parametrize("name", KINKED)
def test_kinks(name):
    points = torch.tensor([-20, -6, -3, -1, -0.5, -0.25, 0, 0.25, 0.5, 0.75, 1, 3, 6, 20], dtype=torch.float64)
    assert check(lambda *tensors: tree_leaves(KINKED[name](*tensors)), [points.requires_grad_()])


@pytest.mark.parametrize("name", [name for name in KINKED if name != "bce"])  # which raises on NaN
def test_the_normal_form_is_finite_where_the_op_is(name):
    """Otherwise an input on which the reference gives a number would seem to lie outside the domain."""
    points = torch.tensor(
        [0.5, -torch.inf, 0, torch.nan, -1, torch.nan, torch.inf, 3, 1, -2, 0.25, 2], dtype=torch.float64
    )

    def program(*tensors):
        return tree_leaves(KINKED[name](*tensors))

    trace = traced(program, [points])
    normal = normalise(trace.graph, Constants(), "by hand")  # the spelling that leaves the fewest ops uninterpreted
    for x in (points, points.nan_to_num(1, torch.inf, -torch.inf), points.nan_to_num(torch.nan, 1, 1)):
        expected, _ = run_eagerly(program, [x])
        actual = run_normal_form(normal, list(expected), {trace.inputs[0]: x})
        assert_close("normal form", actual, expected, only_where_finite=True)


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
