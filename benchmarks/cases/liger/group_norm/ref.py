import torch
import torch.nn.functional as F

BATCH, CHANNELS, LENGTH = 3, 6, 5


def forward(x, weight, bias):
    return F.group_norm(x, x.shape[1] // 3, weight, bias, 1e-5)


def get_inputs():
    return [torch.randn(shape, requires_grad=True) for shape in ((BATCH, CHANNELS, LENGTH), CHANNELS, CHANNELS)]
