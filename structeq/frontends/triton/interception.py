"""Catching the launches of Triton kernels while a program is traced."""

from __future__ import annotations

import inspect
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from triton.runtime import _allocation

from structeq.errors import CaptureError, Fault, NotReplayable
from structeq.frontends.triton import known, loaded_bounds, pointers, warps
from structeq.frontends.triton.autotuning import Autotuning, Group
from structeq.frontends.triton.block_ops import KernelValue
from structeq.frontends.triton.buffers import Buffers, OutOfBounds, Pointer, Rows
from structeq.frontends.triton.coverage import Coverage
from structeq.frontends.triton.interpreter import Interpreter
from structeq.frontends.triton.known import GRID_RANK
from structeq.frontends.triton.launcher import Compiled, Device, Grid, launch, pointed_to
from structeq.frontends.triton.rounding import imprecisions_in
from structeq.gpu import host_tensors, models
from structeq.gpu.cuda import is_pretended
from structeq.gpu.helion.loading import without_the_launcher, written_as
from structeq.gpu.jitted import arguments_for, driver_assumption, kernel_in, launches_replaced
from structeq.ir.assumptions import Assumption, Topic
from structeq.programs.references import registrations
from structeq.programs.traced_number import Scalar, as_a_scalar
from structeq.runtime import private
from structeq.runtime.source import Site, is_installed
from structeq.tracing.addresses import address_behind
from structeq.tracing.fused import References
from structeq.tracing.kernel_use import KernelUse, Tuning
from structeq.tracing.memory import Window
from structeq.tracing.ragged.tensor import Ragged
from structeq.tracing.recorder import Recorder
from structeq.tracing.symbolic import Symbolic

_FLOATS = {"fp16": torch.float16, "bf16": torch.bfloat16, "fp32": torch.float32, "fp64": torch.float64}


