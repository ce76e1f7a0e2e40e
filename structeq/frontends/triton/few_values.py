"""An offset that is computed from a loaded integer with few values, such as a place in a pooling window."""

from __future__ import annotations

import dataclasses

import torch

from structeq.frontends.triton import known, trips
from structeq.frontends.triton.buffers import Pointer
from structeq.frontends.triton.known import Known
from structeq.ir.evaluate import constant_value
from structeq.ir.graph import Node, ancestors, op_names, presumed, substitute
from structeq.ir.moves import only_moves, only_rearranges
from structeq.runtime import private
from structeq.tracing.recorder import Recorder

_MAX_VALUES = 32
_ELEMENTWISE = op_names("add sub mul div floor_divide fmod remainder neg where lt le gt ge eq ne _to_copy expand")


def accesses(pointer: Pointer, active: Known, recorder: Recorder) -> list[tuple[Pointer, Known]]:
    """One for each value, with its mask. There are none unless it is such an offset.

    That each active lane has one of those values, and lies within the memory, is left to be proved.
    """
    offsets, size = pointer.offsets, pointer.buffer.memory.size
    found = None if offsets.data is None else _steps_of(offsets.data, recorder)
    if found is None or not all(widening.fits(step) for widening in offsets.widenings for step in found[1].values()):
        return []
    (loaded, steps), is_idle, cases = found, ~active.as_tensor(), []
    _presume(is_idle | ((loaded >= min(steps)) & (loaded <= max(steps))), recorder)
    for value, step in steps.items():
        place = trips.advanced(known.constant(offsets.scale * step, offsets.rank), offsets.expression, [])
        mask = known.mask((*active.conditions, place.expression, -place.expression + (size - 1)), active.rank)
        holds = loaded == value if active.data is None else (loaded == value) & active.data
        if mask.conditions != active.conditions:
            _presume(is_idle | ~holds | ((place.as_tensor() >= 0) & (place.as_tensor() < size)), recorder)
        cases.append((dataclasses.replace(pointer, offsets=place), dataclasses.replace(mask, data=holds)))
    return cases


def _presume(holds: torch.Tensor, recorder: Recorder) -> None:
    claim = recorder.read(holds.all())
    recorder.requirements.append(recorder.emit(presumed, (claim,), {}, claim.meta))


def _steps_of(offsets: torch.Tensor, recorder: Recorder) -> tuple[torch.Tensor, dict[int, int]] | None:
    """The loaded integer, and the offset for each value in its range."""
    root = recorder.read(offsets)
    leaves = _leaves_of(root)
    if len(leaves) != 1 or not (values := _constants_behind(leaves[0])) or max(values) - min(values) >= _MAX_VALUES:
        return None
    (leaf,), steps = leaves, {}
    for value in range(min(values), max(values) + 1):
        same = Node(torch.ops.aten.full.default, ([1], value), {"dtype": leaf.meta.dtype}, leaf.meta, leaf.site)
        if (offset := _only_number(constant_value(*substitute([root], {leaf: same})))) is None:
            return None
        steps[value] = offset
    return recorder.tensor(leaf), steps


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
