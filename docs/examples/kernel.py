"""RMSNorm as two Triton kernels. They are read and proved without a GPU."""

import torch
import triton
import triton.language as tl

EPS = 1e-6


@triton.jit
def forward_kernel(X, W, Y, RSTD, width, eps, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(X + row * width + columns, mask=inside, other=0.0)
    rstd = tl.rsqrt(tl.sum(x * x) / width + eps)
    tl.store(RSTD + row, rstd)
    tl.store(Y + row * width + columns, x * rstd * tl.load(W + columns, mask=inside), mask=inside)


@triton.jit
def backward_kernel(X, W, RSTD, DY, DX, DW, width, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside, rstd = columns < width, tl.load(RSTD + row)
    unit = tl.load(X + row * width + columns, mask=inside, other=0.0) * rstd
    d_y = tl.load(DY + row * width + columns, mask=inside, other=0.0)
    d_unit = d_y * tl.load(W + columns, mask=inside, other=0.0)
    tl.store(DX + row * width + columns, (d_unit - unit * tl.sum(d_unit * unit) / width) * rstd, mask=inside)
    tl.atomic_add(DW + columns, d_y * unit, mask=inside)


def forward(x, weight):
    (rows, width), y = x.shape, torch.empty_like(x)
    rstd = x.new_empty(rows)
    forward_kernel[(rows,)](x, weight, y, rstd, width, EPS, BLOCK=triton.next_power_of_2(width))
    return y, (x, weight, rstd)


def backward(saved, d_y):
    x, weight, rstd = saved
    (rows, width), d_x, d_weight = x.shape, torch.empty_like(x), torch.zeros_like(weight)
    block = triton.next_power_of_2(width)
    backward_kernel[(rows,)](x, weight, rstd, d_y.contiguous(), d_x, d_weight, width, BLOCK=block)
    return d_x, d_weight
