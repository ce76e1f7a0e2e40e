"""The pass that takes a raw graph to the normal form, one node at a time."""

from __future__ import annotations

import collections
import contextlib
import operator
import re
from collections.abc import Container, Sequence
from typing import Any

import torch

from structeq.errors import InternalError
from structeq.ir.evaluate import UNINITIALISED
from structeq.ir.graph import (
    Draw,
    Graph,
    Meta,
    Node,
    Opaque,
    Position,
    Table,
    Variable,
    ancestors,
    completes,
    contiguous_strides,
    map_nodes,
    presumed,
)
from structeq.ir.scans import Scan
from structeq.normalise import complexes, fixed_indices, fourier
from structeq.normalise.accumulations import Accumulations
from structeq.normalise.batching import NotBatchable
from structeq.normalise.builder import Builder, Spelling
from structeq.normalise.complexes import Complex
from structeq.normalise.constants import Constants
from structeq.normalise.nest import HowOften, IndexUse, Literal, NormalGraph, Placeholder, Region, Uninterpreted
from structeq.normalise.other_factors import row_of_other_factors
from structeq.normalise.recurrences import needed_among, scanned
from structeq.normalise.routing import assigns_slots, rerouted
from structeq.normalise.rules import RULES, Context, NoRule, decomposition_for, scans
from structeq.normalise.rules.layout import concatenate
from structeq.normalise.unpacking import packs_tensors, unpacked
from structeq.normalise.value import Value
from structeq.normalise.zeros import unsigned_divisors
from structeq.runtime import private
from structeq.runtime.progress import tracked
from structeq.tracing import trace_function
from structeq.tracing.draws import draws_as_needed, takes_template
from structeq.tracing.schemas import with_defaults

aten = torch.ops.aten

_MAX_SPELLED_OUT = 8  # elements of a table that is taken as separate numbers
_COMPLEX = frozenset(own for own in vars(torch).values() if isinstance(own, torch.dtype) and own.is_complex)
_WIDE_UNSIGNED = frozenset({torch.uint16, torch.uint32, torch.uint64})  # for which no rule holds


def normalise(
    graph: Graph, constants: Constants, spelling: Spelling = "compact", pair: tuple[Graph, Graph] | None = None
) -> NormalGraph:
    """Graphs that are to be compared need the same `constants` and `pair`. They hold where the pair's first runs."""
    builder, with_slots = Builder(constants, spelling), any(map(assigns_slots, pair or ()))
    graph, before_unpacking = unpacked(graph) if spelling == "unpacked" and packs_tensors(graph) else (graph, None)
    graph, before_rerouting, with_fixed_indices, ignored_overflow = rerouted(graph, pair and pair[0], with_slots)

    def origin_of(node: Node) -> Node:
        return before_unpacking(before_rerouting(node)) if before_unpacking else before_rerouting(node)

    translator, accumulations = _Translator(builder, with_fixed_indices), Accumulations(graph)
    written_again = {node.inputs[0] for node in graph.nodes if node.op is aten.as_strided_scatter.default}
    values: dict[Node, Any] = {}
    for node in tracked("normalising", graph.nodes, len(graph.nodes)):
        builder.origin, builder.expects_more_writes = node, node in written_again
        if node in accumulations.skipped:
            continue
        if node in accumulations:
            values[node] = accumulations.total(builder, node, values)
        else:
            values[node] = translator.translate(node, values)
    results = {name: _region_of(builder, values[node]) for name, node in graph.results.items()}
    requirements, presumptions = (
        [values[node].region for node in graph.requirements if (node.op is presumed) == own and not values[node].number]
        for own in (False, True)
    )
    divisors = {label: origin_of(node) for label, node in unsigned_divisors(graph, builder.added_zero).items()}
    uses = [use._replace(origin=origin_of(use.origin)) for use in _index_uses(graph, builder.index_uses)]
    normal = NormalGraph(results, requirements, uses, divisors, builder.written_by_hand, graph.auxiliary)
    normal.presumptions, normal.ignored_overflow = presumptions, ignored_overflow
    normal.recurrences = needed_among(builder.recurrences, normal.roots)
    builder.rename_origins(origin_of)
    return normal


