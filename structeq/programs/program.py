"""A program as loading hands it to the other stages."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from structeq.errors import LoadError, ProgramError, StructeqError
from structeq.gpu.answers import is_pretended
from structeq.gpu.helion.calls import Generated
from structeq.ir.mesh import Mesh
from structeq.programs import calling
from structeq.programs.snapshot import Snapshot
from structeq.runtime import limits, private
from structeq.runtime.compiler import eager_compiler
from structeq.runtime.settings import seed_generators
from structeq.runtime.source import Frame, excerpt_of, users_line

Role = Literal["reference", "production"]
Form = Literal["autograd", "explicit", "loss"]
Examples = Sequence[Any] | Mapping[str, Any]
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
    mesh: Mesh | None = None
    ranks: Sequence[Program] = ()  # with a mesh, what each rank runs
    title: str = ""  # the name of the class or function that was chosen, as in `ModelNew`
    replaced_kernels: Callable[[], Sequence[tuple[str, Frame | None]]] = tuple  # ops whose own it has overridden
    misspelt_backward: Callable[..., Any] | None = None  # a function that may have been meant as `backward`
    generated: Generated = field(default_factory=Generated, compare=False)  # by Helion, from its kernels
    compiler: Callable[..., AbstractContextManager[None]] = eager_compiler  # in which `torch.compile` is called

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

    make: Callable[[], Examples]
    ranges: Mapping[str, Bounds] = field(default_factory=dict)
    pinned: Sequence[str] = ()

    def examples(self) -> Examples:
        seed_generators(BUILD_SEED + 1)
        with running_users_code("get_inputs"):
            examples = self.make()
        if not isinstance(examples, list | tuple | Mapping):
            raise LoadError(
                f"get_inputs() returned a {type(examples).__name__}",
                fix="return the program's arguments in a list, or in a dict by name",
            )
        return examples


class Instance:
    """A constructed program."""

    def __init__(self, program: Program, target: Any) -> None:
        self.program, self.target = program, target
        self.module = target if isinstance(target, torch.nn.Module) else None
        self.form: Form = "autograd"
        self.entry: Callable[..., Any]
        self.has_returned_a_pair = False
        if callable(getattr(target, "forward_backward", None)):
            self.form, self.entry = "loss", target.forward_backward
        elif callable(target) or callable(getattr(target, "forward", None)):
            self.entry = target if callable(target) else target.forward
            backward = getattr(target, "backward", None)
            if callable(backward) and not isinstance(backward, torch.nn.Module):  # as in a bidirectional RNN
                self.form = "explicit"
        else:
            raise LoadError(
                f"the {program.role}, a {type(target).__name__}, is not a program",
                fix="give a function, a module, or an object with `forward` or `forward_backward`",
            )

    @property
    def uses_autograd(self) -> bool:
        return self.form == "autograd"

    @property
    def has_a_backward_of_its_own(self) -> bool:
        return not self.uses_autograd and self.form == "explicit"

    @property
    def backward_may_be_unrelated(self) -> bool:
        """A module may have a method of that name for another reason, which only its forward's result shows."""
        if self.module is None or self.form != "explicit" or self.has_returned_a_pair:
            return False
        return calling.positional_names(self.target.backward, 1) != ["saved"]

    @property
    def function(self) -> Callable[..., Any]:
        """The user's function that `entry` runs."""
        if self.module is not None and self.entry is self.module:
            return private.unwrap_compiled(self.module).forward  # type: ignore[no-any-return]
        return self.entry

    def argument_names(self, count: int) -> list[str]:
        return calling.positional_names(self.function, count)

    def snapshot(self) -> Snapshot:
        return Snapshot(dict(self.roots()))

    def roots(self) -> list[tuple[str, Any]]:
        return [("self", self.target), *((space["__name__"], space) for space in self.program.namespaces)]

    def targets(self) -> dict[str, Any]:
        """The objects whose code runs."""
        return {"self": self.target}

    def namespaces(self) -> list[dict[str, Any]]:
        """The globals of its files."""
        return [*self.program.namespaces, getattr(self.function, "__globals__", {})]

    def modules(self) -> list[torch.nn.Module]:
        return [] if self.module is None else [self.module]

    def tensors_for(self, names: Collection[str]) -> list[torch.Tensor]:
        """The program's own tensors that hold these entries of its state."""
        return [tensor for name, tensor in self.state().items() if name in names]

    def load(
        self, state: dict[str, torch.Tensor], assign: Callable[[torch.Tensor, torch.Tensor], None]
    ) -> dict[str, torch.Tensor]:
        """Give the program's own tensors these values, and return them."""
        own = self.state()
        for name, value in state.items():
            assign(own[name], value.detach())
        return {name: own[name] for name in state}

    def call(self, arguments: Mapping[str, Any]) -> Any:
        args, kwargs = calling.as_call(self.function, arguments)
        with running_users_code(
            f"the {self.program.role}'s {'forward_backward' if self.form == 'loss' else 'forward'}"
        ):
            return self.entry(*args, **kwargs)

    def call_backward(
        self, saved: Any, outputs: dict[str, torch.Tensor], cotangents: Mapping[str, torch.Tensor | None]
    ) -> Any:
        """An explicit backward takes the gradients that there are, or else one for each float output."""
        backward = self.target.backward
        given = [cotangent for cotangent in cotangents.values() if cotangent is not None]
        if not _accepts(backward, 1 + len(given)) and _accepts(backward, 1 + len(outputs)):
            given = [torch.zeros_like(outputs[name]) if c is None else c for name, c in cotangents.items()]
        if not _accepts(backward, 1 + len(given)):
            raise LoadError(
                f"backward must take `saved` and {len(given)} output gradient(s)",
                where=excerpt_of(backward),
                fix="give it one argument for each output of the reference that requires grad",
            )
        with running_users_code(f"the {self.program.role}'s backward"), torch.no_grad():
            return backward(saved, *given)

    def begin(self, world: Any, way: Any) -> None:
        """A step is about to start, in this world and this way of calling."""

    def finish(self) -> None:
        """The forward and the backward have both run."""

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


def _accepts(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


@contextmanager
def running_users_code(activity: str) -> Iterator[None]:
    """Turn whatever the user's code raises into an error that names its line."""
    try:
        with limits.counted(activity):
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
        place = "on a GPU" if is_pretended() else "without structeq"
        raise ProgramError(
            f"{activity} raised {type(error).__name__}: {error}",
            where=users_line(error),
            fix=f"if it raises {place} too, mend the program. If not, this is a gap in structeq: please report it",
        ) from error
