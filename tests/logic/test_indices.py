"""Masks, shifts, prefix sums, `//` and `%` on long axes, held against real execution."""

import collections
import itertools

import pytest
import torch
import torch.nn.functional as F

from tests.logic.long_axes import LONG, check_triple, is_proved
from tests.logic.test_identities import examples_for
from tests.logic.test_operators import check

N = LONG + 3  # a multiple of 4 and of 13


def index():
    return torch.arange(N)


def gap():
    return index()[:, None] - index()


def in_blocks(x, is_exclusive=True):
    tiles = x.view(len(x), 4, -1)
    totals = tiles.sum(2)
    return (tiles.cumsum(2) + (totals.cumsum(1) - totals * is_exclusive)[..., None]).flatten(1)


def segments(x, first=0):
    return x[..., None].expand(-1, -1, N).masked_fill(gap() <= -first, 0).cumsum(1)


def by_difference(x):
    return x.cumsum(1)[..., None] - x.cumsum(1)[:, None]


def square(x):
    return x[0, :, None] * x[1].tanh()


def with_the_gradient_of(other, value):
    return value.detach() + (other - other.detach())


TRIPLES = {
    "suffixes": (
        lambda gx: gx.flip(1).cumsum(1).flip(1),
        lambda gx: gx.sum(1, True) - gx.cumsum(1) + gx,
        lambda gx: gx.sum(1, True) - gx.cumsum(1),
    ),
    "shifted_prefixes": (
        lambda gx: F.pad(gx, (1, -1)).cumsum(1),
        lambda gx: gx.cumsum(1) - gx,
        lambda gx: gx.roll(1, 1).cumsum(1),
    ),
    "prefixes_by_block": (lambda gx: gx.cumsum(1), in_blocks, lambda gx: in_blocks(gx, is_exclusive=False)),
    "weighted_by_position": (
        lambda x: x.cumsum(1).sum(1),
        lambda x: (x * (N - index())).sum(1),
        lambda x: (x * (index() + 1)).sum(1),
    ),
    "exchanged_sums": (
        lambda x, y: (x * y.cumsum(1)).sum(1),
        lambda x, y: (y * (x.sum(1, True) - x.cumsum(1) + x)).sum(1),
        lambda x, y: (y * x.cumsum(1)).sum(1),
    ),
    "half_of_a_square": (
        lambda x: (x * x.cumsum(1)).sum(1),
        lambda x: (x.sum(1).square() + x.square().sum(1)) / 2,
        lambda x: x.sum(1).square() / 2,
    ),
    "decay_between_positions": (
        lambda x: segments(x / 9).exp().tril(),
        lambda x: by_difference(x / 9).exp().tril(),
        lambda x: segments(x / 9, first=1).exp().tril(),
    ),
    "rolled_by_index": (
        lambda gx: gx.roll(5, 1),
        lambda gx: gx[:, (index() - 5) % N],
        lambda gx: gx[:, (index() - 5) % (N - 1)],
    ),
    "transposed_by_index": (
        lambda gx: gx.view(-1, 8, 13).mT.flatten(1),
        lambda gx: gx[:, index() % 8 * 13 + index() // 8],
        lambda gx: gx[:, index() % 13 * 8 + index() // 13],
    ),
    "repeated_by_index": (
        lambda gx: gx[:, : N // 4].repeat_interleave(4, 1),
        lambda gx: gx[:, index() // 4],
        lambda gx: gx[:, index() % (N // 4)],
    ),
    "diagonal_of_two_factors": (
        lambda x: (square(x) * (gap() == 0)).sum(1),
        lambda x: x[0] * x[1].tanh(),
        lambda x: x[1] * x[0].tanh(),
    ),
    "one_index_twice": (
        lambda x: (square(x).exp().diagonal()[:, None] * (gap() >= 0)).sum(0),
        lambda x: square(x).exp().diagonal().flip(0).cumsum(0).flip(0),
        lambda x: (square(x).exp() * (gap() >= 0)).sum(0),
    ),
    "trace_of_a_product": (
        lambda gx: (square(gx) @ square(gx.flip(0))).diagonal().sum(),
        lambda gx: (square(gx) * square(gx.flip(0)).T).sum(),
        lambda gx: (square(gx) * square(gx.flip(0))).sum(),
    ),
    "diagonal_written_in_place": (
        lambda gx: square(gx).fill_diagonal_(0).tanh().sum(1),
        lambda gx: square(gx).tanh().sum(1) - (gx[0] * gx[1].tanh()).tanh(),
        lambda gx: square(gx).tanh().sum(1) - (gx[1] * gx[0].tanh()).tanh(),
    ),
    "wide_windows": (
        lambda gx: gx.unfold(1, 70, 1),
        lambda gx: gx[:, index()[: N - 69, None] + index()[:70]],
        lambda gx: with_the_gradient_of(gx.unfold(1, 70, 1).flip(1), gx.unfold(1, 70, 1)),
    ),
    "divided_by_a_count": (
        lambda x: x.cumsum(1) / (index() + 1),
        lambda x: (x[:, None] * (gap() >= 0)).sum(2) / (gap() >= 0).sum(1),
        lambda x: (x[:, None] * (gap() >= 0)).sum(2) / (gap() > 0).sum(1).clamp(min=1),
    ),
    "a_divisor_that_is_zero_at_one_index": (
        lambda x: x.cumsum(1) - x,
        lambda x: (x[:, None] * (gap() > 0)).sum(2),
        lambda x: (x[:, None] * (gap() > 0)).sum(2) * (index() - 7) / (index() - 7),
    ),
}


@pytest.mark.parametrize("name", TRIPLES)
def test_an_identity_is_proved_and_its_near_miss_is_not(name):
    check_triple(*TRIPLES[name], examples_for(TRIPLES[name][0], 3, N))


def with_added_diagonal(x, offset):
    y = x[0] * 1
    y.diagonal(offset).add_(1)
    return y


@pytest.mark.parametrize("offset", [-3, 0, 2])
def test_long_diagonals_and_wide_windows_are_what_torch_computes(offset):
    x = torch.randn(2, 20, 24, dtype=torch.float64, requires_grad=True)
    assert check(lambda *tensors: [tensors[0].diagonal(offset, 1, 2), tensors[0].diagonal(offset, 2, 1)], [x])
    assert check(lambda *tensors: [with_added_diagonal(tensors[0], offset)], [x])
    row = torch.randn(150 + offset, 2, dtype=torch.float64, requires_grad=True)
    assert check(lambda *tensors: [tensors[0].unfold(0, 70, 1), tensors[0].unfold(-2, 131, 2)], [row])


# Some are one set in several spellings, and some differ from another in a few places only.
MASKS = [
    "i >= j",
    "i + 1 > j",
    "(i > j) | (i == j)",
    "2 * i + 1 > 2 * j",
    "(i // 8 > j // 8) | ((i // 8 == j // 8) & (i % 8 >= j % 8))",
    "(i // 8 > j // 8) | ((i // 8 == j // 8) & (i % 8 > j % 8))",
    "(i >= j) & (j < N - 1)",
    "i > j",
    "(i >= j) & (i != j)",
    "i // 8 == j // 8",
    "(j >= i - i % 8) & (j < i - i % 8 + 8)",
    "(j >= i - i % 8) & (j <= i - i % 8 + 8)",
    "(i - j).abs() < 3",
    "(i - j < 3) & (j - i <= 2)",
    "(i - j + 2) % N < 5",
    "(i - j) % 4 == 0",
    "i % 4 == j % 4",
    "(i + j) % 4 == 0",
]


def mask(text):
    return eval(text, {"i": index()[:, None], "j": index(), "N": N})


def summed_under(text):
    return lambda x: (x[:, None].tanh() * mask(text)).sum(2)


@pytest.mark.parametrize("first", MASKS)
def test_sums_under_two_masks_are_proved_equal_only_if_the_masks_are(first):
    by_distance = collections.defaultdict(list)
    for second in MASKS[MASKS.index(first) + 1 :]:
        by_distance[int((mask(first) != mask(second)).sum())].append(second)
    same, inputs = by_distance.pop(0, []), [torch.randn(3, N)]
    nearest = itertools.islice((text for distance in sorted(by_distance) for text in by_distance[distance]), 2)
    proved = [text for text in (*same, *nearest) if is_proved(summed_under(first), summed_under(text), inputs)]
    assert proved == same
