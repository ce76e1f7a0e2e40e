import torch


def _quantise(t, dtype):
    top = torch.finfo(dtype).max
    scale = t.abs().amax().clamp_min(1e-12) / top
    return (t / scale).clamp(-top, top).to(dtype), scale


def _mm(a, b, a_scale, b_scale):
    """The kernel wants a row-major left operand and a column-major right one."""
    return torch._scaled_mm(a.contiguous(), b.t().contiguous().t(), a_scale, b_scale, out_dtype=torch.float32)


def forward(x, w):
    x8, x_scale = _quantise(x, torch.float8_e4m3fn)
    w8, w_scale = _quantise(w, torch.float8_e4m3fn)
    return _mm(x8, w8.t(), x_scale, w_scale), (x8, w8, x_scale, w_scale)


def backward(saved, g):
    x8, w8, x_scale, w_scale = saved
    g8, g_scale = _quantise(g, torch.float8_e5m2)
    dx = _mm(g8, w8, g_scale, w_scale)
    dw = _mm(g8.t(), x8, g_scale, x_scale)
    return dx, dw
