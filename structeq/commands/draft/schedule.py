"""Which nodes go into the set-up, the forward and the backward, and which of them get a line of their own."""

from __future__ import annotations

import ast
import collections
import operator
import re
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

from structeq.commands.draft.names import Identifiers, Labels
from structeq.commands.draft.spelling import MARKER, template_of
from structeq.errors import CaptureError
from structeq.ir.graph import Draw, Meta, Node, Table, Variable, ancestors
from structeq.ir.printing import assigned_at
from structeq.runtime.statements import statement_at

Part = Literal["setup", "forward", "backward"]

_MAX_INLINED = 40  # characters
_VARYING = re.compile(
    r"self\.[\w.\[\]]+|[a-z_]\w*(?![\w(=])|[\d.e-]*\d"
)  # with the layer or the sizes, which must not matter
_RESULT_NAMES = {
    "native_layer_norm": ("normed", "mean", "rstd"),
    "native_group_norm": ("normed", "mean", "rstd"),
    "_native_batch_norm_legit_functional": ("normed", "mean", "rstd", "new_mean", "new_var"),
    "nll_loss_forward": ("nll", "total_weight"),
    **dict.fromkeys(("max", "min", "topk", "sort"), ("values", "indices")),
}
_NOUNS = {
    "mul": "product",
    "matmul": "product",
    "div": "quotient",
    "add": "total",
    "sum": "total",
    "sub": "difference",
    "_to_copy": "cast",
    "pow": "power",
    "bernoulli": "keep",
    "abs": "magnitude",
    "where": "chosen",
    **dict.fromkeys(("eq", "ne", "lt", "le", "gt", "ge", "bitwise_and", "bitwise_or", "bitwise_not"), "mask"),
}


class Expression(NamedTuple):
    text: str
    reads: frozenset[Node] = frozenset()  # those that it refers to by name


class Assignment(NamedTuple):
    node: Node
    targets: list[str]
    code: Expression


