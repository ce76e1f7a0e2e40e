"""Differences that need no input to show: in which outputs there are, their shapes and their dtypes."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from structeq.errors import LoadError
from structeq.ir.findings import Divergence, Obstacle
from structeq.ir.graph import GENERATOR, Graph, ancestors, describe_tensor
from structeq.ir.ways import AFTERWARDS, Way
from structeq.pipeline.capturing import Capture
from structeq.pipeline.cases import paired_calls
from structeq.pipeline.verdict import Difference, Doubt
from structeq.programs.forms import definition_site
from structeq.programs.program import Hooks, Instance
from structeq.programs.step import Outcome
from structeq.programs.traced_number import NO_VALUE
from structeq.runtime.source import Site, excerpt_of

_PLAIN = (int, float, str, torch.dtype, torch.device)


def another_interface(capture: Capture) -> Difference | Doubt | None:
    assert capture.traces is not None
    (reference, production), instances = capture.traces, capture.instances
    outcomes = reference.outcome, production.outcome
    divergences = interface_differences(outcomes, instances, (reference.graph, production.graph)) or [
        dataclasses.replace(divergence, problem=f"{_circumstances(way)}, {divergence.problem}")
        for theirs, own, way in paired_calls(capture)
        for divergence in interface_differences((theirs.outcome, own.outcome), instances, None)
        if all(map(way.compares, divergence.outputs)) and not way.is_optional
    ]
    has_own_layout = instances[1].program.hooks != Hooks() or instances[1].program.mesh is not None
    if has_own_layout and any(name.endswith(AFTERWARDS) for entry in divergences for name in entry.outputs):
        reason = "a program changes the containers that it is given, and production has them in another layout"
        return Doubt([Obstacle(reason, "return those values instead")])
    meant = instances[1].program.misspelt_backward
    hints = [f"if `{meant.__name__}` is production's backward, name it `backward`"] if meant else []
    if divergences:
        return Difference(divergences, hints=hints)
    if missing := _missing_backward(outcomes, instances):
        return Difference([missing], hints=[*hints, "to compare the forward pass alone, use --forward-only"])
    absent = {f"{name}.grad" for name, gradient in outcomes[0].gradients.items() if gradient is None}
    returns_nothing = all(value is None for value in outcomes[0].outputs.values())
    if returns_nothing and reference.graph.results.keys() <= {GENERATOR, *absent}:
        raise LoadError(
            "there is nothing to compare: the programs return nothing, and change no input and no state",
            where=excerpt_of(instances[0].function),
            fix="return the results",
        )
    return None


def _circumstances(way: Way) -> str:
    return "on a later call" if way.calls > 1 else f"when {way.description}"


def outline_differences(expected: Outcome, actual: Outcome) -> dict[str, str]:
    problems: dict[str, str] = {}
    for name in dict.fromkeys([*expected.outputs, *actual.outputs]):
        wanted, given = (_describe(outcome.outputs.get(name)) for outcome in (expected, actual))
        if wanted != given:
            problems[name] = f"{name} is {given}, where the reference gives {wanted}"
    problems |= {name: f"{name} {misfit}" for name, misfit in actual.misfits.items()}
    for name, final in actual.finals.items():
        wanted, given = _describe(expected.finals.get(name, final)), _describe(final)
        is_reshaped = name in expected.finals and wanted != _describe(expected.initials[name])
        if given != wanted and (is_reshaped or given != _describe(actual.initials[name])):
            problems[name] = f"{name} becomes {given}, where the reference has {wanted}"
    return problems


def interface_differences(
    outcomes: tuple[Outcome, Outcome], instances: tuple[Instance, Instance], graphs: tuple[Graph, Graph] | None
) -> list[Divergence]:
    def site(side: int, name: str) -> Site:
        root = graphs[side].results.get(name) if graphs else None
        sites = (node.site for node in reversed(ancestors([root])) if node.site.stack) if root else ()
        return next(iter(sites), definition_site(instances[side]))

    problems = outline_differences(*outcomes)
    return [Divergence([name], site(0, name), site(1, name), problem) for name, problem in problems.items()]


def _missing_backward(outcomes: tuple[Outcome, Outcome], instances: tuple[Instance, Instance]) -> Divergence | None:
    gradients = [f"{name}.grad" for name, gradient in outcomes[0].gradients.items() if gradient is not None]
    if outcomes[1].has_backward or not gradients:
        return None
    problem = "production has no backward: none of its outputs requires grad"
    return Divergence(gradients, definition_site(instances[0]), definition_site(instances[1]), problem)


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return describe_tensor(value.shape, value.dtype)
    if value is None:
        return "nothing"
    if isinstance(value, str) and NO_VALUE in value:
        return "a string that was made from data"
    return repr(value) if isinstance(value, _PLAIN) else f"a {type(value).__name__}"


def incomparable_output(capture: Capture) -> Doubt | None:
    """An output that is neither a tensor nor a plain value."""
    for trace in capture.traces or ():
        for name, value in trace.outcome.outputs.items():
            is_made_from_data = isinstance(value, str) and NO_VALUE in value
            if is_made_from_data or not isinstance(value, (torch.Tensor, type(None), *_PLAIN)):
                fix = "return tensors and plain values, in lists, dicts or dataclasses, or define convert_outputs"
                return Doubt([Obstacle(f"{name} is an object that cannot be compared", fix, outputs=[name])])
    return None
