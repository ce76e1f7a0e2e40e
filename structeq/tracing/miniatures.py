"""Holding fake tensors' rules against the real kernels, by making each distinct call once on tiny tensors.

Those rules skip many checks of dtypes, and some give other strides than the kernels do.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import torch

from structeq.errors import is_lacking_on_the_cpu
from structeq.ir.evaluate import trusts_its_caller
from structeq.ir.graph import Meta, contiguous_strides
from structeq.runtime import private

Arguments = dict[str, Any]

_LENGTH = 2  # of each axis that is longer
_MAX_ELEMENTS = 1 << 16
_SHAPES = ("size", "normalized_shape")
_USUAL_DTYPES = (torch.float32, torch.float64)


def with_real_rules(op: private.Op, args: tuple[Any, ...], kwargs: Arguments, result: Any) -> Any:
    """`result` with the strides that the CPU's kernel gives. Raises what that kernel raises because of a dtype."""
    arguments = dict(zip((parameter.name for parameter in private.schema(op).arguments), args)) | kwargs
    if op.namespace != "aten" or op.is_view or not _checks_its_arguments(op) or _is_usual(arguments):
        return result
    tiny = _with_fitting_counts({name: _shrunk(value, name) for name, value in arguments.items()})
    if _may_be_large(op, tiny):
        return result
    try:
        real = _run(op, tiny, lambda dtype: dtype)
    except (RuntimeError, IndexError, ValueError, TypeError) as error:
        if not is_lacking_on_the_cpu(error) and _runs_with_usual_dtypes(op, tiny):
            raise error.with_traceback(None) from None
        return result
    if not isinstance(result, Meta) or not isinstance(real, torch.Tensor) or real.layout != torch.strided:
        return result
    order, expected = _order(Meta.of(real)), _order(result)
    return _in_order(result, Meta.of(real)) if order != expected and sorted(order) == sorted(expected) else result


def _checks_its_arguments(op: private.Op) -> bool:
    """Most internal kernels do not, and are not called with sizes that we made up. Those of the norms' forwards do."""
    return not trusts_its_caller(op) or ("_norm" in op.name() and "backward" not in op.name())


def _with_fitting_counts(arguments: Arguments) -> Arguments:
    """Some ops are told the sizes of their tensors, or a number of groups."""
    if "HxW" in arguments:
        batch, channels, *others = arguments["input"].shape
        return arguments | {"N": batch, "C": channels, "HxW": math.prod(others), "group": 1}
    if "groups" in arguments and arguments.keys() >= {"input", "weight"} and not arguments.get("transposed"):
        return arguments | {"groups": arguments["input"].shape[1] // max(arguments["weight"].shape[1], 1)}
    return arguments


def _may_be_large(op: private.Op, arguments: Arguments) -> bool:
    """Whether a number among the arguments could make the result large, as a count of repeats does."""
    kinds = {parameter.name: str(parameter.type) for parameter in private.schema(op).arguments}
    is_a_factory = not _metas_in([value for name, value in arguments.items() if name != "out"])
    sizes = [
        value
        for name, value in arguments.items()
        if (is_a_factory or "int" in kinds[name] or "float" in kinds[name]) and not isinstance(value, Meta)
        if not name.endswith(("index", "idx"))
    ]
    numbers = [abs(leaf) for leaf in private.tree_leaves(sizes) if type(leaf) in (int, float) and abs(leaf) > 1]
    return math.prod(numbers) > _MAX_ELEMENTS


def _metas_in(value: Any) -> list[Meta]:
    if isinstance(value, Meta):
        return [value]
    return [meta for item in value for meta in _metas_in(item)] if isinstance(value, list | tuple) else []


def _is_usual(arguments: Arguments) -> bool:
    """Contiguous tensors of one wide float type, for which fake tensors' rules are right."""
    metas = _metas_in(list(arguments.values()))
    dtypes = {meta.dtype for meta in metas} | {value for value in arguments.values() if isinstance(value, torch.dtype)}
    has_huge_number = any(type(value) is float and 1e38 < abs(value) < math.inf for value in arguments.values())
    is_contiguous = all(meta.strides == contiguous_strides(meta.shape) for meta in metas)
    return len(dtypes) <= 1 and dtypes.issubset(_USUAL_DTYPES) and is_contiguous and not has_huge_number


def _shrunk(value: Any, name: str) -> Any:
    if isinstance(value, Meta):
        shape = tuple(min(size, _LENGTH) for size in value.shape)
        dense = _in_order(Meta.contiguous(shape, value.dtype), value).strides
        return Meta(shape, tuple(new if old else 0 for new, old in zip(dense, value.strides)), 0, value.dtype)
    if isinstance(value, list | tuple):
        return [min(size, _LENGTH) for size in value] if name in _SHAPES else [_shrunk(item, name) for item in value]
    return None if name == "generator" else value


def _order(meta: Meta) -> list[int]:
    """The axes that are longer than 1, outermost first."""
    return sorted((axis for axis, size in enumerate(meta.shape) if size > 1), key=lambda axis: -meta.strides[axis])


def _in_order(meta: Meta, model: Meta) -> Meta:
    """A dense tensor whose axes lie in memory as the model's do."""
    if len(meta.shape) != len(model.shape):
        return meta
    order = sorted(range(len(meta.shape)), key=lambda axis: -model.strides[axis])
    strides = dict(zip(order, contiguous_strides(tuple(meta.shape[axis] for axis in order))))
    return meta._replace(strides=tuple(strides[axis] for axis in range(len(order))))


def _run(op: private.Op, arguments: Arguments, retyped: Callable[[torch.dtype], torch.dtype]) -> Any:
    """Floats are 1 and integers 0, which is an index into anything."""

    def real(value: Any) -> Any:
        if isinstance(value, Meta):
            memory = torch.full([value.span], int(value.dtype.is_floating_point), device="cpu")
            return memory.to(retyped(value.dtype)).as_strided(value.shape, value.strides)
        if isinstance(value, list):
            return [real(item) for item in value]
        return retyped(value) if isinstance(value, torch.dtype) else value

    with (
        private.outside_modes(),
        torch.no_grad(),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
    ):
        return op(**{name: real(value) for name, value in arguments.items()})


def _runs_with_usual_dtypes(op: private.Op, arguments: Arguments) -> bool:
    """If it does, then the call failed because of a dtype, and not because of the tiny tensors' sizes or values."""

    def usual(for_integers: torch.dtype, for_masks: torch.dtype, dtype: torch.dtype) -> torch.dtype:
        if dtype.is_floating_point:
            return torch.float64
        if dtype == torch.bool:
            return for_masks
        return dtype if dtype.is_complex else for_integers

    is_a_division = any(word in op.name() for word in ("div", "remainder", "fmod"))  # of 0 by 0, here
    choices = [(torch.int64, torch.bool), (torch.bool, torch.bool), (torch.float64, torch.float64)]
    for integers, masks in choices[: 1 if is_a_division else None]:
        try:
            _run(op, arguments, functools.partial(usual, integers, masks))
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        return True
    return False
