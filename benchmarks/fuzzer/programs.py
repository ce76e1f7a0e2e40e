"""From a seed to three programs, and their inputs."""

import importlib.util
import random
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.fuzzer import helpers
from tests.end_to_end.spellings import KERNEL_STEPS, RANDOM_STEPS, SHARDED_STEPS, STEPS

SHORT, LONG = 4, 128  # lengths of every axis: the prover enumerates a short one
SIGNATURE = "def forward(x, y, i, m, s):\n"
HAS_TRITON = importlib.util.find_spec("triton") is not None


@dataclass
class Trial:
    family: str
    reference: str
    rewritten: str
    mutated: str
    size: int


def generate(seed: int, size: int = SHORT) -> Trial:
    chance, names = random.Random(seed), ["x", "y"]
    family = chance.choices(["plain", "sharded", "triton" if HAS_TRITON else "plain"], [17, 2, 1])[0]
    own_steps = {"plain": [], "sharded": SHARDED_STEPS, "triton": KERNEL_STEPS}[family]
    common_steps = STEPS if family == "sharded" else STEPS + RANDOM_STEPS
    lines = {"reference": [], "rewritten": [], "mutated": []}
    length = chance.randint(1, 5)
    faulty, own = chance.randrange(length), chance.randrange(length)
    for position in range(length):
        if own_steps and (position == own or chance.random() < 0.25):
            (first, *spellings), misses = chance.choice(own_steps)
        else:
            spellings, misses = chance.choice(common_steps)
            first = chance.choice(spellings)
        second = chance.choice(spellings)
        operands = dict(zip("abc", chance.sample([names[-1], chance.choice(names), chance.choice(names)], 3)))
        names.append(f"v{position}")
        for side, text in zip(lines, (first, second, chance.choice(misses) if position == faulty else second)):
            lines[side].append(f"    {names[-1]} = {text.format(**operands)}\n")
    ending = f"    return {names[-1]}, {chance.choice(names)}.sum(0)\n"
    return Trial(family, *(SIGNATURE + "".join(body) + ending for body in lines.values()), size)


def compiled(source: str, to_run: bool, size: int = SHORT) -> Callable:
    namespace = {name: value for name, value in vars(helpers).items() if not name.startswith("_")}
    namespace |= {"n": size, "r": torch.arange(size)}
    if HAS_TRITON:
        namespace |= importlib.import_module("benchmarks.fuzzer.kernels").names(twins=to_run, size=size)
    exec(source, namespace)
    return namespace["forward"]


def inputs_for(seed: int, size: int, step: float = 0.0) -> list[torch.Tensor]:
    """With a `step`, the floats lie on a grid, which makes zeros and ties."""
    generator = torch.Generator().manual_seed(seed)
    floats = [torch.randn(size, size, generator=generator) for _ in range(3)]
    x, y, state = ((tensor / step).round() * step if step else tensor for tensor in floats)
    indices = torch.randint(size, (size,), generator=generator)
    mask = torch.rand(size, size, generator=generator) < (0.5 if seed % 4 else 0.4 / size)
    return [x.requires_grad_(), y.requires_grad_(), indices, mask, state]
