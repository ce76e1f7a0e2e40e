"""How each op is written in Python. The result is a template, in which a marker stands for each operand."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Callable
from typing import Any

import torch

from structeq.commands.draft.tidying import is_a_matrix_transpose
from structeq.errors import CaptureError
from structeq.ir.graph import Draw, Meta, Node, Opaque, Table, contiguous_strides, op_names
from structeq.runtime import private
from structeq.tracing.draws import takes_template

aten = torch.ops.aten

MARKER = re.compile("\0([0-9]+)\0")
"""Holds a node's serial. No literal can contain one, since `repr` escapes the character."""

_MAX_LITERAL = 1 << 16  # elements
_PLACEMENT = ("dtype", "layout", "device", "pin_memory", "memory_format")
_FUNCTIONS = op_names("where maximum minimum addmm baddbmm addcmul addcdiv lerp atan2 outer polar")
_FILLS = {"zeros": "zeros", "ones": "ones", "zero": "zeros", "empty": "empty"}
_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "pow": "**",
    "matmul": "@",
    "remainder": "%",
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
    "floor_divide": "//",
}
# The fields are the names in the op's schema.
_CALLS = {
    "neg": "-{self}",
    "bitwise_not": "~{self}",
    "linear": "F.linear({input}, {weight}, {bias})",
    "embedding": "F.embedding({indices}, {weight})",
    "constant_pad_nd": "F.pad({self}, {pad}, value={value})",
    "silu": "F.silu({self})",
    "gelu": "F.gelu({self}, approximate={approximate})",
    "softplus": "F.softplus({self}, {beta}, {threshold})",
    "leaky_relu": "F.leaky_relu({self}, {negative_slope})",
    "_softmax": "{self}.softmax({dim})",
    "_safe_softmax": "{self}.softmax({dim})",
    "_log_softmax": "{self}.log_softmax({dim})",
    "split_with_sizes": "{self}.split({split_sizes}, {dim})",
    "unsafe_split": "{self}.split({split_size}, {dim})",
    "view_as_complex": "torch.view_as_complex({self}.contiguous())",
    "threshold_backward": "torch.where({self} <= {threshold}, 0, {grad_output})",
}
# These round more often than the kernel that they stand for, so they are for float32 and wider.
_FORMULAS = {
    "_softmax_backward_data": "{output} * ({grad_output} - ({grad_output} * {output}).sum({dim}, keepdim=True))",
    "_log_softmax_backward_data": "{grad_output} - {output}.exp() * {grad_output}.sum({dim}, keepdim=True)",
    "tanh_backward": "{grad_output} * (1 - {output} * {output})",
    "sigmoid_backward": "{grad_output} * {output} * (1 - {output})",
    "silu_backward": "{grad_output} * {self}.sigmoid() * (1 + {self} * (1 - {self}.sigmoid()))",
}


def tuple_of(items: list[str]) -> str:
    return f"({items[0]},)" if len(items) == 1 else f"({', '.join(items)})"


def literal(value: Any) -> str:
    if isinstance(value, Node):
        return f"(\0{value.serial}\0)"
    if isinstance(value, list | tuple):
        return tuple_of([literal(item) for item in value])
    if isinstance(value, float) and math.isnan(value):
        return "torch.nan"
    if isinstance(value, float) and math.isinf(value):
        return "(torch.inf)" if value > 0 else "(-torch.inf)"
    if isinstance(value, torch.device):
        return "device"
    if value is None or isinstance(value, bool | int | float | complex | str | torch.dtype | torch.memory_format):
        return f"({value!r})"
    raise CaptureError(f"a {type(value).__name__} cannot be written as code")


def template_of(node: Node, is_literal: bool) -> str:
    """A literal template calls the very kernel that the reference did."""
    op, place = node.op, _placement(node)
    if isinstance(op, Table):
        if op.value.numel() > _MAX_LITERAL:
            fix = "compute it in the model's constructor, or pass it as an argument"
            raise CaptureError(f"a fixed tensor of {op.value.numel():,} elements is too large to write out", fix=fix)
        values = op.value.tolist() if op.value.numel() else ()
        return f"torch.tensor({literal(values)}{place})" + (
            "" if values != () else f".reshape{literal(op.value.shape)}"
        )
    if isinstance(op, Opaque) and op.written:
        raise CaptureError(f"{node.name} writes to its arguments", fix="register a reference for it")
    if isinstance(op, Draw) and op.state is not None and node.site.phase != "setup":
        raise CaptureError("the program seeds a generator, or has one of its own", fix="use the default generator")
    op = op.op if isinstance(op, Draw | Opaque) else op
    schema = private.schema(op).arguments
    named = {p.name: p.default_value for p in schema} | dict(zip((p.name for p in schema), node.args)) | node.kwargs
    if spelled := _special(node, op, named) or _factory(node, named):
        return spelled
    if not is_literal and op.namespace == "aten":
        is_wide = isinstance(node.meta, Meta) and node.meta.dtype in (torch.float32, torch.float64)
        if (form := _CALLS.get(node.name) or (is_wide and _FORMULAS.get(node.name))) and not named.get("half_to_float"):
            return form.format_map({name: literal(value) for name, value in named.items() if name not in _PLACEMENT})
        if spelled := _operator(node, named) or _indexing(node, named):
            return spelled
    return _call(node, op, is_literal)


def _placement(node: Node) -> str:
    dtype = f", dtype={node.meta.dtype}" if isinstance(node.meta, Meta) and node.meta.dtype != torch.float32 else ""
    return dtype + ("" if node.site.phase == "setup" or isinstance(node.op, Table) else ", device=device")


def _sizes(shape: tuple[int, ...]) -> str:
    return ", ".join(map(str, shape)) or "()"


