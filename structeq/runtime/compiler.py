"""Running code that is under `torch.compile` as it is written, and noting which backend it asked for."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._dynamo import eval_frame

from structeq.runtime import flex
from structeq.runtime.patching import patched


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


@contextmanager
def compiled_calls_noted(note: Callable[[str, bool], None]) -> Iterator[None]:
    """Give `note` the backend's name, and whether all of it is torch's own, at each call under `torch.compile`."""
    for_stance = eval_frame._callback_from_stance

    def noting(callback: Any) -> Any:
        if callback and not flex.is_its_own_call():
            note(*_backend_of(callback))
        return for_stance(callback)

    with patched(eval_frame, _callback_from_stance=noting):
        yield


def _backend_of(callback: Any) -> tuple[str, bool]:
    backend = callback
    while hasattr(backend, "_torchdynamo_orig_backend"):
        backend = backend._torchdynamo_orig_backend
    function = getattr(backend, "compiler_fn", backend)
    name = str(getattr(backend, "compiler_name", getattr(function, "__name__", type(function).__name__)))
    if type(backend) is torch._TorchCompileInductorWrapper:
        settings = (
            vars(sys.modules["torch._inductor.config"])["_config"] if "torch._inductor.config" in sys.modules else {}
        )
        passes = [getattr(torch._inductor.config, key) for key in settings if re.fullmatch(r"\w*custom\w*_pass", key)]
        has_own_passes = any(passes) or any(map(callable, backend.config.values()))
        return f"{name} with passes of its own" if has_own_passes else name, not has_own_passes
    is_torchs = getattr(function, "__module__", "").startswith("torch.") and name in torch.compiler.list_backends(())
    return name, is_torchs and function is torch._dynamo.lookup_backend(name)
