import torch

ROWS, WIDTH = 7, 5


def forward(x, weight, target):
    return (x @ weight - target).square().mean()


def get_inputs():
    return [torch.randn(ROWS, WIDTH), torch.randn(WIDTH, WIDTH, requires_grad=True), torch.randn(ROWS, WIDTH)]
