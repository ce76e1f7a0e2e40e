"""The examples in the docs run, and say what the product says."""

import os
import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
from click.testing import CliRunner

from structeq.cli import main

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SCRIPTS = [
    pytest.param(block, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    if "import structeq" in block
]


@pytest.mark.parametrize("source", SCRIPTS)
def test_a_script_in_the_docs_passes_its_own_checks(source, tmp_path):
    assert "assert" in source
    (tmp_path / "example.py").write_text(source)
    runpy.run_path(str(tmp_path / "example.py"))


@pytest.mark.fixes
def test_the_readme_shows_the_real_report(monkeypatch):
    monkeypatch.chdir(ROOT / "docs" / "examples")
    command, shown = re.search(r"\$ structeq (.*?)\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL).groups()
    report = CliRunner().invoke(main, command.split()).stdout
    assert [part for part in shown.split("...\n") if part not in report] == []


@pytest.mark.parametrize("name", re.findall(r"^\| \[(\w+\.py)\]", (ROOT / "README.md").read_text(), re.MULTILINE))
def test_the_readmes_examples_are_proved(name, monkeypatch):
    if name in ("kernel.py", "compiled.py"):
        pytest.importorskip("triton")
    monkeypatch.chdir(ROOT / "docs" / "examples")
    assert CliRunner().invoke(main, ["compare", "ref.py", name]).exit_code == 0


def test_every_flag_is_in_the_reference():
    flags = {flag for command in main.commands.values() for option in command.params for flag in option.opts}
    text = (ROOT / "docs" / "reference.md").read_text()
    assert [flag for flag in flags if flag.startswith("--") and f"`{flag}" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https:)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.skipif(os.name != "posix", reason="the commands are a POSIX shell's")
@pytest.mark.slow
def test_the_recipe_works(tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.chdir(shutil.copytree(ROOT / "docs" / "examples", tmp_path / "examples"))
    commands = re.findall(r"```sh\nstructeq (.*?)\n```", (ROOT / "docs" / "recipe.md").read_text().replace("\\\n", ""))
    assert [command.split()[0] for command in commands] == [
        "draft",
        "compare",
        "translate",
        "run",
        "compare",
        "compare",
    ]
    for command in commands:
        outcome = CliRunner().invoke(main, shlex.split(command.replace("$AGENT", "cat explicit.py")))
        assert outcome.exit_code == 0, outcome.output
    assert "d_scores" in Path("optimised.py").read_text()
