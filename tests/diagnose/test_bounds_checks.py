"""The search tries integers out of range, and some of PyTorch's kernels do not check theirs."""

import pytest
import torch
import torch.nn.functional as F

import structeq
from structeq.ir.precision import Float64


def ctc(scores, targets, reduction="sum"):
    return F.ctc_loss(scores.log_softmax(-1), targets, [6, 6], [3, 2], reduction=reduction)


def segment_sums(x, offsets):
    return torch.segment_reduce(x, "sum", offsets=offsets)


@pytest.mark.parametrize(
    ("program", "shape", "indices"),
    [
        (ctc, (6, 2, 5), [[1, 2, 5], [1, 2, 3]]),
        (ctc, (6, 2, 5), [1, 2, 3, 4, -1]),
        (segment_sums, (6,), [-1, 2, 6]),
        (segment_sums, (6,), [0, 2, 7]),
        (lambda x, lengths: torch.segment_reduce(x, "sum", lengths=lengths, unsafe=True), (6,), [4, 3]),
    ],
)
def test_an_index_out_of_range_raises(program, shape, indices):
    with Float64(), pytest.raises(IndexError, match="out of range"):
        program(torch.randn(shape), torch.tensor(indices))


def test_padding_after_a_target_may_hold_anything():
    scores, targets = torch.randn(6, 2, 5, dtype=torch.float64), torch.tensor([[1, 2, 3], [1, 2, -100]])
    with Float64():
        guarded = ctc(scores, targets)
    assert guarded == ctc(scores, targets)


def test_a_search_over_ctc_loss_ends():
    inputs = [torch.randn(6, 2, 5, requires_grad=True), torch.tensor([[1, 2, 3], [4, 2, 1]])]
    assert structeq.compare(ctc, lambda *inputs: ctc(*inputs, "none").sum(), inputs).verdict != "different"
    assert structeq.compare(ctc, lambda *inputs: ctc(*inputs, "mean"), inputs).verdict == "different"
