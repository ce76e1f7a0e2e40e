"""Switches such as TF32 that are on at production's matrix products and convolutions, and off at the reference's."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from structeq.ir.findings import Imprecision
from structeq.ir.graph import Product
from structeq.runtime.source import Site
from structeq.runtime.statements import Statement, statements_in
from structeq.runtime.switches import SWITCHES, Switch

_OFF = (False, "highest", "ieee", "none")
_SEVERITY = 0.1


def switched_on(reference: Sequence[Product], production: Sequence[Product]) -> Iterator[Imprecision]:
    for switch in SWITCHES:
        theirs, own = ([p for p in products if _obeys(p, switch)] for products in (reference, production))
        affected = [product for product in own if switch in product.switches]
        if affected and not _does_likewise(reference, theirs, switch, everywhere=len(affected) == len(own)):
            site = affected[0].site
            problem = f"production {switch.effect}, first at {site.frame}"
            instead = f"keeps {str(switch.dtype).removeprefix('torch.')}"
            place = _setter(switch, affected) or site
            yield Imprecision("rounding", place, problem, theirs[0].site if theirs else None, instead, _SEVERITY)


def _obeys(product: Product, switch: Switch) -> bool:
    return product.name in switch.ops and product.dtype == switch.dtype


def _does_likewise(reference: Sequence[Product], obeying: Sequence[Product], switch: Switch, everywhere: bool) -> bool:
    if obeying:
        return (all if everywhere else any)(switch in product.switches for product in obeying)
    if not reference:
        return switch.is_on_by_default
    return any(switch in p.switches or p.dtype.itemsize < switch.dtype.itemsize for p in reference)


def _setter(switch: Switch, affected: Sequence[Product]) -> Site | None:
    """The statement that most likely turned the switch on."""
    files = dict.fromkeys(frame.file for product in affected for frame in product.site.stack)
    setters = [statement for file in files for statement in statements_in(file) if _sets(statement, switch)]
    other_library = "cudnn" if "mm" in switch.ops else "matmul"
    setters.sort(key=lambda statement: f".{other_library}" in statement.names())
    return Site((setters[0].frame,)) if setters else None


def _sets(statement: Statement, switch: Switch) -> bool:
    values: list[ast.AST | None] = []
    if isinstance(statement.tree, ast.Assign) and {f".{name}" for name in switch.names} & {*statement.names(ast.Store)}:
        values.append(statement.tree.value)
    for call in (part for part in statement.parts if isinstance(part, ast.Call)):
        values += [keyword.value for keyword in call.keywords if keyword.arg in switch.names]
        if ast.unparse(call.func).rpartition(".")[2] in switch.names:
            values += [*call.args, *(keyword.value for keyword in call.keywords)]
    return any(not (isinstance(value, ast.Constant) and value.value in _OFF) for value in values)
