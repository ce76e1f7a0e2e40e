"""From a faulty node to the line that a person would edit, which may be one that makes no node."""

from __future__ import annotations

import ast
import math
import re
from collections.abc import Container, Iterable, Sequence

from structeq.diagnose.blame.repairs import Repair
from structeq.ir.graph import Node, Variable, ancestors
from structeq.runtime.source import Frame, Site, is_installed
from structeq.runtime.statements import Statement, definition, parameters_of, statement_at, statements_in

_STEERS_GRADIENTS = re.compile(r"\.detach\(|\.data\b|no_grad|enable_grad|register_hook|set_grad_enabled")


class Lines:
    def __init__(self, nodes: Sequence[Node], right: set[Node]) -> None:
        """`nodes` are all that production made, and `right` those that are known to be right."""
        self._nodes, self._right = nodes, right
        self._frames = {frame for node in nodes for frame in node.site.stack}
        self._files = list(dict.fromkeys(f.file for node in nodes for f in node.site.stack if not is_installed(f.file)))

    def _statements(self) -> list[Statement]:
        return [statement for file in self._files for statement in statements_in(file)]

    def _makes_nodes(self, statement: Statement) -> bool:
        return any(map(statement.covers, self._frames))

    def of_node(self, node: Node, repaired: Container[Node] | None = None) -> Site:
        """A helper that gives right values for another caller is not at fault: its arguments are."""
        stack = node.site.stack[node.site.stack.index(node.site.frame) :] if node.site.frame else ()
        right = self._right if repaired is None else (n for n in self._nodes if n in self._right or n not in repaired)
        vouched = {n.site.stack for n in right if n.varies and n.name == node.name and not n.site.derived}
        while len(stack) > 1 and any(_is_another_call(other, node.site.stack, stack) for other in vouched):
            stack = stack[1:]
            if _computes_an_argument(statement_at(stack[0])):
                break
        return node.site if stack == node.site.stack else node.site._replace(stack=stack, expression=None)

    def of_guess(self, node: Node) -> Site:
        """A line that only renames a tensor has probably lost what it was there for."""
        site = self.of_node(node)
        user = statement_at(site.frame)
        sources = (definition(name, user) for name in user.names()) if user else ()
        renaming = (s for s in sources if s and s.scope and isinstance(getattr(s.tree, "value", None), ast.Name))
        source = next((s for s in renaming if len(s.names(ast.Store)) == 1 and s.names(ast.Store)[0][0] != "."), None)
        return _at(source.frame, site) if source else site

    def of_repair(self, repair: Repair) -> Site:
        has_one_caller = len({node.site.stack for node in repair.changes}) == 1
        site = self.of_node(repair.node, repair.changes if has_one_caller and repair.is_complete else None)
        if not has_one_caller and "reduce" in repair.problem:
            site = repair.node.site
        if repair.call and len(repair.call.stack) <= len(site.stack):
            site = repair.call
        written = (n for n in self._right if n.site.stack and not n.site.derived and n.site.frame != site.frame)
        is_right_elsewhere = any(repair.number in (*node.args, *node.kwargs.values()) for node in written)
        if repair.number is not None and not is_right_elsewhere and (source := self._of_number(repair.number, site)):
            site = source
        elif repair.operands is not None:
            site = self._of_saved(repair.operands[1], site) or site
        return repair.site or _of_keyword(repair.argument, site)

    def _of_number(self, number: float, site: Site) -> Site | None:
        """Follow Python numbers back through assignments and calls, to where this one is written or computed."""
        first = statement_at(site.frame)
        if not first:
            return None
        pending = [(first, site)]
        for statement, place in pending:
            if any(math.isclose(abs(number), literal) for literal in statement.numbers):
                return place
            sources = filter(None, (definition(name, statement) for name in statement.names()))
            new = [s for s in sources if not self._makes_nodes(s) and all(s != seen for seen, _ in pending)]
            pending += [(source, _at(source.frame, site)) for source in new if _is_arithmetic(source)]
            if statement.scope and set(statement.names()) & set(parameters_of(statement.scope[-1])):
                callers = [statement_at(frame) for frame in place.stack[1:2]]
                pending += [(caller, place._replace(stack=place.stack[1:])) for caller in callers if caller]
        computed = (
            place
            for statement, place in pending[1:]
            if any(isinstance(part, ast.BinOp) for part in statement.parts)
            and (not self._makes_nodes(statement) or _passes_a_quotient(statement))
        )
        return next(computed, None)

    def _of_saved(self, wanted: Node, site: Site) -> Site | None:
        """A backward cannot use the right tensor if the forward did not save it."""
        statement = statement_at(site.frame)
        own_backward = (n for n in self._nodes if n.site.phase == "backward" and n.site.stack and not n.site.derived)
        if statement is None or site.phase != "backward" or wanted.site.phase == "backward":
            return None
        if any(wanted in node.inputs for node in own_backward):
            return None
        saving = [s for s in statements_in(statement.frame.file) if ".save_for_backward" in s.names()]
        saving = [s for s in saving if s.scope[:1] == statement.scope[:1]] or saving
        return _at(saving[-1].frame, site._replace(phase="forward")) if saving else None

    def steering_gradients(self, wrong: Iterable[Variable], reference: Sequence[Node]) -> Site | None:
        """A `detach`, a `no_grad` or a hook that the reference's source does not have, on the way to the gradients."""
        files = {frame.file for node in reference for frame in node.site.stack[:1]}
        theirs = " ".join(statement.text for file in files for statement in statements_in(file))
        ran = {(frame.file, frame.function) for frame in self._frames}
        wrong = set(wrong)

        def rank(statement: Statement) -> tuple[bool, bool, int]:
            spellings = re.findall(rf"\w*(?:{_STEERS_GRADIENTS.pattern})", statement.text)
            own = [n for n in self._nodes if not n.site.derived and any(map(statement.covers, n.site.stack))]
            reached = wrong.intersection(node.op for node in ancestors(own) if isinstance(node.op, Variable))
            return all(words in theirs for words in spellings), "register_hook" in statement.text, -len(reached)

        steering = [s for s in self._statements() if _STEERS_GRADIENTS.search(s.text) and s.frame[::2] in ran]
        best = min(steering, key=rank, default=None)
        if best is None or any(rank(best)[:2]):  # a backward that only hands gradients on makes no node
            silent = self.returning_none()
            if silent and silent.frame and silent.frame[::2] not in ran:
                return silent
        return _at(best.frame, Site(phase="forward")) if best else None

    def returning_none(self) -> Site | None:
        """The line at which a hand-written backward gives no gradient."""
        returns = [s for s in self._statements() if isinstance(s.tree, ast.Return) and "backward" in s.frame.function]
        chosen = [
            s for s in returns if any(isinstance(p, ast.Constant) and p.value is None for p in s.parts)
        ] or returns
        return _at(chosen[-1].frame, Site(phase="backward")) if chosen else None


