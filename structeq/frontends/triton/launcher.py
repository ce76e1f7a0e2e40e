"""Triton's own launcher, on a stand-in for the device. Its specialisation and its errors are the real ones."""

from __future__ import annotations

import copy
import operator
import warnings
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from triton.backends.nvidia import driver
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import mangle_type
from triton.tools.tensor_descriptor import TensorDescriptor

from structeq.errors import CaptureError
from structeq.frontends.triton.compiling import Build
from structeq.gpu import models
from structeq.gpu.jitted import arguments_of, driver_assumption, driver_pretended, own_launcher
from structeq.ir.assumptions import Assumption, Topic
from structeq.programs.traced_number import Scalar, as_a_scalar
from structeq.runtime import private
from structeq.runtime.patching import patched
from structeq.tracing.addresses import Address, address_behind

_RESOURCES = {"n_regs": 32, "n_spills": 0, "metadata": SimpleNamespace(shared=1024)}
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED = (torch.bool, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_FLOATS = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float16, torch.bfloat16, torch.float32, torch.float64)
_SKIPS_CONSTANTS = hasattr(driver, "annotate_arguments")  # that launcher never reads them, so the last may be missing
_MAX_CLUSTER = 16
_MAX_GRID = (2**31 - 1, 65_535, 65_535)

_binders: weakref.WeakKeyDictionary[Any, dict[models.GpuModel, tuple[Any, ...]]] = weakref.WeakKeyDictionary()


Grid = list[int | torch.SymInt]


class Device(NamedTuple):
    execute: Callable[[Compiled, dict[str, Any], Grid], None]  # with the arguments by name, and the grid
    assume: Callable[[Assumption], None]
    most_programs: Callable[[int | torch.SymInt], int]


def launch(device: Device, kernel: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Compiled:
    """The kernel's own caches are set aside, so that a real run finds nothing of this."""
    source_class, target, backend, _ = _binder_of(kernel)
    arguments: dict[str, Any] = {}

    def bind(*args: Any, **kwargs: Any) -> tuple[dict[str, Any], Any, Any]:
        _, specialisation, options = _bound(kernel, args, kwargs)
        arguments.update(arguments_of(kernel, args, kwargs))
        return arguments, specialisation, options

    def compile(source: Any, target: Any, options: dict[str, Any]) -> Compiled:
        return Compiled(device, Build(source, target, options), arguments)

    with (
        patched(kernel, device_caches={0: ({}, {}, target, backend, bind)}, compile=compile, ASTSource=source_class),
        driver_pretended(lambda: device.assume(Assumption(Topic.SURROUNDINGS, driver_assumption()))),
        warnings.catch_warnings(action="ignore"),
    ):
        compiled: Compiled = own_launcher()(kernel, *args, **kwargs)
    return compiled


def _binder_of(kernel: Any) -> tuple[Any, ...]:
    """The class of its source, the target, the backend, and the function that specialises a call."""
    binders, model = _binders.setdefault(kernel, {}), models.current()
    if model not in binders:
        with driver_pretended(lambda: None):
            binder = kernel.create_binder()[2:]
        binders[model] = kernel.ASTSource, *binder
    return binders[model]


def _bound(kernel: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    return _binder_of(kernel)[-1](*map(_stand_in, args), **{name: _stand_in(value) for name, value in kwargs.items()})


def _stand_in(value: Any) -> Any:
    """What Triton may ask for an address and a value. A storage is aligned, and data is no special number."""
    if type(value) is torch.SymInt:
        return 3
    if isinstance(value, Scalar):
        if value.tensor.is_floating_point():
            return 0.5
        return True if value.tensor.dtype == torch.bool else 3
    if type(value) is Address:
        return value.as_number()
    if isinstance(value, TensorDescriptor):
        descriptor = copy.copy(value)
        descriptor.base = _stand_in(value.base)
        return descriptor
    if isinstance(value, torch.Tensor):
        return _Address(value.dtype, int(value.storage_offset()) * value.element_size())
    if (address := address_behind(value)) is not None:
        return _Address(value.dtype, address.offset)
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_stand_in, value))
    return value


class _Address:
    def __init__(self, dtype: Any, address: int) -> None:
        self.dtype, self._address = dtype, address

    def data_ptr(self) -> int:
        return self._address


