"""The command line. It imports torch only once a command runs."""

from __future__ import annotations

import ast
import json
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

import click

import structeq
from structeq.errors import StructeqError

_EXIT_CODES = {"equivalent": 0, "different": 1, "unknown": 3}
_ERROR = 2


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="structeq")
def main() -> None:
    """Prove a hand-written PyTorch training step equivalent to its autograd reference."""


def _parse_overrides(context: click.Context, parameter: click.Parameter, items: tuple[str, ...]) -> dict[str, Any]:
    overrides = {}
    for item in items:
        name, equals, text = item.partition("=")
        if not equals or not name.strip().isidentifier():
            raise click.BadParameter(f"{item!r} is not of the form NAME=VALUE")
        try:
            overrides[name.strip()] = ast.literal_eval(text.strip())
        except (ValueError, SyntaxError):
            overrides[name.strip()] = text
    return overrides


_with_option = click.option(
    "--with", "with_files", multiple=True, metavar="FILE", help="Import FILE too, for the references that it registers."
)
_set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="NAME=VALUE",
    callback=_parse_overrides,
    help="Override a module-level constant, such as a size.",
)
_forward_only_option = click.option("--forward-only", is_flag=True, help="Leave the backward pass out.")
_eval_option = click.option("--eval", is_flag=True, help="Put modules in evaluation mode.")


@main.command()
@click.argument("reference")
@click.argument("production")
@click.option("--svg", type=click.Path(path_type=Path), metavar="FILE", help="Draw both graphs in FILE.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON, alone on standard output.")
@_with_option
@_set_option
@click.option(
    "--level",
    type=click.Choice(["structural", "algebraic"]),
    default="algebraic",
    help="With structural, accept isomorphism only.",
)
@_forward_only_option
@_eval_option
@click.option("--ignore-kinks", is_flag=True, help="Waive differences that are confined to kinks and ties.")
def compare(reference: str, production: str, svg: Path | None, as_json: bool, **options: Any) -> None:
    """Compare the programs in the files REFERENCE and PRODUCTION.

    The exit status is 0 for equivalent, 1 for different, 2 for an error and 3 for unknown.
    """
    with _errors_reported(as_json), _prints_to_stderr():
        from structeq.report.files import check_destination

        if svg is not None:
            check_destination(svg, map(Path, (reference, production, *options["with_files"])))
        report = structeq.compare_files(reference, production, **options)
    if as_json:
        click.echo(json.dumps(report.to_dict(), indent=2))
    else:
        from rich.console import Console

        Console(soft_wrap=True, highlight=False).print(report)
    if svg is not None:
        with _errors_reported(as_json=False), warnings.catch_warnings(record=True, action="always") as notices:
            written = report.save_svg(svg)
        click.echo("\n".join(str(notice.message) for notice in notices or ()) or f"wrote {written}", err=True)
    sys.exit(_EXIT_CODES[report.verdict])


@contextmanager
def _errors_reported(as_json: bool) -> Iterator[None]:
    try:
        yield
    except StructeqError as error:
        if as_json:
            details = {"cause": error.cause, "where": error.where, "fix": error.fix}
            click.echo(json.dumps({"error": details}, indent=2))
        click.echo(f"{click.style('error', fg='red', bold=True)}: {error}", err=True)
        sys.exit(_ERROR)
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
        os.dup2(saved, 1)
        os.close(saved)
