"""The dispatch mode that turns a running program into functional nodes."""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from structeq.errors import CaptureError
from structeq.gpu import library_ops
from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.evaluate import UNINITIALISED, constant_value, elements_in, reads_uninitialised_memory
from structeq.ir.fixed import fixed_value
from structeq.ir.graph import (
    History,
    Meta,
    Node,
    Opaque,
    Product,
    Table,
    Variable,
    Write,
    ancestors,
    completes,
    op_names,
)
from structeq.ir.integers.analysis import is_integral
from structeq.programs.references import registration_stub
from structeq.runtime import private
from structeq.runtime.limits import count_op
from structeq.runtime.patching import patched
from structeq.runtime.source import Site
from structeq.runtime.switches import PRODUCTS, switches_on
from structeq.tracing import conditions, draws, fixed_masks
from structeq.tracing.addresses import RAW_MEMORY_FIX, Addresses
from structeq.tracing.bodies import CarriedVariable
from structeq.tracing.claims import Claims
from structeq.tracing.logs import is_only_logged
from structeq.tracing.memory import Window, same_window
from structeq.tracing.meta_device import MetaTensors
from structeq.tracing.mutations import Mutations
from structeq.tracing.paths import Path
from structeq.tracing.provenance import Provenance
from structeq.tracing.ragged.conversions import converting_namespace
from structeq.tracing.ragged.dispatch import MAKING, dispatched, has_sizes_from_data, makes_a_size_from_data
from structeq.tracing.ragged.shapes import Shapes
from structeq.tracing.ragged.skips import Skips
from structeq.tracing.ragged.tensor import Ragged
from structeq.tracing.real_tensors import MAX_COPIED, RealTensors
from structeq.tracing.rewrites import rewrite_for
from structeq.tracing.schemas import Kind, NeedsData, OpInfo, check_dtypes, infer, info_of
from structeq.tracing.storages import Storages
from structeq.tracing.symbolic import Symbolic
from structeq.tracing.usage import Usage

aten = torch.ops.aten

_MAX_COMPUTED = 1 << 31  # elements, for a constant whose value the program asks for
_REINTERPRETING = {aten.view.dtype, aten.view_as_real.default, aten.view_as_complex.default}
_LAZY = {aten._conj.default: aten._conj_physical.default, aten._neg_view.default: aten.neg.default}
_RESHAPES = {aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default}
_RAISING = op_names("""
    index gather embedding index_select index_put index_add scatter scatter_add nll_loss_forward floor_divide
    index_copy index_fill index_reduce scatter_reduce take put remainder fmod div
""")
_ASSERTS = {aten._assert_async.default, aten._assert_async.msg}
_PLAIN_TENSORS = frozenset({Symbolic, Ragged, torch.Tensor})
_rewrite_for = functools.cache(rewrite_for)


@functools.cache
def _is_ordinary(op: private.Op) -> bool:
    """Whether nothing but its kind says how it is recorded."""
    is_special = op in {*_ASSERTS, *fixed_masks.OPS, *conditions.CHECKS, *MAKING, aten._local_scalar_dense.default}
    takes_a_shape = op is aten._to_copy.default or re.fullmatch("new_.*|.*_like", op.overloadpacket.__name__)
    return op.namespace == "aten" and not (is_special or takes_a_shape or _rewrite_for(op))


