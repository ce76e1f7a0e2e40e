"""The ways in which a production file could excuse itself from the check, and refusing them."""

from __future__ import annotations

import ast
import linecache
from collections.abc import Iterator
from pathlib import Path

from structeq.diagnose.numerics.places import WAIVER
from structeq.errors import Rejected
from structeq.ir.graph import Node
from structeq.ir.moves import only_rearranges
from structeq.pipeline.capturing import Capture
from structeq.pipeline.surroundings import never_ran
from structeq.pipeline.trust import computing_conversions
from structeq.programs.loading import FilePair
from structeq.runtime.source import Frame, Site, is_installed

_DECLARATIONS = {
    "DONATED": "leave the inputs as they are",
    "PLACEMENTS": "return whole tensors",
    "PINNED": "leave it to the reference's file, or to --pin",
}
_OWN_CODE = "write the whole computation in the file itself"


def check_source(pair: FilePair) -> None:
    """What can be seen before production's file runs."""
    if "production" not in pair.scripts:
        raise Rejected("an untrusted production must be a Python file", fix="give its source")
    script, reference = pair.scripts["production"], pair.paths["reference"]
    if script.path.samefile(reference):
        raise Rejected("production is the reference's own file", fix=_OWN_CODE)
    _check_waivers(script.path)
    for node in ast.walk(script.tree):
        where = Frame(str(script.path), getattr(node, "lineno", 1), "").excerpt
        for module in _modules_imported_by(node):
            if module.split(".")[-1] == reference.stem:
                raise Rejected("production imports the reference", where=where(), fix=_OWN_CODE)
            if module.split(".")[0] == "structeq" and not _imports_hints_alone(node):
                fix = (
                    "leave reference_for to the reference's file, or to one that --with names. "
                    "For hints, write `from structeq import cut_point, invariant, lemma`"
                )
                raise Rejected("production imports structeq, and may register nothing", where=where(), fix=fix)
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id in _DECLARATIONS:
            raise Rejected(f"production declares {node.id}", where=where(), fix=_DECLARATIONS[node.id])


def _modules_imported_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return [node.module] if node.module else [alias.name for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def _imports_hints_alone(node: ast.AST) -> bool:
    is_from_the_package = isinstance(node, ast.ImportFrom) and node.module == "structeq"
    return is_from_the_package and all(
        alias.name in ("cut_point", "invariant", "lemma") for alias in getattr(node, "names", ())
    )


def _check_waivers(file: Path) -> None:
    for number, line in enumerate(linecache.getlines(str(file)), start=1):
        if WAIVER.search(line):
            where = Frame(str(file), number, "").excerpt()
            raise Rejected("production waives a numerics entry", where=where, fix="be as precise as the reference")


def check_capture(pair: FilePair, capture: Capture) -> None:
    """What production did, however its source spells it."""
    program = capture.programs[1]
    if program.hooks.donated:
        raise Rejected("production declares DONATED", fix=_DECLARATIONS["DONATED"])
    if program.mesh is not None and program.mesh.declared:
        raise Rejected("production declares PLACEMENTS", fix=_DECLARATIONS["PLACEMENTS"])
    if capture.traces is None:
        return
    for entry in (entry for trace in capture.traces for entry in trace.references):
        if not pair.vouches_for(entry):
            fix = "leave reference_for to the reference's file, or to one that --with names"
            raise Rejected(f"production registers a reference for {entry.name}", where=entry.frame.excerpt(), fix=fix)
    for assumption in never_ran(capture.code, capture.traces[1]):
        raise Rejected(f"{assumption.text}, so a proof would say nothing about it", fix="call it, or delete it")
    for variant in capture.traces[1].every_call:
        for call in (call for outer in variant.graph.hints.calls for call in outer.with_inner_calls()):
            if call.lemma.is_assumed:
                fix = "leave out `assumed=True`, so that it is proved"
                raise Rejected(f"production assumes a lemma for {call.name}", where=call.frame.excerpt(), fix=fix)
        for file in dict.fromkeys(frame.file for node in variant.graph.nodes for frame in node.site.stack):
            if file != str(pair.paths["reference"]) and not is_installed(file):
                _check_waivers(Path(file))
        for cause, site, fix in _excuses_in(variant.graph.nodes, str(pair.paths["reference"])):
            raise Rejected(cause, where=site.frame.excerpt() if site.frame else None, fix=fix)
    nodes = capture.traces[1].graph.nodes
    has_own_backward = any(
        n.site.phase == "backward" and n.site.stack and (n.site.fused or not n.site.derived) for n in nodes
    )
    needs_backward = any(gradient is not None for gradient in capture.traces[0].outcome.gradients.values())
    if capture.instances[1].form == "autograd" and needs_backward and not has_own_backward:
        raise Rejected("production has no explicit backward", fix="define `backward(saved, *grad_outputs)`")


def _excuses_in(nodes: list[Node], reference: str) -> Iterator[tuple[str, Site, str]]:
    for node in computing_conversions(nodes):
        yield "a conversion does more than move elements", node.site, "compute it in forward and backward"
    for node in nodes:
        site = node.site
        if site.phase != "setup" and any(frame.file == reference for frame in site.stack):
            outside = tuple(frame for frame in site.stack if frame.file != reference and not is_installed(frame.file))
            yield "production runs the reference's code", site._replace(stack=outside or site.stack), _OWN_CODE
        is_autograds = site.derived and site.phase == "backward" and site.stack and not site.fused
        if is_autograds and not only_rearranges(node) and node.name not in ("add", "_to_copy"):
            yield "autograd differentiates this line, and the backward must be explicit", site, "write its backward out"
