"""Reductions and scans: as torch's where the combining function is one of those, and otherwise step by step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Sequence

import torch

from structeq.errors import CaptureError, NotReplayable
from structeq.frontends.triton.arithmetic import as_read_by, function_name
from structeq.frontends.triton.block_ops import in_full
from structeq.frontends.triton.known import GRID_RANK
from structeq.frontends.triton.ttir import BasicBlock, Op, entry_of
from structeq.runtime import private

Tensors = Sequence[torch.Tensor]
Combine = Callable[[Tensors, Tensors], Tensors]

_REDUCTIONS: dict[str | None, Callable[..., torch.Tensor]] = {
    "add": torch.sum,
    "mul": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
    "or": torch.any,
    "and": torch.all,
}
_SCANS: dict[str | None, Callable[..., torch.Tensor]] = {"add": torch.cumsum, "mul": torch.cumprod}
_MAX_IN_TURN = {"tt.reduce": 256, "tt.scan": 1024}  # lanes. More are combined in a tree, which is harder to prove
_TRIALS = 4096


def as_torchs(op: Op, operands: Tensors) -> list[torch.Tensor] | None:
    """None unless each result is one of torch's reductions or scans of its own operand."""
    block, axis = entry_of(op.regions[0]), GRID_RANK + op.axis
    steps, table = {step.results[0]: step for step in block.ops[:-1]}, _SCANS if op.name == "tt.scan" else _REDUCTIONS
    results = []
    for position, (operand, returned) in enumerate(zip(operands, block.ops[-1].operands)):
        step = steps.get(returned)
        if step is None or sorted(step.operands) != sorted(block.parameters[position :: len(operands)]):
            return None
        name, (value,) = function_name(step), as_read_by(step, [in_full(operand, op.types[0].shape)])
        if name not in table or (name in ("or", "and") and value.dtype != torch.bool):
            return None
        flips = [axis] if op.attributes.get("reverse") else []
        result = table[name](value.flip(flips), axis).flip(flips) if flips else table[name](value, axis)
        results.append(result.to(operand.dtype))
    return results


def as_an_argmax(
    op: Op, combine: Combine, operands: Tensors, labels_rise: bool, constants: Collection[str]
) -> list[torch.Tensor] | None:
    """None unless the function keeps the extreme value, with the least or the greatest label among its ties.

    A function that only compares like with like, and selects, is decided by two values and two labels.
    """
    if op.name != "tt.reduce" or len(operands) != 2 or (comparison := _comparison_of_values(op, constants)) is None:
        return None
    with private.outside_modes():
        bits = torch.cartesian_prod(*[torch.arange(2)] * 4).T
        a, i, b, j = (column.to(operand.dtype) for column, operand in zip(bits, [*operands] * 2))
        value, label = (result.flatten() for result in combine((a, i), (b, j)))
        outcomes = {
            (largest, leftmost): torch.equal(value, extreme(a, b))
            and torch.equal(label, torch.where(a == b, tie(i, j), torch.where(extreme(a, b) == a, i, j)))
            for largest, extreme in ((True, torch.maximum), (False, torch.minimum))
            for leftmost, tie in ((True, torch.minimum), (False, torch.maximum))
        }
    if not any(outcomes.values()):
        return None
    (largest, leftmost), axis = max(outcomes, key=outcomes.__getitem__), GRID_RANK + op.axis
    (values,) = as_read_by(comparison, [in_full(operands[0], op.types[0].shape)])
    values, labels = torch.broadcast_tensors(values, operands[1])
    best = values.amax(axis) if largest else values.amin(axis)
    if leftmost and labels_rise:
        positions = values.argmax(axis, keepdim=True) if largest else values.argmin(axis, keepdim=True)
        return [best, labels.gather(axis, positions).squeeze(axis)]
    farthest = labels.amax(axis, keepdim=True) if leftmost else labels.amin(axis, keepdim=True)
    tied = torch.where(values == best.unsqueeze(axis), labels, farthest)
    return [best, tied.amin(axis) if leftmost else tied.amax(axis)]


def _comparison_of_values(op: Op, constants: Collection[str]) -> Op | None:
    """One that orders the two values, if the function does nothing but compare its operands and select among them."""
    block = entry_of(op.regions[0])
    values, labels = set(block.parameters[::2]), set(block.parameters[1::2])
    orderings = []
    for step in block.ops[:-1]:
        if step.name.startswith("arith.cmp") and values.issuperset(step.operands):
            orderings += [step] if function_name(step) in ("lt", "le", "gt", "ge") else []
        elif step.name.startswith("arith.cmp"):
            if not labels.issuperset(step.operands) or step.word.startswith("u"):
                return None
        elif step.name != "arith.select" and step.types and step.types[-1].dtype != torch.bool:
            return None
        read = [name for name in step.operands if step.name == "arith.select" or name not in constants]
        if step.name != "arith.constant" and not (read and _are_local(read, block)):
            return None
    return orderings[0] if len({step.word[0] for step in orderings}) == 1 else None


