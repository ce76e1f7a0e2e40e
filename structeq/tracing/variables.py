"""Which tensors are variables, and what is known of their examples."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch

from structeq.errors import LoadError
from structeq.ir.evaluate import UNINITIALISED, constant_value, elements_in
from structeq.ir.globs import matches_any
from structeq.ir.graph import Draw, Meta, Node, Table, Variable, ancestors, digest_of, map_nodes, op_label
from structeq.options import Options
from structeq.programs import calling, trees
from structeq.programs.program import Examples, Inputs, Instance
from structeq.programs.signature import Signature
from structeq.runtime import private
from structeq.tracing.memory import Window, box_of
from structeq.tracing.pins import SetupDraws, pinned
from structeq.tracing.recorder import Recorder

_MAX_INSPECTED = 1 << 24  # elements


def declare_signature(
    recorder: Recorder, reference: Instance, inputs: Inputs, examples: Examples, options: Options, draws: SetupDraws
) -> Signature:
    def declare(names: Sequence[str], kind: Literal["input", "parameter", "buffer"], tensor: torch.Tensor) -> Variable:
        name = names[0]
        example, meta = recorder.read(tensor), Meta.of(tensor)._replace(offset=0)
        if not box_of(meta).canonical().is_nested:
            meta = Meta.contiguous(meta.shape, meta.dtype)
        patterns = [pattern for pattern in ranges if matches_any(name, [pattern])]
        unused.difference_update(patterns)
        bounds = ranges[patterns[-1]] if patterns else (None, None)
        margins = _margins(recorder.window(tensor)) if kind == "input" and meta.strides == tensor.stride() else (0, 0)
        special = _not_finite_in(example)
        infinities = tuple(filter(math.isinf, special))
        holds_nan = kind == "input" and any(map(math.isnan, special)) and not _began_empty(example)
        variable = Variable(name, kind, meta, tensor.requires_grad, example, bounds, infinities, margins, holds_nan)
        own_pins = [pin for pin in pins if any(matches_any(alias, [pin]) for alias in names)]
        unused_pins.difference_update(own_pins)
        return pinned(variable, draws) if own_pins else variable

    def declare_input(name: str, leaf: Any) -> Any:
        return declare([name], "input", leaf) if isinstance(leaf, torch.Tensor) else leaf

    ranges, pins = inputs.ranges, (*inputs.pinned, *options.pin)
    unused, unused_pins = set(ranges), set(pins)
    args, kwargs = calling.split_arguments(reference.function, examples)
    named = calling.by_name(reference.function, args, kwargs or {})
    arguments = {name: trees.map_named_leaves(tree, name, declare_input) for name, tree in named.items()}
    tensors, state = reference.state(), {}
    aliases: dict[int, list[str]] = {}
    for name, tensor in tensors.items():
        aliases.setdefault(id(tensor), []).append(f"self.{name}" if name in arguments else name)
    by_tensor: dict[int, Variable] = {}
    for name, tensor in tensors.items():
        if id(tensor) not in by_tensor:
            kind: Any = "parameter" if isinstance(tensor, torch.nn.Parameter) else "buffer"
            by_tensor[id(tensor)] = declare(aliases[id(tensor)], kind, tensor)
        state[name] = by_tensor[id(tensor)]
    signature = Signature(arguments, state, options.forward_only, options.evaluation_mode)
    signature.keywords = None if kwargs is None else tuple(arguments)[len(args) :]
    strays = {"RANGES": unused, "PINNED": unused_pins.intersection(inputs.pinned), "--pin": unused_pins}
    for setting, patterns in strays.items():
        if patterns:
            raise LoadError(
                f"{setting} names {', '.join(sorted(patterns))}, which is no tensor of the reference",
                fix=f"use its argument and parameter names: {', '.join(list(signature.named_variables)[:8])}",
            )
    return signature


def _margins(window: Window) -> tuple[int, int]:
    if window.replay or not window.meta.numel or window.meta.is_expanded:
        return 0, 0
    return window.meta.offset, window.memory.size - window.meta.span


def _began_empty(example: Node) -> bool:
    """A NaN in such a tensor, or in a parameter, is only memory that nobody has filled."""
    return any(node.op in UNINITIALISED for node in ancestors([example]))


def _not_finite_in(example: Node) -> tuple[float, ...]:
    if not example.meta.dtype.is_floating_point or example.meta.dtype.itemsize < 2:
        return ()
    recipe = ancestors([example])
    if all(isinstance(node.op, Draw) or node.name in _FINITE for node in recipe):
        return ()
    tables = [node.op.value for node in recipe if isinstance(node.op, Table)]
    if any(table.is_meta for table in tables):
        return ()
    with private.outside_modes():
        if (len(recipe) == 1 and tables) or elements_in(recipe) <= _MAX_INSPECTED:
            values = [constant_value(example)]
        else:
            literals = [leaf for node in recipe for leaf in private.tree_leaves((node.args, node.kwargs))]
            floats = [leaf for leaf in literals if isinstance(leaf, float)]
            values = [*tables, torch.tensor(floats, dtype=torch.float64, device="cpu")]
        found = [end for end in (-math.inf, math.inf) if any(bool((value == end).any()) for value in values)]
        return (*found, math.nan) if any(bool((value != value).any()) for value in values) else tuple(found)


_FINITE = {"empty_strided", "ones", "zeros", "_to_copy", "reshape", "permute"}


def recipe_digest(root: Node) -> str:
    """Equal for constants that were computed in the same way."""
    digests: dict[Node, str] = {}
    for node in ancestors([root]):
        label = op_label(node)
        arguments = None if isinstance(node.op, Draw) else map_nodes((node.args, node.kwargs), digests.__getitem__)
        digests[node] = digest_of(label, arguments, node.meta.shape if isinstance(node.meta, Meta) else None)
    return digests[root]


def value_digest(root: Node) -> str:
    """Equal for constants that have the same value, as far as that is cheap to know."""
    recipe = ancestors([root])
    if any(isinstance(node.op, Table) and node.op.value.is_meta for node in recipe):
        return digest_of(root.serial)
    is_cheap = len(recipe) == 1 or elements_in(recipe) <= _MAX_INSPECTED
    if len(recipe) == 1 and not isinstance(root.op, Table):
        is_cheap = root.meta.numel <= _MAX_INSPECTED
    return Table(constant_value(root)).digest if is_cheap else recipe_digest(root)
