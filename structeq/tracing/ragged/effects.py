"""All that a body does while it runs, and whether that comes to nothing where its count is zero."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any

import torch

from structeq.ir.graph import Arrival, Draw, Meta, Node, Opaque, Table, completes, next_serial, op_names, presumed
from structeq.ir.integers import Linear
from structeq.ir.integers.analysis import is_integral
from structeq.ir.moves import only_moves
from structeq.programs.snapshot import Snapshot
from structeq.programs.traced_number import Scalar
from structeq.runtime import private
from structeq.runtime.branches import may_be_read
from structeq.runtime.source import is_users
from structeq.tracing.memory import Memory
from structeq.tracing.ragged.emptiness import WhenEmpty, vanishes_with
from structeq.tracing.ragged.tensor import Extent, size_of
from structeq.tracing.symbolic import Symbolic

if TYPE_CHECKING:
    from structeq.tracing.recorder import Recorder

aten = torch.ops.aten

_UNSET = object()
_SMOOTH = op_names("add sub mul neg mm bmm addmm cat stack index index_select sum")  # so a gradient of 0 stays 0


class _Reachable:
    """The objects that a function can reach, when it starts."""

    def __init__(self, frame: FrameType, variables: dict[str, Any]) -> None:
        self._namespace, self._names = frame.f_globals, frame.f_code.co_names
        self._variables = {name: own for name, own in variables.items() if not isinstance(own, torch.Tensor | int)}
        self._before = self._snapshot()

    def _snapshot(self) -> Snapshot:
        return Snapshot(self._variables | {f"{name} ": self._namespace.get(name) for name in self._names})

    def has_changed(self) -> bool:
        before, after = self._before, self._snapshot()
        return bool(after.changes_since(before, lambda path: after.tensors[path] is before.tensors[path]))


class Effects:
    def __init__(self, recorder: Recorder, frame: FrameType, count: Linear) -> None:
        self._recorder, self._shapes, self._frame, self._count = recorder, recorder.shapes, frame, count
        self.are_unknown = False
        self.written: dict[Memory, tuple[Node, Meta]] = {}  # as each was before
        self.on_ragged_tensors: set[Node] = set()
        self._oldest, self._autograd = next_serial(), private.next_sequence_number()
        self._nodes, self._requirements = len(recorder.history.nodes), len(recorder.requirements)
        self._extents, self._variables = len(self._shapes.used), dict(frame.f_locals)
        self._reachable: dict[CodeType, _Reachable] = {frame.f_code: _Reachable(frame, self._variables)}

    def note_a_call(self, frame: FrameType) -> None:
        if frame.f_code not in self._reachable and is_users(frame.f_code.co_filename):
            cells = {name: frame.f_locals.get(name) for name in frame.f_code.co_freevars}
            self._reachable[frame.f_code] = _Reachable(frame, cells)

    def are_undone_by(self, runs: Node, offset: int) -> bool:
        """Whether the graph is right where the body does not run. If it can be made so, it is."""
        recorder, shapes, has_gradients = self._recorder, self._shapes, private.next_sequence_number() > self._autograd
        is_empty = {extent: self._is_empty(extent) for extent in set(shapes.used[self._extents :])}
        if self.are_unknown or (has_gradients and not all(is_empty.values())):
            return False
        if not all(
            self._is_harmless(node, has_gradients, all(is_empty.values()))
            for node in recorder.history.nodes[self._nodes :]
        ):
            return False
        if any(reachable.has_changed() for reachable in self._reachable.values()):
            return False
        when_empty = WhenEmpty({shapes.mask_of(own) for own in is_empty if is_empty[own]}, self._oldest)
        lasting = {
            memory: old
            for memory, old in self.written.items()
            if old[0].serial < self._oldest or isinstance(old[0].op, Table)
        }
        changed = [
            memory
            for memory, (node, layout) in lasting.items()
            if memory.layout != layout or not when_empty.are_equal(memory.node, node)
        ]
        if (changed and has_gradients) or not self._variables_are_as_before(when_empty, offset):
            return False
        for memory in changed:
            self._undo_unless(runs, memory, lasting[memory])
        recorder.requirements[self._requirements :] = self._only_if(runs, recorder.requirements[self._requirements :])
        return True

    def _is_empty(self, extent: Extent) -> bool:
        return vanishes_with(self._shapes.sizes.form_of(size_of(extent)), self._count)

    def _is_harmless(self, node: Node, has_gradients: bool, all_are_empty: bool) -> bool:
        if isinstance(node.op, Draw | Arrival | Opaque) or node.site.in_kernel:
            return False
        if node.op is completes:
            indices = (own for own in node.inputs[0].inputs[1:] if is_integral(own))
            return (all_are_empty and node in self.on_ragged_tensors) or not any(own.varies for own in indices)
        is_safe = node in self.on_ragged_tensors or not node.varies or only_moves(node) or node.name in _SMOOTH
        return is_safe or is_integral(node) or not has_gradients

    def _variables_are_as_before(self, when_empty: WhenEmpty, offset: int) -> bool:
        recorder, now, replaced = self._recorder, dict(self._frame.f_locals), []
        self._reachable.clear()
        for name in now.keys() | self._variables.keys():
            old, new = self._variables.pop(name, _UNSET), now.get(name, _UNSET)
            if old is new or not may_be_read(self._frame.f_code, offset, name):
                continue
            if type(old) is type(new) is Symbolic and when_empty.are_equal(recorder.read(new), recorder.read(old)):
                replaced.append(weakref.ref(old) if old._base is None else lambda: True)
            elif not vanishes_with(self._difference(new, old), self._count):
                return False
        old = None
        return all(tensor() is None for tensor in replaced)  # or a later write would reach whoever holds it

    def _difference(self, new: Any, old: Any) -> Linear | None:
        forms = []
        for number in (new, old):
            if issubclass(type(number), Scalar):
                forms.append(self._shapes.integers().form_of(self._recorder.read(number.tensor)))
            elif type(number) in (int, torch.SymInt):
                forms.append(self._shapes.sizes.form_of(self._shapes.size(number)))
        return forms[0] - forms[1] if len(forms) == 2 and forms[0] and forms[1] else None

    def _undo_unless(self, runs: Node, memory: Memory, before: tuple[Node, Meta]) -> None:
        emit, (old, layout), new = self._recorder.emit, before, memory.node
        if layout != memory.layout:
            earlier = Memory(old, layout)
            earlier.size = memory.size
            old, new = earlier.flat(emit), memory.flat(emit)
            layout = new.meta
        memory.restore((emit(aten.where.self, (runs, new, old), {}, layout), layout))

    def _only_if(self, runs: Node, requirements: list[Node]) -> Iterator[Node]:
        apply, truth = self._shapes.sizes.apply, torch.bool
        for own in requirements:
            if own.op is completes:
                yield own
                continue
            holds, skips = (
                own.inputs[0] if own.op is presumed else own,
                apply(aten.logical_not.default, runs, dtype=truth),
            )
            implied = apply(aten.logical_or.default, skips, holds, dtype=truth)
            yield apply(presumed, implied, dtype=truth) if own.op is presumed else implied
