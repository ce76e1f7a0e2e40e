import torch

SIZE = 9


def forward(weight, gradient):
    norm = gradient.square().sum()
    return torch.where(norm > 100, weight * 0.99, weight - 0.1 * gradient)


def get_inputs():
    return [torch.randn(SIZE, requires_grad=True), torch.randn(SIZE, requires_grad=True)]
