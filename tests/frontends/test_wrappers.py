"""torch's own wrappers for distributed training, as part of production."""

import subprocess
import sys
import textwrap

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard

import structeq

REFERENCE = """
import torch
from torch import nn

def block():
    return nn.Sequential(nn.LayerNorm(6), nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 6))

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(block(), block(), block(), nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 6)))

    def forward(self, x, target):
        return (self.net(x) - target).square().mean()

def get_inputs():
    return [torch.randn(16, 6), torch.randn(16, 6)]
"""

PRODUCTION = """
import ref, torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP
from structeq import HeldByStage

MESH = {mesh}
rows = [Replicate() if axis in ("tp", "pp") else Shard(0) for axis in MESH]
losses = [dict(tp=Replicate(), pp=HeldByStage()).get(axis, Partial("avg")) for axis in MESH]
PLACEMENTS = dict(x=rows, target=rows, output=losses)

class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net = ref.Model().net
        mesh = init_device_mesh("cpu", tuple(MESH.values()), mesh_dim_names=tuple(MESH))
{wrap}

    @torch.enable_grad()
    def forward_backward(self, x, target):
        self.zero_grad()
        net = self.net
{step}
        return loss if loss is None else loss.detach(), dict((name, own.grad) for name, own in self.named_parameters())
"""

PLAIN = "(loss := F.mse_loss(net(x), target)).backward()"
IN_HALVES = """
loss = 0
for last, (rows, wanted) in enumerate(zip(x.chunk(2), target.chunk(2))):
    {}
        (part := F.mse_loss(net(rows), wanted) / 2).backward()
    loss = loss + part.detach()
"""


def sharded(options="", mesh="mesh"):
    return f"for part in (*net, net):\n    fully_shard(part, mesh={mesh}, {options})"


def staged(schedule, stages=1):
    wrap = f"""
rank, count = mesh.get_local_rank("pp"), {2 * stages}
self.own = {{n: net[n * 4 // count : (n + 1) * 4 // count] for n in range(rank, count, 2)}}
self.net = nn.ModuleDict({{name: part for own in self.own.values() for name, part in own.named_children()}})
"""
    step = f"""
stages = [pipelining.PipelineStage(own, n, {2 * stages}, x.device) for n, own in self.own.items()]
schedule, parts = pipelining.{schedule}(stages{"" if stages > 1 else "[0]"}, 4, loss_fn=F.mse_loss), []
schedule.step(x) if dist.get_rank() == 0 else schedule.step(target=target, losses=parts)
loss = torch.stack(parts).mean() if parts else None
"""
    return {"pp": 2}, wrap, step


DP = {"dp": 2}
TENSOR_PARALLEL = """
for part in net[:3]:
    parallelize_module(part, mesh["tp"], {"1": ColwiseParallel(), "3": RowwiseParallel()})
"""
WITHOUT_SYNC = IN_HALVES.format("net.set_requires_gradient_sync(bool(last))\n    if True:")
NO_SYNC = IN_HALVES.format("with torch.enable_grad() if last else net.no_sync():")
CHECKPOINTED = "for n in range(3):\n    net[n] = checkpoint_wrapper(net[n])\n"
HOOKED = "self.net = DDP(net)\nself.net.register_comm_hook(None, default_hooks.{})"

