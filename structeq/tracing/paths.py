"""Branches on data: the program is traced once for each path, and the paths are joined with `where`."""

from __future__ import annotations

import dis
import os
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from structeq.errors import CaptureError, ProgramError
from structeq.ir.graph import Graph, Meta, Node, Position, ancestors, completes, map_nodes, op_label, presumed
from structeq.ir.hints import Hints
from structeq.programs import traced_number
from structeq.runtime.source import Site, is_users

aten = torch.ops.aten
T = TypeVar("T")

MAX_PATHS = 32
_MAX_DECISIONS = 2000  # on one path; asserts count, although their other way ends at once
_VALIDATING = (torch.nn.functional.__file__, os.path.join(os.path.dirname(torch.distributions.__file__), ""))
_BOOLEAN = Meta((), (), 0, torch.bool)
_FIX = "replace branches with torch.where, or register a reference for the function that has them"


@dataclass(eq=False)
class Decision:
    condition: Node
    answer: bool
    is_open: bool = False  # the body that it leads to is running, and may yet turn out to need no other path
    is_settled: bool = False  # it has turned out so


class Path:
    """One run's answers to its branches. Those beyond `planned` are guessed, and the other way is tried later."""

    def __init__(self, planned: Sequence[bool] = (), number: int = 0) -> None:
        self.planned, self.number = planned, number
        self.restart()

    def restart(self) -> None:
        self.asked: list[Decision] = []
        self._branches: dict[int, Decision] = {}  # those that are not settled, by their conditions' values
        self._values: dict[Node, int] = {}
        self._numbers: dict[str, int] = {}

    @property
    def decisions(self) -> list[tuple[Node, bool]]:
        return [(own.condition, own.answer) for own in self._branches.values()]

    @property
    def answers(self) -> list[bool]:
        return [own.answer for own in self.asked]

    @property
    def last_branch(self) -> Decision | None:
        return next(reversed(self._branches.values()), None)

    @property
    def is_skipping(self) -> bool:
        return any(own.is_open for own in reversed(self._branches.values()))

    def decide(self, condition: Node, first: bool = False) -> bool:
        """A condition that was computed before in the same way, as in a recomputation, keeps its answer."""
        for node in ancestors([condition], stop=self._values.__contains__):
            if node not in self._values:
                op = op_label(node)
                arguments = map_nodes((node.args, node.kwargs), lambda parent: f"#{self._values[parent]}")
                key = repr((op if isinstance(op, str) else id(op), arguments))
                self._values[node] = self._numbers.setdefault(key, len(self._numbers))
        value = self._values[condition]
        if value not in self._branches:
            position = len(self.asked)
            if len(self._branches) >= _MAX_DECISIONS:
                raise CaptureError(f"one path branches on data more than {_MAX_DECISIONS} times", fix=_FIX)
            self._branches[value] = Decision(
                condition, self.planned[position] if position < len(self.planned) else first
            )
            self.asked.append(self._branches[value])
        return self._branches[value].answer

    def settle(self, decision: Decision) -> None:
        """The graph is right for either answer."""
        decision.is_settled = True
        del self._branches[self._values[decision.condition]]


@dataclass
class Explored(Generic[T]):
    path: Path
    result: T | None  # None where the program raises
    error: ProgramError | None = field(default=None, repr=False)


def explore(run: Callable[[Path], T]) -> list[Explored[T]]:
    """Every path, in the order of a depth-first walk."""
    found: list[Explored[T]] = []
    pending: list[list[bool]] = [[]]
    while pending:
        finished = sum(entry.error is None for entry in found)
        path = Path(pending.pop(), finished)
        if finished >= MAX_PATHS or len(found) >= 16 * MAX_PATHS:
            frame = found[-1].path.decisions[-1][0].site.frame
            where = frame.excerpt() if frame else None
            raise CaptureError(f"the branches on data make more than {MAX_PATHS} paths", where=where, fix=_FIX)
        try:
            found.append(Explored(path, run(path)))
        except ProgramError as error:
            if not path.decisions:
                raise
            if not _is_deliberate(error.__cause__):
                raise CaptureError(f"on one side of a branch on data, {error.cause}", where=error.where) from error
            found.append(Explored(path, None, error))
        guessed, answers = [*enumerate(path.asked)][len(path.planned) :], path.answers
        pending += [[*answers[:position], not own.answer] for position, own in guessed if not own.is_settled]
    if all(entry.error for entry in found) and found[0].error:
        raise found[0].error
    return found


