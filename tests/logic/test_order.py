"""Facts about sorting orders and maxima on long axes, held against real execution, with ties too."""

import pytest
import torch

from tests.logic.long_axes import LONG, check_triple, is_proved
from tests.logic.test_identities import examples_for


def there_and_back(x, y, back=lambda order: order.argsort(1)):
    order = y.argsort(1)
    return x.gather(1, order).tanh().gather(1, back(order))


def scattered_inverse(order):
    return torch.empty_like(order).scatter(1, order, torch.arange(order.shape[1]).expand_as(order))


def rising(x):
    return x.sort(1).values


def shifted(x):
    return x - x.amax(1, True)


TRIPLES = {
    "sum_in_any_order": (
        lambda gx: gx.exp().sum(1),
        lambda gx: rising(gx).exp().sum(1),
        lambda gx: gx.topk(LONG - 1, 1).values.exp().sum(1),
    ),
    "two_rows_in_one_order": (
        lambda x, y: (x * y).sum(1),
        lambda x, y: (x.gather(1, y.argsort(1)) * y.gather(1, y.argsort(1))).sum(1),
        lambda x, y: (rising(x) * rising(y)).sum(1),
    ),
    "order_of_each_row": (
        lambda x: x.sum(),
        lambda x: rising(x).sum(0).sum(),
        lambda x: rising(x).sum(0).square().sum().sqrt(),
    ),
    "undone_by_sorting": (
        lambda gx, y: gx.tanh(),
        there_and_back,
        lambda gx, y: there_and_back(gx, y, lambda order: order.argsort(1, descending=True)),
    ),
    "undone_by_scattering": (
        lambda gx, y: gx.tanh(),
        lambda gx, y: there_and_back(gx, y, scattered_inverse),
        lambda gx, y: there_and_back(gx, y, lambda order: order),
    ),
    "ends_of_a_sorted_row": (
        lambda x: x.amax(1) - x.amin(1),
        lambda x: rising(x)[:, -1] - rising(x)[:, 0],
        lambda x: rising(x)[:, -2] - rising(x)[:, 0],
    ),
    "greatest_from_either_end": (
        lambda x: x.topk(3, 1).values,
        lambda x: rising(x).flip(1)[:, :3],
        lambda x: rising(x)[:, -3:],
    ),
    "kth_value": (lambda x: rising(x)[:, 4], lambda x: x.kthvalue(5, 1).values, lambda x: x.kthvalue(4, 1).values),
    "median": (
        lambda x: rising(x[:, 1:])[:, LONG // 2 - 1],
        lambda x: x[:, 1:].median(1).values,
        lambda x: -(-x[:, 1:]).median(1).values,
    ),
    "sum_of_the_greatest": (
        lambda x: x.topk(9, 1).values.sum(1),
        lambda x: x.sum(1) - rising(x).cumsum(1)[:, -10],
        lambda x: x.sum(1) - rising(x).cumsum(1)[:, -9],
    ),
    "sorted_row_in_parts": (
        lambda x, y: x.sum(1),
        lambda x, y: sum(part.sum(1) for part in x.gather(1, y.argsort(1)).split(40, 1)),
        lambda x, y: x.gather(1, y.argsort(1))[:, :40].sum(1) + x.gather(1, (-y).argsort(1))[:, :-40].sum(1),
    ),
    "mass_from_either_end": (
        lambda x: x.softmax(1).sort(1, descending=True).values.cumsum(1).flip(1),
        lambda x: 1 - rising(x.softmax(1)).cumsum(1) + rising(x.softmax(1)),
        lambda x: 1 - rising(x.softmax(1)).cumsum(1),
    ),
    "gaps_add_up": (
        lambda x: x.amax(1) - x.amin(1),
        lambda x: rising(x).diff(dim=1).sum(1),
        lambda x: rising(x).diff(dim=1)[:, 1:].sum(1),
    ),
    "sum_bounds_its_terms": (
        lambda gx: gx.softmax(1),
        lambda gx: gx.softmax(1).where(gx.softmax(1) <= 1, 1.0),
        lambda gx: gx.softmax(1).clamp(max=0.05),
    ),
    "log_of_a_sum_bounds_its_exponents": (
        lambda x: x.log_softmax(1),
        lambda x: x.log_softmax(1).clamp(max=0),
        lambda x: x.log_softmax(1).clamp(max=-3),
    ),
    "signed_sum_bounds_nothing": (
        lambda x: x.square() / (x.square().sum(1, True) + 1) + x.minimum(x.sum(1, True)),
        lambda x: (x.square() / (x.square().sum(1, True) + 1)).clamp(max=1) + x.minimum(x.sum(1, True)),
        lambda x: x.square() / (x.square().sum(1, True) + 1) + x,
    ),
    "scaled_by_the_greatest_magnitude": (
        lambda x: x / (x.abs().amax(1, True) + 0.001),
        lambda x: (x / (x.abs().amax(1, True) + 0.001)).clamp(-1, 1),
        lambda x: (x / (x.abs().amax(1, True) + 0.001)).clamp(-0.99, 1),
    ),
    "scale_with_a_floor": (
        lambda x: 448 * x / x.abs().amax(1, True).clamp(min=0.5),
        lambda x: (x / (x.abs().amax(1, True).clamp(min=0.5) / 448)).clamp(-448, 448),
        lambda x: (x / (x.abs().amax(1, True).clamp(min=0.5) / 448)).clamp(-447, 448),
    ),
    "maximum_bounds_no_magnitude": (
        lambda x: x / x.amax(1, True).clamp(min=0.5),
        lambda x: (x / x.amax(1, True).clamp(min=0.5)).clamp(max=1),
        lambda x: (x / x.amax(1, True).clamp(min=0.5)).clamp(-1, 1),
    ),
    "sorted_values_rise": (
        lambda x: rising(x)[:, 9],
        lambda x: rising(x)[:, 9].maximum(rising(x)[:, 4]),
        lambda x: rising(x)[:, 9].maximum(rising(x)[:, 14]),
    ),
    "maximum_bounds_its_terms": (
        lambda x: shifted(x),
        lambda x: shifted(x).clamp(max=0),
        lambda x: shifted(x).clamp(max=-0.01),
    ),
    "maximum_bounds_no_other_terms": (
        lambda x: x[:, 1:].amax(1, True).expand(-1, LONG - 1),
        lambda x: x[:, 1:].maximum(x[:, 1:].amax(1, True)),
        lambda x: x[:, 1:].maximum(x[:, 1:].amax(1, True).flip(0)),
    ),
    "maximum_is_attained": (
        lambda x: shifted(x).exp().sum(1),
        lambda x: shifted(x).exp().sum(1).clamp(min=1),
        lambda x: (shifted(x) - 9).exp().sum(1).clamp(min=1) * torch.tensor(9.0, dtype=torch.float64).exp(),
    ),
    "value_at_the_argmax": (
        lambda x: x.amax(1, True),
        lambda x: x.gather(1, x.argmax(1, True)),
        lambda x: x.gather(1, x.abs().argmax(1, True)),
    ),
    "maximum_of_a_rising_function": (
        lambda x: x.tanh().amax(1),
        lambda x: x.amax(1).tanh(),
        lambda x: x.abs().amax(1).tanh(),
    ),
    "maximum_of_a_falling_function": (
        lambda x: (1 / (1 + x.exp())).amax(1),
        lambda x: 1 / (1 + x.amin(1).exp()),
        lambda x: 1 / (1 + x.amax(1).exp()),
    ),
    "maximum_times_a_factor": (
        lambda x, y: (x * y[:, :1].exp()).amax(1) + (x * y[:, :1]).amax(1),
        lambda x, y: x.amax(1) * y[:, 0].exp() + (x * y[:, :1]).amax(1),
        lambda x, y: x.amax(1) * y[:, 0].exp() + x.amax(1) * y[:, 0],
    ),
    "first_of_equals": (
        lambda x: x.argmax(1),
        lambda x: x.argsort(dim=1, descending=True, stable=True)[:, 0],
        lambda x: x.argsort(dim=1, stable=True)[:, -1],
    ),
}


@pytest.mark.parametrize("name", TRIPLES)
def test_a_fact_is_proved_and_its_near_miss_is_not(name):
    check_triple(*TRIPLES[name], examples_for(TRIPLES[name][0], 8, LONG))


@pytest.mark.parametrize(
    "ranking",
    [lambda x: x.argsort(1, descending=True)[:, :3], lambda x: x.topk(3, 1).indices],
    ids=["unstable", "topk"],
)
def test_an_unstable_ranking_is_not_the_stable_one(ranking):
    """torch promises no order among equals, whatever its kernel for the CPU does."""
    assert not is_proved(
        lambda x: x.argsort(dim=1, descending=True, stable=True)[:, :3], ranking, [torch.randn(3, LONG)]
    )


def test_a_guarded_share_is_not_bounded_where_its_sum_is_zero():
    def share(x, otherwise):
        total = x.square().sum(1, True)
        return torch.where(total > 0, x.square() / total, otherwise)

    x = torch.randn(3, LONG)
    assert not is_proved(lambda x: share(x, 5.0), lambda x: share(x, 5.0).clamp(max=1), [x])


@pytest.mark.parametrize("source", ["input", "root"])
def test_a_median_is_not_the_sorted_middle_of_a_row_with_a_nan(source):
    """A sort puts the NaN last, and a median returns it."""
    x = torch.rand(3, LONG)
    x[:, 7] = torch.nan if source == "input" else -1
    row = torch.clone if source == "input" else torch.sqrt
    middle, median = lambda x: rising(row(x))[:, LONG // 2], lambda x: row(x).median(1).values
    assert median(x).isnan().all() and not middle(x).isnan().any()
    assert not is_proved(middle, median, [x])


def test_the_kth_index_is_not_that_of_a_sort():
    x = torch.randn(3, LONG)
    assert not is_proved(lambda x: x.argsort(1)[:, 4], lambda x: x.kthvalue(5, 1).indices, [x])


def test_the_greatest_values_in_no_order_are_not_the_sorted_ones():
    x = torch.randn(3, LONG)
    assert not is_proved(lambda x: x.topk(3, 1).values, lambda x: x.topk(3, 1, sorted=False).values, [x])
