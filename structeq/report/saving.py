"""Writing an output file whole or not at all, and never over an input."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterable
from pathlib import Path

from structeq.errors import OutputError


def check_destination(path: Path, inputs: Iterable[Path]) -> None:
    if path.is_dir():
        raise OutputError(f"{path} is a folder", fix="give the name of a file")
    if not path.absolute().parent.is_dir():
        raise OutputError(f"the folder of {path} does not exist", fix="create it first")
    if path.exists() and any(file.exists() and path.samefile(file) for file in inputs):
        raise OutputError(f"{path} is one of the inputs, and will not be overwritten", fix="choose another name")


def check_new_file(path: Path, inputs: Iterable[Path], force: bool) -> None:
    check_destination(path, inputs)
    if (path.is_file() or (path.is_symlink() and not path.exists())) and not force:
        raise OutputError(f"{path} exists", fix="choose another name, or overwrite it with --force")


def write_whole(path: Path, text: str, inputs: Iterable[Path]) -> None:
    check_destination(path, inputs)
    target = path.resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if target.exists() and not target.is_file():  # a pipe or a device cannot be replaced
            target.write_text(text, encoding="utf-8")
        else:
            draft.write_text(text, encoding="utf-8")
            os.replace(draft, target)
    except OSError as error:
        raise OutputError(f"{path} cannot be written: {error.strerror}", fix="choose another place") from error
    finally:
        if draft.exists():
            draft.unlink()
