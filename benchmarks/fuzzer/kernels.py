"""Triton kernels for random programs. No GPU runs them, so the judge runs the PyTorch twin of each."""

import torch
import triton
import triton.language as tl


@triton.jit
def _centre(source, target, row_stride, column_stride, columns, other, N: tl.constexpr, BLOCK: tl.constexpr):
    row, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(source + row * row_stride + lanes * column_stride, mask=lanes < columns, other=other)
    tl.store(target + row * N + lanes, values - tl.sum(values) / N, mask=lanes < N)


@triton.jit
def _add_rows(source, target, row_stride, column_stride, N: tl.constexpr, BLOCK: tl.constexpr):
    lanes = tl.arange(0, BLOCK)
    values = tl.load(source + tl.program_id(0) * row_stride + lanes * column_stride, mask=lanes < N)
    tl.atomic_add(target + lanes, values, mask=lanes < N)


def _launch_centre(x, block, columns, other):
    result = x.new_empty(x.shape)
    _centre[(len(x),)](x, result, *x.stride(), columns, other, N=x.shape[1], BLOCK=block)
    return result


def _centre_twin(x, block, columns, other):
    values = torch.nn.functional.pad(x[:, :columns], (0, block - columns), value=other)
    return (values - values.sum(1, keepdim=True) / x.shape[1])[:, : x.shape[1]].contiguous()


def _launch_add_rows(x, rows=None):
    result = x.new_zeros(x.shape[1])
    _add_rows[(rows or len(x),)](x, result, *x.stride(), N=x.shape[1], BLOCK=triton.next_power_of_2(x.shape[1]))
    return result


def _add_rows_twin(x, rows=None):
    return x[:rows].sum(0)


class _SelfAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, function):
        ctx.function = function
        return function(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.function(gradient), None


def names(twins: bool) -> dict:
    centre = _centre_twin if twins else _launch_centre

    def centred(x, block=None, columns=None, other=0.0):
        block, columns = block or triton.next_power_of_2(x.shape[1]), columns or x.shape[1]
        return _SelfAdjoint.apply(x, lambda values: centre(values, block, columns, other))

    return {"centred": centred, "column_sums": _add_rows_twin if twins else _launch_add_rows}
