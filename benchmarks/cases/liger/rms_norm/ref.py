import torch

ROWS, WIDTH = 6, 24


def forward(x, weight):
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def get_inputs():
    return [torch.randn(2, ROWS, WIDTH, requires_grad=True), torch.randn(WIDTH, requires_grad=True)]
