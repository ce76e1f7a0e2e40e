"""How often a report leads to the fix: `python -m benchmarks.reports [--half held-back] [--count N] [GROUP]...`

It compares a random sample of the one-line mutations of the correct cases. The cases are split in two by a hash of
their names, and structeq's blame is developed against the first half only.
"""

import argparse
import collections
import multiprocessing
import random
import tempfile
import time
import tomllib
import traceback
import zlib
from pathlib import Path

import torch

from benchmarks.mutations import Mutation, mutations_of
from benchmarks.pairs import Pair, pairs_in
from benchmarks.verdicts import line_of
from structeq import StructeqError
from structeq.options import Options
from structeq.pipeline import compare_pair
from structeq.programs.loading import FilePair
from structeq.report import Report

HALVES = ("developed", "held-back")
FAMILIES = {"triton": "triton", "sharded": "sharded", "collectives": "sharded"}


def family_of(pair: Pair) -> str:
    return FAMILIES.get(pair.case.parent.name, "plain")


def sample(groups: list[str], half: str, count: int, seed: int) -> list[tuple[Pair, Mutation]]:
    """As many of each family. Within one, each case is as likely as the next, however long it is."""
    chance, pools = random.Random(seed), collections.defaultdict(list)
    for pair in (pair for pair in pairs_in(*groups) if pair.kind == "correct"):
        notes = tomllib.loads((pair.case / "case.toml").read_text())
        if HALVES[zlib.crc32(pair.case.name.encode()) % 2] == half and not {"is_slow", "unknown_because"} & {*notes}:
            mutations = mutations_of((pair.case / "prod.py").read_text())
            chance.shuffle(mutations)
            pools[family_of(pair)] += [(turn + chance.random(), pair, own) for turn, own in enumerate(mutations)]
    print(f"{sum(map(len, pools.values())):,} mutations in this half")
    return [entry[1:] for pool in pools.values() for entry in sorted(pool, key=lambda entry: entry[0])[:count]]


def _judge(job: tuple[Pair, Mutation, float]) -> tuple[Pair, Mutation, dict]:
    pair, mutation, timeout = job
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        reference, production = pair.write(Path(folder))
        production.write_text(mutation.source)
        start = time.perf_counter()
        try:
            report = Report(compare_pair(FilePair(reference, production, [], {}), Options(timeout=timeout)))
        except StructeqError:
            return pair, mutation, {"verdict": "error"}
        except Exception:
            print(f"{pair.name}:{mutation.line} crashes structeq:\n{traceback.format_exc()}", flush=True)
            return pair, mutation, {"verdict": "crash"}
        return pair, mutation, report.to_dict() | {"seconds": time.perf_counter() - start, "text": str(report)}


def _warm_up() -> None:
    """So that each fork has Triton and the rest imported."""
    for pair in (next(pairs_in(name)) for name in ("triton/row_softmax", "sharded/mlp_tensor_parallel")):
        _judge((pair, Mutation("", 0, (pair.case / "prod.py").read_text()), 60))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", default=[""])
    parser.add_argument("--half", choices=HALVES, default=HALVES[0])
    parser.add_argument("--count", type=int, default=100, help="for each of plain, Triton and sharded code")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=60, help="for one pair, in seconds")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--reports", action="store_true", help="print the report of each difference")
    options = parser.parse_args()
    jobs = [(*job, options.timeout) for job in sample(options.groups, options.half, options.count, options.seed)]
    totals = collections.defaultdict(collections.Counter)
    _warm_up()
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
        for pair, mutation, report in pool.imap_unordered(_judge, jobs):
            marks = [report["verdict"]]
            if report["verdict"] == "different":
                marks += ["located"] * mutation.is_at(line_of(report["divergences"][0]))
                marks += ["fixed"] * bool(report.get("fix"))
                line = mutation.source.splitlines()[mutation.line - 1].strip()
                place = f"{pair.name}:{mutation.line} ({mutation.kind})"
                print(f"{place}, {', '.join(marks)} in {report['seconds']:.1f} s: {line}", flush=True)
                if options.reports:
                    print(report["text"], end="\n\n", flush=True)
            totals[family_of(pair)].update(marks)
    for family, counts in (*totals.items(), ("all", sum(totals.values(), collections.Counter()))):
        print(f"{family}:", ", ".join(f"{mark} {count}" for mark, count in sorted(counts.items())))


if __name__ == "__main__":
    main()