CORRECT = {
    "uneven shards": ({"dp": 4}, sharded(), PLAIN),
    "no resharding": (DP, sharded("reshard_after_forward=False"), PLAIN),
    "shards of columns": (
        DP,
        "fully_shard(net[0][3], mesh=mesh, shard_placement_fn=lambda p: Shard(p.dim() - 1))\n" + sharded(),
        PLAIN,
    ),
    "hybrid": ({"replicas": 2, "dp": 2}, sharded(), PLAIN),
    "accumulation": (DP, sharded(), WITHOUT_SYNC),
    "checkpointing": (DP, CHECKPOINTED + sharded(), PLAIN),
    "with tensor parallelism": ({"dp": 2, "tp": 2}, TENSOR_PARALLEL + sharded(mesh='mesh["dp"]'), PLAIN),
    "mixed precision": (
        DP,
        sharded("mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)"),
        PLAIN,
    ),
    "DDP": (DP, "self.net = DDP(net, device_ids=[dist.get_rank()])", PLAIN),
    "DDP without sync": (DP, "self.net = DDP(net, find_unused_parameters=True)", NO_SYNC),
    "DDP with a hook": (DP, HOOKED.format("allreduce_hook"), PLAIN),
    "GPipe": staged("ScheduleGPipe"),
    "1F1B": staged("Schedule1F1B"),
    "interleaved": staged("ScheduleInterleaved1F1B", stages=2),
}
FAULTS = {
    "a sum for an average": (
        DP,
        sharded() + "\nnet[1].set_gradient_divide_factor(1.0)\nnet[1].set_force_sum_reduction_for_comms(True)",
        PLAIN,
    ),
    "no reduction among replicas": ({"replicas": 2, "dp": 2}, sharded(mesh='mesh["dp"]'), PLAIN),
    "never in sync": (DP, sharded(), WITHOUT_SYNC.replace("bool(last)", "False")),
    "DDP is passed by": (DP, "self.net = DDP(net)", PLAIN.replace("net(x)", "net.module(x)")),
    "the last half is not in sync": (DP, "self.net = DDP(net)", NO_SYNC.replace("if last", "if not last")),
    "micro-batches are summed": (
        *staged("ScheduleGPipe")[:2],
        staged("ScheduleGPipe")[2].replace("mse_loss", "mse_loss, scale_grads=False"),
    ),
}


def written(folder, mesh, wrap, step):
    wrap, step = (textwrap.indent(text.strip(), " " * 8) for text in (wrap, step))
    (folder / "ref.py").write_text(REFERENCE)
    (folder / "prod.py").write_text(PRODUCTION.format(mesh=mesh, wrap=wrap, step=step))
    return folder / "ref.py", folder / "prod.py"


def compared(*program):
    return structeq.compare_files(*written(*program))


@pytest.mark.slow
@pytest.mark.parametrize("name", CORRECT)
def test_it_is_proved_and_the_ranks_really_do_that(tmp_path, name):
    report = compared(tmp_path, *CORRECT[name])
    assert report.verdict == "equivalent", str(report)
    assert report.to_dict()["replay"]["ways"], str(report)


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_refuted(tmp_path, name):
    report = compared(tmp_path, *FAULTS[name])
    assert report.verdict == "different", str(report)


@pytest.mark.parametrize(
    ("wait", "verdict"),
    [
        (lambda side, early: torch.cuda.current_stream().wait_stream(side), "equivalent"),
        (lambda side, early: side.record_event().wait(), "equivalent"),
        (lambda side, early: torch.cuda.synchronize(), "equivalent"),
        (lambda side, early: None, "different"),
        (lambda side, early: early.wait(), "different"),
        (lambda side, early: side.wait_stream(torch.cuda.current_stream()), "different"),
    ],
)
def test_a_collective_on_a_side_stream_must_be_waited_for(wait, verdict):
    def production(x, weight):
        y, side = x @ weight, torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        early = side.record_event()
        with torch.cuda.stream(side):
            dist.all_reduce(y)
        wait(side, early)
        return y.relu()

    layout = {"mesh": {"tp": 2}, "placements": {"x": [Shard(1)], "weight": [Shard(0)]}, "gpu": "h100"}
    inputs = [torch.randn(4, 8), torch.randn(8, 6)]
    report = structeq.compare(lambda x, weight: (x @ weight).relu(), production, inputs, **layout)
    assert report.verdict == verdict
    assert verdict == "equivalent" or "before waiting for the side stream of the all_reduce" in " ".join(
        str(report).split()
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["DDP without sync", "DDP with a hook", "with tensor parallelism", "1F1B"])
def test_real_processes_on_gloo_agree_with_what_was_proved(tmp_path, name):
    """They have torch's own reducer."""
    report = structeq.run_files(*written(tmp_path, *CORRECT[name]), within=20)
    assert report.to_dict()["passed"], str(report)
    assert "processes ran on gloo" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["the last half is not in sync", "a sum for an average"])
def test_a_repro_script_shows_the_fault_on_gloo(tmp_path, name):
    script = compared(tmp_path, *FAULTS[name]).save_repro(tmp_path / "repro.py")
    ended = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert ended.returncode == 1 and "in production" in ended.stdout, ended.stderr
