"""Trying a pair that is too large to run at smaller sizes. That may show the faulty line, but decides nothing."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from structeq.errors import StructeqError
from structeq.ir.findings import Status
from structeq.ir.graph import Graph, Node
from structeq.programs.loading import FilePair
from structeq.report.result import Result

_SMALL = 8
_DEPTH = re.compile(r"layer|depth|blocks$", re.IGNORECASE)
_PRIMES = (3, 5, 7)


def try_smaller_sizes(pair: FilePair, result: Result, compare: Callable[[FilePair], Result]) -> None:
    if not (sizes := smaller_sizes(pair.constants)):
        return
    flags = " ".join(f"--set {name}={size}" for name, size in sizes.items())
    try:
        smaller = compare(pair.with_overrides(sizes))
    except StructeqError:
        aim = "for a better guess at the line" if result.verdict == "different" else "to search for a counterexample"
        result.hints.append(f"{aim}, shrink the sizes, starting from:\n {flags}")
        return
    if smaller.verdict != "different":
        result.hints.append(f"the verdict is {smaller.verdict} at these smaller sizes:\n {flags}")
        result.divergences = result.divergences if result.verdict == "different" else []
        return
    result.hints.append(f"the cause was found at smaller sizes, where there is a counterexample:\n {flags}")
    suspected = [name for entry in result.divergences for name in entry.outputs]
    result.divergences, result.fix = smaller.divergences, smaller.fix
    if picture := result.picture:
        status = picture.status()
        for entry in result.divergences:
            theirs, own = entry.nodes
            entry.nodes = _namesake(theirs, picture.reference, status), _namesake(own, picture.production, status)
            entry.repeats = len({node.site.module for node in _namesakes(own, picture.production)}) or 1
    if suspected and len(result.divergences) == 1:
        result.divergences[0].outputs = suspected


def _namesakes(node: Node | None, graph: Graph) -> list[Node]:
    """The nodes of another trace that the same expression made."""

    def place(other: Node) -> object:
        return other.site.stack, other.site.derived, other.site.expression, other.name

    return [other for other in graph.nodes if node is not None and place(other) == place(node)]


def _namesake(node: Node | None, graph: Graph, status: dict[Node, Status]) -> Node | None:
    namesakes = _namesakes(node, graph)
    return next((other for other in namesakes if status.get(other) == "open"), namesakes[0] if namesakes else None)


def smaller_sizes(sizes: Mapping[str, int]) -> dict[str, int]:
    """Small stand-ins for the large constants. One that divides another still does, and evenly where it did."""
    widths = {name: size for name, size in sizes.items() if 0 < size < 2**40 and not _DEPTH.search(name)}
    twos = sorted({0, *(_twos(size) for size in widths.values())})
    odd_parts = sorted({size >> _twos(size) for size in widths.values()} - {1})
    small_odd = {1: 1}
    for part in odd_parts:
        divisors = [small_odd[known] for known in small_odd if part % known == 0]
        inherited = 1
        for prime in _PRIMES:
            inherited *= prime if any(divisor % prime == 0 for divisor in divisors) else 1
        own = part if part in _PRIMES else _PRIMES[len(small_odd) % 3]
        small_odd[part] = inherited if inherited > 1 else own
    shrunk = {name: small_odd[size >> _twos(size)] << twos.index(_twos(size)) for name, size in widths.items()}
    shrunk |= {name: 2 for name, size in sizes.items() if _DEPTH.search(name) and size > 2}
    changed = {name: shrunk[name] for name in sizes if shrunk.get(name, sizes[name]) != sizes[name]}
    return changed if any(sizes[name] > _SMALL for name in changed) else {}


def _twos(size: int) -> int:
    return (size & -size).bit_length() - 1
