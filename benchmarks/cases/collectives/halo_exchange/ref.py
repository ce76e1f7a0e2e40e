import torch
import torch.nn.functional as F

LENGTH, WIDTH = 12, 4


def forward(x, mix):
    return x * mix[0] + F.pad(x, (0, 0, 1, -1)) * mix[1]


def get_inputs():
    return [torch.randn(LENGTH, WIDTH), torch.randn(2, WIDTH)]
