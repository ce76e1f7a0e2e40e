"""Equal values look equal to the search, so that a proof of the parts is a proof of the whole."""

import collections
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import structeq
from structeq.logic.budgets import BUDGETS
from structeq.logic.lemmas import Lemmas
from structeq.search import allowances, guide
from structeq.search.candidates import look_equal
from tests.logic.long_axes import LONG, agree_eagerly, is_proved
from tests.oracles import unchecked


def index(x):
    return torch.arange(len(x))


def ones(x):
    return x.new_ones(len(x), len(x))


def attention(x, sharpness, by_hand):
    scores = sharpness * x.tanh() @ x.tanh().T
    if not by_hand:
        return scores.masked_fill(index(x)[:, None] < index(x), -math.inf).softmax(1) @ x
    weights = scores.exp().tril()
    return weights @ x / weights.sum(1, True)


# Each in two spellings, from rows of tokens to rows of tokens.
LAYERS = {
    "identity matrix": (
        lambda x: x + x @ x.T @ x / 99,
        lambda x: (torch.eye(len(x), dtype=x.dtype) + x @ x.T / 99) @ x,
    ),
    "prefixes": (lambda x: x.cumsum(0) / 9, lambda x: ones(x).tril() @ x / 9),
    "suffixes": (lambda x: x.flip(0).cumsum(0).flip(0) / 9, lambda x: (x.sum(0) - x.cumsum(0) + x) / 9),
    "shift": (lambda x: x + x.roll(1, 0), lambda x: x + x[(index(x) - 1) % len(x)]),
    "band": (lambda x: ones(x).tril(1).triu(-1) @ x, lambda x: ((index(x)[:, None] - index(x)).abs() < 2).to(x) @ x),
    "sorted sum": (lambda x: x - x.sort(0).values.mean(0), lambda x: x - x.mean(0)),
    "attention": (lambda x: attention(x, 1, by_hand=False), lambda x: attention(x, 1, by_hand=True)),
    "sharp attention": (lambda x: attention(x, 40, by_hand=False), lambda x: attention(x, 40, by_hand=True)),
}


def stacked(layers):
    def program(x):
        for layer in layers:
            x = F.layer_norm(F.silu(layer(x)), x.shape[1:])
        return x

    return program


def both_spellings(names):
    return [stacked([LAYERS[name][side] for name in names]) for side in (0, 1)]


def looks_equal(reference, production, x):
    """In some attempt at a proof. None gets a lemma, so that only the samples can say so."""
    seen = collections.defaultdict(list)

    def explain(self, sweep, name, expected, actual, are_equal):
        seen[self].append(look_equal(self._fingerprints, expected, actual))
        return original(self, sweep, name, expected, actual, are_equal)

    original = guide._Guide.explain
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(guide._Guide, "explain", explain)
        patch.setattr(Lemmas, "prove", lambda *arguments: None)
        return is_proved(reference, production, [x]) or any(map(all, seen.values()))


@settings(derandomize=True, max_examples=15, deadline=None, database=None)
@given(st.lists(st.sampled_from(sorted(LAYERS)), min_size=1, max_size=3), st.integers(20, 130))
def test_equal_programs_get_equal_samples(names, length):
    (reference, production), x = both_spellings(names), torch.randn(length, 5)
    assert agree_eagerly(reference, production, [x])
    assert looks_equal(reference, production, x)


def test_masks_that_differ_get_different_samples():
    exclusive = stacked([lambda x: ones(x).tril(-1) @ x / 9])
    assert not looks_equal(both_spellings(["prefixes"])[0], exclusive, torch.randn(LONG, 5))


@pytest.mark.parametrize("length", [LONG, 4096])
@pytest.mark.parametrize("name", LAYERS)
def test_a_stack_of_proved_layers_is_proved(name, length):
    assert is_proved(*both_spellings([name] * 3), [torch.empty(length, 5, device="meta")])


def test_a_hopeless_lemma_costs_no_other_its_turn(monkeypatch):
    """The algebra has no identity for the first results, and the last is proved after them."""
    monkeypatch.setattr(allowances, "BUDGETS", BUDGETS._replace(patience=1))

    def reference(x):
        return *((k * x).atan().sin() for k in range(1, 9)), (x + 1).square().sum(1)

    def production(x):
        return *(k * x / (1 + (k * x).square()).sqrt() for k in range(1, 9)), (x * x + 2 * x + 1).sum(1)

    report = unchecked(reference, production, [torch.randn(3, LONG)])
    assert report.verdict == "unknown"
    assert [name for name in report.to_dict()["proved"] if name.startswith("output")] == ["output.8"]


@pytest.mark.parametrize(("window", "is_proved"), [(48, True), (49, False)])
def test_a_sliding_window_whose_last_query_is_dropped(window, is_proved):
    """As under shifted labels. One side adds `finfo.min`, and the other has a boolean mask."""

    def visible(window):
        at = torch.arange(1024)
        return (at <= at[:, None]) & (at > at[:, None] - window)

    def eager(q, k, v):
        scores = q @ k.mT / 4 + torch.where(visible(48), 0.0, torch.finfo(torch.float32).min)
        return (scores.softmax(-1) @ v)[:, :, :-1].tanh().sum()

    def fused(q, k, v):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, visible(window))[:, :, :-1].tanh().sum()

    inputs = [torch.randn(1, 2, 1024, 16, requires_grad=True) for _ in range(3)]
    assert torch.allclose(eager(*inputs), fused(*inputs), atol=1e-3) == is_proved
    assert structeq.compare(eager, fused, inputs, timeout=None if is_proved else 5).passed == is_proved
