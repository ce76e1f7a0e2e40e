"""Programs that arrive as Python objects, and the checks that they share with files."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

from structeq.errors import LoadError
from structeq.ir.mesh import Mesh
from structeq.programs.loading.gpu_mentions import object_mentions_cuda
from structeq.programs.loading.isolation import Isolation
from structeq.programs.loading.sharded import RankPrograms, on_a_rank, rank_context, together
from structeq.programs.loading.watch import Watch
from structeq.programs.program import Bounds, Hooks, Inputs, Program, Role
from structeq.programs.snapshot import Snapshot
from structeq.runtime import private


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
        if not isinstance(inputs, list | tuple | Mapping) and not callable(inputs):
            raise LoadError(
                f"inputs is a {type(inputs).__name__}",
                fix="pass the program's arguments in a list, or in a dict by name, or a function that returns either",
            )
        self._programs = program_from_object(reference, "reference"), program_from_object(production, "production")
        self._hooks, self._mesh = hooks, mesh
        self._inputs = Inputs(inputs if callable(inputs) else lambda: inputs, checked_ranges(ranges or {}))
        self._roots = {"reference": reference, "production": production, "inputs": inputs}
        self.is_for_gpu = any(map(object_mentions_cuda, (reference, production, inputs)))
        self.expects_loss_form = hasattr(production, "forward_backward")

    def tensors_on_a_gpu(self) -> list[torch.Tensor]:
        reached = Snapshot(self._roots).tensors.values() if torch.cuda.is_initialized() else ()
        return [tensor for tensor in reached if tensor.is_cuda]

    @functools.cached_property
    def _watch(self) -> Watch:
        watch = Watch()
        watch.add_objects([*self._roots.values(), *vars(self._hooks).values()])
        return watch

    @contextmanager
    def opened(self) -> Iterator[None]:
        """What a side changes, such as evaluation mode on the caller's own modules, lasts only while that side runs."""
        yield

    def reference(self) -> tuple[Program, Inputs]:
        return _isolated(self._programs[0], Isolation(self._watch)), self._inputs

    def production(self) -> Program:
        isolation = Isolation(self._watch)
        program = dataclasses.replace(_isolated(self._programs[1], isolation), hooks=self._hooks)
        if self._mesh is None:
            return program
        mesh, target = dataclasses.replace(self._mesh, questions=set()), self._roots["production"]

        def load(number: int) -> Program:
            rank = on_a_rank(program, rank_context(number, mesh))
            if not isinstance(target, torch.nn.Module):
                return rank
            self._watch.add_objects([copy := deepcopy(target)])  # each rank has its own parameters
            return dataclasses.replace(rank, construct=program_from_object(copy, "production").construct)

        return together(RankPrograms(load, mesh.size), mesh, isolation.active)


def _isolated(program: Program, isolation: Isolation) -> Program:
    def construct() -> Any:
        with isolation.constructing():
            return program.construct()

    return dataclasses.replace(
        program,
        construct=construct if isinstance(program.construct, type) else program.construct,
        environment=isolation.active,
        replaced_kernels=isolation.replaced_kernels,
    )


def program_from_object(target: Any, role: Role) -> Program:
    source = private.unwrap_compiled(target)
    name = getattr(source, "__name__", type(source).__name__)
    if isinstance(target, str | Path):
        raise LoadError(f"the {role} is a path, {str(target)!r}", fix="use structeq.compare_files for files")
    if isinstance(target, torch.export.ExportedProgram):
        target = target.module()
    if isinstance(target, type) and issubclass(target, torch.autograd.Function):
        target = target.apply
    return Program(role, name, target if isinstance(target, type) else lambda: target, title=name)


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
