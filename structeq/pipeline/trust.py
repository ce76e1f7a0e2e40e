"""What a verdict takes on trust."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from structeq.ir.assumptions import Assumption, Topic
from structeq.ir.globs import matches_any
from structeq.ir.graph import Meta, Node, Opaque
from structeq.ir.integers import NO_OVERFLOW
from structeq.ir.moves import only_rearranges
from structeq.normalise.zeros import about_zeros
from structeq.pipeline.capturing import Capture
from structeq.pipeline.compiled_code import assumptions_about
from structeq.pipeline.proving import Attempt
from structeq.pipeline.surroundings import never_ran, unfollowed
from structeq.programs.pins import Pinned
from structeq.programs.signature import Signature
from structeq.runtime import private
from structeq.runtime.source import definition_of, is_installed
from structeq.runtime.statements import is_guarded
from structeq.tracing import Trace

_INDEX_TYPES = (torch.int32, torch.int64)
_MAX_LISTED = 16  # elements of a pinned tensor


def assumptions_of(capture: Capture) -> list[Assumption]:
    assert capture.traces is not None
    found = [
        *(Assumption(Topic.REFERENCE, text) for text in _about_references(*capture.traces)),
        *(Assumption(Topic.OPAQUE, text) for text in _about_opaque_ops(*capture.traces)),
        *(Assumption(Topic.DOMAIN, text) for text in _about_ranges(capture.signature)),
        *(Assumption(Topic.DOMAIN, text) for text in _about_pins(capture.signature)),
        *(Assumption(Topic.REFERENCE, text) for text in capture.signature.guesses),
        *(Assumption(Topic.UNREAD, text) for text in about_unrelated_backwards(capture)),
        *(Assumption(Topic.CALLER, text) for text in _about_the_caller(capture)),
        *(Assumption(Topic.SURROUNDINGS, text) for text in _about_exceptions(*capture.traces)),
        *unfollowed(capture.code, capture.programs[1].mesh is not None),
        *assumptions_about(capture.compilation),
        *never_ran(capture.code, capture.traces[1]),
    ]
    for trace in capture.traces:
        found += trace.assumptions
    return list(dict.fromkeys(found))


def assumptions_in(attempt: Attempt) -> list[Assumption]:
    if attempt.support:
        zeros = about_zeros(attempt.reference, attempt.production)
        return [*zeros, *assumptions_in(attempt.support.proofs[0]), *attempt.support.assumptions]
    found = [Assumption(Topic.CONSTANT, text) for text in _about_constants(attempt)]
    found += about_zeros(attempt.reference, attempt.production)
    found += [NO_OVERFLOW] * attempt.production.ignored_overflow
    return found + (attempt.proof.assumptions if attempt.proof else [])


def _about_references(reference: Trace, production: Trace) -> Iterator[str]:
    for entry in (*reference.references, *production.references):
        yield f"{entry.name} computes what its reference at {entry.frame} does"
    for node in computing_conversions(production.graph.nodes):
        yield f"the conversion at {node.site.frame} is right: it does more than move elements"


def _about_opaque_ops(reference: Trace, production: Trace) -> Iterator[str]:
    for node in (*reference.graph.nodes, *production.graph.nodes):
        if isinstance(node.op, Opaque):
            yield f"{node.name} is pure: equal arguments give equal results"
            if node.op.written:
                yield f"{node.name} fills any empty buffer that it is given"
        if node.name in ("copysign", "atan2", "signbit"):
            yield f"{node.name} is not given a zero whose sign matters"
        if node.op is torch.ops.aten.view.dtype and node.varies and node.inputs[0].meta.dtype.is_floating_point:
            yield f"the bits that {node.site.frame} reads are not those of a zero whose sign matters"


def _about_ranges(signature: Signature) -> Iterator[str]:
    for variable in signature.variables:
        if variable.bounds != (None, None):
            low, high = variable.bounds
            yield f"{variable.name} lies in [{'-inf' if low is None else low}, {'inf' if high is None else high}]"


def _about_pins(signature: Signature) -> Iterator[str]:
    for variable in signature.variables:
        if isinstance(variable, Pinned):
            kept = "one value that is drawn as its example is" if variable.is_redrawn else "its example's value"
            numbers = f", {variable.value().tolist()}" if _is_worth_listing(variable.meta) else ""
            yield f"{variable.name} is pinned: it keeps {kept}{numbers}"


def _is_worth_listing(meta: Meta) -> bool:
    return meta.numel <= _MAX_LISTED and meta.dtype in _INDEX_TYPES


def about_unrelated_backwards(capture: Capture) -> Iterator[str]:
    for instance in capture.instances:
        if (role := instance.program.role) in capture.signature.unrelated_backwards:
            frame = definition_of(instance.target.backward)
            method = f"the {role}'s method `backward`{f', at {frame},' if frame else ''}"
            yield f"{method} is not its backward pass, since `forward` does not return (outputs, saved)"


def _about_the_caller(capture: Capture) -> Iterator[str]:
    assert capture.traces is not None
    reference, production = capture.traces
    donated = [name for name in sorted(production.changed) if matches_any(name, capture.programs[1].hooks.donated)]
    for name in donated:
        yield f"production may overwrite {name}"
    for first, second in sorted(production.aliases - reference.aliases):
        if first not in reference.outcome.given or first not in donated:
            yield f"nobody minds that {first} and {second} share memory in production"
    for name in production.outcome.unexpected_gradients:
        yield f"nobody minds that {name} requires grad in production only"
    for need, site in production.needs.items():
        if need not in reference.needs:
            yield f"{need} at {site.frame}"
    by_example: dict[Node | None, str] = {}
    for variable in capture.signature.variables:
        if (first := by_example.setdefault(variable.example, variable.name)) != variable.name:
            yield f"{first} and {variable.name} are two tensors, although their examples are one"


def _about_exceptions(reference: Trace, production: Trace) -> Iterator[str]:
    for node in (*reference.graph.requirements, *production.graph.requirements):
        if any(is_guarded(frame) for frame in node.site.stack if not is_installed(frame.file)):
            yield f"the op at {node.site.frame} never raises: the `except` around it was not followed"
    if production.history.mesh is not None:
        return
    needed = set(production.graph.nodes)
    for node in production.history.nodes:
        if node not in needed and node.varies and node.site.stack and not node.site.derived and _may_raise(node):
            yield f"{node.name} at {node.site.frame}, whose result nothing uses, never raises"


def _may_raise(node: Node) -> bool:
    """Whether it is an op that could find fault with its data: a library's, or one that takes indices or counts."""
    if not isinstance(node.op, private.Op):
        return isinstance(node.op, Opaque)
    has_integers = any(operand.varies and operand.meta.dtype in _INDEX_TYPES for operand in node.inputs[1:])
    return has_integers and torch.Tag.pointwise not in node.op.tags and not only_rearranges(node)


def _about_constants(attempt: Attempt) -> Iterator[str]:
    for first, second in attempt.constants.identified:
        yield f"{first!r} and {second!r} are the same constant"
    for table in attempt.constants.identified_tables:
        yield f"two tables of {table.value.numel()} numbers that differ only in their last bits are the same"


def computing_conversions(nodes: list[Node]) -> list[Node]:
    converting = (node for node in nodes if node.site.phase == "convert" and node.site.stack and not node.site.derived)
    return [node for node in converting if node.varies and not only_rearranges(node)]