def _index_uses(graph: Graph, uses: list[IndexUse]) -> list[IndexUse]:
    """Those of the program itself, with the paths that they are on."""
    if graph.auxiliary:
        outputs = (node for name, node in graph.results.items() if name not in graph.auxiliary)
        own = set(ancestors([*outputs, *graph.requirements]))
        uses = [use for use in uses if use.origin in own]
    paths = collections.defaultdict(set)
    for use in uses:
        paths[use[:4]].add(use.origin.site.path)
    partial = {key: (frozenset(own), graph.path_count) for key, own in paths.items() if len(own) < graph.path_count}
    return [use._replace(paths=partial.get(use[:4])) for use in uses]


def _region_of(builder: Builder, value: Value | Complex) -> Region:
    return (complexes.side_by_side(builder, value) if isinstance(value, Complex) else value).region


class _Translator:
    def __init__(self, builder: Builder, read_as_views: Container[Node]) -> None:
        self._builder, self._read_as_views = builder, read_as_views
        self._fixed_indices = fixed_indices.FixedIndices()
        self._decompositions: dict[Any, tuple[list[Node], list[Node], Any] | None] = {}

    def translate(self, node: Node, values: dict[Node, Any]) -> Any:
        op, builder = node.op, self._builder
        if op is operator.getitem:
            return values[node.args[0]][node.args[1]]
        if op is presumed:
            return values[node.args[0]]
        if op is completes and (node.inputs[0].op in RULES or decomposition_for(node.inputs[0].op)):
            return builder.constant(True, torch.bool)  # its rule has said when it raises
        if op is completes:
            call = Uninterpreted(Position("completes", None), (), ())
            return builder.call(call, _values_in(values[node.inputs[0]]), [], torch.bool)
        if isinstance(op, Variable):
            return complexes.split(builder, builder.variable(op))
        if isinstance(op, Table):
            return self._table(op)
        if isinstance(op, Position):
            greedy = [values[draw] for draw in node.inputs if draws_as_needed(draw)]
            return builder.call(Uninterpreted(op, (), ()), _values_in(greedy), [], torch.uint8)
        args, kwargs = map_nodes(node.args, values.__getitem__), map_nodes(node.kwargs, values.__getitem__)
        if isinstance(op, Scan):
            return self._scan(op, args)
        if op in UNINITIALISED and not node.meta.dtype.is_complex:
            return builder.blank(node.meta.shape, node.meta.dtype)
        if factored := fourier.without_factor(node):
            plain, factor = self.translate(factored[0], values), factored[1]
            return Complex(*(part * factor for part in plain)) if isinstance(plain, Complex) else plain * factor
        if (row := row_of_other_factors(node)) and not builder.spells_by_hand(HowOften.SOMETIMES):
            return scans.product_of_the_others(builder, values[row[0]], row[1])
        dtypes = _dtypes_of(node)
        if not dtypes.isdisjoint(_COMPLEX):
            return self._on_complex_values(node, args, kwargs)
        if isinstance(op, Draw):
            return self._draw(node, args, kwargs)
        by_views = builder.spelling == "by views" or node in self._read_as_views
        if (
            by_views
            and (viewed := fixed_indices.as_views(builder, self._fixed_indices, node, args, kwargs)) is not None
        ):
            return _conformed(viewed, node.meta, node)
        if isinstance(op, Opaque) and op.written and op.op in RULES:  # one of torch's, with no functional twin
            op = op.op
        if not isinstance(op, Opaque) and dtypes.isdisjoint(_WIDE_UNSIGNED):
            if rule := RULES.get(op):
                try:
                    results = _conformed(rule(Context(builder, node.meta), *args, **kwargs), node.meta, node)
                except NoRule:
                    return self._uninterpreted(node, args, kwargs)
                if not isinstance(results, list) or NoRule not in results:
                    return results
                calls = self._uninterpreted(node, args, kwargs)
                return [call if result is NoRule else result for result, call in zip(results, calls)]
            if decomposed := self._decomposition(node):
                return _conformed(self._inline(decomposed, _values_in((args, kwargs))), node.meta, node)
        return self._uninterpreted(node, args, kwargs)

    def _scan(self, scan: Scan, arguments: Sequence[Value]) -> list[Value]:
        def run(parameters: list[Value]) -> list[Value]:
            values: dict[Node, Any] = dict(zip(scan.parameters, parameters, strict=True))
            for node in scan.body:
                self._builder.origin = node
                values[node] = self.translate(node, values)
            return [values[node] for node in (*scan.updates, *scan.collected)]

        with contextlib.suppress(NotBatchable):
            return scanned(self._builder, scan, arguments, run)
        (state, rows, shared), collected = scan.by_kind(arguments), []
        for trip in range(scan.count):
            results = run([*state, *(whole.select(0, trip) for whole in rows), *shared])
            state = results[: len(state)]
            collected.append([part.unsqueeze(0) for part in results[len(state) :]])
        return [*state, *(concatenate(self._builder, parts, 0) for parts in zip(*collected))]

    def _on_complex_values(self, node: Node, args: Any, kwargs: Any) -> Any:
        builder = self._builder
        if node.op in UNINITIALISED:
            return Complex(*(builder.blank(node.meta.shape, node.meta.dtype.to_real()) for _ in range(2)))
        with contextlib.suppress(NoRule):
            if isinstance(node.op, private.Op):
                return complexes.translate(builder, node.op, node.meta, args, kwargs)
        translate = self._draw if isinstance(node.op, Draw) else self._uninterpreted
        return complexes.split(builder, translate(node, *complexes.merged(builder, (args, kwargs))))

    def _table(self, table: Table) -> Any:
        builder, value = self._builder, table.value
        if value.is_complex():
            with private.outside_modes():
                parts = [Table(part.contiguous()) for part in (value.resolve_conj().real, value.resolve_conj().imag)]
            return Complex(*map(self._table, parts))
        if value.is_meta or not value.numel() or (value.dtype.itemsize == 1 and value.is_floating_point()):
            return builder.table(table)
        with private.outside_modes():
            flat = value.reshape(-1)
            if bool((flat == flat[0]).all()):
                return builder.constant(flat[0].item(), value.dtype, value.shape)
            if value.numel() > _MAX_SPELLED_OUT and _counts_from_zero(flat):
                return builder.iota(value.shape, contiguous_strides(tuple(value.shape))).to(value.dtype)
            if value.numel() > _MAX_SPELLED_OUT:
                return builder.table(table)
            numbers = flat.tolist()
        writes = [(builder.constant(number, value.dtype), (), index) for index, number in enumerate(numbers)]
        return builder.overwrite(builder.blank(value.shape, value.dtype), writes)

    def _draw(self, node: Node, args: Any, kwargs: Any) -> Any:
        """A draw is identified by the generator's positions, which already cover its shape and parameters."""
        operands = _values_in((args[takes_template(node.op.op) :], kwargs))
        position = Position(node.op.after, None)
        if node.op.op is aten.bernoulli.p:  # the same mask in any dtype
            return self._builder.call(Uninterpreted(position, ("draw",), ()), [], node.meta.shape, torch.bool).to(
                node.meta.dtype
            )
        return self._results(Uninterpreted(position, ("draw",), ()), operands, node.meta)

    def _decomposition(self, node: Node) -> tuple[list[Node], list[Node], Any] | None:
        function = decomposition_for(node.op)
        if function is None:
            return None
        args, kwargs = map_nodes((node.args, node.kwargs), lambda n: Meta.contiguous(n.meta.shape, n.meta.dtype))
        key = (node.op, repr(args), repr(kwargs))
        if key not in self._decompositions:
            try:
                leaves, results = trace_function(function, args, kwargs)
            except Exception:  # torch's decompositions decline some arguments by raising
                self._decompositions[key] = None
            else:
                nodes = ancestors(leaf for leaf in private.tree_leaves(results) if isinstance(leaf, Node))
                is_usable = results is not NotImplemented and all(inner.op is not node.op for inner in nodes)
                self._decompositions[key] = (leaves, nodes, results) if is_usable else None
        return self._decompositions[key]

    def _inline(self, decomposed: tuple[list[Node], list[Node], Any], operands: list[Value]) -> Any:
        leaves, nodes, results = decomposed
        values: dict[Node, Any] = dict(zip(leaves, operands, strict=True))
        for node in nodes:
            if node not in values:
                values[node] = self.translate(node, values)
        return map_nodes(results, values.__getitem__)

    def _uninterpreted(self, node: Node, args: Any, kwargs: Any) -> Any:
        """Equal arguments give equal results, and nothing more is known. A library's kernel may read strides too."""
        is_opaque = isinstance(node.op, Opaque)
        op = node.op.op if is_opaque else node.op
        is_elementwise = not is_opaque and _is_elementwise(op, node)
        operands = _values_in((args, kwargs))
        if is_opaque and node.op.written:  # it is taken to fill the buffers that it is given, and not to read them
            unwritten = Uninterpreted(Position("unwritten", None), ("buffer",), ())
            operands = [
                self._builder.call(unwritten, [], v.shape, v.dtype) if v.node.op == "blank" else v for v in operands
            ]
        positions = iter(range(len(operands)))

        def template(value: Any) -> Any:
            if isinstance(value, Node):
                meta = value.meta._replace(offset=0)
                if not is_opaque:
                    meta = Meta.contiguous([1] if is_elementwise and meta.shape else meta.shape, meta.dtype)
                return Placeholder(next(positions), meta)
            if isinstance(value, list | tuple):
                return tuple(map(template, value))
            if isinstance(value, float) and operands:
                value = self._builder.constants.number(value, operands[0].dtype)
            return Literal(repr(value), value) if isinstance(value, int | float) else value

        slots = (template(_spelled_out(node)), {name: template(value) for name, value in node.kwargs.items()})
        positional, keywords = with_defaults(op, *slots)
        call = Uninterpreted(
            node.op, _with_literals(positional), tuple(sorted((k, _with_literals(v)) for k, v in keywords.items()))
        )
        if is_elementwise and operands and node.meta.numel:
            return self._builder.pointwise("fn", operands, node.meta.dtype, call).expand(node.meta.shape)
        return self._results(call, operands, node.meta)

    def _results(self, call: Uninterpreted, operands: list[Value], meta: Any) -> Any:
        if isinstance(meta, Meta):
            return self._builder.call(call, operands, meta.shape, meta.dtype)
        if not isinstance(meta, list | tuple):
            return meta
        return [self._results(call._replace(result=(*call.result, i)), operands, item) for i, item in enumerate(meta)]


