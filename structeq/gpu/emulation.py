"""Launching jitted kernels in Triton's interpreter, with the meaning that Triton's compiler gives to their Python."""

from __future__ import annotations

import ast
import functools
import importlib
import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import MethodType, SimpleNamespace
from typing import Any, NoReturn

import numpy as np
import torch
import triton
import triton.language as tl
from triton.runtime import interpreter

from structeq.errors import NotReplayable
from structeq.gpu.emulated_ops import libdevice_on_blocks, ops_mended
from structeq.gpu.jitted import Tuner, arguments_of, driver_pretended, launches_replaced
from structeq.runtime import private
from structeq.runtime.patching import patched

_LANES_IN_A_STEP = 2000


class Interpreted:
    def __init__(self, steps: int) -> None:
        self._steps_left = float(steps)
        self._functions: dict[Any, Callable[..., Any]] = {}
        self._refusal: NotReplayable | None = None
        self._addressed: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()  # a table may point into these

    @contextmanager
    def launches(self) -> Iterator[None]:
        def data_ptr(tensor: torch.Tensor) -> int:
            self._addressed.add(tensor.untyped_storage())
            return plain_data_ptr(tensor)

        plain_data_ptr = torch.Tensor.data_ptr
        try:
            with launches_replaced(self._run, _run_first_configuration), patched(torch.Tensor, data_ptr=data_ptr):
                yield
        except Exception:
            if self._refusal is None:
                raise
        if self._refusal is not None:  # even if the program caught it
            raise self._refusal

    def _refuse(self, reason: str) -> NoReturn:
        self._refusal = self._refusal or NotReplayable(reason)
        raise self._refusal

    def _run(self, kernel: Any, /, *args: Any, grid: Any, warmup: bool = False, **kwargs: Any) -> _Uncompiled:
        if not warmup:
            for hook in kernel.pre_run_hooks:
                hook(*args, **kwargs)
            arguments = arguments_of(kernel, args, kwargs)
            sizes = [*(grid(arguments) if callable(grid) else grid), 1, 1][:3]
            try:
                with private.outside_modes(), np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
                    self._interpret(kernel, arguments, [int(size) for size in sizes])
            except Exception as error:
                reason = error.cause if isinstance(error, NotReplayable) else repr(error)
                self._refuse(f"Triton's interpreter cannot run {kernel.__name__}: {reason}")
        return _Uncompiled(lambda: self._refuse(f"the program uses what {kernel.__name__} compiles to"))

    def _interpret(self, kernel: Any, arguments: dict[str, Any], sizes: list[int]) -> None:
        storages = [*self._addressed, *(own.untyped_storage() for own in _tensors_in(tuple(arguments.values())))]
        with self._language_interpreted(), ops_mended(storages), driver_pretended(lambda: None):
            values = {parameter.name: _passed(parameter, arguments[parameter.name]) for parameter in kernel.params}
            interpreter.interpreter_builder.set_grid_dim(*sizes)
            self._spend(0, to_come=np.prod(sizes, dtype=float))
            for program in itertools.product(*map(range, sizes)):
                interpreter.interpreter_builder.set_grid_idx(*program)
                kernel(**values)

    def _spend(self, steps: float, to_come: float = 0) -> None:
        self._steps_left -= steps
        if self._steps_left < to_come:
            raise NotReplayable("it is too much work at these sizes")

    @contextmanager
    def _language_interpreted(self) -> Iterator[None]:
        make_handle = interpreter.TensorHandle.__init__

        def make_counted_handle(handle: Any, data: Any, *args: Any, **kwargs: Any) -> None:
            self._spend(1 + np.size(data) / _LANES_IN_A_STEP)
            make_handle(handle, data, *args, **kwargs)

        _finish_importing_triton()
        with ExitStack() as stack:
            for owner in (tl, tl.core, tl.math, tl.tensor, tl.dtype, tl.condition, tl.core.tensor_descriptor_base):
                stack.callback(_restore, owner, dict(vars(owner)))
            interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
            tl.range = tl.core.range = _range
            tl.static_print = tl.core.static_print = lambda *args, **kwargs: None
            stack.enter_context(patched(interpreter.TensorHandle, __init__=make_counted_handle))
            stack.enter_context(
                patched(
                    triton.JITFunction,
                    __call__=lambda kernel, /, *args, **kwargs: self._function(kernel)(*args, **kwargs),
                    __get__=lambda kernel, block, owner=None: kernel if block is None else MethodType(kernel, block),
                )
            )
            yield

    def _function(self, kernel: Any) -> Callable[..., Any]:
        """It gets a copy of its globals, which the interpreter would add to."""
        if kernel.fn not in self._functions:
            (definition,) = interpreter.ASTTransformer().visit(_Logic().visit(kernel.parse())).body
            definition.returns, definition.args.defaults = None, []
            definition.args.kw_defaults = [None] * len(definition.args.kwonlyargs)
            for parameter in ast.walk(definition.args):
                if isinstance(parameter, ast.arg):
                    parameter.annotation = None
            own = {name: _callable_here(value) for name, value in kernel.get_capture_scope().items()}
            scope, made = vars(interpreter) | _BUILTINS | own, {}  # type: ignore[var-annotated]
            exec(compile(ast.fix_missing_locations(ast.Module([definition], [])), "<kernel>", "exec"), scope, made)
            function = self._functions[kernel.fn] = made[definition.name]
            function.__defaults__, function.__kwdefaults__ = kernel.fn.__defaults__, kernel.fn.__kwdefaults__
        return self._functions[kernel.fn]