def _at(frame: Frame, site: Site) -> Site:
    return Site((frame,), site.module, site.phase)


def _of_keyword(name: str | None, site: Site) -> Site:
    """In a call that spans lines, the line of one argument."""
    statement = statement_at(site.frame)
    keywords = [p for p in statement.parts if isinstance(p, ast.keyword) and p.arg == name] if statement else []
    if not keywords or site.frame is None or name is None:
        return site
    return site._replace(stack=(site.frame._replace(line=keywords[0].lineno), *site.stack[1:]))


def _passes_a_quotient(statement: Statement) -> bool:
    arguments = (argument for part in statement.parts if isinstance(part, ast.Call) for argument in part.args)
    return any(isinstance(a, ast.BinOp) and isinstance(a.op, ast.Div | ast.FloorDiv | ast.Pow) for a in arguments)


def _computes_an_argument(statement: Statement | None) -> bool:
    calls = (part for part in statement.parts if isinstance(part, ast.Call)) if statement else ()
    return any(not isinstance(argument, ast.Name | ast.Starred) for call in calls for argument in call.args)


def _is_arithmetic(statement: Statement) -> bool:
    return bool(statement.numbers) or not any(isinstance(part, ast.Call) for part in statement.parts)


def _is_another_call(other: tuple[Frame, ...], whole: tuple[Frame, ...], outer: tuple[Frame, ...]) -> bool:
    """Whether `other` runs the same lines as `whole` up to the first of `outer`, but is called from elsewhere."""
    depth = len(whole) - len(outer) + 1
    return other[:depth] == whole[:depth] and other != whole
