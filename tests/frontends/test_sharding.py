"""Sharded programs: collectives against real processes, and the faults that only they can have."""

import functools
import inspect
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import structeq
from structeq.frontends.distributed.running_ranks import RunnableProgram
from structeq.ir.evaluate import evaluate
from structeq.options import Options
from structeq.pipeline.capturing import capture_pair
from structeq.programs.eager import Runner
from structeq.programs.loading import ObjectPair
from structeq.programs.loading.sharded import checked_mesh
from structeq.programs.program import Hooks
from tests import collectives

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # the old names of collectives


def test_collectives_mean_what_they_do_in_gloo(tmp_path):
    subprocess.run([sys.executable, collectives.__file__, tmp_path], check=True, timeout=120)
    real = [torch.load(tmp_path / f"{rank}.pt") for rank in range(collectives.RANKS)]
    assert all(real[0]["raises"].values()), real[0]["raises"]
    mesh = checked_mesh({"ranks": collectives.RANKS}, {"x": [Shard(0)], "output": [Shard(0)]})
    for function in collectives.USES:
        pair = ObjectPair(lambda x: x, function, [collectives.WHOLE], Hooks(), None, mesh)
        capture = capture_pair(pair, Options())
        graph = capture.traces[1].graph
        (captured,) = evaluate([graph.results["output"]], dict.fromkeys(graph.variables, collectives.WHOLE), 0)
        expected = torch.cat([results[function.__name__] for results in real])
        torch.testing.assert_close(captured, expected, msg=lambda text, f=function: f"{f.__name__}: {text}")
        runner = Runner(RunnableProgram.of(capture.programs[1]), capture.signature, in_float64=False)
        in_threads = runner.run([lambda variable: collectives.WHOLE], seed=0).results["output"]
        torch.testing.assert_close(in_threads, expected, msg=lambda text, f=function: f"{f.__name__}: {text}")


def against_a_sum(production, rows=4, mesh=None, **placements):
    mesh = mesh or {"dp": 2}
    placements = {"x": [Shard(0)] + [Replicate()] * (len(mesh) - 1)} | placements
    return structeq.compare(lambda x: x.sum(0), production, [torch.randn(rows, 3)], mesh=mesh, placements=placements)


def summing(x):
    total = x.sum(0)
    dist.all_reduce(total)
    return total


def problem_in(report):
    assert report.verdict == "different", report
    return report.to_dict()["divergences"][0]["problem"]


@pytest.mark.parametrize("rows", [8, 7, 5, 2])
def test_shards_may_be_uneven_or_empty(rows):
    assert against_a_sum(summing, rows, {"dp": 4}).verdict == "equivalent"


def test_a_missing_reduction_is_named():
    assert "still partial over dp" in problem_in(against_a_sum(lambda x: x.sum(0)))
    assert against_a_sum(lambda x: x.sum(0), output=[Partial()]).verdict == "equivalent"


def test_the_wrong_group_is_named():
    def production(x):
        total = x.sum(0)
        dist.all_reduce(total, group=init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp")).get_group("tp"))
        return total

    assert "reduced over tp, should be dp" in problem_in(against_a_sum(production, mesh={"dp": 2, "tp": 2}))


def test_every_replica_is_checked():
    report = against_a_sum(lambda x: summing(x) * (1 + (dist.get_rank() == 3)), mesh={"dp": 4})
    assert report.verdict == "different" and "rank 3" in str(report)


def test_a_partial_input_is_a_variable_on_each_rank():
    def verdict(production):
        return against_a_sum(production, x=[Partial()]).verdict

    assert verdict(summing) == "equivalent"
    assert verdict(lambda x: 2 * x.sum(0)) == "different"


def test_collectives_that_do_not_pair_up():
    def production(x):
        total = x.sum(0)
        dist.all_reduce(total, dist.ReduceOp.MAX if dist.get_rank() else dist.ReduceOp.SUM)
        return total

    assert "rank 1 calls all_reduce (max)" in problem_in(against_a_sum(production))
    assert "no counterpart on rank 0" in problem_in(against_a_sum(lambda x: summing(x) if dist.get_rank() else x[0]))


def test_a_dtensor_output_says_how_it_is_placed():
    def production(x):
        return DTensor.from_local(x, init_device_mesh("cpu", (2,)), [Shard(0)]).sum(0)

    report = against_a_sum(production)
    assert report.verdict == "equivalent" and report.to_dict()["replay"]["ways"]


def test_a_misspelt_key_is_an_error():
    with pytest.raises(structeq.StructeqError, match="outptu"):
        against_a_sum(summing, outptu=[Partial()])


def test_a_collective_without_a_mesh_is_no_proof():
    with pytest.raises(structeq.StructeqError, match="process group"):
        structeq.compare(lambda x: x.sum(0), summing, [torch.randn(4, 3)])


def test_no_process_group_is_left_behind():
    against_a_sum(summing)
    assert not dist.is_initialized() and "RANK" not in os.environ


def test_twin_groups_are_separate_channels():
    def production(x, same):
        total, groups = x.sum(0), [dist.new_group([0, 1]), dist.new_group([0, 1])]
        dist.all_reduce(total, group=groups[1 if same else dist.get_rank()])
        return total

    assert against_a_sum(lambda x: production(x, same=True)).verdict == "equivalent"
    assert "no counterpart" in problem_in(against_a_sum(lambda x: production(x, same=False)))


def test_a_group_that_only_its_members_make_is_not_proved():
    def production(x):
        dist.new_group([dist.get_rank()])
        return summing(x)

    report = against_a_sum(production)
    assert report.verdict == "unknown" and "new_group" in str(report)


def polling(work):
    while not work.is_completed():
        pass


@pytest.mark.parametrize(
    ("finish", "verdict"),
    [
        (lambda w: w.is_completed(), "different"),
        (polling, "equivalent"),
        (lambda w: w.get_future().wait(), "equivalent"),
    ],
)
def test_ways_to_wait(finish, verdict):
    def production(x):
        total = x.sum(0)
        finish(dist.all_reduce(total, async_op=True))
        return total * 1

    assert against_a_sum(production).verdict == verdict


def test_an_all_to_all_in_place_is_a_fault():
    assert "buffer that it sends" in problem_in(against_a_sum(lambda x: (dist.all_to_all_single(x, x), summing(x))[1]))


def test_python_state_that_ranks_would_share_is_not_proved():
    rank = functools.cache(lambda: dist.get_rank())
    report = against_a_sum(lambda x: summing(x) * (1 + rank()))
    assert report.verdict == "unknown" and "an earlier rank changed" in str(report)


def test_python_state_that_ranks_would_share_refutes_nothing_that_cannot_be_captured():
    rank = functools.cache(lambda: dist.get_rank())
    report = against_a_sum(lambda x: summing(x) * (1 + rank() - dist.get_rank()) + 0 * x.unique().sum())
    assert report.verdict == "unknown" and "an earlier rank changed" in str(report)


@pytest.mark.parametrize(("placement", "verdict"), [(Partial(), "equivalent"), (Replicate(), "different")])
def test_each_rank_has_its_own_copy_of_a_module(placement, verdict):
    layer = torch.nn.Linear(3, 3, bias=False)
    placements = {"input": [Shard(0)], "output": [Shard(0)], "weight.grad": [placement]}
    assert structeq.compare(layer, layer, [torch.randn(4, 3)], mesh={"dp": 2}, placements=placements).verdict == verdict


def test_a_backward_that_assumes_contiguous_gradients_is_found():
    class Doubled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, g: g.as_strided(g.shape, (g.shape[1], 1)) * 2)

    layout = {"mesh": {"dp": 2}, "placements": {"x": [Shard(0)], "output": [Shard(0)]}}
    report = structeq.compare(
        lambda x: x * 2, lambda x: Doubled.apply(x), [torch.randn(4, 4).requires_grad_()], **layout
    )
    assert report.verdict == "different" and "transposed" in str(report)


