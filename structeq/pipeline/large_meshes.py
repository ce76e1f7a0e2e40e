"""Choosing the axes of a large mesh along which one trace stands for all ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

from structeq.errors import CaptureError, LoadError, ProgramError
from structeq.frontends.tracer import Tracer
from structeq.ir.graph import Graph
from structeq.ir.mesh import MAX_REPLAYED_RANKS
from structeq.ir.numbering import Numbering
from structeq.programs.program import Program
from structeq.programs.signature import Signature

MAX_TRACED_RANKS = 1024


def with_ranks_alike(program: Program, apart: Collection[str]) -> Program:
    """Along every long axis but those that are known to set them `apart`."""
    mesh = program.mesh
    if mesh is None or mesh.size <= MAX_REPLAYED_RANKS:
        return program
    mesh = dataclasses.replace(
        mesh, alike=tuple(name for name, size in mesh.axes.items() if size > 2 and name not in apart)
    )
    if len(mesh.traced) > MAX_TRACED_RANKS:
        axes = " and ".join(name for name in mesh.axes if name not in mesh.alike)
        raise LoadError(
            f"the ranks along {axes} differ, as when they ask for their places, so {len(mesh.traced):,} would have to "
            f"be traced, and the limit is {MAX_TRACED_RANKS:,}",
            fix="check a smaller mesh, with --set",
        )
    return dataclasses.replace(program, mesh=mesh)


def check_the_last_ranks(tracer: Tracer, program: Program, signature: Signature, first: Graph) -> None:
    """They must do what the first do. That shows a way of asking for a place that nothing notices."""
    if program.mesh is None or not program.mesh.alike or program.mesh.axes_asked_for():
        return
    last = dataclasses.replace(program, mesh=dataclasses.replace(program.mesh, traces_the_last=True))
    try:
        graph, numbering = tracer.trace(tracer.build(last), signature).graph, Numbering()
        is_alike = numbering.does_the_same(graph, first) and numbering.does_the_same(first, graph)
    except (CaptureError, ProgramError):
        is_alike = False
    if not is_alike:
        program.mesh.questions.add(None)
