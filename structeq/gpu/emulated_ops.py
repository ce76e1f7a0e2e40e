"""What Triton's interpreter lacks: bfloat16, float8, libdevice, and a check of each address before it is used."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import libdevice as cuda_libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle
from triton.runtime.interpreter import interpreter_builder as builder

from structeq.errors import NotReplayable
from structeq.gpu import ptx
from structeq.gpu.libdevice import LIBDEVICE
from structeq.runtime.patching import patched

Function = Callable[..., Any]

_FLOAT8 = {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}
_ARITHMETIC = ("binary_op", "unary_op", "create_clampf", "create_fma", "create_rsqrt", "create_erf")


@contextmanager
def ops_mended(storages: Sequence[torch.UntypedStorage]) -> Iterator[None]:
    """For one launch, which may touch these."""
    extents = [(own.data_ptr(), own.data_ptr() + own.nbytes()) for own in storages if own.device.type == "cpu"]
    load, store, dot = builder.create_masked_load, builder.create_masked_store, builder.create_dot
    update, swap = builder.create_atomic_rmw, builder.create_atomic_cas

    def checked(pointers: Any, mask: Any = None) -> Any:
        addresses = pointers.data if mask is None else pointers.data[np.broadcast_to(mask.data, pointers.data.shape)]
        if addresses.size:
            width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            low, high = int(addresses.min()), int(addresses.max()) + width
            if not any(start <= low and high <= stop for start, stop in extents):
                raise NotReplayable("it reaches outside the memory of its arguments")
        return pointers

    def atomic(kind: Any, pointers: Any, value: Any, mask: Any, *rest: Any) -> Any:
        if _is_encoded(value):
            raise NotReplayable(f"it has an atomic on {value.dtype}")
        return update(kind, checked(pointers, mask), value, mask, *rest)

    with (
        patched(
            builder,
            **{name: _in_float32(getattr(builder, name)) for name in _ARITHMETIC},
            options=dataclasses.replace(builder.options, sanitize_overflow=False),
            create_add=_wrapping_one_bit(builder.create_add),
            create_sub=_wrapping_one_bit(builder.create_sub),
            cast_impl=_cast,
            create_fp_to_fp=_cast,
            get_bf16=lambda value: _cast(builder.get_fp32(value), tl.bfloat16),
            create_dot=lambda left, right, *rest: dot(_widened(left), _widened(right), *rest),
            create_inline_asm=_assembled,
            create_print=lambda *args: None,
            create_masked_load=lambda at, mask, *rest, **named: load(checked(at, mask), mask, *rest, **named),
            create_masked_store=lambda at, value, mask, *rest: store(checked(at, mask), value, mask, *rest),
            create_atomic_rmw=atomic,
            create_atomic_cas=lambda at, *rest: swap(checked(at), *rest),
        ),
        patched(interpreter.ReduceScanOpInterface, apply=_combining(interpreter.ReduceScanOpInterface.apply)),
        patched(libdevice, **_stand_ins_for(libdevice)),
        patched(cuda_libdevice, **_stand_ins_for(cuda_libdevice)),
    ):
        yield


def _is_encoded(value: Any) -> bool:
    """Floats that NumPy lacks are held as their bits."""
    return isinstance(value, TensorHandle) and value.dtype.scalar.is_floating() and value.data.dtype.kind == "u"


def _widened(value: Any) -> Any:
    if not _is_encoded(value):
        return value
    if value.dtype.scalar in _FLOAT8:
        return TensorHandle(torch.tensor(value.data).view(_FLOAT8[value.dtype.scalar]).float().numpy(), tl.float32)
    if not value.dtype.scalar.is_bf16():
        raise NotReplayable(f"it computes with {value.dtype}")
    return TensorHandle((value.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _cast(value: Any, target: Any, rounding: Any = None) -> Any:
    data, dtype = _widened(value).data, target.scalar
    if (dtype.is_fp8() and dtype not in _FLOAT8) or rounding == interpreter._ir.ROUNDING_MODE.RTZ:
        raise NotReplayable(f"it casts to {dtype} in a way that torch does not")
    if dtype in _FLOAT8:
        largest = torch.finfo(_FLOAT8[dtype]).max
        saturated = torch.tensor(data.astype(np.float32)).clamp(-largest, largest)
        return TensorHandle(saturated.to(_FLOAT8[dtype]).view(torch.uint8).numpy(), dtype)
    if dtype.is_bf16():
        return TensorHandle(torch.tensor(data.astype(np.float32)).bfloat16().view(torch.uint16).numpy(), dtype)
    return TensorHandle(data.astype(interpreter._get_np_dtype(dtype)), dtype)


def _in_float32(op: Function) -> Function:
    def rounded(*operands: Any) -> Any:
        if not _is_encoded(operands[0]):
            return op(*operands)
        result = op(*map(_widened, operands))
        return result if result.data.dtype == np.bool_ else _cast(result, tl.bfloat16)

    return rounded


def _wrapping_one_bit(op: Function) -> Function:
    """The sum or difference of two `int1` is their exclusive or. Triton 3.6's interpreter saturates, as NumPy does."""
    return lambda left, right: builder.create_xor(left, right) if left.data.dtype == np.bool_ else op(left, right)


