"""Catching the launches of Triton kernels while a program is traced."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import triton
from triton.compiler.errors import CompilationError
from triton.runtime.autotuner import Autotuner

from structeq.core import private
from structeq.core.assumptions import Assumption, Topic
from structeq.core.cuda import is_pretended
from structeq.core.findings import Imprecision
from structeq.core.kernels import arguments_for, arguments_of, kernel_in
from structeq.core.patching import patched
from structeq.core.references import registrations
from structeq.core.scalar import Scalar
from structeq.core.source import Site, is_installed
from structeq.errors import CaptureError, Fault
from structeq.tracing.fused import References
from structeq.tracing.kernels import known, retiling
from structeq.tracing.kernels.blocks import Value
from structeq.tracing.kernels.buffers import Buffers, OutOfBounds, Pointer
from structeq.tracing.kernels.compiled import Compiled
from structeq.tracing.kernels.compiling import lifted_arguments
from structeq.tracing.kernels.coverage import Coverage
from structeq.tracing.kernels.interpreter import Interpreter
from structeq.tracing.kernels.ir import Region
from structeq.tracing.kernels.known import GRID_RANK, NotAffine
from structeq.tracing.launched import Kernels, Tuning
from structeq.tracing.memory import Window
from structeq.tracing.recorder import Recorder
from structeq.tracing.symbolic import Symbolic

_MAX_GRID = 65_535  # on CUDA, along the second and third axes
_TF32 = "tl.dot rounds float32 operands to TF32, which has 10 bits of mantissa"


class Launches:
    def __init__(self, recorder: Recorder, references: References, tuning: Tuning) -> None:
        self._recorder, self._references, self._tuning = recorder, references, tuning
        self._tuners: dict[str, Any] = {}
        self._registered = {id(kernel): entry for entry in registrations() if (kernel := kernel_in(entry.target))}
        self.seen = Kernels()

    @contextmanager
    def caught(self) -> Iterator[None]:
        with (
            patched(triton.JITFunction, run=lambda kernel, *args, **kwargs: self._launch(kernel, *args, **kwargs)),
            patched(Autotuner, run=lambda tuner, *args, **kwargs: self._tune(tuner, *args, **kwargs)),
            private.triton_ops_opened(self._recorder.replacements),
        ):
            yield

    def _tune(self, tuner: Any, /, *args: Any, **kwargs: Any) -> None:
        with patched(tuner, nargs=dict(zip(tuner.arg_names, args))):
            configurations = tuner.prune_configs(kwargs) if len(tuner.configs) > 1 else tuner.configs
            # Warps and stages do not change what a kernel computes.
            distinct = list({repr(own.kwargs): own for own in configurations}.values())
            name = self._name_of(tuner)
            chosen = distinct[self._tuning.choices.get(name, 0) % len(distinct)]
            if id(kernel_in(tuner)) not in self._registered:
                own = [configuration.kwargs for configuration in distinct]
                self.seen.configurations[name] = max(own, self.seen.configurations.get(name, []), key=len)
            self.seen.is_timed |= len(configurations) > 1
            arguments, tuner.best_config = tuner.nargs | kwargs | chosen.all_kwargs(), chosen
            for is_timing in (True, False) if self._tuning.times_first and len(configurations) > 1 else (False,):
                if chosen.pre_hook is not None:
                    chosen.pre_hook(arguments)
                if is_timing:
                    tuner.pre_hook(arguments)
                tuner.fn.run(*args, **kwargs, **chosen.all_kwargs())
                if is_timing:
                    tuner.post_hook(arguments, exception=None)
                    tuner.pre_hook(arguments, reset_only=True)

    def _name_of(self, tuner: Any) -> str:
        name: str = kernel_in(tuner).__name__
        while self._tuners.setdefault(name, tuner) is not tuner:
            name += "'"
        return name

    def _launch(self, kernel: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> Compiled:
        if is_installed(kernel.fn.__code__.co_filename) and not is_pretended():
            raise RuntimeError("No CUDA GPUs: a library's kernel is launched as it would be on one")
        arguments = arguments_of(kernel, args, kwargs)
        compiled = Compiled(kernel, arguments, self._assume)
        if warmup:
            return compiled
        self.seen.were_launched, self.seen.launched[kernel] = True, None
        with torch.no_grad(), torch.autocast("cpu", enabled=False), private.without_cuda_autocast():
            if entry := self._registered.get(id(kernel)):
                values = {name: self._unversioned(value) for name, value in arguments.items()}
                self._references.run(entry, *arguments_for(entry.reference, values))
            else:
                sizes = [*(grid(arguments) if callable(grid) else grid), 1, 1][:GRID_RANK]
                self._lift(kernel, arguments, [int(size) for size in sizes])
        return compiled

    def _unversioned(self, value: Any) -> Any:
        """A real launch does not tell autograd what it overwrites."""
        if not isinstance(value, torch.Tensor):
            return value
        window = self._recorder.window(value)
        return Symbolic.over(Window(window.memory, window.meta, None, window.replay))

    def _lift(self, kernel: Any, arguments: dict[str, Any], sizes: list[int]) -> None:
        if 0 in sizes:
            return
        recorder, buffers = self._recorder, Buffers(sizes)
        launch = recorder.provenance.site()._replace(in_kernel=True)
        interpreter = Interpreter(recorder, buffers, launch)
        examples = {name: _example(value) for name, value in arguments.items()}
        values: dict[str, Value] = {}
        try:
            if fixed := [p.name for p in kernel.params if p.is_constexpr and isinstance(arguments[p.name], Scalar)]:
                raise CaptureError(f"its constexpr {fixed[0]} depends on data")
            body, names = lifted_arguments(kernel, examples)
            values = {name: self._argument(name, arguments[name], buffers) for name in names}
            _run(interpreter, buffers, body, list(values.values()))
        except CompilationError as error:
            raise RuntimeError(f"{kernel.__name__} does not compile: {error}") from None
        except OutOfBounds as fault:
            cause = _coverage(buffers, arguments, values, launch).cause_of_stray(fault.pointer, fault.access)
            where = "" if cause.frame == fault.site.frame else f" ({fault.site.frame})"
            raise recorder.refuse(Fault(fault.cause + where, cause)) from None
        except Fault as fault:
            raise recorder.refuse(fault) from None
        except CaptureError as error:
            frame = interpreter.site.frame
            reason, line = f"{kernel.__name__} cannot be lifted: {error.cause}", frame.excerpt() if frame else None
            raise recorder.refuse(
                CaptureError(reason, where=line, fix=error.fix or _registration_for(kernel))
            ) from None
        recorder.history.suspicions += _coverage(buffers, arguments, values, launch).suspicions()
        self.seen.read[kernel.__name__] = None
        for text in interpreter.assumptions:
            self._assume(text)
        for frame in buffers.unordered_loads:
            self._assume(
                f"the load at {frame} sees what other lanes have stored, although no tl.debug_barrier() orders them"
            )
        if max(sizes[1:]) > _MAX_GRID:
            self._assume(f"the device can launch {kernel.__name__} on a grid of {sizes}: CUDA cannot")
        instead = "multiplies in float32"
        self.seen.imprecisions += [
            Imprecision("rounding", site, _TF32, None, instead, 0.1) for site in interpreter.tf32_sites
        ]

    def _assume(self, text: str) -> None:
        self.seen.assumptions.append(Assumption(Topic.HARDWARE, text))

    def _argument(self, name: str, value: Any, buffers: Buffers) -> Value:
        if isinstance(value, torch.Tensor):
            return buffers.pointer_to(self._recorder.window(value), name)
        if isinstance(value, Scalar):
            return value.tensor.reshape([1] * GRID_RANK)
        return (
            torch.full([1] * GRID_RANK, value, dtype=torch.float32)
            if isinstance(value, float)
            else known.constant(value, 0)
        )


def _run(interpreter: Interpreter, buffers: Buffers, body: Region, arguments: list[Value]) -> None:
    try:
        interpreter.run(body, arguments)
        buffers.check_races()
    except NotAffine as refusal:
        has_written = any(access.kind != "reads" for buffer in buffers.all for access in buffer.accesses)
        width, site = refusal.divisor or 0, interpreter.site
        parts = retiling.retiled(body, buffers.sizes, width) if width > 0 and not has_written else None
        if parts is None:
            raise
        buffers.restart((parts[-1].grid[0].stop, 1, 1))
        try:
            for part in parts:
                buffers.grid = part.grid
                interpreter.run(part.body, arguments)
            buffers.check_races()
            retiling.check_lanes_are_apart(buffers, parts)
        except CaptureError:  # it would name programs that the real launch does not have
            interpreter.site = site
            raise refusal from None


def _example(value: Any) -> Any:
    """A number that depends on data is compiled for as any other of its type."""
    if not isinstance(value, Scalar):
        return value
    return 1.0 if value.tensor.is_floating_point() else 1


def _coverage(buffers: Buffers, arguments: dict[str, Any], values: dict[str, Value], launch: Site) -> Coverage:
    pointers = {name: value for name, value in values.items() if isinstance(value, Pointer)}
    return Coverage(buffers, arguments | pointers, launch)


def _registration_for(kernel: Any) -> str:
    return (
        f"say what one launch does, in plain PyTorch:\n\n    @structeq.reference_for({kernel.__name__})\n"
        f"    def _({', '.join(kernel.arg_names)}):\n        ..."
    )
