"""Inductor's patterns and decompositions at unusual arguments: `python -m benchmarks.compiler_hunt`"""

import argparse
import collections
import warnings

import torch
import torch.nn.functional as F

import structeq
from structeq.options import STAGES


def fixed(*shape: int) -> torch.Tensor:
    return torch.randn(shape)


def trained(*shape: int) -> torch.Tensor:
    return torch.randn(shape, requires_grad=True)


def squares(count: int) -> list[torch.Tensor]:
    return [fixed(4, 4) for _ in range(count)]


def heads() -> list[torch.Tensor]:
    return [fixed(2, 4, 4, 4) for _ in range(3)]


def labels(count: int, classes: int) -> torch.Tensor:
    return torch.randint(classes, (count,))


PROGRAMS = {
    "alpha after a product": (lambda a, b, c: torch.add(c, a @ b, alpha=3), squares(3)),
    "alpha on the bias": (lambda a, b, c: torch.add(a @ b, c, alpha=3), squares(3)),
    "alpha between products": (lambda a, b, c: torch.add(a @ b, b @ c, alpha=2), squares(3)),
    "addmm with both factors": (lambda a, b, c: torch.addmm(c[0], a, b, beta=0.5, alpha=2).relu(), squares(3)),
    "addmm with no bias": (lambda a, b, c: torch.addmm(c[0], a, b, beta=0).sin(), squares(3)),
    "softmax over queries": (lambda q, k, v: ((q @ k.mT) / 2.0).softmax(-2) @ v, heads()),
    "softmax over queries, transposed": (lambda q, k, v: (q @ k.transpose(-2, -1)).div(2.0).softmax(-2) @ v, heads()),
    "keys not transposed": (lambda q, k, v: (q @ k.permute(0, 1, 2, 3)).mul(2.0).softmax(-1) @ v, heads()),
    "alpha on the mask": (
        lambda q, k, v, mask: torch.add(q @ k.transpose(-2, -1) / 2.0, mask, alpha=3).softmax(-1) @ v,
        [*heads(), fixed(1, 1, 4, 4)],
    ),
    "softmax after a negative scale": (lambda a: (a * -3).softmax(1), squares(1)),
    "running sum of a truncated fill": (lambda a: torch.full((4, 4), 2.5).cumsum(1, dtype=torch.int64) + a, squares(1)),
    "running sum of a boolean fill": (lambda a: torch.full((4, 4), 2, dtype=torch.bool).cumsum(1) + a, squares(1)),
    "zeros with alpha": (lambda a: torch.add(torch.zeros_like(a), a, alpha=2).sin(), squares(1)),
    "floored division by ones": (lambda a: torch.div(a, torch.ones_like(a), rounding_mode="floor").sin(), squares(1)),
    "a cast there and back": (lambda a: (a * 3).to(torch.int32).to(torch.float32) + 1, squares(1)),
    "a strided slice of a cat": (lambda a, b: torch.cat([c := torch.cat([a, b], 1), c[:, :4:2]], 1), squares(2)),
    "a late slice of a cat": (lambda a, b: torch.cat([c := torch.cat([a, b], 1), c[:, 1:3]], 1), squares(2)),
    "a split put back on another axis": (lambda a: torch.cat(a.split([2, 2], 1), 0).sin(), squares(1)),
    "a strided write": (lambda a, b: torch.slice_scatter(a, b[:, :2], 1, 0, 4, 2).sin(), squares(2)),
    "padding that cancels": (lambda a: F.pad(a, (2, -2)).sin(), [trained(2, 6)]),
    "linear, same size": (lambda a: F.interpolate(a, scale_factor=1.1, mode="linear"), [fixed(1, 2, 5)]),
    "bilinear, same height": (
        lambda a: F.interpolate(a, scale_factor=(1.1, 2.0), mode="bilinear"),
        [fixed(1, 1, 5, 3)],
    ),
    "nearest, same size": (lambda a: F.interpolate(a, scale_factor=1.3, mode="nearest"), [fixed(1, 2, 3)]),
    "average with a divisor": (lambda a: F.avg_pool2d(a, 3, 2, 1, divisor_override=2), [trained(1, 2, 5, 5)]),
    "average, rounding up": (lambda a: F.avg_pool2d(a, 2, ceil_mode=True), [trained(1, 2, 5, 5)]),
    "dilated maximum": (lambda a: F.max_pool2d(a, 2, 1, dilation=2), [trained(1, 2, 5, 5)]),
    "padded maximum": (lambda a: F.max_pool2d(a, 3, 2, 1), [trained(1, 2, 6, 6)]),
    "variance with a large correction": (lambda a: a.var(1, correction=2.5), [trained(3, 6)]),
    "norm of order 3": (lambda a: torch.linalg.vector_norm(a, 3, 1), [trained(3, 6)]),
    "smoothed labels with weights": (
        lambda a, target, weight: F.cross_entropy(a, target, weight.abs(), ignore_index=1, label_smoothing=0.2),
        [trained(4, 3), labels(4, 3), fixed(3)],
    ),
    "embedding with padding": (lambda w, at: F.embedding(at, w, padding_idx=-1), [trained(4, 3), labels(5, 4)]),
    "index_add with alpha": (
        lambda a, at, b: a.index_add(0, at, b, alpha=-2),
        [trained(4, 3), labels(2, 4), trained(2, 3)],
    ),
    "remainder by a negative": (lambda a: torch.remainder(a, -1.5) + torch.fmod(a, -1.5), [trained(6)]),
    "crossed bounds": (lambda a: a.clamp(1, -1) + a.clamp(torch.ones_like(a), -a), [trained(6)]),
    "softplus with a low threshold": (lambda a: F.softplus(a, beta=3, threshold=1), [trained(6)]),
    "lerp beyond its ends": (
        lambda a, b, w: torch.lerp(a, b, w) + torch.lerp(a, b, 1.5),
        [trained(6) for _ in range(3)],
    ),
    "addcdiv with a value": (lambda a, b, c: torch.addcdiv(a, b, c * c + 1, value=-2), [trained(6) for _ in range(3)]),
    "a diagonal off the centre": (lambda a: torch.diag_embed(a, -1).tril(-1).sum(0), [trained(4)]),
    "rolled twice along an axis": (lambda a: a.roll((1, -7), (1, 1)).flip(0) * a, [trained(2, 6)]),
    "a write through a view": (lambda a: (b := a.clone(), b.T[1:].mul_(2), b.sin())[-1], [trained(4, 4)]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROGRAMS))
    parser.add_argument("--stage", choices=STAGES, default="triton")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    totals = collections.Counter()
    for name in options.names:
        program, inputs = PROGRAMS[name]
        report = structeq.compare(program, torch.compile(program), inputs, compiled_stage=options.stage, timeout=60)
        details = report.to_dict()
        totals[report.verdict] += 1
        nodes = [entry["production"]["node"] for entry in details["divergences"] if entry["production"]]
        remarks = [
            details["compiled"]["first_wrong_stage"],
            *nodes[:1],
            *(o["reason"] for o in details["obstacles"][:1]),
        ]
        print(f"{name}: {', '.join(filter(None, [report.verdict, *remarks]))}", flush=True)
    print(", ".join(f"{count} {verdict}" for verdict, count in totals.most_common()))


if __name__ == "__main__":
    main()
