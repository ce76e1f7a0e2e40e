"""Running code that was written for a GPU on the CPU, as if every tensor were on one CUDA device."""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.backends import cuda as cuda_backend

from structeq.errors import CaptureError, StructeqError
from structeq.gpu import host_tensors
from structeq.gpu.autocast import cuda_autocast
from structeq.gpu.generators import CudaGenerator
from structeq.gpu.jitted import DRIVER_ASSUMPTION, NO_DRIVER, driver_pretended
from structeq.ir.assumptions import Assumption, Topic
from structeq.runtime import private
from structeq.runtime.patching import patched
from structeq.runtime.source import is_installed, is_own, is_users

_AMP = tuple(os.path.join(os.path.dirname(package.__file__ or ""), "") for package in (torch.amp, torch.cuda.amp))
_CUDA = torch.device("cuda", 0)
_CAPABILITY = (9, 0)
_USES_A_GPU = "the program uses a GPU"
_SIGNS_OF_A_GPU = (
    *("not compiled with CUDA", "NVIDIA driver", "No CUDA GPUs", "not linked with support for cuda"),
    *("without ATen_cuda library", NO_DRIVER, _USES_A_GPU),
)
_PROPERTIES = SimpleNamespace(
    name="NVIDIA H100", major=9, minor=0, multi_processor_count=132, total_memory=80 << 30, warp_size=32
)
_QUERIES: dict[str, Any] = {
    "is_available": True,
    "is_bf16_supported": True,
    "device_count": 1,
    "current_device": 0,
    "get_device_name": _PROPERTIES.name,
    "get_device_capability": _CAPABILITY,
    "get_device_properties": _PROPERTIES,
    **dict.fromkeys(("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"), 0),
}
_ACCELERATOR = {"is_available": True, "current_accelerator": torch.device("cuda"), "device_count": 1}
_ACCELERATOR |= {"current_device_index": 0, "synchronize": None}
_COMMANDS = ("synchronize", "empty_cache", "set_device", "set_stream", "init", "reset_peak_memory_stats")


class _Stream(contextlib.nullcontext[None]):
    """Streams and events. Work happens in program order, so there is nothing to wait for."""

    cuda_stream, device = 0, _CUDA

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def wait(self, *args: Any) -> None: ...

    wait_stream = wait_event = synchronize = record = wait

    def record_event(self, event: _Stream | None = None) -> _Stream:
        return event or _Stream()

    def query(self) -> bool:
        return True

    def elapsed_time(self, other: _Stream) -> float:
        return 0.0


def _on_cpu(value: Any) -> Any:
    is_cuda = (
        value.type == "cuda" if isinstance(value, torch.device) else isinstance(value, str) and value.startswith("cuda")
    )
    return torch.device("cpu") if is_cuda else value


def _destination(name: str, args: Any, kwargs: dict[str, Any], caller: str) -> host_tensors.Destination:
    """The device that a call names. Only the user's own code is told the device, so only it can mean the CPU."""
    devices = [kwargs.get("device"), *(args[1:] if name == "to" else ())]
    if name == "cuda" or any(type(device) is int or _on_cpu(device) is not device for device in devices):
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
        destination = _destination(name, args, kwargs, sys._getframe(1).f_code.co_filename)
        if destination == "cpu" and result is args[0]:
            result = result.clone()  # as a move from a GPU does
        if (on_the_host := host_tensors.current()) is None:
            return result
        if name == "scaled_dot_product_attention" and not cuda_backend.math_sdp_enabled():
            on_the_host.need("one of the fused attention kernels that are allowed takes these dtypes and sizes")
        if not self.is_the_default:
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
        if "device" in kwargs:
            kwargs = kwargs | {"device": "cpu" if type(kwargs["device"]) is int else _on_cpu(kwargs["device"])}
        if name in ("to", "_parse_to"):
            args = ["cpu" if type(argument) is int else _on_cpu(argument) for argument in args]
        return function(*args, **{key: value for key, value in kwargs.items() if key != "pin_memory"})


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
        queries = {name: self._query(torch.cuda, name, answer) for name, answer in _QUERIES.items()}
        commands = dict.fromkeys(_COMMANDS, lambda *args, **kwargs: None)
        streams = dict.fromkeys(
            ("Stream", "Event", "stream", "current_stream", "default_stream", "device"), self._stream
        )
        accelerator = {name: self._query(torch.accelerator, name, answer) for name, answer in _ACCELERATOR.items()}
        ranges = dict.fromkeys(("range_push", "range_pop", "mark"), lambda *args: 0)
        devices, really_set = _Devices(), torch.set_default_device

        def set_default_device(device: Any) -> None:
            if _on_cpu(device) is device:
                really_set(device)
            else:
                devices.is_the_default = True

        with (
            patched(self, _is_active=True),
            patched(torch.cuda, **queries, **commands, **streams, is_current_stream_capturing=lambda: False),
            patched(torch.cuda.nvtx, **ranges),
            patched(torch.accelerator, **accelerator),
            patched(
                torch.Tensor,
                device=_property("device", _CUDA),
                is_cuda=_property("is_cuda", True),
                is_cpu=_property("is_cpu", False),
            ),
            patched(torch, set_default_device=set_default_device),
            self.generator.pretended(),
            driver_pretended(lambda: self._answers.setdefault(DRIVER_ASSUMPTION)),
            cuda_autocast(),
            devices,
        ):
            yield

    def _stream(self, *args: Any, **kwargs: Any) -> _Stream:
        self._answers["work on other CUDA streams is waited for, so that it happens in program order"] = None
        return _Stream()

    def _query(self, module: ModuleType, name: str, answer: Any) -> Callable[..., Any]:
        original = getattr(module, name)

        def query(*args: Any, **kwargs: Any) -> Any:
            file = sys._getframe(1).f_code.co_filename
            # Libraries remember this answer for the life of the process, so most get the true one.
            is_withheld = name == "is_available" and is_installed(file) and not _is_about_to_launch()
            if not (file.startswith(_AMP) or (is_users(file) and not is_withheld)):
                return original(*args, **kwargs)
            if is_users(file):
                shown = _PROPERTIES.name if answer is _PROPERTIES else answer
                self._answers[f"{module.__name__}.{name}() gives {shown}"] = None
            return answer

        return query


def _is_about_to_launch() -> bool:
    """Whether a library's module of Triton kernels is running, other than to be imported."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    libraries = [f for f in frames if is_users(f.f_code.co_filename) and is_installed(f.f_code.co_filename)]
    is_importing = any(f.f_code.co_name == "<module>" and f.f_globals["__name__"] != "__main__" for f in libraries)
    return not is_importing and any("triton" in frame.f_globals for frame in libraries)


def is_pretended() -> bool:
    return "is_cuda" in vars(torch.Tensor)


def require_pretence() -> None:
    """A real GPU has turned up. The capture must start again, since autocast and `is_cuda` would go wrong."""
    if not is_pretended():
        raise CaptureError(_USES_A_GPU)


def asks_for_a_gpu(error: StructeqError) -> bool:
    return not is_pretended() and any(words in error.cause for words in _SIGNS_OF_A_GPU)


def _property(name: str, answer: Any) -> property:
    original = vars(torch.Tensor.__base__)[name]

    def read(tensor: torch.Tensor) -> Any:
        file = sys._getframe(1).f_code.co_filename
        is_told = is_users(file) or file.startswith(_AMP)
        return answer if is_told and not tensor.is_meta else original.__get__(tensor)

    return property(read)
