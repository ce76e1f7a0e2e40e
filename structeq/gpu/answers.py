"""What `torch.cuda`, `torch.accelerator` and their like say of the pretended GPU. Torch's own code is not told."""

from __future__ import annotations

import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from structeq.gpu import libraries, models, streams
from structeq.runtime import private
from structeq.runtime.patching import patched, reclassed
from structeq.runtime.source import is_installed, is_users

CUDA = torch.device("cuda", 0)

Note = Callable[[str], object]
"""Receives each invented answer, in words."""

_AMP = tuple(os.path.join(os.path.dirname(package.__file__ or ""), "") for package in (torch.amp, torch.cuda.amp))
_MEMORY_IN_USE = ("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved")
_COMMANDS = ("empty_cache", "reset_peak_memory_stats")
_REMEMBERED = ("is_available", "has_triton")  # prefixes of the questions that libraries ask once


class _Properties(SimpleNamespace):
    def __str__(self) -> str:
        return str(self.name)


def properties_of(model: models.GpuModel) -> _Properties:
    return _Properties(
        name=model.name,
        major=model.capability[0],
        minor=model.capability[1],
        multi_processor_count=model.processors,
        max_threads_per_multi_processor=model.threads_per_processor,
        max_threads_per_block=models.MAX_THREADS,
        regs_per_multiprocessor=models.REGISTERS,
        warp_size=models.WARP_SIZE,
        total_memory=model.memory_in_gib << 30,
        L2_cache_size=model.l2_cache_in_mib << 20,
        shared_memory_per_block=48 << 10,
        shared_memory_per_block_optin=model.shared_memory,
        shared_memory_per_multiprocessor=model.shared_memory + 1024,
        clock_rate=model.clock_in_mhz * 1000,
        memory_clock_rate=model.memory_clock_in_mhz * 1000,
        memory_bus_width=model.memory_bus_width,
        gcnArchName=model.name,
        is_integrated=0,
        is_multi_gpu_board=0,
    )


def _answers(model: models.GpuModel) -> dict[ModuleType, dict[str, Any]]:
    memory, has_triton = model.memory_in_gib << 30, importlib.util.find_spec("triton") is not None
    common = {"is_available": True, "device_count": 1, **dict.fromkeys(_MEMORY_IN_USE, 0)}
    return {
        torch.cuda: {
            **common,
            **dict.fromkeys(("is_initialized", "is_bf16_supported", "is_tf32_supported"), True),
            "current_device": 0,
            "get_device_name": model.name,
            "get_device_capability": model.capability,
            "get_device_properties": properties_of(model),
            "get_arch_list": ["sm_{}{}".format(*model.capability)],
            "mem_get_info": (memory, memory),
        },
        torch.accelerator: {**common, "current_accelerator": torch.device("cuda"), "current_device_index": 0},
        torch.backends.cuda: {"is_built": True, "is_flash_attention_available": True},
        private.triton_questions: {
            "has_triton": has_triton,
            **dict.fromkeys(private.QUESTIONS_ABOUT_TMA, has_triton and model.has_tma),
        },
    }


class _OnlyDevice(nullcontext[None]):
    """Selects a device, of which there is one."""

    idx, prev_idx = CUDA.index, -1

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()


class _Version(ModuleType):
    @property
    def cuda(self) -> str | None:
        real: str | None = vars(self)["cuda"]
        return real or (models.CUDA_VERSION if is_users(sys._getframe(1).f_code.co_filename) else None)


def is_pretended() -> bool:
    return "is_cuda" in vars(torch.Tensor)


@contextmanager
def questions_answered(note: Note) -> Iterator[None]:
    class OtherStream(streams.Stream):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__()
            note("work on other CUDA streams is waited for, so that it happens in program order")

    def do_nothing(*args: Any, **kwargs: Any) -> None:
        return None

    commands = dict.fromkeys(_COMMANDS, do_nothing) | {
        "current_stream": streams.current,
        "set_stream": streams.set_current,
        "synchronize": streams.synchronize,
    }
    of_cuda: dict[str, Any] = {
        **dict.fromkeys(("set_device", "init"), do_nothing),
        "Stream": OtherStream,
        "stream": lambda stream: stream or nullcontext(),
        "Event": streams.Event,
        "default_stream": lambda *device, **named: streams.DEFAULT,
        **dict.fromkeys(("device", "device_of", "_DeviceGuard"), _OnlyDevice),
        "is_current_stream_capturing": lambda: False,
    }
    with ExitStack() as stack:
        for module, answers in _answers(models.current()).items():
            questions = {name: _question(module, name, answers[name], note) for name in answers if name in vars(module)}
            stack.enter_context(patched(module, **questions))
        stack.enter_context(patched(torch.cuda, **commands, **of_cuda))
        stack.enter_context(
            patched(torch.accelerator, **commands, set_device_index=do_nothing, device_index=_OnlyDevice)
        )
        stack.enter_context(patched(torch.cuda.nvtx, range_push=do_nothing, range_pop=do_nothing, mark=do_nothing))
        stack.enter_context(private.raw_stream_answered(streams.Stream.cuda_stream))
        stack.enter_context(streams.DEFAULT)
        stack.enter_context(reclassed(torch.version, _Version))
        stack.enter_context(
            patched(
                torch.Tensor,
                device=_of_a_tensor("device", CUDA),
                is_cuda=_of_a_tensor("is_cuda", True),
                is_cpu=_of_a_tensor("is_cpu", False),
                get_device=_of_a_tensor("get_device", lambda: CUDA.index),
            )
        )
        yield


def _question(module: ModuleType, name: str, answer: Any, note: Note) -> Callable[..., Any]:
    original = getattr(module, name)

    @functools.wraps(original)
    def question(*args: Any, **kwargs: Any) -> Any:
        file = sys._getframe(1).f_code.co_filename
        is_withheld = name.startswith(_REMEMBERED) and is_installed(file) and not libraries.may_be_told()
        if not is_pretended() or not (file.startswith(_AMP) or (is_users(file) and not is_withheld)):
            return original(*args, **kwargs)
        return answer_to_the_user() if is_users(file) else answer

    def answer_to_the_user(*args: Any, **kwargs: Any) -> Any:
        note(f"{module.__name__}.{name}() gives {answer}")
        return answer

    vars(question)["answer"] = answer_to_the_user  # for Dynamo, which calls it in the user's place
    return question


def _of_a_tensor(name: str, answer: Any) -> property:
    original = vars(torch.Tensor.__base__)[name]

    def read(tensor: torch.Tensor) -> Any:
        file = sys._getframe(1).f_code.co_filename
        is_told = is_users(file) or file.startswith(_AMP)
        return answer if is_told and not tensor.is_meta else original.__get__(tensor)

    return property(read)
