"""A report says only what was checked, in words that show the difference."""

import torch

import structeq


def first_cause(reference, production, *inputs):
    report = structeq.compare(reference, production, list(inputs))
    assert report.verdict == "different"
    return report.to_dict()["divergences"][0], report


def test_memory_that_is_never_written_is_named_with_its_region():
    def production(x):
        out = torch.empty_like(x)
        out[:, :3] = x[:, :3].sin()
        return out

    cause, _ = first_cause(torch.sin, production, torch.randn(2, 5))
    assert cause["problem"].startswith("`out[:, 3:5]` is read but never written")


def test_an_accumulator_that_starts_empty_is_blamed_where_it_is_made():
    def production(x):
        total = x.new_empty(5)
        total += x[0]
        return (total + x[1]).tanh()

    cause, _ = first_cause(lambda x: x.sum(0).tanh(), production, torch.randn(2, 5))
    assert cause["problem"] == "`total` is read before anything is written to it"
    assert "new_empty" in cause["production"]["source"]


def test_a_tiny_constant_that_should_be_gone_is_not_asked_to_be_itself():
    cause, _ = first_cause(lambda x: x / x.norm(), lambda x: x / (x.norm() + 1e-12), torch.randn(4))
    assert "should be 1e-12" not in cause["problem"]


def test_without_a_repair_the_first_wrong_value_and_the_last_right_one_are_named():
    def reference(x):
        hidden = x.sin() * 2
        return torch.erf(hidden.cumsum(0)).atan()

    def production(x):
        hidden = x.sin() * 2
        mixed = hidden.flip(0).cumprod(0).cos()
        return mixed.atan()

    cause, report = first_cause(reference, production, torch.randn(6))
    assert cause["problem"].startswith("`mixed` differs") and "hidden =" in cause["last_right"]["source"]
    assert "still right  hidden" in str(report)


def test_small_integer_inputs_are_printed():
    labels = torch.tensor([1, 2, 3])
    _, report = first_cause(lambda n: (n >= 0) * 1.0, lambda n: (n > 0) * 1.0, labels)
    values = report.to_dict()["counterexample"]["integers"]["n"]
    assert 0 in values and f"n = {values}" in str(report)
