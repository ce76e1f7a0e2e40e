"""The audit of what a proof over the reals hides."""

import pytest
import torch
import torch.nn.functional as F

import structeq


def entries(reference, production, dtype=torch.float32):
    report = structeq.compare(reference, production, [torch.rand(4, 8, dtype=dtype)], ranges={"x": (0, None)})
    assert report.verdict == "equivalent"
    return report.to_dict()["numerics"]


def running_sum(x):
    total = torch.zeros_like(x[0])
    for row in x:
        total = total + row
    return total


# The precise spelling, then the worse one.
WORSE = {
    "cast": ("rounding", lambda x: x * 3, lambda x: (x.bfloat16() * 3).float()),
    "float16": ("overflow", lambda x: x * 3, lambda x: (x * 3).half().float()),
    "softmax": ("overflow", lambda x: x.softmax(1), lambda x: x.exp() / x.exp().sum(1, True)),
    "log_softmax": ("overflow", lambda x: x.log_softmax(1), lambda x: x.softmax(1).log()),
    "log1p": ("cancellation", lambda x: x.log1p(), lambda x: (x + 1).log()),
    "expm1": ("cancellation", lambda x: (-x).expm1(), lambda x: (-x).exp() - 1),
    "variance": ("cancellation", lambda x: x.var(1, False), lambda x: (x * x).mean(1) - x.mean(1) ** 2),
}


@pytest.mark.parametrize("name", WORSE)
def test_only_the_worse_side_gets_an_entry(name):
    kind, precise, worse = WORSE[name]
    assert [entry["kind"] for entry in entries(precise, worse)] == [kind]
    assert entries(worse, precise) == []


@pytest.mark.parametrize(
    ("reference", "production"),
    [
        (lambda x: x.sigmoid(), lambda x: 1 / (1 + (-x).exp())),
        (lambda x: x.softmax(1), lambda x: (x - x.logsumexp(1, True)).exp()),
        (lambda x: x.exp() * 2, lambda x: x.exp() + x.exp()),
        (lambda x: F.silu(x), lambda x: (x.double() * x.double().sigmoid()).float()),
        (lambda x: x.sum(0), running_sum),
    ],
)
def test_an_equally_precise_production_gets_none(reference, production):
    assert entries(reference, production) == []


def test_a_narrow_accumulator_is_reported_where_it_is_made():
    (entry,) = entries(lambda x: x.sum(0), running_sum, torch.bfloat16)
    assert entry["production"]["source"] == "total = torch.zeros_like(x[0])"
    assert "accumulates in bfloat16" in entry["problem"] and entry["instead"] == "rounds once, at the end"


@pytest.mark.parametrize("order", [1, -1])
def test_rounding_that_decides_something_counts_on_either_side(order):
    programs = [lambda x: x - x.bfloat16(), lambda x: x - x][::order]
    assert [entry["kind"] for entry in entries(*programs)] == ["rounding"]


def test_the_worst_comes_first():
    def production(x):
        small = (x + 1).log()
        return small + x.exp() / x.exp().sum(1, True)

    kinds = [entry["kind"] for entry in entries(lambda x: x.log1p() + x.softmax(1), production)]
    assert kinds == ["overflow", "cancellation"]


def test_strict_numerics_and_waivers():
    def reference(x):
        return x * 3

    def narrow(x):
        return (x.bfloat16() * 3).float()

    def waived(x):
        return (x.bfloat16() * 3).float()  # structeq: accept rounding

    inputs = [torch.randn(3)]
    assert structeq.assert_equivalent(reference, narrow, inputs).passed
    with pytest.raises(AssertionError, match="numerics are strict"):
        structeq.assert_equivalent(reference, narrow, inputs, strict_numerics=True)
    report = structeq.assert_equivalent(reference, waived, inputs, strict_numerics=True)
    assert report.to_dict()["numerics"] == [] and "is accepted" in str(report)
