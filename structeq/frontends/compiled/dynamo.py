"""The private API of Dynamo and AOTAutograd, behind names of ours. That of Inductor is in `inductor.py`."""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from types import CodeType
from typing import Any

import torch
from torch._C import DispatchKey
from torch._C._dynamo.eval_frame import _FrameAction as FrameAction
from torch._C._dynamo.eval_frame import _FrameExecStrategy as FrameExecStrategy
from torch._C._dynamo.eval_frame import reset_code
from torch._C._dynamo.guards import GlobalStateGuard
from torch._dynamo import convert_frame, eval_frame, guards, trace_rules
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.types import ConvertFrameReturn
from torch._dynamo.utils import CleanupHook
from torch._dynamo.variables import builder
from torch._functorch._aot_autograd import runtime_wrappers
from torch._ops import HigherOrderOperator

from structeq.ir.graph import Meta
from structeq.runtime import private
from structeq.runtime.patching import patched, rebound

Backend = Callable[[torch.fx.GraphModule, list[Any]], Callable[..., Any]]

_NOTHING_TO_COMPILE = ("skipfiles", "no tensor", "no content", "no ops", "no graph", "already started", "namedtuple")


@contextmanager
def hooked(hook_for: Callable[[Any], Any]) -> Iterator[None]:
    """Each call under `torch.compile` hands its frames to `hook_for(callback)`, unless the stance is against it."""
    for_stance, outer = eval_frame._callback_from_stance, eval_frame._stance

    def replacement(callback: Any) -> Any:
        with patched(eval_frame, _stance=outer):
            callback = for_stance(callback)
        return callback and hook_for(callback)

    with (
        patched(eval_frame, _callback_from_stance=replacement),
        patched(runtime_wrappers, _AnalyzeCustomOpInputOutputMode=nullcontext),  # it would keep ops from the recorder
    ):
        yield


def higher_order_ops_opened(applies: Callable[[], bool]) -> AbstractContextManager[None]:
    """Under a dispatch mode, such an op runs the Python that it would run without one, and the mode sees that."""
    dispatch: Callable[..., Any] = HigherOrderOperator.dispatch

    def opened(op: Any, key: Any, /, *args: Any, **kwargs: Any) -> Any:
        kernels = (op.py_kernels.get(own) for own in (DispatchKey.CompositeExplicitAutograd, DispatchKey.CPU))
        kernel = next(filter(None, kernels), None) if key == DispatchKey.Python and applies() else None
        return kernel(*args, **kwargs) if kernel else dispatch(op, key, *args, **kwargs)

    return patched(HigherOrderOperator, dispatch=opened)


def backend_of(callback: Any) -> Any:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return callback


def described(backend: Any) -> tuple[str, bool]:
    """Its name, and whether all of it is torch's own."""
    function = getattr(backend, "compiler_fn", backend)
    name = str(getattr(backend, "compiler_name", getattr(function, "__name__", type(function).__name__)))
    if type(backend) is torch._TorchCompileInductorWrapper:
        settings = sys.modules.get("torch._inductor.config")
        keys = vars(settings)["_config"] if settings else ()
        passes = [getattr(settings, key) for key in keys if re.fullmatch(r"\w*custom\w*_pass", key)]
        has_own_passes = any(passes) or any(map(callable, backend.config.values()))
        return f"{name} with passes of its own" if has_own_passes else name, not has_own_passes
    is_torchs = getattr(function, "__module__", "").startswith("torch.") and name in torch.compiler.list_backends(())
    return name, is_torchs and function is torch._dynamo.lookup_backend(name)


def is_torchs_own(code: CodeType) -> bool:
    return bool(trace_rules.check(code))


def skip_with_its_calls(for_good: bool) -> Any:
    return ConvertFrameReturn(FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP), apply_to_code=for_good)


def guards_hold(guarded: Any, frame: Any) -> bool:
    return bool(guarded.guard_manager.check(frame.f_locals))


def for_this_call(guarded: Any) -> Any:
    """Dynamo would try the guards with capture's patches in place. These never hold, so it asks again."""
    never = guards.GuardManagerWrapper()
    never.root.add_lambda_guard(lambda variables: False, ["False"], None)
    strategy = FrameExecStrategy(FrameAction.DEFAULT, FrameAction.DEFAULT)
    return ConvertFrameReturn(strategy, guarded_code=dataclasses.replace(guarded, guard_manager=never))


def forget(codes: Iterable[CodeType]) -> None:
    for code in codes:
        reset_code(code)


