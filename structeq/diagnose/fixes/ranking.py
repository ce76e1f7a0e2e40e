"""Which lines to edit, and which edits to try first."""

from __future__ import annotations

import ast
import heapq
import re
from collections.abc import Collection, Iterator, Sequence

from structeq.diagnose.fixes.edits import Edit
from structeq.diagnose.fixes.proposals import Proposals
from structeq.diagnose.fixes.vocabulary import Vocabulary, phrases_in
from structeq.ir.findings import Divergence
from structeq.ir.graph import Graph
from structeq.runtime.source import Frame
from structeq.runtime.statements import Statement, definition, statement_at

_MAX_STATEMENTS = 60
_ANY_LINE = 5.0  # the cost of one that computes something, and that nothing points to
_DETOUR = 3.0  # another condition may only lead around the fault
_FAMILIAR = 0.5  # for each phrase that the files have elsewhere too
_MOST_FAMILIAR = 2.5


def likeliest_edits(production: str, reference: str, causes: Sequence[Divergence], graph: Graph | None) -> list[Edit]:
    """Of production's file, which has this graph if it could be captured."""
    vocabulary, edits = Vocabulary(production, reference), dict[tuple[int, str], Edit]()
    blamed = statement_at(causes[0].production.frame) if causes[0].production else None
    for statement, cost in _suspected(vocabulary.statements, causes, graph):
        wanted = _words_in(causes[0].wanted) if statement == blamed or cost < _ANY_LINE / 2 else ()
        for edit in _priced(statement, vocabulary, wanted):
            detour = _DETOUR * isinstance(statement.tree, ast.If) * (statement != blamed)
            edit = edit._replace(cost=edit.cost + cost + detour)
            edits[edit[:2]] = min(edit, edits.get(edit[:2], edit), key=lambda own: own.cost)
    return sorted(edits.values(), key=lambda edit: edit.cost)


def _words_in(wanted: Sequence[str | float]) -> list[str | float]:
    """A value without a name of its own is known by its expression, which may name it."""
    return [*wanted, *(word for text in wanted if isinstance(text, str) for word in re.findall(r"\w+(?![\w.(])", text))]


def _priced(statement: Statement, vocabulary: Vocabulary, wanted: Collection[str | float]) -> Iterator[Edit]:
    for edit in Proposals(statement, vocabulary, wanted):
        line = vocabulary.lines[edit.line - 1]
        old, new = phrases_in(line), phrases_in(edit.text)
        gained = sum(vocabulary.phrases[phrase] > 0 for phrase in new - old)
        lost = sum(vocabulary.phrases[phrase] > 1 for phrase in old - new)
        if edit.text != line:
            yield edit._replace(cost=edit.cost + max(-_MOST_FAMILIAR, min(_FAMILIAR * (lost - gained), _MOST_FAMILIAR)))


def _suspected(
    statements: list[Statement], causes: Sequence[Divergence], graph: Graph | None
) -> Iterator[tuple[Statement, float]]:
    """With their costs. Only those that compute tensors or feed such a one, since the edited program is run."""
    computing = {frame for node in graph.nodes for frame in node.site.stack} if graph else set()
    costs = dict.fromkeys(computing, _ANY_LINE)
    if all(name.endswith(".grad") for cause in causes for name in cause.outputs):  # handing one on makes no node
        costs |= {
            s.frame: _ANY_LINE - 2
            for s in statements
            if isinstance(s.tree, ast.Return) and s.frame.function == "backward"
        }
    for number, cause in reversed(list(enumerate(causes))):
        costs |= {frame: min(1.5 + number + 0.2 * place, 4) for place, frame in enumerate(cause.suspects)}
        stack = cause.production.stack if cause.production else ()
        costs |= {frame: number + min(2 * depth, 3) for depth, frame in enumerate(stack)}
    places = {statement: place for place, statement in enumerate(statements)}
    pending = [(cost, places[own]) for frame, cost in costs.items() if (own := statement_at(frame)) in places]
    computes = {statement_at(frame) for frame in computing}
    heapq.heapify(pending)
    done: set[int] = set()
    while pending and len(done) < _MAX_STATEMENTS:
        cost, place = heapq.heappop(pending)
        if place not in done:
            done.add(place)
            yield statements[place], cost
            for source in _feeding(statements[place], statements):
                heapq.heappush(pending, (cost + (3 if source in computes else 1), places[source]))


def _feeding(user: Statement, statements: list[Statement]) -> Iterator[Statement]:
    """The statements that define what it reads, that decide whether it runs, and that hand on what it gives."""
    yield from filter(None, (definition(name, user) for name in user.names()))
    for other in statements:
        controls_it = other.scope == user.scope and (_encloses(other, user.frame) or isinstance(other.tree, ast.Return))
        saves_for_it = ".saved_tensors" in user.names() and ".save_for_backward" in other.names()
        if controls_it or (saves_for_it and other.scope[:1] == user.scope[:1]):
            yield other


def _encloses(statement: Statement, frame: Frame) -> bool:
    is_a_header = isinstance(statement.tree, ast.For | ast.If)
    return is_a_header and statement.frame.line < frame.line <= (statement.tree.end_lineno or 0)
