"""How production's constructor moves the elements of the reference's tensors, as steps that can be taken again."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass(frozen=True)
class Source:
    """An entry of the reference's state."""

    name: str


@dataclass(frozen=True, eq=False)
class Step:
    """One differentiable call. An argument may be a `Source`, an earlier step, or a list of those."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


@dataclass
class Move:
    """What one of production's tensors holds."""

    result: Source | Step
    steps: list[Step] = field(default_factory=list)

    def then(self, op: Any, *args: Any, **kwargs: Any) -> Step:
        self.result = step = Step(op, args, kwargs)
        self.steps.append(step)
        return step

    def apply(self, state: Mapping[str, torch.Tensor]) -> torch.Tensor:
        results: dict[Step, Any] = {}
        device = next(iter(state.values())).device

        def value_of(argument: Any) -> Any:
            if isinstance(argument, Source):
                return state[argument.name]
            if isinstance(argument, Step):
                return results[argument]
            return argument.to(device) if isinstance(argument, torch.Tensor) else argument

        for step in self.steps:
            results[step] = step.op(*map_arguments(step.args, value_of), **step.kwargs)
        moved: torch.Tensor = value_of(self.result)
        return moved


def map_arguments(arguments: Any, function: Callable[[Any], Any]) -> Any:
    if isinstance(arguments, list | tuple):
        return [map_arguments(argument, function) for argument in arguments]
    return function(arguments)
