import torch

LENGTH, HEADS, KV_HEADS, WIDTH = 5, 4, 2, 8


def rotate_half(x):
    low, high = x.chunk(2, -1)
    return torch.cat((-high, low), -1)


def forward(q, k, cos, sin):
    cos, sin = (torch.cat((half, half), -1)[:, None] for half in (cos, sin))
    return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


def get_inputs():
    q, k = (torch.randn(2, heads, LENGTH, WIDTH, requires_grad=True) for heads in (HEADS, KV_HEADS))
    return [q, k, torch.randn(1, LENGTH, WIDTH // 2), torch.randn(1, LENGTH, WIDTH // 2)]
