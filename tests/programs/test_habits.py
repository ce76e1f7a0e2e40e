"""Ordinary ways of laying files out and of passing arguments."""

import subprocess
import sys

import pytest
import torch

import structeq

FUNCTION = """
def forward(x):
    return x.mean()
def get_inputs():
    return [torch.randn(WIDTH, requires_grad=True)]
"""
MODEL = """
class Model(torch.nn.Module):
    def __init__(self, width=2, *, scale=1):
        super().__init__()
        self.weight, self.scale = torch.nn.Parameter(torch.ones(width)), scale
    def forward(self, x):
        return x * self.weight * self.scale
def get_inputs():
    return [torch.randn(2)]
"""
KEYWORDS = """
def forward(x, mask=None, shift=0, *, labels):
    return x * labels + shift
def get_inputs():
    x, shift, labels = (torch.randn(3, requires_grad=True) for _ in range(3))
    return INPUTS
"""


@pytest.fixture
def compare(write):
    def compare_sources(reference, production, **options):
        return structeq.compare_files(write("ref.py", reference), write("prod.py", production), **options)

    return compare_sources


def test_files_import_from_the_working_folder_and_keep_their_own_siblings(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("mylib/__init__.py", "WIDTH = 4")
    source = "from mylib import WIDTH\nfrom utils import SCALE" + FUNCTION.replace("mean()", "mean() * SCALE")
    write("a/utils.py", "SCALE = 2")
    for scale, verdict in [(2, "equivalent"), (3, "different")]:
        write("b/utils.py", f"SCALE = {scale}")
        assert structeq.compare_files(write("a/ref.py", source), write("b/prod.py", source)).verdict == verdict


CONFIG = "from dataclasses import dataclass, field\n@dataclass\nclass Config:\n    width: int = {}\n"


@pytest.mark.parametrize(
    ("sibling", "preamble", "name"),
    [
        ("ROWS, WIDTH = 3, 4", "from config import WIDTH", "WIDTH"),
        ("SIZE = 2\nWIDTH = SIZE", "from config import *", "config.SIZE"),
        (CONFIG.format(4), "import config\nWIDTH = config.Config().width", "width"),
        ("", CONFIG.format("field(default=4)") + "WIDTH = Config().width", "Config.width"),
    ],
)
def test_set_reaches_siblings_and_dataclass_fields(write, compare, sibling, preamble, name):
    write("config.py", sibling)
    report = compare(preamble + FUNCTION, "def forward(x):\n    return x.sum() / 6", overrides={name: 6})
    assert report.verdict == "equivalent" and "6" in report.to_dict()["shapes"]["x"]


def test_set_leaves_a_siblings_namesake_alone(write, compare):
    write("kernel.py", "WIDTH = 6\ndef mean(x):\n    return x.sum() / WIDTH")
    report = compare("WIDTH = 4" + FUNCTION, "from kernel import mean as forward", overrides={"WIDTH": 5})
    assert report.verdict == "different"


@pytest.mark.parametrize("arguments", ["[[], {'scale': 3}]", "[[2], {'scale': 3}]", "{'scale': 3}"])
@pytest.mark.parametrize(("scale", "verdict"), [(3, "equivalent"), (1, "different")])
def test_constructor_arguments_by_keyword(compare, arguments, scale, verdict):
    reference = f"{MODEL}def get_init_inputs():\n    return {arguments}"
    assert compare(reference, MODEL.replace("* self.scale", f"* {scale}")).verdict == verdict


@pytest.mark.parametrize("inputs", ["dict(labels=labels, x=x, shift=shift)", "[[x], dict(labels=labels, shift=shift)]"])
@pytest.mark.parametrize(
    ("production", "verdict"),
    [
        ("def forward(x, labels, shift):\n    return shift + labels * x", "equivalent"),
        ("def forward(x, labels, shift):\n    return labels + shift * x", "different"),
        ("def forward(a, b, c):\n    return b + c * a", "equivalent"),
        (
            "def forward(x, labels, shift):\n    return shift + labels * x, (x, labels)\n"
            "def backward(saved, g):\n    return g * saved[1], g * saved[0], g",
            "equivalent",
        ),
    ],
)
def test_inputs_by_keyword(compare, inputs, production, verdict):
    assert compare(KEYWORDS.replace("INPUTS", inputs), production).verdict == verdict


def test_objects_take_inputs_by_keyword():
    def reference(x, skipped=2, *, by):
        return x * by * skipped

    inputs = {"by": torch.randn(3), "x": torch.randn(3, requires_grad=True)}
    assert structeq.compare(reference, lambda **given: 2 * (given["x"] * given["by"]), inputs).passed
    assert not structeq.compare(reference, lambda **given: given["x"] * given["by"], inputs).passed


@pytest.mark.parametrize(("activation", "verdict"), [("Tanh", "equivalent"), ("Sigmoid", "different")])
def test_model_may_be_an_instance(compare, activation, verdict):
    source = "{} = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.{}())\nget_inputs = lambda: [torch.randn(2)]"
    assert compare(source.format("Model", "Tanh"), source.format("ModelNew", activation)).verdict == verdict


@pytest.mark.parametrize(
    ("reference", "production", "name"),
    [
        (MODEL, "from ref import Model\nclass Modelnew(Model):\n    pass", "Modelnew"),
        (MODEL, "from ref import *\nclass Fast(torch.nn.Module):\n    forward = None", "Fast"),
        (MODEL, "from ref import Model\ntorch.tanh = torch.sin\nclass Fast(Model):\n    pass", "Fast"),
        ("WIDTH = 2" + FUNCTION, "from ref import *\ndef fast_forward(x):\n    return x.sum()", "fast_forward"),
    ],
)
def test_the_reference_is_not_compared_with_itself_beside_a_misnamed_program(compare, reference, production, name):
    with pytest.raises(structeq.StructeqError, match=f"does not look for {name}"):
        compare(reference, production)


@pytest.mark.parametrize(("factor", "verdict"), [("self.scale", "equivalent"), (2, "different")])
def test_production_may_be_the_references_class_patched(compare, factor, verdict):
    production = (
        f"from ref import Model\ndef fused(self, x):\n    return self.weight * x * {factor}\nModel.forward = fused"
    )
    assert compare(MODEL, production).verdict == verdict


def test_a_misspelt_backward_is_named(compare):
    production = "def forward(x):\n    return x.mean(), x\ndef bwd(x, g):\n    return g.expand(2) / 2"
    assert "`bwd`" in str(compare("WIDTH = 2" + FUNCTION, production))


@pytest.mark.parametrize(("factor", "passed"), [(1, True), (2, False)])
def test_run_executes_a_compiled_module_as_compiled(factor, passed):
    def backend(graph, inputs):
        return lambda *arguments: [result * factor for result in graph(*arguments)]

    torch.compiler.reset()
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    assert structeq.run(model, torch.compile(model, backend=backend), {"input": torch.randn(2)}).passed == passed


def test_run_does_not_call_an_error_large_that_it_could_not_measure():
    def narrow(x):
        if x.dtype != torch.float32:
            raise NotImplementedError
        return x / 3

    text = str(structeq.run(narrow, lambda x: x * 0.33333, [torch.randn(9)], within=2))
    assert text.splitlines()[0] == "the bits differ in output, and the errors could not be measured"


@pytest.mark.slow
def test_a_repro_script_has_the_same_habits(write, tmp_path):
    write("config.py", "ROWS = 2\n" + CONFIG.format(4))
    source = """
        from config import ROWS, Config
        class Model(torch.nn.Module):
            def __init__(self, *, scale):
                super().__init__()
                self.scale = scale
            def forward(self, x, mask=None, shift=None):
                return x.view(ROWS, Config().width) * self.scale + shift
        get_init_inputs = lambda: [[], {"scale": 2}]
        get_inputs = lambda: {"shift": torch.randn(1), "x": torch.randn(ROWS * Config().width)}
    """
    files = write("ref.py", source), write("prod.py", source.replace("+ shift", "- shift"))
    script = structeq.compare_files(*files, overrides={"ROWS": 3, "width": 5}).save_repro(tmp_path / "repro.py")
    replay = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert "1 of the 1 results" in replay.stdout, replay.stderr
