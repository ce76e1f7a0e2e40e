"""Running a raw graph on real tensors."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from structeq.errors import CaptureError
from structeq.ir.graph import Draw, Meta, Node, Position, Table, Variable, ancestors, map_nodes
from structeq.ir.portable import PORTABLE
from structeq.ir.scans import Scan
from structeq.runtime import private

aten = torch.ops.aten

START = "start"
"""The generator's position when a program is called."""

_COST_OF_A_CALL = 1 << 10  # of one op, in elements
_FILLINGS = (0, 1, 2**63 - 129, 127 - 2**63)  # the last two are far apart in every dtype

UNINITIALISED = frozenset(
    {
        aten.empty.memory_format,
        aten.empty_like.default,
        aten.empty_strided.default,
        aten.empty_permuted.default,
        aten.new_empty.default,
        aten.new_empty_strided.default,
    }
)


def poison_(tensor: torch.Tensor) -> torch.Tensor:
    """Fill uninitialised memory with a value that shows wherever it is read."""
    if tensor.is_floating_point() or tensor.is_complex():
        return tensor.fill_(torch.nan)
    return tensor.fill_(True if tensor.dtype == torch.bool else 113)


def evaluate(
    roots: Sequence[Node],
    values: Mapping[Variable, torch.Tensor],
    seed: int = 0,
    keep: dict[Node, Any] | None = None,
    adjust: Callable[[Node, Any], Any] | None = None,
) -> list[Any]:
    """The values of the roots.

    `seed` gives the generator's state at the call. `keep` receives every value, and `adjust` may replace each.
    """
    nodes = ancestors(roots)
    uses = collections.Counter(parent for node in nodes for parent in node.inputs) + collections.Counter(roots)
    known: dict[Node, Any] = {} if keep is None else keep
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        generator = _Generator(seed)
        for node in nodes:
            args, kwargs = map_nodes((node.args, node.kwargs), known.__getitem__)
            known[node] = _apply(node, args, kwargs, values, generator)
            if adjust is not None:
                known[node] = adjust(node, known[node])
            if keep is None:
                for parent in node.inputs:
                    uses[parent] -= 1
                    if not uses[parent]:
                        del known[parent]
    return [known[root] for root in roots]


def _apply(node: Node, args: Any, kwargs: Any, values: Mapping[Variable, torch.Tensor], generator: _Generator) -> Any:
    op = node.op
    if isinstance(op, Variable):
        return values[op]
    if isinstance(op, Table):
        if op.value.is_meta:
            raise CaptureError("a fixed tensor is on the meta device, so it has no value")
        return aten.alias.default(op.value)
    if isinstance(op, Position):
        return generator.state_at(op.label, op.state)
    if isinstance(op, Scan):
        return _scan(op, args, generator)
    if isinstance(op, Draw):
        return generator.draw(op, args, kwargs, chained=node.varies)
    if op is aten.view.dtype and (source := node.inputs[0].meta.dtype).itemsize == node.meta.dtype.itemsize:
        with private.outside_modes():  # a run in float64 has widened the value whose bits are meant
            return args[0].to(source).view(node.meta.dtype)
    if trusts_its_caller(op):
        args = [argument.contiguous() if isinstance(argument, torch.Tensor) else argument for argument in args]
    result = PORTABLE.get(op, op)(*args, **kwargs)
    return poison_(result) if op in UNINITIALISED else result


def _scan(scan: Scan, arguments: Sequence[torch.Tensor], generator: _Generator) -> list[torch.Tensor]:
    state, rows, shared = scan.by_kind(arguments)
    collected = []
    for trip in range(scan.count):
        slices = (whole[trip].clone(memory_format=torch.contiguous_format) for whole in rows)  # for `as_strided`
        known = dict(zip(scan.parameters, (*state, *slices, *shared), strict=True))
        for node in scan.body:
            args, kwargs = map_nodes((node.args, node.kwargs), known.__getitem__)
            known[node] = _apply(node, args, kwargs, {}, generator)
        state = [known[update] for update in scan.updates]
        collected.append([known[part] for part in scan.collected])
    return [*state, *map(torch.stack, zip(*collected))]


def trusts_its_caller(op: Any) -> bool:
    """A graph promises values and not strides, and an internal kernel may take its arguments for contiguous."""
    if not isinstance(op, private.Op) or op.namespace != "aten" or op.is_view or op is aten._to_copy.default:
        return False
    name = op.overloadpacket.__name__
    return name.startswith(("_", "native_")) or "backward" in name


class _Generator:
    """Gives each position its real state, so that draws equal those of an eager run from the same seed."""

    def __init__(self, seed: int) -> None:
        self.states = {START: _seeded(seed)}

    def state_at(self, label: str, recorded: torch.Tensor | None) -> torch.Tensor:
        if label in self.states:
            return self.states[label]
        # A weight's initial draw may be needed without the draws before it. Its position then serves as a seed.
        return _seeded(int(label[:15], 16)) if recorded is None else recorded

    def draw(self, draw: Draw, args: Any, kwargs: Any, chained: bool) -> Any:
        torch.set_rng_state(self.state_at(draw.before, draw.state))
        result = draw.op(*args, **kwargs)
        if chained:
            self.states[draw.after] = torch.get_rng_state()
        return result


def _seeded(seed: int) -> torch.Tensor:
    return torch.Generator().manual_seed(seed).get_state()


def constant_value(node: Node) -> torch.Tensor:
    """The value of a node that depends on no variable, even while a program is being traced."""
    with private.outside_modes():
        value: torch.Tensor = evaluate([node], {})[0]
    return value


def reads_uninitialised_memory(node: Node) -> bool:
    """Whether a constant changes with what `empty` happens to hold."""
    if not any(source.op in UNINITIALISED for source in ancestors([node])):
        return False

    def value_with(filling: int) -> torch.Tensor:
        def fill(source: Node, value: Any) -> Any:
            return value.copy_(torch.tensor(filling)) if source.op in UNINITIALISED else value

        value: torch.Tensor = evaluate([node], {}, adjust=fill)[0]
        return value

    with private.outside_modes():
        first, *others = map(value_with, _FILLINGS)
        return not all(bool(((first == other) | ((first != first) & (other != other))).all()) for other in others)


def elements_in(nodes: Iterable[Node]) -> int:
    """How many elements the nodes hold together: the measure of what evaluating them would cost."""
    total = 0
    for node in nodes:
        if isinstance(node.meta, Meta) and not node.is_view:
            total += node.meta.numel
        elif isinstance(node.op, Scan):
            total += node.op.count * (elements_in(node.op.body) + _COST_OF_A_CALL * len(node.op.body))
    return total
