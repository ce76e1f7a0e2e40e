"""Running Helion's compiler as it would run on the pretended GPU, out of the sight of capture."""

from __future__ import annotations

import ctypes
import importlib
import math
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch

from structeq.gpu import libraries, models
from structeq.gpu.answers import CUDA
from structeq.gpu.helion.stand_ins import StandIns
from structeq.runtime.patching import patched

T = TypeVar("T")

_DEVICE_GUARDS = "_ZN3c104impl26device_guard_impl_registryE"  # c10::impl::device_guard_impl_registry, by device type
_CPU_TYPE, _CUDA_TYPE = 0, 1

# Capture replaces some of these, and Helion recognises them by their identity, or asks them about itself.
_ORIGINALS: dict[Any, dict[str, Any]] = {
    math: dict(vars(math)),
    torch: {"tensor": torch.tensor},
    torch.compiler: {"is_compiling": torch.compiler.is_compiling},
}


def in_the_compiler(work: Callable[[], T]) -> T:
    """It gets a thread of its own, which has none of torch's modes and no autocast. This one waits."""
    outcome: Future[T] = Future()
    has_gradients = torch.is_grad_enabled()

    def run() -> None:
        try:
            with torch.set_grad_enabled(has_gradients):
                outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    with _originals_restored(), _device_described(), _answers_forgotten(), _fakes_on_the_gpu(), _guard_for_cuda():
        threading.Thread(target=run, daemon=True).start()
        return outcome.result()


@contextmanager
def _originals_restored() -> Iterator[None]:
    with ExitStack() as stack:
        for module, originals in _ORIGINALS.items():
            ours = [name for name in originals if _is_ours(getattr(module, name, None))]
            stack.enter_context(patched(module, **{name: originals[name] for name in ours}))
        yield


def _is_ours(value: Any) -> bool:
    return str(getattr(value, "__module__", "")).startswith("structeq.")


@contextmanager
def _device_described() -> Iterator[None]:
    """Helion asks through `torch.cuda`, and through Inductor, which is torch's own code and so is not told."""
    described, model = importlib.import_module("torch._inductor.runtime.hints").DeviceProperties, models.current()
    major, minor = model.capability
    properties = described(
        type=CUDA.type,
        index=CUDA.index,
        multi_processor_count=model.processors,
        cc=10 * major + minor,
        major=major,
        regs_per_multiprocessor=models.REGISTERS,
        max_threads_per_multi_processor=model.threads_per_processor,
        warp_size=models.WARP_SIZE,
    )
    with patched(described, create=lambda device: properties), patched(libraries, may_be_told=lambda: True):
        yield


@contextmanager
def _answers_forgotten() -> Iterator[None]:
    """Helion remembers what it hears of the device. Answers must not pass between the real and the pretended."""

    def forget() -> None:
        for value in vars(sys.modules["helion._compat"]).values():
            if callable(value) and hasattr(value, "cache_clear"):
                value.cache_clear()

    forget()
    try:
        yield
    finally:
        forget()


@contextmanager
def _fakes_on_the_gpu() -> Iterator[None]:
    """Every tensor that the compiler meets comes through here, including a global one."""
    environment = sys.modules["helion._compiler.compile_environment"].CompileEnvironment
    to_fake, stand_ins = environment._to_fake_tensor, StandIns()

    def fake_on_the_gpu(self: Any, tensor: torch.Tensor, source: Any) -> Any:
        fake = to_fake(self, tensor if type(tensor) is torch.Tensor else stand_ins.of(tensor), source)
        fake.fake_device = CUDA
        return fake

    with patched(environment, _to_fake_tensor=fake_on_the_gpu):
        yield


@contextmanager
def _guard_for_cuda() -> Iterator[None]:
    """Indexing a tensor, even a fake one, selects its device. A torch without CUDA has no guard that could.

    For a build with CUDA and no GPU, torch itself puts in a guard that does nothing. The CPU's is such a one.
    """
    guards = (ctypes.c_void_p * 2).in_dll(ctypes.CDLL(torch._C.__file__), _DEVICE_GUARDS)
    if guards[_CUDA_TYPE] is not None:
        yield
        return
    guards[_CUDA_TYPE] = guards[_CPU_TYPE]
    try:
        yield
    finally:
        guards[_CUDA_TYPE] = None
