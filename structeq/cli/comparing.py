"""`compare` and `watch`."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from structeq.cli import flags
from structeq.cli.output import (
    ERROR,
    FAILED,
    UNKNOWN,
    details_of,
    errors_reported,
    progress,
    save,
    show,
    show_error,
)
from structeq.errors import StructeqError
from structeq.options import Options
from structeq.streams import prints_to_stderr

if TYPE_CHECKING:
    from structeq.report import Report

_SHARED = (
    flags.with_option,
    flags.set_option,
    flags.pin_option,
    flags.vary_option,
    flags.gpu_option,
    flags.stage_option,
    click.option(
        "--level",
        type=click.Choice(["structural", "algebraic"]),
        default="algebraic",
        help="With structural, accept isomorphism only.",
    ),
    flags.forward_only_option,
    flags.eval_option,
    click.option("--ignore-kinks", is_flag=True, help="Waive differences that are confined to kinks and ties."),
    click.option("--strict-numerics", is_flag=True, help="Exit with 1 if production's rounding or range is worse."),
    click.option("--timeout", type=float, metavar="SECONDS", help="Stop after this long, and report what is known."),
    flags.memory_option,
    click.option("--untrusted", is_flag=True, help="Reject a production that excuses itself. This is no sandbox."),
    click.option("--no-fix", is_flag=True, help="Try no edits of a production that differs."),
)
_WORST_FIRST = (ERROR, FAILED, UNKNOWN, 0)


def _shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    return functools.reduce(lambda decorated, option: option(decorated), reversed(_SHARED), command)


def _compared(
    reference: str,
    production: str,
    *,
    with_files: Sequence[str],
    overrides: dict[str, Any],
    vary: dict[str, Any],
    memory: float | None,
    no_fix: bool,
    svg: Path | None = None,
    repro: Path | None = None,
    listener: Callable[[str, float | None], None] | None = None,
    is_quiet: bool = False,
    **options: Any,
) -> Report:
    from structeq.commands.vary import checked_ranges, compare_over
    from structeq.programs.loading import FilePair
    from structeq.report.saving import check_destination
    from structeq.report.summary import Extras

    for path in filter(None, (svg, repro)):
        check_destination(path, map(Path, (reference, production, *with_files)))
    pair = FilePair(reference, production, with_files, overrides)
    extras = Extras(svg is not None, repro.resolve().parent if repro else None)
    return compare_over(
        pair, checked_ranges(pair, vary), Options(fixes=not no_fix, **options), memory, listener, extras, is_quiet
    )


@click.command()
@click.argument("reference")
@click.argument("productions", nargs=-1, required=True, metavar="PRODUCTION...")
@click.option("--svg", type=click.Path(path_type=Path), metavar="FILE", help="Draw both graphs in FILE.")
@click.option(
    "--repro", type=click.Path(path_type=Path), metavar="FILE", help="Write a script that shows the difference."
)
@flags.json_option
@click.option("--github", is_flag=True, help="Print annotations for GitHub Actions too.")
@click.option("--jobs", type=click.IntRange(min=1), metavar="N", help="Compare N productions at a time.")
@_shared_flags
def compare(
    reference: str,
    productions: tuple[str, ...],
    svg: Path | None,
    repro: Path | None,
    as_json: bool,
    github: bool,
    jobs: int | None,
    **options: Any,
) -> None:
    """Compare the programs in the files REFERENCE and PRODUCTION.

    With several productions, or with --jobs, --json prints a line for each.

    The exit status is 0 for equivalent, 1 for different, 2 for an error and 3 for unknown.
    """
    are_several = len(productions) > 1 or jobs is not None
    if are_several and (svg or repro):
        raise click.UsageError("--svg and --repro are for one production, without --jobs")
    if as_json and github:
        raise click.UsageError("--json prints nothing but JSON, so it does not go with --github")
    outcomes: list[tuple[str, Report | StructeqError]] = []
    with _annotated(outcomes) if github else contextlib.nullcontext(), errors_reported(as_json):
        if are_several:
            for production, outcome in _each(reference, productions, jobs or 1, options):
                outcomes.append((production, outcome))
                _show_one_of_several(production, outcome, as_json)
        else:
            try:
                outcomes.append((productions[0], _one(reference, productions[0], as_json, svg, repro, options)))
            except StructeqError as error:
                outcomes.append((productions[0], error))
                raise
    sys.exit(min((_status_of(outcome) for _, outcome in outcomes), key=_WORST_FIRST.index))


def _one(
    reference: str, production: str, as_json: bool, svg: Path | None, repro: Path | None, options: dict[str, Any]
) -> Report:
    with prints_to_stderr(), progress() as listener:
        report = _compared(reference, production, svg=svg, repro=repro, listener=listener, **options)
    details = report.to_dict()
    if as_json:
        click.echo(json.dumps(details, indent=2))
    else:
        show(report)
    if svg is not None:
        save(report.save_svg, svg)
    if repro is not None and details["counterexample"]:
        save(report.save_repro, repro)
    elif repro is not None:
        click.echo(f"{repro} was not written: there is no counterexample", err=True)
    return report


def _each(
    reference: str, productions: Sequence[str], jobs: int, options: dict[str, Any]
) -> Iterator[tuple[str, Report | StructeqError]]:
    from structeq.commands.several import USUAL_TIMEOUT, compare_each

    options["timeout"] = USUAL_TIMEOUT if options["timeout"] is None else options["timeout"]
    return compare_each(productions, functools.partial(_compared, reference, is_quiet=True, **options), jobs)


def _show_one_of_several(production: str, outcome: Report | StructeqError, as_json: bool) -> None:
    from structeq.report.page import printable

    if as_json:
        click.echo(json.dumps({"production": production, **_details_of(outcome)}))
        return
    click.secho(f"==> {printable(production)}", bold=True)
    if isinstance(outcome, StructeqError):
        click.echo(printable(f"error: {outcome}"))
    else:
        show(outcome)
    click.echo()


def _details_of(outcome: Report | StructeqError) -> dict[str, Any]:
    return details_of(outcome) if isinstance(outcome, StructeqError) else outcome.to_dict()


def _status_of(outcome: Report | StructeqError) -> int:
    if isinstance(outcome, StructeqError):
        return ERROR
    return 0 if outcome.passed else UNKNOWN if outcome.verdict == "unknown" else FAILED


@contextlib.contextmanager
def _annotated(outcomes: list[tuple[str, Report | StructeqError]]) -> Iterator[None]:
    from structeq.report import github

    try:
        with github.commands_stopped():
            yield
    finally:
        for production, outcome in outcomes:
            for line in github.annotations_for(_details_of(outcome), os.path.relpath(production)):
                click.echo(line)


@click.command()
@click.argument("reference")
@click.argument("production")
@_shared_flags
def watch(reference: str, production: str, **options: Any) -> None:
    """Compare REFERENCE and PRODUCTION again whenever one is saved, until Ctrl-C."""
    with errors_reported(as_json=False), contextlib.suppress(KeyboardInterrupt):
        from structeq.commands.watch import rounds
        from structeq.programs.loading.script import existing_file
        from structeq.report.page import printable

        files = [existing_file(path) for path in (reference, production, *options["with_files"])]
        for outcome, seconds, changes in rounds(files, functools.partial(_compared, reference, production, **options)):
            click.secho(f"==> {time.strftime('%H:%M:%S')}, checked in {seconds:.1f} s", bold=True)
            if changes:
                click.echo(f"changed since the last proof:\n{printable(changes)}")
            if isinstance(outcome, StructeqError):
                show_error(outcome)
            else:
                show(outcome)
            click.echo()
