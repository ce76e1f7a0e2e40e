"""What production's code could do in other surroundings, and did not do here."""

from __future__ import annotations

import sys
import types
from collections.abc import Iterator
from typing import Any

import torch

from structeq.gpu.helion.calls import is_a_helion_kernel
from structeq.gpu.jitted import kernel_in
from structeq.ir.assumptions import Assumption, Topic
from structeq.runtime.bytecode import names_in
from structeq.runtime.source import Frame, definition_of, is_own
from structeq.runtime.statements import catches, statement_at, statements_in
from structeq.tracing import Trace
from structeq.tracing.code import Code, Function

_ABOUT_A_TENSORS_DEVICE = frozenset({"is_cuda", "is_cpu"})
_ABOUT_THE_DEVICE = _ABOUT_A_TENSORS_DEVICE | {"is_available", "current_accelerator", "get_device"}
_UNFOLLOWED = frozenset(
    {
        *("environ", "getenv", "find_spec", "__version__", "platform", "has_triton"),
        *(name for name in dir(torch) if name.startswith(("is_autocast", "get_autocast"))),
        *("mps", "xpu", "hip", "xla", "npu", "hpu", "is_mps", "is_xpu", "get_device", "get_float32_matmul_precision"),
        *("is_tracing", "is_scripting", "is_in_onnx_export", "is_current_stream_capturing", "is_inference"),
        *("time", "time_ns", "perf_counter", "monotonic", "now", "urandom", "getpid"),
        *("is_initialized", "storage_offset", "has_torch_function", "is_fake", "get_num_threads"),
    }
)
_BUILDERS = frozenset({"load_inline", "cpp_extension"})


def unfollowed(code: Code, is_sharded: bool) -> Iterator[Assumption]:
    """The answers that production got, where a user could get others."""
    questions = _UNFOLLOWED - {"is_initialized"} if is_sharded else _UNFOLLOWED
    texts = [f"`{name}` at {frame} answers as it did here" for name, frame in code.own_questions(questions).items()]
    asking = (function for function in code.own if "device" in function.code.co_names)
    texts += [f"`device.index` at {frame} is 0" for function in asking for _, frame in function.mentions(["index"])]
    texts += [f"the `try` at {frame} catches what it caught here, and nothing else" for frame in _guards(code)]
    packages = {str(function.namespace.get("__name__")).partition(".")[0] for function in code.of_libraries}
    texts += [f"{package} keeps no state in its globals that changes a later call" for package in sorted(packages)]
    return (Assumption(Topic.SURROUNDINGS, text) for text in texts)


def _guards(code: Code) -> Iterator[Frame]:
    for function in code.own:
        if not function.code.co_exceptiontable:
            continue
        lines = {line for _, _, line in function.code.co_lines()}
        for statement in statements_in(function.file):
            is_here = statement.frame.line in lines and statement.frame.function == function.code.co_name
            if is_here and catches(statement):
                yield statement.frame


def asks_for_its_device(code: Code) -> bool:
    """Whether the user's own code may do something else on another device."""
    return any(_tests_a_device(function, _ABOUT_THE_DEVICE) for function in code.own)


def libraries_that_ask_for_the_device(code: Code) -> list[Function]:
    return [function for function in code.of_libraries if _tests_a_device(function, _ABOUT_A_TENSORS_DEVICE)]


def _tests_a_device(function: Function, questions: frozenset[str]) -> bool:
    names, constants = set(function.code.co_names), function.words - set(function.code.co_names)
    return not names.isdisjoint(questions) or ("device" in names and not constants.isdisjoint({"cuda", "cpu"}))


def never_ran(code: Code, trace: Trace) -> Iterator[Assumption]:
    """The kernels and extensions of production's own files on which the proof says nothing."""
    frames = {frame for call in trace.every_call for node in call.history.nodes for frame in node.site.stack}
    named = {
        name: value
        for function in code.own
        for name, value in function.namespace.items()
        if name in function.code.co_names
    }
    kernels = {kernel for value in named.values() if (kernel := kernel_in(value)) is not None}
    kernels |= set(filter(is_a_helion_kernel, named.values()))
    used = _with_helpers({*trace.kernels.launched, *(kernel for kernel in kernels if _has_a_line_in(kernel, frames))})
    for kernel in sorted(kernels - used, key=lambda kernel: kernel.fn.__code__.co_firstlineno):
        yield Assumption(Topic.UNREAD, f"the kernel {kernel.__name__} at {definition_of(kernel.fn)} never runs")
    running = {word.lstrip(".") for frame in frames if (line := statement_at(frame)) for word in line.names()}
    extensions = [name for name, value in named.items() if _is_an_extension(value)]
    for name in (name for name in extensions if name not in running):
        yield Assumption(Topic.UNREAD, f"the extension {name} never runs")
    if not extensions and (builders := code.own_questions(_BUILDERS)) and not trace.references:
        yield Assumption(Topic.UNREAD, f"the extension that {max(builders.values())} builds never runs")


def _has_a_line_in(kernel: Any, frames: set[Frame]) -> bool:
    """As one has that another kernel takes as an argument."""
    code = kernel.fn.__code__
    return any(Frame(code.co_filename, line or 0, code.co_name) in frames for _, _, line in code.co_lines())


def _with_helpers(kernels: set[Any]) -> set[Any]:
    pending = list(kernels)
    for kernel in pending:
        names = names_in(kernel.fn.__code__)
        helpers = (kernel_in(kernel.fn.__globals__.get(name)) for name in names)
        pending += [helper for helper in dict.fromkeys(helpers) if helper is not None and helper not in pending]
    return set(pending)


def _is_an_extension(value: object) -> bool:
    """A compiled module of the user's own, or a function of one."""
    if isinstance(value, types.BuiltinFunctionType):
        value = sys.modules.get(value.__module__ or "")
    file = vars(value).get("__file__") if isinstance(value, types.ModuleType) else None
    return isinstance(file, str) and file.endswith((".so", ".pyd")) and is_own(file)
