import torch
from liger_kernel.ops.rope import LigerRopeFunction


def forward(q, k, cos, sin):
    return LigerRopeFunction.apply(q, k, torch.cat((cos, cos), -1), torch.cat((sin, sin), -1))
