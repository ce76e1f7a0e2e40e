import torch
import torch.nn.functional as F

N, C, T = 2, 3, 5


def forward(x, slope):
    h = F.prelu(x, slope)
    return h * F.relu6(h + 3) / 6


def get_inputs():
    return [torch.randn(N, C, T, requires_grad=True), torch.rand(C, requires_grad=True)]
