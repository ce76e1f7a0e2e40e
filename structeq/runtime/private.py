"""torch's private API, behind names of ours. It is imported by name, so that a release that lacks some says so at once.

That of `torch.compile` is in `frontends/compiled/`, `gpu/output_code.py`, `compiler.py` and `flex.py`, that of
`torch.backends` in `backend_settings.py`, and that of `torch.distributed` in `programs/ranks.py`.
"""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import FunctionType
from typing import Any, Literal, Self, TypeAlias

import torch
import torch._dynamo  # at import it takes stock of torch, so it must not be imported later, while things are patched
from torch._C import (
    DisableTorchFunction,
    DispatchKey,
    DispatchKeySet,
    FunctionSchema,
    TensorBase,
    _autograd,
    _construct_storage_from_data_pointer,
    _current_autograd_node,
    _current_graph_task_id,
    _DisableAutocast,
    _disabled_torch_function_impl,
    _dispatch_get_all_op_names,
    _dispatch_has_kernel,
    _dispatch_has_kernel_for_dispatch_key,
    _ExcludeDispatchKeyGuard,
    _IncludeDispatchKeyGuard,
    _PreserveDispatchKeyGuard,
    _set_meta_in_tls_dispatch_include,
    _set_throw_on_mutable_data_ptr,
)
from torch._library import triton as library_triton
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses import fake_tensor
from torch.autograd.grad_mode import _unsafe_preserve_version_counter
from torch.cuda import _lazy_call
from torch.utils import _device, _mode_utils, _python_dispatch, _pytree, _triton

from structeq.runtime.patching import patched

Op: TypeAlias = OpOverload
Schema: TypeAlias = FunctionSchema
dynamo = torch._dynamo
tree_flatten = _pytree.tree_flatten
tree_leaves = _pytree.tree_leaves
tree_map = _pytree.tree_map
no_torch_function: Any = _disabled_torch_function_impl
NEEDS_DATA = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
NO_SHAPE_RULE = fake_tensor.UnsupportedOperatorException
triton_questions = _triton
QUESTIONS_ABOUT_TMA = (
    *("has_triton_tma", "has_triton_tma_device"),
    *("has_triton_tensor_descriptor_host_tma", "has_triton_stable_tma_api"),
)


class DispatchMode(_python_dispatch.TorchDispatchMode):
    """A dispatch mode without Dynamo's wrapper: programs run under `force_eager`, which makes it pure overhead."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    def __enter__(self) -> Self:
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


@contextmanager
def outside_modes() -> Iterator[None]:
    """Run real kernels on real tensors, whatever modes are active."""
    with (
        _python_dispatch._disable_current_modes(),
        DisableTorchFunction(),
        _DisableAutocast(),
        _PreserveDispatchKeyGuard(),
    ):
        _set_meta_in_tls_dispatch_include(False)  # as it is inside an op on fake tensors, which may import a module
        yield


@contextmanager
def outside_all_modes() -> Iterator[None]:
    """As if none had been entered. Autocast and the grad mode stay."""
    with ExitStack() as stack:
        stack.enter_context(_python_dispatch._disable_current_modes())
        for _ in torch.overrides._get_current_function_mode_stack():
            stack.enter_context(torch.overrides._pop_mode_temporarily())
        yield


def without_function_modes() -> AbstractContextManager[None]:
    """Ops are still recorded, but the pretended GPU does not take them for the user's."""
    return DisableTorchFunction()


def set_layout(tensor: torch.Tensor, shape: Sequence[int], strides: Sequence[int], offset: int, span: int) -> None:
    """Change a wrapper tensor's own sizes and strides."""
    storage = _construct_storage_from_data_pointer(0, _CPU, span * tensor.element_size())
    with _mode_utils.no_dispatch(), torch.no_grad():
        tensor.set_(storage, offset, shape, strides)
    _set_throw_on_mutable_data_ptr(tensor)


