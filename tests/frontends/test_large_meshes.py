"""On a large mesh, one trace stands for the ranks that never ask for their place."""

import os

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard

import structeq
from structeq.ir.evaluate import evaluate
from structeq.options import Options
from structeq.pipeline import large_meshes
from structeq.pipeline.capturing import capture_pair
from structeq.programs.loading import ObjectPair
from structeq.programs.loading.sharded import checked_mesh
from structeq.programs.program import Hooks

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")  # the old names of collectives

AXES = {"dp": 2, "cp": 3, "tp": 3}
GROUPS = [("tp",), ("cp",), ("dp", "cp", "tp")]


def every_collective(axes):
    def production(x):
        mesh = init_device_mesh("cpu", tuple(AXES.values()), mesh_dim_names=tuple(AXES))
        group = mesh.get_group(axes[0]) if len(axes) == 1 else dist.group.WORLD
        exchanged, parts = torch.empty_like(x), [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
        dist.all_to_all_single(exchanged, x, group=group)
        dist.all_gather(parts, x, group=group)
        reductions = [functional.all_reduce(x, op, group) for op in ("sum", "avg", "max", "min", "product")]
        return torch.cat([exchanged, parts[1], functional.reduce_scatter_tensor(x, "sum", 0, group), *reductions])

    return production


@pytest.mark.parametrize("axes", GROUPS)
def test_one_trace_gives_what_tracing_every_rank_does(monkeypatch, axes):
    whole = torch.randn(18 * 18, dtype=torch.float64)
    mesh = checked_mesh(AXES, {"x": [Shard(0)] * 3, "output": [Shard(0)] * 3})
    results, ranks = [], []
    for most in (16, 18):
        monkeypatch.setattr(large_meshes, "MAX_REPLAYED_RANKS", most)
        pair = ObjectPair(torch.clone, every_collective(axes), [whole], Hooks(), None, mesh)
        graph = capture_pair(pair, Options()).traces[1].graph
        results += evaluate([graph.results["output"]], dict.fromkeys(graph.variables, whole), 0)
        ranks.append({node.site.rank for node in graph.nodes} - {None})
    torch.testing.assert_close(*results)
    assert list(map(len, ranks)) == [2, 18]


def against_a_sum(production, ranks=24, rows=None, **placements):
    inputs, placements = [torch.randn(rows or 2 * ranks, 3)], {"x": [Shard(0)]} | placements
    return structeq.compare(lambda x: x.sum(0), production, inputs, mesh={"dp": ranks}, placements=placements)


def summing(x):
    return functional.all_reduce(x.sum(0), "sum", dist.group.WORLD)


def test_a_mesh_of_16384_ranks_is_proved_and_a_larger_one_is_an_error():
    assert against_a_sum(summing, 16_384).verdict == "equivalent"
    with pytest.raises(structeq.StructeqError, match="16,384"):
        against_a_sum(summing, 16_385)


@pytest.mark.parametrize(
    "place",
    [
        dist.get_rank,
        lambda: dist.group.WORLD.rank(),
        lambda: int(os.environ["RANK"]),
        lambda: init_device_mesh("cpu", (24,)).get_local_rank(),
        lambda: init_device_mesh("cpu", (24,)).get_coordinate()[0],
    ],
)
def test_a_fault_on_one_rank_in_the_middle_is_found(place):
    assert against_a_sum(lambda x: summing(2 * x if place() == 11 else x)).verdict == "different"


def test_a_missing_reduction_is_refuted():
    assert against_a_sum(lambda x: x.sum(0)).verdict == "different"
    assert against_a_sum(lambda x: x.sum(0), output=[Partial()]).verdict == "equivalent"


def test_a_replica_that_is_right_on_the_first_rank_alone_is_refuted():
    layout = {"mesh": {"dp": 24}, "placements": {"x": [Shard(0)], "output": [Replicate()]}}
    assert structeq.compare(lambda x: x[:2] * 2, lambda x: x * 2, [torch.randn(48)], **layout).verdict == "different"


def test_uneven_shards_set_the_ranks_apart():
    assert against_a_sum(summing, rows=47).verdict == "equivalent"


def test_too_many_ranks_that_differ_are_an_error():
    with pytest.raises(structeq.StructeqError, match="the ranks along dp differ"):
        against_a_sum(lambda x: summing(x + 0 * dist.get_rank()), 2048)


def test_a_sharded_parameter_is_no_hidden_state():
    programs = [torch.nn.Linear(4, rows, bias=False) for rows in (6, 3)]
    placements = {"weight": [Shard(0)], "output": [Shard(1)]}
    pair = ObjectPair(*programs, [torch.randn(3, 4)], Hooks(), None, checked_mesh({"tp": 2}, placements))
    assert not any(trace.changes_state for trace in capture_pair(pair, Options()).traces)
