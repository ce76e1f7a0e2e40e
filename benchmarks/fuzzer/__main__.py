"""Run the program fuzzer: `python -m benchmarks.fuzzer [--pairs N] [--seed S]`"""

import argparse
import collections
import functools
import multiprocessing
import sys
import traceback

import torch

from benchmarks.fuzzer.judging import judge
from benchmarks.fuzzer.programs import LONG, SHORT, generate


def _outcomes(seed: int, size: int, refutes_mutations: bool) -> dict[str, str]:
    try:
        return judge(generate(seed, size), refutes_mutations)
    except Exception:
        traceback.print_exc()
        return {"rewrite": "ERROR", "mutation": "ERROR"}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--show", help="also print the programs that get this verdict")
    parser.add_argument("--quick", action="store_true", help="leave a mutation that is not proved as unknown")
    parser.add_argument("--long", action="store_true", help=f"make every axis {LONG} long, not {SHORT}")
    options = parser.parse_args()
    torch.set_num_threads(1)
    seeds, totals = range(options.seed, options.seed + options.pairs // 2), collections.defaultdict(collections.Counter)
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        job = functools.partial(_outcomes, size=LONG if options.long else SHORT, refutes_mutations=not options.quick)
        for seed, outcomes in zip(seeds, pool.imap(job, seeds, chunksize=10)):
            trial = generate(seed)
            for (kind, outcome), other in zip(outcomes.items(), (trial.rewritten, trial.mutated)):
                totals[trial.family, kind][outcome] += 1
                if outcome in ("WRONG", "ERROR", options.show):
                    print(f"# seed {seed}, {kind}: {outcome}\n{trial.reference}{other}", flush=True)
    for (family, kind), counts in sorted(totals.items()):
        print(f"{family} {kind}s:", ", ".join(f"{count} {outcome}" for outcome, count in counts.most_common()))
    return any(counts["WRONG"] or counts["ERROR"] for counts in totals.values())


if __name__ == "__main__":
    sys.exit(main())
