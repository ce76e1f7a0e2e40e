"""Wrong results of `torch.compile` that structeq has found, shown without it: `python benchmarks/torch_bugs.py`"""

import torch
import torch.nn.functional as F

torch.manual_seed(0)
a, b, c = torch.randn(3, 4, 4)
q, k, v = torch.randn(3, 2, 4, 4, 4)
mask, line, image = torch.randn(1, 1, 4, 4), torch.randn(1, 2, 5), torch.randn(1, 2, 5, 5, requires_grad=True)

PROGRAMS = {
    "alpha after a product": lambda: torch.add(c, a @ b, alpha=3),
    "alpha on the bias": lambda: torch.add(a @ b, c, alpha=3),
    "softmax over queries": lambda: (q @ k.transpose(-2, -1)).div(2.0).softmax(-2) @ v,
    "keys not transposed": lambda: (q @ k.permute(0, 1, 2, 3)).mul(2.0).softmax(-1) @ v,
    "alpha on the mask": lambda: torch.add(q @ k.transpose(-2, -1) / 2.0, mask, alpha=3).softmax(-1) @ v,
    "running sum of a truncated fill": lambda: torch.full((4, 4), 2.5).cumsum(1, dtype=torch.int64) + a,
    "running sum of a boolean fill": lambda: torch.full((4, 4), 2, dtype=torch.bool).cumsum(1) + a,
    "linear, same size": lambda: F.interpolate(line, scale_factor=1.1, mode="linear"),
    "bilinear, same height": lambda: F.interpolate(image.detach(), scale_factor=(1.1, 2.0), mode="bilinear"),
    "gradient of an average, rounding up": lambda: F.avg_pool2d(image, 2, ceil_mode=True),
    "margins of several labels": lambda: F.multilabel_margin_loss(a[0], torch.tensor([0, -1, 2, -1])),
    "attention, which is right": lambda: (q @ k.transpose(-2, -1)).div(2.0).softmax(-1) @ v,
}


def result_of(program) -> torch.Tensor:
    """The gradient, if there is one."""
    output = program()
    return torch.autograd.grad(output.sum(), image)[0] if output.requires_grad else output


if __name__ == "__main__":
    for name, program in PROGRAMS.items():
        gap = (result_of(program) - result_of(torch.compile(program))).abs().max()
        print(f"{gap:9.2g}  {name}")
