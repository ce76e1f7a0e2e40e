"""One call of `structeq.invariant`: the values that it is about, and those that its function states."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from structeq.ir.graph import Meta
from structeq.ir.hints import Held, Invariant, name_of
from structeq.programs import trees
from structeq.tracing.aside import Unreadable, traced_aside
from structeq.tracing.bodies import CarriedVariable
from structeq.tracing.marked_calls import held
from structeq.tracing.recorder import Recorder


class StatedInvariant:
    def __init__(
        self, recorder: Recorder, subject: torch.Tensor | str, function: Callable[..., Any], arguments: Sequence[Any]
    ) -> None:
        self._recorder, self._function, self._site = recorder, function, recorder.provenance.site()
        self._arguments = trees.map_leaves(arguments, self._as_it_is_now)
        self._loops: list[CarriedVariable] = []
        self._variable = subject if isinstance(subject, str) else ""
        self._tensor = None if isinstance(subject, str) else held(recorder, subject)
        if self._variable:
            recorder.watched_variables[self._variable] = self._loops

    def _as_it_is_now(self, leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return leaf
        return self._recorder.tensor(self._recorder.read(leaf), Meta.contiguous(leaf.shape, leaf.dtype))

    def read(self) -> list[Invariant]:
        """A launch whose grid was traced in parts has one for each."""
        name = name_of(self._function)
        try:
            with traced_aside(self._recorder, name, self._site._replace(fused=name)), torch.no_grad():
                stated = self._function(*self._arguments)
                if not isinstance(stated, torch.Tensor):
                    raise Unreadable(f"{name} returns no tensor")
                if self._tensor is not None:
                    return [self._about(self._tensor, stated, self._tensor.window.shape)]
                if not self._loops:
                    raise Unreadable(f"no outer loop of the next kernel carries a tensor named {self._variable}")
                return [self._about_a_loop(loop, stated) for loop in self._loops]
        except Unreadable as problem:
            return [Invariant(self._variable, self._site, problem=str(problem))]

    def _about(self, tensor: Held, stated: torch.Tensor, shape: Sequence[int]) -> Invariant:
        stated = self._with_shape(stated, shape).to(tensor.window.dtype).contiguous()
        return Invariant(self._variable, self._site, tensor, self._recorder.read(stated))

    def _about_a_loop(self, loop: CarriedVariable, stated: torch.Tensor) -> Invariant:
        final, count = Held(loop.final, loop.final.meta, loop.final.meta), loop.final.inputs[0].op.count
        stated = self._with_shape(stated, (*loop.grid, count, *loop.tile))
        rows = stated[tuple(slice(own.start, own.stop) for own in loop.programs)].movedim(len(loop.grid), 0)
        return self._about(final, rows.reshape(count, *final.window.shape), (count, *final.window.shape))

    def _with_shape(self, stated: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """Axes of length 1 do not count."""
        if list(stated.squeeze().shape) != (wanted := [size for size in shape if size != 1]):
            raise Unreadable(f"{name_of(self._function)} returns shape {list(stated.shape)}, and not {wanted}")
        return stated.reshape(shape)
