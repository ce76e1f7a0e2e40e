"""The two-file convention."""

from __future__ import annotations

import copy
import dataclasses
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch

from structeq.core.program import Inputs, Program, Role, running_users_code
from structeq.core.references import Registration, registrations, scoped_registrations
from structeq.core.source import is_installed, short_path
from structeq.errors import LoadError
from structeq.loading.devices import file_mentions_cuda
from structeq.loading.environment import Environment
from structeq.loading.objects import checked_hooks, checked_ranges, example_inputs, program_from_object
from structeq.loading.script import Script, existing_file
from structeq.loading.sharded import checked_mesh, on_a_rank, rank_contexts, together

PathLike = str | os.PathLike[str]


class FilePair:
    """Loads each side on demand, so that the reference can be traced before production is imported."""

    def __init__(
        self, reference: PathLike, production: PathLike, with_files: Sequence[PathLike], overrides: Mapping[str, Any]
    ) -> None:
        self.paths = {"reference": existing_file(reference), "production": existing_file(production)}
        self.scripts = {role: Script(path) for role, path in self.paths.items() if path.suffix != ".pt2"}
        self._extras = [Script(existing_file(path)) for path in with_files]
        self.overrides = overrides
        self._environments: list[Environment] = []
        self._trusted: set[Registration] = set()
        self._init_inputs: Callable[[], Any] = list
        constants = {name for script in self.scripts.values() for name in script.constants}
        if unknown := sorted(overrides.keys() - constants):
            raise LoadError(
                f"cannot set {', '.join(unknown)}: neither file assigns it at module level",
                fix=f"choose among {', '.join(sorted(constants))}" if constants else None,
            )

    def with_overrides(self, overrides: Mapping[str, Any]) -> FilePair:
        return FilePair(
            self.paths["reference"], self.paths["production"], self.with_files, {**self.overrides, **overrides}
        )

    def with_production(self, path: Path) -> FilePair:
        return FilePair(self.paths["reference"], path, self.with_files, self.overrides)

    @property
    def with_files(self) -> list[Path]:
        return [script.path for script in self._extras]

    def vouches_for(self, entry: Registration) -> bool:
        """Whether it was made by an installed library, by a `--with` file, or before production was imported."""
        return entry in self._trusted or is_installed(entry.frame.file) or Path(entry.frame.file) in self.with_files

    @property
    def files(self) -> list[Path]:
        """Every file that was read, and that an output must not replace."""
        modules = (module for environment in self._environments for module in environment.modules.values())
        siblings = [Path(file) for module in modules if (file := vars(module).get("__file__"))]
        return [*self.paths.values(), *self.with_files, *siblings]

    @property
    def constants(self) -> dict[str, Any]:
        """The reference's module-level integers that are written as numbers, which are usually its sizes."""
        names = self.scripts["reference"].literals if "reference" in self.scripts else ()
        values = {name: vars(self._reference_module).get(name) for name in names}
        return {name: value for name, value in values.items() if type(value) is int}

    @property
    def is_for_gpu(self) -> bool:
        return any(file_mentions_cuda(script.tree, script.path.parent) for script in self.scripts.values())

    def tensors_on_a_gpu(self) -> list[torch.Tensor]:
        """None, since files make their tensors while they are compared."""
        return []

    @property
    def expects_loss_form(self) -> bool:
        """A guess, made without running production's file."""
        return "production" in self.scripts and self.scripts["production"].defines("forward_backward")

    @contextmanager
    def opened(self) -> Iterator[None]:
        self._environments = []
        with scoped_registrations(lambda file: any(environment.owns(file) for environment in self._environments)):
            yield

    def reference(self) -> tuple[Program, Inputs]:
        path = self.paths["reference"]
        if "reference" not in self.scripts:
            exported = _load_archive(path)
            return _archived(exported, "reference", path), Inputs(lambda: example_inputs(exported))
        module, environment = self._import(self.scripts["reference"])
        self._reference_module = module
        if not callable(getattr(module, "get_inputs", None)):
            raise LoadError(
                f"{short_path(str(path))} has no get_inputs()",
                fix="add `def get_inputs(): return [...]`, with an example of each argument of the program",
            )
        if hasattr(module, "get_init_inputs"):
            self._init_inputs = module.get_init_inputs
        inputs = Inputs(module.get_inputs, checked_ranges(getattr(module, "RANGES", {})))
        return self._program(module, environment, "reference", ("Model",)), inputs

    def production(self) -> Program:
        if "production" not in self.scripts:
            return _archived(_load_archive(self.paths["production"]), "production", self.paths["production"])
        axes = self.overrides.get("MESH", self.scripts["production"].literal("MESH"))
        if axes is None:
            with rank_contexts(1)[0]() if "MESH" in self.scripts["production"].constants else nullcontext():
                program, names = self._production(self.scripts["production"].up_to("MESH"))
            if (axes := names.get("MESH")) is None and "PLACEMENTS" in names:
                raise LoadError("production has PLACEMENTS, but no MESH", fix='declare one, as in MESH = {"tp": 2}')
            if axes is None:
                return program()
        programs = []
        for rank in rank_contexts(checked_mesh(axes, {}).size):
            with rank():
                program, names = self._production(self.scripts["production"])
            programs.append(on_a_rank(program(), rank))
        return together(programs, checked_mesh(axes, names.get("PLACEMENTS", {})))

    def _production(self, source: Script) -> tuple[Callable[[], Program], dict[str, Any]]:
        if len(self._environments) <= ("reference" in self.scripts):
            self._trusted = set(registrations())
        module, environment = self._import(source)
        own = set(registrations())
        for script in self._extras:
            environment.folders += [
                folder for folder in script.environment().folders if folder not in environment.folders
            ]
            script.run(environment, {})
        self._trusted |= set(registrations()) - own
        names = vars(module)
        hooks = checked_hooks(
            names.get("convert_inputs"),
            names.get("convert_state_dict"),
            names.get("convert_outputs"),
            names.get("DONATED", ()),
        )
        classes = ("ModelNew", "Model")
        return lambda: dataclasses.replace(
            self._program(module, environment, "production", classes), hooks=hooks
        ), names

    def _import(self, script: Script) -> tuple[ModuleType, Environment]:
        environment = script.environment()
        for earlier in self._environments[: "reference" in self.scripts]:  # each rank has siblings of its own
            environment.share_modules_of(earlier)
        self._environments.append(environment)
        return script.run(environment, self.overrides), environment

    def _program(self, module: ModuleType, environment: Environment, role: Role, classes: Sequence[str]) -> Program:
        name = short_path(str(self.paths[role]))
        functions = {key: vars(module).get(key) for key in ("forward", "backward", "forward_backward")}
        cls = next((vars(module)[key] for key in classes if key in vars(module)), None)
        has_functions = functions["forward"] or functions["forward_backward"]
        if cls is None and not has_functions:
            raise LoadError(
                f"{name} defines no program",
                fix=f"define a class {classes[0]}, or a function `forward` or `forward_backward`",
            )
        is_imported = getattr(cls, "__module__", None) != module.__name__
        uses_functions = cls is None or (has_functions and is_imported and "ModelNew" not in vars(module))

        def construct() -> Any:
            if uses_functions:
                return SimpleNamespace(**functions)
            assert cls is not None
            return cls(*self._constructor_arguments())

        namespaces = [vars(own) for own in environment.modules.values()]
        return Program(role, name, construct, environment=environment.active, namespaces=namespaces)

    def _constructor_arguments(self) -> Sequence[Any]:
        with running_users_code("get_init_inputs"):
            arguments = self._init_inputs()
        if not isinstance(arguments, list | tuple):
            raise LoadError(
                f"get_init_inputs() returned a {type(arguments).__name__}", fix="return a list of Model's arguments"
            )
        return [copy.copy(argument) if type(argument) in (list, dict) else argument for argument in arguments]


def _load_archive(path: Path) -> torch.export.ExportedProgram:
    try:
        return torch.export.load(path)
    except Exception as error:
        raise LoadError(
            f"{short_path(str(path))} is not an exported program: {error}", fix="write it with torch.export.save"
        ) from error


def _archived(exported: torch.export.ExportedProgram, role: Role, path: Path) -> Program:
    return dataclasses.replace(program_from_object(exported, role), name=short_path(str(path)))
