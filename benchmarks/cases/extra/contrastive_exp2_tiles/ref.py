import torch
import torch.nn.functional as F

N, D, TILE = 7, 4, 3


def forward(q, k, scale, tile):
    return F.cross_entropy(q @ k.t() * scale, torch.arange(q.shape[0]))


def get_inputs():
    return [torch.randn(N, D, requires_grad=True), torch.randn(N, D, requires_grad=True), 1 / 0.7, TILE]
