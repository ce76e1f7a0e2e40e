"""Refuting programs that are too large to run, from a few elements."""

import pytest
import torch
import torch.nn.functional as F

import structeq
from structeq.diagnose.refute.elements import Budget, Elements
from structeq.diagnose.refute.enclosures import is_defined_on
from structeq.ir.intervals import Interval
from structeq.ir.precision import Float64
from structeq.normalise import Constants, normalise
from structeq.options import Options
from structeq.pipeline import capture_one
from structeq.programs.loading import ObjectPair
from structeq.programs.program import Hooks


def huge(dtype=torch.float32):
    return lambda: [torch.rand(1 << 21, 1 << 12, dtype=dtype)]


def with_a_wrong_corner(x):
    y = x * 2
    y[-1, -5:] = 0
    return y


def written_in_parts(x):
    y = x.clone()
    y[1::2, 3:900:7] = x[::2, :129].exp()
    y.T[5] = 1
    return y


DIFFERENT = {
    "overwritten": (torch.relu, torch.relu_),
    "overwritten only beyond a threshold": (F.relu6, lambda x: F.relu6(x, inplace=True)),
    "overwritten with a norm": (lambda x: x / x.norm(dim=1, keepdim=True), lambda x: x.div_(x.norm(dim=1)[:, None])),
    "another axis": (lambda x: x.view(-1, 8, 8).softmax(1), lambda x: x.view(-1, 8, 8).softmax(2)),
    "a tail": (lambda x: x * 2, with_a_wrong_corner),
}
NOT_DIFFERENT = {  # the prover cannot know these, or their gap lies outside the domain or in rounding
    "a reference that gives NaN elsewhere": (lambda x: x + F.pad((-x[:1].abs() - 1).log(), (0, 0, 0, len(x) - 1)), abs),
    "equal where the reference is defined": (lambda x: x.log().exp() + x.sqrt(), lambda x: x.abs() + x.abs().sqrt()),
    "rounding by a magic number": (torch.round, lambda x: x + 12582912.0 - 12582912.0),
    "an identity": (lambda x: (3 * x).sin(), lambda x: 3 * x.sin() - 4 * x.sin() ** 3),
    "a residue": (lambda x: x * 0, lambda x: x.sin() ** 2 + (x / 2).cos() ** 2 - (x.sin() ** 2 + (1 + x.cos()) / 2)),
}


@pytest.mark.parametrize("name", DIFFERENT)
def test_a_certain_difference_is_found_at_any_size(name):
    report = structeq.compare(*DIFFERENT[name], huge())
    assert report.verdict == "different"
    assert not report.to_dict()["counterexample"]["replayed"]


@pytest.mark.parametrize("name", NOT_DIFFERENT)
def test_a_near_miss_is_not_refuted(name):
    assert structeq.compare(*NOT_DIFFERENT[name], huge()).verdict != "different"


@pytest.mark.parametrize(("low", "verdict"), [(0, "equivalent"), (-1, "different")])
def test_the_input_lies_within_the_ranges(low, verdict):
    pair = (lambda x: x.abs()), (lambda x: x.abs_().clone())
    assert structeq.compare(*pair, huge(torch.bfloat16), ranges={"x": (low, None)}).verdict == verdict


def test_there_is_no_script_for_it(tmp_path):
    with pytest.raises(structeq.StructeqError, match="too large to write down"):
        structeq.compare(torch.relu, torch.relu_, huge()).save_repro(tmp_path / "repro.py")


FUNCTIONS = {  # with whether they are defined between -2 and 2, and between 1 and 2
    "layer norm": (lambda x: F.layer_norm(x, (1500,)), True, True),
    "softmax": (lambda x: x.flip(1).T.log_softmax(0), True, True),
    "product": (lambda x: F.gelu(x @ x.T), True, True),
    "convolution": (lambda x: F.conv2d(x[None, None], x[None, None, :3, :3], padding=1, stride=2), True, True),
    "scan": (lambda x: x.cumsum(1), True, True),
    "parts": (written_in_parts, True, True),
    "table": (lambda x: x * torch.tensor(range(1500)) / (x * x + 1), True, True),
    "root": (torch.sqrt, False, True),
    "quotient": (lambda x: x / x.sum(1, keepdim=True), False, True),
    "power": (lambda x: (x - 1.5) ** 1.5, False, False),
    "logarithm of a difference": (lambda x: (x - x.flip(0)).log(), False, False),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_elements_and_enclosures_agree_with_a_real_run(name):
    function, *are_defined = FUNCTIONS[name]
    x = torch.rand(6, 1500, generator=torch.Generator().manual_seed(0)) + 1
    graph, _ = capture_one(ObjectPair(function, function, [x], Hooks(), None), Options())
    normal = normalise(graph, Constants())
    assert [is_defined_on(normal, lambda _: Interval(low, 2)) for low in (-2, 1)] == are_defined  # noqa: B023
    with Float64():
        expected = function(x.double()).reshape(-1)
    assert bool(expected.isfinite().all()) == are_defined[1]
    places = torch.arange(0, len(expected), 13)
    elements = Elements(normal.results["output"], places, Budget(1 << 25))
    actual = elements.evaluate(lambda _, places: x.double().take(places))
    torch.testing.assert_close(actual, expected[places], rtol=1e-6, atol=1e-9, equal_nan=True)