def _combining(apply: Function) -> Function:
    def combined(op: Any, blocks: Any) -> Any:
        if not isinstance(blocks, tuple):
            return combined(op, (blocks,))[0]
        results = apply(op, tuple(block.to(tl.float32) if _is_encoded(block.handle) else block for block in blocks))
        return tuple(out.to(block.dtype) if _is_encoded(block.handle) else out for block, out in zip(blocks, results))

    return combined


def _assembled(assembly: str, constraints: str, values: Any, types: Any, is_pure: bool, pack: int) -> Any:
    if pack != 1 or not values or any(value.dtype.scalar != tl.float32 for value in values):
        raise NotReplayable("it uses inline assembly that is not on one float32 at a time")
    operands = torch.broadcast_tensors(*(torch.tensor(value.data.copy()) for value in values))
    result = ptx.result_of(assembly, constraints, operands).expand(operands[0].shape)
    return SimpleNamespace(get_result=lambda position: TensorHandle(result.numpy().copy(), tl.float32))


def _elementwise(function: Function) -> Function:
    def call(*operands: Any) -> Any:
        blocks = [interpreter.interpreter_semantic.to_tensor(operand) for operand in operands]
        data = function(*(torch.tensor(block.handle.data.copy()) for block in blocks)).numpy()
        dtype, shaped = blocks[0].dtype, max(blocks, key=lambda block: (block.handle.data.size, len(block.shape)))
        if dtype not in (tl.float32, tl.float64):
            raise NotReplayable(f"it calls libdevice on {dtype}")
        if data.dtype.kind == "f":
            data = data.astype(blocks[0].handle.data.dtype)
        else:
            dtype = tl.int1 if data.dtype.kind == "b" else tl.int32
        kind = tl.block_type(dtype, shaped.type.shape) if shaped.type.is_block() else dtype
        return tl.tensor(TensorHandle(data, dtype), kind)

    return call


def libdevice_on_blocks(name: str) -> Function:
    """Triton's own stand-in would return None, on which a kernel can go on computing."""

    def refuse(*operands: Any) -> Any:
        raise NotReplayable(f"it calls libdevice's {name}")

    return _elementwise(LIBDEVICE[name]) if name in LIBDEVICE else refuse


@functools.cache
def _stand_ins_for(module: ModuleType) -> dict[str, Function]:
    names = (name for name, value in vars(module).items() if getattr(value, "__module__", None) == module.__name__)
    return {name: libdevice_on_blocks(name) for name in (*names, *LIBDEVICE)}
