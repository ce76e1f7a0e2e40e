"""A module's method may be called `backward` without being its backward pass."""

import pytest
import torch

import structeq

X = [torch.randn(3, requires_grad=True)]


def with_a_leftover(function):
    class Leftover(torch.nn.Module):
        def forward(self, x):
            return function(x)

        @staticmethod
        def backward(ctx, grad):
            raise NotImplementedError

    return Leftover


@pytest.mark.parametrize("forward_only", [False, True])
@pytest.mark.parametrize("function", [lambda x: x * 2, lambda x: (x * 2, x.exp())], ids=["one output", "two outputs"])
def test_it_is_passed_over_and_listed(function, forward_only):
    report = structeq.compare(function, with_a_leftover(function), X, forward_only=forward_only)
    assert report.verdict == "equivalent"
    assert ("x.grad" in report.to_dict()["compared"]) != forward_only
    assert any("is not its backward pass" in entry for entry in report.to_dict()["assumptions"])


def test_the_programs_are_still_refuted_and_run():
    double = with_a_leftover(lambda x: x * 2)
    assert structeq.compare(double, with_a_leftover(lambda x: x + x.detach()), X).verdict == "different"
    assert structeq.run(double, with_a_leftover(lambda x: x + x), X).passed


def test_a_submodule_is_no_backward_pass():
    class BothWays(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.backward = torch.nn.Tanh()

        def forward(self, x):
            return x * 2, self.backward(x)

    assert structeq.compare(BothWays, lambda x: (x * 2, x.tanh()), X).verdict == "equivalent"


def test_a_backward_that_is_meant_is_never_passed_over():
    class Wrong(torch.nn.Module):
        def forward(self, x):
            return x * 2, x

        def backward(self, ctx, grad):
            return grad * 3

    class Forgetful(torch.nn.Module):
        def forward(self, x):
            return x * 2

        def backward(self, saved, grad):
            return grad * 3

    assert structeq.compare(lambda x: x * 2, Wrong, X).verdict == "different"
    with pytest.raises(structeq.StructeqError, match="must return the pair"):
        structeq.compare(lambda x: x * 2, Forgetful, X)
