"""The examples in the docs run, and say what the product says."""

import ast
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from click.testing import CliRunner

import structeq
from structeq.cli import main
from structeq.logic.algebra import guards
from structeq.logic.algebra.rules import Identity
from tests.logic.test_algebra import fuzz

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
needs_a_shell = pytest.mark.skipif(os.name != "posix", reason="the commands are a POSIX shell's")


class Block(NamedTuple):
    page: str
    language: str
    text: str

    @property
    def kind(self):
        """Which test runs it."""
        if self.language == "python" and "import structeq" in self.text:
            return "script"
        if self.language == "python" and self.page == "extending":
            return "identity" if self.text.startswith("Identity(") else "excerpt"
        return self.language if self.language == "console" else f"{self.language} in {self.page}"


BLOCKS = [
    Block(page.stem, *block)
    for page in PAGES
    for block in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)
]
TESTED = {"text in architecture"}  # sketches of graphs, which are no code


def texts_of(kind):
    TESTED.add(kind)
    return [block.text for block in BLOCKS if block.kind == kind]


def for_each(kind):
    pages = [block.page for block in BLOCKS if block.kind == kind]
    return pytest.mark.parametrize("text", texts_of(kind), ids=pages)


def in_a_shell(command):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    options = {"cwd": ROOT, "env": os.environ | {"PATH": path}, "capture_output": True, "text": True}
    return subprocess.run(command, shell=True, check=True, **options).stdout


def test_every_block_has_a_test():
    assert {block.kind for block in BLOCKS} == TESTED


@for_each("script")
def test_a_script_passes_its_own_checks(text, tmp_path):
    assert "assert" in text
    for package in re.findall(r"^import (triton|helion)$", text, re.MULTILINE):
        pytest.importorskip(package)
    (tmp_path / "example.py").write_text(text)
    runpy.run_path(str(tmp_path / "example.py"))


@for_each("excerpt")
def test_an_excerpt_is_in_the_source(text):
    def normalised(source):
        return ast.unparse(ast.parse(source))

    wanted = normalised(text) if text.startswith("@") else normalised(f"{{{text}}}")[1:-1]
    name = re.search(r"\w+", text.removeprefix("@rule"))[0]
    sources = (source for file in (ROOT / "structeq").rglob("*.py") if name in (source := file.read_text()))
    assert any(wanted in normalised(source) for source in sources)


@for_each("identity")
def test_the_identity_to_add_fires_and_keeps_the_value(text):
    (identity,) = eval(text, {"Identity": Identity, "guards": guards})
    assert fuzz(identity) >= 5


@pytest.mark.fixes
@for_each("console")
def test_a_report_is_the_real_one(text, monkeypatch):
    monkeypatch.chdir(ROOT / "docs" / "examples")
    command, shown = text.removeprefix("$ structeq ").split("\n", 1)
    report = CliRunner().invoke(main, command.split()).stdout
    assert [part for part in shown.split("...\n") if part not in report] == []


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="the bug is that release's")
@for_each("text in compiled")
def test_the_report_on_a_wrong_pattern_is_the_real_one(text, write):
    inputs = "def get_inputs():\n    return [torch.randn(4, 4) for _ in range(3)]\n"
    function = "def forward(a, b, c):\n    return torch.add(c, a @ b, alpha=3)\n"
    files = write("ref.py", function + inputs), write("prod.py", "\n" + "#\n" * 2 + "@torch.compile\n" + function)
    report = " ".join(str(structeq.compare_files(*files)).replace(f"{files[1].parent}{os.sep}", "").split())
    assert [line for line in text.splitlines() if " ".join(line.split()) not in report] == []


@for_each("sh in README")
def test_the_readmes_commands_are_those_of_a_fresh_install(text, tmp_path, monkeypatch):
    """Continuous integration makes both installs, and runs the tests."""
    installing, command = text.strip().split(" && ")
    assert installing in ("pip install .", 'pip install ".[test]"')
    if command != "pytest":
        shutil.copytree(ROOT / "docs" / "examples", tmp_path / "docs" / "examples")
        monkeypatch.chdir(tmp_path)
        assert CliRunner().invoke(main, command.split()[1:]).exit_code == 0 and (tmp_path / "diff.svg").exists()


@pytest.mark.parametrize("name", re.findall(r"^\| \[(\w+\.py)\]", (ROOT / "README.md").read_text(), re.MULTILINE))
def test_the_readmes_examples_are_proved(name, monkeypatch):
    if name in ("kernel.py", "compiled.py"):
        pytest.importorskip("triton")
    monkeypatch.chdir(ROOT / "docs" / "examples")
    assert CliRunner().invoke(main, ["compare", "ref.py", name]).exit_code == 0


@needs_a_shell
@for_each("sh in architecture")
def test_the_trusted_code_is_about_as_long_as_stated(text):
    stated = re.search(r"They hold about ([\d,]+)", (ROOT / "docs" / "architecture.md").read_text())[1]
    assert int(in_a_shell(text)) == pytest.approx(int(stated.replace(",", "")), rel=0.05)


@needs_a_shell
@pytest.mark.slow
@for_each("sh in libraries")
def test_ligers_mask_lets_the_future_through(text):
    pytest.importorskip("liger_kernel")
    assert "0.5000" in in_a_shell(text)


@needs_a_shell
@pytest.mark.slow
@pytest.mark.parametrize("texts", [texts_of("sh in recipe")], ids=["all"])
def test_the_recipe_works(texts, tmp_path, monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.chdir(shutil.copytree(ROOT / "docs" / "examples", tmp_path / "examples"))
    for text in texts:
        program, *arguments = shlex.split(text.replace("\\\n", "").replace("$AGENT", "cat explicit.py"))
        outcome = CliRunner().invoke(main, arguments)
        assert (program, outcome.exit_code) == ("structeq", 0), outcome.output
    assert "d_scores" in Path("optimised.py").read_text()


@pytest.mark.slow
def test_the_benchmarks_take_the_arguments_that_the_docs_give():
    """They take too long to run, so each stops once it has read its arguments."""
    pytest.importorskip("triton")
    text = " ".join(" ".join(page.read_text().split()) for page in PAGES)
    commands = [command.split() for command in re.findall(r"`python -m (benchmarks\.[^`A-Z]+ --[^`A-Z]+)`", text)]
    script = f"""
        import argparse, runpy, sys

        def parse_and_stop(parser):
            assert not parser.parse_known_args()[1], sys.argv
            sys.exit(0)

        argparse.ArgumentParser.parse_args = argparse.ArgumentParser.parse_intermixed_args = parse_and_stop
        for sys.argv in {commands}:
            try:
                runpy.run_module(sys.argv[0], run_name="__main__")
            except SystemExit as stop:
                assert stop.code == 0, sys.argv
    """
    assert len(commands) > 3
    subprocess.run([sys.executable, "-c", textwrap.dedent(script)], cwd=ROOT, check=True)


def test_every_flag_is_in_the_reference():
    flags = {flag for command in main.commands.values() for option in command.params for flag in option.opts}
    text = (ROOT / "docs" / "reference.md").read_text()
    assert [flag for flag in flags if flag.startswith("--") and f"`{flag}" not in text] == []


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)# ]*)#?([^) ]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors_in(target)), (file, anchor)
