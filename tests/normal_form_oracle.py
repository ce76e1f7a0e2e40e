"""Running the normal form on real tensors, in float64: the definition of its ops, and the oracle of its tests."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from structeq.index.strided import Box
from structeq.ir.evaluate import poison_
from structeq.ir.graph import Position, Variable
from structeq.ir.precision import Float64, widened
from structeq.ir.primitives import PRIMITIVES
from structeq.normalise.nest import REDUCTIONS, Literal, Nest, Placeholder, Region, Uninterpreted, nests_under


class NotEvaluable(Exception):
    """The node stands for something that has no value here, such as a random draw."""


def evaluate_regions(regions: Iterable[Region], values: Mapping[Variable, torch.Tensor]) -> list[torch.Tensor]:
    """Each region's elements, as a vector."""
    regions = list(regions)
    buffers: dict[Nest, torch.Tensor] = {}
    with torch.no_grad():
        for node in nests_under(region.node for region in regions):
            if node.op != "iota":
                buffers[node] = _compute(node, buffers, values).to(widened(node.dtype)).reshape(-1).contiguous()
        return [_read(region.node, region.box, buffers).reshape(-1) for region in regions]


def work_to_evaluate(nodes: Iterable[Nest]) -> int:
    return sum(Box(0, node.sizes + node.inner, ()).numel for node in nodes)


def _read(node: Nest, box: Box, buffers: dict[Nest, torch.Tensor]) -> torch.Tensor:
    if node.op == "iota":
        return _addresses(box)
    view = buffers[node].as_strided(
        box.sizes, [abs(stride) for stride in box.strides], box.bounds[0] + buffers[node].storage_offset()
    )
    backwards = [axis for axis, stride in enumerate(box.strides) if stride < 0]
    return view.flip(backwards) if backwards else view


def _addresses(box: Box) -> torch.Tensor:
    total = torch.tensor(box.offset)
    for size, stride in zip(box.sizes, box.strides):
        total = total.unsqueeze(-1) + (torch.arange(size) * stride if stride else 0)
    return total.expand(box.sizes)


def _compute(node: Nest, buffers: dict[Nest, torch.Tensor], values: Mapping[Variable, torch.Tensor]) -> torch.Tensor:
    op, dtype = node.op, widened(node.dtype)
    operands = [_read(operand.node, node.reads(position), buffers) for position, operand in enumerate(node.operands)]
    if op == "variable":
        return values[node.attr]
    if op == "table":
        table: torch.Tensor = node.attr.value
        return table
    if op == "const":
        return torch.tensor(node.attr[1], dtype=dtype)
    if op == "blank":
        return poison_(torch.empty(node.sizes, dtype=dtype))
    if op in ("copy", "cast"):
        return operands[0]
    if op == "overlay":
        buffer = torch.empty(node.numel, dtype=dtype)
        for box, operand in zip(node.attr, operands):
            buffer.as_strided(box.sizes, box.strides, box.offset).copy_(operand)
        return buffer
    if op in ("call", "fn"):
        return _call(node.attr, operands, is_elementwise=op == "fn")
    if op == "row":
        return _row(node.attr, *operands)
    if op in REDUCTIONS:
        axes = list(range(len(node.sizes), len(node.sizes) + len(node.inner)))
        terms = functools.reduce(torch.mul, [operand.to(dtype) for operand in operands])
        if op in ("prod", "logsumexp"):
            return getattr(terms.flatten(axes[0]), op)(-1)
        return terms.amax(axes) if op == "max" else terms.any(axes) if op == "any" else terms.sum(axes)
    if op in ("gt", "ge", "eq"):
        dtype = torch.float64 if any(operand.is_floating_point() for operand in operands) else torch.int64
    return PRIMITIVES[op].function(*(operand.to(dtype) for operand in operands))


def _row(function: tuple[Any, ...], rows: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
    name, *options = function
    rows = rows.to(torch.int64) if rows.dtype == torch.bool else rows
    if name == "topk":
        indices = rows.topk(options[0], -1, *options[1:]).indices
    elif name == "argsort" and len(options) > 2:
        chosen = rows.median(-1, True) if options[2] == "median" else rows.kthvalue(options[2], -1, True)
        indices = chosen.indices.expand(rows.shape)
    elif name == "argsort":
        indices = rows.argsort(dim=-1, descending=options[0], stable=True)
    else:
        indices = rows.argmax(-1, keepdim=True)
    return indices.gather(-1, positions[..., :1])


def _call(call: Uninterpreted, operands: list[torch.Tensor], is_elementwise: bool) -> torch.Tensor:
    if isinstance(call.function, Position):
        raise NotEvaluable

    def argument(template: Any) -> Any:
        if isinstance(template, Placeholder):
            meta, operand = template.meta, operands[template.position]
            if not is_elementwise:
                operand = operand.reshape(meta.shape) if meta.numel else operand.new_empty(meta.shape)
            return operand.to(widened(meta.dtype))
        if isinstance(template, Literal):
            return template.value
        return [argument(item) for item in template] if isinstance(template, tuple) else template

    with Float64():
        result = call.function(*map(argument, call.args), **{name: argument(value) for name, value in call.kwargs})
    for index in call.result:
        result = result[index]
    assert isinstance(result, torch.Tensor)
    return result