class _Uncompiled:
    """What a launch returns."""

    def __init__(self, refuse: Callable[[], NoReturn]) -> None:
        self._refuse = refuse

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    def __getitem__(self, grid: Any) -> NoReturn:
        self._refuse()


def _run_first_configuration(tuner: Tuner, /, *args: Any, **kwargs: Any) -> Any:
    return tuner.launch(tuner.configurations(kwargs)[0], args, kwargs)


@functools.cache
def _finish_importing_triton() -> None:
    """A module that is first imported while the language is patched keeps the interpreter's functions for good."""
    importlib.import_module("triton.compiler.code_generator")  # it keeps `min`, `max` and `print`
    triton.runtime.jit.mangle_type(0)  # the first call imports Gluon, which wraps much of the language


def _restore(owner: Any, attributes: dict[str, Any]) -> None:
    for name, value in list(vars(owner).items()):
        if name not in attributes:
            delattr(owner, name)
        elif value is not attributes[name]:
            setattr(owner, name, attributes[name])


def _tensors_in(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _tensors_in(item)
    elif hasattr(value, "base"):  # a descriptor, or a tensor with another dtype
        yield from _tensors_in(value.base)


def _passed(parameter: Any, value: Any) -> Any:
    """A number is a scalar of its type, but a 1 is built into the kernel."""
    if parameter.is_constexpr:
        return value
    if not isinstance(value, int | float):
        return interpreter._implicit_cvt(value)
    if parameter.annotation_type:
        return tl.full((), value, tl.str_to_ty(parameter.annotation_type, None))
    if type(value) is int and value == 1 and not parameter.do_not_specialize:
        return value
    if isinstance(value, float):
        return tl.full((), value, tl.float32)
    is_wide = 2**31 <= value < 2**63
    return tl.full((), value, tl.int64) if is_wide else interpreter.interpreter_semantic.to_tensor(value)


def _callable_here(value: Any) -> Any:
    """For a function of the language that was imported by its own name."""
    if not isinstance(value, type(_range)):
        return value
    if (value.__module__ or "").endswith(".libdevice"):
        return libdevice_on_blocks(value.__name__)
    if tl.core.is_builtin(value):
        return functools.partial(value, _semantic=interpreter.interpreter_semantic)
    return value


def _range(first: Any, last: Any = None, step: Any = None, **hints: Any) -> Iterator[Any]:
    """A loop's counter is a scalar of the type of its bounds."""
    bounds = [*((0, first) if last is None else (first, last)), 1 if step is None else step]
    scalars = [interpreter.interpreter_semantic.to_tensor(bound) for bound in bounds]
    dtype = functools.reduce(interpreter.interpreter_semantic.integer_promote_impl, (s.dtype for s in scalars))
    for counter in range(*(scalar.handle.data.item() for scalar in scalars)):
        yield interpreter.interpreter_semantic.scalar_constant(counter, dtype)


def _extreme(of_numbers: Callable[..., Any], name: str) -> Callable[..., Any]:
    def extreme(*values: Any) -> Any:
        if any(isinstance(value, tl.tensor) for value in values):
            return functools.reduce(getattr(tl, name), values)
        return of_numbers(*values)

    return extreme


def _connective(name: str, *operands: Callable[[], Any]) -> Any:
    """Only a constant cuts `and` and `or` short. Blocks are combined lane by lane."""
    blocks = []
    for operand in operands:
        if isinstance(value := operand(), tl.tensor):
            blocks.append(value)
        elif bool(value) == (name == "logical_or"):
            return value
    return functools.reduce(lambda a, b: getattr(a, name)(b), blocks) if blocks else value


def _negation(value: Any) -> Any:
    return value == 0 if isinstance(value, tl.tensor) else not value


class _Logic(ast.NodeTransformer):
    """The interpreter would take any block as true."""

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        name = ast.Constant("logical_or" if isinstance(node.op, ast.Or) else "logical_and")
        operands = [ast.Lambda(ast.arguments([], [], None, [], [], None, []), self.visit(v)) for v in node.values]
        return ast.Call(ast.Name("_connective", ast.Load()), [name, *operands], [])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return ast.Call(ast.Name("_negation", ast.Load()), [self.visit(node.operand)], [])


_BUILTINS = {
    "range": _range,
    "min": _extreme(min, "minimum"),
    "max": _extreme(max, "maximum"),
    "print": lambda *args, **kwargs: None,
    "_connective": _connective,
    "_negation": _negation,
}