class Schedule:
    def __init__(self, forward: Sequence[Node], backward: Sequence[Node], labels: Labels, is_literal: bool) -> None:
        """The arguments are the nodes that each pass must compute."""
        self._labels, self._roots = labels, {*forward, *backward}
        nodes = ancestors(self._roots)
        self._by_serial = {node.serial: node for node in nodes}
        self._templates: dict[Node, str] = {}
        self._items: dict[Node, dict[int, Node]] = collections.defaultdict(dict)
        self._users: dict[Node, list[Node]] = collections.defaultdict(list)  # once for each use, seen through views
        self.nodes = [node for node in reversed(nodes) if self._is_live(node, is_literal)][::-1]
        self.parts = _parts_of(self.nodes, set(ancestors(forward)))
        self.names: dict[Node, str] = {}
        self.codes: dict[Node, Expression] = {}
        self.lines: dict[Part, list[Assignment]] = {"setup": [], "forward": [], "backward": []}

    def _is_live(self, node: Node, is_literal: bool) -> bool:
        if node not in self._roots and not self._users[node]:
            return False
        if node.op is operator.getitem:
            self._items[node.args[0]][node.args[1]] = node
            self._users[node.args[0]].append(node)
        elif not isinstance(node.op, Variable):
            try:
                self._templates[node] = template_of(node, is_literal)
            except CaptureError as error:
                error.where = node.site.frame.excerpt() if node.site.frame else None
                raise
            for serial in MARKER.findall(self._templates[node]):
                self._users[self._by_serial[int(serial)]] += self._users[node] if self._is_repeated(node) else [node]
        return True

    def _is_repeated(self, node: Node) -> bool:
        """A view without a name is written out wherever it is used, so that the backward saves its base."""
        is_view = node.is_view and isinstance(node.meta, Meta)
        return is_view and node not in self._labels and node not in self._roots and node.site.phase != "setup"

    def is_needed_later(self, variable: Node) -> bool:
        """Whether the variable's memory is read after the forward's last computation."""
        aliases = {variable}
        for node in self.nodes:
            if (node.is_view or node.op is operator.getitem) and node.inputs[0] in aliases:
                aliases.add(node)
        users = (user for alias in aliases for user in self._users[alias])
        return bool(aliases & self._roots) or any(self.parts[user] == "backward" for user in users)

    def write(self, given: Mapping[Node, str], wishes: Mapping[Node, str], namespace: Identifiers, holder: str) -> None:
        """Fill `codes` and `lines`. `given` spells the variables, and `holder` is the format of a constant's name."""
        names = self.names = dict(given)

        def name_of(node: Node) -> str:
            names[node] = name = namespace.fresh(wishes.get(node) or self._wish_for(node, names))
            is_kept = self.parts[node] == "setup" and self.is_read_by_a_pass(node)
            self.codes[node] = Expression(holder.format(name) if is_kept else name, frozenset([node]))
            return name

        for node in self.nodes:
            if node in given:
                self.codes[node] = Expression(given[node], frozenset([node]))
            elif node.op is not operator.getitem:
                code = self._code_for(node)
                if not isinstance(node.meta, Meta):
                    items = (self._items[node].get(index) for index in range(len(node.meta)))
                    targets = [name_of(item) if item else "_" for item in items]
                    self.lines[self.parts[node]].append(Assignment(node, targets, code))
                elif self._is_inlined(node, code) and node not in wishes:
                    self.codes[node] = code
                else:
                    self.lines[self.parts[node]].append(Assignment(node, [name_of(node)], code))

    def names_in(self, part: Part) -> list[str]:
        return [name for line in self.lines[part] for name in line.targets]

    def has_a_name(self, node: Node) -> bool:
        return node in self._labels

    def is_read_by_a_pass(self, node: Node) -> bool:
        return node in self._roots or any(self.parts[user] != "setup" for user in self._users[node])

    def _code_for(self, node: Node) -> Expression:
        operands = [self._by_serial[int(serial)] for serial in MARKER.findall(self._templates[node])]

        def spelled(match: Any) -> str:
            operand = self._by_serial[int(match[1])]
            is_local = self.parts[node] == "setup" and operand in self.names
            return self.names[operand] if is_local else self.codes[operand].text

        text = ast.unparse(ast.parse(MARKER.sub(spelled, self._templates[node]), mode="eval"))
        return Expression(text, frozenset().union(*(self.codes[operand].reads for operand in operands)))

    def _is_inlined(self, node: Node, code: Expression) -> bool:
        is_long = len(_VARYING.sub("0", code.text)) > _MAX_INLINED
        if node in self._labels or node in self._roots or isinstance(node.op, Draw) or is_long:
            return False
        users = self._users[node]
        if self._is_repeated(node) or (not code.reads and not node.meta.shape and self.parts[node] != "setup"):
            return True
        is_alongside = self.parts[users[0]] == self.parts[node] and _statement(users[0]) == _statement(node)
        return len(users) == 1 and is_alongside

    def _wish_for(self, node: Node, names: Mapping[Node, str]) -> str:
        labels = self._labels
        if node in labels.gradients:
            return _gradient_name(
                names.get(labels.gradients[node]) or labels.names.get(labels.gradients[node], "value")
            )
        if node in labels.names:
            return labels.names[node]
        if node.op is operator.getitem and node.name in _RESULT_NAMES:
            return str(_RESULT_NAMES[node.name][node.args[1]])
        if node.site.phase == "setup" and node.site.stack and self.is_read_by_a_pass(node):
            return (assigned_at(node.site.stack[0]) or "table").removeprefix("self.")
        if self.parts[node] != "backward" or not node.site.derived:
            return "table" if isinstance(node.op, Table) else _NOUNS.get(node.name, node.name.strip("_"))
        total = node
        while total not in labels.gradients and len(self._users[total]) == 1 and self._users[total][0].name == "add":
            total = self._users[total][0]
        return f"{self._wish_for(total, names)}_part" if total in labels.gradients else "grad"


def _gradient_name(code: str) -> str:
    return f"d_{code.removeprefix('self.')}"


def _statement(node: Node) -> Any:
    frame = next(iter(node.site.stack), None)
    statement = statement_at(frame)
    return statement.frame if statement else frame


def _parts_of(nodes: list[Node], for_forward: set[Node]) -> dict[Node, Part]:
    parts: dict[Node, Part] = {}
    for node in nodes:
        if isinstance(node.op, Variable):
            parts[node] = "backward" if node.op.kind == "cotangent" else "forward"
        elif node.op is operator.getitem:
            parts[node] = parts[node.inputs[0]]
        elif isinstance(node.op, Table) or node.site.phase == "setup":
            parts[node] = "setup"
        else:
            is_late = node.site.phase == "backward" or any(parts.get(parent) == "backward" for parent in node.inputs)
            parts[node] = "backward" if is_late and node not in for_forward else "forward"
        if isinstance(node.op, Draw) and parts[node] == "setup":
            where = node.site.frame.excerpt() if node.site.frame else None
            raise CaptureError("a fixed tensor is random", where=where, fix="make it a persistent buffer")
    return parts
