"""An offset that is computed from a loaded integer with few values, such as a place in a pooling window."""

from __future__ import annotations

from typing import NamedTuple

import torch

from structeq.ir.evaluate import constant_value
from structeq.ir.graph import Node, ancestors, op_names, presumed, substitute
from structeq.ir.moves import only_moves, only_rearranges
from structeq.runtime import private
from structeq.tracing.recorder import Recorder

_MAX_VALUES = 32
_ELEMENTWISE = op_names("add sub mul div floor_divide fmod remainder neg where lt le gt ge eq ne _to_copy expand")


class Case(NamedTuple):
    holds: torch.Tensor
    offset: int


def cases_of(offsets: torch.Tensor, recorder: Recorder) -> list[Case] | None:
    """None unless it is such an offset. That some case holds in each lane is left to be proved."""
    root = recorder.read(offsets)
    leaves = _leaves_of(root)
    if len(leaves) != 1 or not (values := _constants_behind(leaves[0])) or len(values) > _MAX_VALUES:
        return None
    loaded, cases = recorder.tensor(leaf := leaves[0]), []
    for value in sorted(values):
        same = Node(torch.ops.aten.full.default, ([1], value), {"dtype": leaf.meta.dtype}, leaf.meta, leaf.site)
        results = constant_value(*substitute([root], {leaf: same}))
        if (offset := _only_number(results)) is None:
            return None
        cases.append(Case(loaded == value, offset))
    is_covered = recorder.read(torch.stack([case.holds for case in cases]).any(0).all())
    recorder.requirements.append(recorder.emit(presumed, (is_covered,), {}, is_covered.meta))
    return cases


def _leaves_of(root: Node) -> list[Node]:
    def is_a_leaf(node: Node) -> bool:
        return not node.varies or node.name not in _ELEMENTWISE

    operands = (operand for node in ancestors([root], stop=is_a_leaf) if not is_a_leaf(node) for operand in node.inputs)
    return list(dict.fromkeys(node for node in (root, *operands) if node.varies and is_a_leaf(node)))


def _constants_behind(leaf: Node) -> set[int] | None:
    """A guess at its values: it must be chosen among constants, and then only moved."""
    values, pending, seen = set[int](), [leaf], set[Node]()
    while pending:
        if (node := pending.pop()) in seen or node.name.startswith(("empty", "new_empty")):
            continue
        seen.add(node)
        if node.name in ("full", "zeros", "new_zeros"):
            values.add(int(node.args[1]) if node.name == "full" else 0)
        elif node.inputs and (node.name == "where" or only_moves(node) or only_rearranges(node)):
            pending += node.inputs[node.name == "where" :]
        else:
            return None
    return values


def _only_number(values: torch.Tensor) -> int | None:
    with private.outside_modes():
        low, high = map(int, values.aminmax())
    return low if low == high else None
