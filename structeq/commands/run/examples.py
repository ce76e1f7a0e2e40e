"""Building the reference and its inputs for real, and declaring the variables that both programs are run on."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from structeq.errors import LoadError
from structeq.ir.evaluate import constant_value
from structeq.ir.graph import Variable
from structeq.options import Options
from structeq.programs.program import Inputs, Program
from structeq.programs.signature import Signature
from structeq.runtime import private
from structeq.runtime.limits import physical_memory
from structeq.tracing.recorder import Recorder
from structeq.tracing.variables import declare_signature, pair_state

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
    return declare_signature(Recorder(), instance, examples, inputs.ranges, options)


def paired(production: Program, signature: Signature) -> Signature:
    if production.mesh is not None:
        raise LoadError("production has a MESH, and `run` executes one process", fix="use `structeq compare`")
    if production.hooks.convert_state_dict:
        return dataclasses.replace(signature)
    with production.environment():
        return pair_state(Recorder(), production.build(signature.evaluation_mode), signature)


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
