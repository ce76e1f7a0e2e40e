"""Questions of torch's whose answer is False in an ordinary call, and that a user can make True."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from structeq.runtime import private
from structeq.runtime.patching import patched, rebound
from structeq.runtime.source import is_own

QUESTIONS: dict[str, tuple[Any, ...]] = {
    "is_compiling": (torch.compiler, private.dynamo),
    "is_dynamo_compiling": (torch.compiler,),
    "is_exporting": (torch.compiler,),
    "is_inference_mode_enabled": (torch,),
    "are_deterministic_algorithms_enabled": (torch,),
}
"""By name, with the modules that have it."""


@contextmanager
def answered_true(name: str, namespaces: Iterable[dict[str, Any]]) -> Iterator[None]:
    """Answer True to the user's own code, also where one of the namespaces has imported the question by name."""
    originals = [getattr(owner, name) for owner in QUESTIONS[name]]

    def question() -> bool:
        return is_own(sys._getframe(1).f_code.co_filename) or bool(originals[0]())

    with ExitStack() as stack:
        for namespace in namespaces:
            aliases = [key for key, value in namespace.items() if any(value is known for known in originals)]
            stack.enter_context(rebound(namespace, dict.fromkeys(aliases, question)))
        for owner in QUESTIONS[name]:
            stack.enter_context(patched(owner, **{name: question}))
        yield
