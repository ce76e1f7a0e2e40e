"""GitHub's workflow commands, which put a report's findings beside the lines of a pull request."""

from __future__ import annotations

import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

_IN_MESSAGES = {"%": "%25", "\r": "%0D", "\n": "%0A"}
_IN_PROPERTIES = _IN_MESSAGES | {":": "%3A", ",": "%2C"}


def annotations_for(details: Mapping[str, Any], production: str) -> Iterator[str]:
    """For the JSON of a comparison, or of an error."""
    if error := details.get("error"):
        yield _command("error", "error", _paragraphs(error["cause"], error["where"], error["fix"]), production)
        return
    verdict, fix = details["verdict"], details["fix"]
    for entry in details["divergences"] if verdict == "different" else ():
        message = _paragraphs(entry["problem"], fix and f"With this edit, the programs are proved:\n{fix['diff']}")
        yield _command("error", verdict, message, production, entry["production"])
    for entry in details["obstacles"]:
        yield _command("error", verdict, _paragraphs(entry["reason"], entry["where"], entry["next_step"]), production)
    for entry in details["numerics"]:
        level = "warning" if details["passed"] else "error"
        yield _command(level, entry["kind"], entry["problem"], production, entry["production"])


@contextmanager
def commands_stopped() -> Iterator[None]:
    """Meanwhile, whatever the user's code or source puts into the log is only text."""
    token = secrets.token_hex(16)
    print(f"::stop-commands::{token}", flush=True)
    try:
        yield
    finally:
        print(f"::{token}::", flush=True)


def _paragraphs(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))


def _command(level: str, title: str, message: str, file: str, place: Mapping[str, Any] | None = None) -> str:
    properties = {"file": place["file"], "line": place["line"]} if place else {"file": file}
    escaped = (f"{name}={str(value).translate(str.maketrans(_IN_PROPERTIES))}" for name, value in properties.items())
    return f"::{level} {','.join(escaped)},title=structeq%3A {title}::{message.translate(str.maketrans(_IN_MESSAGES))}"
