"""The file that Inductor generates, run as it is written. Its helpers for memory and for launching are replaced."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from types import ModuleType
from typing import Any

import torch
import triton
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner, GridExpr

from structeq.errors import NotReplayable
from structeq.gpu.answers import CUDA, is_pretended
from structeq.ir.graph import Meta
from structeq.runtime import generated, private
from structeq.runtime.moving import CPU
from structeq.runtime.patching import patched
from structeq.runtime.source import Frame, note_origins, users_frame


class Kernel:
    """Inductor's autotuner as Triton's: the same configurations and grids."""

    def __init__(self, tuner: Any) -> None:
        self._meta = tuner.inductor_meta
        configurations = [
            triton.Config(dict(own.kwargs), num_warps=own.num_warps, num_stages=own.num_stages) for own in tuner.configs
        ]
        self._tuner = triton.autotune(configurations, key=[])(tuner.fn)
        self._tuner.times_on_copies = True
        self._blocks = list(configurations[0].kwargs)
        self._parameters = [name for name in tuner.fn.arg_names if name not in self._blocks]
        self._constants = tuner.triton_meta["constants"]
        self._declared = [parameter.name for parameter in tuner.fn.params if parameter.is_constexpr]

    def run(self, *args: Any, stream: Any = None) -> None:
        passed = [name for name in self._parameters if name not in self._declared]
        given = self._constants | dict(zip([*passed, *self._meta.get("extra_launcher_args", ())], args, strict=True))

        def grid(chosen: dict[str, Any]) -> tuple[int, int, int]:
            blocks = {name: chosen[name] for name in self._blocks}
            return GridExpr.from_meta(self._meta, blocks).eval_slow(given | blocks)

        self._tuner[grid](**{name: given[name] for name in self._parameters})


def _kernel(name: str, source: str, dump: str | None) -> Kernel:
    """Triton reads a kernel from a file of its own. The lines of a dump are the ones to report."""
    key, path = PyCodeCache.write(source)
    generated.note_callers(path, {})
    if dump and (start := users_frame()):
        note_origins(path, [Frame(dump, start.line + n, name) for n in range(source.count("\n") + 1)])
    return Kernel(getattr(_executed(key, path, source), name))


def _executed(key: str, path: str, source: str) -> ModuleType:
    module = ModuleType(f"inductor_{key}")
    vars(module).update(__file__=path, key=key)
    exec(compile(source, path, "exec"), vars(module))
    return module


@contextmanager
def loading(dump: str | None = None) -> Iterator[None]:
    """`dump` is the path of a file that the user has given."""

    def define(compiler: Any, name: str, source: str, device_str: str = "cuda") -> Kernel:
        return _kernel(name, source, dump)

    def finish(compiler: Any, scope: dict[str, Any]) -> None:
        """Newer releases define their kernels in the file itself, and not in strings."""
        tuners = {name: value for name, value in scope.items() if isinstance(value, CachingAutotuner)}
        scope.update(_HELPERS | {name: Kernel(tuner) for name, tuner in tuners.items()})

    if dump:
        generated.note_callers(dump, {})
    with (
        patched(AsyncCompile, triton=define, wait=finish),
        patched(triton_helpers, set_driver_to_gpu=lambda: None),
        private.raw_stream_answered(0),
    ):
        yield


def loaded(source: str, constants: Mapping[str, Any], graph: torch.fx.GraphModule) -> ModuleType:
    """It is written to Inductor's cache folder, where a report's lines can be read afterwards."""
    with loading():
        module = _executed(*PyCodeCache.write(source), source)
    vars(module).update(constants)
    generated.note_callers(str(module.__file__), _callers_in(source, graph))
    return module


def _callers_in(source: str, graph: torch.fx.GraphModule) -> dict[int, tuple[Frame, ...]]:
    """A comment before each launch names the nodes of Dynamo's graph that it computes."""
    stacks = {
        origin.name: generated.stack_of(node)
        for node in graph.graph.nodes
        for origin in _with_ancestors(node.meta.get("from_node", ()))
    }
    callers, latest = {}, tuple[Frame, ...]()
    for number, line in enumerate(source.splitlines(), start=1):
        if named := re.search(r"Source Nodes: \[(.*?)\]", line):
            latest = next(filter(None, map(stacks.get, reversed(named[1].split(", ")))), ())
        callers[number] = latest
    return callers


def _with_ancestors(origins: Iterable[Any]) -> Iterator[Any]:
    for origin in origins:
        yield origin
        yield from _with_ancestors(origin.from_node)


def run(call: Callable[[list[Any]], Any], arguments: list[Any]) -> Any:
    with patched(torch.cuda, _DeviceGuard=lambda index: nullcontext(), set_device=lambda index: None):
        return call(arguments)


def _empty(size: tuple[int, ...], stride: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=CUDA if is_pretended() else CPU)


def _reinterpreted(tensor: torch.Tensor, size: Any, stride: Any, offset: int = 0) -> torch.Tensor:
    return tensor.detach().as_strided(size, stride, tensor.storage_offset() + offset if offset else None)


def _lay_out(tensor: torch.Tensor, size: tuple[int, ...], stride: tuple[int, ...], op: str = "") -> None:
    """Inductor asserts the strides that an op gives on a GPU. The CPU's kernel may give others."""
    own, wanted = Meta.of(tensor), Meta.of(tensor)._replace(shape=tuple(size), strides=tuple(stride))
    differs = any(length > 1 and a != b for length, a, b in zip(size, own.strides, stride))
    if own.shape == wanted.shape and not (differs and own.numel):
        return
    if not op.startswith("torch.ops.") or own.shape != wanted.shape or not own.span == wanted.span == own.numel:
        frame = users_frame()
        raise NotReplayable(
            f"Inductor's code expects {wanted} with the strides {stride}, and here gets {own} with {own.strides}",
            where=frame.excerpt() if frame else None,
            fix="check the stage before, with --compiled-stage graph",
        )
    values = tensor.clone()
    tensor.as_strided_(size, stride).copy_(values)


_HELPERS: dict[str, Any] = {
    "empty_strided_cuda": _empty,
    "empty_strided_cpu": _empty,
    "reinterpret_tensor": _reinterpreted,
    "assert_size_stride": _lay_out,
    "assert_alignment": lambda *args: None,
    "copy_if_misaligned": lambda tensor: tensor,
    "device": lambda *args, **kwargs: CPU,
}
