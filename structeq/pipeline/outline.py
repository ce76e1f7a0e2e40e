"""What one capture shows of how the programs depend on their sizes."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping

from structeq.ir.findings import Outline
from structeq.ir.graph import digest_of
from structeq.pipeline.capturing import Capture
from structeq.runtime.source import Frame, is_own
from structeq.runtime.statements import Statement, statements_in

_LEAST_LANDMARK = 4  # smaller sizes are tried in any case
_ABOUT_SIZES = frozenset({".shape", ".size", ".numel", "len"})
_MAX_MENTIONED = 3


def outline_of(capture: Capture) -> Outline:
    """Block sizes come first, then the numbers that the code names or compares with, and then the other axes."""
    assert capture.traces is not None
    frames = _lines_run(capture)
    functions = [function for instance in capture.instances for function in capture.tracer.code_of(instance).own]
    named = [function.namespace.get(name) for function in functions for name in function.code.co_names]
    written = [constant for function in functions for constant in function.code.co_consts]
    blocks = [size for trace in capture.traces for size in trace.kernels.block_sizes]
    axes = [size for variable in capture.signature.variables for size in variable.meta.shape]
    numbers = (number for number in (*blocks, *written, *named, *axes) if type(number) is int)
    landmarks = tuple(dict.fromkeys(number for number in numbers if number >= _LEAST_LANDMARK))
    return Outline(digest_of(sorted(frames)), landmarks)


def _lines_run(capture: Capture) -> set[Frame]:
    """Outside kernels, whose lines all run at any size."""
    assert capture.traces is not None
    sites = (node.site for trace in capture.traces for node in trace.history.nodes)
    return {
        frame for stack in {site.stack[site.in_kernel :] for site in sites} for frame in stack if is_own(frame.file)
    }


def unexercised(capture: Capture, constants: Mapping[str, int], of_inputs: list[str]) -> list[str]:
    """A hint, if these sizes leave some of production's code untried. `of_inputs` are the constants to vary first."""
    assert capture.traces is not None
    kernels = capture.traces[1].kernels
    idle = [
        f"the {what} at {frame}"
        for (frame, what), was_used in kernels.exercised.items()
        if not was_used and is_own(frame.file)
    ]
    idle += [f"the other side of the branch on a size at {frame}" for frame in _branches_on_sizes(capture, constants)]
    axes = {
        size for variable in capture.signature.variables if variable.kind == "input" for size in variable.meta.shape
    }
    names = [name for name, size in constants.items() if size in axes and "." not in name]
    names = [name for name in names if name in of_inputs] or names
    if not idle or not names:
        return []
    flags = " ".join(f"--vary {name}=1..{max(4 * constants[name], 4096)}" for name in names[:_MAX_MENTIONED])
    return [f"these sizes do not exercise {', or '.join(idle[:_MAX_MENTIONED])}. To try others:\n {flags}"]


def _branches_on_sizes(capture: Capture, constants: Mapping[str, int]) -> Iterator[Frame]:
    frames = _lines_run(capture)
    running = {(frame.file, frame.function) for frame in frames}
    for file in sorted({function.file for function in capture.code.own} & {file for file, _ in running}):
        sizes = {*_ABOUT_SIZES, *constants}
        for statement in (own for own in statements_in(file) if (file, own.frame.function) in running):
            if sizes.isdisjoint(statement.names()):
                continue
            if isinstance(statement.tree, ast.Assign) and not _makes_a_node(statement, frames):
                sizes.update(statement.names(ast.Store))
            elif isinstance(statement.tree, ast.If) and not isinstance(statement.tree.body[0], ast.Raise):
                yield statement.frame
            if any(_mentions(part.test, sizes) for part in statement.parts if isinstance(part, ast.IfExp)):
                yield statement.frame


def _mentions(expression: ast.expr, names: set[str]) -> bool:
    parts = (part for part in ast.walk(expression) if isinstance(part, ast.Name | ast.Attribute))
    return any((part.id if isinstance(part, ast.Name) else f".{part.attr}") in names for part in parts)


def _makes_a_node(statement: Statement, frames: set[Frame]) -> bool:
    return any(map(statement.covers, frames))
