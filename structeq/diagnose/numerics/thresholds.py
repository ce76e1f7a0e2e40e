"""Thresholds that only one program rounds to 16 bits. In bfloat16, `x > 1.2` means `x > 1.203125`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from structeq.diagnose.numerics.decisions import SEVERITY
from structeq.diagnose.numerics.places import dtype_name
from structeq.ir.findings import Imprecision
from structeq.ir.graph import Graph, Node, op_names
from structeq.runtime import private

_AT_MOST = op_names("gt le threshold_backward")  # these part the values up to the threshold from those above it
_BELOW = op_names("ge lt")
_EQUAL = op_names("eq ne")
_BOUNDS = op_names("clamp clamp_min clamp_max hardtanh maximum minimum")
_FILLS = op_names("full full_like new_full scalar_tensor")
_POLES = (0, 1, math.inf)  # of what a bound usually guards: a division, a logarithm or an inverse function


class _Threshold(NamedTuple):
    node: Node
    dtype: torch.dtype
    written: float
    rounded: float

    @property
    def matters(self) -> bool:
        if self.node.name in _BOUNDS:
            return self.rounded != self.written and abs(self.rounded) in _POLES
        if self.node.name in _EQUAL:
            return self.rounded != self.written
        return self.rounded > self.written if self.node.name in _AT_MOST else self.rounded < self.written


def rounded_thresholds(reference: Graph, production: Graph) -> Iterator[Imprecision]:
    with private.outside_modes():
        theirs, own = list(_thresholds(reference)), list(_thresholds(production))
    for threshold in own:
        others = _with_the_number_of(threshold, theirs)
        if threshold.matters and all(other.rounded != threshold.rounded for other in others):
            site = others[0].node.site if others else None
            yield Imprecision("rounding", threshold.node.site, _problem(threshold), site, "does not round it", SEVERITY)
    for threshold in theirs:
        others = _with_the_number_of(threshold, own)
        is_a_choice = threshold.matters and threshold.node.name not in _BOUNDS
        if is_a_choice and others and all(other.rounded != threshold.rounded for other in others):
            problem = f"in the reference only, {_problem(threshold)}"
            yield Imprecision("rounding", others[0].node.site, problem, threshold.node.site, "rounds it", SEVERITY)


def _problem(threshold: _Threshold) -> str:
    kind = "bound" if threshold.node.name in _BOUNDS else "threshold"
    return f"the {kind} {threshold.written:.7g} becomes {threshold.rounded:.7g} in {dtype_name(threshold.dtype)}"


def _with_the_number_of(threshold: _Threshold, others: list[_Threshold]) -> list[_Threshold]:
    return [other for other in others if math.isclose(other.written, threshold.written, rel_tol=1e-6)]


def _thresholds(graph: Graph) -> Iterator[_Threshold]:
    names = _AT_MOST | _BELOW | _EQUAL | _BOUNDS
    for node in graph.nodes:
        if not node.varies or not node.site.stack or node.name not in names:
            continue
        dtype = node.inputs[0].meta.dtype
        if not dtype.is_floating_point or not node.inputs[0].varies:
            continue
        for number in map(_number_in, node.args[1:]):
            if number is not None and math.isfinite(number):
                rounded = torch.tensor(number, dtype=torch.float64).to(dtype).item() if dtype.itemsize == 2 else number
                yield _Threshold(node, dtype, number, rounded)


def _number_in(argument: Any) -> float | None:
    """A Python number, or that with which a tensor is filled, as a kernel's literals are."""
    while isinstance(argument, Node) and (argument.is_view or argument.name == "_to_copy"):
        argument = argument.inputs[0]
    if isinstance(argument, Node) and argument.name in _FILLS:
        argument = argument.args[-1]
    return float(argument) if isinstance(argument, int | float) else None
