"""Listening to the hints of a program that is being traced. They only watch: the graph is as it is without them."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence
from typing import Any

import torch

from structeq.errors import LoadError
from structeq.hints import Lemma, heard_by
from structeq.ir.hints import CutPoint, Held, Hints
from structeq.ir.infinities import Infinities
from structeq.ir.numbering import Numbering
from structeq.runtime.source import Site
from structeq.tracing.invariants import StatedInvariant
from structeq.tracing.marked_calls import MarkedCall, held
from structeq.tracing.recorder import Recorder
from structeq.tracing.symbolic import Symbolic

_Series = tuple[str, int | None]  # a name, on a rank


class Marks:
    """Those of one call of a program."""

    def __init__(self, recorder: Recorder, is_production: bool) -> None:
        self._recorder, self._is_production, self._numbering = recorder, is_production, Numbering()
        self._written: list[CutPoint] = []
        self._occurrences: dict[_Series, list[Held]] = collections.defaultdict(list)
        self._gradients: dict[_Series, dict[int, tuple[Held, Site]]] = collections.defaultdict(dict)
        self._calls: list[MarkedCall] = []
        self._running: list[MarkedCall] = []
        self._invariants: list[StatedInvariant] = []
        recorder.watched_variables = {}

    def mark(self, tensor: Any, name: str) -> None:
        site = self._recorder.provenance.site()
        if not isinstance(tensor, torch.Tensor) or not isinstance(name, str):
            raise LoadError(
                f"cut_point takes a tensor and a name, and got a {type(tensor).__name__} and a {type(name).__name__}",
                where=site.frame.excerpt() if site.frame else None,
                fix='write it as in h = structeq.cut_point(h, "hidden")',
            )
        if type(tensor) is not Symbolic:
            return
        value = held(self._recorder, tensor)
        occurrence = self._occurrence(self._occurrences[name, site.rank], value, site)
        self._written.append(CutPoint(name, occurrence, value, site, is_written=True))
        if tensor.grad_fn is not None and torch.is_grad_enabled():
            recorder, position, gradients = self._recorder, tensor.output_nr, self._gradients[f"{name}.grad", site.rank]

            def note(arriving: Sequence[torch.Tensor | None]) -> None:
                if isinstance(gradient := arriving[position], Symbolic):
                    gradients[occurrence] = held(recorder, gradient), site

            tensor.grad_fn.register_prehook(note)

    def _occurrence(self, earlier: list[Held], value: Held, site: Site) -> int:
        """A backward that computes a marked tensor again, as a checkpoint's does, marks the same occurrence."""
        if site.phase == "backward":
            for occurrence, other in enumerate(earlier):
                if other.window == value.window and self._numbering.of(other.node) == self._numbering.of(value.node):
                    return occurrence
        earlier.append(value)
        return len(earlier) - 1

    def state(self, subject: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        if not isinstance(subject, torch.Tensor | str) or not callable(function):
            frame, given = self._recorder.provenance.site().frame, (type(own).__name__ for own in (subject, function))
            raise LoadError(
                f"invariant takes a tensor or a name, and then a function, and got a {' and a '.join(given)}",
                where=frame.excerpt() if frame else None,
                fix="write it as in structeq.invariant(state, plain_steps, before, inputs)",
            )
        if self._is_production and type(subject) in (Symbolic, str):
            self._invariants.append(StatedInvariant(self._recorder, subject, function, arguments))

    def call(self, claim: Lemma, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._is_production:
            return claim.function(*args, **kwargs)
        call = MarkedCall(self._recorder, claim, args, kwargs)
        self._running.append(call)
        try:
            returned = claim.function(*args, **kwargs)
        finally:
            self._running.pop()
        call.finish(returned)
        (self._running[-1].inner if self._running else self._calls).append(call)
        return returned

    @property
    def has_calls(self) -> bool:
        return bool(self._calls or self._invariants)

    def hints(self) -> Hints:
        """This runs the readable functions. It comes after the step, so that nothing that they do can reach that."""
        gradients = [
            CutPoint(name, occurrence, *arrived[forward], is_written=False)
            for (name, rank), arrived in self._gradients.items()
            if (name, rank) not in self._occurrences
            for occurrence, forward in enumerate(sorted(arrived, reverse=True))
        ]
        infinities = Infinities()
        with heard_by(None):
            calls = tuple(call.read(self._numbering, infinities) for call in self._calls)
            invariants = tuple(own for stated in self._invariants for own in stated.read())
        return Hints((*self._written, *gradients), calls, invariants)
