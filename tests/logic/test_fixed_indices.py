"""Fixed indices that are read as views give what torch computes, and meet the views that they spell."""

from unittest import mock

import pytest
import torch

import structeq
from structeq.normalise import Constants, normalise
from structeq.normalise.fixed_indices import count_fixed_indices
from structeq.normalise.nest import nests_under
from structeq.pipeline import proving
from tests.logic.long_axes import check_triple, is_proved
from tests.oracles import run_blocks, run_normal_form, traced, unchecked

N = 104

INDICES = {
    "rolled": lambda i: (i - 5) % N,
    "negative": lambda i: i - 5,
    "transposed": lambda i: i % 8 * 13 + i // 8,
    "swapped in pairs": lambda i: i ^ 1,
    "reflected": lambda i: (i - 3).abs(),
    "clamped": lambda i: (i + 2).clamp(max=N - 1),
    "repeated": lambda i: i // 4,
    "tiled": lambda i: i % 13,
    "overlapping": lambda i: i // 8 + i % 8,
}
USES = {
    "index": lambda x, y, index: x[:, index.view(4, -1)],
    "index_select": lambda x, y, index: x.index_select(-2, index % N),
    "index_add": lambda x, y, index: x.index_add(1, index % N, y, alpha=3),
    "accumulate": lambda x, y, index: x.transpose(0, 1).index_put([index], y[0, :, None], accumulate=True),
    "overwrite": lambda x, y, index: x.index_copy(1, index % N, y),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("name", INDICES)
def test_views_compute_what_the_index_does(name, use):
    def program(x, y):
        return USES[use](x, y, INDICES[name](torch.arange(N)))

    inputs = [torch.randn(2, N, 3, dtype=torch.float64) for _ in range(2)]
    trace = traced(program, inputs)
    normal = normalise(trace.graph, Constants(), "by views")
    is_masked = any(node.op in ("eq", "call") for node in nests_under([normal.results["output"].node]))
    repeats = len(INDICES[name](torch.arange(N)).unique()) < N
    adds = use in ("index_add", "accumulate")
    assert is_masked == ((use == "overwrite" and repeats) or (adds and name == "overlapping"))
    for run in () if is_masked else (run_normal_form, run_blocks):
        (result,) = run(normal, ["output"], dict(zip(trace.inputs, inputs))).values()
        torch.testing.assert_close(result.flatten(), program(*inputs).flatten())


def test_an_index_from_data_or_out_of_range_is_no_view():
    def count(program):
        return count_fixed_indices(traced(program, [torch.randn(N), torch.randint(N, [N])]).graph)

    assert count(lambda x, labels: x[(torch.arange(N) - 5) % N]) == 1
    assert count(lambda x, labels: x[(labels - 5) % N]) == 0
    assert count(lambda x, labels: x.index_select(0, torch.arange(N) % 9 - 1)) == 0


def test_a_fixed_tensor_that_cannot_be_computed_is_named():
    def program(start):
        return lambda x: x[torch.arange(N).flip(0).index_select(0, torch.arange(N) + start)]

    report = unchecked(program(0), program(1), [torch.randn(N)])
    assert report.verdict == "unknown" and "this index may be out of range" in str(report)


def test_a_table_is_read_as_positions_only_if_it_is_them():
    def masked(positions):
        return lambda x: x * (positions[:, None] >= positions)

    swapped = torch.arange(N)
    swapped[[70, 71]] = swapped[[71, 70]]
    check_triple(lambda x: x.tril(), masked(torch.arange(N)), masked(swapped), [torch.randn(N, N)])


def test_a_pair_that_a_sample_refutes_is_tried_in_one_spelling_only():
    pair = lambda x: x.roll(5).tanh(), lambda x: x[(torch.arange(N) - 4) % N].tanh()
    with mock.patch.object(proving, "prove", wraps=proving.prove) as prove:
        assert structeq.compare(*pair, [torch.randn(N)]).verdict == "different"
        assert prove.call_count == 1
        assert not is_proved(*pair, [torch.randn(N)])
        assert prove.call_count > 2


def test_layers_that_permute_by_index_are_proved_against_those_that_transpose():
    def stacked(move):
        def program(x):
            for _ in range(3):
                x = (x + move(x)).softmax(1)
            return x

        return program

    def by_index(rows):
        return stacked(lambda x: x[:, torch.arange(N) % rows * (N // rows) + torch.arange(N) // rows])

    by_transpose = stacked(lambda x: x.view(3, 8, -1).mT.flatten(1))
    check_triple(by_transpose, by_index(8), by_index(13), [torch.randn(3, N)])
    assert is_proved(by_transpose, by_index(8), [torch.randn(3, N, requires_grad=True)])
