"""Learning the reference's names for its tensors, by watching its local variables while it is traced."""

from __future__ import annotations

import builtins
import functools
import keyword
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from structeq.ir.graph import Node
from structeq.runtime.source import is_users
from structeq.tracing.symbolic import Symbolic

_OURS = "torch nn F self saved device forward backward training _ module model grads index"
RESERVED = frozenset([*_OURS.split(), *dir(builtins)])


@dataclass
class Labels:
    names: dict[Node, str] = field(default_factory=dict)
    gradients: dict[Node, Node] = field(default_factory=dict)  # each gradient, and what it is the gradient of

    def __contains__(self, node: Node) -> bool:
        return node in self.names or node in self.gradients


@contextmanager
def labels_watched() -> Iterator[Labels]:
    labels, hooked = Labels(), set[Node]()

    def note_gradient(node: Node, gradient: Any) -> None:
        if isinstance(gradient, Symbolic) and (value := _current_node(gradient)):
            labels.gradients.setdefault(value, node)

    def on_line(frame: FrameType, event: str, argument: Any) -> Any:
        for name, value in frame.f_locals.items():
            if isinstance(value, Symbolic) and name.strip("_") and (node := _current_node(value)):
                labels.names.setdefault(node, name)
                if value.requires_grad and node not in hooked:
                    hooked.add(node)
                    hook = value.register_hook(functools.partial(note_gradient, node))  # type: ignore[no-untyped-call]
                    stack.callback(hook.remove)
        return on_line

    with ExitStack() as stack:
        stack.callback(sys.settrace, sys.gettrace())
        sys.settrace(lambda frame, event, argument: on_line if _is_written(frame.f_code.co_filename) else None)
        yield labels


def _is_written(file: str) -> bool:
    """By the user or in a library, unlike the constructor of a named tuple."""
    return is_users(file) and not file.startswith("<")


def _current_node(tensor: Symbolic) -> Node | None:
    window = tensor.window
    return window.node if window.version == window.memory.version else None


def is_plain(name: str) -> bool:
    """Whether Python reads the text as this very name."""
    return name.isidentifier() and not keyword.iskeyword(name) and unicodedata.normalize("NFKC", name) == name


class Identifiers:
    """Hands out identifiers, each once."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = set(taken)
        self._counts: dict[str, int] = {}

    def reserve(self, names: Iterable[str]) -> None:
        self._taken.update(names)

    def fresh(self, wish: str) -> str:
        stem = wish if is_plain(wish) else re.sub(r"\W+|^(?=\d)", "_", wish, flags=re.ASCII).rstrip("_") or "value"
        name = stem = re.sub("^__+", "_", stem)  # inside a class, Python would rename it
        while name in self._taken or keyword.iskeyword(name):
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name
