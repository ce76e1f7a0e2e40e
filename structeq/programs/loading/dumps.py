"""An `output_code.py` that Inductor has written, as a program or as a module that one imports."""

from __future__ import annotations

import ast
import linecache
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

from structeq.errors import LoadError

_EXAMPLE = re.compile(r"^ +(\w+) = rand_strided\((\(.*?\)), \(.*?\), device=.*, dtype=torch\.(\w+)\)$", re.MULTILINE)


@contextmanager
def run_as_inductors(module: ModuleType) -> Iterator[None]:
    """Around the import of any module. One of Inductor's gets a `forward` that takes the tensors in any order."""
    file = vars(module).get("__file__") or ""
    source = "".join(linecache.getlines(file))
    if "\nasync_compile = AsyncCompile()\n" not in source:
        yield
        return
    if "async_compile.cpp" in source:
        raise LoadError(f"{file} holds C++ kernels, which structeq cannot read", fix="dump the code for a CUDA device")
    from structeq.gpu import output_code  # it needs Triton

    with output_code.loading(dump=file):
        yield
    examples = {
        name: (ast.literal_eval(shape), getattr(torch, dtype)) for name, shape, dtype in _EXAMPLE.findall(source)
    }
    vars(module).setdefault("forward", _forward_for(module.call, examples))


def _forward_for(call: Callable[[list[Any]], Any], examples: dict[str, Any]) -> Callable[..., Any]:
    def forward(*tensors: torch.Tensor) -> Any:
        given = {(tuple(tensor.shape), tensor.dtype): tensor for tensor in tensors}
        if len(given) != len(tensors) or sorted(given, key=str) != sorted(examples.values(), key=str):
            wanted = ", ".join(f"{name} {str(dtype)[6:]}{list(shape)}" for name, (shape, dtype) in examples.items())
            raise LoadError(
                f"shapes and dtypes do not tell which of the reference's arguments are {wanted}",
                fix="import `call` into a production file, and give it those in a list",
            )
        results = call([given[example] for example in examples.values()])
        return results[0] if len(results) == 1 else results

    return forward
