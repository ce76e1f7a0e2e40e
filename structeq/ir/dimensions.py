"""The dimensions along which an op does not see positions, so that it treats all rows alike, in whatever order.

Each such dimension has a label, as in `einsum`. One that no result has is reduced. `None` marks any other dimension.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

from structeq.ir.graph import Meta, Node, map_nodes, op_names
from structeq.runtime import private

Labels = tuple[int | None, ...]
Dims = Sequence[int] | int | None
Rule = TypeVar("Rule", bound=Callable[..., Any])


class Dimensions(NamedTuple):
    operands: Sequence[Labels]  # for each tensor among the arguments
    results: Sequence[Labels]  # the last stands for any further ones
    neutrals: Mapping[int, float] = {}  # by operand: what a row may hold for a reduction to ignore it
    indices: Mapping[int, int] = {}  # by operand: the dimension of the first operand that it indexes
    overwrites: bool = False  # so the order of a reduced dimension matters, unless the indices differ

    def of_result(self, position: int) -> Labels:
        return self.results[min(position, len(self.results) - 1)]

    @property
    def reduced(self) -> set[int | None]:
        return set(itertools.chain(*self.operands)) - {None, *self.results[0]}


_RULES: dict[str, Callable[..., Dimensions | None]] = {}
_ELEMENTWISE = op_names("""
    _to_copy clone alias detach copy fill masked_fill where floor_divide isinf isnan gelu gelu_backward silu_backward
    threshold_backward leaky_relu leaky_relu_backward elu elu_backward softplus softplus_backward mish_backward
    hardtanh_backward hardswish hardswish_backward hardsigmoid_backward log_sigmoid_backward native_dropout_backward