class Launches:
    def __init__(
        self, recorder: Recorder, references: References, tuning: Tuning, known_groups: dict[object, list[Group]]
    ) -> None:
        self._recorder, self._references = recorder, references
        self._registered = {id(kernel): entry for entry in registrations() if (kernel := kernel_in(entry.target))}
        self.seen = KernelUse()
        self._autotuning = Autotuning(tuning, self.seen, self._registered, known_groups)
        self._device = Device(self._execute, self._assume, lambda size: loaded_bounds.most_programs(size, recorder))

    @contextmanager
    def caught(self) -> Iterator[None]:
        with launches_replaced(self._launch, self._autotuning.run), private.triton_calls_unwrapped():
            yield

    def _launch(self, kernel: Any, /, *args: Any, warmup: bool = False, **kwargs: Any) -> Compiled:
        if is_installed(kernel.fn.__code__.co_filename) and not is_pretended():
            raise RuntimeError("No CUDA GPUs: a library's kernel is launched as it would be on one")
        is_registered = id(kernel) in self._registered
        self.seen.were_launched = True
        if not warmup:
            self.seen.launched[kernel] = None
        try:
            compiled = launch(self._device, kernel, args, kwargs | {"warmup": warmup or is_registered})
        except CaptureError as error:
            raise self._recorder.refuse(error) from None
        except Exception:
            self.seen.has_failed = True
            raise
        if is_registered and not warmup:
            self._execute(compiled, compiled.arguments, [])
        return compiled

    def _execute(self, compiled: Compiled, arguments: dict[str, Any], sizes: Grid) -> None:
        self.seen.were_launched, self.seen.launched[compiled.kernel] = True, None
        if not is_pretended():
            self._assume(Assumption(Topic.SURROUNDINGS, "each tensor that a kernel gets is on the GPU"))
        on_the_host = host_tensors.current()
        for name, value in arguments.items():
            if on_the_host is not None and (origin := on_the_host.origin_of(getattr(value, "base", value))):
                self.seen.has_failed = True
                raise ValueError(f"Triton cannot access {name}, which {origin} puts on the CPU: give it a device")
        with torch.no_grad(), torch.autocast("cpu", enabled=False), private.without_cuda_autocast():
            if entry := self._registered.get(id(compiled.kernel)):
                values = {name: self._unversioned(value) for name, value in arguments.items()}
                self._references.run(entry, *arguments_for(entry.reference, values))
            else:
                self._note_descriptors(compiled)
                with private.without_function_modes():
                    self._lift(compiled, arguments, sizes)

    def _note_descriptors(self, compiled: Compiled) -> None:
        kinds = private.tree_leaves(compiled.build.source.signature)
        if compiled.build.front.makes_descriptors or any(kind.startswith("tensordesc") for kind in kinds):
            text = f"{compiled.kernel.__name__}'s descriptors get offsets that TMA takes"
            self._assume(
                Assumption(Topic.HARDWARE, f"{text}: the last a multiple of 16 bytes, and a store's not negative")
            )
        if not compiled.build.front.makes_descriptors:
            return
        text = f"the bases and strides of {compiled.kernel.__name__}'s descriptors are multiples of 16 bytes"
        self._assume(Assumption(Topic.HARDWARE, text))
        if isinstance(_allocation._allocator.get(), _allocation.NullAllocator) and models.current().has_tma:
            text = f"triton.set_allocator has been called, or else the launch of {compiled.kernel.__name__} raises"
            self._assume(Assumption(Topic.CALLER, text))

    def _unversioned(self, value: Any) -> Any:
        """A real launch does not tell autograd what it overwrites."""
        if not isinstance(value, torch.Tensor):
            return value
        window = self._recorder.window(value)
        return Symbolic.over(Window(window.memory, window.meta, None, window.replay))

    def _lift(self, compiled: Compiled, arguments: dict[str, Any], sizes: Grid) -> None:
        recorder, kernel, front = self._recorder, compiled.kernel, compiled.build.front
        site = without_the_launcher(recorder.provenance.site())._replace(in_kernel=True)
        buffers = Buffers(list(map(self._device.most_programs, sizes)), recorder)
        interpreter = Interpreter(recorder, buffers, site)
        values: dict[str, KernelValue] = {}
        try:
            for name, kind, value in compiled.passed(arguments):
                values[name] = self._argument(name, kind, value, buffers)
            interpreter.run(front.body, list(values.values()), sizes)
            buffers.check_races()
            for build in [compiled.build, *self._autotuning.other_builds]:
                warps.check(buffers, build)
        except OutOfBounds as fault:
            cause = _coverage(buffers, arguments, values, site).cause_of_stray(fault.pointer, fault.access)
            where = "" if cause.frame == fault.site.frame else f" ({fault.site.frame})"
            raise recorder.refuse(Fault(fault.cause + where, cause, fault.site)) from None
        except Fault as fault:
            raise recorder.refuse(fault) from None
        except CaptureError as error:
            frame = interpreter.ops.site.frame
            reason, line = f"{kernel.__name__} cannot be lifted: {error.cause}", frame.excerpt() if frame else None
            refusal = NotReplayable if isinstance(error, NotReplayable) else CaptureError
            raise recorder.refuse(refusal(reason, where=line, fix=error.fix or _registration_for(kernel))) from None
        recorder.history.suspicions += _coverage(buffers, arguments, values, site).suspicions()
        recorder.watched_variables = {}
        self.seen.read[kernel.__name__] = None
        self.seen.note(interpreter.ops.exercised)
        constants = (arguments.get(parameter.name) for parameter in kernel.params if parameter.is_constexpr)
        self.seen.block_sizes |= dict.fromkeys(value for value in constants if type(value) is int)
        self.seen.assumptions += buffers.assumptions
        self.seen.imprecisions += imprecisions_in(interpreter.executed.values(), buffers)
        self._autotuning.elements_written = buffers.elements_written()
        if front.asks_the_driver:
            self._assume(Assumption(Topic.SURROUNDINGS, driver_assumption()))

    def _assume(self, assumption: Assumption) -> None:
        self.seen.assumptions.append(assumption)

    def _argument(self, name: str, kind: str, value: Any, buffers: Buffers) -> KernelValue:
        """`kind` is the type that Triton compiled for."""
        if type(value) is Ragged:
            return self._pointer_to_rows(name, value, buffers)
        if isinstance(value, torch.Tensor):
            return buffers.pointer_to(self._recorder.window(value), name)
        if (address := address_behind(value)) is not None:
            return pointers.for_an_object(name, address, pointed_to(kind), self._recorder.addresses, buffers)
        if isinstance(value, Scalar):
            if kind not in _FLOATS and kind != "u1":
                text = f"a kernel's {name}, which depends on data, fits {kind}, and works as a constexpr if it is 1"
                buffers.assume(Topic.SURROUNDINGS, text)
            return value.tensor.reshape([1] * GRID_RANK).to(_FLOATS.get(kind, value.tensor.dtype))
        if kind in _FLOATS:
            is_widened = kind == "fp32" and any(buffer.flat.dtype == torch.float64 for buffer in buffers.all)
            return torch.full([1] * GRID_RANK, float(np.float32(value)) if is_widened else value, dtype=_FLOATS[kind])
        return known.constant(bool(value) if kind == "u1" else int(value), 0)

    def _pointer_to_rows(self, name: str, tensor: Ragged, buffers: Buffers) -> Pointer:
        """The number of rows depends on data. They lie as the first of the most that there can be."""
        layout, shapes = tensor.padding, self._recorder.shapes
        pieces, padded = layout.extents.get(0, ()), layout.padded
        is_a_start = len(layout.extents) == len(pieces) == 1 and shapes.sizes.range_of(pieces[0].start) == (0, 0)
        if not is_a_start or layout.is_unbounded or not padded.is_contiguous():
            raise CaptureError(f"the shape of {name} depends on data, other than in its number of rows")
        pointer = buffers.pointer_to(self._recorder.window(padded), name)
        number = as_a_scalar(tensor.shape[0]).tensor
        pointer.buffer.rows = Rows(number, int(padded.storage_offset()), max(math.prod(padded.shape[1:]), 1))
        return pointer


def _coverage(buffers: Buffers, arguments: dict[str, Any], values: dict[str, KernelValue], launch: Site) -> Coverage:
    given = {name: value for name, value in values.items() if isinstance(value, Pointer) and name in arguments}
    return Coverage(buffers, arguments | given, launch)


def _registration_for(kernel: Any) -> str:
    names = inspect.signature(written_as(kernel) or kernel.fn).parameters
    return (
        f"say what one launch does, in plain PyTorch:\n\n    @structeq.reference_for({kernel.__name__})\n"
        f"    def _({', '.join(names)}):\n        ..."
    )
