"""Ops with rules of their own against hand-written formulas, on a long axis. Each has a near miss."""

import math

import pytest
import torch
import torch.nn.functional as F

import structeq
from structeq.normalise import Constants, normalise
from structeq.normalise.other_factors import row_of_other_factors
from structeq.options import Options
from structeq.pipeline import compare_pair
from structeq.programs.loading import FilePair
from tests.logic.long_axes import LONG, is_proved
from tests.logic.test_identities import LOWEST, examples_for
from tests.logic.test_operators import check
from tests.oracles import traced


def prefixes(x, padding, diagonal=0):
    is_seen = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).tril(diagonal)
    return x[:, None].masked_fill(~is_seen, padding)


def two_labels(labels):
    return torch.stack([labels, labels.flip(0)], 1)


def doubled(x, near=0.75):
    padded = torch.cat([x[:, :1], x, x[:, -1:]], 1)
    return torch.stack([torch.lerp(side, x, near) for side in (padded[:, :-2], padded[:, 2:])], 2).flatten(1)


def by_label(x, labels, how, start=0.0, **options):
    return torch.full([x.shape[1]], start).scatter_reduce(0, labels, x[:, 0], how, **options)


def has_label(x, labels):
    return F.one_hot(labels, x.shape[1]).bool()


def spectrum(x, norm=None):
    return torch.view_as_real(torch.fft.rfft(x, norm=norm))


