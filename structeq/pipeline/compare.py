"""One comparison, from two programs to a result."""

from __future__ import annotations

from structeq.core.findings import Case, Divergence, Obstacle, Picture, Status
from structeq.core.graph import GENERATOR, Graph, Node, Opaque
from structeq.core.options import Options
from structeq.core.settings import preserved_settings
from structeq.errors import CaptureError, ProgramError, StructeqError
from structeq.match import Matching, match
from structeq.normalise import Constants, NormalGraph, normalise
from structeq.pipeline.assumptions import assumptions_of
from structeq.pipeline.capture import Capture, Pair, capture_pair
from structeq.pipeline.interface import interface_differences, opaque_outputs
from structeq.refute import Search, SearchResult
from structeq.report.result import Result
from structeq.tracing.recorder import registration_stub


def compare_pair(pair: Pair, options: Options) -> Result:
    with preserved_settings(), pair.opened():
        capture = capture_pair(pair, options)
        reference, production = capture.programs
        result = Result(reference=reference.name, production=production.name, variables=capture.signature.variables)
        result.input_files = pair.files
        search = Search(reference, production, capture.signature, options.ignore_kinks)
        if capture.traces is None:
            _compare_by_running(capture, search, result)
            return result
        a, b = capture.traces
        result.divergences = interface_differences((a.outcome, b.outcome), capture.instances, (a.graph, b.graph))
        if result.divergences:
            result.verdict = "different"
            return result
        constants = Constants()
        cases = [Case(a.graph, b.graph)]
        for case, usual in capture.variants():
            if case.reference is not usual.reference or not match(normalise(usual.production, constants), normalise(case.production, constants)).is_complete:
                cases.append(case)
        result.verdict, result.level = "equivalent", "structural"
        for case in cases:
            n1, n2 = normalise(case.reference, constants), normalise(case.production, constants)
            m = match(n1, n2)
            if not m.is_complete:
                from structeq.prove import prove
                proof = prove(n1, n2, m, options.ignore_kinks)
                if not proof.open:
                    result.level = "algebraic"
                    continue
                result.obstacles = [Obstacle(f"{o.cause} {o.results[:3]} {[(n, n.origins and str(n.origins[0].site.frame)[-12:]) for n in (o.reference, o.production) if n]}") for o in proof.open]
                import os
                if os.environ.get("NOSEARCH"):
                    result.verdict, result.level = "unknown", None
                    break
                result.verdict, result.level = "unknown", None
                found = search.in_graphs(case)
                if found.counterexample:
                    result.verdict = "different"
                    result.counterexample = found.counterexample
                    break
        result.assumptions = assumptions_of(capture, constants)
        return result


def _compare_by_running(capture: Capture, search: Search, result: Result) -> None:
    search.run_examples()
    found = search.in_programs()
    if found.counterexample:
        result.verdict = "different"
    result.obstacles.append(Obstacle(str(capture.failure)))
