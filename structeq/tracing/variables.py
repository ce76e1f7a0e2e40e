"""Which tensors are variables, and how production's state pairs with the reference's."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal

import torch

from structeq.errors import LoadError
from structeq.ir.evaluate import constant_value, elements_in
from structeq.ir.globs import matches_any
from structeq.ir.graph import Draw, Meta, Node, Table, Variable, ancestors, digest_of, map_nodes, op_label
from structeq.options import Options
from structeq.programs import calling, trees
from structeq.programs.program import Bounds, Examples, Instance
from structeq.programs.signature import Signature
from structeq.runtime import private
from structeq.tracing.memory import Window, box_of
from structeq.tracing.recorder import Recorder

_MAX_INSPECTED = 1 << 24  # elements


def declare_signature(
    recorder: Recorder, reference: Instance, inputs: Examples, ranges: Mapping[str, Bounds], options: Options
) -> Signature:
    def declare(name: str, kind: Literal["input", "parameter", "buffer"], tensor: torch.Tensor) -> Variable:
        example, meta = recorder.read(tensor), Meta.of(tensor)._replace(offset=0)
        if not box_of(meta).canonical().is_nested:
            meta = Meta.contiguous(meta.shape, meta.dtype)
        patterns = [pattern for pattern in ranges if matches_any(name, [pattern])]
        unused.difference_update(patterns)
        bounds = ranges[patterns[-1]] if patterns else (None, None)
        margins = _margins(recorder.window(tensor)) if kind == "input" and meta.strides == tensor.stride() else (0, 0)
        return Variable(name, kind, meta, tensor.requires_grad, example, bounds, _infinities_in(example), margins)

    def declare_input(name: str, leaf: Any) -> Any:
        return declare(name, "input", leaf) if isinstance(leaf, torch.Tensor) else leaf

    unused = set(ranges)
    args, kwargs = calling.split_arguments(reference.function, inputs)
    named = calling.by_name(reference.function, args, kwargs or {})
    arguments = {name: trees.map_named_leaves(tree, name, declare_input) for name, tree in named.items()}
    by_tensor: dict[int, Variable] = {}
    state = {}
    for name, tensor in reference.state().items():
        if id(tensor) not in by_tensor:
            kind: Any = "parameter" if isinstance(tensor, torch.nn.Parameter) else "buffer"
            by_tensor[id(tensor)] = declare(f"self.{name}" if name in arguments else name, kind, tensor)
        state[name] = by_tensor[id(tensor)]
    signature = Signature(arguments, state, options.forward_only, options.evaluation_mode)
    signature.keywords = None if kwargs is None else tuple(arguments)[len(args) :]
    if unused:
        raise LoadError(
            f"RANGES names {', '.join(sorted(unused))}, which is no tensor of the reference",
            fix=f"use its argument and parameter names: {', '.join(list(signature.named_variables)[:8])}",
        )
    return signature


def _margins(window: Window) -> tuple[int, int]:
    if window.replay or not window.meta.numel or window.meta.is_expanded:
        return 0, 0
    return window.meta.offset, window.memory.size - window.meta.span


def _infinities_in(example: Node) -> tuple[float, ...]:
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
            value = constant_value(example)
            return tuple(end for end in (-math.inf, math.inf) if bool((value == end).any()))
        literals = [leaf for node in recipe for leaf in private.tree_leaves((node.args, node.kwargs))]
        found = {leaf for leaf in literals if isinstance(leaf, float) and math.isinf(leaf)}
        found |= {end for end in (-math.inf, math.inf) for table in tables if bool((table == end).any())}
    return tuple(sorted(found))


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


def pair_state(recorder: Recorder, production: Instance, signature: Signature) -> Signature:
    """Pair by name, and where names differ, by initial value."""
    own, fix = production.state(), "rename them, or define convert_state_dict(state) for production"
    pairing = {name: name for name in own if name in signature.state}
    paired_tensors, paired_variables = {id(own[name]) for name in pairing}, {signature.state[name] for name in pairing}
    wanted = {v: name for name, v in reversed(signature.state.items()) if v not in paired_variables}
    offered = {id(t): name for name, t in reversed(own.items()) if id(t) not in paired_tensors}
    candidates = collections.defaultdict(list)
    if wanted:
        for name in reversed(offered.values()):
            candidates[value_digest(recorder.read(own[name]))].append(name)
    unpaired = []
    for variable, name in reversed(wanted.items()):
        assert variable.example is not None
        names = candidates[value_digest(variable.example)]
        if len(names) > 1 or (names and names[0] in pairing):
            tied = ", ".join(names) if len(names) > 1 else f"{names[0]}, which {pairing[names[0]]} matches too"
            raise LoadError(f"{name} cannot be paired by its initial value: production has it in {tied}", fix=fix)
        if names:
            pairing[names[0]] = name
        else:
            unpaired.append(name)
    if unpaired:
        more = f" and {len(unpaired) - 5} more" if len(unpaired) > 5 else ""
        raise LoadError(f"nothing in production pairs with the reference's {', '.join(unpaired[:5])}{more}", fix=fix)
    for own_name, name in pairing.items():
        if tuple(own[own_name].shape) != signature.state[name].meta.shape:
            raise LoadError(
                f"{own_name} has shape {list(own[own_name].shape)} in production, "
                f"and {list(signature.state[name].meta.shape)} in the reference",
                fix="define convert_state_dict(state) for production",
            )
    return dataclasses.replace(signature, pairing=pairing)
