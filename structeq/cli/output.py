"""What the commands print, and how they end."""

from __future__ import annotations

import json
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from structeq.errors import StructeqError

FAILED, ERROR, UNKNOWN = 1, 2, 3  # exit statuses
_PATIENCE = 3  # seconds


def details_of(error: StructeqError) -> dict[str, Any]:
    return {"error": {"cause": error.cause, "where": error.where, "fix": error.fix}}


def show_error(error: StructeqError) -> None:
    for note in getattr(error, "__notes__", ()):
        click.echo(note, err=True)
    click.echo(f"{click.style('error', fg='red', bold=True)}: {error}", err=True)


def show(report: Any) -> None:
    from rich.console import Console

    Console(soft_wrap=True, highlight=False).print(report)


def save(write: Callable[[Path], Path], path: Path) -> None:
    with errors_reported(as_json=False), warnings.catch_warnings(record=True, action="always") as notices:
        written = write(path)
    click.echo("\n".join(str(notice.message) for notice in notices or ()) or f"wrote {written}", err=True)


@contextmanager
def progress() -> Iterator[Callable[[str, float | None], None]]:
    """A display that appears on a terminal only, once a run has lasted a few seconds."""
    if not sys.stderr.isatty():
        yield lambda stage, share: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (TextColumn("{task.description}"), BarColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4) as display:
        task, start = display.add_task("", total=None, visible=False), time.monotonic()

        def update(stage: str, share: float | None) -> None:
            is_long = time.monotonic() - start > _PATIENCE
            display.update(task, description=stage, total=1, completed=share or 0, visible=is_long)

        yield update


@contextmanager
def errors_reported(as_json: bool) -> Iterator[None]:
    try:
        yield
    except StructeqError as error:
        if as_json:
            click.echo(json.dumps(details_of(error), indent=2))
        show_error(error)
        sys.exit(ERROR)
    except KeyboardInterrupt:
        click.echo("interrupted", err=True)
        sys.exit(UNKNOWN)
    except Exception:  # an uncaught exception would exit with 1, which means `different`
        sys.excepthook(*sys.exc_info())
        click.echo("error: this is a bug in structeq: please report it, with the traceback above", err=True)
        sys.exit(ERROR)
