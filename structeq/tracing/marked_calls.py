"""One call of a function that has a lemma: the nodes that it made, and the readable function's in their place."""

from __future__ import annotations

import collections
import functools
import inspect
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from structeq.hints import Lemma
from structeq.ir.graph import Arrival, Meta, Node, Variable, ancestors, next_serial
from structeq.ir.hints import Claim, Held, LemmaCall, name_of
from structeq.ir.infinities import Infinities
from structeq.ir.moves import only_moves
from structeq.ir.numbering import Numbering
from structeq.ir.ways import FINAL
from structeq.programs import trees
from structeq.runtime import private
from structeq.tracing.aside import Unreadable, traced_aside
from structeq.tracing.memory import Window, fills
from structeq.tracing.recorder import Recorder
from structeq.tracing.symbolic import Symbolic

Gradients = Sequence[torch.Tensor | None]
_DEVICES = ("cpu", "cuda")


def held(recorder: Recorder, tensor: torch.Tensor) -> Held:
    window = recorder.window(tensor)
    memory = window.memory
    if not window.replay and fills(window.meta, memory.size) and fills(memory.layout, memory.size):
        return Held(memory.node, memory.layout, window.meta)
    return Held(window.read(recorder.emit), window.meta, window.meta)


class _Argument(NamedTuple):
    tensor: Symbolic
    node: Node
    meta: Meta
    version: int
    requires_grad: bool
    edge: tuple[Any, int]  # where autograd sends its gradient, unless it is a leaf


@dataclass
class _Backward:
    """One pass of autograd through the call."""

    arriving: dict[str, tuple[Node, Meta]] = field(default_factory=dict)  # by output
    terms: dict[str, list[Held]] = field(default_factory=lambda: collections.defaultdict(list))  # by argument


