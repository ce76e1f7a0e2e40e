import torch


def forward(x, slope):
    slope = slope[:, None]
    h = x.clamp(min=0) + slope * x.clamp(max=0)
    gate = (h / 6 + 0.5).clamp(0, 1)
    return h * gate, (x, slope, h, gate)


def backward(saved, dy):
    x, slope, h, gate = saved
    inside = (h > -3) & (h < 3)
    dh = dy * (gate + inside * h / 6)
    dx = torch.where(x > 0, dh, dh * slope)
    return dx, (dh * x.clamp(max=0)).sum((0, 2))
