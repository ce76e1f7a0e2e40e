"""Random programs, each paired with a rewrite that keeps its values and with a small mutation.

usage: python -m benchmarks.fuzzer [--pairs N] [--seed S]

A program is a list of steps. Each step has several spellings that mean the same, and some near misses. Eager
execution is the judge, and structeq's own check of its proofs on a sample is off, so that it hides nothing.
"""

import argparse
import collections
import random
import sys
from dataclasses import dataclass

import torch

from structeq.core.options import Options
from structeq.core.precision import Float64
from structeq.core.program import Hooks
from structeq.loading import ObjectPair
from structeq.pipeline import compare_pair

SIZE = 4
PRELUDE = """
import math, torch
import torch.nn.functional as F
r = torch.arange(4)
def written(base, key, value, add=False):
    copy = base.clone()
    if add:
        copy[key].add_(value)
    else:
        copy[key] = value
    return copy
def doubled_through_view(x):
    copy = x.clone()
    view = copy.t()[1:3]
    copy.add_(1)
    view.mul_(2)
    return copy
"""

# Spellings, then near misses. {a}, {b} and {c} are 4 x 4 values, `i` holds 4 indices, and `m` is a 4 x 4 mask.
STEPS = [
    (["{a} + {b}", "{b} + {a}", "torch.sub({a}, -{b})", "{a}.clone().add_({b})"], ["{a} - {b}", "{a} + {b}.T"]),
    (["{a} * ({b} + {c})", "{a} * {b} + {c} * {a}", "torch.addcmul({a} * {b}, {a}, {c})"], ["{a} * {b} + {c}"]),
    (["{a} @ {b} / 4", "({b}.T @ ({a}.T * 0.25)).T", "({a}[:, :, None] * {b}).mean(1)"], ["{b} @ {a} / 4"]),
    (["{a} @ {b} @ {c} / 8", "{a} @ ({b} @ {c}) / 8"], ["{a} @ {c} @ {b} / 8"]),
    (["{a} @ {b}", "{a}[:, :1] @ {b}[:1] + {a}[:, 1:] @ {b}[1:]"], ["{a}[:, :3] @ {b}[:3]"]),
    (["{a} - {b}.mean(1, keepdim=True)", "{a} - {b}.sum(1)[:, None] / 4"], ["{a} - {b}.mean(1)"]),
    (["{a} + {b}[0]", "{a} + {b}[:1].expand(4, 4)", "{a} + {b}.flatten()[:4]"], ["{a} + {b}[:, 0]"]),
    (["{a}.T", "{a}.permute(1, 0).contiguous()", "{a}.contiguous().as_strided((4, 4), (1, 4))"], ["{a}.flip(0)"]),
    (["{a}.roll(1, 1)", "torch.cat([{a}[:, 3:], {a}[:, :3]], 1)", "{a}[:, (r - 1) % 4]"], ["{a}.roll(-1, 1)"]),
    (["{a}.reshape(2, 8).T.reshape(4, 4)", "{a}.reshape(2, 4, 2).permute(1, 2, 0).flatten(1)"], ["{a}.T"]),
    (["F.pad({a}, (1, -1))", "written(torch.zeros_like({a}), (..., slice(1, 4)), {a}[:, :3])"], ["{a}.roll(1, 1)"]),
    (["written({a}, slice(0, 4, 2), {b}[1::2], True)", "{a} + {b}.roll(-1, 0) * (r % 2 == 0)[:, None]"], ["{a} + {b}"]),
    (["doubled_through_view({a})", "({a} + 1) * (1 + ((r > 0) & (r < 3)))"], ["{a} + 1", "2 * {a} + 2"]),
    (["{a}.sigmoid()", "1 / (1 + (-{a}).exp())", "0.5 + 0.5 * ({a} / 2).tanh()"], ["(-{a}).sigmoid()"]),
    (["{a}.tanh()", "-(-{a}).tanh()", "2 * (2 * {a}).sigmoid() - 1"], ["{a}.tanh() * 1.00001"]),
    (["F.silu({a})", "{a} * {a}.sigmoid()"], ["{a} * {b}.sigmoid()", "{a} * {a}.sigmoid().detach()"]),
    (["F.gelu({a})", "0.5 * {a} * (1 - torch.erf(-{a} / math.sqrt(2)))"], ["F.gelu({a}, approximate='tanh')"]),
    (["{a}.softmax(1)", "({a} - {a}.logsumexp(1, True)).exp()", "{a}.T.log_softmax(0).T.exp()"], ["{a}.softmax(0)"]),
    (["{a}.softmax(1)", "torch.exp2({a} * math.log2(math.e)) / {a}.exp().sum(1, True)"], ["({a} * 1.44).softmax(1)"]),
    (["{a} / ({b} * {b} + 1).sqrt()", "{a} * (1 + {b}.square()).rsqrt()"], ["{a} / ({b}.abs() + 1)"]),
    (["F.layer_norm({a}, (4,), eps=0.1)", "({a} - {a}.mean(1, True)) / ({a}.var(1, False, True) + 0.1).sqrt()"],
     ["({a} - {a}.mean(1, True)) / ({a}.var(1, True, True) + 0.1).sqrt()"]),
    (["{a}.relu()", "{a} * ({a} > 0)", "torch.where({a} <= 0, 0, {a})"], ["{a}.clamp(min=0)", "{a} * ({a} >= 0)"]),
    (["{a}.abs()", "{a} * {a}.sign()", "{a}.relu() + (-{a}).relu()"], ["torch.where({a} < 0, -{a}, {a})"]),
    (["{a}.clamp(-1, 1)", "torch.where({a}.abs() <= 1, {a}, {a}.sign())"], ["F.hardtanh({a})", "{a}.clamp(-1, 100)"]),
    (["torch.where(m, {a}, {b})", "torch.where(~m, {b}, {a})", "{b} + m * ({a} - {b})"],
     ["torch.where(m.T, {a}, {b})"]),
    (["{a}.tril()", "{a} * (r[:, None] >= r)", "{a} - {a}.triu(1)", "{a}.T.triu().T"], ["{a}.tril(-1)"]),
    (["{a}.cumsum(1)", "{a} @ (r[:, None] <= r).to({a}.dtype)"], ["{a}.cumsum(0)", "{a}.cumsum(1) - {a}"]),
    (["{a}.masked_fill(r[:, None] < r, -math.inf).softmax(1)", "{a}.exp().tril() / {a}.exp().tril().sum(1, True)"],
     ["{a}.masked_fill(r[:, None] < r, -5.0).softmax(1)", "({a} + (r[:, None] < r) * -math.inf).softmax(1)"]),
    (["{a}.index_select(0, i)", "F.embedding(i, {a})", "F.one_hot(i, 4).to({a}.dtype) @ {a}"],
     ["{a}.index_select(1, i)"]),
    (["{a}.index_add(0, i, {b})", "{a}.scatter_add(0, i[:, None].expand(4, 4), {b})"],
     ["{a} + {b}.index_select(0, i)"]),
    (["{a}.sigmoid().gather(1, i.expand(4, 4))", "{a}.index_select(1, i).sigmoid()"],
     ["{a}.index_select(0, i).sigmoid()"]),
    (["{a} + F.cross_entropy({b}, i.clamp(0, 3))", "{a} - {b}.log_softmax(1)[r, i.clamp(0, 3)].mean()"],
     ["{a} + F.cross_entropy({b}, i.clamp(0, 3), ignore_index=2)"]),
    (["{a} * (i // 2)", "{a} * ((i - i % 2) / 2)"], ["{a} * (i / 2)", "{a} * ((i + 1) // 2)"]),
    (["{a} * (m + m.T)", "{a} * (m | m.T)"], ["{a} * (m.long() + m.T)", "{a} * (m ^ m.T)"]),
    (["{a}", "{a}.double().float()", "{a}.bfloat16().float()"], ["{a}.long().float() + 0 * {a}", "{a} * {b} / {b}"]),
    (["torch.where({b} > 0, {a} / {b}.where({b} > 0, 1), 0)", "{a} * ({b} > 0) / torch.where({b} <= 0, 1, {b})"],
     ["{a} * ({b} > 0) / {b}"]),
    (["{a} * {a}.amax(1, True)", "-{a} * (-{a}).amin(1, True)"], ["{a} * {a}.max(1, True).values"]),
    (["F.conv1d({a}[None], {b}[..., None]).squeeze(0)", "{b} @ {a}"], ["{b}.T @ {a}"]),
    (["torch.lgamma({a} * {a} + 1) * 2", "torch.lgamma(1 + {a}.square()) / 0.5"], ["torch.lgamma({a} * {a} + 2) * 2"]),
]  # fmt: skip


