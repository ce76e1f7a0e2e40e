"""Branches that only skip work on an empty selection, as in `if count == 0: continue`. They make no paths.

The body is traced as if it always ran, and Python's trace function says when it ends. If all that it did comes to
nothing where the count is zero, the way around it needs no trace. Otherwise it is a branch like any other.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from structeq.ir.dimensions import dimensions_of_a_node
from structeq.ir.graph import Node, map_nodes
from structeq.runtime import private
from structeq.runtime.branches import Body, body_of_a_branch, body_of_a_loop
from structeq.runtime.source import is_ours, is_users
from structeq.tracing.memory import Memory
from structeq.tracing.paths import Decision
from structeq.tracing.ragged.effects import Effects
from structeq.tracing.ragged.emptiness import count_behind, may_test_a_count
from structeq.tracing.ragged.tensor import Ragged

if TYPE_CHECKING:
    from structeq.tracing.recorder import Recorder

aten = torch.ops.aten


class _Running(NamedTuple):
    frame: FrameType
    body: Body
    decision: Decision
    effects: Effects


class Skips:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self.running: list[_Running] = []
        self._outer_trace: Any = None  # a debugger's, say
        self._is_paused = False

    def decide(self, condition: Node) -> bool:
        shapes = self._recorder.shapes
        if shapes.are_in_use and len({*(ends := shapes.integers().range_of(condition))}) == 1:
            return bool(ends[0])
        frame = _asking_frame() if may_test_a_count(condition) else None
        return self._decide(condition, frame, frame and body_of_a_branch(frame.f_code, frame.f_lasti))

    def _decide(self, condition: Node, frame: FrameType | None, body: Body | None) -> bool:
        recorder, path = self._recorder, self._recorder.path
        count = body and count_behind(recorder.shapes.integers(), condition, body.runs_if)
        if frame is None or body is None or count is None:
            return path.decide(condition)
        asked = len(path.asked)
        if (answer := path.decide(condition, first=body.runs_if)) == body.runs_if and len(path.asked) > asked:
            self._outer_trace = self._outer_trace if self.running or self._is_paused else sys.gettrace()
            path.asked[-1].is_open = True
            self.running.append(_Running(frame, body, path.asked[-1], Effects(recorder, frame, count)))
            frame.f_trace, frame.f_trace_opcodes = self._on_a_step, True
            self._trace()
        return answer

    def rows_of(self, tensor: Ragged) -> Iterator[torch.Tensor]:
        """A `for` over the positions in a mask takes each position in turn, and skips those that are not in it."""
        frame = _asking_frame()
        body, places = frame and body_of_a_loop(frame.f_code, frame.f_lasti), self._by_position(tensor)
        return self._in_order(tensor) if body is None or places is None else self._selected(*places, frame, body)

    def _in_order(self, tensor: Ragged) -> Iterator[torch.Tensor]:
        row = 0
        while row < tensor.shape[0]:
            yield tensor[row]
            row += 1

    def _selected(self, mask: torch.Tensor, rows: Node, frame: FrameType | None, body: Body) -> Iterator[torch.Tensor]:
        recorder = self._recorder
        for place, row in enumerate(recorder.value_of(recorder.tensor(rows), "a loop").unbind()):
            condition = recorder.read(mask[place])
            count = count_behind(recorder.shapes.integers(), condition, True)
            if not (count and count.ends[1] == 0) and self._decide(condition, frame, body):
                with private.outside_modes():
                    numbers = row.tolist()
                yield torch.tensor(numbers, dtype=rows.meta.dtype)

    def _by_position(self, tensor: Ragged) -> tuple[torch.Tensor, Node] | None:
        """Its mask, and the row that it has for each position of that, if those are fixed."""
        recorder, (padded, extents) = self._recorder, self._recorder.shapes.parts(tensor)
        for mask, order, extent in recorder.shapes.selections.values():
            if extents == {0: extent}:
                positions = recorder.read(torch.arange(len(order)))
                if rows := _with_rows_in_place(recorder.read(padded), 0, recorder.read(order), positions):
                    return mask, rows
        return None

    # Watching a body.

    def give_up(self) -> None:
        for own in self.running:
            own.effects.are_unknown = True

    def note_a_write(self, memory: Memory) -> None:
        for own in self.running:
            own.effects.written.setdefault(memory, memory.saved())

    def note_ragged_work(self, nodes: list[Node]) -> None:
        for own in self.running:
            own.effects.on_ragged_tensors.update(nodes)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While capture's own code runs, which a trace function would only slow down."""
        was_paused, self._is_paused = self._is_paused, True
        self._trace()
        try:
            yield
        finally:
            self._is_paused = was_paused
            self._trace()

    def _trace(self) -> None:
        sys.settrace(self._on_a_call if self.running and not self._is_paused else self._outer_trace)

    def _on_a_call(self, frame: FrameType, event: str, argument: Any) -> None:
        for own in self.running:
            own.effects.note_a_call(frame)

    def _on_a_step(self, frame: FrameType, event: str, argument: Any) -> Any:
        while event != "line" and self.running and (own := self.running[-1]).frame is frame:
            if event == "opcode" and frame.f_lasti in own.body.offsets:
                break
            self._close(has_ended=event == "opcode" and frame.f_lasti in own.body.end)
        return self._on_a_step

    def _close(self, has_ended: bool) -> None:
        recorder, (_, body, decision, effects) = self._recorder, self.running.pop()
        decision.is_open, condition = False, decision.condition
        if has_ended and recorder.path.last_branch is decision:
            negation = () if body.runs_if else (aten.logical_not.default, condition)
            runs = recorder.shapes.sizes.apply(*negation, dtype=torch.bool) if negation else condition
            if effects.are_undone_by(runs, max(body.end)):
                recorder.path.settle(decision)
        self._trace()

    def abandon(self) -> None:
        """When a call ends."""
        while self.running:
            self._close(has_ended=False)


def _asking_frame() -> FrameType | None:
    """The user's, if nothing but a conversion to `bool`, or to an iterator, lies between."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (is_ours(frame.f_code.co_filename) or _only_converts(frame)):
        frame = frame.f_back
    return frame if frame is not None and is_users(frame.f_code.co_filename) else None


def _only_converts(frame: FrameType) -> bool:
    return frame.f_code in (torch.SymBool.__bool__.__code__, torch.SymInt.__bool__.__code__)


def _with_rows_in_place(node: Node, axis: int, order: Node, positions: Node) -> Node | None:
    """The node with `positions` in the place of `order`, if each of its rows comes from that row of the order alone."""
    if node is order:
        return positions
    dimensions = dimensions_of_a_node(node) if node.inputs else None
    label = dimensions.results[0][axis] if dimensions else None
    if dimensions is None or label is None:
        return None
    copies = {}
    for operand, labels in zip(node.inputs, dimensions.operands):
        has_rows = label in labels and operand.meta.shape[labels.index(label)] > 1
        copies[operand] = _with_rows_in_place(operand, labels.index(label), order, positions) if has_rows else operand
    if not all(copy and not copy.varies for copy in copies.values()):
        return None
    args, kwargs = map_nodes((node.args, node.kwargs), copies.__getitem__)
    return Node(node.op, args, kwargs, node.meta, node.site)
