"""Several productions at once, annotations for GitHub, and `watch`."""

import json
import re

import pytest
from click.testing import CliRunner

import structeq
from structeq.cli import main
from structeq.commands.watch import rounds

REFERENCE = "def forward(x):\n    return x * 2\n\nget_inputs = lambda: [torch.randn(3, requires_grad=True)]\n"
RIGHT, WRONG = (f"def forward(x):\n    return x {operator} x\n" for operator in "+*")


def compare(*arguments):
    return CliRunner().invoke(main, ["compare", *map(str, arguments)])


def test_a_crash_or_a_hang_costs_only_its_own_verdict(write):
    sources = {
        "crashes": "import os\nos.abort()",
        "right": f"print('chatter')\n{RIGHT}",
        "hangs": "import time\ntime.sleep(1000)",
        "broken": "def forward(x:",
        "wrong": WRONG,
    }
    files = [write(f"{name}.py", source) for name, source in sources.items()]
    result = compare(write("ref.py", REFERENCE), *files, "--json", "--jobs", 3, "--timeout", 6)
    lines = [json.loads(line) for line in result.stdout.splitlines()]
    assert [line["production"] for line in lines] == list(map(str, files))
    assert [line.get("verdict") for line in lines] == [None, "equivalent", "unknown", None, "different"]
    assert "crashed" in lines[0]["error"]["cause"] and "syntax error" in lines[3]["error"]["cause"]
    assert result.exit_code == 2


def test_the_exit_status_is_the_worst(write):
    reference, right, wrong = write("ref.py", REFERENCE), write("right.py", RIGHT), write("wrong.py", WRONG)
    result = compare(reference, right, wrong)
    assert result.exit_code == 1 and re.search(r"right\.py\nequivalent.*wrong\.py\ndifferent", result.stdout, re.DOTALL)
    result = compare(reference, right, "--jobs", 1, "--json")
    assert result.exit_code == 0 and len(result.stdout.splitlines()) == 1
    assert "for one production" in compare(reference, right, wrong, "--svg", "a.svg").output


@pytest.mark.fixes
def test_annotations_name_the_line_and_keep_the_users_text_as_text(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("ref.py", REFERENCE)
    write("a,b.py", "def forward(x):\n    return x * 3  # 100% ::error::\n")
    first, *report, resumed, annotation = compare("ref.py", "a,b.py", "--github").stdout.splitlines()
    assert resumed == f"::{first.removeprefix('::stop-commands::')}::" and report[0].startswith("different")
    assert annotation.startswith("::error file=a%2Cb.py,line=3,title=structeq%3A different::")
    assert "%0A+    return x * 2  # 100%25 " in annotation
    write("broken.py", "def forward(x:")
    assert "::error file=broken.py,title=structeq%3A error::syntax" in compare("ref.py", "broken.py", "--github").stdout


def test_watch_checks_each_save_and_says_what_changed_since_the_last_proof(write):
    reference, production = write("ref.py", REFERENCE), write("prod.py", "from helper import forward")
    write("helper.py", RIGHT)
    watched = rounds([reference, production], lambda: structeq.compare_files(reference, production))
    assert next(watched).outcome.passed
    write("helper.py", "def forward(x:")
    assert isinstance(next(watched).outcome, structeq.StructeqError)
    write("helper.py", WRONG)
    outcome, _, changes = next(watched)
    assert outcome.verdict == "different" and "-    return x + x\n+    return x * x\n" in changes