""")


def dimensions_of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Dimensions | None:
    """The arguments have a `Meta` for each tensor. None if nothing is known of the op."""
    if not isinstance(op, private.Op) or op.namespace != "aten":
        return None
    name = op.overloadpacket.__name__
    if name in _ELEMENTWISE or torch.Tag.pointwise in op.tags:
        return _elementwise(*(own for own in (*args, *kwargs.values()) if isinstance(own, Meta)))
    rule = _RULES.get(str(op).removeprefix("aten.")) or _RULES.get(name)
    return rule(*args, **kwargs) if rule else None


def dimensions_of_a_node(node: Node) -> Dimensions | None:
    if node.name in ("reshape", "view", "_unsafe_view") and node.meta.dtype == node.inputs[0].meta.dtype:
        return _reshape(node.inputs[0].meta.shape, node.meta.shape)
    return dimensions_of(node.op, *map_nodes((node.args, node.kwargs), operator.attrgetter("meta")))


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _all(tensor: Meta, start: int = 0) -> Labels:
    return tuple(range(start, start + len(tensor.shape)))


def _named(tensor: Meta, dims: Dims) -> set[int]:
    """No dimension means all."""
    dims = [dims] if isinstance(dims, int) else dims
    return {dim % max(len(tensor.shape), 1) for dim in dims} if dims else set(range(len(tensor.shape)))


def _but(tensor: Meta, dims: Dims, keeps: bool = True) -> Labels:
    named = _named(tensor, dims)
    return tuple(None if label in named else label for label in _all(tensor) if keeps or label not in named)


def _broadcast(tensor: Meta, labels: Labels) -> Labels:
    return ((None,) * len(tensor.shape) + labels)[len(labels) :]


def _elementwise(*tensors: Meta) -> Dimensions:
    labels = max(map(_all, tensors), key=len, default=())
    return Dimensions([_broadcast(tensor, labels) for tensor in tensors], [labels])


# Views, and other moves.


def _reshape(before: Sequence[int], after: Sequence[int]) -> Dimensions:
    places = [[(math.prod(shape[:dim]), size) for dim, size in enumerate(shape)] for shape in (before, after)]
    kept = [place for place in places[0] if place in places[1] and place[1] > 1]
    operand, result = (tuple(kept.index(place) if place in kept else None for place in own) for own in places)
    return Dimensions([operand], [result])


@_rule("permute")
def _permute(x: Meta, dims: Sequence[int]) -> Dimensions:
    return Dimensions([_all(x)], [tuple(dim % len(dims) for dim in dims)])


@_rule("t transpose.int")
def _transpose(x: Meta, first: int = 0, second: int = -1) -> Dimensions:
    labels = list(_all(x))
    if labels:
        labels[first], labels[second] = labels[second], labels[first]
    return Dimensions([_all(x)], [tuple(labels)])


@_rule("unsqueeze")
def _unsqueeze(x: Meta, dim: int) -> Dimensions:
    dim %= len(x.shape) + 1
    return Dimensions([_all(x)], [(*_all(x)[:dim], None, *_all(x)[dim:])])


@_rule("squeeze")
def _squeeze(x: Meta, dims: Dims = None) -> Dimensions:
    gone = {dim for dim in _named(x, dims) if x.shape[dim : dim + 1] == (1,) and dims != []}
    operand = tuple(None if dim in gone else dim for dim in range(len(x.shape)))
    return Dimensions([operand], [tuple(label for label in operand if label is not None)])


@_rule("expand")
def _expand(x: Meta, sizes: Sequence[int], **options: Any) -> Dimensions:
    labels = tuple(range(len(sizes)))
    return Dimensions([_broadcast(x, labels)], [labels])


@_rule("select.int unbind.int")
def _select(x: Meta, dim: int = 0, *index: int) -> Dimensions:
    return Dimensions([_but(x, dim)], [_but(x, dim, keeps=False)])


@_rule("flip cumsum cumprod _softmax _log_softmax _safe_softmax")
def _along(x: Meta, dim: Dims = 0, *rest: Any, **options: Any) -> Dimensions:
    return Dimensions([_but(x, dim)], [_but(x, dim)])


@_rule("slice.Tensor")
def _slice(x: Meta, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Dimensions:
    is_whole = not start and (end is None or end >= 2**62) and step == 1
    return _elementwise(x) if is_whole else _along(x, dim)


_RULES["split.Tensor"] = _RULES["split_with_sizes"] = lambda x, sizes, dim=0: _along(x, dim)
_RULES["topk"] = lambda x, k, dim=-1, *rest: _along(x, dim)
_RULES["sort"] = lambda x, dim=-1, *rest, **options: _along(x, dim)
_RULES["glu"] = lambda x, dim=-1: _along(x, dim)
_RULES["tril"] = _RULES["triu"] = lambda x, diagonal=0: _along(x, [-2, -1])


@_rule("_softmax_backward_data _log_softmax_backward_data glu_backward")
def _two_along(grad: Meta, x: Meta, dim: int, *rest: Any) -> Dimensions:
    return Dimensions([_but(x, dim)] * 2, [_but(x, dim)])


@_rule("slice_backward")
def _slice_backward(grad: Meta, sizes: Sequence[int], dim: int, *rest: int) -> Dimensions:
    return _along(grad, dim)


@_rule("select_backward")
def _select_backward(grad: Meta, sizes: Sequence[int], dim: int, index: int) -> Dimensions:
    return _unsqueeze(grad, dim)


@_rule("constant_pad_nd")
def _pad(x: Meta, pads: Sequence[int], value: float = 0) -> Dimensions:
    padded = [-1 - place // 2 for place, pad in enumerate(pads) if pad]
    return _along(x, padded) if padded else _elementwise(x)


@_rule("cat")
def _cat(tensors: Sequence[Meta], dim: int = 0) -> Dimensions | None:
    labels = _but(tensors[0], dim)
    return Dimensions([labels] * len(tensors), [labels]) if len({len(own.shape) for own in tensors}) == 1 else None


@_rule("stack")
def _stack(tensors: Sequence[Meta], dim: int = 0) -> Dimensions:
    return _unsqueeze(tensors[0], dim)._replace(operands=[_all(tensors[0])] * len(tensors))


# Reductions.


def _reduction(neutral: float, x: Meta, dims: Dims = None, keepdim: bool = False, **options: Any) -> Dimensions:
    return Dimensions([_all(x)], [_but(x, dims, keepdim)], {0: neutral})


for _names, _neutral in {
    "sum any.default any.dim": 0,
    "prod all.default all.dim": 1,
    "amax max.default logsumexp": -math.inf,
    "amin min.default": math.inf,
}.items():
    _rule(_names)(functools.partial(_reduction, _neutral))


@_rule("mean var.correction var_mean.correction std.correction argmax argmin max.dim min.dim")
def _of_whole_rows(x: Meta, dims: Dims = None, keepdim: bool = False, **options: Any) -> Dimensions:
    return Dimensions([_but(x, dims)], [_but(x, dims, keepdim)])


@_rule("linalg_vector_norm")
def _norm(x: Meta, order: float = 2, dims: Dims = None, keepdim: bool = False, **options: Any) -> Dimensions:
    return _reduction(0, x, dims, keepdim) if order > 0 else _of_whole_rows(x, dims, keepdim)


@_rule("bincount histc")
def _histogram(x: Meta, *rest: Any) -> Dimensions:
    return Dimensions([_all(x), *(_all(x) for own in rest if isinstance(own, Meta))], [(None,)])


def _product(equation: str, *args: Any, **options: Any) -> Dimensions:
    """A bias may come before the factors."""
    *factors, result = (tuple(map(ord, labels)) for labels in equation.split())
    biases = [_broadcast(own, result) for own in args if isinstance(own, Meta)][:-2]
    return Dimensions([*biases, *factors], [result], {len(biases): 0, len(biases) + 1: 0})


for _names, _equation in {"mm addmm": "ik kj ij", "bmm baddbmm": "bik bkj bij", "mv addmv": "ik k i"}.items():
    _rule(_names)(functools.partial(_product, _equation))
_RULES["dot"] = lambda left, right: Dimensions([(0,), (0,)], [()], {0: 0, 1: 0})


@_rule("native_layer_norm")
def _layer_norm(x: Meta, shape: Sequence[int], *rest: Any) -> Dimensions:
    rows = _but(x, range(-len(shape), 0))
    return Dimensions([rows, *((None,) * len(shape) for own in rest if isinstance(own, Meta))], [rows])


@_rule("nll_loss_forward")
def _nll_loss(x: Meta, target: Meta, weight: Meta | None, reduction: int, ignored: int) -> Dimensions:
    rows = _all(target)
    operands = [(*rows, None), rows, *[(None,)] * (weight is not None)]
    return Dimensions(operands, [() if reduction else rows, ()], {1: ignored}, {1: len(rows)})


@_rule("nll_loss_backward")
def _nll_loss_backward(grad: Meta, x: Meta, target: Meta, weight: Meta | None, *rest: Any) -> Dimensions:
    rows = _all(target)
    operands = [_all(grad), (*rows, None), rows, *[(None,)] * (weight is not None), ()]
    return Dimensions(operands, [(*rows, None)], indices={2: len(rows)})


# Indexing.


@_rule("index.Tensor")
def _index(x: Meta, indices: Sequence[Meta | None]) -> Dimensions | None:
    given = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        return None
    listed = _all(max(given.values(), key=lambda index: len(index.shape)), len(x.shape))
    others, start = _but(x, list(given), keeps=False), min(given) if max(given) - min(given) < len(given) else 0
    operands = [_but(x, list(given)), *(_broadcast(index, listed) for index in given.values())]
    return Dimensions(operands, [(*others[:start], *listed, *others[start:])], indices=dict(enumerate(given, 1)))


@_rule("index_put _index_put_impl")
def _index_put(
    x: Meta, indices: Sequence[Meta | None], source: Meta, accumulate: bool = False, *rest: Any
) -> Dimensions | None:
    return _writing(_index(x, indices), source, overwrites=not accumulate)


def _writing(reading: Dimensions | None, source: Meta, overwrites: bool) -> Dimensions | None:
    if reading is None:
        return None
    operands = [*reading.operands, _broadcast(source, reading.results[0])]
    return Dimensions(operands, operands[:1], {len(operands) - 1: 0}, reading.indices, overwrites)


@_rule("index_select")
def _index_select(x: Meta, dim: int, index: Meta) -> Dimensions | None:
    return _index(x, [*[None] * (dim % len(x.shape)), index]) if x.shape and index.shape else None


_RULES["embedding"] = lambda table, index, *rest: _index(table, [index])
_RULES["index_add"] = lambda x, dim, index, source, **options: _writing(_index_select(x, dim, index), source, False)
_RULES["index_copy"] = lambda x, dim, index, source: _writing(_index_select(x, dim, index), source, True)


@_rule("embedding_dense_backward")
def _embedding_backward(grad: Meta, index: Meta, rows: int, padding: int, counts: bool) -> Dimensions | None:
    return None if counts else Dimensions([_all(grad), _all(index)], [(None, len(index.shape))], {0: 0, 1: 0})


@_rule("gather")
def _gather(x: Meta, dim: int, index: Meta, **options: Any) -> Dimensions | None:
    """Where the index is shorter, it takes the first rows."""
    if not x.shape or len(x.shape) != len(index.shape):
        return None
    dim %= len(x.shape)
    listed = tuple(own if own == dim or x.shape[own] == index.shape[own] else None for own in range(len(x.shape)))
    return Dimensions([tuple(None if own == dim else own for own in listed), listed], [listed], indices={1: dim})


def _scatter(overwrites: bool, x: Meta, dim: int, index: Meta, source: Meta | float) -> Dimensions | None:
    reading = _gather(x, dim, index)
    if not isinstance(source, Meta):
        return reading and reading._replace(results=reading.operands[:1], overwrites=True)
    return _writing(reading, source, overwrites) if source.shape == index.shape else None


_rule("scatter.src scatter.value")(functools.partial(_scatter, True))
_rule("scatter_add")(functools.partial(_scatter, False))
