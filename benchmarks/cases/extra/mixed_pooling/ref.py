import torch
import torch.nn.functional as F

N, C, H = 2, 3, 4


def forward(x, alpha):
    gate = alpha.sigmoid()[:, None, None]
    return gate * F.max_pool2d(x, 2) + (1 - gate) * F.avg_pool2d(x, 2)


def get_inputs():
    return [torch.randn(N, C, H, H, requires_grad=True), torch.randn(C, requires_grad=True)]
