"""Which nodes of one graph hold, on a counterexample, values that the other graph has too."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from structeq.core.evaluate import evaluate
from structeq.core.graph import Node, Variable, ancestors
from structeq.core.precision import Float64

Values = dict[Node, Any]

_TOLERANCE = 1e-6  # constants that count as the same move values by a little less
_MIN_NEW_ELEMENTS = 3


def values_of(nodes: list[Node], inputs: Mapping[Variable, torch.Tensor], seed: int) -> Values:
    """The value of each node, in float64, as far as the graph can be evaluated."""
    values: Values = {}
    with contextlib.suppress(Exception), Float64():
        evaluate(nodes, inputs, seed, keep=values)
    return values


def disturbed(inputs: Mapping[Variable, torch.Tensor]) -> dict[Variable, torch.Tensor]:
    """A second input, against coincidences. It keeps the signs and zeros of the first."""
    generator = torch.Generator().manual_seed(0)
    return {
        variable: value * (1 - torch.rand(value.shape, generator=generator) / 4)
        if value.dtype == torch.float64
        else value
        for variable, value in inputs.items()
    }


def as_numbers(value: Any) -> torch.Tensor | None:
    if not isinstance(value, torch.Tensor) or value.is_complex() or not value.numel():
        return None
    return value.double().nan_to_num(1.2345e6, 1e6, -1e6).clamp(-1e30, 1e30)


def are_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    return torch.allclose(first, second, rtol=_TOLERANCE, atol=1e-9 * float(second.abs().mean()))


def _magnitudes(numbers: torch.Tensor) -> torch.Tensor:
    magnitudes = numbers.abs().reshape(-1)
    return magnitudes[magnitudes != 0]


def _are_among(magnitudes: torch.Tensor, ordered: torch.Tensor, tolerance: float) -> torch.Tensor:
    below = torch.searchsorted(ordered, magnitudes * (1 - tolerance))
    return below < torch.searchsorted(ordered, magnitudes * (1 + tolerance), right=True)


class Pool:
    """The values of one graph."""

    def __init__(self, nodes: Iterable[Node], values: Values) -> None:
        self._by_size: dict[int, list[tuple[float, torch.Tensor]]] = collections.defaultdict(list)
        parts = [torch.zeros(0, dtype=torch.float64)]
        for node in nodes:
            if (numbers := as_numbers(values.get(node))) is not None:
                self._by_size[numbers.numel()].append((float(numbers.abs().sum()), numbers))
                parts += [_magnitudes(numbers)] * (not getattr(node.op, "is_view", False))
        self._elements = torch.cat(parts).unique()
        self._tolerance = min(_TOLERANCE, 0.1 / (len(self._elements) + 1))

    def explains(self, node: Node, values: Values) -> bool:
        """Whether the pool has the node's value, in any layout or in pieces. A node that only moves elements proves
        nothing by having known ones, so its layout must be the same too."""
        numbers = as_numbers(values.get(node))
        if numbers is None or isinstance(node.op, Variable) or not node.inputs:
            return False
        total = float(numbers.abs().sum())
        peers = [peer for size, peer in self._by_size[numbers.numel()] if abs(size - total) <= _TOLERANCE * total]
        is_same = any(
            p.squeeze().shape == numbers.squeeze().shape and are_close(p.squeeze(), numbers.squeeze()) for p in peers
        )
        if is_same or not node.meta.dtype.is_floating_point or getattr(node.op, "is_view", False):
            is_uniform = bool((numbers == numbers.reshape(-1)[0]).all()) and (numbers.numel() > 1 or total in (0, 1))
            return is_same and not is_uniform
        operands = (as_numbers(values.get(parent)) for parent in node.inputs)
        old = torch.cat([numbers.new_zeros(0), *(_magnitudes(part) for part in operands if part is not None)])
        own = _magnitudes(numbers)
        new = own[~_are_among(own, old.unique(), 0)].unique()
        if len(new) < _MIN_NEW_ELEMENTS:
            return False
        ordered = numbers.abs().reshape(-1).sort().values
        if any(are_close(peer.abs().reshape(-1).sort().values, ordered) for peer in peers):
            return True
        return bool(_are_among(new, self._elements, self._tolerance).all())


def cleared(nodes: list[Node], other: list[Node], values: Values) -> set[Node]:
    """The nodes whose values the other graph has, and all that those were computed from."""
    pool, right = Pool(other, values), set[Node]()
    for node in reversed(nodes):
        if node not in right and pool.explains(node, values):
            right.update(ancestors([node], stop=right.__contains__))
    return right
