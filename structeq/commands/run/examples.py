"""Building the reference and its inputs for real, and declaring the variables that both programs are run on."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import torch

from structeq.errors import CaptureError, LoadError
from structeq.frontends.tracer import Tracer
from structeq.ir.evaluate import constant_value
from structeq.ir.graph import Variable
from structeq.options import Options
from structeq.programs.program import Inputs, Program
from structeq.programs.signature import Signature
from structeq.runtime import private
from structeq.runtime.limits import physical_memory
from structeq.tracing.pairing import pair_state
from structeq.tracing.recorder import Recorder
from structeq.tracing.variables import declare_signature

_COPIES = 12  # of the variables that a run holds, with gradients and float64


class _MemoryGuard(private.DispatchMode):
    """Stops a constructor before it fills the machine's memory."""

    def __init__(self) -> None:
        super().__init__()
        self._bytes_left = physical_memory() // _COPIES

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs and not any(isinstance(leaf, torch.Tensor) for leaf in private.tree_leaves(args)):
            options = kwargs | {"device": torch.device("meta"), "pin_memory": None}
            self._bytes_left -= op(*args, **options | ({"generator": None} if "generator" in kwargs else {})).nbytes
            if self._bytes_left < 0:
                raise LoadError(
                    "the programs are too large to run in this machine's memory", fix="shrink them with --set"
                )
        return op(*args, **kwargs)


def signature_of(reference: Program, inputs: Inputs, options: Options) -> Signature:
    with reference.environment(), _MemoryGuard():
        instance, examples = reference.build(options.evaluation_mode), inputs.examples()
    return declare_signature(Recorder(), instance, inputs, examples, options, {})


def paired(reference: Program, inputs: Inputs, production: Program, signature: Signature) -> Signature:
    if production.hooks.convert_state_dict:
        return dataclasses.replace(signature)
    with production.environment():
        instance = production.build(signature.evaluation_mode)
    shapes = {name: tensor.shape for name, tensor in instance.state().items()}
    if any(shapes.get(name) != variable.meta.shape for name, variable in signature.state.items()):
        with contextlib.suppress(CaptureError):  # on a real GPU, the values must do without the constructors' ops
            tracer = Tracer(Options(evaluation_mode=signature.evaluation_mode))
            traced = tracer.signature(tracer.build(reference), inputs)
            traced = tracer.paired(tracer.build(production), traced)
            return dataclasses.replace(signature, pairing=traced.pairing, moves=traced.moves)
    with production.environment():
        return pair_state(Recorder(), instance, signature, {})


class RealExamples(dict[Variable, torch.Tensor]):
    """The user's own values, and normally distributed output gradients."""

    def __missing__(self, variable: Variable) -> torch.Tensor:
        if variable.example is not None:
            self[variable] = constant_value(variable.example)
        else:
            with private.outside_modes():
                generator = torch.Generator().manual_seed(len(self))
                normal = torch.randn(variable.meta.shape, generator=generator, dtype=torch.float32, device="cpu")
                self[variable] = normal.to(variable.meta.dtype)
        return self[variable]