@dataclass
class Trial:
    reference: str
    rewritten: str
    mutated: str


def generate(seed: int) -> Trial:
    chance, names = random.Random(seed), ["x", "y"]
    lines = {"reference": [], "rewritten": [], "mutated": []}
    length = chance.randint(1, 5)
    faulty = chance.randrange(length)
    for position in range(length):
        spellings, misses = chance.choice(STEPS)
        operands = dict(zip("abc", chance.sample([names[-1], chance.choice(names), chance.choice(names)], 3)))
        first, second = chance.choice(spellings), chance.choice(spellings)
        names.append(f"v{position}")
        for side, text in zip(lines, (first, second, chance.choice(misses) if position == faulty else second)):
            lines[side].append(f"    {names[-1]} = {text.format(**operands)}\n")
    ending = f"    return {names[-1]}, {chance.choice(names)}.sum(0)\n"
    return Trial(*("def forward(x, y, i, m):\n" + "".join(body) + ending for body in lines.values()))


def compiled(source: str):
    namespace = {}
    exec(PRELUDE + source, namespace)
    return namespace["forward"]


def inputs_for(seed: int, step: float = 0.0) -> list[torch.Tensor]:
    """With a `step`, the floats lie on a grid, which makes zeros and ties."""
    generator = torch.Generator().manual_seed(seed)
    floats = [torch.randn(SIZE, SIZE, generator=generator) for _ in range(2)]
    floats = [((tensor / step).round() * step if step else tensor).requires_grad_() for tensor in floats]
    return [
        *floats,
        torch.randint(SIZE, (SIZE,), generator=generator),
        torch.rand(SIZE, SIZE, generator=generator) < 0.5,
    ]