class Recorder(private.DispatchMode):
    def __init__(self, on_meeting_a_gpu: Callable[[], None] = lambda: None) -> None:
        super().__init__()
        self._on_meeting_a_gpu = on_meeting_a_gpu
        self.provenance, self.draws = Provenance(), draws.Draws()
        self.replacements: dict[private.Op, Callable[..., Any]] = {}  # fused ops that have a reference
        self.requirements: list[Node] = []
        self.history = History()
        self.refusal: CaptureError | None = None  # kept, in case the user's code catches it
        self.refusal_site: Site | None = None
        self.elements_made = 0
        self.usage = Usage()
        self.watched_variables: dict[str, list[CarriedVariable]] = {}  # of the next kernel, by an invariant
        self.path = Path()
        self.addresses = Addresses(self.refuse, self.assume)
        self.assumptions: dict[Assumption, None] = {}
        self.communicate: Callable[..., Any] = _refuse_collective
        self.claims, self.real_tensors = Claims(), RealTensors(self.emit, on_meeting_a_gpu)
        self._mutations, self.storages = Mutations(self), Storages(self)
        self._site, self._meta_tensors = Site(), MetaTensors(self)
        self.skips = Skips(self)
        self.start_shapes([])

    def start_shapes(self, facts: list[Node]) -> None:
        """The facts are requirements of the reference's."""
        self.facts, self.shapes = facts, Shapes(self, self.skips.rows_of)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _PLAIN_TENSORS.issuperset(types):
            return NotImplemented  # a tensor subclass unwraps itself, and calls us again
        count_op()
        try:
            if not self.skips.running:
                return self._dispatch(op, args, kwargs or {})
            with self.skips.paused():
                return self._dispatch(op, args, kwargs or {})
        except CaptureError as error:
            raise self.refuse(error) from None

    def refuse(self, error: CaptureError) -> CaptureError:
        site = self.provenance.site()
        if error.where is None and site.frame:
            error.where = site.frame.excerpt()
        if self.refusal is None:
            self.refusal, self.refusal_site = error, site
        return error

    def assume(self, words: str) -> None:
        """About the user's line that is running."""
        frame = self.provenance.site().frame
        self.assumptions[Assumption(Topic.SURROUNDINGS, f"at {frame}, {words}" if frame else words)] = None

    def _dispatch(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        self.usage.is_in_a_function |= private.is_in_a_function()
        if self.shapes.are_in_use and has_sizes_from_data((*args, *kwargs.values())) and op not in self.replacements:
            return self._with_sizes_from_data(op, args, kwargs)
        if self.provenance.phase != "setup" and self._meta_tensors.holds_results_of(args, kwargs):
            return self._meta_tensors.results_of(op, args, kwargs, self._dispatch_by_kind)
        return self._dispatch_by_kind(op, args, kwargs)

    def _dispatch_by_kind(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_ordinary = not kwargs and not self.replacements and _is_ordinary(op)
        if is_ordinary and (info := info_of(op)).kind in (Kind.VIEW, Kind.PURE):  # the short way, for most calls
            self._site = self.provenance.site()
            if info.kind is Kind.VIEW:
                return self.view(op, args, kwargs)
            return self.wrap(self._call(op, info, args, kwargs))
        if replacement := self.replacements.get(op) or _rewrite_for(op):
            with self:
                return replacement(*args, **kwargs)
        if op.namespace.lstrip("_").startswith("c10d"):
            self._site = self.provenance.site()
            self.skips.give_up()
            with self:
                return self.communicate(op, args, kwargs)
        if op in fixed_masks.OPS:
            with self:
                if call := fixed_masks.by_positions(op, args, lambda mask: fixed_value(self.read(mask))):
                    return call[0](*call[1], **kwargs)
        if makes_a_size_from_data(op, args, lambda tensor: self.read(tensor).varies):
            return self._with_sizes_from_data(op, args, kwargs)
        info = info_of(op)
        if info.is_library and (opened := self._through_its_kernel(op, args, kwargs)):
            return opened[0]
        if info.kind is Kind.COMPOSITE:
            with self:
                return private.run_composite(op, args, kwargs)
        self._site = self.provenance.site()
        if "device" in kwargs or "pin_memory" in kwargs:
            if getattr(kwargs.get("device"), "type", None) == "cuda":
                self._on_meeting_a_gpu()
            kwargs = {name: value for name, value in kwargs.items() if name not in ("device", "pin_memory")}
            kwargs |= {"device": torch.device("cpu")} if op.namespace == "prims" else {}
        if info.kind is Kind.VIEW:
            return self.view(op, args, kwargs)
        if info.kind is Kind.RESHAPING:
            return self._mutations.reshape(op, info, args, kwargs)
        if info.kind is Kind.MUTATING:
            return self._mutations.apply(op, info, args, kwargs)
        if self.claims and re.fullmatch("new_.*|.*_like", op.overloadpacket.__name__):
            args = (self.tensor(self.blank(self.window(args[0]).meta)), *args[1:])  # only its shape is read
        if check := conditions.CHECKS.get(op):
            with self, torch.no_grad():
                check(*args)
        if op in _ASSERTS:
            return self.requirements.append(self._cast(self.read(args[0]), torch.bool))
        if op is aten._to_copy.default and not isinstance(args[0], torch.Tensor):  # vmap casts a wrapped number
            with self:
                return torch.full((), args[0], dtype=kwargs.get("dtype"))
        if op is aten._local_scalar_dense.default and is_integral(node := self.read(args[0])) and node.varies:
            return self._python_integer(node)
        return self.wrap(self._call(op, info, args, kwargs))

    def _python_integer(self, node: Node) -> Any:
        """A boolean is a branch, and any other a `SymInt`."""
        dtype = node.meta.dtype
        scalar = self.emit(aten.reshape.default, (node, []), {}, Meta((), (), 0, dtype))
        if dtype == torch.bool:
            return self.skips.decide(scalar)
        return self.shapes.number(self.shapes.sizes.of(self._cast(scalar, torch.int64)))

    def _with_sizes_from_data(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._site, first = self.provenance.site(), len(self.history.nodes)
        with self, self.pinned(self._site):
            if check := conditions.CHECKS.get(op):
                check(*args)
            if op.namespace.lstrip("_").startswith("c10d"):
                self.skips.give_up()
                return self.communicate(op, args, kwargs)
            result = (_rewrite_for(op) or functools.partial(_by_its_rule, self.shapes, op))(*args, **kwargs)
        self.skips.note_ragged_work(self.history.nodes[first:])
        return result

    def _through_its_kernel(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any] | None:
        """None if the op stays whole. So does one that only passes its arguments on to compiled code."""
        if (kernel := library_ops.kernel_of(op)) is None:
            return None
        if library_ops.has_another_for_the_cpu(op):
            self.assume(f"{op.overloadpacket} runs its kernel for CUDA: the one for the CPU is not checked")
        tensors = [leaf for leaf in private.tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        refusal, versions = self.refusal, [self.window(tensor).memory.version for tensor in tensors]
        try:
            with self:
                result = kernel(*args, **kwargs)
        except Exception as error:
            is_refused = isinstance(error, CaptureError) and error.fix != RAW_MEMORY_FIX
            has_written = versions != [self.window(tensor).memory.version for tensor in tensors]
            if is_refused or has_written or library_ops.launches_kernels(op):
                raise
            self.refusal = refusal
            return None
        outputs = [self.window(leaf).memory for leaf in private.tree_leaves(result) if isinstance(leaf, torch.Tensor)]
        inputs = {self.window(tensor).memory for tensor in tensors}
        if private.is_a_custom_op(op) and (len(set(outputs)) < len(outputs) or not inputs.isdisjoint(outputs)):
            fix = "return a clone, or torch raises"
            raise CaptureError(f"an output of {op.overloadpacket} aliases an input or another output", fix=fix)
        return (result,)

    # Tensors and nodes.

    def emit(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], meta: Any) -> Node:
        node = Node(op, args, kwargs, meta, self._site)
        self.history.nodes.append(node)
        return node

    def window(self, tensor: torch.Tensor) -> Window:
        if type(tensor) is Symbolic:
            return tensor.window
        if type(tensor) is Ragged:
            problem = "a tensor whose shape depends on data is returned, kept, or given to code that has no rule for it"
            raise self.refuse(NeedsData(problem, fix="write it into a tensor of a fixed size"))
        return self.real_tensors.window(tensor)

    def read(self, tensor: torch.Tensor) -> Node:
        if self.claims:
            self.check_claims(tensor, writes=False)
        window = self.window(tensor)
        if self._site.phase == "backward" and self._site.stack:
            self.usage.read_in_backward.setdefault(window.memory, self._site)
        return window.read(self.emit)

    def write(self, tensor: torch.Tensor, value: Node) -> None:
        if self.claims:
            self.check_claims(tensor, writes=True)
        window = self.window(tensor)
        if value.meta.shape != window.meta.shape:
            shape = window.meta.shape
            if value.meta.numel == window.meta.numel:
                value = self.emit(aten.reshape.default, (value, list(shape)), {}, value.meta._replace(shape=shape))
            else:
                value = self.emit(aten.expand.default, (value, list(shape)), {}, value.meta._replace(shape=shape))
        before = window.memory.node
        self.storages.check_a_write(window.memory)
        self.skips.note_a_write(window.memory)
        if self._site.phase == "backward" and self._site.stack:
            self.usage.written_in_backward.setdefault(window.memory, (self._site, before))
        window.write(self._cast(value, window.meta.dtype), self.emit)
        self.history.writes.append(Write(self._site, before, window.memory.node))

    def tensor(self, node: Node, meta: Meta | None = None) -> Symbolic:
        """A tensor in memory of its own that holds the node's value."""
        return Symbolic.over(Window.fresh(node, meta or node.meta))

    def written_value(self, tensor: torch.Tensor) -> Node | None:
        """The value of the tensor's memory. None for a real tensor that has not been written."""
        if type(tensor) is Symbolic:
            return tensor.window.memory.node
        return self.real_tensors.written_value(tensor)

    def check_claims(self, tensor: torch.Tensor, writes: bool) -> None:
        if fault := self.claims.fault_in_using(self.window(tensor), writes, self._site):
            raise self.refuse(fault)

    @contextmanager
    def pinned(self, site: Site) -> Iterator[None]:
        with patched(self, _site=site), self.provenance.pinned(site):
            yield

    def leave_site(self) -> None:
        """What is emitted from now until the next op belongs to no line of the user's."""
        self._site = Site(phase=self.provenance.phase, rank=self.provenance.rank)

    def _cast(self, node: Node, dtype: torch.dtype) -> Node:
        if node.meta.dtype == dtype:
            return node
        return self.emit(aten._to_copy.default, (node,), {"dtype": dtype}, node.meta._replace(dtype=dtype))

    def map_arguments(self, values: Any, part: Callable[[torch.Tensor], Any]) -> Any:
        kind = type(values)
        if kind is Symbolic:
            return part(values)
        if kind is dict:
            return {name: self.map_arguments(value, part) for name, value in values.items()}
        if issubclass(kind, (list, tuple)):
            items = [value if type(value) is int else self.map_arguments(value, part) for value in values]
            return tuple(items) if kind is tuple else items
        return part(values) if isinstance(values, torch.Tensor) else values

    def infer(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return infer(op, args, kwargs, self._meta_of)
        except (RuntimeError, NotImplementedError) as error:
            if info_of(op).is_library and ("fake" in str(error).lower() or isinstance(error, private.NO_SHAPE_RULE)):
                raise CaptureError(
                    f"{op.overloadpacket} has neither a reference nor a fake implementation",
                    fix=registration_stub(op),
                ) from None
            raise

    def check_dtypes(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """For an op that is recorded as another, whose kernel may accept more."""
        check_dtypes(op, args, kwargs, self._meta_of)

    def _meta_of(self, tensor: torch.Tensor) -> Meta:
        return self.window(tensor).meta

    def unpack(self, node: Node, meta: Any) -> Any:
        """One node for each tensor that an op returns."""
        if isinstance(meta, Meta):
            return node
        if not isinstance(meta, list | tuple):
            return meta
        items = (self.emit(operator.getitem, (node, index), {}, item) for index, item in enumerate(meta))
        return type(meta)([self.unpack(item, item.meta) for item in items])

    def wrap(self, result: Any) -> Any:
        if type(result) is Node:
            self.elements_made += result.meta.numel
            return self.tensor(result)
        return type(result)(map(self.wrap, result)) if isinstance(result, list | tuple) else result

    # The kinds of op.

    def _call(self, op: private.Op, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            meta = self.infer(op, args, kwargs)
        except NeedsData:
            return self._compute(op, args, kwargs)
        node_args, node_kwargs = self.map_arguments((args, kwargs), self.read)
        target: Any = op
        if info.is_library:
            target = Opaque(op, private.implementation_of(op))
            node_args, node_kwargs = self.map_arguments((args, kwargs), self.read_with_strides)
        elif info.is_random and draws.really_draws(op, node_args, node_kwargs):
            return self._draw(op, node_args, node_kwargs, meta)
        elif op in UNINITIALISED:
            return self.blank(meta)
        node = self.emit(target, node_args, node_kwargs, meta)
        name = node.name
        if name in PRODUCTS and node.varies and not (self._site.in_kernel or self._site.fused):
            self.history.products.append(Product(node.name, node.inputs[0].meta.dtype, self._site, switches_on()))
        if name in _RAISING and node.varies and any(not n.meta.dtype.is_floating_point for n in node.inputs[1:]):
            self.requirements.append(self.emit(completes, (node,), {}, Meta((), (), 0, torch.bool)))
        return self.unpack(node, meta)

    def blank(self, meta: Meta) -> Node:
        return self.emit(
            aten.empty_strided.default, (list(meta.shape), list(meta.strides)), {"dtype": meta.dtype}, meta
        )

    def read_with_strides(self, tensor: torch.Tensor) -> Node:
        """A kernel that we cannot see may read strides, so its argument's node states them."""
        node, meta = self.read(tensor), self.window(tensor).meta
        return node if node.meta.strides == meta.strides else self.emit(aten.alias.default, (node,), {}, meta)

    def _draw(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any], meta: Any) -> Any:
        if draws.takes_template(op):
            args = (self.blank(meta), *args[1:])
        draw = self.draws.draw(op, args, kwargs, meta)
        node = self.emit(draw, args, kwargs | ({"generator": None} if "generator" in kwargs else {}), meta)
        self.draws.nodes.append(node)
        return self.unpack(node, meta)

    def _compute(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Run an op that needs data, which is possible where its arguments are constants."""
        use = "a Python int or float" if op is aten._local_scalar_dense.default else str(op.overloadpacket)
        args, kwargs = self.map_arguments((args, kwargs), lambda tensor: self.value_of(tensor, use))
        with private.outside_modes():
            result = op(*args, **kwargs)
        return self.map_arguments(result, lambda value: self.emit(Table(value), (), {}, Meta.of(value)))

    def view(self, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        base = self.window(args[0])
        if op is aten.detach.default or op is aten.alias.default or op is aten.lift_fresh.default:
            node = base.read(self.emit)
            return Symbolic.over(Window(base.memory, base.meta, node, base.replay))
        windows = self.windows(base, op, args, kwargs)
        return Symbolic.over(windows) if isinstance(windows, Window) else [Symbolic.over(w) for w in windows]

    def windows(self, base: Window, op: private.Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if op is aten.as_strided.default:
            return self._strided_window(base, *args[1:], **kwargs)
        meta = self.infer(op, args, kwargs)
        if op in _RESHAPES:  # the graph promises values, not strides, and `reshape` is valid for any
            op, args = aten.reshape.default, args[:2]

        needs_replay = base.replay is not None or op in _REINTERPRETING or op in _LAZY
        op = _LAZY.get(op, op)

        def replay() -> Any:
            return self.unpack(self.emit(op, (base.read(self.emit), *args[1:]), kwargs, meta), meta)

        if isinstance(meta, Meta):
            return Window(base.memory, meta, replay(), replay if needs_replay else None)
        return [
            Window(
                base.memory, node.meta, node, functools.partial(lambda i: replay()[i], index) if needs_replay else None
            )
            for index, node in enumerate(replay())
        ]

    def _strided_window(
        self, base: Window, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
    ) -> Window:
        offset = base.meta.offset if storage_offset is None else storage_offset
        meta = Meta(tuple(size), tuple(stride), offset, base.meta.dtype)
        if base.replay:
            raise CaptureError("as_strided on a view of another dtype cannot be captured")
        if meta.span > base.memory.size or min(stride, default=0) < 0:
            raise RuntimeError(f"as_strided: {meta} with strides {list(stride)} is out of bounds for its storage")
        if storage_offset is not None and self._site.stack and not (self._site.derived or self._site.in_kernel):
            self.usage.addressed_from_the_start.setdefault(base.memory, self._site)
        window = Window(base.memory, meta, None)
        window.read(self.emit)
        return window

    # What the methods that bypass the dispatcher call.

    def value_of(self, tensor: torch.Tensor, use: str) -> torch.Tensor:
        node = self.read(tensor)
        if node.varies and tensor.numel() <= MAX_COPIED and is_only_logged():
            with private.outside_modes():
                return torch.full(tensor.shape, torch.nan if tensor.is_floating_point() else 0, dtype=tensor.dtype)
        if node.varies and (fixed := fixed_value(node)) is not None:
            return fixed
        if node.varies:
            fix = "use tensor operations such as torch.where, or register a reference for the function that does this"
            error = NeedsData(f"{use} depends on a tensor's data, which a graph cannot follow", fix=fix)
            error.converting = converting_namespace() if is_integral(node) else None
            raise self.refuse(error)
        if elements_in(ancestors([node])) > _MAX_COMPUTED:
            raise self.refuse(NeedsData(f"{use} needs the value of a constant that is too large to compute"))
        if reads_uninitialised_memory(node):
            raise self.refuse(CaptureError(f"{use} depends on uninitialised memory", fix="initialise it"))
        if self.provenance.phase != "setup" and any(source.op in UNINITIALISED for source in ancestors([node])):
            self.usage.values_from_empty.append(self.provenance.site())
        return constant_value(node)

    def rebind(self, tensor: torch.Tensor, source: torch.Tensor) -> None:
        window = self.window(source)
        if self.window(tensor).memory is window.memory and same_window(self.window(tensor).meta, window.meta):
            return  # `t.data += v` assigns the tensor to itself
        if self.provenance.phase != "setup" or type(tensor) is not Symbolic:
            message = "`tensor.data = value` changes a tensor behind autograd's back, and cannot be captured"
            raise self.refuse(CaptureError(message, fix="use `tensor.data.copy_(value)`"))
        private.set_data(tensor, Symbolic.over(window))
        tensor.window = Window(window.memory, window.meta, window.read(self.emit), window.replay)


def _by_its_rule(shapes: Shapes, op: private.Op, *args: Any, **kwargs: Any) -> Any:
    return dispatched(shapes, op, args, kwargs)


def _refuse_collective(op: private.Op, *arguments: Any) -> None:
    raise CaptureError(
        f"{op.overloadpacket} is a collective, but the program has no mesh",
        fix='declare one for production, as in MESH = {"dp": 2}',
    )


def trace_function(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[list[Node], Any]:
    """Record a function whose tensor arguments are given as `Meta`s. Returns their nodes, and its results'."""
    recorder, leaves = Recorder(), []

    def stand_in(value: Any) -> Any:
        if isinstance(value, Meta):
            leaves.append(Node(Variable("argument", "input", value), (), {}, value, Site()))
            return recorder.tensor(leaves[-1])
        return type(value)(map(stand_in, value)) if type(value) in (list, tuple) else value

    args, kwargs = stand_in(args), {name: stand_in(value) for name, value in kwargs.items()}
    with private.outside_modes(), torch.no_grad(), recorder:
        results = function(*args, **kwargs)
    return leaves, recorder.map_arguments(results, recorder.read)
