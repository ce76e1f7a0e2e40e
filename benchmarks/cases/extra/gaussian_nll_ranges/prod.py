import math

import torch


def forward_backward(mean, var, target):
    inv_std = torch.rsqrt(var)
    z = (mean - target) * inv_std
    loss = (0.5 * z * z - inv_std.log()).mean() + 0.5 * math.log(2 * math.pi)
    n = mean.numel()
    return loss, {"mean": z * inv_std / n, "var": (1 - z * z) * inv_std * inv_std / (2 * n)}