def _is_deliberate(error: BaseException | None) -> bool:
    """Only a `raise` or an `assert` rules inputs out. Any other error might be capture's own."""
    if error is None or error.__traceback__ is None:
        return False
    frame, _ = list(traceback.walk_tb(error.__traceback__))[-1]
    code = frame.f_code
    if code.co_name in ("_check_with", "_assert") or code.co_filename == traced_number.__file__:
        return True
    checks_arguments = is_users(code.co_filename) or code.co_filename.startswith(_VALIDATING)
    return checks_arguments and was_raised_by_a_statement(error)


def was_raised_by_a_statement(error: BaseException) -> bool:
    """By `raise` or `assert`, as opposed to an operation that failed."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    return last is not None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def join(explored: Sequence[tuple[Path, Graph | None]], default: Callable[[str], Node]) -> Graph:
    """One graph for all paths. `default` gives a result that some paths lack, such as an unchanged final value."""
    graphs = [graph for _, graph in explored if graph is not None]
    names = dict.fromkeys(name for graph in graphs for name in graph.results)
    joined = _join(explored, 0, lambda graph: {name: graph.results.get(name) or default(name) for name in names})
    assert joined is not None
    joined.path_count, joined.hints = len(graphs), sum((graph.hints for graph in graphs), Hints())
    return joined


def _join(
    explored: Sequence[tuple[Path, Graph | None]], depth: int, results_of: Callable[[Graph], dict[str, Node]]
) -> Graph | None:
    requirements: list[Node] = []
    while len(explored) > 1:
        sides = [[entry for entry in explored if entry[0].decisions[depth][1] == truth] for truth in (True, False)]
        survivors = [side for side in sides if any(graph for _, graph in side)]
        if not survivors:
            return None
        condition, truth = next(path for path, graph in survivors[0] if graph).decisions[depth]
        depth += 1
        if len(survivors) == 2:
            chosen, other = (_join(side, depth, results_of) for side in sides)
            assert chosen is not None and other is not None
            results = {name: _where(condition, chosen.results[name], other.results[name]) for name in chosen.results}
            return Graph(results, [*requirements, *_implied(condition, chosen), *_implied(_not(condition), other)])
        requirements.append(condition if truth else _not(condition))
        explored = survivors[0]
    graph = explored[0][1]
    return None if graph is None else Graph(results_of(graph), [*requirements, *graph.requirements])


def _node(op: Any, args: tuple[Any, ...], meta: Meta, site: Site) -> Node:
    return Node(op, args, {}, meta, site._replace(path=None))


def _not(condition: Node) -> Node:
    return _node(aten.logical_not.default, (condition,), _BOOLEAN, condition.site)


def _implied(condition: Node, graph: Graph) -> Iterator[Node]:
    for need in graph.requirements:
        holds = need.inputs[0] if need.op is presumed else need
        implied = _node(aten.logical_or.default, (_not(condition), holds), _BOOLEAN, need.site)
        if need.op is presumed:
            yield _node(presumed, (implied,), _BOOLEAN, need.site)
        else:
            yield need if need.op is completes else implied


def _where(condition: Node, chosen: Node, other: Node) -> Node:
    if chosen is other or (isinstance(chosen.op, Position) and chosen.op == other.op and not chosen.inputs):
        return chosen
    if (chosen.meta.shape, chosen.meta.dtype) != (other.meta.shape, other.meta.dtype):
        frame = condition.site.frame
        message = f"a result is {chosen.meta} on one side of a branch on data, and {other.meta} on the other"
        raise CaptureError(message, where=frame.excerpt() if frame else None, fix=_FIX)
    return _node(
        aten.where.self,
        (condition, chosen, other),
        Meta.contiguous(chosen.meta.shape, chosen.meta.dtype),
        condition.site,
    )
