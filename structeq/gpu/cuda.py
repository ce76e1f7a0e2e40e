"""Running code that was written for a GPU on the CPU, as if every tensor were on one CUDA device."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch

from structeq.errors import CaptureError, StructeqError
from structeq.gpu import cuda_ops, host_tensors, streams
from structeq.gpu.answers import is_pretended as is_pretended
from structeq.gpu.answers import questions_answered
from structeq.gpu.autocast import cuda_autocast
from structeq.gpu.generators import CudaGenerator
from structeq.gpu.jitted import NO_DRIVER, driver_assumption, driver_pretended
from structeq.ir.assumptions import Assumption, Topic
from structeq.runtime import private
from structeq.runtime.flex import backward_allowed
from structeq.runtime.generated import is_generated
from structeq.runtime.patching import patched
from structeq.runtime.source import is_own, is_users

_USES_A_GPU = "the program uses a GPU"
_SIGNS_OF_A_GPU = (
    *("not compiled with CUDA", "NVIDIA driver", "No CUDA GPUs", "not linked with support for cuda"),
    *("without ATen_cuda library", "does not support backward on CPU", "No viable backend", NO_DRIVER, _USES_A_GPU),
)


def on_cpu(value: Any) -> Any:
    is_cuda = (
        value.type == "cuda" if isinstance(value, torch.device) else isinstance(value, str) and value.startswith("cuda")
    )
    return torch.device("cpu") if is_cuda else value


def _destination(name: str, args: Any, kwargs: dict[str, Any], caller: str) -> host_tensors.Destination:
    """The device that a call names. Only the user's own code is told the device, so only it can mean the CPU."""
    devices = [kwargs.get("device"), *(args[1:] if name == "to" else ())]
    if name == "cuda" or any(type(device) is int or on_cpu(device) is not device for device in devices):
        return "gpu"
    if isinstance(devices[0], torch.device) and not is_users(caller):  # torch's own code passes a tensor's device on
        return "gpu"
    is_a_move = name == "cpu" or (name == "to" and any(map(_is_the_cpu, devices)))
    return "cpu" if is_a_move and is_own(caller) else None


def _is_the_cpu(value: Any) -> bool:
    return isinstance(value, str | torch.device) and str(value) == "cpu"


class _Devices(torch.overrides.TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.is_the_default = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        result = self._on_the_cpu(function, name, types, args, kwargs)
        caller = sys._getframe(1).f_code
        destination = "gpu" if is_generated(caller) else _destination(name, args, kwargs, caller.co_filename)
        if destination == "cpu" and result is args[0]:
            result = result.clone()  # as a move from a GPU does
            streams.current().synchronize()
        if (on_the_host := host_tensors.current()) is not None and not self.is_the_default:
            on_the_host.note(function, args, kwargs, result, destination)
        return result

    def _on_the_cpu(self, function: Any, name: str, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if name in ("cuda", "pin_memory"):
            return args[0]
        if name == "record_stream":
            return None
        if name in ("backward", "grad") and hasattr(function, "__code__"):
            with self:  # a mode is off inside the functions that it handles, and a custom backward needs it
                return private.redispatch(function, types, args, kwargs)
        for op in filter(private.is_dispatched_otherwise_on_cuda, private.overloads_of(function)):
            fix = "call that kernel directly, or register it with torch.library.custom_op"
            raise CaptureError(f"{op} has a kernel for CUDA at a level where capture cannot choose it", fix=fix)
        if version := cuda_ops.version_of(function):
            if not any(hasattr(argument, "__tensor_flatten__") for argument in args):
                return version(function, *args, **kwargs)
            with self:  # the subclass unwraps itself, and calls the op again
                is_composite = name == "scaled_dot_product_attention"
                again = functools.partial(_redispatched, function, types)
                return version(again, *args, **kwargs) if is_composite else again(*args, **kwargs)
        if "device" in kwargs:
            kwargs = kwargs | {"device": "cpu" if type(kwargs["device"]) is int else on_cpu(kwargs["device"])}
        if name in ("to", "_parse_to"):
            args = ["cpu" if type(argument) is int else on_cpu(argument) for argument in args]
        return function(*args, **{key: value for key, value in kwargs.items() if key != "pin_memory"})


def _redispatched(function: Any, types: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not hasattr(torch.overrides, "redispatch_function"):
        raise CaptureError(f"{function.__name__} on a tensor subclass is captured from torch 2.13 on")
    return private.redispatch(function, types, args, kwargs)


_modes: list[_Devices] = []


class Gpu:
    """The pretence, and the answers that it has invented. Torch's own code keeps seeing the CPU."""

    def __init__(self) -> None:
        self._answers = dict.fromkeys(["every tensor is on one CUDA device"])
        self.generator = CudaGenerator()
        self._is_active = False

    @property
    def assumptions(self) -> list[Assumption]:
        return [Assumption(Topic.SURROUNDINGS, answer) for answer in self._answers]

    @contextlib.contextmanager
    def pretended(self) -> Iterator[None]:
        if self._is_active:
            yield
            return
        devices, really_set = _Devices(), torch.set_default_device

        def set_default_device(device: Any) -> None:
            if on_cpu(device) is device:
                really_set(device)
            else:
                devices.is_the_default = True

        with (
            private.compilers_stock_kept(),
            patched(self, _is_active=True),
            patched(sys.modules[__name__], _modes=[devices]),
            patched(torch, set_default_device=set_default_device),
            questions_answered(self._answers.setdefault),
            self.generator.pretended(),
            driver_pretended(lambda: self._answers.setdefault(driver_assumption())),
            backward_allowed(),
            cuda_autocast(),
            devices,
        ):
            yield


def inside_an_op() -> contextlib.AbstractContextManager[Any]:
    """For the Python kernel of a library's op, in which torch has turned the pretence's mode off."""
    return _modes[0] if _modes else contextlib.nullcontext()


def require_pretence() -> None:
    """A real GPU has turned up. The capture must start again, since autocast and `is_cuda` would go wrong."""
    if not is_pretended():
        raise CaptureError(_USES_A_GPU)


def asks_for_a_gpu(error: StructeqError) -> bool:
    return not is_pretended() and any(words in error.cause for words in _SIGNS_OF_A_GPU)
