"""What a program's hints say about the nodes of its graph. Nothing here is believed: the pipeline proves it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from structeq.hints import Lemma
from structeq.runtime import private
from structeq.runtime.source import Frame, Site

if TYPE_CHECKING:
    from structeq.ir.graph import Meta, Node

    Copy = Callable[[Node], Node]


class Held(NamedTuple):
    """A tensor's value. One that shows all of its memory is held as that memory, from which its other views read."""

    node: Node
    layout: Meta  # the window whose value the node is
    window: Meta  # the tensor's own

    def copied(self, copy: Copy) -> Held:
        return self._replace(node=copy(self.node))


class CutPoint(NamedTuple):
    name: str
    occurrence: int  # of this name. Recomputations, paths and ranks repeat one
    tensor: Held
    site: Site
    is_written: bool  # as opposed to the gradient of one that is


class Invariant(NamedTuple):
    """For a kernel's variable, the tensor is its last value, and what is stated has a row for each trip."""

    variable: str  # empty for a tensor
    site: Site
    tensor: Held | None = None
    stated: Node | None = None
    problem: str = ""  # why it has neither

    def copied(self, copy: Copy) -> Invariant:
        return self._replace(tensor=self.tensor and self.tensor.copied(copy), stated=self.stated and copy(self.stated))


class Claim(NamedTuple):
    """One result of a marked call. A gradient has a term for each use of the argument, and autograd adds them."""

    name: str
    terms: tuple[Held, ...]
    readable: Node

    def copied(self, copy: Copy) -> Claim:
        return Claim(self.name, tuple(term.copied(copy) for term in self.terms), copy(self.readable))


@dataclass(frozen=True, eq=False)
class LemmaCall:
    lemma: Lemma
    site: Site
    problem: str = ""  # why it has no claims
    claims: tuple[Claim, ...] = ()
    operands: tuple[tuple[str, Node], ...] = ()  # what both functions compute from. Nodes with one name are equal
    requirements: tuple[Node, ...] = ()  # those of the graph's that the call made
    readable_requirements: tuple[Node, ...] = ()
    asks_about_data: bool = False  # by a branch or an assertion
    inner: tuple[LemmaCall, ...] = ()

    @property
    def name(self) -> str:
        return name_of(self.lemma.function)

    @property
    def frame(self) -> Frame:
        return Frame(self.lemma.file, self.lemma.line, self.name)

    def copied(self, copy: Copy) -> LemmaCall:
        return dataclasses.replace(
            self,
            claims=tuple(claim.copied(copy) for claim in self.claims),
            operands=tuple((name, copy(node)) for name, node in self.operands),
            requirements=tuple(map(copy, self.requirements)),
            readable_requirements=tuple(map(copy, self.readable_requirements)),
            inner=tuple(call.copied(copy) for call in self.inner),
        )

    def with_inner_calls(self) -> list[LemmaCall]:
        return [self, *(call for inner in self.inner for call in inner.with_inner_calls())]


def name_of(function: Callable[..., object]) -> str:
    if overloads := private.overloads_of(function):
        return str(overloads[0].overloadpacket)
    owner = getattr(function, "__self__", None)
    name = str(getattr(function, "__name__", type(function).__name__))
    return f"{owner.__name__}.{name}" if isinstance(owner, type) else name


@dataclass(frozen=True)
class Hints:
    cut_points: tuple[CutPoint, ...] = ()
    calls: tuple[LemmaCall, ...] = ()
    invariants: tuple[Invariant, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.cut_points or self.calls or self.invariants)

    def __add__(self, other: Hints) -> Hints:
        return Hints(self.cut_points + other.cut_points, self.calls + other.calls, self.invariants + other.invariants)

    def copied(self, copy: Copy) -> Hints:
        """For a graph in which `copy` gives each node's counterpart."""
        cut_points = tuple(cut._replace(tensor=cut.tensor.copied(copy)) for cut in self.cut_points)
        invariants = tuple(invariant.copied(copy) for invariant in self.invariants)
        return Hints(cut_points, tuple(call.copied(copy) for call in self.calls), invariants)

    @property
    def nodes(self) -> list[Node]:
        seen: dict[Node, Node] = {}
        self.copied(lambda node: seen.setdefault(node, node))
        return list(seen)
