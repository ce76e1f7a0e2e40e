"""Sweep a library's public ops, forward and backward: `python -m benchmarks.libraries [LIBRARY] [NAME]...`"""

import argparse
import collections
import fnmatch
import importlib
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.libraries import outcomes
from benchmarks.libraries.table import HERE, Op, Table
from structeq.options import Options
from structeq.programs.loading import FilePair

LIBRARIES = sorted(table.stem for table in HERE.glob("*.toml"))
_PRELOADED = ("torch._inductor.compile_fx", "torch.distributed.tensor", "structeq.frontends.triton.interception")


def outcome_of(op: Op, folder: Path, flags: argparse.Namespace) -> outcomes.Outcome:
    pair = FilePair(*op.write(folder, flags.untuned), [], {})
    options = Options(flags.level, op.spec.get("forward_only", False), timeout=flags.timeout, blames=False)
    return outcomes.outcome_of(pair, options, flags.memory, 0 if flags.capture_only else flags.proof_seconds)


def sweep(ops: list[Op], folder: Path, flags: argparse.Namespace) -> collections.Counter[str]:
    counts = collections.Counter(dict.fromkeys(outcomes.KINDS, 0))
    for op in ops:
        if "skip" in op.spec:
            print(f"{op.name}: skipped: {op.spec['skip']}", flush=True)
            counts["skipped"] += 1
            continue
        start = time.perf_counter()
        kind, reason, details = outcome_of(op, folder / op.name, flags)
        counts[kind] += 1
        print(f"{op.name}: {kind} in {time.perf_counter() - start:.0f} s: {reason.splitlines()[0]}", flush=True)
        if flags.reports and details and kind != outcomes.PROVED:
            print(details, end="\n\n", flush=True)
    return counts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", nargs="?", choices=LIBRARIES, help="all, if it is left out")
    parser.add_argument("names", nargs="*", help="of ops, or globs")
    parser.add_argument("--capture-only", action="store_true", help="trace each op, and try no proof")
    parser.add_argument("--untuned", action="store_true", help="leave each autotuner its first configuration alone")
    parser.add_argument("--timeout", type=float, default=600, help="for one op, in seconds")
    parser.add_argument("--proof-seconds", type=float, default=20, help="of CPU time, for all that follows capture")
    parser.add_argument("--level", choices=("structural", "algebraic"), default="algebraic")
    parser.add_argument("--memory", type=float, default=4, help="for one op, in gigabytes")
    parser.add_argument("--reports", action="store_true", help="print the report or traceback of each that falls short")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="leave each op's pair of files there")
    flags = parser.parse_intermixed_args()
    tables = {library: Table(library) for library in ([flags.library] if flags.library else LIBRARIES)}
    for name in _PRELOADED:  # once, and not in each worker
        importlib.import_module(name)
    for library, table in tables.items():
        by_name, ops = {op.name: op for op in table.ops}, []
        for pattern in flags.names or ["*"]:
            if not (names := fnmatch.filter(by_name, pattern)):
                parser.error(f"{library} has no op {pattern}")
            ops += [by_name[name] for name in names]
        with tempfile.TemporaryDirectory() as scratch:
            counts = sweep(ops, flags.keep or Path(scratch), flags)
        print(f"{library}:", ", ".join(f"{kind} {count}" for kind, count in counts.items()))
    missing = [] if flags.names else [name for table in tables.values() for name in table.missing()]
    if missing:
        print("public ops with no entry:", *missing)
    return 1 if missing else 0


if __name__ == "__main__":
    sys.exit(main())