def reason_for_giving_up(outcome: Any) -> str | None:
    """None for a frame in which there is nothing to compile."""
    reason = str(getattr(outcome, "skip_reason", None) or "it gives no reason").strip().partition("\n")[0]
    if any(words in reason.lower() for words in _NOTHING_TO_COMPILE):
        return None
    return "it meets something that it can neither trace nor resume after" if "suppressed" in reason else reason


def cause_of(error: BaseException) -> BaseException:
    """Dynamo and Inductor each wrap what a backend raises."""
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return error


def in_words(error: BaseException) -> str:
    cause = cause_of(error)
    return f"{type(cause).__name__}: {next(iter(str(cause).strip().splitlines()), '')}"


@contextmanager
def taking_as_plain(kind: type[torch.Tensor]) -> Iterator[None]:
    """Compile for a subclass what would be compiled for `Tensor`."""
    subclass_of, process = builder.infer_subclass_type, runtime_wrappers.AOTDispatchAutograd.process_runtime_tangent

    def process_tangent(tangent: Any, meta: Any, *args: Any, **kwargs: Any) -> Any:
        if type(tangent) is not kind:
            return process(tangent, meta, *args, **kwargs)
        tangent = runtime_wrappers.coerce_to_expected_memory_format(tangent, meta.memory_format)
        return tangent, [tangent]

    with (
        rebound(builder.VariableBuilder._type_dispatch(), {kind: builder.VariableBuilder.wrap_tensor}),
        patched(builder, infer_subclass_type=lambda value: None if type(value) is kind else subclass_of(value)),
        patched(runtime_wrappers.AOTDispatchAutograd, process_runtime_tangent=staticmethod(process_tangent)),
    ):
        yield


@contextmanager
def backends_through(call: Callable[[Backend, torch.fx.GraphModule, list[Any]], Callable[..., Any]]) -> Iterator[None]:
    """No error is suppressed, nothing comes from a cache, and a backward is compiled with its forward."""
    original = OutputGraph._call_user_compiler

    def call_backend(output: Any, graph: torch.fx.GraphModule, examples: list[Any]) -> Any:
        backend = output.compiler_fn
        with patched(output, compiler_fn=lambda graph, examples: call(backend, graph, examples)):
            return original(output, graph, examples)

    with ExitStack() as stack:
        stack.enter_context(patched(OutputGraph, _call_user_compiler=call_backend))
        stack.enter_context(  # its own cache holds only what `for_this_call` has put there
            patched(
                convert_frame,
                _get_cache_entries_for_region=lambda *key: [],
                _get_total_cache_entry_count=lambda code: 0,
            )
        )
        stack.enter_context(patched(CleanupHook, create=staticmethod(_add_a_global)))
        stack.enter_context(torch._dynamo.config.patch(suppress_errors=False, automatic_dynamic_local_pgo=False))
        stack.enter_context(
            torch._functorch.config.patch(force_non_lazy_backward_lowering=True, enable_autograd_cache=False)
        )
        yield


def _add_a_global(namespace: dict[str, Any], name: str, value: Any) -> Callable[[], None]:
    """Dynamo would delete it once the code is freed, by when it is long gone."""
    namespace[name] = value
    return lambda: None


class Request:
    """All that decides what a backend makes of a graph. One with symbolic sizes or constants serves no other."""

    def __init__(self, backend: Backend, graph: torch.fx.GraphModule, examples: list[Any]) -> None:
        modules = [module for module in graph.modules() if isinstance(module, torch.fx.GraphModule)]
        nodes = [node for module in modules for node in module.graph.nodes]
        is_closed = len(modules) == len(list(graph.modules())) == 1 + sum(node.op == "get_attr" for node in nodes)
        self._state, self._contents = GlobalStateGuard(), None
        if is_closed and all(isinstance(example, torch.Tensor) for example in examples):
            storages = list(map(private.storage_identity, examples))
            self._contents = (
                backend_of(backend),
                [(node.op, node.target, node.name, repr(node.args), repr(node.kwargs)) for node in nodes],
                [(Meta.of(t), t.requires_grad, t.is_leaf, isinstance(t, torch.nn.Parameter)) for t in examples],
                [hasattr(example, "__tensor_flatten__") and id(example) for example in examples],
                list(map(storages.index, storages)),
            )

    def also_serves(self, later: Request) -> bool:
        return self._contents is not None and self._contents == later._contents and bool(self._state.check())
