"""Triton's compiler, stopped at the earliest stage that gives each fact. It needs no GPU, and writes no cache."""

from __future__ import annotations

import functools
import math
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
from triton._C.libtriton import ir, nvidia, passes
from triton.compiler.compiler import make_backend
from triton.language.semantic import TritonSemantic

from structeq.frontends.triton import idioms, whole_ops
from structeq.frontends.triton.layouts import Lowered
from structeq.frontends.triton.parsing import parse
from structeq.frontends.triton.ttir import Body, Type, ops_in
from structeq.gpu import models
from structeq.gpu.jitted import driver_pretended
from structeq.runtime import private
from structeq.runtime.patching import patched

_LOWERINGS = ("add_rewrite_tensor_pointer", "add_rewrite_tensor_descriptor_to_pointer")  # those that this release has


@dataclass(eq=False)
class Front:
    """What the front end makes of one specialisation."""

    body: Body
    options: dict[str, Any]  # those that it read
    asks_the_driver: bool
    makes_descriptors: bool
    stages: int  # the most that a loop asks for


_fronts: weakref.WeakKeyDictionary[Any, dict[str, list[Front]]] = weakref.WeakKeyDictionary()
_lowered: weakref.WeakKeyDictionary[Front, dict[str, Lowered]] = weakref.WeakKeyDictionary()


class Build:
    """One specialisation of a kernel with its options, as Triton's launcher hands them to the compiler."""

    def __init__(self, source: Any, target: Any, options: dict[str, Any]) -> None:
        self.source, self._target = source, target
        self.options = options | {"sanitize_overflow": False}

    @functools.cached_property
    def front(self) -> Front:
        key = self.source.hash() + repr((self.source.constants, models.current()))
        fronts = _fronts.setdefault(self.source.fn, {}).setdefault(key, [])
        for front in fronts:
            if all(self.options[name] == value for name, value in front.options.items()):
                return front
        fronts.append(self._compile_front())
        return fronts[-1]

    @property
    def lowered(self) -> Lowered:
        known, key = _lowered.setdefault(self.front, {}), repr(self.options)
        if key not in known:
            with _compiling(lambda: None):
                known[key] = self._lower()
        return known[key]

    def needs_more_shared_memory_than(self, limit: int) -> bool:
        """Lowering is slow, so it is left out where a generous count of the blocks stays within the limit."""
        ops = list(ops_in(self.front.body))
        products = [op for op in ops if op.name.startswith("tt.dot")]
        stages = max(self.front.stages, self.options["num_stages"] if products else 0)
        loaded = sum(_bytes_of(op.types[0]) for op in ops if op.name == "tt.load")
        operands = sum(_bytes_of(kind) for op in products for kind in op.types[:2])
        largest = max((math.prod(kind.shape) for op in ops for kind in op.types), default=0)
        return stages * loaded + 3 * operands + 16 * largest > limit and self.lowered.shared_memory > limit

    def _compile_front(self) -> Front:
        questions: list[None] = []
        with (
            _compiling(lambda: questions.append(None)),
            _literals_noted() as literals,
            _descriptors_noted() as descriptors,
            whole_ops.kept(),
        ):
            backend = make_backend(self._target)
            options = _Watched(backend.parse_options(dict(self.options)))
            with self._module(backend, options) as module:
                manager = ir.pass_manager(module.context)
                passes.common.add_inliner(manager)
                for name in _LOWERINGS:
                    getattr(passes.ttir, name, lambda _: None)(manager)
                passes.common.add_symbol_dce(manager)
                manager.run(module, "structeq")
                body = parse(module.str()).kernel
            _restore_literals(body, literals)
            _fix_order_before_sums(body)
            idioms.name_extremes(body)
        read = {name: value for name, value in self.options.items() if name in options.names_read}
        stages = max(op.attributes.get("tt.num_stages", 0) for op in ops_in(body))
        return Front(body, read, bool(questions), bool(descriptors), stages)

    def _lower(self) -> Lowered:
        backend = make_backend(self._target)
        options, stages, metadata = backend.parse_options(dict(self.options)), {}, {}  # type: ignore[var-annotated]
        backend.add_stages(stages, options, self.source.language)
        with self._module(backend, options) as module:

            def stop(manager: Any, *settings: Any) -> None:
                manager.run(module, "structeq")
                raise _Stopped

            # What follows, the translation to LLVM, takes seconds for large tiles.
            with patched(nvidia.passes.ttgpuir, add_to_llvmir=stop), suppress(_Stopped):
                for stage in ("ttir", "ttgir", "llir"):
                    stages[stage](module, metadata)
            return Lowered(parse(module.str()), module.get_int_attr("ttg.shared") or 0)

    @contextmanager
    def _module(self, backend: Any, options: Any) -> Iterator[Any]:
        context = ir.context()
        ir.load_dialects(context)
        backend.load_dialects(context)
        functions = backend.get_codegen_implementation(options), backend.get_module_map()
        yield self.source.make_ir(self._target, options, *functions, context)


class _Stopped(Exception):
    pass


class _Watched:
    def __init__(self, options: Any) -> None:
        self._options = options
        self.names_read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        self.names_read.add(name)
        return getattr(self._options, name)


@contextmanager
def _compiling(on_query: Callable[[], None]) -> Iterator[None]:
    with private.outside_modes(), warnings.catch_warnings(action="ignore"), driver_pretended(on_query):
        yield


def _bytes_of(kind: Type) -> int:
    return math.prod(kind.shape) * (kind.dtype.itemsize if kind.dtype else 8)


@contextmanager
def _literals_noted() -> Iterator[list[float]]:
    literals, make_constant = [], TritonSemantic.scalar_constant

    def noting(semantic: Any, value: Any, dtype: Any) -> Any:
        if (dtype.is_fp16() or dtype.is_bf16() or dtype.is_fp32()) and isinstance(value, int | float):
            literals.append(float(value))
        return make_constant(semantic, value, dtype)

    with patched(TritonSemantic, scalar_constant=noting):
        yield literals


@contextmanager
def _descriptors_noted() -> Iterator[list[Any]]:
    descriptors, make_descriptor = [], TritonSemantic.make_tensor_descriptor

    def noting(*args: Any, **kwargs: Any) -> Any:
        descriptors.append(make_descriptor(*args, **kwargs))
        return descriptors[-1]

    with patched(TritonSemantic, make_tensor_descriptor=noting):
        yield descriptors


def _restore_literals(body: Body, literals: list[float]) -> None:
    """The IR holds a constant as rounded. To a proof that is a cast of the number which the source gave."""
    for op in ops_in(body):
        dtype = op.types[-1].dtype if op.name == "arith.constant" and op.types else None
        if dtype in (torch.float16, torch.bfloat16) or (dtype == torch.float32 and not float(op.constant).is_integer()):
            rounded = torch.tensor(op.constant, dtype=dtype)
            near = {literal for literal in literals if math.isclose(literal, op.constant, rel_tol=0.5)}
            sources = {literal for literal in near if torch.tensor(literal, dtype=dtype) == rounded}
            if len(sources) == 1 and rounded.isfinite() and rounded != 0:
                op.attributes["value"] = sources.pop()


def _fix_order_before_sums(body: Body) -> None:
    """`tl.sum` with no axis flattens in any order, which makes no difference to it."""
    ops = list(ops_in(body))
    for op in (op for op in ops if op.name == "tt.reshape" and len(op.types[-1].shape) == 1):
        if all(use.name == "tt.reduce" and len(use.results) == 1 for use in ops if op.results[0] in use.operands):
            op.keywords = [keyword for keyword in op.keywords if keyword != "allow_reorder"]
