"""Running code that is under `torch.compile` as it is written."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from structeq.runtime import flex
from structeq.runtime.patching import patched

_DYNAMOS_GLOBALS = re.compile(r"__(compiled_fn|resume_at|builtins_dict|import|gen_rand_values)_\w*|\w*_\d+_c\d+")


def is_added_by_dynamo(name: object) -> bool:
    """To the globals of a frame that it compiles."""
    return isinstance(name, str) and bool(_DYNAMOS_GLOBALS.fullmatch(name))


@contextmanager
def eager_compiler(watcher: flex.Watcher = flex.Watcher()) -> Iterator[None]:  # noqa: B008
    """Run code under `torch.compile` as it is written, `torch.cond` as a branch, and `flex_attention` unfused."""

    def cond(pred: Any, true_fn: Any, false_fn: Any, operands: Any = ()) -> Any:
        return (true_fn if pred else false_fn)(*operands)

    with (
        torch.compiler.set_stance("force_eager"),
        patched(torch, cond=cond),
        patched(type(torch.ops.higher_order.cond), __call__=staticmethod(cond)),
        flex.unfused(watcher),
    ):
        yield
