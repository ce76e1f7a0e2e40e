"""Where the programs are not proved equal, and the way in which they were paired may be the reason."""

from __future__ import annotations

from collections.abc import Iterator

from structeq.ir.graph import Draw, ancestors
from structeq.pipeline.capturing import Capture
from structeq.pipeline.trust import about_unrelated_backwards
from structeq.programs.pins import Pinned
from structeq.report.result import Verdict


def pairing_hints(capture: Capture) -> dict[Verdict, list[str]]:
    """The report of a difference lists no assumptions, so these are among its hints."""
    stale = list(_stale_copies(capture))
    guesses = [f"{guess}. If that is wrong, define convert_state_dict" for guess in capture.signature.guesses]
    for name in capture.signature.moved_namesakes[:1]:
        fix = "rename it, or define convert_state_dict"
        guesses.append(f"{name} pairs by name, although production's constructor moves its elements: {fix}")
    return {"unknown": stale, "different": [*stale, *guesses, *about_unrelated_backwards(capture)]}


def _stale_copies(capture: Capture) -> Iterator[str]:
    assert capture.traces is not None
    reference, production = (
        {node.op.after for node in trace.graph.nodes if isinstance(node.op, Draw) and not node.varies}
        for trace in capture.traces
    )
    if not (fixed := production - reference):
        return
    for variable in capture.signature.variables:
        recipe = ancestors([variable.example]) if variable.example and not isinstance(variable, Pinned) else []
        if any(isinstance(node.op, Draw) and node.op.after in fixed for node in recipe):
            yield (
                f"production reads a tensor that its constructor made from the initial value of {variable.name}, and "
                f"that goes stale when weights are loaded or trained. To compare at that value: --pin {variable.name}"
            )
            return
