import torch
import torch.nn.functional as F


def forward(x, w, b):
    cols = F.unfold(x, 3, padding=1, stride=2)
    y = w.flatten(1) @ cols + b[:, None]
    return y.unflatten(2, ((x.shape[2] + 1) // 2, -1)), (cols, w, x.shape[2:])


def backward(saved, dy):
    cols, w, size = saved
    dy = dy.flatten(2)
    dcols = w.flatten(1).t() @ dy
    dx = F.fold(dcols, size, 3, padding=1, stride=2)
    dw = torch.einsum("nkl,ncl->kc", dy, cols).reshape(w.shape)
    return dx, dw, dy.sum((0, 2))
