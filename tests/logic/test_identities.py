"""Spellings that are proved equal, each with a near miss that the prover alone must not accept."""

import functools
import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.distributions import Categorical, Normal

import structeq
from tests.logic.long_axes import LONG, is_proved
from tests.oracles import unchecked

LOWEST = torch.finfo(torch.float32).min


def examples_for(program, rows=3, columns=5, height=4, width=6):
    """The name of an argument says what it is given."""
    torch.manual_seed(0)
    makers = {
        "x": lambda: torch.randn(rows, columns),
        "y": lambda: torch.randn(rows, columns),
        "gx": lambda: torch.randn(rows, columns, requires_grad=True),
        "image": lambda: torch.randn(2, 3, height, width),
        "gimage": lambda: torch.randn(2, 3, height, width, requires_grad=True),
        "labels": lambda: torch.randint(columns, [rows]),
    }
    return [makers[argument]() for argument in inspect.signature(program).parameters]


def long_examples_for(program):
    return examples_for(program, LONG, LONG + 2, 2 * LONG, 6 * LONG)


def stable_softplus(x):
    return x.clamp(min=0) + (-x.abs()).exp().log1p()


def loss_from_the_others(x, labels, softplus=stable_softplus):
    is_label = F.one_hot(labels, x.shape[1]).bool()
    return softplus(x.exp().masked_fill(is_label, 0).sum(1).log() - x.gather(1, labels[:, None])[:, 0])


def checking_labels(lowest):
    def program(x, labels):
        assert (labels * (labels != -100)).min() >= lowest
        return F.cross_entropy(x, labels, reduction="none")

    return program


def doubling_unless(shortcut):
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.square().sum()

        @staticmethod
        def backward(ctx, dy):
            dx = 2 * ctx.saved_tensors[0]
            return dx if dy == shortcut else dx * dy

    return Double.apply


def skipping(formula, shortcut, at):
    """The reference, a branch on a scalar that skips some of its work, and the same branch at another value."""

    def branching(value):
        return lambda x, y: torch.where(y[0, 0] == value, shortcut(x), formula(x, y[0, 0])).softmax(1)

    return lambda x, y: formula(x, y[0, 0]).softmax(1), branching(at), branching(at + 1)


def corners(image):
    return [image[..., row::2, column::2] for row in (0, 1) for column in (0, 1)]


def at(x, index):
    return x.gather(1, index[:, None])[:, 0]


def entropy(logits):
    return logits.logsumexp(1) - (logits.softmax(1) * logits).sum(1)


def kahans_expm1(x, at_zero=lambda x: x):
    u = x.exp()
    return torch.where(u == 1, at_zero(x), (u - 1) * (x / torch.where(u == 1, 2, u).log()))


def masked_mean(guarded):
    return lambda gx, y: guarded((gx * (y > 0)).sum(1), (y > 0).sum(1))


def scaled_by_peak(instead_of_zero, up_to):
    def program(x):
        scale = x.abs().amax(1, keepdim=True) / 127
        return x / torch.where(scale <= up_to, instead_of_zero, scale)

    return program


def attention(scale):
    """Its values are narrower than its keys, so torch scales queries and keys by the root."""
    return lambda gimage: F.scaled_dot_product_attention(gimage, gimage.flip(1), gimage[..., :3], scale=scale)


