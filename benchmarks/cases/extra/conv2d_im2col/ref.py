import torch
import torch.nn.functional as F

N, C, K, H = 2, 3, 4, 6


def forward(x, w, b):
    return F.conv2d(x, w, b, stride=2, padding=1)


def get_inputs():
    return [torch.randn(shape, requires_grad=True) for shape in [(N, C, H, H), (K, C, 3, 3), (K,)]]
