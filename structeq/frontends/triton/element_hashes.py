"""A 64-bit hash for each element of a value. Elements share one if the same ops make them from the same elements."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np
import torch

from structeq.index.expressions import Array
from structeq.ir.evaluate import constant_value, elements_in
from structeq.ir.graph import Meta, Node, ancestors, op_names
from structeq.ir.moves import only_selects
from structeq.ir.scans import unrolled
from structeq.runtime import private

_REDUCTIONS = op_names("sum amax amin prod")
_CONSTANTS = op_names("full zeros new_zeros arange")
_OTHERS = op_names("as_strided_scatter copy bmm mm")
_MAX_ELEMENTS = 1 << 26  # of all the nodes that are hashed


class ElementHashes:
    def __init__(self) -> None:
        self._starts: set[Node] = set()
        self._known: dict[Node, torch.Tensor] = {}
        self.gave_up = False  # on a value that was too large, so that equal elements may have different hashes

    def start_at(self, node: Node) -> None:
        """How this was computed is of no interest."""
        self._starts.add(node)

    def of(self, value: Node) -> Array:
        nodes = self._unhashed(value)
        if any(node.name == "scan" for node in nodes) and self._cost_of(value) <= _MAX_ELEMENTS:
            value = unrolled([value], self._starts)[value]
            nodes = self._unhashed(value)
        self.gave_up |= any(node.name == "scan" for node in nodes)
        with private.outside_modes():
            if sum(node.meta.numel for node in nodes) > _MAX_ELEMENTS:
                self.gave_up, self._known[value] = True, _distinct(value)
            for node in nodes:
                if value not in self._known:
                    self._known[node] = self._hashed(node) if self._is_understood(node) else _distinct(node)
            return self._known[value].numpy()

    def _cost_of(self, value: Node) -> int:
        return elements_in(ancestors([value], stop=self._starts.__contains__))

    def _unhashed(self, value: Node) -> list[Node]:
        found, pending = set(), [value]
        while pending:
            if (node := pending.pop()) not in found and node not in self._known:
                found.add(node)
                pending += node.inputs if self._is_understood(node) else ()
        return sorted(found, key=lambda node: node.serial)

    def _is_understood(self, node: Node) -> bool:
        if node in self._starts or not isinstance(node.op, private.Op):
            return False
        if not all(type(own.meta) is Meta for own in (node, *node.inputs)):
            return False
        return only_selects(node) or _is_pointwise(node) or node.name in _REDUCTIONS | _CONSTANTS | _OTHERS

    def _hashed(self, node: Node) -> torch.Tensor:
        if node.name in _CONSTANTS:
            value = torch.zeros(node.meta.shape) if node.name == "new_zeros" else constant_value(node)
            return _mixed(value.double().view(torch.int64) + _salt(node.meta.dtype))
        args: Any = [self._known[arg] if isinstance(arg, Node) else arg for arg in node.args]
        if node.name == "copy":
            return _mixed(args[1] + _salt(node.meta.dtype)).expand(node.meta.shape)
        if node.name.startswith("as_strided"):
            args[0] = args[0].clone(memory_format=torch.contiguous_format)
        if node.name in ("view", "_unsafe_view"):
            return torch.reshape(args[0], node.meta.shape)
        if only_selects(node) or node.name == "as_strided_scatter":
            moved: torch.Tensor = node.op(*args, **node.kwargs)
            return moved
        salt = _salt((node.name, [... if isinstance(arg, Node) else arg for arg in node.args], node.kwargs))
        if node.name in _REDUCTIONS:
            return _mixed(_mixed(args[0]).sum(*args[1:2]) + salt).reshape(node.meta.shape)
        if node.name in ("bmm", "mm"):
            return _mixed(_mixed(args[0]) @ _mixed(args[1] + salt))
        total = torch.full(node.meta.shape, salt)
        for operand in node.inputs:
            total = _mixed(total + self._known[operand])
        return total


def _is_pointwise(node: Node) -> bool:
    return torch.Tag.pointwise in getattr(node.op, "tags", ()) or node.name == "_to_copy"


def _salt(thing: object) -> int:
    return zlib.crc32(repr(thing).encode())


def _distinct(node: Node) -> torch.Tensor:
    return _mixed(torch.arange(node.meta.numel).reshape(node.meta.shape) + (node.serial << 32))


def _mixed(hashes: torch.Tensor) -> torch.Tensor:
    """The finaliser of SplitMix64."""
    bits = hashes.reshape(-1).numpy().astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return torch.from_numpy((bits ^ (bits >> np.uint64(31))).astype(np.int64)).reshape(hashes.shape)
