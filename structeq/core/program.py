"""A program as loading hands it to the other stages."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from structeq.core.settings import seed_generators
from structeq.core.snapshot import Snapshot
from structeq.core.source import users_line
from structeq.errors import LoadError, ProgramError, StructeqError

Role = Literal["reference", "production"]
Form = Literal["autograd", "explicit", "loss"]
Bounds = tuple[float | None, float | None]

BUILD_SEED = 0
"""Both programs are constructed under this seed, so that equal initialisation gives equal tensors."""


@dataclass(frozen=True)
class Hooks:
    """How production's layout differs from the reference's."""

    convert_inputs: Callable[..., Any] | None = None
    convert_state_dict: Callable[[dict[str, torch.Tensor]], Mapping[str, torch.Tensor]] | None = None
    convert_outputs: Callable[[Any], Any] | None = None
    donated: Sequence[str] = ()


@dataclass(frozen=True)
class Program:
    role: Role
    name: str  # a path, or a description of the object
    construct: Callable[[], Any]  # gives a module, a function, or an object with the methods of one of the forms
    hooks: Hooks = Hooks()
    environment: Callable[[], AbstractContextManager[Any]] = nullcontext  # imports and patches that it relies on
    namespaces: Sequence[dict[str, Any]] = ()  # the globals of its files

    def build(self, evaluation_mode: bool) -> Instance:
        seed_generators(BUILD_SEED)
        with running_users_code(f"constructing the {self.role}"):
            instance = Instance(self, self.construct())
            if evaluation_mode and instance.module is not None:
                instance.module.eval()
        return instance


@dataclass(frozen=True)
class Inputs:
    """The reference's example arguments, and what may be assumed about them."""

    make: Callable[[], Sequence[Any]]
    ranges: Mapping[str, Bounds] = field(default_factory=dict)


class Instance:
    """A constructed program."""

    def __init__(self, program: Program, target: Any) -> None:
        self.program, self.target = program, target
        self.module = target if isinstance(target, torch.nn.Module) else None
        self.form: Form = "autograd"
        self.entry: Callable[..., Any]
        if callable(getattr(target, "forward_backward", None)):
            self.form, self.entry = "loss", target.forward_backward
        elif callable(target) or callable(getattr(target, "forward", None)):
            self.entry = target if callable(target) else target.forward
            if callable(getattr(target, "backward", None)):
                self.form = "explicit"
        else:
            raise LoadError(
                f"the {program.role}, a {type(target).__name__}, is not a program",
                fix="give a function, a module, or an object with `forward` or `forward_backward`",
            )

    @property
    def function(self) -> Callable[..., Any]:
        """The user's function that `entry` runs."""
        return self.module.forward if self.module is not None and self.entry is self.module else self.entry

    def argument_names(self, count: int) -> list[str]:
        try:
            parameters = list(inspect.signature(self.function).parameters.values())
        except (TypeError, ValueError):
            parameters = []
        names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)][:count]
        rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "args")
        return names + [f"{rest}.{index}" for index in range(count - len(names))]

    def snapshot(self) -> Snapshot:
        roots = {"self": self.target} | {space["__name__"]: space for space in self.program.namespaces}
        return Snapshot(roots)

    def state(self) -> dict[str, torch.Tensor]:
        """Parameters and persistent buffers. A tied tensor appears under each of its names."""
        if self.module is None:
            return {}
        state: dict[str, torch.Tensor] = {}
        for path, module in self.module.named_modules(remove_duplicate=False):
            transient = module._non_persistent_buffers_set
            for name, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None and name not in transient:
                    state[f"{path}.{name}".lstrip(".").replace("_orig_mod.", "")] = tensor
        return state


@contextmanager
def running_users_code(activity: str) -> Iterator[None]:
    """Turn whatever the user's code raises into an error that names its line."""
    try:
        yield
    except StructeqError as error:
        error.where = error.where or users_line(error)
        raise
    except SystemExit as error:
        raise ProgramError(
            f"{activity} called sys.exit({error.code!r})",
            where=users_line(error),
            fix='put code that runs as a script under `if __name__ == "__main__":`',
        ) from error
    except Exception as error:
        raise ProgramError(
            f"{activity} raised {type(error).__name__}: {error}",
            where=users_line(error),
            fix="make the program run on the example inputs without structeq",
        ) from error
