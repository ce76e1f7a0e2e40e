"""Which nodes of one graph hold, on a counterexample, values that the other graph has too."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from structeq.ir.evaluate import evaluate
from structeq.ir.graph import Node, Variable, ancestors
from structeq.ir.precision import Float64

Values = dict[Node, Any]
Inputs = Mapping[Variable, torch.Tensor]

TOLERANCE = 1e-6  # constants that count as the same move values by a little less
_MIN_NEW_ELEMENTS = 3


def values_of(nodes: list[Node], inputs: Inputs, seed: int) -> Values:
    """The value of each node, in float64, as far as the graph can be evaluated."""
    values: Values = {}
    with contextlib.suppress(Exception), Float64():
        evaluate(nodes, inputs, seed, keep=values)
    return values


def relatives_of(inputs: Inputs) -> list[Inputs]:
    """More inputs, against coincidences: one with the same signs and zeros, and an ordinary one."""
    generator = torch.Generator().manual_seed(0)
    near, ordinary = dict(inputs), dict(inputs)
    for variable, value in inputs.items():
        if value.dtype == torch.float64:
            near[variable] = value * (1 - torch.rand(value.shape, generator=generator) / 4)
            if bool((value < 0).any()) and variable.bounds == (None, None) and not variable.meta.is_expanded:
                fresh = torch.randn(value.shape, dtype=value.dtype, generator=generator) / 2
                ordinary[variable] = fresh.where(value.isfinite(), value)
    return [near, ordinary]


def as_numbers(value: Any) -> torch.Tensor | None:
    if not isinstance(value, torch.Tensor) or value.is_complex() or not value.numel():
        return None
    return value.double().nan_to_num(1.2345e6, 1e6, -1e6).clamp(-1e30, 1e30)


def are_close(first: torch.Tensor, second: torch.Tensor, tolerance: float = TOLERANCE) -> bool:
    return torch.allclose(first, second, rtol=tolerance, atol=tolerance / 1000 * float(second.abs().mean()))


def does_nothing(node: Node, values: Values) -> bool:
    own = as_numbers(values.get(node))
    operands = (as_numbers(values.get(parent)) for parent in node.inputs)
    return own is not None and any(other is not None and torch.equal(own, other) for other in operands)


def _magnitudes(numbers: torch.Tensor) -> torch.Tensor:
    magnitudes = numbers.abs().reshape(-1)
    return magnitudes[magnitudes != 0]


def _are_among(magnitudes: torch.Tensor, ordered: torch.Tensor, tolerance: float) -> torch.Tensor:
    below = torch.searchsorted(ordered, magnitudes * (1 - tolerance))
    return below < torch.searchsorted(ordered, magnitudes * (1 + tolerance), right=True)


class Pool:
    """The values of one graph."""

    def __init__(self, nodes: Iterable[Node], values: Values, tolerance: float) -> None:
        self._by_size: dict[int, list[tuple[float, torch.Tensor]]] = collections.defaultdict(list)
        parts = [torch.zeros(0, dtype=torch.float64)]
        for node in nodes:
            if (numbers := as_numbers(values.get(node))) is not None:
                self._by_size[numbers.numel()].append((float(numbers.abs().sum()), numbers))
                if not node.is_view:
                    parts.append(_magnitudes(numbers))
        self._elements, self._tolerance = torch.cat(parts).unique(), tolerance

    def explains(self, node: Node, values: Values) -> bool:
        """Whether the pool has the node's value, in any layout or in pieces.

        A node that only moves elements proves nothing by having known ones, so its layout must be the same too.
        """
        numbers, tolerance = as_numbers(values.get(node)), self._tolerance
        if numbers is None or isinstance(node.op, Variable) or not node.inputs or does_nothing(node, values):
            return False
        total = float(numbers.abs().sum())
        peers = [peer for size, peer in self._by_size[numbers.numel()] if abs(size - total) <= tolerance * total]
        squeezed = (peer.squeeze() for peer in peers if peer.squeeze().shape == numbers.squeeze().shape)
        is_same = any(are_close(peer, numbers.squeeze(), tolerance) for peer in squeezed)
        if is_same or not node.meta.dtype.is_floating_point or node.is_view:
            is_uniform = bool((numbers == numbers.reshape(-1)[0]).all()) and (numbers.numel() > 1 or total in (0, 1))
            return is_same and not is_uniform
        operands = (as_numbers(values.get(parent)) for parent in node.inputs)
        old = torch.cat([numbers.new_zeros(0), *(_magnitudes(part) for part in operands if part is not None)])
        own = _magnitudes(numbers)
        new = own[~_are_among(own, old.unique(), 0)].unique()
        if len(new) < _MIN_NEW_ELEMENTS:
            return False
        ordered = numbers.abs().reshape(-1).sort().values
        if any(are_close(peer.abs().reshape(-1).sort().values, ordered, tolerance) for peer in peers):
            return True
        return bool(_are_among(new, self._elements, min(tolerance, 0.1 / (len(self._elements) + 1))).all())


def cleared(nodes: list[Node], other: list[Node], values: Values, tolerance: float) -> set[Node]:
    """The nodes whose values the other graph has, and all that those were computed from."""
    pool, right = Pool(other, values, tolerance), set[Node]()
    for node in reversed(nodes):
        if node not in right and pool.explains(node, values):
            right.update(ancestors([node], stop=right.__contains__))
    return right
