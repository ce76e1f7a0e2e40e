"""The functions that Triton spells as tricks on the bits of floats. Each is compiled to one op instead."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import triton
import triton.language as tl
from triton._C.libtriton import ir
from triton.compiler.code_generator import CodeGenerator
from triton.language.semantic import TritonSemantic

from structeq.frontends.triton.known import GRID_RANK
from structeq.frontends.triton.ttir import Op
from structeq.runtime.patching import patched

_LIBRARY = "structeq"  # of the external functions that stand for them


@contextmanager
def kept() -> Iterator[None]:
    with _float_extremes_kept(), _permutations_kept():
        yield


def is_a_permutation(op: Op) -> bool:
    return op.name == "tt.extern_elementwise" and op.attributes["libname"] == _LIBRARY


def permuted(op: Op, block: torch.Tensor) -> torch.Tensor:
    name, axis = op.attributes["symbol"].split()
    if name == "flip":
        return block.flip(GRID_RANK + int(axis))
    return block.sort(GRID_RANK + int(axis), descending=name == "descending").values


def _permutations_kept() -> AbstractContextManager[None]:
    """`tl.flip` and `tl.sort` swap lanes by exclusive ors. A call that they would reject is left to them."""
    call = CodeGenerator.call_JitFunction

    def calling(generator: Any, function: Any, args: Any, kwargs: Any, *rest: Any, **named: Any) -> Any:
        if function is not tl.standard.flip and function is not tl.standard.sort:
            return call(generator, function, args, kwargs, *rest, **named)
        given = function.signature.bind(*args, **kwargs).arguments
        block, dim, descending = (tl.core._unwrap_if_constexpr(given.get(key)) for key in ("x", "dim", "descending"))
        rank = len(block.shape)
        if function is tl.standard.flip and dim in range(-rank, rank):
            symbol = f"flip {dim % rank}"
        elif function is tl.standard.sort and rank and dim in (None, rank - 1) and not block.dtype.is_int_unsigned():
            symbol = f"{'descending' if descending else 'ascending'} {rank - 1}"
        else:
            return call(generator, function, args, kwargs, *rest, **named)
        kind = block.type.to_ir(generator.builder)
        made = generator.builder.create_extern_elementwise(_LIBRARY, "", symbol, [block.handle], kind, False)
        return tl.tensor(made, block.type)

    return patched(CodeGenerator, call_JitFunction=calling)


def _float_extremes_kept() -> AbstractContextManager[None]:
    """Triton spells the atomic maximum of floats as two atomics on their bits. Keep it as one."""

    def whole(name: str) -> Any:
        original = getattr(TritonSemantic, f"atomic_{name}")

        def atomic(semantic: Any, pointer: Any, value: Any, mask: Any, order: str, scope: str) -> Any:
            pointer, value, mask = semantic.atom_red_typechecking_impl(pointer, value, mask, name)
            if value.dtype.is_int():
                return original(semantic, pointer, value, mask, order, scope)
            settings = semantic._str_to_sem(order), semantic._str_to_scope(scope)
            operands = pointer.handle, value.handle, mask.handle
            made = semantic.builder.create_atomic_rmw(getattr(ir.ATOMIC_OP, name.upper()), *operands, *settings)
            return triton.language.tensor(made, value.type)

        return atomic

    return patched(TritonSemantic, atomic_max=whole("max"), atomic_min=whole("min"))
