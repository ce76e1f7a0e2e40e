"""The pretended GPU, for code that Dynamo reads instead of running it. Its graphs stay on the CPU."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch._dynamo.output_graph import SubgraphTracer
from torch._dynamo.variables import ConstantVariable, TensorVariable, UserFunctionVariable
from torch._dynamo.variables.builder import VariableBuilder

from structeq.gpu.answers import CUDA, is_pretended
from structeq.gpu.cuda import on_cpu
from structeq.gpu.jitted import driver_pretended
from structeq.runtime import private
from structeq.runtime.moving import CPU
from structeq.runtime.patching import patched
from structeq.runtime.source import is_users

_OF_A_TENSOR = {"device": CUDA, "is_cuda": True, "is_cpu": False}


@contextmanager
def told_to_dynamo() -> Iterator[None]:
    """Triton's kernels are known to it in any case."""
    with ExitStack() as stack:
        if importlib.util.find_spec("triton"):
            stack.enter_context(patched(private.triton_questions, has_triton=lambda *args, **kwargs: True))
            stack.enter_context(driver_pretended(lambda: None))
        if is_pretended():
            answers = {f"method_attr_{name}": _attribute(name) for name in _OF_A_TENSOR}
            stack.enter_context(patched(TensorVariable, **answers))
            stack.enter_context(patched(VariableBuilder, _wrap=_with_answers(VariableBuilder._wrap)))
            stack.enter_context(patched(SubgraphTracer, create_proxy=_on_the_cpu(SubgraphTracer.create_proxy)))
        yield


def _attribute(name: str) -> Callable[..., Any]:
    original = getattr(TensorVariable, f"method_attr_{name}", lambda tensor, frame: None)

    def read(tensor: Any, frame: Any) -> Any:
        is_told = is_users(frame.f_code.co_filename) and tensor.device == CPU
        return ConstantVariable.create(_OF_A_TENSOR[name]) if is_told else original(tensor, frame)

    return read


def _with_answers(wrap: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(wrap)
    def answering(builder: Any, value: Any) -> Any:
        answer = vars(value).get("answer") if type(value) is type(wrap) and hasattr(value, "__wrapped__") else None
        if answer is None or not is_users(builder.tx.f_code.co_filename):
            return wrap(builder, value)
        return UserFunctionVariable(torch.compiler.assume_constant_result(answer))

    return answering


def _on_the_cpu(create: Callable[..., Any]) -> Callable[..., Any]:
    def create_proxy(tracer: Any, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **named: Any) -> Any:
        if kind == "call_method" and target == "cuda":
            target, args, kwargs = "to", (args[0], CPU), {}
        if kind == "call_method" and target == "to":
            args = tuple(CPU if type(argument) is int else on_cpu(argument) for argument in args)
        if "device" in kwargs:
            kwargs = {**kwargs, "device": CPU if type(kwargs["device"]) is int else on_cpu(kwargs["device"])}
        return create(tracer, kind, target, args, kwargs, *rest, **named)

    return create_proxy
