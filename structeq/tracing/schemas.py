"""What an op does to memory, read off its schema, and the shapes that it returns."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from structeq.errors import CaptureError
from structeq.gpu.cuda import is_pretended
from structeq.ir.graph import Meta
from structeq.runtime import private
from structeq.tracing.grouped import grouped_result
from structeq.tracing.miniatures import with_real_rules

aten = torch.ops.aten

_UNDECLARED_VIEWS = {aten._unsafe_view.default, aten.unsafe_split.Tensor, aten.unsafe_split_with_sizes.default}
_BY_PLACE = (aten.select.int, aten.slice.Tensor, aten.select_backward.default, aten.slice_backward.default)
_PLAIN = frozenset({float, bool, complex, str, torch.dtype, type(None)})
_FACTORY_OPTIONS = {"dtype", "layout", "device", "pin_memory", "memory_format"}


class Kind(enum.Enum):
    PURE = enum.auto()
    VIEW = enum.auto()
    MUTATING = enum.auto()
    RESHAPING = enum.auto()  # changes its argument's sizes or strides in place
    COMPOSITE = enum.auto()


@dataclass(frozen=True)
class OpInfo:
    kind: Kind
    names: tuple[str, ...]
    written: tuple[str, ...]
    twin: private.Op | None  # the functional op whose results are what this one writes
    is_out: bool
    is_random: bool
    is_library: bool
    reads_offsets: bool  # the layout of its results may depend on where its arguments start in their memory


@functools.cache
def info_of(op: private.Op) -> OpInfo:
    parameters = private.schema(op).arguments
    written = tuple(p.name for p in parameters if p.alias_info is not None and p.alias_info.is_write)
    is_library = op.namespace not in ("aten", "prims")
    is_out = bool(written) and not is_library and all(p.is_out for p in parameters if p.name in written)
    if torch.Tag.inplace_view in op.tags:
        kind = Kind.RESHAPING
    elif private.is_composite(op):
        kind = Kind.COMPOSITE
    elif written:
        kind = Kind.MUTATING
    else:
        kind = Kind.VIEW if op.is_view or op in _UNDECLARED_VIEWS else Kind.PURE
    twin = _twin_of(op, is_out) if (is_out or written == ("self",)) and not is_library else None
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    makes_new_memory = kind is Kind.PURE and not is_library and not re.search("strided|scatter|view", op.name())
    reads_offsets = not makes_new_memory and op is not aten.copy_.default  # which is inferred only for its errors
    names = tuple(p.name for p in parameters)
    return OpInfo(kind, names, written, twin, is_out, is_random, is_library, reads_offsets)


def _twin_of(op: private.Op, is_out: bool) -> private.Op | None:
    def signature(candidate: private.Op) -> list[tuple[str, bool]]:
        parameters = [p for p in private.schema(candidate).arguments if not p.is_out]
        return [(str(p.type), p.kwarg_only) for p in parameters if not (p.kwarg_only and p.name in _FACTORY_OPTIONS)]

    name = op.overloadpacket.__name__
    if name.startswith("__i"):
        name = "__" + name.removeprefix("__i")
    elif not is_out:
        name = name.removesuffix("_")
    for packet in (getattr(aten, name, None), getattr(aten, f"{name}_functional", None)):
        for candidate in private.overloads_of(packet):
            if not private.schema(candidate).is_mutable and signature(candidate) == signature(op):
                return candidate
    return None


def with_defaults(op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    """The dispatcher leaves out trailing arguments that have their default value. Put them back."""
    positional, keywords = list(args), dict(kwargs)
    for parameter in private.schema(op).arguments[len(args) :]:
        if parameter.name in keywords:
            value = keywords.pop(parameter.name)
        else:
            value = parameter.default_value
            if isinstance(value, int) and "ScalarType" in str(parameter.real_type):
                value = private.dtype_from_number(value)
            elif parameter.name in ("layout", "memory_format"):
                continue
        if parameter.kwarg_only:
            keywords[parameter.name] = value
        else:
            positional.append(value)
    return positional, keywords


class NeedsData(CaptureError):
    """The op's result, or the shape of its result, depends on the values of its arguments."""

    converting: dict[str, Any] | None = None  # the globals of the code that asked, if it may have called `int` or `len`


