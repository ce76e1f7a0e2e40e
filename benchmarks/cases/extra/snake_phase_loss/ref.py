import torch

N, C = 4, 3


def forward(x, log_alpha, target):
    alpha = log_alpha.exp()
    y = x + torch.sin(alpha * x) ** 2 / alpha
    return (1 - torch.cos(target - y) + torch.log(torch.cosh(target - y))).mean()


def get_inputs():
    return [torch.randn(N, C, requires_grad=True), torch.randn(C, requires_grad=True), torch.randn(N, C)]
