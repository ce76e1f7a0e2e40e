"""Ratios of times from one run: `python -m benchmarks.speed [MEASURE]...`"""

import argparse
import gc
import multiprocessing
import os
import platform
import resource
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from benchmarks.pairs import CASES, Pair, pairs_in
from benchmarks.verdicts import compare

SHALLOW_GROUPS = ("structural", "algebraic", "fused", "traps", "reported")


def _measured(job: Callable[..., float], args: tuple) -> tuple[float, float]:
    return job(*args), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def alone(job: Callable[..., float], *args: object) -> tuple[float, float]:
    """The job's seconds and peak gigabytes, in a process of its own, so that no cache is warm."""
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply(_measured, (job, args))


def proving(pair: Pair, overrides: dict | None = None) -> float:
    report = compare(pair, overrides=overrides)
    if report["verdict"] != "equivalent":
        raise AssertionError(f"{pair.name} is {report['verdict']}, so its time means nothing")
    return report["seconds"]


def enlarged(case: str) -> Pair:
    return next(pair for pair in pairs_in(case) if pair.kind == "large")


def tracing_with_make_fx(pair: Pair) -> float:
    with tempfile.TemporaryDirectory() as folder:
        names = runpy.run_path(str(pair.write(Path(folder))[0]))

    def joint(parameters: dict, inputs: list) -> tuple:
        loss = torch.func.functional_call(model, parameters, tuple(inputs))
        return loss, torch.autograd.grad(loss, list(parameters.values()))

    with FakeTensorMode(allow_non_fake_inputs=True):
        model, inputs = names["Model"](*names["get_init_inputs"]()), names["get_inputs"]()
        start = time.perf_counter()
        make_fx(joint)(dict(model.named_parameters()), inputs)
    return time.perf_counter() - start


def sizes() -> None:
    ratios = []
    for large in (pair for pair in pairs_in(*SHALLOW_GROUPS) if pair.kind == "large"):
        small = Pair(large.case, "correct", large.level)
        ratios.append(alone(proving, large)[0] / alone(proving, small)[0])
    median, worst = statistics.median(ratios), max(ratios)
    print(f"full size against small, over {len(ratios)} cases: median {median:.2f}x, at most {worst:.1f}x")


def depth() -> None:
    llama = enlarged("steps/llama")
    (seconds, memory), (baseline, _) = alone(proving, llama), alone(tracing_with_make_fx, llama)
    print(f"Llama 405B against make_fx on its reference: {seconds / baseline:.2f}x ({seconds:.0f} s, {baseline:.0f} s)")
    print(f"its peak memory: {memory:.2f} GB")
    deep, shallow = (alone(proving, llama, {"LAYERS": layers})[0] for layers in (80, 8))
    print(f"80 layers against 8: {deep / shallow:.1f}x")


def experts() -> None:
    deepseek = enlarged("steps/deepseek_v3")
    (seconds, memory), (baseline, _) = alone(proving, deepseek), alone(tracing_with_make_fx, deepseek)
    print(
        f"DeepSeek-V3 against make_fx on its dense form: {seconds / baseline:.2f}x ({seconds:.0f} s, {baseline:.0f} s)"
    )
    print(f"its peak memory: {memory:.2f} GB")


def startup() -> None:
    def timed(*arguments: object) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return time.perf_counter() - start

    case = CASES / "algebraic" / "rmsnorm"
    command = ("-m", "structeq", "compare", case / "ref.py", case / "prod.py")
    ratios = [timed(*command) / timed("-c", "import torch._dynamo") for _ in range(7)]
    print(f"the command on RMSNorm against importing torch._dynamo: {statistics.median(ratios):.2f}x (median of 7)")


def ranks() -> None:
    llama, first = enlarged("sharded/llama_dp_tp"), None
    for dp, tp in ((2, 2), (128, 8), (2048, 8)):
        seconds, memory = alone(proving, llama, {"MESH": {"dp": dp, "tp": tp}, "BATCH": 2 * dp})
        first = first or seconds
        print(f"Llama 70B on {dp * tp} ranks: {seconds / first:.1f}x ({seconds:.0f} s), {memory:.2f} GB", flush=True)


def kernels() -> None:
    (pair,) = (pair for pair in pairs_in("triton/rmsnorm_partials") if pair.kind == "correct")
    alone(proving, pair)  # fills the disk's cache
    large, small = (alone(proving, pair, sizes)[0] for sizes in ({"ROWS": 8192, "D": 4096}, {}))
    print(f"Triton's RMSNorm at 8,192 x 4,096 against its own size: {large / small:.2f}x ({large:.1f} s)")


def loops() -> None:
    for case, name, short, long in (("flash_attention_causal", "T", 64, 8192), ("matmul_epilogue", "K", 56, 16376)):
        pair = next(pairs_in(f"triton/{case}"))
        alone(proving, pair)  # fills the disk's cache
        large, small = (alone(proving, pair, {name: size})[0] for size in (long, short))
        print(f"{case} at {name} = {long:,} against {short}: {large / small:.2f}x ({large:.1f} s)")


def repetition() -> None:
    def resident() -> float:
        gc.collect()
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10

    pair = next(pairs_in("algebraic/rmsnorm"))
    marks = []
    for count in (100, 900):
        for _ in range(count):
            proving(pair)
        marks.append((resident(), len(gc.get_objects())))
    (before, objects), (after, later) = marks
    print(f"from 100 comparisons to 1,000: {after - before:+.0f} MB at the peak, {later - objects:+} Python objects")


MEASURES = {
    measure.__name__: measure for measure in (sizes, depth, experts, startup, ranks, kernels, loops, repetition)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", help=f"of {', '.join(MEASURES)}; by default, all")
    names = parser.parse_args().measures or list(MEASURES)
    if unknown := set(names) - MEASURES.keys():
        parser.error(f"there is no measure {unknown.pop()!r}")
    print(f"torch {torch.__version__}, Python {platform.python_version()}, {os.cpu_count()} cores")
    for name in names:
        MEASURES[name]()


if __name__ == "__main__":
    main()
