"""The command line. It imports torch only once a command runs."""

from __future__ import annotations

import ast
import ctypes
import json
import os
import re
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import click

from structeq.errors import StructeqError
from structeq.options import STAGES, Options

_FAILED, _ERROR, _UNKNOWN = 1, 2, 3  # exit statuses
_PATIENCE = 3  # seconds


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="structeq")
def main() -> None:
    """Prove a hand-written PyTorch training step equivalent to its autograd reference."""


def _parse_overrides(context: click.Context, parameter: click.Parameter, items: tuple[str, ...]) -> dict[str, Any]:
    overrides = {}
    for item in items:
        name, equals, text = item.partition("=")
        if not equals or not all(part.isidentifier() for part in name.strip().split(".")):
            raise click.BadParameter(f"{item!r} is not of the form NAME=VALUE")
        try:
            overrides[name.strip()] = ast.literal_eval(text.strip())
        except (ValueError, SyntaxError):
            overrides[name.strip()] = text
    return overrides


def _parse_ranges(context: click.Context, parameter: click.Parameter, items: tuple[str, ...]) -> dict[str, Any]:
    ranges = {}
    for item in items:
        if (parts := re.fullmatch(r"([\w.]+)=(\d+)\.\.(\d+)(?::(\d+))?", item.replace(" ", ""))) is None:
            raise click.BadParameter(f"{item!r} is not of the form NAME=LOW..HIGH or NAME=LOW..HIGH:STEP")
        ranges[parts[1]] = [int(number) for number in parts.groups("1")[1:]]
    return ranges


_with_option = click.option(
    "--with", "with_files", multiple=True, metavar="FILE", help="Import FILE too, for the references that it registers."
)
_set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_overrides,
    help="Override a constant, such as a size, or the default of a dataclass field.",
)
_pin_option = click.option(
    "--pin", multiple=True, metavar="NAME", help="Keep an input, parameter or buffer at its example's value."
)
_gpu_option = click.option("--gpu", metavar="NAME", help="Run as if on this GPU, such as A100.")
_stage_option = click.option(
    "--compiled-stage",
    type=click.Choice(STAGES),
    default="triton",
    show_default=True,
    help="Stop production's torch.compile at this stage.",
)
_json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print the report as JSON, alone on standard output."
)
_force_option = click.option("--force", is_flag=True, help="Overwrite the output file.")
_forward_only_option = click.option("--forward-only", is_flag=True, help="Leave the backward pass out.")
_eval_option = click.option("--eval", "evaluation_mode", is_flag=True, help="Put modules in evaluation mode.")
_timeout_option = click.option("--timeout", type=float, metavar="SECONDS", help="Stop after this long.")
_memory_option = click.option(
    "--memory",
    type=float,
    metavar="GB",
    help="Stop at this much memory.  [default: 80% of the machine's or container's]",
)


