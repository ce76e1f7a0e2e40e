"""Programs that arrive as Python objects, and the checks that they share with files."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from structeq.core import private
from structeq.core.mesh import Mesh
from structeq.core.program import Bounds, Hooks, Inputs, Program, Role
from structeq.core.snapshot import Snapshot
from structeq.errors import LoadError
from structeq.loading.devices import object_mentions_cuda
from structeq.loading.sharded import on_a_rank, rank_contexts, together


class ObjectPair:
    """The counterpart of `FilePair` for programs that already exist."""

    files: list[Path] = []
    constants: dict[str, Any] = {}

    def __init__(
        self, reference: Any, production: Any, inputs: Any, hooks: Hooks, ranges: Any, mesh: Mesh | None = None
    ) -> None:
        if inputs is None and isinstance(reference, torch.export.ExportedProgram):
            inputs = example_inputs(reference)
        if isinstance(inputs, torch.Tensor):
            inputs = [inputs]
        if not isinstance(inputs, list | tuple) and not callable(inputs):
            raise LoadError(
                f"inputs is a {type(inputs).__name__}",
                fix="pass the program's positional arguments in a list, or a function that returns that list",
            )
        self._reference = program_from_object(reference, "reference")
        self._production = dataclasses.replace(program_from_object(production, "production"), hooks=hooks)
        if mesh is not None:
            self._production = together([on_a_rank(self._own(production), r) for r in rank_contexts(mesh.size)], mesh)
        self._inputs = Inputs(inputs if callable(inputs) else lambda: inputs, checked_ranges(ranges or {}))
        self._modules = [target for target in (reference, production) if isinstance(target, torch.nn.Module)]
        self._roots = {"reference": reference, "production": production, "inputs": inputs}
        self.is_for_gpu = any(map(object_mentions_cuda, (reference, production, inputs)))
        self.expects_loss_form = hasattr(production, "forward_backward")

    def tensors_on_a_gpu(self) -> list[torch.Tensor]:
        reached = Snapshot(self._roots).tensors.values() if torch.cuda.is_initialized() else ()
        return [tensor for tensor in reached if tensor.is_cuda]

    def _own(self, production: Any) -> Program:
        """Each rank has its own parameters."""
        if not isinstance(production, torch.nn.Module):
            return self._production
        return dataclasses.replace(
            self._production, construct=program_from_object(deepcopy(production), "production").construct
        )

    @contextmanager
    def opened(self) -> Iterator[None]:
        """Evaluation mode is set on the caller's own modules, and only for as long as the comparison lasts."""
        modes = [(module, module.training) for root in self._modules for module in root.modules()]
        try:
            yield
        finally:
            for module, training in modes:
                module.training = training

    def reference(self) -> tuple[Program, Inputs]:
        return self._reference, self._inputs

    def production(self) -> Program:
        return self._production


def program_from_object(target: Any, role: Role) -> Program:
    name = getattr(target, "__name__", type(target).__name__)
    if isinstance(target, str | Path):
        raise LoadError(f"the {role} is a path, {str(target)!r}", fix="use structeq.compare_files for files")
    if isinstance(target, torch.export.ExportedProgram):
        target = target.module()
    target = private.unwrap_compiled(target)
    if isinstance(target, type) and issubclass(target, torch.autograd.Function):
        target = target.apply
    return Program(role, name, target if isinstance(target, type) else lambda: target)


def example_inputs(exported: torch.export.ExportedProgram) -> Sequence[Any]:
    arguments, keywords = exported.example_inputs or (None, None)
    if arguments is None or keywords:
        raise LoadError(
            "the exported reference has no positional example inputs",
            fix="export it with all of its inputs in `args`",
        )
    return list(arguments)


def checked_hooks(convert_inputs: Any, convert_state_dict: Any, convert_outputs: Any, donated: Any) -> Hooks:
    hooks = Hooks(convert_inputs, convert_state_dict, convert_outputs, donated)
    for name in ("convert_inputs", "convert_state_dict", "convert_outputs"):
        if getattr(hooks, name) is not None and not callable(getattr(hooks, name)):
            raise LoadError(f"{name} is not a function", fix=f"define it with `def {name}(...)`")
    if not isinstance(donated, list | tuple | set) or not all(isinstance(name, str) for name in donated):
        raise LoadError(f"DONATED is {donated!r}", fix='list argument names, as in DONATED = ["logits"]')
    return hooks


def checked_ranges(ranges: Any) -> dict[str, Bounds]:
    fix = 'map names to inclusive bounds, as in RANGES = {"variance": (0, None)}'
    if not isinstance(ranges, Mapping):
        raise LoadError(f"RANGES is a {type(ranges).__name__}", fix=fix)
    for name, bounds in ranges.items():
        is_pair = isinstance(name, str) and isinstance(bounds, list | tuple) and len(bounds) == 2
        if not is_pair or not all(end is None or (isinstance(end, int | float) and end == end) for end in bounds):
            raise LoadError(f"RANGES gives {bounds!r} for {name!r}", fix=fix)
        if None not in bounds and bounds[0] > bounds[1]:
            raise LoadError(f"RANGES gives the empty range {bounds!r} for {name!r}", fix="put the lower bound first")
    return {name: (low, high) for name, (low, high) in ranges.items()}
