"""Looking for an edit of one line of production's file after which the programs are proved equivalent.

Each edit is made in memory, traced, and evaluated on a few inputs. One that agrees on them is compared in full.
"""

from __future__ import annotations

import dataclasses
import difflib
import functools
import linecache
import tokenize
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

from structeq.diagnose.fixes import Edit, likeliest_edits
from structeq.diagnose.refute.screening import Screen
from structeq.gpu.cuda import Gpu
from structeq.ir.evaluate import elements_in
from structeq.ir.findings import Counterexample, Divergence, Fix
from structeq.ir.graph import Graph, next_serial
from structeq.options import Options
from structeq.pipeline.capturing import Capturer, on_a_gpu, on_the_cpu
from structeq.pipeline.cases import first_case
from structeq.pipeline.interface import another_interface
from structeq.programs.loading import FilePair
from structeq.report.result import Result
from structeq.runtime.progress import report
from structeq.runtime.source import Frame, Phase, Site, short_path
from structeq.runtime.statements import statement_at
from structeq.streams import silenced

_WORK = 40_000  # in traced nodes, for the whole search
_LOADING, _COMPILING = 130, 150  # the work of importing the file on one rank, and of reading one kernel
_ELEMENTS_PER_NODE = 1 << 14
_MAX_COMPARISONS = 4
_LIKELY = 4.0  # the cost of an edit


def look_for_a_fix(pair: FilePair, result: Result, options: Options, compare: Callable[[str], Result]) -> None:
    """Add it to the result, whose cause becomes the edited line. `compare` takes production's new text."""
    path, reference = pair.paths["production"], pair.paths["reference"]
    is_compiled = result.compiled and result.compiled.graphs
    if result.verdict != "different" or not options.fixes or is_compiled or path == reference or path.suffix != ".py":
        return
    report("they differ: looking for a fix")
    graph = result.picture.production if result.picture else None
    edits = likeliest_edits(str(path), str(reference), result.divergences, graph)
    search, agreeing = _Search(pair, options, iter(edits), result.counterexample), None
    on_its_device = functools.partial(on_a_gpu, model=options.gpu) if result.is_on_a_gpu else on_the_cpu
    with warnings.catch_warnings(action="ignore"), silenced():
        for _ in range(_MAX_COMPARISONS):
            if (edit := on_its_device(pair, search.next_that_agrees)) is None:
                break
            try:
                outcome = compare(edit.applied_to(search.lines))
            except Exception:  # the verdict stands, whatever an edited program does
                continue
            if outcome.verdict == "equivalent":
                agreeing, result.fix = edit, _as_a_fix(path, edit, outcome)
                break
            search.learn(outcome.counterexample)
            if outcome.verdict == "unknown" and result.counterexample and search.screens_by_it:
                agreeing = edit
                break
    if agreeing and not _is_a_workaround(agreeing, result.divergences[0]):
        cause = _as_a_cause(str(path), agreeing, result.divergences, graph)
        if result.counterexample is None:  # a race, say, which the diff does not explain
            cause.problem = result.divergences[0].problem
        result.divergences = [cause]


def _is_a_workaround(edit: Edit, cause: Divergence) -> bool:
    """An unlikely edit of another line than one whose repair works too."""
    blamed = statement_at(cause.production.frame) if cause.production else None
    is_elsewhere = blamed is not None and not blamed.frame.line <= edit.line <= blamed.last_line
    return is_elsewhere and cause.is_checked and edit.cost > _LIKELY


class _Search:
    def __init__(self, pair: FilePair, options: Options, edits: Iterator[Edit], found: Counterexample | None) -> None:
        self._pair, self._options, self._edits, self._work = pair, options, edits, 0
        self.lines = linecache.getlines(str(pair.paths["production"]))
        self._counterexamples: list[Counterexample] = []
        self.learn(found)
        self.screens_by_it = bool(self._counterexamples)

    def learn(self, found: Counterexample | None) -> None:
        if found is not None and not found.way.description:
            self._counterexamples.append(found)

    def next_that_agrees(self, gpu: Gpu | None) -> Edit | None:
        capturer, screen = Capturer(self._pair, self._options), Screen(self._counterexamples)
        while self._work < _WORK and (edit := next(self._edits, None)):
            report("they differ: looking for a fix", self._work / _WORK)
            before = next_serial()
            try:
                with self._pair.edited(edit.applied_to(self.lines)):
                    if self._agrees(capturer, screen):
                        return edit
            except Exception:  # most edits break the program, in any way at all
                continue
            finally:
                self._work += _LOADING + next_serial() - before
        return None

    def _agrees(self, capturer: Capturer, screen: Screen) -> bool:
        capture = capturer.capture(in_all_ways=False)
        mesh = capture.programs[1].mesh
        self._work += _COMPILING * capture.tracer.saw_kernels + _LOADING * (len(mesh.traced) - 1 if mesh else 0)
        if capture.traces is None or another_interface(capture):
            return False
        case = first_case(capture)
        self._work += elements_in(case.production.nodes) // _ELEMENTS_PER_NODE
        return screen.passes(case)


def _as_a_fix(path: Path, edit: Edit, outcome: Result) -> Fix:
    """The diff has the file's own line endings, so that it applies."""
    with tokenize.open(path) as file:
        file.reconfigure(newline="")  # type: ignore[attr-defined]
        lines = file.readlines()
    old, name = lines[edit.line - 1], short_path(str(path))
    new = edit.text.replace("\n", old[len(old.rstrip("\r\n")) :])
    edited = [*lines[: edit.line - 1], *new.splitlines(keepends=True), *lines[edit.line :]]
    rows = difflib.unified_diff(lines, edited, name, name, n=1)
    diff = "".join(row if row.endswith("\n") else f"{row}\n\\ No newline at end of file\n" for row in rows)
    assert outcome.level is not None
    return Fix(name, edit.line, diff, outcome.level)


def _as_a_cause(file: str, edit: Edit, causes: list[Divergence], graph: Graph | None) -> Divergence:
    statement = statement_at(Frame(file, edit.line, ""))
    assert statement is not None
    frame = statement.frame._replace(line=edit.line)
    outputs = list(dict.fromkeys(name for cause in causes for name in cause.outputs))
    for cause in causes:
        if (site := cause.production) and statement.covers(site.frame):
            if site.frame and site.frame.line != edit.line:
                site = site._replace(stack=(frame, *site.stack[site.stack.index(site.frame) + 1 :]), expression=None)
            problem = cause.problem if cause.is_checked else edit.problem
            return dataclasses.replace(cause, outputs=outputs, production=site, problem=problem, is_checked=True)
    own = (node for node in (graph.nodes if graph else ()) if any(map(statement.covers, node.site.stack)))
    node = min(own, key=lambda node: node.site.derived, default=None)
    phase: Phase = "backward" if "backward" in frame.function else "forward" if statement.scope else "setup"
    phase = node.site.phase if node else phase
    site, nodes = Site((frame,), node.site.module if node else "", phase), (None, node or causes[0].nodes[1])
    return Divergence(outputs, None, site, edit.problem, nodes=nodes, is_checked=True, cleared=causes[0].cleared)
