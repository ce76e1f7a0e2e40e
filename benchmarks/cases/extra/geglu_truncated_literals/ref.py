import torch
import torch.nn.functional as F

N, D = 3, 5


def forward(x):
    gate, up = x.chunk(2, dim=-1)
    return F.gelu(gate, approximate="tanh") * up


def get_inputs():
    return [torch.randn(N, 2 * D, requires_grad=True)]
