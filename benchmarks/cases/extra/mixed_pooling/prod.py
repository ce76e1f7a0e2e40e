import torch
import torch.nn.functional as F


def forward(x, alpha):
    n, c, h, w = x.shape
    gate = torch.sigmoid(alpha).view(c, 1, 1)
    peak, where = F.max_pool2d(x, 2, return_indices=True)
    mean = x.view(n, c, h // 2, 2, w // 2, 2).mean((3, 5))
    return torch.lerp(mean, peak, gate), (gate, peak - mean, where)


def backward(saved, dy):
    gate, gap, where = saved
    spread = dy * (1 - gate) * 0.25
    dx = spread.repeat_interleave(2, dim=2).repeat_interleave(2, dim=3)
    flat = dx.flatten(2).scatter_add(2, where.flatten(2), (dy * gate).flatten(2))
    return flat.view(dx.shape), (dy * gap * gate * (1 - gate)).sum((0, 2, 3))
