import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

MESH = {"cp": 3}
PLACEMENTS = {"x": [Shard(0)], "output": [Shard(0)]}


def forward(x, mix):
    rank, size = dist.get_rank(), dist.get_world_size()
    halo = torch.empty_like(x[:1])
    sending = [dist.isend(x[-1:], (rank + 1) % size)]
    dist.recv(halo, (rank - 1) % size)
    for work in sending:
        work.wait()
    before = torch.cat([halo if rank else torch.zeros_like(halo), x[:-1]])
    return x * mix[0] + before * mix[1]
