"""Calls that gloo and NCCL treat differently. `test_sharding.py` holds the claims about gloo against real processes."""

import pytest
import torch
import torch.distributed as dist

import structeq
from tests.collectives import REJECTED_BY_BOTH, REJECTED_BY_GLOO, blanks

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # the old names of collectives


def beside_the_identity(communicate):
    def production(x):
        communicate(x.clone())
        return x + 1

    return structeq.compare(lambda x: x + 1, production, [torch.randn(4, 4)], mesh={"dp": 2})


def needs(communicate):
    report = beside_the_identity(communicate)
    assert report.verdict == "equivalent", report
    return " ".join(text for text in report.to_dict()["assumptions"] if "the backend" in text)


def transfers(x, sent, received):
    peer = 1 - dist.get_rank()
    batch = [dist.P2POp(dist.isend, x, peer, tag=tag) for tag in sent]
    batch += [dist.P2POp(dist.irecv, torch.empty_like(x), peer, tag=tag) for tag in received]
    for work in dist.batch_isend_irecv(batch):
        work.wait()


def exchange(x, sends_first):
    peer = 1 - dist.get_rank()
    calls = [(dist.isend, x), (dist.irecv, torch.empty_like(x))]
    for work in [start(tensor, peer) for start, tensor in calls[:: 1 if sends_first else -1]]:
        work.wait()


def on_the_root(tensors):
    return tensors if dist.get_rank() == 0 else None


SAME_ON_BOTH = {
    "tags in order": lambda x: transfers(x, [3, 5], [3, 5]),
    "taking turns": lambda x: exchange(x, sends_first=dist.get_rank() == 0),
    "columns to scatter": lambda x: dist.reduce_scatter(x.new_empty(4, 2), list(x.chunk(2, 1))),
    "columns to gather into": lambda x: dist.all_gather(list(x.new_empty(4, 8).chunk(2, 1)), x),
    "channels last": lambda x: dist.all_reduce(x.view(1, 4, 2, 2).contiguous(memory_format=torch.channels_last)),
    "own part": lambda x: dist.reduce_scatter_tensor(x.chunk(2)[dist.get_rank()], x),
}

REJECTED_BY_NCCL = {
    "all_reduce": lambda x: dist.all_reduce(x.T),
    "broadcast": lambda x: dist.broadcast(x.T, 0),
    "all_gather": lambda x: dist.all_gather(blanks(x, 2), x.T),
    "all_gather_into_tensor": lambda x: dist.all_gather_into_tensor(x.new_empty(8, 4), x.T),
    "both send first": lambda x: exchange(x, sends_first=True),
}

READ_DIFFERENTLY = {
    "tags out of order": lambda x: transfers(x, [0, 1], [1, 0]),
    "tags that differ": lambda x: transfers(x, [0], [1]),
    "reduce_scatter from": lambda x: dist.reduce_scatter(x.new_empty(2, 4), list(x.T.chunk(2))),
    "reduce_scatter into": lambda x: dist.reduce_scatter(x.new_empty(4, 2).T, list(x.chunk(2))),
    "reduce_scatter_tensor into": lambda x: dist.reduce_scatter_tensor(x.new_empty(4, 2).T, x),
    "gather from": lambda x: dist.gather(x.T, on_the_root(blanks(x, 2))),
    "gather into": lambda x: dist.gather(x, on_the_root(blanks(x.T, 2))),
    "scatter from": lambda x: dist.scatter(x, on_the_root(blanks(x.T, 2))),
    "another rank's part": lambda x: dist.reduce_scatter_tensor(x[:2], x),
    "functional in place": lambda x: torch.ops._c10d_functional.all_reduce_(x[:, :2], "sum", "0"),
}


@pytest.mark.parametrize("name", SAME_ON_BOTH)
def test_what_both_backends_run_needs_no_assumption(name):
    assert needs(SAME_ON_BOTH[name]) == ""


@pytest.mark.parametrize("name", REJECTED_BY_NCCL)
def test_what_nccl_rejects_is_listed(name):
    assert "the backend is not NCCL" in needs(REJECTED_BY_NCCL[name])


@pytest.mark.parametrize("name", REJECTED_BY_GLOO)
def test_what_gloo_rejects_is_listed(name):
    assert "the backend is not gloo" in needs(REJECTED_BY_GLOO[name])


@pytest.mark.parametrize("name", REJECTED_BY_BOTH)
def test_what_both_reject_is_a_fault(name):
    report = beside_the_identity(REJECTED_BY_BOTH[name])
    assert report.verdict == "different" and "no backend runs" in str(report)


@pytest.mark.parametrize("name", READ_DIFFERENTLY)
def test_what_they_read_differently_is_not_proved(name):
    assert beside_the_identity(READ_DIFFERENTLY[name]).verdict == "unknown"


@pytest.mark.parametrize(
    ("communicate", "words"),
    [
        (lambda x: dist.all_gather(blanks(x, 3), x), "list of 3"),
        (lambda x: dist.gather(x, on_the_root(blanks(x.flatten(), 2))), "the root's list"),
        (lambda x: dist.all_to_all_single(x.new_empty(1, 16), x.view(1, 16)), "does not divide"),
    ],
)
def test_lists_and_shapes_that_no_backend_takes(communicate, words):
    with pytest.raises(structeq.StructeqError, match=words):
        beside_the_identity(communicate)