class MarkedCall:
    def __init__(self, recorder: Recorder, lemma: Lemma, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Comes just before the function runs."""
        self._recorder, self._lemma, self.site = recorder, lemma, recorder.provenance.site()
        self._args, self._kwargs = trees.map_leaves((args, kwargs), lambda leaf: leaf)
        self._arguments: dict[str, _Argument] = {}
        for name, leaf in trees.argument_leaves(_by_name(lemma, args, kwargs)).items():
            if type(leaf) is Symbolic and all(leaf is not other.tensor for other in self._arguments.values()):
                window, edge = leaf.window, (leaf.grad_fn, leaf.output_nr)
                node = window.read(recorder.emit)
                self._arguments[name] = _Argument(
                    leaf, node, window.meta, window.memory.version, leaf.requires_grad, edge
                )
        self._has_gradients = torch.is_grad_enabled()
        self._autocast = {d: torch.get_autocast_dtype(d) for d in _DEVICES if torch.is_autocast_enabled(d)}
        with private.outside_modes():
            self._generator = torch.get_rng_state()
        self._first_serial, self._first_sequence_number = next_serial(), private.next_sequence_number()
        self._earlier_requirements, self._earlier_decisions = len(recorder.requirements), len(recorder.path.decisions)
        self._weights: dict[str, torch.Tensor] = {}  # leaves that it trains without being given them
        self._backwards: dict[int, _Backward] = collections.defaultdict(_Backward)
        self._problem = ""
        self.inner: list[MarkedCall] = []

    # Watching the function.

    def finish(self, returned: Any) -> None:
        recorder = self._recorder
        outputs = {name: t for name, t in trees.named_leaves(returned, "output").items() if type(t) is Symbolic}
        for name, argument in self._arguments.items():
            if argument.tensor.window.memory.version != argument.version:
                outputs[name + FINAL] = argument.tensor
        if not outputs:
            self._problem = "it neither returns a plain tensor nor writes to one"
        self._outputs = {name: held(recorder, tensor) for name, tensor in outputs.items()}
        self._requirements = tuple(recorder.requirements[self._earlier_requirements :])
        self._asks_about_data = len(recorder.path.decisions) > self._earlier_decisions
        if self._has_gradients:
            self._watch_the_backward(outputs)

    def _is_own(self, step: Any) -> bool:
        """Whether the call made this node of autograd's."""
        is_an_op = step is not None and private.leaf_of(step) is None
        return is_an_op and private.sequence_number_of(step) >= self._first_sequence_number

    def _watch_the_backward(self, outputs: dict[str, Symbolic]) -> None:
        entrances: dict[tuple[Any, int], str] = {}
        for name, tensor in outputs.items():
            if self._is_own(tensor.grad_fn):
                entrances.setdefault((tensor.grad_fn, tensor.output_nr), name)
        exits: dict[str, list[tuple[Any, int]]] = collections.defaultdict(list)
        steps = list(dict.fromkeys(step for step, _ in entrances))
        seen = set(steps)
        for step in steps:
            for position, edge in enumerate(step.next_functions):
                if edge in entrances:
                    self._problem = f"autograd differentiates another of its results through {entrances[edge]}"
                    return
                if not self._is_own(edge[0]):
                    if argument := self._name_behind(edge):
                        exits[argument].append((step, position))
                elif edge[0] not in seen:
                    seen.add(edge[0])
                    steps.append(edge[0])
        for (step, position), name in entrances.items():
            step.register_prehook(functools.partial(self._note_arriving, name, position))
        for name, uses in exits.items():
            for step, position in uses:
                step.register_hook(functools.partial(self._note_leaving, name, position, len(uses) > 1))

    def _name_behind(self, edge: tuple[Any, int]) -> str | None:
        if edge[0] is None:
            return None
        leaf = private.leaf_of(edge[0])
        known = (name for name, given in self._arguments.items() if given.edge == edge or given.tensor is leaf)
        name = next(known, None) or next((name for name, weight in self._weights.items() if weight is leaf), None)
        if name is None and leaf is not None:
            self._weights[name := f"weight {len(self._weights) + 1}"] = leaf
        return name

    def _note_arriving(self, name: str, position: int, gradients: Gradients) -> None:
        if isinstance(gradient := gradients[position], Symbolic):
            window = gradient.window
            self._backwards[private.running_backward()].arriving[name] = window.read(self._recorder.emit), window.meta

    def _note_leaving(
        self, name: str, position: int, is_a_term: bool, gradients: Gradients, arrived: Gradients
    ) -> tuple[torch.Tensor | None, ...] | None:
        """A term gets a node of its own, which nothing reads but autograd's addition."""
        gradient, recorder = gradients[position], self._recorder
        if not isinstance(gradient, Symbolic):
            return None
        terms, window = self._backwards[private.running_backward()].terms[name], gradient.window
        if not is_a_term:
            terms.append(held(recorder, gradient))
            return None
        term = recorder.emit(torch.ops.aten.alias.default, (window.read(recorder.emit),), {}, window.meta)
        terms.append(Held(term, window.meta, window.meta))
        same = Symbolic.over(Window(window.memory, window.meta, term, window.replay))
        return (*gradients[:position], same, *gradients[position + 1 :])

    # Running the readable one.

    def read(self, numbering: Numbering, infinities: Infinities) -> LemmaCall:
        inner = tuple(call.read(numbering, infinities) for call in self.inner)
        try:
            if self._problem:
                raise Unreadable(self._problem)
            first_serial = next_serial()
            with self._as_at_the_call():
                claims, requirements = list(self._claims()), tuple(self._recorder.requirements)
            claims, operands = self._with_operands(
                claims, requirements, first_serial, _Operands(self._first_serial, numbering, infinities)
            )
        except Unreadable as problem:
            return LemmaCall(self._lemma, self.site, str(problem), inner=inner)
        own = self._requirements
        return LemmaCall(
            self._lemma, self.site, "", tuple(claims), operands, own, requirements, self._asks_about_data, inner
        )

    @contextmanager
    def _as_at_the_call(self) -> Iterator[None]:
        site = self.site._replace(fused=name_of(self._lemma.function))
        with ExitStack() as stack:
            stack.enter_context(traced_aside(self._recorder, name_of(self._lemma.readable), site))
            stack.enter_context(torch.set_grad_enabled(self._has_gradients))
            for device, dtype in self._autocast.items():
                stack.enter_context(torch.autocast(device, dtype))
            with private.outside_modes():
                torch.set_rng_state(self._generator)
            yield

    def _claims(self) -> Iterator[Claim]:
        recorder, leaves, copies = self._recorder, dict(self._weights), dict[str, torch.Tensor]()
        for name, given in self._arguments.items():
            leaves[name] = recorder.tensor(given.node, given.meta._replace(offset=0)).requires_grad_(
                given.requires_grad
            )
            copies[name] = leaves[name].clone() if name + FINAL in self._outputs else leaves[name]
        by_identity = {id(self._arguments[name].tensor): copy for name, copy in copies.items()}
        args, kwargs = trees.map_leaves((self._args, self._kwargs), lambda leaf: by_identity.get(id(leaf), leaf))
        outputs = trees.named_leaves(self._lemma.readable(*args, **kwargs), "output")
        outputs |= {name + FINAL: copy for name, copy in copies.items()}
        for name, own in self._outputs.items():
            theirs = Meta.of(outputs[name]) if isinstance(outputs.get(name), torch.Tensor) else None
            if theirs is None or (theirs.shape, theirs.dtype) != (own.window.shape, own.window.dtype):
                readable = name_of(self._lemma.readable)
                raise Unreadable(f"its {name} is {own.window}, and that of {readable} is {theirs or 'no tensor'}")
            yield Claim(name, (own,), recorder.read(outputs[name]))
        site = self.site._replace(fused=name_of(self._lemma.function), phase="backward", derived=True)
        with recorder.pinned(site), ExitStack() as stack:
            for device in self._autocast:
                stack.enter_context(torch.autocast(device, enabled=False))
            for number, backward in enumerate(self._backwards.values()):
                yield from self._gradient_claims(backward, outputs, leaves, "'" * number)

    def _gradient_claims(
        self, backward: _Backward, outputs: dict[str, Any], leaves: dict[str, torch.Tensor], suffix: str
    ) -> Iterator[Claim]:
        recorder = self._recorder
        names = [name for name in backward.terms if leaves[name].requires_grad]
        if not names or not backward.arriving:
            return
        arriving = {name: value for name, value in backward.arriving.items() if outputs[name].requires_grad}
        cotangents = [recorder.tensor(node, meta._replace(offset=0)) for node, meta in arriving.values()]
        gradients: Gradients = [None] * len(names)
        if arriving:
            roots, inputs = [outputs[name] for name in arriving], [leaves[name] for name in names]
            gradients = torch.autograd.grad(roots, inputs, cotangents, retain_graph=True, allow_unused=True)
        for name, gradient in zip(names, gradients):
            value = torch.zeros_like(leaves[name]) if gradient is None else gradient
            yield Claim(f"{name}{suffix}.grad", tuple(backward.terms[name]), recorder.read(value))

    def _with_operands(
        self, claims: list[Claim], requirements: Sequence[Node], readables_first_serial: int, operands: _Operands
    ) -> tuple[list[Claim], tuple[tuple[str, Node], ...]]:
        """The claims about what the function computes, and the nodes from which both functions compute them."""
        for name, argument in self._arguments.items():
            operands.add(argument.node, name)
        for backward in self._backwards.values():
            for name, (node, _) in backward.arriving.items():
                operands.add(node, f"{name}.grad")
        claims = [claim for claim in claims if self._computes(claim, operands)]
        own = operands.beneath([*(term.node for claim in claims for term in claim.terms), *self._requirements])
        theirs = operands.beneath([*(claim.readable for claim in claims), *requirements])
        readable = name_of(self._lemma.readable)
        if any(n not in operands and operands.may_hold(n) and n.serial < readables_first_serial for n in theirs):
            raise Unreadable(f"{readable} reads a tensor that is no argument, and that changes after the call")
        if any(isinstance(node.op, Arrival) and node not in operands for node in own):
            raise Unreadable("it communicates with other ranks")
        for node in (node for node in theirs if node in operands):
            operands.add(node, "a tensor that is no argument")
        named = {node: operands.name_of(node) for node in (*theirs, *own) if node in operands}
        if not all(named.values()):
            raise Unreadable(f"it depends on a tensor that is no argument, and that {readable} does not read")
        return claims, tuple((name, node) for node, name in named.items())

    def _computes(self, claim: Claim, operands: _Operands) -> bool:
        """As opposed to handing on what it was given, which needs no lemma."""
        nodes = operands.beneath([term.node for term in claim.terms])
        return any(n not in operands and n.serial > self._first_serial and not only_moves(n) for n in nodes)


class _Operands:
    """The nodes at which a call begins.

    They lie beneath views, since a kernel reads memory, and beneath masks, so that a proof knows where the infinities
    are. A checkpoint computes them again, so they are known by their value numbers.
    """

    def __init__(self, first_serial: int, numbering: Numbering, infinities: Infinities) -> None:
        self._first_serial, self._numbering, self._infinities = first_serial, numbering, infinities
        self._names: dict[int, str] = {}

    def may_hold(self, node: Node) -> bool:
        return isinstance(node.op, Variable) or (node.varies and not only_moves(node) and not self._infinities.of(node))

    def add(self, given: Node, name: str) -> None:
        for node in filter(self.may_hold, ancestors([given], stop=self.may_hold)):
            while name in self._names.values():
                name += "'"
            self._names.setdefault(self._numbering.of(node), name)

    def name_of(self, node: Node) -> str:
        return self._names.get(self._numbering.of(node), "")

    def __contains__(self, node: Node) -> bool:
        is_older = node.serial < self._first_serial or isinstance(node.op, Variable)
        return self.may_hold(node) and (is_older or bool(self.name_of(node)))

    def beneath(self, roots: list[Node]) -> list[Node]:
        return ancestors(roots, stop=self.__contains__)


def _by_name(lemma: Lemma, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(inspect.signature(lemma.readable).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):  # it is a builtin, or calling it will say what is wrong
        return {f"argument {position + 1}": value for position, value in enumerate(args)} | kwargs
