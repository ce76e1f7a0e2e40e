"""Saying which hint to write, and where, for two values that were not shown equal."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from structeq.diagnose.refute.footprint import can_evaluate
from structeq.diagnose.refute.samples import RANDOM, Examples, Sample
from structeq.ir.evaluate import evaluate
from structeq.ir.findings import Case, Status
from structeq.ir.graph import Meta, Node, ancestors
from structeq.ir.hints import CutPoint
from structeq.ir.moves import only_moves
from structeq.ir.precision import Float64
from structeq.ir.printing import name_of
from structeq.runtime.source import Frame, short_path

_MAX_ELEMENTS = 1 << 23  # in both graphs, whose values are all kept
_MAX_NODES = 1000  # of each program, the earliest
_MAX_FUNCTIONS = 2  # whose lines are named
_TOLERANCE = 1e-7

Pair = tuple[Node, Node]  # the reference's node, and production's


class Suggestions:
    def __init__(self, case: Case, status: dict[Node, Status]) -> None:
        self._case, self._status = case, status

    def first_that_agree(self, ends: Pair) -> Pair:
        """The earliest two open values beneath these that agree on a sample, or else these."""
        values = _sample_values(self._case)
        theirs, own = ([node for node in self._open_beneath(end) if node in values][:_MAX_NODES] for end in ends)
        sizes = {node: float(values[node].nan_to_num(0, 0, 0).abs().sum()) for node in (*theirs, *own)}
        for actual, expected in itertools.product(own, theirs):
            is_candidate = sizes[actual] > 0 and math.isclose(sizes[actual], sizes[expected], rel_tol=_TOLERANCE)
            agree = is_candidate and _agree(values[expected], values[actual])
            if agree and _ends_a_line(expected, ends[0]) and _ends_a_line(actual, ends[1]):
                return expected, actual
        return ends

    def cut_point(self, pair: Pair, marks: Sequence[CutPoint]) -> str | None:
        """For two values that have names, and that are not marked already."""
        names, marked = [name_of(node) for node in pair], {cut.tensor.node.site for cut in marks}
        if not all(names) or any(node.site.in_kernel or node.site in marked for node in pair):
            return None
        label = names[0]
        lines = (f'`structeq.cut_point({name}, "{label}")` after {node.site.frame}' for name, node in zip(names, pair))
        return f"two earlier values agree on a sample. To have them proved equal first, write {' and '.join(lines)}"

    def lemma(self, expected: Node | None, actual: Node, needs_trust: bool) -> str | None:
        theirs, own = (_lines_of(self._open_beneath(node)) if node else "" for node in (expected, actual))
        if not own:
            return None
        decorator = f"structeq.lemma(readable{', assumed=True' if needs_trust else ''})"
        readable = f"Copy {theirs} into a function `readable`" if theirs else "Write what it comes to as `readable`"
        sites = (node.site for node, state in self._status.items() if state == "open")
        if any(site.phase == "backward" and site.stack and not site.derived for site in sites):
            marked = (
                f"and if {own} is in an autograd.Function `Op`, call `{decorator}(Op.apply)` for `Op.apply`. If not,"
            )
            marked += f" move it into a function with the same arguments under `@{decorator}`"
        else:
            marked = f"and move {own} into a function with the same arguments under `@{decorator}`"
        otherwise = "" if needs_trust else ". If that is not proved either, `assumed=True` takes it on trust"
        return f"state this step as a lemma. {readable}, {marked}{otherwise}"

    def _open_beneath(self, end: Node) -> list[Node]:
        def is_settled(node: Node) -> bool:
            return self._status.get(node, "open") != "open"

        nodes = (node for node in ancestors([end], is_settled) if node.varies and isinstance(node.meta, Meta))
        return [node for node in nodes if not is_settled(node) and not only_moves(node) and not node.site.fused]


def _agree(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    scale = float(expected.nan_to_num(0, 0, 0).abs().max())
    return expected.shape == actual.shape and torch.allclose(actual, expected, _TOLERANCE, _TOLERANCE * scale)


def _ends_a_line(node: Node, end: Node) -> bool:
    """Whether no later op of its line reads it, so that the line's variable holds it."""
    readers = (later for later in ancestors([end], lambda other: other.serial <= node.serial) if node in later.inputs)
    return not node.site.derived and all(other.site.stack != node.site.stack or only_moves(other) for other in readers)


def _sample_values(case: Case) -> dict[Node, torch.Tensor]:
    """Of the nodes that hold floats, as far as the graphs can be evaluated."""
    values: dict[Node, Any] = {}
    if can_evaluate(case.reference, case.production, limit=_MAX_ELEMENTS):
        roots = [*case.reference.results.values(), *case.production.results.values()]
        with contextlib.suppress(Exception), Float64():  # a library's op may raise anything in float64
            evaluate(roots, Sample(RANDOM, 0, Examples()), keep=values)
    return {node: value for node, value in values.items() if getattr(value, "dtype", None) == torch.float64}


def _lines_of(nodes: Sequence[Node]) -> str:
    frames: list[Frame] = [frame for node in nodes if (frame := node.site.frame)]
    spans = []
    for file, function in list(dict.fromkeys((frame.file, frame.function) for frame in reversed(frames)))[
        :_MAX_FUNCTIONS
    ]:
        lines = [frame.line for frame in frames if (frame.file, frame.function) == (file, function)]
        spans.append(f"{short_path(file)}:{min(lines)}" + (f"-{max(lines)}" if max(lines) > min(lines) else ""))
    return " and ".join(reversed(spans))