# The reference, another spelling of it, and a near miss.
TRIPLES = {
    "softplus_of_a_logarithm": (
        lambda x, labels: -at(x.log_softmax(1), labels),
        loss_from_the_others,
        lambda x, labels: loss_from_the_others(x, labels, lambda r: stable_softplus(-r)),
    ),
    "assertion_on_the_least_label": (
        lambda x, labels: F.cross_entropy(x, labels, reduction="none"),
        checking_labels(0),
        checking_labels(1),
    ),
    "backward_that_skips_a_multiplication": (lambda gx: gx.square().sum(), doubling_unless(1), doubling_unless(2)),
    "skipped_temperature": skipping(lambda x, s: x / s, lambda x: x, at=1),
    "skipped_bonus": skipping(lambda x, s: x + s * x.tanh(), lambda x: x, at=0),
    "norm_that_was_divided_by": (
        lambda gx: gx / gx.norm(dim=1, keepdim=True),
        lambda gx: gx * gx.square().sum(1, keepdim=True).rsqrt(),
        lambda gx: gx * gx.square().sum(1, keepdim=True).rsqrt().detach(),
    ),
    "zero_that_was_not_divided_by": (
        lambda x, y: torch.where(y == 0, 1.0, y) / x,
        lambda x, y: (y + (y == 0)) / x,
        lambda x, y: y / x,
    ),
    "factor_in_a_comparison": (
        lambda x, y: torch.minimum(x * y, 2 * y),
        lambda x, y: y * torch.where(y > 0, x.clamp(max=2), x.clamp(min=2)),
        lambda x, y: y * x.clamp(max=2),
    ),
    "double_angle": (lambda x: x.sin() ** 2, lambda x: (1 - (2 * x).cos()) / 2, lambda x: (1 + (2 * x).cos()) / 2),
    "triple_angle": (
        lambda gx: (3 * gx).sin(),
        lambda gx: 3 * gx.sin() - 4 * gx.sin() ** 3,
        lambda gx: 3 * gx.sin() - 4 * gx.cos() ** 3,
    ),
    "sum_of_two_multiples_of_an_angle": (
        lambda x: (7 * x).cos(),
        lambda x: (2 * x).cos() * (5 * x).cos() + (-2 * x).sin() * (5 * x).sin(),
        lambda x: (2 * x).cos() * (5 * x).cos() + (2 * x).sin() * (5 * x).sin(),
    ),
    "gradient_of_i0": (lambda gx: gx.i0(), lambda gx: (-gx).i0(), lambda gx: 2 * gx.i0().detach() - gx.i0()),
    "root_of_a_square": (lambda x, y: (x - y).abs(), lambda x, y: (x - y).square().sqrt(), lambda x, y: x - y),
    "expm1_by_hand": (lambda x: x.expm1(), kahans_expm1, lambda x: kahans_expm1(x, torch.ones_like)),
    "sigmoid_above_a_half": (lambda x: x > 0, lambda x: x.sigmoid() > 0.5, lambda x: x.sigmoid() >= 0.5),
    "fmax": (lambda x, y: x.maximum(y), lambda x, y: x.fmax(y), lambda x, y: x.fmin(y)),
    "gradient_of_fmin": (
        (lambda gx, y: torch.where(gx <= y, gx, y)) if torch.__version__ < "2.14" else lambda gx, y: gx.minimum(y),
        lambda gx, y: gx.fmin(y),
        lambda gx, y: torch.where(gx < y, gx, y),
    ),
    "count_that_is_clamped": (
        masked_mean(torch.div),
        masked_mean(lambda total, count: total / count.clamp(min=1)),
        masked_mean(lambda total, count: total / count.clamp(min=2)),
    ),
    "count_that_is_tested": (
        masked_mean(torch.div),
        masked_mean(lambda total, count: total * torch.where(count == 0, 0, 1 / count)),
        masked_mean(lambda total, count: total * torch.where(count <= 1, 0, 1 / count)),
    ),
    "scale_that_is_tested": (scaled_by_peak(0, up_to=-1), scaled_by_peak(1, up_to=0), scaled_by_peak(1, up_to=1e-9)),
    "root_of_a_scale": (
        lambda gimage: (gimage @ gimage.flip(1).mT * 24**-0.5).softmax(-1) @ gimage[..., :3],
        attention(24**-0.5),
        attention(24**-0.25),
    ),
    "i0_is_even": (lambda x, y: (x - y).i0(), lambda x, y: (y - x).i0(), lambda x, y: (x + y).i0()),
    "mish": (
        lambda gx: F.mish(gx),
        lambda gx: gx * gx.exp().log1p().tanh(),
        lambda gx: gx * F.softplus(gx, 1, 2).tanh(),
    ),
    "logaddexp_in_base_two": (
        lambda gx, y: torch.logaddexp2(gx, y),
        lambda gx, y: (gx.exp2() + y.exp2()).log2(),
        lambda gx, y: torch.logaddexp(gx, y),
    ),
    "clamp_at_the_lowest_float": (lambda x: x.clamp(min=LOWEST), lambda x: x + 0, lambda x: x.clamp(min=-1e30)),
    "maxima_in_another_order": (
        lambda image: F.max_pool2d(image, 2),
        lambda image: functools.reduce(torch.maximum, corners(image)[::-1]),
        lambda image: functools.reduce(torch.maximum, corners(image)[1:]),
    ),
    "running_minimum_over_tiles": (
        lambda image: image.amin(-1),
        lambda image: functools.reduce(torch.minimum, image.chunk(3, -1)).amin(-1),
        lambda image: functools.reduce(torch.maximum, image.chunk(3, -1)).amin(-1),
    ),
    "relu_before_a_maximum": (lambda x: x.relu().amax(1), lambda x: x.amax(1).relu(), lambda x: x.amax(1)),
    "greatest_magnitude": (
        lambda x: x.abs().amax(1),
        lambda x: torch.maximum(x.amax(1), -x.amin(1)),
        lambda x: x.amax(1).abs(),
    ),
    "magnitudes_padded_with_zeros": (
        lambda x: x.abs().amax(1),
        lambda x: F.pad(x, (0, 3)).abs().amax(1),
        lambda x: F.pad(x, (0, 3), value=1e-9).abs().amax(1),
    ),
    "comparison_with_the_lowest_float": (lambda x: x >= LOWEST, lambda x: x == x, lambda x: x > LOWEST),
    "rank_of_probabilities": (
        lambda x, y: x.softmax(1).topk(2).indices,
        lambda x, y: (x / 2 + y[:, :1]).sigmoid().topk(2).indices,
        lambda x, y: (x * y[:, :1]).topk(2).indices,
    ),
    "rank_along_another_axis": (
        lambda x: x.argmax(1),
        lambda x: x.log_softmax(1).argmax(1),
        lambda x: x.softmax(0).argmax(1),
    ),
    "rank_of_pieces": (
        lambda x, y: torch.cat([x, y], 1).argmax(1),
        lambda x, y: torch.cat([x + 1, y + 1], 1).argmax(1),
        lambda x, y: torch.cat([x + 1, y + 2], 1).argmax(1),
    ),
    "rank_of_sums": (
        lambda image: image.sum(3).argmax(1),
        lambda image: image.mean(3).argmax(1),
        lambda image: image.exp().sum(3).argmax(1),
    ),
    "padded_argmax": (
        lambda x: x.argmax(1),
        lambda x: F.pad(x, (0, 3), value=-torch.inf).argmax(1),
        lambda x: F.pad(x, (0, 3), value=-1e9).argmax(1),
    ),
    "maximum_at_its_index": (
        lambda gx: gx.max(1).values,
        lambda gx: at(gx, gx.argmax(1)),
        lambda gx: at(gx, gx.argmin(1)),
    ),
    "maximum_of_maxima": (
        lambda x, y: torch.cat([x, y], 1).amax(),
        lambda x, y: torch.maximum(x.amax(1), y.amax(1)).amax(),
        lambda x, y: torch.maximum(x.amax(1), y.amax(1)).amin(),
    ),
    "max_pooling": (
        lambda image: F.max_pool2d(image, 2),
        lambda image: torch.stack(corners(image)).amax(0),
        lambda image: torch.stack(corners(image)[1:]).amax(0),
    ),
    "upsampling": (
        lambda gimage: F.interpolate(gimage, scale_factor=(2, 3)),
        lambda gimage: gimage.repeat_interleave(2, 2).repeat_interleave(3, 3),
        lambda gimage: gimage.repeat(1, 1, 2, 3),
    ),
    "adaptive_pooling": (
        lambda gimage: F.adaptive_avg_pool2d(gimage, [size // 2 for size in gimage.shape[2:]]),
        lambda gimage: sum(corners(gimage)) / 4,
        lambda gimage: sum(corners(gimage)[1:]) / 3,
    ),
    "reflection": (
        lambda gx: F.pad(gx, (2, 0), mode="reflect"),
        lambda gx: torch.cat([gx[:, 1:3].flip(1), gx], 1),
        lambda gx: F.pad(gx, (2, 0), mode="replicate"),
    ),
    "distributions_validate_their_arguments": (
        lambda gx, y: Normal(gx, y.exp()).entropy().sum(1) + Categorical(logits=y).entropy() * gx.sum(1),
        lambda gx, y: Normal(0.0, y.exp()).entropy().sum(1) + entropy(y) * gx.sum(1),
        lambda gx, y: Normal(0.0, y.exp()).entropy().sum(1) + (y.logsumexp(1) - y.mean(1)) * gx.sum(1),
    ),
}


@pytest.mark.parametrize("name", TRIPLES)
def test_a_spelling_is_proved_and_its_near_miss_is_not(name):
    reference, right, wrong = TRIPLES[name]
    inputs = examples_for(reference)
    report = unchecked(reference, right, inputs)
    assert report.verdict == "equivalent", report
    assert unchecked(reference, wrong, inputs).verdict != "equivalent"


@pytest.mark.parametrize("name", TRIPLES)
def test_a_spelling_is_proved_and_its_near_miss_is_not_on_long_axes(name):
    reference, right, wrong = TRIPLES[name]
    assert is_proved(reference, right, long_examples_for(reference))
    assert not is_proved(reference, wrong, long_examples_for(reference))


def masked(x, y):
    return x + torch.where(y > 0, LOWEST, 0.0)


def distances(x):
    return (x[:, None] - x).norm(dim=-1)


LOOKALIKES = {
    "clamp_of_two_masks": (
        lambda x, y: masked(masked(x, y), y).clamp(min=LOWEST),
        lambda x, y: masked(masked(x, y), y),
    ),
    "floor_that_may_be_infinite": (lambda x, y: x.maximum(torch.where(y > 9, torch.inf, LOWEST)), lambda x, y: x + 0),
    "mask_that_arrives_as_an_input": (lambda x, y: torch.where(x + y > LOWEST, x, 0), lambda x, y: x + 0),
    "table_in_float64": (lambda x: x * (torch.arange(x.shape[1]).double() * -1e38 >= LOWEST), lambda x: x * 1),
    "rank_of_a_masked_row": (lambda x, y: masked(x, y[:, :1]).argmax(1), lambda x, y: x.argmax(1)),
    "signed_values_padded_with_zeros": (lambda x: x.amax(1), lambda x: F.pad(x, (0, 3)).amax(1)),
    "skipped_product_with_nan": (
        lambda x, y: torch.where(y[0, 0] == 0, 0, y[0, 0] * x.acos()),
        lambda x, y: y[0, 0] * x.acos(),
    ),
    "guard_at_a_pole": (lambda x, y: x / y.sum(), lambda x, y: torch.where(y.sum() == 0, 0, x / y.sum())),
    "count_of_other_elements": (
        lambda x, y: x.sum() / (y > 0).sum(),
        lambda x, y: x.sum() / (y > 0).sum().clamp(min=1),
    ),
    "count_of_another_row": (
        lambda x, y: (x * (y > 0)).sum(1) / (y > 0).sum(1, keepdim=True),
        lambda x, y: (x * (y > 0)).sum(1) / (y > 0).sum(1, keepdim=True).clamp(min=1),
    ),
    "terms_that_cancel": (
        lambda x: x / x.sum().sqrt(),
        lambda x: x / torch.where(x.sum() > 0, x.sum(), 1).sqrt(),
    ),
    "quotient_that_is_not_shown": (
        lambda x: torch.where(x.abs().sum() > 0, x / x.abs().sum(), 0),
        lambda x: torch.where(x.abs().sum() > 0, x / x.abs().sum(), 1),
    ),
    "fmax_skips_nan": (lambda x, y: x.log().fmax(y), lambda x, y: x.log().maximum(y)),
    "guard_that_a_gradient_has_too": (
        lambda gx: 1 / distances(gx),
        lambda gx: (1 / distances(gx)).masked_fill(distances(gx) == 0, 0),
    ),
}


@pytest.mark.parametrize("name", LOOKALIKES)
def test_a_lookalike_is_not_proved(name):
    reference, production = LOOKALIKES[name]
    assert unchecked(reference, production, examples_for(reference)).verdict != "equivalent"
    assert not is_proved(reference, production, long_examples_for(reference))


def test_a_clamp_of_computed_values_at_the_lowest_float_is_an_assumption():
    report = structeq.compare(lambda x: (2 * x).clamp(min=LOWEST), lambda x: 2 * x, [torch.randn(3, 5)])
    assert report.verdict == "equivalent" and "far below 1e30" in str(report)


def test_the_gradient_of_a_clamp_at_the_lowest_float_is_proved_if_it_passes_at_the_bound():
    """It does up to torch 2.13."""
    at_bound = torch.tensor(LOWEST, requires_grad=True)
    (passes,) = torch.autograd.grad(at_bound.clamp(min=LOWEST), at_bound)

    def reference(x):
        return Categorical(logits=x).entropy()

    def holding_the_probabilities_fixed(x):
        return x.logsumexp(1) - (x.softmax(1).detach() * x).sum(1)

    inputs = [torch.randn(3, 5, requires_grad=True)]
    report = unchecked(reference, entropy, inputs)
    assert report.verdict == ("equivalent" if passes else "unknown"), report
    assert unchecked(reference, holding_the_probabilities_fixed, inputs).verdict != "equivalent"


def test_a_kernel_that_trusts_its_strides_gives_no_false_counterexample():
    """The graph's expanded gradient must not reach `native_group_norm_backward` as it is."""

    class GroupNorm(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return F.group_norm(x, 1)

        @staticmethod
        def backward(ctx, dy):
            with torch.enable_grad():
                x = ctx.saved_tensors[0].detach().requires_grad_()
                return torch.autograd.grad(F.layer_norm(x, x.shape[1:]), x, dy.contiguous() * 3 / 3)

    inputs = [torch.randn(2, 3, 4, 6, requires_grad=True)]
    report = structeq.compare(lambda x: F.group_norm(x, 1), GroupNorm.apply, inputs)
    assert report.verdict == "equivalent" and "bug in structeq" not in str(report)
