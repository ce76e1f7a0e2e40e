"""structeq against the usual checks, on the cases: `python -m benchmarks.evidence [GROUP | GROUP/CASE]...`

The usual checks get what a person's test has: the example inputs, the initial weights and default tolerances.
"""

import argparse
import collections
import multiprocessing
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from torch.fx.passes.utils.common import compare_graphs

from benchmarks.pairs import Pair, pairs_in
from benchmarks.verdicts import compare, marks
from structeq.commands.run.examples import RealExamples
from structeq.ir.graph import GENERATOR, Variable
from structeq.options import Options
from structeq.pipeline.capturing import Capture, capture_pair, on_a_suitable_device
from structeq.programs.eager import Run, Runner
from structeq.programs.loading import FilePair
from structeq.tracing import to_graph_module


def close(capture: Capture, in_float64: bool) -> bool:
    examples = RealExamples()
    reference, production = (Runner(program, capture.signature, in_float64) for program in capture.programs)
    expected, actual = (runner.run([examples.__getitem__], 0) for runner in (reference, production))
    production.add_finals(expected, actual)
    for name, wanted in expected.results.items():
        if name != GENERATOR:
            found = actual.results[name]
            torch.testing.assert_close(found.to(wanted.dtype) if name.endswith(".grad") else found, wanted)
    return True


def gradcheck(capture: Capture) -> bool:
    """Production's backward against differences of its own forward, in float64 and in fast mode."""
    signature, examples = capture.signature, RealExamples()
    runner = Runner(capture.programs[1], signature, in_float64=True)

    def run(values: dict[Variable, torch.Tensor]) -> Run:
        return runner.run([lambda variable: values[variable] if variable in values else examples[variable]], 0)

    names = {variable: name for name, variable in signature.named_variables.items() if variable.requires_grad}
    if not run({}).results or not names or not signature.cotangents:
        return True  # it has nothing to check

    class Production(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *leaves):
            ctx.values = dict(zip(names, (leaf.detach() for leaf in leaves)))
            with torch.enable_grad():
                results = run(ctx.values).results
            return tuple(results[name].detach().double() for name in signature.cotangents)

        @staticmethod
        def backward(ctx, *gradients):
            with torch.enable_grad():
                results = run(ctx.values | dict(zip(signature.cotangents.values(), gradients))).results
            scale = gradients[0] if signature.loss_only else 1
            return tuple(scale * results[f"{name}.grad"].detach().double() for name in names.values())

    leaves = [examples[variable].double().clone().requires_grad_() for variable in names]
    gradcheck_module = sys.modules["torch.autograd.gradcheck"]
    with mock.patch.object(gradcheck_module, "_run_slow_mode_and_get_error", lambda *arguments: ""):  # for a message
        return torch.autograd.gradcheck(Production.apply, leaves, fast_mode=True, check_undefined_grad=False)


def identical_graphs(capture: Capture) -> bool:
    """On the joint graphs as captured, without dead code."""
    graphs = [to_graph_module(trace.graph, list(trace.graph.variables)).graph for trace in capture.traces]
    for graph in graphs:
        output = graph.output_node()
        output.args = (tuple(value for _, value in sorted(output.args[0].items())),)  # it cannot match a dict
        graph.eliminate_dead_code()
    return compare_graphs(*graphs)


CHECKS: dict[str, Callable[[Capture], bool]] = {
    "assert_close": lambda capture: close(capture, in_float64=False),
    "assert_close in float64": lambda capture: close(capture, in_float64=True),
    "gradcheck": gradcheck,
    "compare_graphs": identical_graphs,
}


def usual_checks(pair: Pair) -> dict[str, tuple[bool, float]]:
    """Whether each passes, and its seconds. Nothing for programs that need a GPU or several processes."""

    def job(gpu: object) -> dict[str, tuple[bool, float]]:
        start = time.perf_counter()
        capture = capture_pair(files, Options())
        capturing, outcomes = time.perf_counter() - start, {}
        for name, check in CHECKS.items() if capture.runs_here else ():
            start = time.perf_counter()
            try:
                passes = check(capture)
            except Exception:  # as in a test, whatever is raised is a failure
                passes = False
            outcomes[name] = passes, time.perf_counter() - start + capturing * (check is identical_graphs)
        return outcomes

    with tempfile.TemporaryDirectory() as folder:
        files = FilePair(*pair.write(Path(folder)), [], {})
        return on_a_suitable_device(files, job, is_patient=True)


def judged(pair: Pair) -> tuple[Pair, dict, dict[str, tuple[bool, float]]]:
    report = compare(pair)
    return pair, report, usual_checks(pair) if pair.kind != "drift" else {}


def row(name: str, outcomes: list[tuple[Pair, bool, float]]) -> str:
    missed = [passes for pair, passes, _ in outcomes if pair.kind == "fault"]
    rejected = [not passes for pair, passes, _ in outcomes if pair.kind == "correct"]
    seconds = [seconds for _, _, seconds in outcomes]
    counts = f"{sum(missed)} of {len(missed)} | {sum(rejected)} of {len(rejected)}"
    return f"| {name} | {counts} | {statistics.median(seconds):.2f} s | {sum(seconds):.0f} s |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("selections", nargs="*", default=[""])
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    pairs = [pair for pair in pairs_in(*options.selections) if not pair.enlargement]
    table, totals = collections.defaultdict(list), collections.defaultdict(list)
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
        for pair, report, usual in pool.imap_unordered(judged, pairs):
            ours = (report["verdict"] == "equivalent", report["seconds"])
            for name, outcome in ({"structeq": ours} | usual).items() if usual else ():
                table[name].append((pair, *outcome))
            for mark, holds in marks(pair, report).items():
                totals[mark].append(holds)
            passed = ", ".join(name for name, (passes, _) in usual.items() if passes) or "nothing else"
            print(f"{pair.name}: {report['verdict']} in {report['seconds']:.1f} s; passes {passed}", flush=True)
    print(
        "\n| check | faults missed | correct programs rejected | median time | total time |",
        "|" + " --- |" * 5,
        sep="\n",
    )
    print(*(row(name, outcomes) for name, outcomes in table.items()), sep="\n")
    print("\nstructeq on all pairs:", ", ".join(f"{mark} {sum(held)}/{len(held)}" for mark, held in totals.items()))


if __name__ == "__main__":
    main()
