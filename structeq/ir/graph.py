"""The raw graph: functional ATen calls as the dispatcher saw them. No stage changes it."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from structeq.ir.hints import Hints
from structeq.ir.mesh import Mesh, Ranks
from structeq.runtime import private
from structeq.runtime.source import Site
from structeq.runtime.switches import Switch


class Meta(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: torch.Tensor) -> Meta:
        return Meta(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype)

    @staticmethod
    def contiguous(shape: Sequence[int], dtype: torch.dtype) -> Meta:
        return Meta(tuple(shape), contiguous_strides(tuple(shape)), 0, dtype)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def span(self) -> int:
        """How many elements of memory the tensor needs, counted from the start of that memory."""
        if not self.numel:
            return 0
        return self.offset + 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))

    @property
    def is_expanded(self) -> bool:
        return any(size > 1 and not stride for size, stride in zip(self.shape, self.strides))

    def __str__(self) -> str:
        return describe_tensor(self.shape, self.dtype)


def describe_tensor(shape: Sequence[int], dtype: torch.dtype) -> str:
    return f"{str(dtype).removeprefix('torch.')}[{', '.join(map(str, shape))}]"


@functools.lru_cache(maxsize=4096)
def contiguous_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[axis + 1 :]) for axis in range(len(shape)))


@dataclass(frozen=True, eq=False)
class Variable:
    """A tensor for all of whose values a proof holds. Both programs share the same objects."""

    name: str
    kind: Literal["input", "parameter", "buffer", "cotangent", "stale", "carried"]
    meta: Meta
    requires_grad: bool = False
    example: Node | None = None  # how the user's example value is computed
    bounds: tuple[float | None, float | None] = (None, None)
    infinities: tuple[float, ...] = ()  # those that the example holds, as in an additive mask
    margins: tuple[int, int] = (0, 0)  # elements of the example's storage before and after it, as around a slice
    holds_nan: bool = False  # the example does, so a test for NaN is not known to fail

    @property
    def storage(self) -> tuple[Meta, int]:
        """The window that the example is on its storage, and the size of that."""
        window = self.meta._replace(offset=self.margins[0])
        return window, window.span + self.margins[1]


class Table:
    """A fixed tensor that is known by its value alone."""

    def __init__(self, value: torch.Tensor) -> None:
        self.value = value

    @functools.cached_property
    def digest(self) -> str:
        with private.outside_modes():
            flat = self.value.detach().cpu().resolve_conj().reshape(-1).clone(memory_format=torch.contiguous_format)
            content = flat.view(torch.uint8).numpy().tobytes()
        return digest_of(content, tuple(self.value.shape), self.value.dtype)


def digest_of(*parts: object) -> str:
    hasher = hashlib.blake2b(digest_size=16)
    for part in parts:
        hasher.update(part if isinstance(part, bytes) else repr(part).encode())
        hasher.update(b"\0")
    return hasher.hexdigest()


@dataclass(frozen=True)
class Draw:
    """A random op, between two positions of its generator. Equal positions mean equal generator states."""

    op: private.Op
    before: str
    after: str
    state: torch.Tensor | None = field(compare=False)  # the real state at `before`, where the program set it


@dataclass(frozen=True)
class Position:
    """The generator's final state. The node's arguments are the draws that lead there."""

    label: str
    state: torch.Tensor | None = field(compare=False)


class Arrival:
    """What a rank receives from a collective. Joining the ranks replaces it, so only tracing sees one."""


@dataclass(frozen=True)
class Opaque:
    """A library op, or one that mutates, as a function: it returns its results, then the arguments it wrote."""

    op: private.Op
    implementation: object = field(hash=False)
    written: tuple[str, ...] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not self.written:
            return self.op(*args, **kwargs)
        parameters = private.schema(self.op).arguments
        bound = dict(zip((parameter.name for parameter in parameters), args)) | kwargs
        for name in self.written:
            if name in bound:
                bound[name] = private.tree_map(lambda t: t if t is None else t.clone(), bound[name])
        returned = self.op(*list(bound.values())[: len(args)], **{name: bound[name] for name in kwargs})
        return returned, [bound.get(name) for name in self.written]


def op_names(names: str) -> frozenset[str]:
    """A set of ops, by the names that `Node.name` gives them."""
    return frozenset(names.split())


_serials = itertools.count()
_FREE, _SEQUENCES = (Variable, Arrival), (list, tuple)
_names: dict[int, str] = {}  # by the op's id, since torch hashes an op in Python
_named_ops: list[private.Op] = []  # so that those ids stay theirs


def next_serial() -> int:
    """A number above that of every node so far, and below that of every later one."""
    return next(_serials)


class Node:
    """One value. `op` is an ATen overload, `operator.getitem`, or one of the records above.

    `meta` is a `Meta`, or for an op with several results, tuples and lists of them.
    """

    __slots__ = ("args", "inputs", "kwargs", "meta", "op", "serial", "site", "varies")

    def __init__(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], meta: Any, site: Site) -> None:
        self.op, self.args, self.kwargs, self.meta, self.site = op, tuple(args), kwargs, meta, site
        self.inputs: tuple[Node, ...] = tuple(_nodes_in((*args, *kwargs.values()) if kwargs else args))
        self.serial = next(_serials)
        self.varies: bool = (
            True in [node.varies for node in self.inputs]
            or isinstance(op, _FREE)
            or (isinstance(op, Draw) and site.phase != "setup")
        )

    @property
    def name(self) -> str:
        """A short name for the operation, for people."""
        op = self.op
        if (name := _names.get(id(op))) is not None:
            return name
        if isinstance(op, Variable):
            return op.name
        if op is operator.getitem:
            return self.inputs[0].name
        op = op.op if isinstance(op, Draw | Opaque) else op
        if not isinstance(op, private.Op):
            return type(op).__name__.lower()
        _named_ops.append(op)
        return _names.setdefault(id(op), str(op.overloadpacket).removeprefix("aten."))

    @property
    def is_view(self) -> bool:
        return bool(getattr(self.op, "is_view", False))

    def __repr__(self) -> str:
        return f"<{self.name} {self.meta}>"


def _nodes_in(values: Iterable[Any]) -> list[Node]:
    nodes = []
    for value in values:
        if type(value) is Node:
            nodes.append(value)
        elif isinstance(value, _SEQUENCES):
            nodes += _nodes_in(value)
    return nodes


def map_nodes(value: Any, function: Callable[[Node], Any]) -> Any:
    """Rebuild an argument with each node in it replaced."""
    kind = type(value)
    if kind is Node:
        return function(value)
    if kind is tuple or kind is list:
        return kind([item if type(item) is int else map_nodes(item, function) for item in value])
    if kind is dict:
        return {key: map_nodes(item, function) for key, item in value.items()}
    return value


def op_label(node: Node) -> Any:
    """Its op, as something that is equal for equal tables, and for draws at one position of the generator."""
    if isinstance(node.op, Draw):
        return node.op.after
    return node.op.digest if isinstance(node.op, Table) else node.op


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """The roots and all that they depend on, in the order of execution. `stop` marks nodes not to look behind."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if stop is None or not stop(node):
            for parent in node.inputs:
                if parent not in seen:
                    seen.add(parent)
                    pending.append(parent)
    return sorted(seen, key=operator.attrgetter("serial"))


