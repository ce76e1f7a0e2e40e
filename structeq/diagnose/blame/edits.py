"""Ways of changing one node."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from structeq.diagnose.blame.trials import Change, Read, checks_its_arguments, compute, recompute
from structeq.ir.graph import Node, map_nodes
from structeq.runtime import private

_CONFUSED = [
    names.split()
    for names in (
        "gt ge lt le eq ne",
        "add sub",
        "mul div",
        "maximum minimum",
        "amax amin",
        "sum mean",
        "remainder fmod",
        "tril triu",
        "sin cos",
        "sqrt rsqrt",
        "exp exp2",
        "log log2 log1p",
        "floor ceil trunc round",
        "sigmoid tanh",
        "clamp_min clamp_max",
        "bitwise_and bitwise_or",
        "zeros_like ones_like",
    )
]
_CHOICES: dict[str, list[Any]] = {"approximate": ["none", "tanh"], "rounding_mode": [None, "floor", "trunc"]}
_UNEDITED = frozenset(
    {"size", "shape", "stride", "storage_offset", "input_sizes", "normalized_shape", "output_mask", "keepdim"}
    | {"non_blocking", "half_to_float", "dtype", "layout", "memory_format", "device", "pin_memory"}
)


def confused_with(node: Node) -> list[str]:
    return [name for names in _CONFUSED if node.name in names for name in names if name != node.name]


@functools.lru_cache(maxsize=1 << 10)
def _defaults(op: private.Op) -> dict[str, Any]:
    parameters = private.schema(op).arguments
    return {p.name: p.default_value for p in parameters if p.has_default_value() and p.name not in _UNEDITED}


def named_arguments(node: Node) -> dict[str, Any]:
    names = [parameter.name for parameter in private.schema(node.op).arguments]
    given = _defaults(node.op) | dict(zip(names, node.args)) | node.kwargs
    return {name: given[name] for name in names if name in given}


def alternatives(name: str, value: Any, node: Node) -> list[Any]:
    """Other values for an argument that is not a real number."""
    rank = len(getattr(node.inputs[0].meta, "shape", ())) if node.inputs else 0
    is_a_setting = name in _CHOICES or name in ("dim", "ignore_index", "padding_idx", "is_causal", "correction")
    if name in ("fill_value", "value") and node.name in ("full", "fill", "masked_fill", "full_like"):
        return [other for other in (0.0, -math.inf, math.inf) if other != value]
    if name in _UNEDITED or is_real_number(node, name, value) or not (is_a_setting or checks_its_arguments(node)):
        return []
    if name in _CHOICES:
        return [choice for choice in _CHOICES[name] if choice != value]
    if isinstance(value, bool):
        return [not value]
    if name.startswith("dim") and isinstance(value, int):
        axes = rank + (node.name == "unsqueeze")
        return [axis for axis in range(axes) if axis != value % axes]
    if name.startswith("dim") and isinstance(value, list | tuple) and len(value) == 1:
        return [[axis] for axis in range(rank) if axis != value[0] % rank]
    if name == "correction":
        return [1 if value == 0 else 0]
    if name == "shifts":
        return [[-shift for shift in value]]
    if name == "index" and isinstance(value, int):
        size = node.inputs[0].meta.shape[node.args[1]]
        return [index for index in range(min(size, 16)) if index != value % size]
    return list(dict.fromkeys([value + 1, value - 1, -value, 0])) if isinstance(value, int) else []


def is_real_number(node: Node, name: str, value: Any) -> bool:
    """Whether the argument is a real number, and not a count or an axis."""
    if type(value) not in (int, float) or abs(value) > 1e30 or name == "correction":
        return False
    kind = next(str(p.type) for p in private.schema(node.op).arguments if p.name == name)
    is_real = getattr(node.meta, "dtype", torch.float32).is_floating_point
    return "int" not in kind and is_real


def as_op(name: str) -> Change:
    return lambda node, read: compute(node, getattr(torch.ops.aten, name), node.args, node.kwargs, read)


def with_arguments(edit: Callable[[dict[str, Any], Read], dict[str, Any]]) -> Change:
    """`edit` gives the arguments that change."""

    def change(node: Node, read: Read) -> Any:
        arguments = named_arguments(node)
        arguments |= edit(arguments, read)
        positional = [p.name for p in private.schema(node.op).arguments if not p.kwarg_only and p.name in arguments]
        keywords = {name: value for name, value in arguments.items() if name not in positional}
        return compute(node, node.op.overloadpacket, [arguments[name] for name in positional], keywords, read)

    return change


def with_argument(name: str, value: Any) -> Change:
    return with_arguments(lambda arguments, read: {name: value})


def with_operand_edited(name: str, edit: Callable[[torch.Tensor, Read], torch.Tensor]) -> Change:
    return with_arguments(lambda arguments, read: {name: edit(read(arguments[name]), read)})


def shifted(step: int) -> Change:
    """Moves both ends of a slice."""

    def edit(arguments: dict[str, Any], read: Read) -> dict[str, Any]:
        size = read(arguments["self"]).shape[arguments["dim"]]
        start, end, _ = slice(arguments["start"], arguments["end"]).indices(size)
        return {"start": start + step, "end": end + step}

    return with_arguments(edit)


def swapped(first: str, second: str) -> Change:
    return with_arguments(lambda arguments, read: {first: arguments[second], second: arguments[first]})


def reading(replacements: dict[Node, Node]) -> Change:
    def change(node: Node, read: Read) -> Any:
        args, kwargs = map_nodes((node.args, node.kwargs), lambda parent: replacements.get(parent, parent))
        return compute(node, node.op, args, kwargs, read)

    return change


def then(edit: Callable[[torch.Tensor, Read], torch.Tensor]) -> Change:
    return lambda node, read: edit(recompute(node, read), read)


def plus(others: list[Node]) -> Change:
    return then(lambda value, read: sum(map(read, others), value))


def as_operand(position: int) -> Change:
    return lambda node, read: read(node.inputs[position])


def as_recomputed(other: Node) -> Change:
    return lambda node, read: recompute(other, read)


def as_node(other: Node) -> Change:
    return lambda node, read: read(other).reshape(node.meta.shape)
