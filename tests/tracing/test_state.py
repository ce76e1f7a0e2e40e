"""What a call leaves behind, in the program or in its arguments, and gradients of tensors that are no variables."""

import argparse
import collections
import threading
import types

import numpy as np
import pytest
import torch
from torch import nn

import structeq

X = [torch.randn(3)]


def assumptions(report):
    assert report.verdict == "equivalent", report
    return " ".join(report.to_dict()["assumptions"])


class Stateful(nn.Module):
    def __init__(self, after=lambda self: None):
        super().__init__()
        self.first, self.second = nn.Parameter(torch.randn(3)), nn.Parameter(torch.randn(3))
        self.order, self.activation, self.after = [self.first, self.second], torch.relu, after
        self.record, self.local = argparse.Namespace(k=1), threading.local()
        self.mapping, self.count = collections.UserDict(k=1), np.int64(1)

    def forward(self, x):
        factor = self.record.k * getattr(self.local, "k", 1) * self.mapping["k"] * getattr(self.first, "k", 1)
        result = self.activation(x * self.order[0]) * factor * int(self.count)
        self.after(self)
        return result


CHANGES = {
    "order of parameters": lambda self: self.order.reverse(),
    "builtin": lambda self: setattr(self, "activation", torch.tanh),
    "attribute of a tensor": lambda self: setattr(self.first, "k", 2),
    "namespace": lambda self: setattr(self.record, "k", 2),
    "thread-local": lambda self: setattr(self.local, "k", 2),
    "mapping": lambda self: self.mapping.update(k=2),
    "numpy number": lambda self: setattr(self, "count", np.int64(2)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_state_that_changes_the_second_call(change):
    assert structeq.compare(Stateful(), Stateful(CHANGES[change]), X).verdict == "different"


@pytest.mark.parametrize("later", [torch.Tensor.half, lambda y: y[:, None], lambda y: None])
def test_a_later_call_has_the_same_interface(later):
    calls = []

    def production(x):
        result, calls[:] = later(x * 2) if calls else x * 2, [True]
        return x + 1, result

    report = structeq.compare(lambda x: (x + 1, x * 2), production, X)
    assert report.verdict == "different" and "on a later call" in str(report)


def test_a_cache_that_watches_the_version_is_not_refuted():
    class Cached(nn.Linear):
        seen = None

        def forward(self, x):
            if self.seen != self.weight._version:
                self.seen, self.doubled = self.weight._version, 2 * self.weight
            return x @ self.doubled

    class Plain(nn.Linear):
        def forward(self, x):
            return x @ (2 * self.weight)

    production = Cached(3, 3)
    version = production.weight._version
    assert structeq.compare(Plain(3, 3), production, X, forward_only=True).verdict != "different"
    assert production.weight._version == version


@pytest.mark.parametrize(
    ("container", "change"),
    [
        (lambda: {"step": 0}, lambda x, state, k: state.update(step=k)),
        (list, lambda x, cache, k: cache.append(x * k)),
        (lambda: {"keys": None}, lambda x, cache, k: cache.update(keys=x * k)),
        (lambda: types.SimpleNamespace(h=torch.zeros(3)), lambda x, state, k: state.h.add_(x * k)),
    ],
)
@pytest.mark.parametrize(("factor", "verdict"), [(2, "equivalent"), (3, "different")])
def test_what_a_call_leaves_in_its_arguments_is_compared(container, change, factor, verdict):
    def program(k):
        return lambda x, given: (change(x, given, k), x + 1)[1]

    assert structeq.compare(program(2), program(factor), [*X, container()]).verdict == verdict


def test_a_change_inside_another_object_is_not_proved():
    class Holder:
        def __init__(self):
            self.total = torch.zeros(3)

    report = structeq.compare(lambda x, h: h.total.add_(x) * 0, lambda x, h: h.total.sub_(x) * 0, [*X, Holder()])
    assert report.verdict == "unknown" and "h.total" in str(report)


def test_the_gradients_of_a_closures_parameters_are_compared():
    a, b = nn.Parameter(torch.ones(3)), nn.Parameter(torch.ones(3))

    def verdict(production):
        return structeq.compare(lambda x: x * a + x * x * b, production, X).verdict

    assert verdict(lambda x: x * x * b + x * a) == "equivalent"
    assert verdict(lambda x: x * a + x * x * b.detach()) != "equivalent"
    assert verdict(lambda x: x * b + x * x * a) != "equivalent"


def test_an_output_that_is_not_detached_is_an_assumption():
    report = structeq.compare(lambda x: (x, x.detach() * 2), lambda x: (x, x * 2), [torch.ones(3, requires_grad=True)])
    assert "output.1 requires grad in production only" in assumptions(report)


def test_a_returned_workspace_is_an_assumption():
    workspace = torch.zeros(3)
    report = structeq.compare(lambda x: x * 2, lambda x: torch.mul(x, 2, out=workspace), X)
    assert "workspace and output share memory" in assumptions(report)


def test_one_example_for_two_inputs_is_an_assumption():
    assert "two tensors" in assumptions(structeq.compare(torch.add, torch.add, X * 2))


def test_an_except_that_is_not_followed_is_an_assumption():
    def forgiving(x, i):
        try:
            return x[i]
        except IndexError:
            return x

    assert "never raises" in assumptions(structeq.compare(forgiving, lambda x, i: x[i], [*X, torch.arange(3)]))