def test_an_average_of_integers_rounds_down():
    def production(counts):
        dist.all_reduce(total := counts.sum(0), dist.ReduceOp.AVG)
        return total

    options = {"mesh": {"dp": 2}, "placements": {"counts": [Shard(0)]}, "ranges": {"counts": (0, 100)}}
    inputs = [torch.ones(4, 3, dtype=torch.long)]
    assert structeq.compare(lambda counts: counts.sum(0) // 2, production, inputs, **options).verdict == "equivalent"
    assert structeq.compare(lambda counts: counts.sum(0), production, inputs, **options).verdict == "different"


@pytest.mark.skipif("sort_ranks" not in inspect.signature(dist.new_group).parameters, reason="groups are sorted")
@pytest.mark.parametrize(("ranks", "verdict"), [([0, 1], "equivalent"), ([1, 0], "different")])
def test_a_gather_follows_the_order_of_its_group(ranks, verdict):
    def production(x):
        pieces = [torch.empty_like(x), torch.empty_like(x)]
        dist.all_gather(pieces, x, group=dist.new_group(ranks, sort_ranks=False))
        return torch.cat(pieces)

    options = {"mesh": {"dp": 2}, "placements": {"x": [Shard(0)]}}
    assert structeq.compare(lambda x: x + 0, production, [torch.randn(4, 3)], **options).verdict == verdict


def test_a_dtensor_that_claims_another_shape():
    def production(x):
        return DTensor.from_local(x * 2, init_device_mesh("cpu", (2,)), [Shard(0)])

    report = structeq.compare(
        lambda x: x * 2, production, [torch.randn(5, 3)], mesh={"dp": 2}, placements={"x": [Shard(0)]}
    )
    assert "claims shape" in problem_in(report)


def test_one_of_uneven_shards_may_have_no_gradient():
    def production(x):
        return x * 2 if dist.get_rank() == 0 else x.detach() * 2 + 0 * torch.zeros((), requires_grad=True)

    def reference(x):
        return torch.cat([x[:3], x[3:].detach()]) * 2

    options = {"mesh": {"dp": 2}, "placements": {"x": [Shard(0)], "output": [Shard(0)]}}
    report = structeq.compare(reference, production, [torch.randn(5, 3, requires_grad=True)], **options)
    assert report.verdict == "equivalent", report


@pytest.mark.parametrize(("backend", "verdict"), [("inductor", "equivalent"), (lambda graph, inputs: graph, "unknown")])
def test_compiled_code_on_a_mesh_is_checked_as_it_is_written(backend, verdict):
    report = against_a_sum(torch.compile(summing, backend=backend))
    assert report.verdict == verdict and "ran eagerly" in str(report)


def test_a_parameter_that_the_constructor_receives_is_refused_by_name(write):
    reference = """
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.arange(4.0))

        def forward(self, x):
            return x * self.weight

    get_inputs = lambda: [torch.randn(4)]
    """
    production = """
    MESH = {"dp": 2}

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            total = torch.arange(4.0)
            torch.distributed.all_reduce(total)
            self.total = torch.nn.Parameter(total)

        def forward(self, x):
            return x * self.total
    """
    with pytest.raises(structeq.StructeqError, match="weight") as raised:
        structeq.compare_files(write("ref.py", reference), write("prod.py", production))
    assert "bug in structeq" not in raised.value.cause
