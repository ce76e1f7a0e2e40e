"""Hidden state: what one call leaves behind for the next, outside the variables."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from structeq.errors import CaptureError
from structeq.ir.graph import Meta, Node, Variable
from structeq.programs import trees
from structeq.programs.signature import Signature, Tensors
from structeq.programs.snapshot import Snapshot
from structeq.tracing.memory import Memory
from structeq.tracing.recorder import Recorder
from structeq.tracing.records import Records
from structeq.tracing.symbolic import Symbolic
from structeq.tracing.variables import recipe_digest, value_digest


class HiddenState:
    """The state of a program, other than its variables, from one call to the next. It is restored on exit."""

    def __init__(
        self, recorder: Recorder, snapshot: Callable[[], Snapshot], variables: Callable[[], list[torch.Tensor]] = list
    ) -> None:
        self._recorder, self._snapshot, self._variables = recorder, snapshot, variables
        self._arguments: Tensors = {}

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
        snapshot = self._snapshot()
        marks = {name: _marks_on(tensor) for name, tensor in self._arguments.items()}
        if any(marks.values()):
            on_arguments = Snapshot({name: attributes for name, attributes in marks.items() if attributes})
            snapshot.values |= on_arguments.values
            snapshot.tensors |= on_arguments.tensors
        variables = {id(tensor): number for number, tensor in enumerate(self._variables())}
        snapshot.values |= {path: [variables[id(t)]] for path, t in snapshot.tensors.items() if id(t) in variables}
        fixed = {path: tensor for path, tensor in snapshot.tensors.items() if id(tensor) not in variables}
        snapshot.tensors = fixed
        return snapshot, {path: self._recorder.written_value(tensor) for path, tensor in fixed.items()}

    def advance(self, arguments: Tensors | None = None) -> list[str]:
        """The paths that changed since the last call. It may have left attributes on the tensors that it was given."""
        own = set(map(id, self._variables()))
        self._arguments = {name: tensor for name, tensor in (arguments or {}).items() if id(tensor) not in own}
        latest, tokens = self._look()
        changed = self._changes(latest, tokens)
        self._latest, self._tokens = latest, tokens
        return changed

    def has_changed(self) -> bool:
        """In the course of a call, which may yet change it back."""
        return bool(self._changes(*self._look()))

    def _changes(self, latest: Snapshot, tokens: dict[str, Node | None]) -> list[str]:
        earlier = self._latest

        def is_same(path: str) -> bool:
            old, new = self._tokens[path], tokens[path]
            if old is None or new is None:
                return old is new and earlier.tensors[path] is latest.tensors[path]
            if old.varies or new.varies:
                return old.varies and new.varies and old.meta.shape == new.meta.shape
            return old is new or recipe_digest(old) == recipe_digest(new)

        return latest.changes_since(earlier, is_same)

    def forget_values(self, drifting: Sequence[str] = ()) -> Records:
        """Whatever the last call computed from its inputs may hold anything in the next, and so may what drifts."""
        for path, node in self._tokens.items():
            if node is not None and (node.varies or path in drifting):
                memory = self._recorder.window(self._latest.tensors[path]).memory
                variable = Variable(path, "stale", Meta.contiguous(memory.layout.shape, memory.layout.dtype))
                memory.write(memory.layout, Node(variable, (), {}, variable.meta, node.site), self._recorder.emit)
        records = Records(self._recorder, drifting)
        if drifting:
            records.forget(self._latest)
            self.advance(self._arguments)
        return records

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        return self._latest.tensors

    @property
    def memories(self) -> list[Memory]:
        """Those beneath the fixed tensors that calls have written."""
        return [self._recorder.window(self._latest.tensors[path]).memory for path, node in self._tokens.items() if node]

    def gradients(self, known: dict[str, torch.Tensor]) -> dict[str, Node]:
        """The gradients of fixed tensors, such as a closure's parameters.

        Both programs' tensors are named in `known`. One that they share has one name, and others pair by value.
        """
        reached = [*self._first.tensors.values(), *(tensor for tensor, _ in self._recorder.real_tensors.gradients)]
        trained = {id(t): t for t in reached if t.requires_grad and t.is_leaf and isinstance(t.grad, Symbolic)}
        variables = set(map(id, self._variables()))
        names = {id(tensor): name for name, tensor in known.items() if id(tensor) in trained}
        for tensor in (t for t in trained.values() if id(t) not in names and id(t) not in variables):
            name = f"fixed tensor {Meta.of(tensor)} #{value_digest(self._recorder.read(tensor))[:8]}"
            while name in names.values():
                name += "'"
            names[id(tensor)] = name
            known.setdefault(name, tensor)
        results = {}
        for identity, name in names.items():
            tensor = trained[identity]
            assert tensor.grad is not None
            results[f"{name}.grad"], tensor.grad = self._recorder.read(tensor.grad), None
        return results


def _marks_on(tensor: torch.Tensor) -> dict[str, object]:
    """The attributes that a program has given it."""
    return {name: value for name, value in vars(tensor).items() if name not in ("window", "_is_param")}


@contextmanager
def objects_unchanged(recorder: Recorder, signature: Signature) -> Iterator[None]:
    """What a program does to an argument that is neither a tensor nor a container cannot be compared."""
    leaves = trees.argument_leaves(signature.arguments)
    objects = {name: leaf for name, leaf in leaves.items() if not isinstance(leaf, Variable)}
    with HiddenState(recorder, lambda: Snapshot(objects)) as state:
        yield
        if changed := [path for path in state.advance() if not path.endswith("state()")]:  # those are generators
            raise CaptureError(
                f"the program changes {changed[0]}, inside an argument that structeq cannot compare",
                fix="pass it in a list, a dict or a dataclass",
            )
