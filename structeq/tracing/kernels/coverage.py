"""Accesses that are legal but odd, such as an output that is only partly written. If a result is wrong, they say why."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from structeq.core.graph import Suspicion
from structeq.core.source import Site
from structeq.core.statements import Statement, definition, loop_around, statement_at, statements_in
from structeq.errors import Fault
from structeq.tracing.kernels.buffers import Pointer, addresses_in
from structeq.tracing.kernels.known import Table
from structeq.tracing.kernels.races import Access
from structeq.tracing.memory import box_of

_MAX_EXAMINED = 1 << 18  # elements of a tensor, and lanes of an access


def suspicions(
    pointers: Mapping[str, Pointer], sizes: Sequence[int], launch: Site, name_program: Callable[[Sequence[int]], str]
) -> Iterator[Suspicion]:
    for name, pointer in pointers.items():
        buffer = pointer.buffer
        is_shared = sum(other.buffer is buffer for other in pointers.values()) > 1
        lanes = sum(int(np.prod(access.shape)) for access in buffer.accesses)
        if is_shared or not buffer.accesses or max(lanes // 16, buffer.memory.size) > _MAX_EXAMINED:
            continue
        own, is_blank = addresses_in(box_of(pointer.argument)).reshape(-1), buffer.before.name == "empty_strided"
        touched = [access.enumerated(sizes) for access in buffer.accesses]
        for access, (addresses, programs) in zip(buffer.accesses, touched):
            if access.is_certain and len(stray := np.flatnonzero(~np.isin(addresses, own))):
                program = name_program(np.unravel_index(programs[stray[0]], tuple(sizes)))  # type: ignore[arg-type]
                problem = f"{program} {access.kind} offset {addresses[stray[0]]}, which is no element of {name}"
                yield Suspicion(access.site, access.site, problem)
        first, missed = buffer.accesses[0], np.setdiff1d(own, np.concatenate([addresses for addresses, _ in touched]))
        if is_blank and first.kind == "adds to":
            yield Suspicion(first.site, buffer.before.site, f"the kernel adds to {name}, which is not initialised")
        elif len(missed) and (is_blank or first.kind == "reads"):
            verb = "read" if first.kind == "reads" else "written"
            problem = (
                f"{len(missed)} of the {len(own)} elements of {name} are never {verb}, the first at offset {missed[0]}"
            )
            yield Suspicion(first.site, _cause_of_gap(buffer.accesses, missed, sizes, launch), problem, is_blank)


def _cause_of_gap(accesses: Sequence[Access], missed: Table, sizes: Sequence[int], launch: Site) -> Site:
    """A mask that hides the elements, a loop or a grid that stops short of them, or else the address."""
    last = accesses[-1]
    unmasked = last._replace(masks=tuple(np.ones_like(mask) for mask in last.masks))
    if np.isin(missed, unmasked.enumerated(sizes)[0]).all():
        return _line_of_argument(last.site, "mask") or last.site
    beyond = min(missed) > max(access.enumerated(sizes)[0].max(initial=-1) for access in accesses)
    masks_something = not all(mask.all() for mask in last.masks)
    moves = len({tuple(access.enumerated(sizes)[0][:1]) for access in accesses}) > 1
    loop = loop_around(last.site.frame)
    if beyond and last.kind != "reads":
        return _line_of_grid(launch)
    if loop is not None and moves and (advance := _advance_in(loop, last.site)) and not _is_a_prefix(accesses, sizes):
        return _at(advance, last.site)
    if loop is not None and moves and (beyond or not masks_something or _is_a_prefix(accesses, sizes)):
        return (
            _at(loop, last.site) if len(accesses) > 1 and not _starts_per_program(accesses) else _line_of_grid(launch)
        )
    return _line_of_grid(launch) if beyond else last.site


def _is_a_prefix(accesses: Sequence[Access], sizes: Sequence[int]) -> bool:
    """Whether the trips of a loop touch different elements, as they should."""
    trips = [np.unique(access.enumerated(sizes)[0]) for access in accesses]
    return len(np.unique(np.concatenate(trips))) == sum(map(len, trips))


def _starts_per_program(accesses: Sequence[Access]) -> bool:
    return False


def _advance_in(loop: Statement, site: Site) -> Statement | None:
    user, end = statement_at(site.frame), loop.tree.end_lineno or 0
    inside = (s for s in statements_in(loop.frame.file) if loop.frame.line < s.frame.line <= end)
    advancing = (s for s in inside if isinstance(s.tree, ast.AugAssign))
    return next((s for s in advancing if user and set(s.names(ast.Store)) & set(user.names())), None)


def _line_of_argument(site: Site, keyword: str) -> Site | None:
    """Where the variable that is passed under this keyword was assigned."""
    user = statement_at(site.frame)
    passed = (
        [part.value for part in user.parts if isinstance(part, ast.keyword) and part.arg == keyword] if user else []
    )
    source = definition(passed[0].id, user) if user and passed and isinstance(passed[0], ast.Name) else None
    return _at(source, site) if source else None


def _line_of_grid(launch: Site) -> Site:
    """The line that computes the number of programs."""
    site, user = launch, statement_at(launch.frame)
    grids = (
        [p.func.slice for p in user.parts if isinstance(p, ast.Call) and isinstance(p.func, ast.Subscript)]
        if user
        else []
    )
    expression: ast.AST | None = grids[0] if grids else None
    while user is not None and expression is not None and not _computes(expression):
        names = [part.id for part in ast.walk(expression) if isinstance(part, ast.Name)]
        sources = [source for name in names if (source := definition(name, user)) and source.scope == user.scope]
        user = next((s for s in sources if _computes(s.tree)), sources[0] if len(sources) == 1 else None)
        site, expression = (_at(user, launch), getattr(user.tree, "value", None)) if user else (site, None)
    return site


def _computes(tree: ast.AST) -> bool:
    return any(isinstance(part, ast.BinOp) or getattr(part, "attr", "") == "cdiv" for part in ast.walk(tree))


def _at(statement: Statement, site: Site) -> Site:
    return site._replace(stack=(statement.frame, *site.stack[1:]), expression=None)


def traced_back(fault: Fault, launch: Site) -> Fault:
    return fault