def _special(node: Node, op: private.Op, named: dict[str, Any]) -> str | None:
    source = literal(node.args[0]) if node.inputs else ""
    if op in (aten.reshape.default, aten.expand.default):
        return f"{source}.{node.name}({_sizes(node.meta.shape)})"
    if op is aten._to_copy.default:
        return f"{source}.to({node.meta.dtype})"
    if op is aten.view.dtype:
        return f"{source}.contiguous().view({node.meta.dtype})"
    if op in (aten.as_strided.default, aten.as_strided_scatter.default):  # these address a storage of their own
        is_fresh = node.inputs[0].op is aten.as_strided_scatter.default
        return f"{source}{'' if is_fresh else '.clone()'}.{node.name}({', '.join(map(literal, node.args[1:]))})"
    if isinstance(node.op, Draw) and takes_template(op) and not node.name.endswith("_like"):
        return f"{source}.{node.name.removesuffix('_functional')}_({', '.join(map(literal, node.args[1:]))})"
    return None


def _factory(node: Node, named: dict[str, Any]) -> str | None:
    """Where an operand gives only a shape, it is left out, so that it need not be saved."""
    name = node.name.removeprefix("new_").removesuffix("_like")
    if not isinstance(node.meta, Meta):
        return None
    shape, place = node.meta.shape, _placement(node)
    if name == "empty_strided" and node.meta.strides != contiguous_strides(shape):
        return f"torch.empty_strided({literal(shape)}, {literal(node.meta.strides)}{place})"
    if name in _FILLS or name == "empty_strided":
        return f"torch.{_FILLS.get(name, 'empty')}({_sizes(shape)}{place})"
    if name in ("full", "fill", "scalar_tensor") and not isinstance(value := node.args[-1], Node):
        value = float(value) if node.meta.dtype.is_floating_point else value
        return f"torch.full({literal(shape)}, {literal(value)}{place})"
    return None


def _operator(node: Node, named: dict[str, Any]) -> str | None:
    if is_a_matrix_transpose(node):
        return f"{literal(node.args[0])}.{'T' if len(node.meta.shape) == 2 else 'mT'}"
    if len(node.args) != 2 or named.get("alpha", 1) != 1 or named.get("rounding_mode"):
        return None
    left, right = map(literal, node.args)
    if node.name == "rsub":
        return f"{right} - {left}"
    return f"{left} {_OPERATORS[node.name]} {right}" if node.name in _OPERATORS else None


def _subscript(rank: int, axis: int, item: str) -> str:
    axis %= rank
    return f"..., {item}" if axis == rank - 1 and axis > 1 else ":, " * axis + item


def _indexing(node: Node, named: dict[str, Any]) -> str | None:
    source = literal(node.args[0]) if node.inputs else ""
    if node.name in ("slice", "select"):
        shape, item = node.inputs[0].meta.shape, str(named.get("index"))
        if node.name == "slice":
            start, end, step = slice(named["start"], named["end"], named["step"]).indices(shape[named["dim"]])
            item = f"{start or ''}:{end if end < shape[named['dim']] else ''}" + (f":{step}" if step > 1 else "")
        return f"{source}[{_subscript(len(shape), named['dim'], item)}]"
    if node.name == "index":
        return f"{source}[{', '.join(':' if index is None else literal(index) for index in named['indices'])}]"
    if node.name in ("slice_backward", "select_backward"):
        rest = (literal(None if value == sys.maxsize else value) for value in node.args[2:])
        zeros = f"torch.zeros({_sizes(node.meta.shape)}{_placement(node)})"
        return f"{zeros}.{node.name.replace('backward', 'scatter')}({source}, {', '.join(rest)})"
    return None


def _call(node: Node, op: private.Op, is_literal: bool) -> str:
    schema, name = private.schema(op).arguments, op.overloadpacket.__name__
    given = dict(zip((p.name for p in schema), node.args)) | node.kwargs
    # Python's binding of a loss has another default than its schema.
    given |= {p.name: p.default_value for p in schema if p.name == "reduction" and p.name not in given}
    is_factory = any(p.name == "device" for p in schema)
    has_gaps = any(isinstance(value, list | tuple) and None in value for value in given.values())
    is_method = hasattr(torch.Tensor, name) and schema[0].name == "self" and isinstance(node.args[0], Node)
    callee = f"torch.ops.{op.overloadpacket}"
    if op.namespace == "aten" and not (is_literal or has_gaps or name.startswith("_")):
        if is_method and name not in _FUNCTIONS:
            callee = f"{literal(given.pop('self'))}.{name}"
        elif hasattr(torch, name) or hasattr(torch.linalg, name.removeprefix("linalg_")):
            callee = f"torch.{name.replace('linalg_', 'linalg.')}"
    words: list[str] = []
    spell: Callable[[Any], str] = _axes if name in ("sum", "mean", "amax", "amin") and not is_literal else literal
    for parameter in (p for p in schema if p.name in given and not (is_factory and p.name in _PLACEMENT)):
        value, is_optional = given[parameter.name], parameter.has_default_value()
        if (
            is_optional
            and not isinstance(value, Node)
            and value == parameter.default_value
            and parameter.name != "reduction"
        ):
            continue
        words.append(f"{parameter.name}={spell(value)}" if is_optional or parameter.kwarg_only else spell(value))
    place = _placement(node) if is_factory else ""
    if is_factory and "dtype" not in place and not isinstance(node.op, Draw):
        place = f", dtype={node.meta.dtype}{place}"
    return f"{callee}({', '.join(words)}{place})"


def _axes(value: Any) -> str:
    return literal(value[0] if isinstance(value, list | tuple) and len(value) == 1 else value)