@main.command()
@click.argument("reference")
@click.argument("production")
@click.option("--svg", type=click.Path(path_type=Path), metavar="FILE", help="Draw both graphs in FILE.")
@click.option(
    "--repro", type=click.Path(path_type=Path), metavar="FILE", help="Write a script that shows the difference."
)
@_json_option
@_with_option
@_set_option
@_pin_option
@click.option(
    "--vary",
    multiple=True,
    metavar="NAME=LOW..HIGH",
    callback=_parse_ranges,
    help="Check a constant over a range. With :STEP after it, only its multiples.",
)
@_gpu_option
@_stage_option
@click.option(
    "--level",
    type=click.Choice(["structural", "algebraic"]),
    default="algebraic",
    help="With structural, accept isomorphism only.",
)
@_forward_only_option
@_eval_option
@click.option("--ignore-kinks", is_flag=True, help="Waive differences that are confined to kinks and ties.")
@click.option("--strict-numerics", is_flag=True, help="Exit with 1 if production's rounding or range is worse.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Stop after this long, and report what is known.")
@_memory_option
@click.option("--untrusted", is_flag=True, help="Reject a production that excuses itself. This is no sandbox.")
@click.option("--no-fix", "fixes", flag_value=False, default=True, help="Try no edits of a production that differs.")
def compare(
    reference: str,
    production: str,
    svg: Path | None,
    repro: Path | None,
    as_json: bool,
    with_files: tuple[str, ...],
    overrides: dict[str, Any],
    vary: dict[str, Any],
    memory: float | None,
    **options: Any,
) -> None:
    """Compare the programs in the files REFERENCE and PRODUCTION.

    The exit status is 0 for equivalent, 1 for different, 2 for an error and 3 for unknown.
    """
    with _errors_reported(as_json), _prints_to_stderr(), _progress() as listener:
        from structeq.commands.vary import checked_ranges, compare_over
        from structeq.programs.loading import FilePair
        from structeq.report.saving import check_destination
        from structeq.report.summary import Extras

        for path in filter(None, (svg, repro)):
            check_destination(path, map(Path, (reference, production, *with_files)))
        pair = FilePair(reference, production, with_files, overrides)
        extras = Extras(svg is not None, repro.resolve().parent if repro else None)
        report = compare_over(pair, checked_ranges(pair, vary), Options(**options), memory, listener, extras)
    details = report.to_dict()
    if as_json:
        click.echo(json.dumps(details, indent=2))
    else:
        _print(report)
    if svg is not None:
        _save(report.save_svg, svg)
    if repro is not None and details["counterexample"]:
        _save(report.save_repro, repro)
    elif repro is not None:
        click.echo(f"{repro} was not written: there is no counterexample", err=True)
    if not report.passed:
        sys.exit(_UNKNOWN if report.verdict == "unknown" else _FAILED)
    sys.exit(0)


@main.command()
@click.argument("file")
@click.option("--svg", type=click.Path(path_type=Path), metavar="FILE", help="Draw the graph in FILE.")
@click.option("--reference", metavar="FILE", help="For a production file: the file that gives its inputs.")
@_with_option
@_set_option
@_pin_option
@_gpu_option
@_stage_option
@_forward_only_option
@_eval_option
@_timeout_option
@_memory_option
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
    with _errors_reported(as_json=False), _prints_to_stderr(), _progress() as listener:
        from structeq.commands import jobs
        from structeq.programs.loading import FilePair
        from structeq.report.svg import draw

        pair, title = FilePair(reference or file, file, with_files, overrides), file if svg else None
        text, inputs = jobs.graph(pair, Options(**options), memory, listener, reference is not None, title)
    if svg is None:
        click.echo(text)
    else:
        _save(lambda path: draw(text, path, inputs), svg)


@main.command()
@click.argument("reference")
@click.argument("production")
@click.option("--device", default="cpu", metavar="DEVICE", help="Run on this device, such as cuda.  [default: cpu]")
@click.option("--within", type=float, metavar="K", help="Accept an error of up to K times the reference's.")
@click.option("--references", is_flag=True, help="Test each registered reference against its kernel instead.")
@_json_option
@_with_option
@_set_option
@_forward_only_option
@_eval_option
@_timeout_option
@_memory_option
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
    with _errors_reported(as_json), _prints_to_stderr(), _progress() as listener:
        from structeq.commands import jobs
        from structeq.commands.run import RunOptions
        from structeq.programs.loading import FilePair
        from structeq.workers import Allowance

        pair = FilePair(reference, production, with_files, overrides)
        report = jobs.run(pair, RunOptions(**options), Allowance(timeout, memory), listener)
    if as_json:
        click.echo(json.dumps(report.to_dict(), indent=2))
    else:
        _print(report)
    sys.exit(0 if report.passed else _FAILED)


