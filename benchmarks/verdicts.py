"""Run structeq on the cases, and count how it does: `python -m benchmarks.verdicts [GROUP | GROUP/CASE[:EDIT]]...`"""

import argparse
import collections
import multiprocessing
import re
import sys
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.pairs import KINDS, Pair, pairs_in
from structeq.options import Options
from structeq.pipeline import compare_pair
from structeq.programs.loading import FilePair
from structeq.report import Report

LOW_PRECISION = re.compile(r"float16|half\(|autocast|float8")


def compare(pair: Pair, overrides: dict | None = None, **options) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        report = Report(compare_pair(FilePair(*pair.write(Path(folder)), [], overrides or {}), Options(**options)))
        return report.to_dict() | {"seconds": time.perf_counter() - start, "text": str(report)}


def line_of(entry: dict) -> int | None:
    place = entry["production"]
    return place["line"] if place and Path(place["file"]).name == "prod.py" else None


def is_unsound(pair: Pair, report: dict) -> bool:
    return report["verdict"] == ("equivalent" if pair.kind.endswith("fault") else "different")


def marks(pair: Pair, report: dict) -> dict[str, bool]:
    """Each thing that is expected of this pair, and whether it holds."""
    is_proved = report["level"] in ("structural", pair.level)
    is_located = pair.kind.endswith("fault") and any(line_of(d) in pair.edited_lines for d in report["divergences"][:1])
    match pair.kind:
        case "fault":
            return {"refuted": report["verdict"] == "different", "located": is_located}
        case "drift":
            is_flagged = any(line_of(entry) in pair.edited_lines for entry in report["numerics"])
            return {"flagged": report["verdict"] == "equivalent" and is_flagged}
        case "large-fault":
            return {"withheld": report["verdict"] in ("different", "unknown"), "located at full size": is_located}
        case "large":
            return {"proved at full size": is_proved}
    is_single = not any(LOW_PRECISION.search(source.read_text()) for source in pair.case.glob("*.py"))
    return {"proved": is_proved} | ({"quiet": not report["numerics"]} if is_proved and is_single else {})


def _judge(job: tuple[Pair, float]) -> tuple[Pair, dict]:
    pair, timeout = job
    torch.set_num_threads(1)
    try:
        return pair, compare(pair, timeout=timeout)
    except Exception as error:
        empty = {"level": None, "divergences": [], "numerics": [], "seconds": 0}
        return pair, empty | {"verdict": "error", "text": f"{type(error).__name__}: {error}"}


def selected(selections: list[str], kinds: list[str]) -> list[Pair]:
    chosen = []
    for selection in selections:
        folder, _, edit = selection.partition(":")
        chosen += [pair for pair in pairs_in(folder) if pair.kind in kinds and edit in pair.name.partition(":")[2]]
    return chosen


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("selections", nargs="*", default=[""])
    parser.add_argument("--kinds", default="correct,fault,drift", help=f"of {', '.join(KINDS)}")
    parser.add_argument("--timeout", type=float, default=600, help="for one pair, in seconds")
    parser.add_argument("--jobs", type=int, default=2)
    parser.add_argument("--reports", action="store_true", help="print the report of each pair that falls short")
    parser.add_argument("--all", action="store_true", help="list every pair, not only those")
    options = parser.parse_args()
    jobs = [(pair, options.timeout) for pair in selected(options.selections, options.kinds.split(","))]
    totals, unsound = collections.defaultdict(list), 0
    with multiprocessing.get_context("fork").Pool(options.jobs, maxtasksperchild=1) as pool:
        for pair, report in pool.imap_unordered(_judge, jobs):
            earned = marks(pair, report)
            for mark, holds in earned.items():
                totals[mark].append(holds)
            unsound += is_unsound(pair, report)
            missed = ["sound"] * is_unsound(pair, report) + [mark for mark, holds in earned.items() if not holds]
            if missed or options.all:
                notes = "".join(f", not {mark}" for mark in missed)
                lines = f", edited at line {pair.edited_lines[0]}" if pair.edit else ""
                print(f"{pair.name}: {report['verdict']} in {report['seconds']:.1f} s{notes}{lines}", flush=True)
                if options.reports:
                    print(report["text"], end="\n\n", flush=True)
    print(*(f"{mark} {sum(held)}/{len(held)}," for mark, held in totals.items()), f"unsound {unsound}")
    return 1 if unsound or not totals else 0


if __name__ == "__main__":
    sys.exit(main())
