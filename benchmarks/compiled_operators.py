"""PyTorch's operator samples against what `torch.compile` makes of them: `python -m benchmarks.compiled_operators`"""

import argparse
import collections
import multiprocessing
import warnings

import torch

import structeq
from benchmarks.operators import DTYPE, OPS, PATIENCE
from benchmarks.samples import as_program, samples_of
from structeq.options import STAGES, Options
from structeq.pipeline import compare_pair
from structeq.programs.loading import ObjectPair
from structeq.programs.program import Hooks

TIMEOUT = 30  # seconds, for one sample


def outcome(name: str, sample, stage: str) -> tuple[str, str]:
    """And the reason, unless it is proved."""
    program, inputs = as_program(OPS[name].op, sample)
    pair = ObjectPair(program, torch.compile(program, dynamic=False), inputs, Hooks(), None)
    try:
        result = compare_pair(pair, Options(compiled_stage=stage, blames=False, timeout=TIMEOUT))
    except structeq.StructeqError as error:
        return "refused", error.cause
    reasons = [entry.reason for entry in result.obstacles] + [entry.problem for entry in result.divergences]
    if any("torch.compile fails" in reason or "compiled nothing" in reason for reason in reasons):
        return "does not compile", reasons[0]
    if result.verdict == "equivalent" and not (result.compiled and result.compiled.graphs):
        return "does not compile", "it has no graph"
    if result.verdict == "equivalent" and result.compiled.stage != stage:
        return "proved at an earlier stage", next(own.text for own in result.assumptions if "cannot be had" in own.text)
    return result.verdict, next(iter(reasons), "")


def outcomes(name: str, stage: str, count: int) -> list[tuple[str, str]]:
    found = []
    for sample in samples_of(OPS[name], DTYPE, count, requires_grad=True):
        torch.compiler.reset()
        found.append(outcome(name, sample, stage))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(OPS))
    parser.add_argument("--stage", choices=STAGES, default="graph")
    parser.add_argument("--samples", type=int, default=2, help="for each op")
    parser.add_argument("--jobs", type=int, default=2)
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    totals = collections.Counter()
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        jobs = {name: pool.apply_async(outcomes, (name, options.stage, options.samples)) for name in options.names}
        for name, job in jobs.items():
            try:
                found = job.get(PATIENCE)
            except Exception as error:
                found = [("crashed", repr(error))]
            for verdict, reason in found:
                totals[verdict] += 1
                if verdict != "equivalent":
                    print(f"{name}: {verdict}: {reason.splitlines()[0] if reason else ''}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in totals.most_common()))


if __name__ == "__main__":
    main()