_inferred: dict[Any, Any] = {}


def infer(op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any], meta_of: Callable[[Any], Meta]) -> Any:
    """The op's results, with a `Meta` for each tensor. `meta_of` gives that of a tensor among the arguments."""
    info = info_of(op)
    if op in _BY_PLACE:
        return _run_without_data(op, meta_of(args[0]), args[1:], kwargs)
    if op is aten._grouped_mm.default:
        return grouped_result(*_described(args, meta_of))
    if op is aten.histc.default and is_pretended() and not (own := meta_of(args[0])).dtype.is_floating_point:
        return Meta.contiguous(args[1:2] or [100], own.dtype)
    kept = 4 if info.reads_offsets else 2
    key = (id(info), _key((*args, *kwargs.items()), meta_of, kept), torch.get_default_dtype(), is_pretended())
    if info.is_library or (result := _inferred.get(key, _inferred)) is _inferred:  # a library op may be defined again
        if len(_inferred) > 50_000:
            _inferred.clear()
        args, kwargs = _described((args, kwargs), meta_of)
        result = _run_on_fake_tensors(op, args, kwargs)
        real = with_real_rules(op, args, kwargs, result)
        result = _inferred[key] = result if is_pretended() else real  # a GPU need not lay results out as the CPU does
    return result


def check_dtypes(op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any], meta_of: Callable[[Any], Meta]) -> None:
    if op is not aten.copy_.default and (key := (op, _key((*args, *kwargs.items()), meta_of, 2))) not in _inferred:
        args, kwargs = _described((args, kwargs), meta_of)
        _inferred[key] = with_real_rules(op, args, kwargs, None)


def _key(values: Iterable[Any], meta_of: Callable[[Any], Meta], kept: int) -> tuple[Any, ...]:
    """Of each tensor it holds the dtype, and the first `kept` fields."""
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is int:
            parts.append(value)
        elif kind is list or kind is tuple:
            parts.append(_key(value, meta_of, kept))
        elif kind in _PLAIN:
            parts.append((kind, value))
        elif isinstance(value, torch.Tensor):
            meta = meta_of(value)
            parts.append((Meta, meta.dtype, meta[:kept]))
        else:
            parts.append(repr(value))
    return tuple(parts)


def _described(value: Any, meta_of: Callable[[Any], Meta]) -> Any:
    if isinstance(value, torch.Tensor):
        return meta_of(value)
    if isinstance(value, list | tuple):
        return (tuple if type(value) is tuple else list)(_described(item, meta_of) for item in value)
    return {name: _described(item, meta_of) for name, item in value.items()} if type(value) is dict else value


def _run_without_data(op: private.Op, meta: Meta, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Meta:
    """A loop asks these ops for another place at each trip. Their kernels are the same on every device."""
    key = (id(op), meta, _key((*args, *kwargs.items()), Meta.of, 0))
    if key not in _inferred:
        with private.outside_modes():
            memory = torch.empty(meta.span, dtype=meta.dtype, device="meta")
            _inferred[key] = Meta.of(op(memory.as_strided(meta.shape, meta.strides, meta.offset), *args, **kwargs))
    viewed: Meta = _inferred[key]
    return viewed


def _run_on_fake_tensors(op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    def to_fake(value: Any) -> Any:
        if isinstance(value, Meta):
            memory = torch.empty(value.span, dtype=value.dtype, device="cpu")
            return memory.as_strided(value.shape, value.strides, value.offset)
        return type(value)(map(to_fake, value)) if type(value) in (list, tuple) else value

    def to_meta(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value.layout != torch.strided or value.is_quantized or value.is_nested:
                raise CaptureError(f"{op} makes a sparse, nested or quantized tensor, which cannot be captured")
            return Meta.of(value)
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(to_meta, value))
        return value

    try:
        with private.outside_modes(), private.fake_mode(), torch.no_grad():
            return to_meta(op(*to_fake(args), **{name: to_fake(value) for name, value in kwargs.items()}))
    except private.NEEDS_DATA:
        raise NeedsData(
            f"the result of {op.overloadpacket} has a shape or a Python value that depends on data",
            fix="use a mask and torch.where, or move this step into a function and register a reference for it",
        ) from None
