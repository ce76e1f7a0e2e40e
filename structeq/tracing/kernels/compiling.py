"""From a kernel and its arguments to its IR, which needs no GPU. This holds the uses of Triton's private API."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import triton
from triton._C.libtriton import ir, passes
from triton.backends.compiler import GPUTarget
from triton.compiler.compiler import ASTSource, make_backend
from triton.language.semantic import TritonSemantic
from triton.runtime.jit import mangle_type

from structeq.core import private
from structeq.core.kernels import driver_pretended
from structeq.core.patching import patched
from structeq.errors import CaptureError
from structeq.tracing.kernels.arithmetic import constant_in
from structeq.tracing.kernels.ir import Region, ops_in, parse

TARGET = GPUTarget("cuda", 90, 32)
_LOWERINGS = ("add_rewrite_tensor_pointer", "add_rewrite_tensor_descriptor_to_pointer")  # those that this release has

_compiled: weakref.WeakKeyDictionary[Any, dict[str, Region]] = weakref.WeakKeyDictionary()


def lifted_arguments(kernel: Any, arguments: Mapping[str, Any]) -> tuple[Region, list[str]]:
    """The kernel's body, and the names of the arguments that are not compiled into it."""
    signature = {
        parameter.name: "constexpr" if parameter.is_constexpr else _type_of(parameter, arguments[parameter.name])
        for parameter in kernel.params
    }
    constants = {name: arguments[name] for name, kind in signature.items() if kind == "constexpr"}
    bodies, key = _compiled.setdefault(kernel.fn, {}), repr((signature, constants))
    if key not in bodies:
        with private.outside_modes(), warnings.catch_warnings(action="ignore"):
            with _literals_noted() as literals, _float_extremes_kept(), driver_pretended(lambda: None):
                body = parse(_to_text(kernel, signature, constants), kernel.__name__)
            _restore_literals(body, literals)
            _fix_order_before_sums(body)
            bodies[key] = body
    return bodies[key], [name for name in signature if name not in constants]


@contextmanager
def _literals_noted() -> Iterator[list[float]]:
    literals, make_constant = [], TritonSemantic.scalar_constant

    def noting(semantic: Any, value: Any, dtype: Any) -> Any:
        if (dtype.is_fp16() or dtype.is_bf16()) and isinstance(value, int | float):
            literals.append(float(value))
        return make_constant(semantic, value, dtype)

    with patched(TritonSemantic, scalar_constant=noting):
        yield literals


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


def _restore_literals(body: Region, literals: list[float]) -> None:
    """The IR holds a 16-bit constant as rounded. To a proof that is a cast of the number which the source gave."""
    for op in ops_in(body):
        dtype = op.types[-1].dtype if op.name == "arith.constant" and op.types else None
        if dtype in (torch.float16, torch.bfloat16):
            rounded = torch.tensor(constant_in(op), dtype=dtype)
            sources = {literal for literal in literals if torch.tensor(literal, dtype=dtype) == rounded}
            if len(sources) == 1 and rounded.isfinite() and rounded != 0:
                op.text = repr(sources.pop())


def _fix_order_before_sums(body: Region) -> None:
    """`tl.sum` with no axis flattens in any order, which makes no difference to it."""
    ops = list(ops_in(body))
    for op in (op for op in ops if op.name == "tt.reshape" and len(op.types[-1].shape) == 1):
        if all(use.name == "tt.reduce" and len(use.results) == 1 for use in ops if op.results[0] in use.operands):
            op.text = op.text.replace("allow_reorder", "")


def _type_of(parameter: Any, value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return str(mangle_type(triton.MockTensor(value.dtype)))
    if isinstance(value, bool | int | float):
        return str(getattr(parameter, "annotation_type", "") or mangle_type(value))
    if value is None or isinstance(value, str | triton.language.dtype | triton.language.constexpr | triton.JITFunction):
        return "constexpr"
    raise CaptureError(f"its argument {parameter.name} is a {type(value).__name__}")


def _to_text(kernel: Any, signature: dict[str, str], constants: dict[str, Any]) -> str:
    backend, context = make_backend(TARGET), ir.context()
    options = backend.parse_options({"sanitize_overflow": False})
    ir.load_dialects(context)
    backend.load_dialects(context)
    functions = backend.get_codegen_implementation(options), backend.get_module_map()
    module = ASTSource(kernel, signature, constants).make_ir(TARGET, options, *functions, context)
    manager = ir.pass_manager(context)
    passes.common.add_inliner(manager)
    for name in _LOWERINGS:
        getattr(passes.ttir, name, lambda _: None)(manager)
    passes.common.add_symbol_dce(manager)
    manager.run(module, "structeq")
    return str(module.str())
