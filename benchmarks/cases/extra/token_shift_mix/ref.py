import torch
import torch.nn.functional as F

B, T, D = 2, 5, 4


def forward(x, mix, w):
    previous = F.pad(x, (0, 0, 1, -1))
    return torch.relu(F.linear(x * mix + previous * (1 - mix), w)) ** 2


def get_inputs():
    return [torch.randn(shape, requires_grad=True) for shape in [(B, T, D), (D,), (2 * D, D)]]
