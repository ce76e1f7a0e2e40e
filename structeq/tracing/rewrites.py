"""Ops that are recorded as other ops, because their schema hides a write, or they only make other calls."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from structeq.ir.graph import Meta, op_names
from structeq.runtime import private
from structeq.tracing import inductor_prims
from structeq.tracing.schemas import with_defaults

aten = torch.ops.aten

_MAX_ROWS = 1024

# These prims are recorded as the ATen ops that they call. The others have rules of their own.
_PRIMS_AS_ATEN = op_names("""
    as_strided as_strided_scatter atan2 bessel_i0 bessel_i0e bessel_i1 bessel_i1e bessel_j0 bessel_j1 cbrt conj_physical
    copy_to digamma erf_inv erfcx fft_c2c fft_c2r fft_r2c frexp gcd hypot igamma igammac isfinite lgamma ndtri nextafter
    prod shift_left shift_right_arithmetic signbit spherical_bessel_j0 svd zeta
""")


def rewrite_for(op: private.Op) -> Callable[..., Any] | None:
    name = op.overloadpacket.__name__
    if op.namespace == "prims" and name in _PRIMS_AS_ATEN:
        return private.aten_implementation(op)
    if op.namespace == "prims":
        return inductor_prims.rewrite_for(op)
    if op.namespace != "aten":
        return None
    if op in (aten.native_batch_norm.default, aten._native_batch_norm_legit.default):
        return _batch_norm
    if op is aten.as_strided_copy.default:
        return lambda x, *window: x.as_strided(*window).clone(memory_format=torch.contiguous_format)
    if op is aten.as_strided_scatter.default:
        return _as_strided_scatter
    if name in _IN_PARTS:
        return _IN_PARTS[name]
    if op is aten.rrelu_with_noise.default:
        return _rrelu
    if op is aten.rrelu_with_noise_backward.default:
        return _rrelu_backward
    if op is aten.native_dropout.default:
        return _dropout
    if op is aten.equal.default:
        return lambda left, right: left.shape == right.shape and bool((left == right).all())
    if op is aten.allclose.default:
        return lambda *args: bool(torch.isclose(*args).all())
    if op is aten._batch_norm_with_update.default:
        return _batch_norm_with_update
    if name.startswith("_foreach_") and "out" not in op.name().rpartition(".")[2]:
        return lambda *args, **kwargs: _one_by_one(op, name.removeprefix("_foreach_"), args, kwargs)
    return None


def _as_strided_scatter(x: Any, source: Any, shape: Any, strides: Any, offset: int | None = None) -> Any:
    """It addresses the storage beneath `x`, of which a graph's values know nothing."""
    window = Meta(tuple(shape), tuple(strides), x.storage_offset() if offset is None else offset, x.dtype)
    storage = x.as_strided([max(Meta.of(x).span, window.span)], [1], 0).clone()
    storage.as_strided(*window[:3]).copy_(source)
    return storage.as_strided(*Meta.of(x)[:3])


def _copied(values: Any, out: Any) -> Any:
    if out is None:
        return private.tree_map(lambda value: value.clone(memory_format=torch.contiguous_format), values)
    for value, target in zip(private.tree_leaves(values), private.tree_leaves(out), strict=True):
        (target if target.numel() else target.resize_(value.shape)).copy_(value)
    return out if isinstance(out, torch.Tensor) else None


def _chunk_cat(tensors: Any, dim: int, count: int, *, out: Any = None) -> Any:
    """Each tensor is padded with zeros to a multiple of the count."""
    dim, lead = dim % tensors[0].dim(), tensors[0].shape[: dim % tensors[0].dim()]
    chunks = []
    for tensor in tensors:
        if missing := -tensor.shape[dim] % count:
            tensor = torch.cat([tensor, tensor.new_zeros(*lead, missing, *tensor.shape[dim + 1 :])], dim)
        chunks.append(tensor.reshape(*lead, count, -1).unbind(dim))
    return _copied(torch.cat([part for row in zip(*chunks) for part in row], dim).view(*lead, count, -1), out)


def _split_copy(x: Any, sizes: Any, dim: int = 0, *, out: Any = None) -> Any:
    """FSDP has a row for each rank, and rows that are taken one by one are plain stretches of memory."""
    if out is None or x.dim() != 2 or dim != 1 or not 0 < len(x) <= _MAX_ROWS:
        return _copied(list(x.split(sizes, dim)), out)
    return _copied([torch.cat(parts).view(len(x), -1) for parts in zip(*(row.split(sizes) for row in x))], out)


_IN_PARTS: dict[str, Callable[..., Any]] = {"_chunk_cat": _chunk_cat, "split_with_sizes_copy": _split_copy}


def _dropout(x: Any, p: float, training: bool | None) -> Any:
    """It draws what `F.dropout` does."""
    if training is False or not x.numel():
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = torch.empty_like(x).bernoulli_(1 - p)
    return x * kept * (0 if p == 1 else 1 / (1 - p)), kept.bool()


def _rrelu(x: Any, noise: Any, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, *rest: Any) -> Any:
    if not training:
        return aten.leaky_relu(x, (lower + upper) / 2)
    result, slopes = aten.rrelu_with_noise_functional(x, torch.zeros_like(noise), lower, upper, True, *rest)
    noise.copy_(slopes)
    return result


def _rrelu_backward(grad: Any, x: Any, noise: Any, lower: float, upper: float, training: bool, is_result: bool) -> Any:
    return grad * noise if training else aten.leaky_relu_backward(grad, x, (lower + upper) / 2, is_result)


def _batch_norm(
    x: Any, weight: Any, bias: Any, mean: Any, var: Any, training: bool, momentum: float, eps: float
) -> Any:
    if mean is None:
        return aten._native_batch_norm_legit.no_stats(x, weight, bias, training, momentum, eps)
    if not training:
        return aten._native_batch_norm_legit_no_training(x, weight, bias, mean, var, momentum, eps)
    *results, new_mean, new_var = aten._native_batch_norm_legit_functional(
        x, weight, bias, mean, var, True, momentum, eps
    )
    mean.copy_(new_mean)
    var.copy_(new_var)
    return tuple(results)


def _batch_norm_with_update(x: Any, weight: Any, bias: Any, mean: Any, var: Any, momentum: float, eps: float) -> Any:
    return *_batch_norm(x, weight, bias, mean, var, True, momentum, eps), x.new_empty(0, dtype=torch.uint8)


_FOREACH_METHODS = {"maximum": "clamp_min", "minimum": "clamp_max", "maximum_": "clamp_min_", "minimum_": "clamp_max_"}


def _one_by_one(op: private.Op, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    positional, keywords = with_defaults(op, args, kwargs)
    count = next(len(argument) for argument in positional if isinstance(argument, list | tuple))
    if method.startswith("addc") and isinstance(positional[3], torch.Tensor):
        positional[3] = positional[3].tolist()
    results = []
    for index in range(count):
        first, *rest = (argument[index] if isinstance(argument, list | tuple) else argument for argument in positional)
        if method == "norm":
            results.append(torch.linalg.vector_norm(first, rest[0], dtype=rest[1]))
        elif method == "powsum":
            results.append(first.to(rest[1] or first.dtype).abs().pow(rest[0]).sum())
        elif method.startswith("addc"):
            results.append(getattr(first, method)(rest[0], rest[1], value=rest[2]))
        elif method == "pow":
            results.append(torch.pow(first, rest[0]))
        else:
            results.append(getattr(first, _FOREACH_METHODS.get(method, method))(*rest, **keywords))
    return None if method.endswith("_") else results
