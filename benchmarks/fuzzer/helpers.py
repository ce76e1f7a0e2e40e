"""The names that random programs use."""

import functools
import math  # noqa: F401

import torch
import torch.distributed as dist
import torch.nn.functional as F  # noqa: F401
import torch.utils.checkpoint

checkpoint = functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=False)


class _Region(torch.autograd.Function):
    """One collective on the way forward, and another on the way back."""

    @staticmethod
    def forward(ctx, x, there, back):
        ctx.back = back
        return there(x)

    @staticmethod
    def backward(ctx, gradient):
        return ctx.back(gradient), None, None


def _all_reduce(x):
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total


def _all_gather(x, dim):
    pieces = [x.new_empty(x.shape) for _ in range(2)]
    dist.all_gather(pieces, x.contiguous())
    return torch.cat(pieces, dim)


def _all_to_all(x, cut, join):
    pieces = torch.stack(x.chunk(2, cut)).contiguous()
    received = torch.empty_like(pieces)
    dist.all_to_all_single(received, pieces)
    return torch.cat(received.unbind(), join)


def _own_half(x, dim):
    return x.chunk(2, dim)[dist.get_rank()].clone()


def copied(x):
    return _Region.apply(x, torch.clone, _all_reduce)


def reduced(x):
    return _Region.apply(x, _all_reduce, torch.clone)


def split(x, dim):
    return _Region.apply(x, functools.partial(_own_half, dim=dim), functools.partial(_all_gather, dim=dim))


def joined(x, dim):
    return _Region.apply(x, functools.partial(_all_gather, dim=dim), functools.partial(_own_half, dim=dim))


def exchanged(rows):
    """From a rank's rows to its columns."""
    return _Region.apply(rows, lambda x: _all_to_all(x, 1, 0), lambda gradient: _all_to_all(gradient, 0, 1))