@main.command()
@click.argument("reference")
@click.option(
    "-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help="Write to FILE, and print nothing."
)
@_force_option
@_with_option
@_set_option
@_eval_option
@_timeout_option
@_memory_option
def draft(reference: str, output: Path | None, evaluation_mode: bool, **options: Any) -> None:
    """Write an explicit forward and backward for REFERENCE, and prove them."""
    with _errors_reported(as_json=False), _prints_to_stderr():
        from structeq import api

        source = api.draft(reference, output, eval=evaluation_mode, **options)
    if output is None:
        click.echo(source, nl=False)
    else:
        click.echo(f"wrote {output}, which is proved equivalent", err=True)


@main.command()
@click.argument("reference")
@click.option("--agent", required=True, metavar="COMMAND", help="A command that reads a prompt and prints code.")
@click.option(
    "-o", "--output", required=True, type=click.Path(path_type=Path), metavar="FILE", help="The file to write."
)
@click.option("--goal", metavar="TEXT", help="What the agent should improve.")
@click.option("--rounds", type=int, default=5, show_default=True, metavar="N", help="Ask at most N times.")
@click.option("--timeout", default=600.0, show_default=True, metavar="SECONDS", help="For each answer and each check.")
@click.option("--memory", default=8.0, show_default=True, metavar="GB", help="For each check.")
@_force_option
@_with_option
@_set_option
@_eval_option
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
    with _errors_reported(as_json=False), _prints_to_stderr():
        from structeq.commands.translate import Limits, translate_file
        from structeq.programs.loading import FilePair
        from structeq.report.page import printable

        pair, limits = FilePair(reference, reference, with_files, overrides), Limits(rounds, timeout, memory)
        ending = translate_file(pair, limits=limits, tell=lambda news: click.echo(printable(news), err=True), **options)
    click.echo(printable(ending.report))
    outcome = f"wrote {options['output']}" if ending.passed else "no candidate was proved, so nothing was written"
    click.echo(f"{outcome}; the attempts are in {ending.attempts}", err=True)
    sys.exit(0 if ending.passed else _FAILED)


def _print(report: Any) -> None:
    from rich.console import Console

    Console(soft_wrap=True, highlight=False).print(report)


def _save(write: Callable[[Path], Path], path: Path) -> None:
    with _errors_reported(as_json=False), warnings.catch_warnings(record=True, action="always") as notices:
        written = write(path)
    click.echo("\n".join(str(notice.message) for notice in notices or ()) or f"wrote {written}", err=True)


@contextmanager
def _progress() -> Iterator[Callable[[str, float | None], None]]:
    """A display that appears on a terminal only, once a run has lasted a few seconds."""
    if not sys.stderr.isatty():
        yield lambda stage, share: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as display:
        task, start = display.add_task("", total=None, visible=False), time.monotonic()

        def show(stage: str, share: float | None) -> None:
            is_long = time.monotonic() - start > _PATIENCE
            display.update(task, description=stage, total=1, completed=share or 0, visible=is_long)

        yield show


@contextmanager
def _errors_reported(as_json: bool) -> Iterator[None]:
    try:
        yield
    except StructeqError as error:
        if as_json:
            details = {"cause": error.cause, "where": error.where, "fix": error.fix}
            click.echo(json.dumps({"error": details}, indent=2))
        for note in getattr(error, "__notes__", ()):
            click.echo(note, err=True)
        click.echo(f"{click.style('error', fg='red', bold=True)}: {error}", err=True)
        sys.exit(_ERROR)
    except KeyboardInterrupt:
        click.echo("interrupted", err=True)
        sys.exit(_UNKNOWN)
    except Exception:  # an uncaught exception would exit with 1, which means `different`
        sys.excepthook(*sys.exc_info())
        click.echo("error: this is a bug in structeq: please report it, with the traceback above", err=True)
        sys.exit(_ERROR)


@contextmanager
def _prints_to_stderr() -> Iterator[None]:
    """Keep standard output for the report, whether the user's code prints from Python, from C or from a subprocess."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        if sys.__stdout__ is not None:
            sys.__stdout__.flush()
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        os.dup2(saved, 1)
        os.close(saved)
