"""Faults that show in the structure of a trace, where no edit of a node's value would find them."""

from __future__ import annotations

import ast
import collections
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from structeq.diagnose.blame.trials import Goal
from structeq.ir.graph import Draw, History, Node, Opaque, Variable
from structeq.ir.printing import formula, name_of
from structeq.runtime.source import Site
from structeq.runtime.statements import definition, loop_around, statement_at


class Oddity(NamedTuple):
    node: Node | None
    site: Site
    problem: str


def stray_write(goal: Goal, history: History) -> Oddity | None:
    """The first write to a tensor that the reference leaves alone."""
    if not isinstance(goal.expected.op, Variable):
        return None
    writes = [write for write in history.writes if write.before is goal.expected and write.site.stack]
    problem = f"this overwrites {goal.expected.name}, which the reference leaves alone"
    return Oddity(writes[0].after, writes[0].site, problem) if writes else None


def lost_write(history: History, used: set[Node]) -> Oddity | None:
    """A write to a copy that nothing reads."""
    for site, before, after in history.writes:
        statement = statement_at(site.frame) if after not in used and before.name == "clone" else None
        if statement is not None and statement.covers(before.site.frame) and not site.in_kernel:
            return Oddity(None, before.site, "this writes to a copy, which nothing reads")
    return None


def other_draws(reference: Sequence[Node], production: Sequence[Node]) -> Oddity | None:
    expected, actual = ([n for n in nodes if isinstance(n.op, Draw) and n.varies] for nodes in (reference, production))
    theirs = {node.op.after for node in expected}
    shared = [node for node in actual if node.op.after in theirs]
    own, wanted = (next((n for n in nodes[len(shared) :]), None) for nodes in (actual, expected))
    if wanted is not None and shared and len(actual) < len(expected) and wanted.name == shared[-1].name:
        copies = (n for n in production if n.name == "clone" and n.inputs[0].site.frame == shared[-1].site.frame)
        node = next((n for n in copies if n.site.frame != shared[-1].site.frame), shared[-1])
        return Oddity(node, node.site, "one random draw is used twice, where the reference draws again")
    if own is None:
        return None
    if wanted is not None and own.name == wanted.name and own.meta.shape != wanted.meta.shape:
        problem = f"this draws {own.meta}, where the reference draws {wanted.meta}"
        return Oddity(own, next(_python_definitions(own.site, production), own.site), problem)
    return Oddity(own, own.site, "the programs make different random draws from here on")


def assumed_layout(nodes: Sequence[Node], layout: str) -> Oddity | None:
    """The first reader of strides in a backward that is right for contiguous gradients."""
    backward = (node for node in nodes if node.site.phase == "backward" and node.site.stack and not node.site.derived)
    node = next((n for n in backward if n.name == "as_strided" or isinstance(n.op, Opaque)), None)
    problem = f"this takes the gradient for contiguous, but it may arrive {layout}"
    return Oddity(node, node.site, problem) if node else None


def odd_access(history: History, wrong: Sequence[Node], grave: bool) -> Oddity | None:
    """A kernel's access that is suspicious, and that a wrong result depends on."""
    for access, cause, problem, is_grave in history.suspicions:
        launched = [node for node in wrong if node.site.in_kernel and node.site.stack[1:] == access.stack[1:]]
        if launched and is_grave == grave:
            return Oddity(next((n for n in launched if n.site.stack == access.stack), launched[0]), cause, problem)
    return None


def branch_on_data(suspects: Sequence[Node]) -> Oddity | None:
    node = next((n for n in suspects if n.name == "where" and n.site.path is None and n.varies), None)
    return Oddity(node, node.site, "one side of this branch on data differs from the reference") if node else None


def skipped_elements(suspects: Sequence[Node], nodes: Sequence[Node]) -> Oddity | None:
    """A loop whose pieces leave out the end of an axis."""
    pieces = collections.defaultdict(list)
    for node in nodes:
        if node.name in ("slice", "select") and node.site.stack and not node.site.derived and node.inputs[0].varies:
            pieces[node.site.stack, node.inputs[0], node.args[1]].append(node)
    suspected = set(suspects)
    for (_, source, axis), group in pieces.items():
        size, spans = source.meta.shape[axis], sorted({_span(node) for node in group})
        is_a_tiling = len(spans) > 1 and all(a[1] == b[0] for a, b in itertools.pairwise(spans))
        if is_a_tiling and (spans[0][0], spans[-1][1]) != (0, size) and not suspected.isdisjoint(group):
            readers = (n for n in nodes if source in n.inputs and n.site.phase == group[0].site.phase)
            if any(n.name not in ("slice", "select") and not n.name.endswith("_like") for n in readers):
                continue
            site = next(_python_definitions(group[0].site, nodes), None) or _loop_around(group[0].site)
            covered = f"{spans[0][0]}:{spans[-1][1]} of the {size}"
            if site is not None:
                return Oddity(group[0], site, f"the loop covers {covered} along `{name_of(source) or formula(source)}`")
    return None


def _span(node: Node) -> tuple[int, int]:
    size = node.inputs[0].meta.shape[node.args[1]]
    if node.name == "select":
        return node.args[2] % size, node.args[2] % size + 1
    return slice(*(*node.args, None, None)[2:4]).indices(size)[:2]


def _python_definitions(site: Site, nodes: Sequence[Node]) -> Iterator[Site]:
    """The lines of the same function that compute a size or a slice for this one."""
    frames, user = {frame for node in nodes for frame in node.site.stack}, statement_at(site.frame)
    if not user:
        return
    for source in (definition(name, user) for name in user.names() if name[0] != "."):
        if not source or source.scope != user.scope or any(map(source.covers, frames)):
            continue
        if any(isinstance(part, ast.BinOp) for part in source.parts):
            yield site._replace(stack=(source.frame, *site.stack[1:]))


def _loop_around(site: Site) -> Site | None:
    loop = loop_around(site.frame)
    return site._replace(stack=(loop.frame, *site.stack[1:])) if loop else None
