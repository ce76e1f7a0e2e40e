"""Evaluating a few elements of a normal form, which costs only what those elements read."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from structeq.index.strided import Box
from structeq.ir.graph import Variable
from structeq.ir.precision import widened
from structeq.ir.primitives import PRIMITIVES, Result
from structeq.normalise.nest import REDUCTIONS, Nest, Region, nests_under

Values = Callable[[Variable, torch.Tensor], torch.Tensor]
"""A variable's elements at the given places."""

_LEAVES = frozenset({"variable", "table", "const", "blank", "iota"})
_EVALUATED = _LEAVES | REDUCTIONS | PRIMITIVES.keys() | {"copy", "cast", "overlay"}
_ROUNDING = {"const", "table", "cast"} | {name for name, entry in PRIMITIVES.items() if entry.result is Result.ROUNDED}
_TIE_BREAK = 1e-9  # relative noise on the variables, so that no gap rests on a tie


class Unevaluable(Exception):
    """The elements read too much, or something that has no value here."""


@dataclass
class Budget:
    reads: int

    def spend(self, reads: int) -> None:
        if reads > self.reads:
            raise Unevaluable
        self.reads -= reads


@dataclass
class _Demand:
    """The elements of one nest that are needed."""

    requests: list[torch.Tensor] = field(default_factory=list)  # addresses, and once they are merged, positions
    addresses: torch.Tensor = field(init=False)
    reads: list[int | None] = field(default_factory=list)  # for each operand, which of its requests is this nest's
    masks: list[torch.Tensor] = field(default_factory=list)  # of an overlay: the elements that each operand gives


class Elements:
    """Some elements of a region, with all that they depend on. It can be evaluated on many inputs."""

    def __init__(self, region: Region, places: torch.Tensor, budget: Budget) -> None:
        self._root = region.node
        self._demands = {region.node: _Demand([_addresses(region.box, places)])}
        for nest in reversed(nests_under([region.node])):
            if nest in self._demands:
                self._plan(nest, self._demands[nest], budget)

    def _plan(self, nest: Nest, demand: _Demand, budget: Budget) -> None:
        if nest.op not in _EVALUATED or nest.dtype.is_complex or (nest.op == "table" and nest.attr.value.is_meta):
            raise Unevaluable
        asked = demand.requests
        demand.addresses, positions = torch.cat([request.reshape(-1) for request in asked]).unique(return_inverse=True)
        demand.requests = [p.view(r.shape) for p, r in zip(positions.split([r.numel() for r in asked]), asked)]
        budget.spend(len(demand.addresses) * math.prod(nest.inner) * len(nest.operands))
        wanted = _overlaid(nest, demand) if nest.op == "overlay" else _read_by(nest, demand.addresses)
        for operand, addresses in zip(nest.operands, wanted):
            requests = self._demands.setdefault(operand.node, _Demand()).requests if addresses.numel() else None
            demand.reads.append(None if requests is None else len(requests))
            if requests is not None:
                requests.append(addresses)

    def evaluate(self, values: Values, noise: torch.Generator | None = None) -> torch.Tensor:
        """In float64. With `noise`, each rounding moves its result about as far as it could in its own dtype."""
        known: dict[Nest, torch.Tensor] = {}
        for nest in sorted(self._demands, key=lambda nest: nest.serial):
            demand = self._demands[nest]
            operands = [
                None if read is None else known[operand.node][self._demands[operand.node].requests[read]]
                for operand, read in zip(nest.operands, demand.reads)
            ]
            value = _computed(nest, demand, operands, values, noise).to(widened(nest.dtype))
            if value.dtype == torch.float64:
                if bool((value.nan_to_num(0, 0, 0).abs() > torch.finfo(nest.dtype).max).any()):
                    raise Unevaluable
                if nest.op == "variable" or nest.op in _ROUNDING:
                    value = _disturbed(value, _TIE_BREAK if nest.op == "variable" else _eps(nest), noise)
            known[nest] = value
        return known[self._root][self._demands[self._root].requests[0]]


