"""One rank's part of RMSNorm, with the width split over four ranks. No process is started for the proof."""

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

MESH = {"tp": 4}
PLACEMENTS = {"x": [Shard(1)], "weight": [Shard(0)], "output": [Shard(1)]}
EPS = 1e-6


def row_mean(part):
    total = part.sum(-1, keepdim=True)
    dist.all_reduce(total)
    return total / (part.shape[-1] * dist.get_world_size())


def forward(x, weight):
    rstd = torch.rsqrt(row_mean(x * x) + EPS)
    unit = x * rstd
    return unit * weight, (unit, rstd, weight)


def backward(saved, d_out):
    unit, rstd, weight = saved
    d_unit = d_out * weight
    return (d_unit - unit * row_mean(d_unit * unit)) * rstd, (d_out * unit).sum(0)
