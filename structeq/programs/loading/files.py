"""The two-file convention."""

from __future__ import annotations

import ast
import copy
import dataclasses
import functools
import linecache
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from structeq.errors import LoadError
from structeq.ir.mesh import Mesh
from structeq.programs.calling import split_arguments
from structeq.programs.loading.choice import Choice, check_is_not_overlooked, chosen_in, misspelt_backward
from structeq.programs.loading.dispatcher import earlier_definitions
from structeq.programs.loading.environment import Environment
from structeq.programs.loading.gpu_mentions import file_mentions_cuda
from structeq.programs.loading.holders import Holder
from structeq.programs.loading.isolation import Isolation
from structeq.programs.loading.objects import checked_hooks, checked_ranges, example_inputs, program_from_object
from structeq.programs.loading.overrides import Source, assigned_by, resolve, siblings_of
from structeq.programs.loading.reach import objects_reached
from structeq.programs.loading.script import Script, existing_file
from structeq.programs.loading.sharded import RankPrograms, checked_mesh, on_a_rank, rank_context, together
from structeq.programs.loading.watch import Watch
from structeq.programs.pins import checked_pins
from structeq.programs.program import Inputs, Program, Role, running_users_code
from structeq.programs.references import Registration, registrations, scoped_registrations
from structeq.runtime import private
from structeq.runtime.source import is_installed, short_path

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
        self._reference_choice: Choice | None = None
        self._init_inputs: Callable[[], Any] | None = None
        self._argument_holders: set[Holder] = set()
        sources = [script.source for script in self.scripts.values()]
        siblings = [sibling for script in self.scripts.values() if overrides for sibling in _siblings_of(script)]
        self.settings = resolve(overrides, sources, siblings)

    def with_overrides(self, overrides: Mapping[str, Any]) -> FilePair:
        paths = self.paths
        other = FilePair(paths["reference"], paths["production"], self.with_files, {**self.overrides, **overrides})
        other.scripts |= {role: Script(own.path, own.text) for role, own in self.scripts.items() if own.text}
        return other

    @contextmanager
    def edited(self, text: str) -> Iterator[None]:
        """Meanwhile production is loaded from this text. Its file stays as it is."""
        script, environments = self.scripts["production"], list(self._environments)
        try:
            with scoped_registrations(lambda file: file == str(script.path)):
                self.scripts["production"] = Script(script.path, text)
                yield
        finally:
            self.scripts["production"], self._environments = script, environments
            linecache.cache.pop(str(script.path), None)

    def with_production(self, path: Path) -> FilePair:
        return FilePair(self.paths["reference"], path, self.with_files, self.overrides)

    @property
    def sources(self) -> list[Source]:
        """Of both files, of those given with them, and of the siblings that they import."""
        scripts = (*self.scripts.values(), *self._extras)
        return [source for script in scripts for source in (script.source, *_siblings_of(script))]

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
        """The integers that the reference writes as numbers or takes from a sibling, which are usually its sizes."""
        if "reference" not in self.scripts:
            return {}
        script = self.scripts["reference"]
        return self._integers_in(script, _siblings_of(script))

    @property
    def own_constants(self) -> dict[str, Any]:
        """Those of the reference and of the siblings that it imports itself, for which no whole project is parsed."""
        if "reference" not in self.scripts:
            return {}
        script = self.scripts["reference"]
        return self._integers_in(script, _siblings_of(script, directly=True))

    def _integers_in(self, script: Script, siblings: list[Source]) -> dict[str, Any]:
        names, is_used = vars(self._reference_module), script.source.mentions.issuperset
        values = {name: names.get(name) for name in script.literals}
        for source in (script.source, *siblings):
            written = source.numbers | self.settings.by_file.get(source.path, {})
            values = {name: value for name, value in written.items() if is_used(name.split(".")[:1])} | values
        return {name: value for name, value in values.items() if type(value) is int}

    @property
    def sizes_of_inputs(self) -> list[str]:
        """The constants that `get_inputs` names."""
        tree = self.scripts["reference"].tree if "reference" in self.scripts else ast.Module([], [])
        own = (s for s in tree.body if getattr(s, "name", None) == "get_inputs" or "get_inputs" in assigned_by(s))
        named = {node.id for statement in own for node in ast.walk(statement) if isinstance(node, ast.Name)}
        return [name for name in self.own_constants if name in named]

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

    @functools.cached_property
    def _watch(self) -> Watch:
        return Watch()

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
        module, environment = self._import(self.scripts["reference"], "reference")
        self._reference_module = module
        if not callable(getattr(module, "get_inputs", None)):
            raise LoadError(
                f"{short_path(str(path))} has no get_inputs()",
                fix="add `def get_inputs(): return [...]`, with an example of each argument of the program",
            )
        self._init_inputs = getattr(module, "get_init_inputs", None)
        pinned = checked_pins(getattr(module, "PINNED", ()))
        inputs = Inputs(module.get_inputs, checked_ranges(getattr(module, "RANGES", {})), pinned)
        return self._program(module, environment, "reference"), inputs

    def production(self) -> Program:
        if "production" not in self.scripts:
            return _archived(_load_archive(self.paths["production"]), "production", self.paths["production"])
        axes = self.overrides.get("MESH", self.scripts["production"].literal("MESH"))
        if axes is None:
            with rank_context(0, Mesh({}, {}))() if "MESH" in self.scripts["production"].constants else nullcontext():
                program, names = self._production(self.scripts["production"].up_to("MESH"))
            if (axes := names.get("MESH")) is None and "PLACEMENTS" in names:
                raise LoadError("production has PLACEMENTS, but no MESH", fix='declare one, as in MESH = {"tp": 2}')
            if axes is None:
                return program()
        mesh, job, declared = checked_mesh(axes, {}), Isolation(self._watch), []

        def load(number: int) -> Program:
            with (rank := rank_context(number, mesh))():
                program, names = self._production(self.scripts["production"], job)
            declared.append(names.get("PLACEMENTS", {}))
            return on_a_rank(program(), rank)

        programs = RankPrograms(load, mesh.size)
        return together(
            programs, dataclasses.replace(mesh, declared=checked_mesh(axes, declared[-1]).declared), job.active
        )

    def _production(self, source: Script, job: Isolation | None = None) -> tuple[Callable[[], Program], dict[str, Any]]:
        if len(self._environments) <= ("reference" in self.scripts):
            self._trusted, self._ops = set(registrations()), private.custom_ops()
        module, environment = self._import(source, "production", job)
        if "reference" in self.scripts:
            self._environments[0].changes |= earlier_definitions(self._ops)
        own = set(registrations())
        for script in self._extras:
            environment.folders += [folder for folder in script.folders if folder not in environment.folders]
            script.run(environment)
        self._trusted |= set(registrations()) - own
        names = vars(module)
        hooks = checked_hooks(
            names.get("convert_inputs"),
            names.get("convert_state_dict"),
            names.get("convert_outputs"),
            names.get("DONATED", ()),
        )
        return lambda: dataclasses.replace(self._program(module, environment, "production"), hooks=hooks), names

    def _import(self, script: Script, role: Role, job: Isolation | None = None) -> tuple[ModuleType, Environment]:
        environment = Environment(self._watch, script.path, script.folders, job)
        environment.constants, environment.shares_modules = self.settings, role == "reference"
        if self._environments and "reference" in self.scripts:  # each rank has siblings of its own
            environment.share_modules_of(self._environments[0])
        self._environments.append(environment)
        return script.run(environment), environment

    def _program(self, module: ModuleType, environment: Environment, role: Role) -> Program:
        name = short_path(str(self.paths[role]))
        choice = chosen_in(module, role, name)
        if role == "reference":
            self._reference_choice = choice
        elif self._reference_choice and module is not self._reference_module:
            theirs = self._environments[0].changes
            patches = [new for place, new in environment.changes.items() if callable(new) and place not in theirs]
            check_is_not_overlooked(module, choice, self._reference_choice, patches, name)

        def construct() -> Any:
            if choice.is_made:
                return choice.thing
            args, kwargs = self._constructor_arguments(environment)
            with environment.constructing(kept=self._argument_holders):
                return choice.thing(*args, **kwargs)

        return Program(
            role,
            name,
            construct,
            environment=environment.active,
            namespaces=[vars(own) for own in environment.modules.values()],
            title=choice.title,
            replaced_kernels=environment.replaced_kernels,
            misspelt_backward=misspelt_backward(module, choice),
        )

    def _constructor_arguments(self, receiver: Environment) -> tuple[Sequence[Any], Mapping[str, Any]]:
        """They are the reference's, as it sees them, whatever the receiver has changed elsewhere."""
        if self._init_inputs is None or self._reference_choice is None:
            return (), {}
        reference = self._environments[0]
        with reference.active(), reference.unconstructed():
            with running_users_code("get_init_inputs"):
                arguments = self._init_inputs()
            self._argument_holders.update(self._watch.add_objects([arguments]))
            reached = objects_reached([arguments])
            seen = {place: value for place, value in reference.has_changed().items() if id(place[0].owner) in reached}
        if receiver is not reference:
            receiver.adopt(seen)
        if not isinstance(arguments, list | tuple | Mapping):
            raise LoadError(
                f"get_init_inputs() returned a {type(arguments).__name__}",
                fix="return Model's arguments in a list, or in a dict by name",
            )
        args, kwargs = split_arguments(self._reference_choice.thing, arguments)
        return [_own_copy(value) for value in args], {name: _own_copy(v) for name, v in (kwargs or {}).items()}


def _own_copy(argument: Any) -> Any:
    return copy.copy(argument) if type(argument) in (list, dict) else argument


def _siblings_of(script: Script, directly: bool = False) -> list[Source]:
    return siblings_of(script.source, [*script.folders, os.getcwd()], directly)


def _load_archive(path: Path) -> torch.export.ExportedProgram:
    try:
        return torch.export.load(path)
    except Exception as error:
        raise LoadError(
            f"{short_path(str(path))} is not an exported program: {error}", fix="write it with torch.export.save"
        ) from error


def _archived(exported: torch.export.ExportedProgram, role: Role, path: Path) -> Program:
    return dataclasses.replace(program_from_object(exported, role), name=short_path(str(path)))