def _are_local(names: Sequence[str], block: BasicBlock) -> bool:
    return {*block.parameters, *(name for step in block.ops for name in step.results)}.issuperset(names)


def laws_of(op: Op, combine: Combine, operands: Tensors, are_counts: Sequence[bool]) -> str:
    """What makes the order of lanes immaterial. It is tested on samples, and so remains an assumption."""
    with private.outside_modes():
        generator = torch.Generator().manual_seed(0)
        kinds = list(zip((operand.dtype for operand in operands), are_counts))
        a, b, c = ([_sample(dtype, is_count, generator) for dtype, is_count in kinds] for _ in range(3))
        try:
            laws = {"associative": (combine(combine(a, b), c), combine(a, combine(b, c)))}
            if op.name == "tt.reduce":
                laws["commutative"] = combine(a, b), combine(b, a)
        except RuntimeError as error:
            raise CaptureError(f"a combining function fails on small numbers: {error}") from None
        for law, sides in laws.items():
            if not all(map(_agree, *sides)):
                raise NotReplayable(f"a combining function is not {law}, so its result depends on the hardware")
    return " and ".join(laws)


def _sample(dtype: torch.dtype, is_count: bool, generator: torch.Generator) -> torch.Tensor:
    """Small numbers, on a grid that is coarse enough for ties and zeros."""
    if dtype == torch.bool:
        return torch.randint(2, [_TRIALS], generator=generator).bool()
    step = 1 if is_count or not dtype.is_floating_point else 0.25
    if is_count:
        lowest = 1
    elif dtype.is_signed:
        lowest = -6
    else:
        lowest = 0
    return (torch.randint(lowest, 7, [_TRIALS], generator=generator) * step).to(dtype)


def _agree(left: torch.Tensor, right: torch.Tensor) -> bool:
    slack = max(4 * torch.finfo(left.dtype).eps, 1e-4) if left.is_floating_point() else 0
    left, right = left.double(), right.double()
    return bool((torch.isclose(left, right, slack, slack) | ~(left + right).isfinite()).all())


def folded(op: Op, combine: Combine, operands: Tensors) -> list[torch.Tensor]:
    axis = GRID_RANK + op.axis
    wholes = torch.broadcast_tensors(*(in_full(operand, op.types[0].shape) for operand in operands))
    flips = [axis] if op.attributes.get("reverse") else []
    wholes = [whole.flip(flips) for whole in wholes] if flips else wholes
    if wholes[0].shape[axis] <= _MAX_IN_TURN[op.name]:
        results = _in_turn(combine, wholes, axis, is_a_scan=op.name == "tt.scan")
    else:
        results = (_scanned_by_doubling if op.name == "tt.scan" else _reduced_by_halving)(combine, wholes, axis)
    return [result.flip(flips) for result in results] if flips else results


def _in_turn(combine: Combine, wholes: Tensors, axis: int, is_a_scan: bool) -> list[torch.Tensor]:
    lanes: list[Tensors] = list(zip(*(whole.unbind(axis) for whole in wholes)))
    totals = [[part.expand(lanes[0][0].shape) for part in total] for total in itertools.accumulate(lanes, combine)]
    return [torch.stack(parts, axis) for parts in zip(*totals)] if is_a_scan else totals[-1]


def _reduced_by_halving(combine: Combine, wholes: Tensors, axis: int) -> list[torch.Tensor]:
    while wholes[0].shape[axis] > 1:  # a power of two
        left, right = zip(*(whole.chunk(2, axis) for whole in wholes))
        wholes = [part.expand(left[0].shape) for part in combine(left, right)]
    return [whole.squeeze(axis) for whole in wholes]


def _scanned_by_doubling(combine: Combine, wholes: Tensors, axis: int) -> list[torch.Tensor]:
    size = wholes[0].shape[axis]
    for reach in (1 << level for level in range(size.bit_length() - 1)):
        earlier, later = ([whole.narrow(axis, start, size - reach) for whole in wholes] for start in (0, reach))
        totals = (part.expand(later[0].shape) for part in combine(earlier, later))
        wholes = [torch.cat([whole.narrow(axis, 0, reach), total], axis) for whole, total in zip(wholes, totals)]
    return list(wholes)
