import torch

N, D = 4, 3
RANGES = {"action": (0.01, 0.99)}


def forward(u, v, action):
    a, b = u.exp() + 1, v.exp() + 1
    log_beta = torch.lgamma(a) + torch.lgamma(b) - torch.lgamma(a + b)
    return ((a - 1) * action.log() + (b - 1) * torch.log(1 - action) - log_beta).sum(-1)


def get_inputs():
    return [torch.randn(N, D, requires_grad=True), torch.randn(N, D, requires_grad=True), 0.1 + 0.8 * torch.rand(N, D)]
