"""The commands that give no verdict."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

import click

from structeq.cli import flags
from structeq.cli.output import FAILED, errors_reported, progress, save, show
from structeq.options import Options
from structeq.streams import prints_to_stderr


@click.command()
@click.argument("file")
@click.option("--svg", type=click.Path(path_type=Path), metavar="FILE", help="Draw the graph in FILE.")
@click.option("--reference", metavar="FILE", help="For a production file: the file that gives its inputs.")
@flags.with_option
@flags.set_option
@flags.pin_option
@flags.gpu_option
@flags.stage_option
@flags.forward_only_option
@flags.eval_option
@flags.timeout_option
@flags.memory_option
def graph(
    file: str,
    svg: Path | None,
    reference: str | None,
    with_files: tuple[str, ...],
    overrides: dict[str, Any],
    memory: float | None,
    **options: Any,
) -> None:
    """Print or draw the normalised joint graph of the program in FILE."""
    with errors_reported(as_json=False), prints_to_stderr(), progress() as listener:
        from structeq.commands import jobs
        from structeq.programs.loading import FilePair
        from structeq.report.svg import draw

        pair, title = FilePair(reference or file, file, with_files, overrides), file if svg else None
        text, inputs = jobs.graph(pair, Options(**options), memory, listener, reference is not None, title)
    if svg is None:
        click.echo(text)
    else:
        save(lambda path: draw(text, path, inputs), svg)


@click.command()
@click.argument("reference")
@click.argument("production")
@click.option("--device", default="cpu", metavar="DEVICE", help="Run on this device, such as cuda.  [default: cpu]")
@click.option("--within", type=float, metavar="K", help="Accept an error of up to K times the reference's.")
@click.option("--references", is_flag=True, help="Test each registered reference against its kernel instead.")
@flags.json_option
@flags.with_option
@flags.set_option
@flags.forward_only_option
@flags.eval_option
@flags.timeout_option
@flags.memory_option
def run(
    reference: str,
    production: str,
    as_json: bool,
    with_files: tuple[str, ...],
    overrides: dict[str, Any],
    timeout: float | None,
    memory: float | None,
    **options: Any,
) -> None:
    """Execute both programs on the example inputs, and compare the bits.

    The exit status is 0 for equal bits, or errors within the bound, 1 otherwise, and 2 for an error.
    """
    with errors_reported(as_json), prints_to_stderr(), progress() as listener:
        from structeq.commands import jobs
        from structeq.commands.run import RunOptions
        from structeq.programs.loading import FilePair
        from structeq.workers import Allowance

        pair = FilePair(reference, production, with_files, overrides)
        report = jobs.run(pair, RunOptions(**options), Allowance(timeout, memory), listener)
    if as_json:
        click.echo(json.dumps(report.to_dict(), indent=2))
    else:
        show(report)
    sys.exit(0 if report.passed else FAILED)


@click.command()
@click.argument("reference")
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help="Write to FILE, and print nothing."
)
@flags.force_option
@flags.with_option
@flags.set_option
@flags.eval_option
@flags.timeout_option
@flags.memory_option
def draft(reference: str, output: Path | None, evaluation_mode: bool, **options: Any) -> None:
    """Write an explicit forward and backward for REFERENCE, and prove them."""
    with errors_reported(as_json=False), prints_to_stderr():
        from structeq import api

        source = api.draft(reference, output, eval=evaluation_mode, **options)
    if output is None:
        click.echo(source, nl=False)
    else:
        click.echo(f"wrote {output}, which is proved equivalent", err=True)


@click.command()
@click.argument("reference")
@click.option("--agent", required=True, metavar="COMMAND", help="A command that reads a prompt and prints code.")
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), metavar="FILE", help="The file to write."
)
@click.option("--goal", metavar="TEXT", help="What the agent should improve.")
@click.option("--rounds", type=int, default=5, show_default=True, metavar="N", help="Ask at most N times.")
@click.option("--timeout", default=600.0, show_default=True, metavar="SECONDS", help="For each answer and each check.")
@click.option("--memory", default=8.0, show_default=True, metavar="GB", help="For each check.")
@flags.force_option
@flags.with_option
@flags.set_option
@flags.eval_option
def translate(
    reference: str,
    rounds: int,
    timeout: float,
    memory: float,
    with_files: tuple[str, ...],
    overrides: dict[str, Any],
    **options: Any,
) -> None:
    """Ask an agent for a production version of REFERENCE, until one is proved.

    The agent's code runs on this machine: this is no sandbox. The exit status is 0 where a file was written, 1 where
    no candidate was proved, and 2 for an error.
    """
    with errors_reported(as_json=False), prints_to_stderr():
        from structeq.commands.translate import Limits, translate_file
        from structeq.programs.loading import FilePair
        from structeq.report.page import printable

        pair, limits = FilePair(reference, reference, with_files, overrides), Limits(rounds, timeout, memory)
        ending = translate_file(pair, limits=limits, tell=lambda news: click.echo(printable(news), err=True), **options)
    click.echo(printable(ending.report))
    outcome = f"wrote {options['output']}" if ending.passed else "no candidate was proved, so nothing was written"
    click.echo(f"{outcome}; the attempts are in {ending.attempts}", err=True)
    sys.exit(0 if ending.passed else FAILED)