@contextmanager
def cuda_autocast_kernels(make: Callable[[Op], Callable[..., Any]]) -> Iterator[None]:
    """Let `autocast("cuda")` reach CPU tensors, and replace the kernel of each op that has a policy under it."""
    key, has_kernel = DispatchKey.AutocastCUDA, _dispatch_has_kernel_for_dispatch_key
    names = [name for name in _dispatch_get_all_op_names() if name.startswith("aten::") and has_kernel(name, key)]
    with torch.library._scoped_library("aten", "IMPL") as library, _IncludeDispatchKeyGuard(key):
        with warnings.catch_warnings(action="ignore"):
            for name in names:
                packet, _, overload = name.removeprefix("aten::").partition(".")
                op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                library.impl(op, make(op), "AutocastCUDA", allow_override=True)
        yield


def lazy_cuda_calls_through(wrap: Callable[[Any], Any]) -> AbstractContextManager[None]:
    """Such calls wait until CUDA starts, which it never does here. Megatron sets the generator's state in one."""
    return patched(torch.cuda, _lazy_call=wrap(_lazy_call))


def without_cuda_autocast() -> AbstractContextManager[None]:
    return _ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastCUDA))


def redispatch(function: Any, types: Any, args: Any, kwargs: Any) -> Any:
    """Call a Python function of torch's with the function modes still on inside it."""
    if hasattr(torch.overrides, "redispatch_function"):  # from torch 2.13
        return torch.overrides.redispatch_function(function, types, args, kwargs)
    checks = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda tensors: False)
    unchecked = FunctionType(function.__code__, function.__globals__ | checks, None, function.__defaults__)
    unchecked.__kwdefaults__ = function.__kwdefaults__
    return unchecked(*args, **kwargs)


def active_modes() -> list[Any]:
    return list(_python_dispatch._get_current_dispatch_mode_stack())


def schema(op: Op) -> Schema:
    return op._schema


def is_composite(op: Op) -> bool:
    """Whether the op is defined by other ops and has no CPU kernel of its own."""
    name = op.name()
    if not _dispatch_has_kernel(name):
        return False
    has_kernel = _dispatch_has_kernel_for_dispatch_key
    return has_kernel(name, DispatchKey.CompositeImplicitAutograd) and not has_kernel(name, DispatchKey.CPU)


