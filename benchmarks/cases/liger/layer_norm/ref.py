import torch
import torch.nn.functional as F

ROWS, WIDTH = 6, 24


def forward(x, weight, bias):
    return F.layer_norm(x, (WIDTH,), weight, bias, 1e-5)


def get_inputs():
    return [torch.randn(*shape, requires_grad=True) for shape in ((2, ROWS, WIDTH), (WIDTH,), (WIDTH,))]