def _counts_from_zero(flat: torch.Tensor) -> bool:
    """As an `arange` does that was made before capture began."""
    is_an_index = flat.dtype in (torch.int32, torch.int64)
    return is_an_index and torch.equal(flat.long(), torch.arange(len(flat), device=flat.device))


def _is_elementwise(op: private.Op, node: Node) -> bool:
    if op is aten.view.dtype:
        return bool(node.meta.dtype.itemsize == node.inputs[0].meta.dtype.itemsize)
    return torch.Tag.pointwise in op.tags and isinstance(node.meta, Meta)


def _with_literals(value: Any) -> Any:
    if type(value) in (list, tuple):
        return tuple(map(_with_literals, value))
    return Literal(repr(value), value) if isinstance(value, int | float) else value


def _values_in(tree: Any) -> list[Value]:
    if isinstance(tree, Value):
        return [tree]
    if not isinstance(tree, dict | list | tuple):
        return []
    items = tree.values() if isinstance(tree, dict) else tree
    return [value for item in items for value in _values_in(item)]


def _dtypes_of(node: Node) -> set[torch.dtype]:
    """Of its results and its operands."""
    metas = [parent.meta for parent in node.inputs]
    metas += node.meta if type(node.meta) in (list, tuple) else [node.meta]
    return {meta.dtype for meta in metas if type(meta) is Meta}


def _conformed(result: Any, meta: Any, node: Node) -> Any:
    """Round a rule's results to the op's dtypes, and check their shapes."""
    if isinstance(meta, Meta) and isinstance(result, Value):
        if result.shape != meta.shape:
            if result.numel and result.numel != meta.numel:
                raise InternalError(
                    f"the rule for {node.op} gives shape {result.shape}, where torch gives {meta.shape}"
                )
            result = result.reshape(meta.shape) if result.numel else result.factory.constant(0, meta.dtype, meta.shape)
        return result.to(meta.dtype)
    if isinstance(meta, list | tuple) and result is not NoRule:
        return [_conformed(item, part, node) if part is not None else None for item, part in zip(result, meta)]
    return result


def _spelled_out(node: Node) -> tuple[Any, ...]:
    """A pool's arguments, with each setting given for each axis."""
    if not (pool := re.fullmatch(r"max_pool(\d)d_with_indices", node.name)):
        return node.args
    x, kernel, *given = node.args
    defaults: list[Any] = [[], [0], [1], False]
    stride, padding, dilation, *rest = given + defaults[len(given) :]
    settings = (list(own) * (int(pool[1]) // len(own)) for own in (kernel, stride or kernel, padding, dilation))
    return (x, *settings, *rest)
