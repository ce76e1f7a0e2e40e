"""What a call needs of its caller, read off the way in which it uses memory."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import torch

from structeq.gpu.host_tensors import HostTensors
from structeq.ir.graph import Meta, Node, Variable, ancestors
from structeq.programs.step import OTHER_FORWARDS, Outcome
from structeq.runtime import private
from structeq.runtime.source import Site
from structeq.tracing.memory import Memory, Window


@dataclass
class Usage:
    """The first line of the user's that does each of these things to a piece of memory."""

    read_in_backward: dict[Memory, Site] = field(default_factory=dict)
    written_in_backward: dict[Memory, tuple[Site, Node]] = field(default_factory=dict)  # with the value before
    addressed_from_the_start: dict[Memory, Site] = field(default_factory=dict)  # of the storage, by `as_strided`
    values_from_empty: list[Site] = field(default_factory=list)  # that Python asked for
    strides_asked_of: set[Memory] = field(default_factory=set)
    is_in_a_function: bool = False  # some op ran inside an `autograd.Function`

    def needs(self, outcome: Outcome, window_of: Callable[[torch.Tensor], Window]) -> Iterator[tuple[str, Site]]:
        """Each in words, which name the tensors as the reference does, and with the line that has the need."""
        outputs = {name: window_of(tensor).memory for name, tensor in _outputs(outcome)}
        inputs = {
            " and ".join(sources): window_of(outcome.given[name]).memory
            for name, initial in outcome.initials.items()
            if (sources := _variables_behind(window_of(initial).node, "input", lambda node: False))
        }
        for name, memory in (inputs | outputs).items():
            if site := self.read_in_backward.get(memory):
                yield f"nobody writes to {name} before the backward, which reads it", site
        for name, memory in inputs.items():
            if site := self.addressed_from_the_start.get(memory):
                yield f"{name} starts where its example does in its storage, which is addressed directly", site
        for memory, (site, before) in self.written_in_backward.items():
            arriving = _variables_behind(before, "cotangent", lambda node: bool(node.site.stack))
            overwritten = [name for name in outputs if outputs[name] is memory]
            if arriving:
                yield f"nobody else reads {arriving[0]}, the gradient that arrives, which is overwritten", site
            elif overwritten:
                yield f"nobody reads {overwritten[0]} after the backward, which overwrites it", site

    def needs_for(self, workspaces: Iterable[Memory]) -> Iterator[tuple[str, Site]]:
        """`workspaces` is the hidden state that a call has left."""
        for memory in workspaces:
            if memory.node.varies and memory.version and (site := self.read_in_backward.get(memory)):
                yield f"at most {OTHER_FORWARDS + 1} forwards wait for their backwards, which read a workspace", site

    @property
    def asks_for_a_gradients_strides(self) -> bool:
        nodes = (memory.node for memory in self.strides_asked_of)
        return any(_variables_behind(node, "cotangent", lambda node: bool(node.site.stack)) for node in nodes)


def surprises(outcome: Outcome, window_of: Callable[[torch.Tensor], Window]) -> Iterator[str]:
    """What the call leaves for its caller to trip over."""
    for setting in outcome.settings_left:
        yield f"nobody minds that {setting} stays changed"
    callers = {name: tensor for name, tensor in outcome.given.items() if name not in outcome.kept}
    memories = {window_of(tensor).memory: name for name, tensor in (*callers.items(), *_outputs(outcome))}
    for name, tensor in outcome.kept.items():
        is_rebound = tensor is not outcome.given.get(name)
        if (other := memories.get(window_of(tensor).memory)) and (is_rebound or other in callers):
            yield f"nobody writes to {other}, whose memory {name} shares"
        if is_rebound and tensor.grad_fn is not None:
            yield f"nobody minds that {name} is still attached to autograd's graph"
    for name, tensor in _outputs(outcome):
        if tensor.is_inference():
            yield f"nobody writes to {name} or saves it for a backward, since it is an inference tensor"
        elif Meta.of(tensor).is_expanded or private.is_a_view_from_a_function(tensor):
            yield f"nobody writes to {name} in place, which torch forbids for such a view"


def surprises_on_a_gpu(outcome: Outcome, on_the_host: HostTensors) -> Iterator[str]:
    for name, tensor in _outputs(outcome):
        if on_the_host.origin_of(tensor):
            yield f"nobody minds that {name} is on the CPU"


def _outputs(outcome: Outcome) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in outcome.returned.items():
        if isinstance(tensor, torch.Tensor) and not name.endswith(".grad"):
            yield name, tensor


def _variables_behind(node: Node | None, kind: str, stop: Callable[[Node], bool]) -> list[str]:
    sources = [source.op for source in ancestors([node], stop)] if node else []
    return [op.name for op in sources if isinstance(op, Variable) and op.kind == kind]