class Compiled:
    """In place of Triton's `CompiledKernel`. It checks what CUDA does, and compiles only when that is needed."""

    function = packed_metadata = None

    def __init__(self, device: Device, build: Build, arguments: dict[str, Any]) -> None:
        self._device, self.build, self.kernel, self.arguments = device, build, build.source.fn, arguments

    def check_that_it_loads(self) -> None:
        if self.kernel.is_gluon():
            raise CaptureError(f"{self.kernel.__name__} cannot be lifted: it is written in Gluon")
        for parameter in self.kernel.params:
            leaves = private.tree_leaves(self.arguments[parameter.name])
            if parameter.is_constexpr and any(isinstance(leaf, Scalar | torch.SymInt) for leaf in leaves):
                name = self.kernel.__name__
                raise CaptureError(f"{name} cannot be lifted: its constexpr {parameter.name} depends on data")
        if self.build.needs_more_shared_memory_than(limit := models.current().shared_memory):
            raise OutOfResources(self.build.lowered.shared_memory, limit, "shared memory")
        if (threads := self.build.options["num_warps"] * models.WARP_SIZE) > models.MAX_THREADS:
            raise OutOfResources(threads, models.MAX_THREADS, "threads")

    def _init_handles(self) -> None:
        """Nothing is loaded onto a device."""

    def launch_metadata(self, *args: Any) -> None:
        """Triton's hooks around a launch are for profilers."""

    def run(self, x: Any, y: Any, z: Any, *rest: Any) -> None:
        self._start((x, y, z), self.arguments)

    def _start(self, grid: Any, arguments: dict[str, Any]) -> None:
        self.check_that_it_loads()
        given = [size if issubclass(type(size), torch.SymInt) else operator.index(size) for size in grid]
        sizes, cluster = list(map(self._device.most_programs, given)), self.build.options["num_ctas"]
        if sizes[0] * sizes[1] * sizes[2] <= 0:
            return
        if not all(0 < size <= limit for size, limit in zip(sizes, _MAX_GRID)):
            raise RuntimeError(f"Triton Error [CUDA]: invalid argument: the grid {sizes} exceeds {list(_MAX_GRID)}")
        if cluster > _MAX_CLUSTER or cluster & (cluster - 1):
            raise RuntimeError(f"Triton Error [CUDA]: invalid argument: num_ctas is {cluster}")
        self._device.execute(self, arguments, given)

    def passed(self, arguments: dict[str, Any]) -> Iterator[tuple[str, str, Any]]:
        """The name, Triton's type and the value of each parameter of the IR."""
        for name, kind in self.build.source.signature.items():
            yield from _leaves(name, kind, arguments[name])

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name == "result":  # by which Triton 3.6 tells a future
            raise AttributeError(name)
        if name not in _RESOURCES:
            raise CaptureError(f"the {name} of a compiled Triton kernel needs a GPU")
        text = f"{self.kernel.__name__} compiles to 32 registers and 1 KiB of shared memory"
        self._device.assume(Assumption(Topic.HARDWARE, text))
        return _RESOURCES[name]

    def __getitem__(self, grid: Any) -> Callable[..., None]:
        def run(*args: Any, stream: Any = None) -> None:
            parameters = self.kernel.params
            left_out = parameters[len(args) :]
            may_be_left_out = _SKIPS_CONSTANTS and all(parameter.is_constexpr for parameter in left_out)
            if len(args) > len(parameters) or (left_out and not may_be_left_out):
                raise TypeError(f"a compiled {self.kernel.__name__} takes {len(parameters)} arguments, not {len(args)}")
            given = dict(zip(self.kernel.arg_names, args))
            given |= {p.name: self.arguments[p.name] for p in self.kernel.params if p.is_constexpr}
            built_in, actual = (_bound(self.kernel, (), arguments)[1] for arguments in (self.arguments, given))
            for name, (kind, fact), own in zip(given, built_in, actual):
                if own == (kind, fact) or (not fact and (own[0] == kind or (own, kind) == (("constexpr", 1), "i32"))):
                    continue
                if kind == "constexpr":
                    promise = fact
                elif fact:
                    promise = f"{kind}, divisible by 16"
                else:
                    promise = kind
                raise CaptureError(f"{self.kernel.__name__} was compiled for a `{name}` that is {promise}")
            self._start((grid[0], grid[1], grid[2]), given)

        return run


def _leaves(name: str, kind: Any, value: Any) -> Iterator[tuple[str, str, Any]]:
    if isinstance(kind, tuple):
        for position, (own, item) in enumerate(zip(kind, value)):
            yield from _leaves(f"{name}[{position}]", own, item)
    elif kind.startswith("tensordesc"):
        yield from _fields_of_descriptor(name, value)
    elif type(value) is Address:
        yield name, kind, value.as_number()
    elif kind != "constexpr":
        value = as_a_scalar(value)
        if not _is_of_type(value, kind):
            raise CaptureError(f"its argument {name} is a {type(value).__name__}, which it takes as {kind}")
        yield name, kind, value


def _fields_of_descriptor(name: str, descriptor: Any) -> Iterator[tuple[str, str, Any]]:
    """As Triton passes one to a kernel whose descriptors have been rewritten to pointers."""
    flags = [descriptor.padding == "nan"]
    if hasattr(descriptor, "round_f32_to_tf32"):  # from Triton 3.7
        flags.append(descriptor.round_f32_to_tf32)
    sizes = [("i64", number) for number in (*descriptor.shape, *descriptor.strides)]
    yield name, "*", descriptor.base
    for position, (kind, value) in enumerate([*sizes, *(("u1", flag) for flag in flags), *sizes]):
        yield f"{name}[{position}]", kind, value


def pointed_to(kind: str) -> torch.dtype | None:
    """The dtype of a pointer's elements, given Triton's name for its type. None if torch does not have it."""
    return next((dtype for dtype in (*_SIGNED, *_UNSIGNED, *_FLOATS) if _points_to(kind, dtype)), None)


def _points_to(kind: str, dtype: Any) -> bool:
    return bool(kind.replace("*k", "*") == mangle_type(_Address(dtype, 0)))


def _is_of_type(value: Any, kind: str) -> bool:
    if isinstance(value, torch.Tensor) or address_behind(value) is not None:
        return _points_to(kind, value.dtype)
    if kind.startswith(("fp", "bf")) or kind == "u1":
        return isinstance(value, int | float)
    if kind[0] not in "iu" or not isinstance(value, int):
        return False
    limit = 2 ** (int(kind[1:]) - 1)
    return isinstance(value, Scalar) or bool((-limit if kind[0] == "i" else 0) <= value < limit)
