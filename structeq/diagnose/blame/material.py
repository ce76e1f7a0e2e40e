"""What an edit has to work with: the nodes of each expression, who reads them, and the tensors that have a name."""

from __future__ import annotations

import collections
import operator
from collections.abc import Callable, Hashable, Sequence

import torch

from structeq.ir.graph import Meta, Node, Variable
from structeq.ir.printing import formula, name_of
from structeq.runtime import private

Group = list[Node]
"""The nodes that one expression made, each time that it ran. A line is edited for all of them at once."""

_MAX_STAND_INS = 14


class Surroundings:
    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes = nodes
        self.users: dict[Node, list[Node]] = collections.defaultdict(list)
        self._by_place: dict[Hashable, Group] = collections.defaultdict(list)
        self._by_stack: dict[Hashable, list[Node]] = collections.defaultdict(list)
        for node in nodes:
            self._by_place[_place(node)].append(node)
            self._by_stack[node.site.stack].append(node)
            for parent in node.inputs:
                self.users[parent].append(node)
        self._named = [node for node in nodes if isinstance(node.meta, Meta) and self.has_a_name(node)]

    def group_of(self, node: Node) -> Group:
        return self._by_place.get(_place(node), [node])

    def line_of(self, node: Node) -> list[Node]:
        """What the node's line made for the same caller, without autograd's nodes."""
        return [other for other in self._by_stack[node.site.stack] if not other.site.derived]

    def groups(self, nodes: Sequence[Node]) -> list[Group]:
        """Autograd's nodes are right if the forward is, so they are left alone."""
        groups: dict[tuple[Node, ...], None] = {}
        for node in nodes:
            if node.site.frame and not node.site.derived and isinstance(node.op, private.Op):
                everywhere = self.group_of(node)
                from_this_caller = [other for other in everywhere if other.site.stack == node.site.stack]
                groups[tuple(everywhere)] = groups[tuple(from_this_caller)] = None
        return [list(group) for group in groups if group]

    def has_a_name(self, node: Node) -> bool:
        if isinstance(node.op, Variable) or not node.site.frame or node.site.derived:
            return isinstance(node.op, Variable) or node.site.derived
        return not self.users[node] or any(user.site.frame != node.site.frame for user in self.users[node])

    def stand_ins(self, user: Node, fits: Callable[[Meta], bool]) -> list[Node]:
        """Earlier tensors that have a name: those that nothing uses, then the latest, and then the variables."""
        earlier = [n for n in self._named if (n.serial < user.serial or not n.inputs) and fits(n.meta)]
        earlier = [n for n in earlier if n.site.rank in (None, user.site.rank)]
        computed = {(_place(n), n.site.stack): n for n in earlier if n.site.frame and not n.site.derived}
        ranked = sorted(computed.values(), key=lambda n: (bool(self.users[n]), -n.serial))
        masks = [n for n in ranked[_MAX_STAND_INS:] if n.meta.dtype == torch.bool][:4]
        arriving = [n for n in earlier if n.site.derived and any(not u.site.derived for u in self.users[n])]
        variables = [n for n in earlier if isinstance(n.op, Variable)]
        variables = [n for n in variables if n.op.kind != "cotangent" or user.site.phase == "backward"]
        return [*ranked[:_MAX_STAND_INS], *masks, *arriving[-2:], *variables[-_MAX_STAND_INS // 2 :]]

    def counterpart(self, model: Node, user: Node) -> Node:
        """What the model's line made in the execution that `user` belongs to."""
        earlier = [n for n in self.group_of(model) if n.serial < user.serial] if model.site.frame else []
        earlier = [n for n in earlier if n.site.rank in (None, user.site.rank) and n.site.stack == model.site.stack]
        return next((n for n in reversed(earlier) if n.site.module == user.site.module), (earlier or [model])[-1])


def _place(node: Node) -> Hashable:
    """The same for the nodes that one expression makes each time it runs."""
    index = node.args[1] if node.op is operator.getitem else None
    step = [parent.name for parent in node.inputs if parent.site == node.site]  # within a composite op
    key = node.site.frame, node.site.derived, node.site.expression, node.name, index
    return (*key, *step[:1]) if node.site.fused else key


def called(node: Node) -> str:
    parts = None if node.site.derived or node.op is operator.getitem else node.site.parts
    if name := name_of(node):
        return name if parts is None or node.site.frame is None or node.site.frame.text.endswith(parts[1]) else parts[1]
    return parts[1] if parts else formula(node, depth=1)


def is_real(node: Node) -> bool:
    return isinstance(node.meta, Meta) and node.meta.dtype.is_floating_point


def is_like(first: Meta, second: Meta) -> bool:
    return first.shape == second.shape and first.dtype.is_floating_point == second.dtype.is_floating_point


def broadcasts(shape: tuple[int, ...], target: tuple[int, ...]) -> bool:
    """As it is, or with a last axis of size 1."""
    return any(fits_into(own, target) for own in (shape, (*shape, 1)) if own == shape or len(own) == len(target))


def fits_into(shape: Sequence[int], target: Sequence[int]) -> bool:
    return len(shape) <= len(target) and all(size in (1, full) for size, full in zip(shape[::-1], target[::-1]))
