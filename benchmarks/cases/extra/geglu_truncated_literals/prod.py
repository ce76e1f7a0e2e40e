import torch


def forward(x):
    a, b = x.chunk(2, dim=-1)
    t = torch.tanh(0.79788456 * a * (1 + 0.044715 * a * a))
    return 0.5 * a * (1.0 + t) * b, (a, b, t)


def backward(saved, g):
    a, b, t = saved
    slope = 0.5 * a * ((1 - t * t) * (0.79788456 + 0.1070322243 * a * a)) + 0.5 * (1 + t)
    return (torch.cat([g * b * slope, g * a * 0.5 * (1 + t)], dim=-1),)
