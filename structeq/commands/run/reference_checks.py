"""Testing each registered reference against the kernel that it stands for, on the arguments of real calls."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from structeq.commands.run.distances import largest_error, last_place
from structeq.errors import ProgramError
from structeq.gpu.jitted import arguments_for, kernel_in, launches_handled
from structeq.ir.graph import Meta
from structeq.ir.precision import Float64, widened
from structeq.programs import trees
from structeq.programs.program import running_users_code
from structeq.programs.references import Registration, registrations
from structeq.runtime import private
from structeq.tracing.fused import References
from structeq.tracing.provenance import Provenance

USUAL_FACTOR = 16.0
"""By which a kernel's error may exceed that of its reference, unless the user gives another."""

_MAX_CALLS = 8  # of one target with alike arguments


@dataclass
class FusedCall:
    registration: Registration
    arguments: tuple[Any, dict[str, Any]]
    kernel: Callable[..., Any]
    reference: Callable[..., Any]

    @property
    def is_differentiated(self) -> bool:
        """A reference for an `autograd.Function` stands for its backward too."""
        return self.registration.function_class is not None


@dataclass
class ReferenceTest:
    registration: Registration
    calls: int
    problem: str | None


class CallLog(private.DispatchMode):
    """Runs the references in their targets' place, as a proof does, and keeps the arguments of each call."""

    def __init__(self) -> None:
        super().__init__()
        self.replacements: dict[private.Op, Callable[..., Any]] = {}
        self.provenance = Provenance()
        self.calls: dict[Any, list[FusedCall]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in self.replacements:
            return op(*args, **(kwargs or {}))
        with self:
            return self.replacements[op](*args, **(kwargs or {}))

    @contextmanager
    def kept(self) -> Iterator[None]:
        with References(self, self._note_call).installed(), launches_handled(self._launch), self:
            yield

    def _note_call(self, entry: Registration, args: Any, kwargs: dict[str, Any]) -> None:
        cls = entry.function_class  # whose `apply` is looked up later, when it is no longer replaced
        target = (lambda *args, **kwargs: cls.apply(*args, **kwargs)) if cls else entry.target
        self._keep(FusedCall(entry, (args, kwargs), target, entry.reference))

    def _launch(self, kernel: Any, arguments: dict[str, Any], launch: Callable[[dict[str, Any]], Any]) -> Any:
        def really_launch(**given: Any) -> None:
            launch(given)

        def stand_in(entry: Registration, /, **given: Any) -> None:
            args, kwargs = arguments_for(entry.reference, given)
            entry.reference(*args, **kwargs)

        for entry in [entry for entry in registrations() if kernel_in(entry.target) is kernel][-1:]:
            self._keep(FusedCall(entry, ((), arguments), really_launch, functools.partial(stand_in, entry)))
        with private.outside_modes():
            return launch(arguments)

    def _keep(self, call: FusedCall) -> None:
        leaves = private.tree_leaves(call.arguments)
        outline = repr([Meta.of(leaf) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves])
        alike = self.calls.setdefault((call.registration, outline), [])
        if len(alike) < _MAX_CALLS:
            call.arguments = _copied(call.arguments, call.is_differentiated)
            alike.append(call)


def _copied(arguments: Any, keeps_grad: bool, in_float64: bool = False) -> Any:
    """Tensors keep their strides, and those that shared memory still do."""
    memories: dict[tuple[int, torch.dtype], torch.Tensor] = {}

    def copy_of(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        if (key := (private.storage_identity(leaf), leaf.dtype)) not in memories:
            whole = leaf.detach().as_strided([leaf.untyped_storage().nbytes() // leaf.element_size()], [1], 0)
            memories[key] = whole.to(widened(leaf.dtype) if in_float64 else leaf.dtype, copy=True)
        made = memories[key].as_strided(leaf.shape, leaf.stride(), leaf.storage_offset()).detach()
        return made.requires_grad_(keeps_grad and leaf.requires_grad)

    with private.outside_modes():
        return private.tree_map(copy_of, arguments)


def tests_of(log: CallLog, factor: float) -> list[ReferenceTest]:
    by_target: dict[Registration, list[FusedCall]] = {}
    for calls in log.calls.values():
        by_target.setdefault(calls[0].registration, []).extend(calls)
    return [
        ReferenceTest(entry, len(calls), next(filter(None, (_problem_of(call, factor) for call in calls)), None))
        for entry, calls in by_target.items()
    ]


def _problem_of(call: FusedCall, factor: float) -> str | None:
    actual, claimed = _effects(call, call.kernel), _effects(call, call.reference)
    try:
        with Float64():
            truths = _effects(call, call.reference, in_float64=True)
    except ProgramError:  # it calls a kernel that has no float64
        truths = claimed
    for name in dict.fromkeys([*actual, *claimed]):
        given, wanted = actual.get(name), claimed.get(name)
        if _outline(given) != _outline(wanted):
            return f"{name} is {_outline(given)} from the kernel, and {_outline(wanted)} from the reference"
        if isinstance(given, torch.Tensor) and isinstance(wanted, torch.Tensor):
            truth = truths.get(name, wanted)
            if largest_error(wanted, truth) > 1024 * last_place(wanted) > largest_error(given, wanted):
                continue  # they agree with each other, and float64 took another branch or other draws
            allowed = factor * max(min(largest_error(wanted, truth), 1024 * last_place(wanted)), last_place(wanted))
            error = min(largest_error(given, truth), largest_error(given, wanted))
            if error > allowed:
                return f"{name} is off by {error:.3g}, where rounding explains {allowed:.3g}"
    return None


def _outline(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return str(Meta.of(value))
    return "nothing" if value is None else repr(value)


def _effects(call: FusedCall, function: Callable[..., Any], in_float64: bool = False) -> dict[str, Any]:
    """The results, the arguments afterwards, and the gradients that the reference stands for."""
    args, kwargs = _copied(call.arguments, call.is_differentiated, in_float64)
    named = dict(zip(_argument_names(call.registration, len(args)), args)) | kwargs
    leaves = trees.named_leaves(named, "argument")
    given = {name.replace(".", " ", 1): leaf for name, leaf in leaves.items() if isinstance(leaf, torch.Tensor)}
    torch.manual_seed(0)
    with running_users_code(f"testing {call.registration.name}"), torch.set_grad_enabled(call.is_differentiated):
        # Copies that are no leaves, since a Function may write to its arguments.
        args = private.tree_map(lambda leaf: leaf.clone() if getattr(leaf, "requires_grad", False) else leaf, args)
        results = trees.named_leaves(function(*args, **kwargs), "result")
        effects = {name: v.detach().clone() if isinstance(v, torch.Tensor) else v for name, v in results.items()}
        effects |= {name: tensor.detach().clone() for name, tensor in given.items()}
        outputs = [result for result in results.values() if getattr(result, "requires_grad", False)]
        if outputs:
            torch.autograd.backward(outputs, [_cotangent(output, seed) for seed, output in enumerate(outputs)])
    for name, tensor in given.items():
        if tensor.requires_grad:
            effects[f"the gradient of {name}"] = torch.zeros_like(tensor) if tensor.grad is None else tensor.grad
    return effects


def _cotangent(output: torch.Tensor, seed: int) -> torch.Tensor:
    """Eighths, which every dtype holds exactly."""
    return torch.randint(-16, 17, output.shape, generator=torch.Generator().manual_seed(seed)).to(output) / 8


def _argument_names(entry: Registration, count: int) -> list[str]:
    parameters = inspect.signature(entry.reference).parameters.values()
    names = [parameter.name for parameter in parameters if parameter.kind <= parameter.POSITIONAL_OR_KEYWORD]
    return [*names, *map(str, range(len(names), count))]