def run_composite(op: Op, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def overloads_of(target: object) -> list[Op]:
    """The overloads that a packet, an overload or a `custom_op` stands for. Empty for anything else."""
    if isinstance(target, CustomOpDef):
        return [target._opoverload]
    if isinstance(target, OpOverloadPacket):
        return [getattr(target, name) for name in target.overloads()]
    return [target] if isinstance(target, OpOverload) else []


def implementation_of(op: Op) -> object:
    """An object that changes when a library op is defined again under the same name."""
    return OPDEFS.get(op.name(), op)


def python_kernel(op: Op, key: Literal["CUDA"] | None) -> Callable[..., Any] | None:
    """A library op's kernel for that device alone, or for all devices, if it is written in Python."""
    name = op.name()
    if name in OPDEFS:
        return OPDEFS[name]._backend_fns.get(key and key.lower())  # type: ignore[no-any-return]
    if key is None or f"{name.replace('::', '/')}/{key}" not in torch.library._impls:
        return None
    return functools.partial(torch.library.get_kernel(op, key).call_boxed, DispatchKeySet(DispatchKey.CUDA))


def is_dispatched_otherwise_on_cuda(op: Op) -> bool:
    """Whether a library's op takes another way there before any dispatch mode sees it."""
    if op.namespace in ("aten", "prims"):
        return False
    name = op.name()
    if torch.is_autocast_enabled("cuda") and has_kernel(name, "AutocastCUDA"):
        return True
    return has_kernel(name, "AutogradCUDA") or (
        has_kernel(name, "CUDA") and has_kernel(name, "CompositeImplicitAutograd")
    )


def is_a_custom_op(op: Op) -> bool:
    return op.name() in OPDEFS


def is_a_triton_op(op: Op) -> bool:
    return op.name() in library_triton.triton_ops_to_kernels


def body_of(op: Op) -> Callable[..., Any] | None:
    """The function that `custom_op` was given."""
    return OPDEFS[op.name()]._init_fn if is_a_custom_op(op) else None


def triton_calls_unwrapped() -> AbstractContextManager[None]:
    """`wrap_triton(kernel)` is the kernel itself."""
    return library_triton.set_wrap_triton_enabled(False)


def raw_stream_answered(stream: int) -> AbstractContextManager[None]:
    return patched(torch._C, _cuda_getCurrentRawStream=lambda device: stream)


@contextmanager
def compilers_stock_kept() -> Iterator[None]:
    """Dynamo takes stock of torch when it first compiles, and when a process group starts. Torch must be unpatched."""
    rules = torch._dynamo.trace_rules
    rules.get_torch_obj_rule_map()
    torch._dynamo.variables.torch.get_overridable_functions()
    torch._dynamo.variables.TorchInGraphFunctionVariable._get_handlers()
    with ExitStack() as later, patched(rules, clear_lru_cache=functools.partial(later.callback, rules.clear_lru_cache)):
        yield


def aten_implementation(prim: Any) -> Callable[..., Any]:
    implementation: Callable[..., Any] = prim.impl_aten
    return implementation


def torch_decomposition(op: Op) -> Callable[..., Any] | None:
    from torch._decomp import decomposition_table

    return decomposition_table.get(op)


def wrapper_tensor(
    cls: type[torch.Tensor], shape: Sequence[int], strides: Sequence[int], offset: int, dtype: torch.dtype
) -> Any:
    """A CPU tensor with sizes and strides but no memory. Asking for its address raises."""
    tensor = torch.Tensor._make_wrapper_subclass(
        cls, shape, strides=strides, storage_offset=offset, dtype=dtype, device=_CPU
    )
    _set_throw_on_mutable_data_ptr(tensor)
    return tensor


_CPU = torch.device("cpu")


def set_data(tensor: torch.Tensor, source: torch.Tensor) -> None:
    """`tensor.data = source`, past any override."""
    TensorBase.data.__set__(tensor, source)  # type: ignore[attr-defined]


def hooks_of(tensor: torch.Tensor) -> dict[int, Callable[..., Any]]:
    """Those of `register_hook` and `register_post_accumulate_grad_hook`, by the ids of their handles."""
    return {key: hook for table in _hook_tables(tensor) for key, hook in table.items()}


def keep_only_hooks(tensor: torch.Tensor, kept: set[int]) -> None:
    for table in _hook_tables(tensor):
        for key in table.keys() - kept:
            del table[key]


def _hook_tables(tensor: torch.Tensor) -> list[dict[int, Any]]:
    with DisableTorchFunction():
        return [table for table in (tensor._backward_hooks, tensor._post_accumulate_grad_hooks) if table]


def storage_identity(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def versions_preserved(tensors: Iterable[torch.Tensor]) -> AbstractContextManager[None]:
    return _unsafe_preserve_version_counter(tuple(tensors))


@functools.cache
def fake_mode() -> AbstractContextManager[Any]:
    fake_tensor.log.disabled = True  # it prints a traceback before it raises
    mode = fake_tensor.FakeTensorMode(allow_fallback_kernels=True)
    mode.cache_enabled = False
    return mode


def is_in_a_function() -> bool:
    """Whether an `autograd.Function`'s forward is running. Unlike `no_grad`, it turns forward-mode AD off too."""
    return not torch._C._is_fwd_grad_enabled()


def is_a_view_from_a_function(tensor: torch.Tensor) -> bool:
    return tensor._is_view() and isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)


def next_sequence_number() -> int:
    """The number that autograd will give to the next node it creates."""
    return int(_autograd._get_sequence_nr())


def is_in_a_products_backward() -> bool:
    """Those formulas compare strides with sizes, only to choose the layout of the gradient."""
    node = _current_autograd_node()
    return node is not None and node.name() in ("MmBackward0", "AddmmBackward0")


def running_sequence_number() -> int | None:
    """The number of the autograd node whose backward is running."""
    node = _current_autograd_node()
    return None if node is None else sequence_number_of(node)


def sequence_number_of(node: Any) -> int:
    return int(node._sequence_nr())


def leaf_of(node: Any) -> torch.Tensor | None:
    """The tensor whose gradient an autograd node accumulates, if that is its job."""
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def running_backward() -> int:
    """A number for this call of autograd's engine."""
    return int(_current_graph_task_id())


BACKWARD_ENTRY = torch.autograd.graph._engine_run_backward.__code__


def unwrap_compiled(module: Any) -> Any:
    """The module inside `torch.compile(module)`, whose parameters have their own names."""
    return getattr(module, "_orig_mod", module) if isinstance(module, torch.nn.Module) else module


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def has_plain_memory(tensor: torch.Tensor) -> bool:
    with DisableTorchFunction():
        return TensorBase.is_cpu.__get__(tensor) and torch._C._has_storage(tensor)  # type: ignore[attr-defined]


def entered_modes() -> list[Any]:
    """Function modes and dispatch modes, but for that of `torch.set_default_device`, which is a setting."""
    functions = torch.overrides._get_current_function_mode_stack()
    default = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return [mode for mode in (*functions, *active_modes()) if mode is not default]


class ThreadState:
    """The modes of this thread, for another to take up."""

    def __init__(self) -> None:
        self._modes = entered_modes()
        self._has_cuda_autocast = torch._C._dispatch_tls_is_dispatch_key_included(DispatchKey.AutocastCUDA)

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            if self._has_cuda_autocast:
                stack.enter_context(_IncludeDispatchKeyGuard(DispatchKey.AutocastCUDA))
            for mode in self._modes:
                stack.enter_context(mode)
            yield


def after_the_backward(callback: Callable[[], None]) -> None:
    """The one that is running."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saving_hooks() -> Any:
    """The innermost pair of `saved_tensors_hooks`, or None."""
    return _autograd._top_saved_tensors_default_hooks(True)


def pop_saving_hooks() -> None:
    _autograd._pop_saved_tensors_default_hooks()


def kernels_of(op: CustomOpDef) -> dict[Any, Any]:
    return op._backend_fns


def scoped_library(namespace: str) -> AbstractContextManager[torch.library.Library]:
    return torch.library._scoped_library(namespace, "IMPL")


def has_kernel(op: str, key: str) -> bool:
    """Whether the op exists, and has a kernel for this dispatch key or one that serves all devices."""
    keys = [key, "CompositeExplicitAutograd", "CompositeImplicitAutograd"] if key in ("CPU", "CUDA") else [key]
    return _dispatch_has_kernel(op) and any(_dispatch_has_kernel_for_dispatch_key(op, each) for each in keys)


def custom_ops() -> dict[str, CustomOpDef]:
    return dict(OPDEFS)


def home_of(op: Op) -> str | None:
    """The name of the module that defines a `custom_op`."""
    return OPDEFS[op.name()]._init_fn.__module__ if op.name() in OPDEFS else None


def is_in_a_bad_fork() -> bool:
    """Whether the parent had touched an accelerator, after which a fork can use neither that nor autograd.

    That holds for a CUDA build with no device too: a comparison in the parent can start autograd's threads there.
    """
    return bool(torch.cuda._is_in_bad_fork() or torch.xpu._is_in_bad_fork())


CustomOp = CustomOpDef
OP_TYPES = (OpOverload, OpOverloadPacket, CustomOpDef)
CUSTOM_OP_REGISTRY: dict[str, Any] = vars(OPDEFS)["data"]  # of weak references
CUSTOM_OP_MEANING = ("_init_fn", "_backend_fns", "_abstract_fn", "_backward_fn", "_setup_context_fn")
GLOBAL_HOOKS_HOME = "torch.nn.modules.module"
OP_NAMESPACES = (torch._C, torch._C._nn, torch._VF, torch.ops.aten)


def factories() -> set[Any]:
    """The functions that make a tensor on the default device."""
    return set(_device._device_constructors())


def default_device() -> torch.device | None:
    """What `torch.set_default_device` was last given."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return None if context is None else torch.device(context.device)


def dtype_from_number(number: int) -> torch.dtype:
    """The dtype that a schema's default value stands for."""
    return {3: torch.int32, 4: torch.int64, 6: torch.float32, 7: torch.float64}[number]
