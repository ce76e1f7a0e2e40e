import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

MESH = {"dp": 3}
PLACEMENTS = {"x": [Shard(0)], "target": [Shard(0)]}


def forward_backward(x, weight, target):
    error = x @ weight - target
    count = torch.tensor(float(error.numel()))
    dist.all_reduce(count)
    gradient = 2 * x.T @ error
    work = dist.all_reduce(gradient, async_op=True)
    loss = error.square().sum() / count
    dist.all_reduce(loss)
    work.wait()
    return loss, {"weight": gradient / count}