def _addresses(box: Box, places: torch.Tensor) -> torch.Tensor:
    """Of the box's elements, counted in row-major order."""
    addresses = torch.full_like(places, box.offset)
    for size, stride in zip(reversed(box.sizes), reversed(box.strides)):
        addresses, places = addresses + places % size * stride, places // size
    return addresses


def _read_by(nest: Nest, places: torch.Tensor) -> list[torch.Tensor]:
    """Each operand's addresses. Those of a reduction have a second axis."""
    reads, rank = [], len(nest.sizes)
    for operand in nest.operands:
        outer = _addresses(Box(operand.offset, nest.sizes, operand.strides[:rank]), places)
        if nest.op in REDUCTIONS:
            inner = Box(0, nest.inner, operand.strides[rank:])
            outer = outer[:, None] + _addresses(inner, torch.arange(inner.numel))
        reads.append(outer)
    return reads


def _overlaid(nest: Nest, demand: _Demand) -> list[torch.Tensor]:
    reads, is_open = list[torch.Tensor](), torch.ones_like(demand.addresses, dtype=torch.bool)
    for box, operand in zip(reversed(nest.attr), reversed(nest.operands)):
        if not box.is_nested or min(box.strides, default=0) < 0:
            raise Unevaluable
        rest, read = demand.addresses - box.offset, torch.full_like(demand.addresses, operand.offset)
        inside = is_open & (rest >= 0) & bool(box.numel)
        for stride, size, step in sorted(zip(box.strides, box.sizes, operand.strides), reverse=True):
            if size > 1:
                index, rest = rest // stride, rest % stride
                inside, read = inside & (index < size), read + index * step
        inside &= rest == 0
        is_open &= ~inside
        demand.masks.insert(0, inside)
        reads.insert(0, read[inside])
    if is_open.any():
        raise Unevaluable
    return reads


def _computed(
    nest: Nest, demand: _Demand, read: list[torch.Tensor | None], values: Values, noise: torch.Generator | None
) -> torch.Tensor:
    op, dtype, places = nest.op, widened(nest.dtype), demand.addresses
    if op in _LEAVES:
        return _leaf(nest, places, values, noise)
    if op == "overlay":
        result = torch.empty(len(places), dtype=dtype)
        for mask, operand in zip(demand.masks, read):
            if operand is not None:
                result[mask] = operand.to(dtype)
        return result
    operands = [operand for operand in read if operand is not None]
    if len(operands) < len(read):
        raise Unevaluable
    if op in ("copy", "cast"):
        return operands[0]
    if op in REDUCTIONS:
        terms = functools.reduce(torch.mul, [operand.to(dtype) for operand in operands])
        if op in ("max", "any"):
            return terms.amax(1) if op == "max" else terms.any(1)
        terms = _disturbed(terms, _eps(nest), noise)
        total = terms.prod(1) if op == "prod" else terms.logsumexp(1) if op == "logsumexp" else terms.sum(1)
        return _disturbed(total, _eps(nest), noise)
    if op in ("gt", "ge", "eq"):
        dtype = torch.float64 if any(operand.is_floating_point() for operand in operands) else torch.int64
    return PRIMITIVES[op].function(*(operand.to(dtype) for operand in operands))


def _leaf(nest: Nest, places: torch.Tensor, values: Values, noise: torch.Generator | None) -> torch.Tensor:
    if nest.op == "variable":
        return values(nest.attr, places)
    if nest.op == "table":
        return torch.take(nest.attr.value, places)
    if nest.op == "const":
        return torch.tensor(nest.attr[1], dtype=widened(nest.dtype)).expand(len(places))
    if nest.op == "blank":  # it differs from run to run, so no gap rests on it
        return torch.zeros(len(places)) if noise is None else torch.randint(-99, 99, places.shape, generator=noise)
    return places


def _eps(nest: Nest) -> float:
    return 2 * torch.finfo(nest.dtype).eps if nest.dtype.is_floating_point else 0.0


def _disturbed(value: torch.Tensor, size: float, noise: torch.Generator | None) -> torch.Tensor:
    if noise is None or value.dtype != torch.float64:
        return value
    return value * (1 + size * (2 * torch.rand(value.shape, dtype=torch.float64, generator=noise) - 1))
