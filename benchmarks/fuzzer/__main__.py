"""Run the program fuzzer: `python -m benchmarks.fuzzer [--pairs N] [--seed S]`

Each seed gives two pairs, a rewrite and a mutation. Ctrl-C ends the run and prints the totals so far.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import math
import signal
import sys
import textwrap
import time
from collections.abc import Callable

import torch

from benchmarks.fuzzer import loops, programs, ragged
from benchmarks.fuzzer.judging import FAILURES, Effort, Outcome, judge
from benchmarks.fuzzer.programs import Trial
from benchmarks.fuzzer.totals import Totals
from benchmarks.fuzzer.workers import Lost, results_of

_GRACE = 30  # seconds for the judge. A worker is ended after that, and four timeouts for a busy machine
_SHARE_FOR_A_QUICK_MUTATION = 1 / 4  # of the timeout: an attempt that is bound to fail often uses all that it gets


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--loops", action="store_true", help="generate long loops, in kernels and in Python")
    parser.add_argument("--ragged", action="store_true", help="generate programs whose shapes depend on data")
    parser.add_argument("--quick", action="store_true", help="seek no counterexample where there is no proof")
    parser.add_argument(
        "--timeout",
        type=float,
        help="seconds until a pair is unknown: 30, or 2 with --quick, where a mutation gets a quarter",
    )
    parser.add_argument("--minutes", type=float, default=math.inf, help="start no pair after this long")
    parser.add_argument("--only", choices=["rewrite", "mutation"], help="leave out the other pair of each seed")
    parser.add_argument(
        "--show",
        choices=["equivalent", "different", "unknown", "unconfirmed", "raises"],
        help="also print the programs with this outcome. Under --quick, an unknown mutation is expected, and not shown",
    )
    options = parser.parse_args()
    if options.timeout is None:
        options.timeout = 2 if options.quick else 30
    for name in ("pairs", "jobs", "timeout", "minutes"):
        if getattr(options, name) <= 0:
            parser.error(f"--{name} must be positive")
    return options


def _warm_up() -> None:
    """So that imports count against no pair's timeout."""
    torch.set_num_threads(1)
    judge(programs.generate(0), "rewrite", Effort(timeout=60, refutes=False))
    gc.freeze()  # or each collection would walk all of torch


def _outcome(job: tuple[int, str], generate: Callable[[int], Trial], is_quick: bool, timeout: float) -> Outcome:
    seed, side = job
    if not is_quick:
        return judge(generate(seed), side, Effort(timeout))
    share = 1 if side == "rewrite" else _SHARE_FOR_A_QUICK_MUTATION
    return judge(generate(seed), side, Effort(timeout * share, refutes=False, watches_modules=False))


def _in_place_of(lost: Lost, patience: float) -> Outcome:
    if lost.exit_code is None:
        return Outcome("unknown", "it ignored its timeout, and was ended", patience, timed_out=True)
    return Outcome("ERROR", f"the process ended with code {lost.exit_code}")


def _listing(seed: int, trial: Trial, side: str, outcome: Outcome) -> str:
    steps = [rule for _, rule in trial.transformations] + [trial.slip] * (side == "mutation")
    notes = f"seed {seed}, {side} ({', '.join(steps)}): {outcome.name} in {outcome.seconds:.2f} s\n{trial.setting}"
    production = trial.rewritten if side == "rewrite" else trial.mutated
    return textwrap.indent(f"{notes}\n{outcome.detail}".strip(), "# ") + f"\n{trial.reference}{production}"


def main() -> int:
    options, totals = _options(), Totals()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    deadline, patience = time.monotonic() + 60 * options.minutes, 4 * options.timeout + _GRACE
    generate = (loops if options.loops else ragged if options.ragged else programs).generate
    sides = [options.only] if options.only else ["rewrite", "mutation"]
    pairs = itertools.islice(((seed, side) for seed in itertools.count(options.seed) for side in sides), options.pairs)
    jobs = itertools.takewhile(lambda job: time.monotonic() < deadline, pairs)
    work = functools.partial(_outcome, generate=generate, is_quick=options.quick, timeout=options.timeout)
    results = results_of(work, jobs, options.jobs, patience, _warm_up)
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(results):
        for (seed, side), result in results:
            trial, outcome = generate(seed), _in_place_of(result, patience) if isinstance(result, Lost) else result
            totals.add(trial, side, outcome)
            is_expected = options.quick and (side, outcome.name) == ("mutation", "unknown")
            if outcome.name in (*FAILURES, options.show) and not is_expected:
                print(_listing(seed, trial, side, outcome), flush=True)
    print(*totals.lines(), sep="\n")
    return int(totals.has_failures)


if __name__ == "__main__":
    sys.exit(main())
