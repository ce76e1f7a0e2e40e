"""What a worker tells its supervisor, through files, which need no inherited handle and outlive a crash."""

from __future__ import annotations

import enum
import os
import pickle
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from structeq.runtime.source import Frame, Site, is_users

_LENGTH = struct.Struct("<Q")
_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)


class Kind(enum.Enum):
    READY = "the job begins, and this is the resident memory so far"
    UNFIT = "this process was forked, and cannot use the accelerator"
    STAGE = "a stage, and the share of it that is done"
    PRINTED = "a stream's name, and text"
    WARNED = "a warning"
    INTERIM = "an answer that stands, unless a later one comes"
    UNHURRIED = "the timeout is met"
    ANSWER = "what the job returned"
    ERROR = "what it raised"


class Channel:
    def __init__(self, folder: Path) -> None:
        self._messages, self.stacks, self.request = folder / "messages", folder / "stacks", folder / "request"
        self._position = 0

    def send(self, kind: Kind, content: Any = None) -> None:
        """In one write, which no signal, thread or child can split."""
        data = pickle.dumps((kind, content))
        with open(self._messages, "ab", buffering=0) as file:
            file.write(_LENGTH.pack(len(data)) + data)

    def received(self) -> Iterator[tuple[Kind, Any]]:
        """The whole messages that have come since the last call."""
        with open(self._messages, "a+b") as file:
            end = file.seek(0, os.SEEK_END)
            file.seek(self._position)
            while self._position + _LENGTH.size <= end:
                (length,) = _LENGTH.unpack(file.read(_LENGTH.size))
                if self._position + _LENGTH.size + length > end:
                    return
                self._position += _LENGTH.size + length
                yield pickle.loads(file.read(length))

    def users_line(self) -> str | None:
        """From what `faulthandler` wrote. It lists the main thread last, and the one that failed is `Current`."""
        text = self.stacks.read_text(errors="replace") if self.stacks.exists() else ""
        stacks = text.split("\n\n")
        for stack in [*(stack for stack in stacks if "Current thread" in stack), *reversed(stacks)]:
            frames = [Frame(_unescaped(file), int(line), name) for file, line, name in _FRAME.findall(stack)]
            if frame := Site(tuple(frame for frame in _below_the_job(frames) if is_users(frame.file))).frame:
                return frame.excerpt()
        return None


def _below_the_job(frames: list[Frame]) -> Iterator[Frame]:
    for frame in frames:
        if os.path.dirname(frame.file) == os.path.dirname(__file__) and frame.function == "serve":
            return
        yield frame


def _unescaped(file: str) -> str:
    return file if os.path.exists(file) or os.name == "nt" else file.encode().decode("unicode_escape", "replace")
