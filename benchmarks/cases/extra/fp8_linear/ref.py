import torch
import torch.nn.functional as F

M, K, N = 16, 32, 48


def fake_quantise(t, dtype):
    top = torch.finfo(dtype).max
    scale = t.abs().max().clamp(min=1e-12) / top
    return (t / scale).clamp(-top, top).to(dtype).to(t.dtype) * scale


def straight_through(t):
    return t + (fake_quantise(t, torch.float8_e4m3fn) - t).detach()


class QuantiseGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return y.clone()

    @staticmethod
    def backward(ctx, g):
        return fake_quantise(g, torch.float8_e5m2)


def forward(x, w):
    return QuantiseGradient.apply(F.linear(straight_through(x), straight_through(w)))


def get_inputs():
    return [torch.randn(M, K, requires_grad=True), torch.randn(N, K, requires_grad=True)]
