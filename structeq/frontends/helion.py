"""The calls of Helion's kernels while a program is traced. What they launch is lifted like any other Triton."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch

from structeq.errors import CaptureError
from structeq.gpu.cuda import is_pretended
from structeq.gpu.helion.calls import Calls, Generated
from structeq.gpu.helion.stand_ins import StandIns
from structeq.ir.assumptions import Assumption, Topic
from structeq.programs.references import registrations
from structeq.programs.traced_number import Scalar
from structeq.runtime import private
from structeq.runtime.source import users_frame
from structeq.tracing.fused import References
from structeq.tracing.kernel_use import KernelUse, Tuning
from structeq.tracing.recorder import Recorder

_EXAMPLES = ({bool: True, int: 3, float: 0.5}, {bool: False, int: 37, float: 0.25})  # of a number that depends on data


class TracedCalls(Calls):
    def __init__(
        self, generated: Generated, recorder: Recorder, references: References, tuning: Tuning, seen: KernelUse
    ) -> None:
        super().__init__(generated)
        self._recorder, self._references, self._tuning, self._seen = recorder, references, tuning, seen
        self._registered = {id(entry.target): entry for entry in registrations()}
        self._named: dict[str, Any] = {}

    def call(self, kernel: Any, args: tuple[Any, ...]) -> Any:
        self._use(kernel)
        if entry := self._registered.get(id(kernel)):
            return self._references.run(entry, args, {})
        return super().call(kernel, args)

    def _use(self, kernel: Any) -> None:
        if not is_pretended():
            raise RuntimeError("No CUDA GPUs: a Helion kernel is compiled as it would be on one")
        self._seen.were_launched, self._seen.launched[kernel] = True, None

    def bind(self, kernel: Any, args: Any) -> Any:
        self._use(kernel)
        args, numbers = kernel.normalize_args(*args), list[Scalar]()

        def example(values: dict[type, Any], value: Any) -> Any:
            if not issubclass(type(value), Scalar):
                return value
            numbers.append(value)
            return values[value.__class__]

        def bound_with(values: dict[type, Any]) -> Any:
            stand_ins = StandIns(self._memory_of, functools.partial(example, values))
            return self.bind_to(kernel, stand_ins.of(args))

        bound = bound_with(_EXAMPLES[0])
        if numbers and bound_with(_EXAMPLES[1]) is not bound:
            cause = f"Helion specialises {kernel.name} on a number that depends on data"
            raise self.refusal(cause, "pass it as a tensor, or as a number that is no constexpr and is not specialised")
        return bound

    def _memory_of(self, tensor: torch.Tensor) -> Any:
        return self._recorder.window(tensor).memory

    def run(self, bound: Any, configurations: list[Any], args: tuple[Any, ...]) -> Any:
        """One that lacks resources is skipped, as by Helion's autotuner. The next is checked in its place."""
        if len(configurations) == 1:
            return super().run(bound, configurations, args)
        name = self._name_of(bound.kernel)
        self._seen.configurations[name] = [dict(configuration.config) for configuration in bound.kernel.configs]
        choice = self._tuning.choices.get(name, 0) % len(configurations)
        *skippable, last = configurations[choice:] + configurations[:choice]
        for configuration in skippable:
            has_failed, values = self._seen.has_failed, self._values_of(args)
            try:
                return super().run(bound, [configuration], args)
            except sys.modules["triton"].OutOfResources:
                if any(now is not before for now, before in zip(self._values_of(args), values)):
                    raise self.refusal(f"{name} writes to an argument, and then lacks resources") from None
                self._seen.has_failed = has_failed
        return super().run(bound, [last], args)

    def _values_of(self, args: tuple[Any, ...]) -> list[Any]:
        return [self._recorder.read(leaf) for leaf in private.tree_leaves(args) if isinstance(leaf, torch.Tensor)]

    def _name_of(self, kernel: Any) -> str:
        name: str = kernel.name
        while self._named.setdefault(name, kernel) is not kernel:
            name += "'"
        return name

    def note_search(self, kernel: Any) -> None:
        text = f"the configuration that Helion's autotuner picks for {kernel.name} computes the same as its default one"
        self._seen.assumptions.append(Assumption(Topic.SURROUNDINGS, text))

    def refusal(self, cause: str, fix: str | None = None) -> CaptureError:
        frame = users_frame()
        return self._recorder.refuse(CaptureError(cause, where=frame.excerpt() if frame else None, fix=fix))