def substitute(roots: Sequence[Node], replacements: dict[Node, Node]) -> list[Node]:
    """Copies of the roots in which the given nodes are replaced. What does not depend on those is shared."""
    copies = dict(replacements)
    for node in ancestors(roots, stop=replacements.__contains__):
        if node not in copies and any(parent in copies for parent in node.inputs):
            args, kwargs = map_nodes((node.args, node.kwargs), lambda parent: copies.get(parent, parent))
            copies[node] = Node(node.op, args, kwargs, node.meta, node.site)
    return [copies.get(root, root) for root in roots]


GENERATOR = "the generator's position"


@dataclass
class Graph:
    """One program's joint graph.

    `results` holds what is compared, by name: outputs, `NAME.grad`, `NAME` for a final value, and `GENERATOR`.
    `requirements` are boolean scalars that are true whenever the program runs without raising.
    `auxiliary` names the results that only serve a proof. The reference's values there say nothing about the domain.
    """

    results: dict[str, Node]
    requirements: list[Node] = field(default_factory=list)
    path_count: int = 1
    hints: Hints = field(default_factory=Hints)
    auxiliary: frozenset[str] = frozenset()

    @functools.cached_property
    def nodes(self) -> list[Node]:
        return ancestors([*self.results.values(), *self.requirements])

    @property
    def variables(self) -> list[Variable]:
        return list(dict.fromkeys(node.op for node in self.nodes if isinstance(node.op, Variable)))

    @property
    def facts(self) -> list[Node]:
        """The requirements that hold whenever the program runs, on whichever path."""
        is_one_path = self.path_count == 1
        return [own for own in self.requirements if own.op is not presumed and (is_one_path or own.op is not completes)]

    def replacing(self, replacements: dict[Node, Node]) -> Graph:
        roots = [*self.results.values(), *self.requirements, *self.hints.nodes]
        return self.copied(dict(zip(roots, substitute(roots, replacements))).__getitem__)

    def copied(self, copy: Callable[[Node], Node]) -> Graph:
        """`copy` gives the counterpart of each result, each requirement and each node of a hint."""
        results, requirements = {name: copy(n) for name, n in self.results.items()}, list(map(copy, self.requirements))
        return dataclasses.replace(self, results=results, requirements=requirements, hints=self.hints.copied(copy))


class Write(NamedTuple):
    """An in-place op, with the value of the whole memory before and after it."""

    site: Site
    before: Node
    after: Node


class Reduction(NamedTuple):
    """One rank's part in an all-reduce."""

    given: Node
    result: Node
    group: Ranks
    reduction: str


class Suspicion(NamedTuple):
    """Something odd about a kernel's access to memory."""

    access: Site
    cause: Site
    problem: str
    is_grave: bool = True  # it is hardly ever meant


class Product(NamedTuple):
    """A matrix product or a convolution, and the switches for reduced precision that were on when it ran."""

    name: str
    dtype: torch.dtype
    site: Site
    switches: frozenset[Switch]


@dataclass
class History:
    """What a traced call did that its graph does not show. Only reports rely on it."""

    nodes: list[Node] = field(default_factory=list)  # whether or not a result needs them
    writes: list[Write] = field(default_factory=list)
    reductions: list[Reduction] = field(default_factory=list)
    suspicions: list[Suspicion] = field(default_factory=list)
    mesh: Mesh | None = None
    products: list[Product] = field(default_factory=list)


def completes(value: object) -> torch.Tensor:
    """A requirement that keeps an op that can raise in the graph, although nothing may use its result."""
    return torch.ones((), dtype=torch.bool)


def presumed(condition: torch.Tensor) -> torch.Tensor:
    """A requirement of capture's own. Where it fails, the program may well run, but the graph is not what it does."""
    return condition