def results(program, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    inputs = [t.detach().double().requires_grad_() if t.is_floating_point() else t for t in inputs]
    with Float64():
        outputs = [output for output in program(*inputs) if output.requires_grad]
        weights = [torch.arange(1.0, 1 + output.numel()).view_as(output).sin() for output in outputs]
        torch.autograd.backward(outputs, weights)
        return [*outputs, *(torch.zeros_like(t) if t.grad is None else t.grad for t in inputs[:2])]


def differ_eagerly(reference, production) -> bool:
    """Whether they differ on several inputs. On a single one, rounding may have moved a value across a kink."""
    for step in (0.0, 0.5, 1.0):
        differences = 0
        for seed in range(4):
            expected, actual = (results(program, inputs_for(seed, step)) for program in (reference, production))
            if all(value.isfinite().all() for value in expected):
                differences += not all(torch.allclose(a, b, rtol=1e-7, atol=1e-7) for a, b in zip(expected, actual))
        if differences == 4:
            return True
    return False


def verdict(reference, production) -> str:
    pair = ObjectPair(reference, production, inputs_for(0), Hooks(), {"i": (0, SIZE - 1)})
    return compare_pair(pair, Options(checks_proofs=False)).verdict


def judge(seed: int) -> dict[str, str]:
    """The verdict on the rewrite and on the mutation, or `WRONG`."""
    trial = generate(seed)
    reference, rewritten, mutated = map(compiled, (trial.reference, trial.rewritten, trial.mutated))
    on_rewrite, on_mutation = verdict(reference, rewritten), verdict(reference, mutated)
    is_false_proof = on_mutation == "equivalent" and differ_eagerly(reference, mutated)
    return {
        "rewrite": "WRONG" if on_rewrite == "different" else on_rewrite,
        "mutation": "WRONG" if is_false_proof else on_mutation,
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--pairs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--show", default="WRONG", help="print the programs that get this verdict")
    options = parser.parse_args()
    totals = collections.Counter()
    for seed in range(options.seed, options.seed + options.pairs // 2):
        trial = generate(seed)
        for (kind, outcome), other in zip(judge(seed).items(), (trial.rewritten, trial.mutated)):
            totals[kind, outcome] += 1
            if outcome in ("WRONG", options.show):
                print(f"# seed {seed}, {kind}: {outcome}\n{trial.reference}{other}", flush=True)
    print(", ".join(f"{kind} {outcome}: {count}" for (kind, outcome), count in sorted(totals.items())))
    return any(outcome == "WRONG" for _, outcome in totals)


if __name__ == "__main__":
    sys.exit(main())
