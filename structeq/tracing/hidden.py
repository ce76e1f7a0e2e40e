"""Hidden state: what one call leaves behind for the next, outside the variables."""

from __future__ import annotations

from collections.abc import Collection

from structeq.core.graph import Meta, Node, Variable
from structeq.core.program import Instance
from structeq.core.snapshot import Snapshot
from structeq.tracing.recorder import Recorder
from structeq.tracing.symbolic import Symbolic
from structeq.tracing.variables import recipe_digest, value_digest


class HiddenState:
    """The state of a program, other than its variables, from one call to the next. It is restored on exit."""

    def __init__(self, recorder: Recorder, instance: Instance, bound: Collection[str]) -> None:
        self._recorder, self._instance, self._bound = recorder, instance, bound

    def __enter__(self) -> HiddenState:
        self._first, self._tokens = self._look()
        self._latest = self._first
        windows = [self._recorder.window(t) for t in self._first.tensors.values() if isinstance(t, Symbolic)]
        self._memories = [(window.memory, window.memory.saved()) for window in windows]
        return self

    def __exit__(self, *error: object) -> None:
        self._first.restore()
        for memory, contents in self._memories:
            memory.restore(contents)

    def _look(self) -> tuple[Snapshot, dict[str, Node | None]]:
        snapshot = self._instance.snapshot()
        variables = set(map(id, self._instance.tensors_for(self._bound)))
        fixed = {path: tensor for path, tensor in snapshot.tensors.items() if id(tensor) not in variables}
        snapshot.tensors = fixed
        return snapshot, {path: self._recorder.written_value(tensor) for path, tensor in fixed.items()}

    def advance(self) -> list[str]:
        """The paths that changed since the last look."""
        earlier, earlier_tokens = self._latest, self._tokens
        self._latest, self._tokens = self._look()

        def is_same(path: str) -> bool:
            old, new = earlier_tokens[path], self._tokens[path]
            if old is None or new is None:
                return old is new and earlier.tensors[path] is self._latest.tensors[path]
            if old.varies or new.varies:
                return old.varies and new.varies and old.meta.shape == new.meta.shape
            return old is new or recipe_digest(old) == recipe_digest(new)

        return self._latest.changes_since(earlier, is_same)

    def forget_values(self) -> None:
        """Whatever the last call computed from its inputs may hold anything in the next."""
        for path, node in self._tokens.items():
            if node is not None and node.varies:
                memory = self._recorder.window(self._latest.tensors[path]).memory
                variable = Variable(path, "stale", Meta.contiguous(memory.layout.shape, memory.layout.dtype))
                memory.write(memory.layout, Node(variable, (), {}, variable.meta, node.site), self._recorder.emit)

    def gradients(self) -> dict[str, Node]:
        """The gradients of fixed tensors, such as a closure's parameters, named by the tensor's value."""
        results: dict[str, Node] = {}
        for tensor in {id(tensor): tensor for tensor in self._first.tensors.values()}.values():
            if tensor.requires_grad and tensor.is_leaf and isinstance(tensor.grad, Symbolic):
                name = f"fixed tensor {Meta.of(tensor)} #{value_digest(self._recorder.read(tensor))[:8]}"
                while f"{name}.grad" in results:
                    name += "'"
                results[f"{name}.grad"], tensor.grad = self._recorder.read(tensor.grad), None
        return results
