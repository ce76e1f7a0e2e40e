"""What a verdict takes on trust."""

from __future__ import annotations

import operator

from structeq.core.graph import Node, Opaque, op_names
from structeq.core.patterns import matches_any
from structeq.core.source import is_installed
from structeq.core.statements import is_guarded
from structeq.pipeline.capture import Capture
from structeq.pipeline.proving import Attempt

_MOVES = op_names("""
    cat stack clone copy flip roll repeat zeros new_zeros zeros_like constant_pad_nd slice_backward select_backward
    as_strided_scatter empty_strided empty index index_select _unsafe_view
""")


def assumptions_of(capture: Capture, attempts: list[Attempt]) -> list[str]:
    assert capture.traces is not None
    reference, production = capture.traces
    nodes = [node for trace in capture.traces for node in trace.graph.nodes]
    found = [
        f"{entry.name} computes what its reference at {entry.frame} does"
        for entry in dict.fromkeys([*reference.references, *production.references])
    ]
    opaque = {node.name: node.op for node in nodes if isinstance(node.op, Opaque)}
    found += [f"{name} is pure: equal arguments give equal results" for name in opaque]
    found += [f"{name} fills any empty buffer that it is given" for name, op in opaque.items() if op.written]
    readers = dict.fromkeys(node.name for node in nodes if node.name in ("copysign", "atan2", "signbit"))
    found += [f"{name} is not given a zero whose sign matters" for name in readers]
    found += [
        f"the conversion at {node.site.frame} is right: it does more than move elements"
        for node in computing_conversions(production.graph.nodes)
    ]
    for variable in capture.signature.variables:
        if variable.bounds != (None, None):
            low, high = variable.bounds
            found.append(
                f"{variable.name} lies in [{'-inf' if low is None else low}, {'inf' if high is None else high}]"
            )
    donated = capture.instances[1].program.hooks.donated
    found += [f"production may overwrite {name}" for name in sorted(production.changed) if matches_any(name, donated)]
    found += [
        f"nobody minds that {first} and {second} share memory in production"
        for first, second in sorted(production.aliases - reference.aliases)
        if first not in reference.outcome.given or first not in production.changed or not matches_any(first, donated)
    ]
    found += [
        f"nobody minds that {name} requires grad in production only" for name in production.outcome.unexpected_gradients
    ]
    by_example: dict[Node | None, str] = {}
    for variable in capture.signature.variables:
        if (first := by_example.setdefault(variable.example, variable.name)) != variable.name:
            found.append(f"{first} and {variable.name} are two tensors, although their examples are one")
    found += [
        f"the op at {node.site.frame} never raises: the `except` around it was not followed"
        for trace in capture.traces
        for node in trace.graph.requirements
        if any(is_guarded(frame) for frame in node.site.stack if not is_installed(frame.file))
    ]
    for attempt in attempts:
        found += [f"{first!r} and {second!r} are the same constant" for first, second in attempt.constants.identified]
        found += [
            f"two tables of {table.value.numel()} numbers that differ only in their last bits are the same"
            for table in attempt.constants.identified_tables
        ]
        found += attempt.proof.assumptions if attempt.proof else []
    return list(dict.fromkeys([*found, *reference.assumptions, *production.assumptions]))


def only_moves(node: Node) -> bool:
    """Whether the node just puts its operands' elements in other places, which do not depend on data."""
    op = node.inputs[0].op if node.op is operator.getitem else node.op
    is_lookup = node.name in ("index", "index_select") and any(index.varies for index in node.inputs[1:])
    return bool(getattr(op, "is_view", False)) or (node.name in _MOVES and not is_lookup)


def computing_conversions(nodes: list[Node]) -> list[Node]:
    converting = (node for node in nodes if node.site.phase == "convert" and node.site.stack and not node.site.derived)
    return [node for node in converting if node.varies and not only_moves(node)]
