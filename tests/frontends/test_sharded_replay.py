"""The ranks' own code, run on real tensors. `test_sharding.py` holds its collectives against gloo."""

import threading
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

import structeq
from structeq.frontends.distributed import turns


def is_traced():
    return "Recorder" in str(torch.utils._python_dispatch._get_current_dispatch_mode_stack())


class Summed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        dist.all_reduce(gradient := gradient * ctx.factor())
        return gradient, None


def column_parallel(factor):
    inputs = [torch.randn(3, 4, requires_grad=True), torch.randn(4, 6, requires_grad=True)]
    layout = {"mesh": {"tp": 2}, "placements": {"weight": [Shard(1)], "output": [Shard(1)]}}
    return structeq.compare(
        lambda x, weight: x @ weight, lambda x, weight: Summed.apply(x, factor) @ weight, inputs, **layout
    )


def test_a_proof_is_replayed_on_every_rank():
    report = column_parallel(lambda: 1.0)
    assert report.verdict == "equivalent" and "an ordinary call" in report.to_dict()["replay"]["ways"]


def test_a_rank_that_departs_from_its_graph_is_refuted():
    report = column_parallel(lambda: 1.0 if is_traced() or dist.get_rank() == 0 else 2.0)
    assert report.verdict == "different" and "x.grad" in str(report)


def test_a_rank_that_raises_is_reported_and_leaves_no_thread():
    threads = threading.active_count()
    replay = column_parallel(lambda: 1.0 if is_traced() or dist.get_rank() == 0 else 1 / 0).to_dict()["replay"]
    assert not replay["ways"] and "ZeroDivisionError" in replay["limitation"]
    assert threading.active_count() == threads and not dist.is_initialized()


def test_threads_that_wait_for_each_other_are_told_so():
    assert turns.in_turns([lambda: turns.wait_until(lambda: False)] * 3, [nullcontext] * 3) == [False] * 3