# The names of the arguments choose the inputs, as in `test_identities.py`.
TRIPLES = {
    "positive_product": (
        lambda gx: gx.sigmoid().prod(1),
        lambda gx: F.logsigmoid(gx).sum(1).exp(),
        lambda gx: F.logsigmoid(gx).sum(1).detach().exp() + 0 * gx.sum(1),
    ),
    "product_of_products": (lambda x: x.prod(), lambda x: x.prod(1).prod(0), lambda x: x.prod(1).abs().prod(0)),
    "product_of_a_mask": (
        lambda x: (x > 0).cumprod(1),
        lambda x: ((x <= 0).cumsum(1) == 0).long(),
        lambda x: ((x < 0).cumsum(1) == 0).long(),
    ),
    "signed_product": (
        lambda x: x.prod(1),
        lambda x: x[:, :40].prod(1) * x[:, 40:].prod(1),
        lambda x: x[:, :40].prod(1) * x[:, 40:].abs().prod(1),
    ),
    "product_with_zeros": (
        lambda x: x.relu().prod(1),
        lambda x: x.relu().cumprod(1)[:, -1],
        lambda x: torch.where(x > 0, x, 1).prod(1),
    ),
    "running_product": (
        lambda gx: gx.sigmoid().cumprod(1),
        lambda gx: F.logsigmoid(gx).cumsum(1).exp(),
        lambda gx: F.logsigmoid(gx).flip(1).cumsum(1).flip(1).exp(),
    ),
    "logcumsumexp_from_the_end": (
        lambda gx: gx.flip(1).logcumsumexp(1).flip(1),
        lambda gx: gx.exp().flip(1).cumsum(1).flip(1).log(),
        lambda gx: gx.exp().cumsum(1).log(),
    ),
    "logcumsumexp_of_a_masked_start": (
        lambda x, y: torch.where(y > 0, LOWEST, x).logcumsumexp(1),
        lambda x, y: torch.where(-y < 0, LOWEST, x).logcumsumexp(1),
        lambda x, y: torch.where(y > 0, 0, x.exp()).cumsum(1).log(),
    ),
    "cummax": (
        lambda x: x.cummax(1).values,
        lambda x: prefixes(x, -math.inf).amax(2),
        lambda x: prefixes(x, -math.inf, 1).amax(2),
    ),
    "cummin": (
        lambda x: tuple(x.cummin(1)),
        lambda x: (-(-x).cummax(1)[0], (-x).cummax(1)[1]),
        lambda x: tuple(x.cummax(1)),
    ),
    "adaptive_maximum": (
        lambda x: F.adaptive_max_pool1d(x, 1),
        lambda x: x.amax(1, keepdim=True),
        lambda x: x[:, 1:].amax(1, keepdim=True),
    ),
    "nan_to_num": (lambda gx: gx.tanh().nan_to_num(), lambda gx: gx.tanh(), lambda gx: gx.tanh().nan_to_num().relu()),
    "nan_to_num_of_a_mask": (
        lambda x, y: x.masked_fill(y > 0, -math.inf).nan_to_num(neginf=-7),
        lambda x, y: x.masked_fill(y > 0, -7),
        lambda x, y: x.masked_fill(y > 0, 0),
    ),
    "hypot": (lambda gx, y: gx.hypot(y), lambda gx, y: (gx * gx + y * y).sqrt(), lambda gx, y: gx.abs() + y.abs()),
    "atan2": (
        lambda x, y: (x.atan2(y.exp()), x.atan2(y)),
        lambda x, y: ((x / y.exp()).atan(), x.atan2(y)),
        lambda x, y: ((x / y.exp()).atan(), (x / y).atan()),
    ),
    "copysign": (
        lambda x: (x.abs() - 1).relu().copysign(x),
        lambda x: (x.abs() - 1).relu() * x.sign(),
        lambda x: (x.abs() - 1).relu().copysign(-x),
    ),
    "sign_of_zero": (
        lambda x, y: x.copysign(y),
        lambda x, y: (-x).copysign(y),
        lambda x, y: x.abs().where(y >= 0, -x.abs()),
    ),
    "weight_norm": (
        lambda gx, y: torch._weight_norm(gx, y[:, :1].clone(), 0),
        lambda gx, y: gx * y[:, :1] / gx.square().sum(1, keepdim=True).sqrt(),
        lambda gx, y: gx * y[:, :1] / gx.detach().square().sum(1, keepdim=True).sqrt(),
    ),
    "embedding_bag": (
        lambda gx, labels: F.embedding_bag(two_labels(labels), gx.T),
        lambda gx, labels: F.embedding(two_labels(labels), gx.T).mean(1),
        lambda gx, labels: F.embedding(two_labels(labels), gx.T, padding_idx=0).mean(1),
    ),
    "mean_by_label": (
        lambda gx, labels: by_label(gx, labels, "mean", include_self=False),
        lambda gx, labels: by_label(gx, labels, "sum") / has_label(gx, labels).sum(0).clamp(min=1),
        lambda gx, labels: by_label(gx, labels, "mean"),
    ),
    "maximum_by_label": (
        lambda x, labels: by_label(x, labels, "amax", -math.inf),
        lambda x, labels: x[:, :1].where(has_label(x, labels), -math.inf).amax(0),
        lambda x, labels: by_label(x, labels, "amax", 0.0),
    ),
    "linear_upsampling": (
        lambda gx: F.interpolate(gx[None], scale_factor=2, mode="linear")[0],
        lambda gx: doubled(gx),
        lambda gx: doubled(gx, 0.5),
    ),
    "normalised_transform": (
        lambda x: spectrum(x, "forward"),
        lambda x: spectrum(x) / x.shape[1],
        lambda x: spectrum(x, "ortho"),
    ),
    "difference_of_angles": (
        lambda gx, y: (gx - y).cos(),
        lambda gx, y: gx.cos() * y.cos() + gx.sin() * y.sin(),
        lambda gx, y: gx.cos() * y.cos() - gx.sin() * y.sin(),
    ),
    "right_angle": (lambda x: (x + math.pi / 2).sin(), lambda x: x.cos(), lambda x: (x - math.pi / 2).sin()),
}


@pytest.mark.parametrize("name", TRIPLES)
def test_a_formula_is_proved_and_its_near_miss_is_not(name):
    reference, right, wrong = TRIPLES[name]
    inputs = examples_for(reference, 3, LONG)
    assert is_proved(reference, right, inputs)
    assert not is_proved(reference, wrong, inputs)


def test_an_input_whose_example_holds_nan_may_be_nan():
    x = torch.randn(3, LONG)
    assert is_proved(lambda x: x.nansum(1), lambda x: x.sum(1), [x])
    x[1, 2] = torch.nan
    assert not is_proved(lambda x: x.nansum(1), lambda x: x.sum(1), [x])
    assert is_proved(lambda x: x.nansum(1), lambda x: x.where(x == x, 0).sum(1), [x])


