import math

import torch

N, D = 4, 3
RANGES = {"var": (1e-3, None)}


def forward(mean, var, target):
    var = var.clamp(min=1e-6)
    return (0.5 * (torch.log(2 * math.pi * var) + (target - mean) ** 2 / var)).mean()


def get_inputs():
    return [torch.randn(N, D, requires_grad=True), (torch.rand(N, D) + 0.1).requires_grad_(), torch.randn(N, D)]
