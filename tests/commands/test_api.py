"""The Python interface."""

import json
import pkgutil
from xml.etree import ElementTree

import pytest
import torch

import structeq


def reference(x, w):
    return (x @ w).tanh() * 2


def commuted(x, w):
    return 2 * torch.mm(x, w).tanh()


def rearranged(x, w):
    y = (x @ w).tanh()
    return 3 * y - y


def wrong(x, w):
    return (x @ w).sigmoid() * 2


def inputs():
    return [torch.randn(2, 3, requires_grad=True), torch.randn(3, 4, requires_grad=True)]


@pytest.mark.parametrize(
    ("production", "options", "verdict", "level"),
    [
        (commuted, {}, "equivalent", "structural"),
        (commuted, {"level": "structural"}, "equivalent", "structural"),
        (rearranged, {}, "equivalent", "algebraic"),
        (rearranged, {"level": "structural"}, "unknown", None),
        (wrong, {}, "different", None),
        (wrong, {"level": "structural"}, "different", None),
    ],
)
def test_verdicts_and_levels(production, options, verdict, level):
    report = structeq.compare(reference, production, inputs(), **options)
    data = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (report.verdict, report.level) == (data["verdict"], data["level"]) == (verdict, level)
    assert {"divergences", "numerics", "assumptions"} <= data.keys()
    assert bool(data["divergences"]) == (verdict == "different")
    assert verdict in str(report).lower() and verdict in repr(report)


def test_a_divergence_names_the_outputs_that_differ():
    report = structeq.compare(lambda x, w: x @ w, lambda x, w: x @ w.detach(), inputs())
    (divergence,) = report.to_dict()["divergences"]
    assert divergence["outputs"] == ["w.grad"]
    assert {"reference", "production"} <= divergence.keys()


@pytest.mark.parametrize(
    "given", [torch.ones(3), (torch.ones(3),), lambda: [torch.randn(2**24, 2**24)]], ids=["tensor", "tuple", "function"]
)
def test_ways_to_give_inputs(given):
    assert structeq.compare(lambda x: x + 1, lambda x: 1 + x, given).verdict == "equivalent"


@pytest.mark.parametrize(("activation", "verdict"), [(torch.nn.Tanh, "equivalent"), (torch.nn.Sigmoid, "different")])
def test_graph_modules_and_exported_programs(activation, verdict):
    model, other = (torch.nn.Sequential(torch.nn.Linear(3, 4), last()) for last in (torch.nn.Tanh, activation))
    x = torch.randn(2, 3)
    assert structeq.compare(model, torch.fx.symbolic_trace(other), [x]).verdict == verdict
    assert structeq.compare(torch.export.export(model, (x,)), other).verdict == verdict


@pytest.mark.parametrize(
    ("production", "options"),
    [
        (lambda x: x.flip(0) * 2, {"convert_inputs": lambda x: [x.flip(0)]}),
        (lambda x: x.flip(0) * 2, {"convert_outputs": lambda y: y.flip(0)}),
        (lambda x: x.mul_(2), {"donated": ["x"]}),
        (lambda x: x.abs() * 2, {"ranges": {"x": (0, None)}}),
    ],
    ids=["convert_inputs", "convert_outputs", "donated", "ranges"],
)
def test_what_a_file_can_say_is_an_argument(production, options):
    assert structeq.compare(lambda x: x * 2, production, [torch.rand(4)], **options).verdict == "equivalent"
    assert structeq.compare(lambda x: x * 2, production, [torch.rand(4)]).verdict == "different"


def test_convert_state_dict_is_an_argument():
    def convert(state):
        return {f"0.{name}": tensor for name, tensor in state.items()}

    pair = torch.nn.Linear(3, 4), torch.nn.Sequential(torch.nn.Linear(3, 4))
    assert structeq.compare(*pair, [torch.randn(2, 3)], convert_state_dict=convert).verdict == "equivalent"


def test_a_captured_graph_seeds_the_generator_as_its_program_does():
    def program(x):
        first = torch.rand(3)
        with torch.random.fork_rng():
            torch.manual_seed(7)
            seeded = torch.rand(3)
        return torch.stack([first, seeded, torch.rand(3)]) * x

    graph, results = structeq.capture(program, [torch.ones(3)]), []
    for function in (program, lambda x: graph(x)["output"]):
        torch.manual_seed(0)
        results.append(function(torch.ones(3)))
    assert torch.equal(*results)


def test_assert_equivalent_returns_the_report(tmp_path):
    assert structeq.assert_equivalent(reference, commuted, inputs(), svg=tmp_path / "diff.svg").level == "structural"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("production", "verdict"), [(wrong, "different"), (rearranged, "unknown")])
def test_assert_equivalent_raises_with_the_report(tmp_path, production, verdict):
    with pytest.raises(AssertionError) as caught:
        structeq.assert_equivalent(reference, production, inputs(), level="structural", svg=tmp_path / "diff.svg")
    assert caught.value.report.verdict == verdict
    assert str(caught.value.report) in str(caught.value)
    assert (tmp_path / "diff.svg").is_file()


def test_the_drawing_marks_what_differs(tmp_path):
    path = structeq.compare(reference, wrong, inputs()).save_svg(tmp_path / "diff.svg")
    root = ElementTree.parse(path).getroot()
    text = " ".join(root.itertext())
    assert root.tag.endswith("svg")
    for expected in ("tanh", "sigmoid", "[2, 4]", f"test_api.py:{wrong.__code__.co_firstlineno + 1}"):
        assert expected in text
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("name", ["ref.py", "prod.py", "helper.py"])
def test_the_drawing_never_replaces_a_file_that_was_read(tmp_path, write, name):
    source = "import helper\ndef forward(x):\n    return x\ndef get_inputs():\n    return [torch.ones(1)]"
    write("helper.py", "")
    report = structeq.compare_files(write("ref.py", source), write("prod.py", source))
    before = (tmp_path / name).read_text()
    with pytest.raises(structeq.StructeqError, match="input"):
        report.save_svg(tmp_path / name)
    assert (tmp_path / name).read_text() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"reference": "ref.py"}, "compare_files"),
        ({"production": 3}, "not a program"),
        ({"production": lambda x, w: x + w}, "RuntimeError"),
        ({"inputs": None}, "inputs"),
        ({"level": "exact"}, "structural"),
        ({"donated": "x"}, "DONATED"),
        ({"convert_inputs": 3}, "convert_inputs"),
        ({"ranges": {"x": (1, 0)}}, "empty range"),
        ({"ranges": {"missing": (0, 1)}}, "missing"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(structeq.StructeqError, match=message):
        structeq.compare(**{"reference": reference, "production": commuted, "inputs": inputs()} | arguments)


def test_no_module_takes_the_name_of_a_public_function():
    modules = {module.name for module in pkgutil.iter_modules(structeq.__path__)}
    assert modules.isdisjoint(structeq.__all__)
