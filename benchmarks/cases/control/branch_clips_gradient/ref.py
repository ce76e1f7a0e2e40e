import torch

ROWS, WIDTH, LIMIT = 4, 6, 20.0


def forward(gradient):
    norm = (gradient.square().sum() + 1e-6).sqrt()
    return gradient * torch.where(norm > LIMIT, LIMIT / norm, 1.0)


def get_inputs():
    return [torch.randn(ROWS, WIDTH)]