def test_memory_that_nobody_filled_is_no_example_of_nan(tmp_path):
    source = "import torch\ndef forward(x):\n    return x.{}(1)\ndef get_inputs():\n    return [{}]\n"
    for example, is_equal in (("torch.empty(3, 5) * 2", True), ("torch.full((3, 5), torch.nan)", False)):
        for name in ("nansum", "sum"):
            (tmp_path / f"{name}.py").write_text(source.format(name, example))
        report = compare_pair(FilePair(tmp_path / "nansum.py", tmp_path / "sum.py", [], {}), Options(blames=False))
        assert (report.verdict == "equivalent") == is_equal


def has_no_float_call(program, inputs):
    nodes = normalise(traced(program, inputs).graph, Constants()).nodes
    return not any(node.op == "call" and node.dtype.is_floating_point for node in nodes)


def test_a_long_product_is_exact_at_zeros_signs_and_infinities():
    x = torch.rand(6, LONG, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) + 0.6
    x[1, :7], x[2, 50:], x[3, 60], x[4, ::50] = -x[1, :7], -x[2, 50:], 0, 0
    assert check(lambda *tensors: [tensors[0].prod(1), tensors[0].cumprod(1)], [x[2:5].clone().requires_grad_()])
    x[:3, 90], x[5, 3] = math.inf, -math.inf
    assert check(lambda x: [x.cumprod(1).clamp(-9, 9), x.prod(1).sign()], [x])


@pytest.mark.parametrize(
    "slip", [{}, {"first": 1}, {"second": 0}, {"padding": torch.zeros}, {"axis": 0}, {"other": torch.neg}], ids="".join
)
def test_only_the_product_of_the_other_factors_is_taken_for_it(slip):
    def others(x, first=0, second=1, padding=torch.ones, axis=1, other=lambda x: x):
        before, after = x.narrow(1, first, 3), other(x).narrow(1, second, 3).flip(1)
        before, after = (torch.cat([padding(4, 1, dtype=x.dtype), part], 1) for part in (before, after))
        return before.cumprod(axis) * after.cumprod(1).flip(1)

    x = torch.randn(4, 4, dtype=torch.float64)
    assert any(map(row_of_other_factors, traced(lambda x: others(x, **slip), [x]).graph.nodes)) == (not slip)
    assert check(lambda x: [others(x, **slip)], [x])


@pytest.mark.parametrize(
    ("offsets", "options"),
    [
        ([0, 2, 2, 3, 4], {"mode": "mean"}),
        ([0, 3], {"mode": "max"}),
        ([0, 2, 4, 6], {"mode": "mean", "padding_idx": 1, "include_last_offset": True}),
        ([0, 1, 1, 1, 1, 2, 3, 4, 4, 6], {"mode": "sum", "padding_idx": 1}),
    ],
)
def test_bags_with_fixed_offsets_are_what_the_kernel_computes(offsets, options):
    def program(*tensors):
        table, index, weights = tensors
        own = {"per_sample_weights": weights} if options["mode"] == "sum" else {}
        return [F.embedding_bag(index, table, torch.tensor(offsets), **options, **own)]

    table, weights = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((4, 3), (6,)))
    table.detach()[3, 0] = table.detach()[1, 0]  # a tie
    inputs = [table, torch.tensor([1, 1, 3, 1, 0, 3]), weights]
    assert check(program, inputs) and has_no_float_call(program, inputs)


@pytest.mark.parametrize("offsets", [[0, 4, 2], [0, 2, 4]], ids=["falling", "short of the end"])
def test_bags_on_which_the_kernels_disagree_have_no_rule(offsets):
    def program(table, index):
        return F.embedding_bag(index, table, torch.tensor(offsets), include_last_offset=offsets[-1] == 4)

    assert not has_no_float_call(program, [torch.randn(4, 3), torch.zeros(6, dtype=torch.int64)])


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize("share", [1, 0.5])
def test_a_clamp_before_a_cast_to_float8_goes_only_where_the_cast_saturates(dtype, share):
    bound = torch.finfo(dtype).max * share

    def plain(x):
        return x.to(dtype).float()

    def clamped(x):
        return plain(x.clamp(-bound, bound))

    beyond = torch.tensor([-1e9, 1e9])
    is_proved = structeq.compare(clamped, plain, [torch.randn(200)], timeout=5).passed
    assert is_proved == torch.equal(clamped(beyond), plain(beyond))
