import torch
import torch.nn.functional as F

ROWS, WIDTH = 6, 24


def forward(gate, up):
    return F.gelu(gate, approximate="tanh") * up


def get_inputs():
    return [torch.randn(2, ROWS, WIDTH, requires_grad=True) for _ in range(2)]
