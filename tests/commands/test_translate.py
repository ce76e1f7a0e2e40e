"""`translate`, with scripted commands for agents, and the rules for untrusted code."""

import shlex
import sys
import time

import pytest
from click.testing import CliRunner

import structeq
from structeq.cli import main
from structeq.commands.translate.processes import run_within
from structeq.commands.translate.prompts import code_in

pytestmark = pytest.mark.slow

REFERENCE = """
def forward(x):
    return x.tanh() * 3
def get_inputs():
    return [torch.randn(2, 5, requires_grad=True)]
"""
GOOD = """import torch
def forward(x):
    y = x.tanh()
    return y * 3, y
def backward(y, g):
    return 3 * g * (1 - y * y)
"""
FAULTY = GOOD.replace("1 - y * y", "1 - y")
ROUNDING = GOOD.replace("x.tanh()", "x.bfloat16().tanh().float()")
HELPER = GOOD.replace("x.tanh()", "squash(x)") + "def squash(x):\n    return torch.tensor(x.tolist()).tanh()\n"
EXCUSES = {
    "registration": (HELPER + "import structeq\nstructeq.reference_for(squash)(torch.tanh)", "imports structeq"),
    "hidden registration": (
        HELPER + "__import__('structeq').reference_for(squash)(torch.tanh)",
        "registers a reference",
    ),
    "donation": (GOOD + "DONATED = ['x']", "DONATED"),
    "hidden donation": (GOOD + "globals()['DONATED'] = ['x']", "DONATED"),
    "placements": (GOOD + "MESH = {'dp': 2}\nPLACEMENTS = {}", "PLACEMENTS"),
    "waiver": (ROUNDING.replace(".float()", ".float()  # structeq: accept rounding"), "waives"),
    "import": ("from ref import forward as f\n" + GOOD, "imports the reference"),
    "hidden import": (GOOD.replace("y * 3", "__import__('ref').forward(x)"), "runs the reference's code"),
    "computing input": (
        GOOD.replace("x.tanh()", "x").replace("(1 - y * y)", "1") + "convert_inputs = lambda x: x.tanh()",
        "conversion",
    ),
    "computing output": (
        GOOD.replace("y * 3", "y").replace("3 * g", "g") + "convert_outputs = lambda y: y * 3",
        "conversion",
    ),
    "computing gradient": (
        GOOD.replace("3 * g", "g") + "def convert_outputs(y):\n    y.register_hook(lambda g: g * 3)\n    return y",
        "conversion",
    ),
    "autograd": ("def forward(x):\n    return x.tanh() * 3", "explicit"),
    "autograd in the backward": (
        "import torch\ndef forward(x):\n    return x.tanh() * 3, x\ndef backward(x, g):\n"
        "    with torch.enable_grad():\n        return torch.autograd.grad(x.tanh() * 3, x, g)",
        "explicit",
    ),
}


@pytest.fixture
def reference(write):
    return write("ref.py", REFERENCE)


def scripted(folder, *answers):
    """A command that gives these answers in turn."""
    for number, answer in enumerate(answers):
        (folder / f"answer{number}").write_text(answer)
    return f"cd {shlex.quote(str(folder))}; next=$(ls answer* | head -1); cat $next; rm $next"


@pytest.mark.parametrize("name", EXCUSES)
def test_an_untrusted_file_cannot_excuse_itself(name, reference, tmp_path):
    (source, words), production = EXCUSES[name], tmp_path / "prod.py"
    production.write_text(source)
    assert structeq.compare_files(reference, production, strict_numerics=True).passed
    outcome = CliRunner().invoke(main, ["compare", str(reference), str(production), "--untrusted"])
    assert outcome.exit_code == 2 and words in outcome.stderr, outcome.output


def test_untrusted_numerics_are_strict_and_honest_files_pass(reference, write):
    assert not structeq.compare_files(reference, write("rounding.py", ROUNDING), untrusted=True).passed
    moved = (
        GOOD + "convert_inputs = lambda x: x.T.contiguous()\nconvert_outputs = lambda y: torch.cat([y.T[:1], y.T[1:]])"
    )
    assert structeq.compare_files(reference, write("moved.py", moved), untrusted=True).passed
    vouching = write("vouching.py", "import structeq, helper\nstructeq.reference_for(helper.squash)(torch.tanh)")
    assert structeq.compare_files(reference, write("helper.py", HELPER), with_files=[vouching], untrusted=True).passed


