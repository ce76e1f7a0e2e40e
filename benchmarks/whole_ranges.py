"""Fuzz the proofs for a whole range of sizes: `python -m benchmarks.whole_ranges [--seeds N] [--seed S]`

Each seed gives a rewrite of a program over `ROWS` rows, and that rewrite with a fault that shows at one number of rows
alone. Eager execution judges both at single sizes.
"""

import argparse
import random
import runpy
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch

from structeq import StructeqError
from structeq.commands.vary import whole_range
from structeq.commands.vary.ranges import Range
from structeq.options import Options
from structeq.programs.loading import FilePair

STAGES = [
    ("torch.nn.functional.silu(x)", "x / (1 + torch.exp(-x))"),
    ("x.softmax(-1)", "x.exp() / x.exp().sum(-1, keepdim=True)"),
    ("x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1)", "x / ((x * x).sum(-1, keepdim=True) / 4 + 1).sqrt()"),
    ("(x + 1) @ w", "x @ w + w.sum(0)"),
    ("x @ w @ w", "x @ (w @ w)"),
    ("x - x.mean(0)", "x - x.sum(0) / n"),
    ("x + x.sum(0) * 2", "x + (x + x).sum(0)"),
    ("x / n + w[0]", "(x + w[0] * n) / n"),
    ("x * torch.arange(n)[:, None]", "x * (torch.arange(n) + 1)[:, None] - x"),
    ("torch.cat([x[:, 2:], x[:, :2]], 1)", "x[:, [2, 3, 0, 1]]"),
]
FAULTS = [
    "x + 1 if n == {size} else x",
    "x + 1 if {size} - 1 < n < {size} + 1 else x",
    "x + (torch.ones(n).sum() == {size})",
    "x + (torch.arange(n) == 0)[:, None] * (torch.full((), n) == {size})",
    "x + (n + 1) // ({size} + 1) * ({size} // n)",
    "x + (1 - (torch.full((), n) - {size}).abs()).clamp(min=0)",
    "x + torch.ones_like(x)[: {size}].sum(0).eq({size}) * torch.ones_like(x)[{size} :].sum(0).eq(0)",
]
ENDINGS = ["x", "x.sum(0)", "x.mean()", "x, x.sum(-1)"]
TEMPLATE = """import torch

ROWS = 5


def forward(x, w):
    n = x.shape[0]
{body}
    return {ending}


def get_inputs():
    return [torch.randn(ROWS, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)]
"""


class Programs(NamedTuple):
    reference: str
    rewritten: str
    faulty: str
    sizes: Range
    size_of_the_fault: int


def generate(seed: int) -> Programs:
    choices = random.Random(seed)
    sizes = Range(choices.choice([1, 1, 2, 64]), choices.choice([1000, 1 << 12, 1 << 20]))
    size = choices.choice([sizes.low, sizes.high, choices.randint(sizes.low, sizes.high)])
    plain, rewritten = zip(*choices.choices(STAGES, k=choices.randint(1, 3)))
    ending = choices.choice(ENDINGS)

    def source(*steps: str) -> str:
        return TEMPLATE.format(body="\n".join(f"    x = {step}" for step in steps), ending=ending)

    fault = FAULTS[seed % len(FAULTS)].format(size=size)
    return Programs(source(*plain), source(*rewritten), source(*rewritten, fault), sizes, size)


def agree(reference: Path, production: Path, rows: int) -> bool:
    """Their outputs, in float64, wherever production does not overflow."""
    inputs = torch.randn(rows, 4, dtype=torch.float64), torch.randn(4, 4, dtype=torch.float64) / rows**2
    results = (runpy.run_path(str(file))["forward"](*inputs) for file in (reference, production))
    expected, found = (result if isinstance(result, tuple) else (result,) for result in results)
    close = (torch.isclose(own, theirs, rtol=1e-6, atol=1e-3) | ~own.isfinite() for own, theirs in zip(found, expected))
    return all(elements.all() for elements in close)


def is_proved(reference: Path, production: Path, sizes: Range, timeout: float) -> bool:
    options = Options(blames=False, replays=False, timeout=timeout, mentions_other_sizes=False)
    try:
        return whole_range.is_proved(FilePair(reference, production, [], {}), "ROWS", sizes, options, lambda *_: None)
    except StructeqError:
        return False


def judge(seed: int, timeout: float = 3) -> dict[str, str]:
    """For the rewrite and for the fault: `proved`, `not proved` or `WRONG`."""
    programs, outcomes = generate(seed), {}
    with tempfile.TemporaryDirectory() as folder:
        reference, production = Path(folder, "ref.py"), Path(folder, "prod.py")
        reference.write_text(programs.reference)
        for side, source in (("rewrite", programs.rewritten), ("fault", programs.faulty)):
            production = production.with_name(f"{side}.py")
            production.write_text(source)
            if not is_proved(reference, production, programs.sizes, timeout):
                outcomes[side] = "not proved"
                continue
            sizes = {programs.sizes.low, programs.sizes.low + 1, programs.size_of_the_fault}
            holds = side == "rewrite" and all(agree(reference, production, rows) for rows in sizes)
            outcomes[side] = "proved" if holds else "WRONG"
    return outcomes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0, help="the first one")
    options, totals = parser.parse_args(), Counter[tuple[str, str]]()
    torch.set_num_threads(1)
    for seed in range(options.seed, options.seed + options.seeds):
        outcomes = judge(seed)
        totals.update(outcomes.items())
        if "WRONG" in outcomes.values():
            print(f"seed {seed}: {outcomes}", *generate(seed), sep="\n", flush=True)
    for (side, outcome), count in sorted(totals.items()):
        print(f"{side:8} {outcome:11} {count}")
    return int(any(outcome == "WRONG" for _, outcome in totals))


if __name__ == "__main__":
    sys.exit(main())
