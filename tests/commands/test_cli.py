"""The command line."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import structeq
from structeq.cli import main

REFERENCE = """
N = 4
def forward(x):
    return x.relu() * 2
def get_inputs():
    return [torch.randn(N, requires_grad=True)]
"""
MODULE = """
class Model(torch.nn.Linear):
    pass
def get_init_inputs():
    return [3, 3]
def get_inputs():
    return [torch.randn(2, 3)]
"""


def forward(expression):
    return f"def forward(x):\n    return {expression}\n"


def explicit(gradients):
    return forward("x.relu() * 2, x") + f"def backward(x, g):\n    return {gradients}\n"


@pytest.fixture
def run(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run_compare(production, *flags, reference=REFERENCE):
        for name, source in (("ref.py", reference), ("prod.py", production)):
            if source is not None:
                write(name, source)
        return CliRunner().invoke(main, ["compare", "ref.py", "prod.py", *flags], catch_exceptions=False)

    return run_compare


def python(*arguments):
    folders = [str(Path(structeq.__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(folders)}
    environment.pop("PYTHONUNBUFFERED", None)
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, env=environment)


@pytest.mark.parametrize(
    ("expression", "flags", "verdict", "level", "code"),
    [
        ("2 * x.relu()", [], "equivalent", "structural", 0),
        ("3 * x.relu() - x.relu()", [], "equivalent", "algebraic", 0),
        ("3 * x.relu()", [], "different", None, 1),
        ("3 * x.relu() - x.relu()", ["--level", "structural"], "unknown", None, 3),
    ],
)
def test_verdicts_and_exit_codes(run, expression, flags, verdict, level, code):
    text, data = run(forward(expression), *flags), run(forward(expression), *flags, "--json")
    assert text.exit_code == data.exit_code == code
    assert verdict in text.stdout.lower()
    assert (json.loads(data.stdout)["verdict"], json.loads(data.stdout)["level"]) == (verdict, level)


@pytest.mark.parametrize(
    ("production", "flags"),
    [
        (forward("x.detach().relu() * 2"), ["--forward-only"]),
        (explicit("(g * 2 * (x >= 0),)"), ["--ignore-kinks"]),
        (forward("x.relu() * (len(x) // 3)"), ["--set", "N=6"]),
        ("A, B = 0, 'abs'\n" + forward("getattr(x, B)() * A"), ["--set", "A=2.0", "--set", "B=relu"]),
        ("class Config:\n  scale = 3\n" + forward("x.relu() * Config.scale"), ["--set", "Config.scale=2"]),
        ("class ModelNew(torch.nn.Dropout):\n  def forward(self, x): return super().forward(x).relu() * 2", ["--eval"]),
    ],
    ids=["forward-only", "ignore-kinks", "set", "set twice", "set a field", "eval"],
)
def test_flags_that_change_the_verdict(run, production, flags):
    assert run(production).exit_code == 1
    assert run(production, *flags).exit_code == 0


def test_with(run, write):
    write("kernels.py", "def double(x):\n    return torch.from_numpy(x.detach().numpy() * 2)")
    write("refs.py", "import kernels, structeq\nstructeq.reference_for(kernels.double)(lambda x: x * 2)")
    production = "import kernels\n" + forward("kernels.double(x.relu())")
    assert run(production, "--forward-only").exit_code == 3
    assert run(production, "--forward-only", "--with", "refs.py").exit_code == 0


def test_svg(run):
    result = run(forward("x.tanh() * 2"), "--svg", "diff.svg", "--json")
    assert result.exit_code == 1
    assert json.loads(result.stdout)["verdict"] == "different"
    assert all(text in Path("diff.svg").read_text() for text in ("<svg", "tanh", "prod.py:3"))


@pytest.mark.parametrize("target", ["ref.py", "./prod.py", "extra.py", "sibling.py", "link.svg", ".", "missing/a.svg"])
def test_the_output_is_never_written_over_an_input(run, write, tmp_path, target):
    production = "import sibling\n" + forward("x")
    sources = {"ref.py": REFERENCE, "prod.py": production, "extra.py": "", "sibling.py": ""}
    for name, source in sources.items():
        write(name, source)
    Path("link.svg").symlink_to("ref.py")
    before = {path: path.read_text() for path in tmp_path.iterdir()}
    result = run(production, "--with", "extra.py", "--svg", target)
    assert result.exit_code == 2
    assert "fix:" in result.stderr and "Traceback" not in result.stderr
    assert {path: path.read_text() for path in tmp_path.iterdir()} == before


@pytest.mark.slow
def test_json_is_alone_on_stdout_whatever_the_program_prints(write):
    production = """
        import ctypes, os, sys
        print("from import")
        os.write(1, b"from a descriptor\\n")
        sys.__stdout__.write("from the original stream\\n")
        ctypes.CDLL(None).puts(b"from C")
        def forward(x):
            print("from forward", x)
            return x.relu() * 2
    """
    result = python("-m", "structeq", "compare", write("ref.py", REFERENCE), write("prod.py", production), "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["verdict"] == "equivalent"
    for origin in ("import", "a descriptor", "the original stream", "C", "forward"):
        assert f"from {origin}" in result.stderr


@pytest.mark.parametrize(("command", "mention"), [([], "compare"), (["compare"], "--ignore-kinks")])
def test_help_does_not_import_torch(command, mention):
    result = python("-X", "importtime", "-m", "structeq", *command, "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0 and mention in result.stdout
    assert "click" in imported and "torch" not in imported


BAD_INPUTS = {
    "missing file": (REFERENCE, None, ["prod.py does not exist"]),
    "syntax error": (REFERENCE, "def forward(x:\n", ["syntax error", "prod.py:2"]),
    "no get_inputs": (forward("x"), forward("x"), ["ref.py", "get_inputs"]),
    "no program": (REFERENCE, "", ["prod.py", "ModelNew"]),
    "missing import": (REFERENCE, "import not_a_module", ["not_a_module", "prod.py:2"]),
    "exit on import": (REFERENCE, "import sys\nsys.exit(0)", ["sys.exit", "prod.py:3"]),
    "get_inputs raises": (REFERENCE.replace("randn(N", "randn(M"), forward("x"), ["NameError", "ref.py:6"]),
    "get_inputs returns nothing": (REFERENCE.replace("return [", "["), forward("x"), ["get_inputs", "None"]),
    "reference raises": (REFERENCE.replace("x.relu()", "x.view(3)"), forward("x"), ["RuntimeError", "ref.py:4"]),
    "forward raises": (REFERENCE, forward("x.typo()"), ["typo", "prod.py:3"]),
    "backward raises": (REFERENCE, explicit("1 / 0"), ["ZeroDivisionError", "prod.py:5"]),
    "constructor raises": (MODULE, "class ModelNew:\n  def __init__(*args): 1 / 0", ["ZeroDivision", "prod.py:3"]),
    "hook raises": (REFERENCE, "convert_inputs = lambda x: 1 / 0\n" + forward("x"), ["convert_inputs", "prod.py:2"]),
    "too many gradients": (REFERENCE, explicit("g, g"), ["2 gradient", "1 input", "prod.py:4"]),
    "unknown gradient": (REFERENCE, explicit("{'y': g}"), ["'y'", "prod.py:4"]),
    "nothing saved": (REFERENCE, explicit("g").replace("* 2, x", "* 2"), ["(outputs, saved)", "prod.py:2"]),
    "unpaired parameters": (MODULE, MODULE.replace("[3, 3]", "[]").replace("Linear", "Identity"), ["weight", "bias"]),
    "incomplete state": (MODULE, MODULE + "def convert_state_dict(state):\n    return {}", ["weight", "prod.py:8"]),
    "bad RANGES": (REFERENCE + "RANGES = {'y': (0, 1)}", forward("x"), ["RANGES", "y"]),
}


@pytest.mark.parametrize("name", BAD_INPUTS)
def test_bad_input(run, name):
    reference, production, mentions = BAD_INPUTS[name]
    result = run(production, "--svg", "diff.svg", reference=reference)
    assert result.exit_code == 2
    for mention in [*mentions, "fix:"]:
        assert mention in result.stderr
    assert "Traceback" not in result.stderr
    assert result.stdout == ""
    assert not Path("diff.svg").exists()


@pytest.mark.parametrize(
    ("flags", "mention"),
    [
        (["--set", "N"], "NAME=VALUE"),
        (["--set", "WIDTH=3"], "WIDTH"),
        (["--level", "exact"], "structural"),
        (["--with", "absent.py"], "absent.py"),
    ],
)
def test_bad_flags(run, flags, mention):
    result = run(forward("x"), *flags)
    assert result.exit_code == 2
    assert mention in result.stderr and "Traceback" not in result.stderr


def test_an_error_is_json_too(run):
    result = run(forward("x.typo()"), "--json")
    error = json.loads(result.stdout)["error"]
    assert result.exit_code == 2
    assert "typo" in error["cause"] and "prod.py:3" in error["where"] and error["fix"]