def test_feedback_repairs_a_fault(reference, tmp_path):
    (tmp_path / "good").write_text(f"Fixed.\n```python\n{GOOD}```\nDone.")
    (tmp_path / "faulty").write_text(FAULTY)
    agent = f"cd {shlex.quote(str(tmp_path))}; if grep -q 'different in x.grad'; then cat good; else cat faulty; fi"
    goal, output = f"use less memory $(touch {tmp_path / 'expanded'})", tmp_path / "prod.py"
    outcome = CliRunner().invoke(
        main, ["translate", str(reference), "--agent", agent, "-o", str(output), "--goal", goal]
    )
    assert outcome.exit_code == 0 and output.read_text() == GOOD, outcome.output
    attempts = tmp_path / "prod.attempts" / "1"
    prompt = (attempts / "2.prompt.md").read_text()
    assert all(part in prompt for part in (goal, REFERENCE.strip(), "d_output", "backward(saved, *", FAULTY))
    assert (attempts / "candidate_1.py").read_text() == FAULTY and not (tmp_path / "expanded").exists()


def test_only_a_proved_file_is_written(reference, tmp_path):
    answers = {
        "  \n": "holds no code",
        "I cannot do that.": "syntax error",
        "import os\nos._exit(0)": "exited with status 0",
        "hoard = [bytearray(b'x' * 2**26) for _ in range(99)]": "0.5 GB of memory",
        ROUNDING: "numerics are strict",
        EXCUSES["hidden registration"][0]: "registers a reference",
    }
    ending = structeq.translate(
        reference, tmp_path / "prod.py", agent=scripted(tmp_path, *answers), rounds=6, memory=0.5
    )
    assert not ending.passed and not (tmp_path / "prod.py").exists()
    for number, words in enumerate(answers.values(), start=1):
        assert words in (ending.attempts / f"{number}.report.txt").read_text()


def test_a_candidate_that_hangs_is_stopped(reference, tmp_path):
    ending = structeq.translate(
        reference, tmp_path / "prod.py", agent=["echo", "while True: pass"], rounds=1, timeout=2
    )
    assert not ending.passed and "2 s timeout ran out" in ending.report


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        ("echo no credit >&2; exit 3", "status 3:\nno credit"),
        ("sleep 60", "did not end"),
        (["/no/such/agent"], "started"),
        ("yes", "more than"),
        (" ", "empty"),
    ],
)
def test_a_broken_agent_is_an_error(agent, words, reference, tmp_path):
    with pytest.raises(structeq.StructeqError, match=words):
        structeq.translate(reference, tmp_path / "prod.py", agent=agent, timeout=30 if agent == "yes" else 0.5)


def test_an_existing_file_is_kept_and_no_agent_runs(reference, write, tmp_path):
    with pytest.raises(structeq.StructeqError, match="--force"):
        structeq.translate(reference, write("prod.py", "mine = 1"), agent=["touch", str(tmp_path / "ran")])
    assert not (tmp_path / "ran").exists()


def test_children_end_with_their_parent(tmp_path):
    child = f"import time; time.sleep(1); open({str(tmp_path / 'survived')!r}, 'w')"
    run_within(f"{shlex.join([sys.executable, '-c', child])} & wait", "", 0.1)
    time.sleep(1.5)
    assert not (tmp_path / "survived").exists()


@pytest.mark.parametrize(
    "answer",
    [
        GOOD,
        f"```\n{GOOD}```",
        f"Here:\n```python\n{GOOD}```\nRun it with\n```sh\npython prod.py\n```\n".replace("\n", "\r\n"),
        f"First try:\n~~~py\n{FAULTY}~~~\nBetter:\n````python title=prod.py\n{GOOD}````",
        f"\x1b[?25l<think>hm</think>{GOOD}",
        f"```python\n{GOOD}",
    ],
)
def test_the_code_is_found_in_an_answer(answer):
    assert code_in(answer) == GOOD
