"""Listing each place where production is less precise than the reference is on the same stretch."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence

import torch

from structeq.diagnose.numerics import decisions
from structeq.diagnose.numerics.accumulators import initialiser_of, is_long_sum, is_running_sum
from structeq.diagnose.numerics.exactness import SELECTING, Exactness
from structeq.diagnose.numerics.fast_math import switched_on
from structeq.diagnose.numerics.float_indices import fragile_constants
from structeq.diagnose.numerics.hazards import DECISIVE_ROUNDING, HAZARDS
from structeq.diagnose.numerics.places import Places, accepted_kinds, dtype_name, is_alias, moved_to, site_of
from structeq.diagnose.numerics.stretches import Side, Stretches, operands_of
from structeq.diagnose.numerics.thresholds import rounded_thresholds
from structeq.ir.findings import Imprecision
from structeq.normalise.nest import Nest, NormalGraph
from structeq.runtime.source import Frame
from structeq.tracing import Trace

_MANY_PRODUCTS = 4  # that autograd adds up, as it does for a weight that a loop over chunks uses
_MAX_REPEATS = 8  # of one op of one line: deeper layers say nothing new


def audit_traces(reference: Trace, production: Trace) -> list[Imprecision]:
    """The entries that the normal form does not show, so that they hold for a structural proof too."""
    return [
        *switched_on(reference.history.products, production.history.products),
        *fragile_constants(reference.graph, production.graph),
        *rounded_thresholds(reference.graph, production.graph),
    ]


def audit(
    reference: NormalGraph,
    production: NormalGraph,
    partners: Mapping[Nest, Nest],
    matched: Container[Nest],
    known: Sequence[Imprecision],
) -> list[Imprecision]:
    """Worst first. `partners` pairs production's nodes with equal ones, and those in `matched` round alike too.

    `known` are entries that no graph shows.
    """
    partners = {region.node: reference.results[name].node for name, region in production.results.items()} | {**partners}
    if all(node in matched for node in production.nodes):
        return _ranked(known)
    sides = Side(production), Side(reference)
    stretches = Stretches(*sides, partners)
    backwards = Stretches(sides[1], sides[0], {theirs: own for own, theirs in partners.items()})
    places, suspects = Places(production.nodes), _first_repeats([n for n in production.nodes if n not in matched])
    exactness, matches = Exactness(reference, production), {partners[n] for n in production.nodes if n in matched}
    found = [
        *known,
        *decisions.truncations(suspects, stretches, exactness),
        *decisions.integer_comparisons(suspects, stretches, exactness),
        *decisions.saturated_choices(suspects, stretches),
        *_with_common_causes(list(_narrow_nodes(suspects, stretches)), places),
        *_hazards(suspects, stretches, sides[1], places),
        *_rounding_that_production_lacks(backwards, sides[0]),
        *_truncations_that_production_lacks([n for n in reference.nodes if n not in matches], backwards, exactness),
    ]
    return _ranked(found)


def _ranked(found: Sequence[Imprecision]) -> list[Imprecision]:
    distinct: dict[tuple[str, Frame | None], Imprecision] = {}
    for entry in sorted(found, key=lambda entry: -entry.severity):
        distinct.setdefault((entry.kind, entry.production.frame), entry)
    return [dataclasses.replace(entry, is_waived=_is_waived(entry)) for entry in distinct.values()]


def _is_waived(entry: Imprecision) -> bool:
    accepted = accepted_kinds(entry.production)
    return entry.kind in accepted or ("rounding" in accepted and "float16" in entry.problem)


def _first_repeats(nodes: list[Nest]) -> list[Nest]:
    counts: collections.Counter[object] = collections.Counter()
    kept = []
    for node in nodes:
        if site := site_of(node):
            key = (site.stack, site.derived, node.op, node.dtype)
            counts[key] += 1
            if counts[key] <= _MAX_REPEATS:
                kept.append(node)
    return kept


# Narrow types.


def _rounds(node: Nest) -> bool:
    is_selection = (node.op == "sum" and node.attr == "select") or (
        node.op == "mul" and any(operand.dtype == torch.bool for operand in operands_of(node))
    )
    is_computed = bool(node.operands) and node.op not in SELECTING and not is_selection
    return is_computed and node.dtype.is_floating_point and node.dtype.itemsize > 1


def _accumulates(node: Nest) -> bool:
    """Whether the node rounds a sum that more terms are added to. In 32 bits, kernels do so themselves."""
    if node.dtype.itemsize != 2 or node.attr == "scatter":
        return node.dtype.itemsize == 2
    total = node.operands[0].node if node.op == "cast" else node
    if total.op != "add":
        return False
    adds_products = total is node and sum(term.op == "contract" for term in operands_of(total)) >= _MANY_PRODUCTS
    return adds_products or any(map(is_running_sum, node.origins[:1]))


def _is_as_coarse(theirs: Nest, own: Nest) -> bool:
    if not theirs.dtype.is_floating_point or theirs.op == "const":
        return False
    return theirs.dtype == own.dtype or theirs.dtype.itemsize < own.dtype.itemsize


def _narrow_nodes(suspects: list[Nest], stretches: Stretches) -> Iterator[Imprecision]:
    reported: set[Nest] = set()
    for node in suspects:
        follows = node.op != "cast" and any(o in reported and o.dtype == node.dtype for o in operands_of(node))
        if follows and not _accumulates(node):
            reported.add(node)
        elif _rounds(node) and node.dtype != torch.float64 and (entry := _narrowness(node, stretches)):
            reported.add(node)
            yield entry


def _narrowness(node: Nest, stretches: Stretches) -> Imprecision | None:
    equals = stretches.equals(node)
    is_partial_sum = _accumulates(node)
    stretch = [n for n in equals or stretches.around(node) if n.dtype.is_floating_point and n.op != "const"]
    if is_partial_sum and equals:
        stretch += stretches.around(node)
    excuses = [n for n in stretch if _is_as_coarse(n, node)]
    if is_partial_sum:
        additions = [n for n in excuses if n.op == "add"]
        is_outnumbered = sum(len(n.operands) - 1 for n in additions) < 2 and is_long_sum(node.origins[0])
        excuses = [n for n in excuses if _accumulates(n)] + ([] if is_outnumbered else additions)
    site = site_of(node)
    if not stretch or site is None or excuses:
        return None
    origin = next(origin for origin in node.origins if origin.site is site)
    verb = "accumulates in" if is_partial_sum else "rounds to" if node.op == "cast" else f"computes {origin.name} in"
    if is_partial_sum:
        site = initialiser_of(origin) or site
    widest = max(stretch, key=lambda n: (n.dtype.itemsize, bool(site_of(n))))
    rounds_once = is_partial_sum and any(_is_as_coarse(n, node) for n in stretch)
    instead = "rounds once, at the end" if rounds_once else f"keeps {dtype_name(widest.dtype)}"
    severity = 100 * torch.finfo(node.dtype).eps * (3 if is_partial_sum else 1)
    if node.dtype == torch.float16 and not rounds_once:
        problem = f"production {verb} float16, which overflows above 65504"
        return Imprecision("overflow", site, problem, site_of(widest), instead, 3)
    return Imprecision(
        "rounding", site, f"production {verb} {dtype_name(node.dtype)}", site_of(widest), instead, severity
    )


def _with_common_causes(entries: list[Imprecision], places: Places) -> Iterator[Imprecision]:
    """Lines that compute in a narrow type because an earlier line did not widen their operand are one entry."""
    sources = {
        entry.production.frame: places.idle_definitions(entry.production)
        for entry in entries
        if "computes" in entry.problem
    }
    readers = collections.Counter(source.frame for statements in sources.values() for source in statements)
    for entry in entries:
        causes = [s for s in sources.get(entry.production.frame, ()) if is_alias(s) or readers[s.frame] > 1]
        yield dataclasses.replace(entry, production=moved_to(causes[0].frame, entry.production)) if causes else entry


# Spellings.


def _hazards(suspects: list[Nest], stretches: Stretches, reference: Side, places: Places) -> Iterator[Imprecision]:
    for node, hazard in itertools.product(suspects, HAZARDS):
        if not hazard.is_at(node, stretches.own):
            continue
        stretch, site = stretches.around(node), site_of(node)
        remedies = [n for n in stretch if n.op == hazard.remedy]
        if site is None or any(hazard.is_at(n, reference) for n in stretch) or (hazard.remedy and not remedies):
            continue
        if node.op.startswith("exp") and (causes := places.idle_definitions(site)):
            site = moved_to(causes[0].frame, site)
        theirs = next((n for n in (*remedies, *stretch) if site_of(n)), None)
        instead = f"uses {theirs.origins[0].name.strip('_')}" if theirs else ""
        yield Imprecision(
            hazard.kind, site, hazard.problem, site_of(theirs) if theirs else None, instead, hazard.severity
        )


def _rounding_that_production_lacks(backwards: Stretches, production: Side) -> Iterator[Imprecision]:
    hazard = DECISIVE_ROUNDING
    for node in _first_repeats([node for node in backwards.own.nodes if hazard.is_at(node, backwards.own)]):
        stretch = backwards.around(node)
        site = next(filter(None, map(site_of, stretch)), None) or site_of(node)
        if site is not None and not any(hazard.is_at(n, production) for n in stretch):
            yield Imprecision(hazard.kind, site, hazard.problem, site_of(node), "rounds first", hazard.severity)


def _truncations_that_production_lacks(
    suspects: list[Nest], backwards: Stretches, exactness: Exactness
) -> Iterator[Imprecision]:
    problem = "the reference rounds a value before it truncates it, and production does not, so they can differ by one"
    for node, cause in decisions.rounded_truncations(_first_repeats(suspects), backwards, exactness):
        if site := next(filter(None, map(site_of, backwards.around(node))), None) or site_of(node):
            yield Imprecision("rounding", site, problem, site_of(cause), "rounds first", decisions.SEVERITY)
