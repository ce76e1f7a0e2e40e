"""A page of labelled text. Everything is appended as plain text, so nothing of the user's is read as markup."""

from __future__ import annotations

import linecache
import re
import textwrap
from collections.abc import Sequence

from rich.text import Text

from structeq.runtime.source import Site

_WIDTH = 110
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def listed(names: Sequence[str], most: int = 6) -> str:
    """Names, with those of repeated layers as one pattern."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"(?<=\.)\d+(?=\.)", "*", name), []).append(name)
    shown = [members[0] if len(members) == 1 else f"{pattern} ({len(members)})" for pattern, members in groups.items()]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")


def plural(noun: str, count: int) -> str:
    return noun if count == 1 else f"{noun}s"


def printable(text: str) -> str:
    """Without the control characters that a terminal would obey."""
    return _CONTROL.sub("?", text)


class Page:
    def __init__(self) -> None:
        self.text = Text()

    def add(self, words: str, style: str = "", end: str = "\n") -> None:
        self.text.append(printable(words), style)
        self.text.append(end)

    def field(self, label: str, words: str, style: str = "") -> None:
        self.add(f"{label:>12}  ", "cyan", end="")
        lines = [
            wrapped
            for line in words.splitlines()
            for wrapped in (
                [line]
                if line.startswith(" ")
                else textwrap.wrap(line, _WIDTH - 14, break_long_words=False, break_on_hyphens=False) or [""]
            )
        ]
        self.add(("\n" + " " * 14).join(lines), style)

    def excerpt(self, label: str, site: Site | None) -> None:
        frame = site.frame if site else None
        if site is None or frame is None:
            return
        stage = {"setup": "set-up", "convert": "conversion"}.get(site.phase, f"{site.phase} pass")
        context = [f"in {frame.function}", site.module, "autograd's backward of this line" if site.derived else stage]
        if site.fused:
            context.append(f"through the reference for {site.fused}")
        self.field(label, f"{frame}  ({', '.join(dict.fromkeys(filter(None, context)))})")
        lines = {n: linecache.getline(frame.file, n).rstrip() for n in (frame.line - 1, frame.line, frame.line + 1)}
        numbers = [number for number, line in lines.items() if line.strip()]
        indent = min((len(lines[n]) - len(lines[n].lstrip()) for n in numbers), default=0)
        for number in numbers:
            is_blamed = number == frame.line
            self.add(f"{'>' if is_blamed else '':>13}{number:>5} | ", "bold" if is_blamed else "dim", end="")
            self.add(lines[number][indent:], "bold" if is_blamed else "dim")
            if is_blamed and (parts := site.parts) and parts[1] != lines[number].strip():
                padding = re.sub(r"\S", " ", parts[0][indent:])
                self.add(f"{'|':>20} {padding}{'^' * len(parts[1])}", "bold red")
        if site.node:
            self.add(f"{'':14}as the node {site.node}")
        for caller in site.stack[site.stack.index(frame) + 1 :][:4]:
            self.add(f"{'':14}called from {caller}, in {caller.function}", "dim")
