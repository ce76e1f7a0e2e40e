"""The step as torchtitan lays it out: pipeline stages of tensor-parallel layers, each under fully_shard."""

import ref
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from structeq import HeldByStage

MESH = {"pp": 2, "dp": 2, "tp": 2}
PLACEMENTS = {name: [Replicate(), Shard(0), Replicate()] for name in ("tokens", "targets")}
PLACEMENTS["output"] = [HeldByStage(), Partial("avg"), Replicate()]
PLAN = {f"self_attn.{name}_proj": ColwiseParallel for name in "qkv"} | {"self_attn.o_proj": RowwiseParallel}
PLAN |= {"mlp.gate_proj": ColwiseParallel, "mlp.up_proj": ColwiseParallel, "mlp.down_proj": RowwiseParallel}


class ModelNew(nn.Module):
    def __init__(self):
        super().__init__()
        self.mesh = mesh = init_device_mesh("cpu", tuple(MESH.values()), mesh_dim_names=tuple(MESH))
        self.stage, self.stages = mesh["pp"].get_local_rank(), MESH["pp"]
        whole = ref.llama()
        self.model, self.lm_head = whole.model, whole.lm_head
        own = range(ref.LAYERS)[self.stage * ref.LAYERS // self.stages : (self.stage + 1) * ref.LAYERS // self.stages]
        self.model.layers = nn.ModuleDict({str(number): self.model.layers[number] for number in own})
        if self.stage > 0:
            self.model.embed_tokens = None
        if self.stage < self.stages - 1:
            self.model.norm = self.lm_head = None
        for layer in self.model.layers.values():
            parallelize_module(layer, mesh["tp"], {name: style() for name, style in PLAN.items()})
            fully_shard(layer, mesh=mesh["dp"])
        self.part = [fully_shard(Part(self.model, self.lm_head), mesh=mesh["dp"])]

    @torch.enable_grad()
    def forward_backward(self, tokens, targets):
        stage = PipelineStage(self.part[0], self.stage, self.stages, tokens.device, group=self.mesh.get_group("pp"))
        schedule, losses = Schedule1F1B(stage, self.stages, loss_fn=ref.scaled_loss), []
        schedule.step(*[tokens] * stage.is_first, target=targets if stage.is_last else None, losses=losses)
        for parameter in self.parameters():
            parameter.grad /= ref.LOSS_SCALE
        self.clip()
        torch.optim.AdamW(self.parameters(), **ref.ADAMW).step()
        self.zero_grad()
        return torch.stack(losses).mean().detach() / ref.LOSS_SCALE if stage.is_last else None, {}

    @torch.no_grad()
    def clip(self):
        squares = sum(parameter.grad.square().sum().full_tensor() for parameter in self.parameters())
        dist.all_reduce(squares, group=self.mesh.get_group("pp"))
        factor = (ref.MAX_NORM / (squares.sqrt() + 1e-6)).clamp(max=1.0)
        for parameter in self.parameters():
            parameter.grad.to_local().mul_(factor)


class Part(nn.Module):
    def __init__(self, model, head):
        super().__init__()
        self.model, self.head = model, head

    def forward(self, x):
        x = x if self.model.embed_tokens is None else self.model.embed_tokens(x)
        angles = self.model.rotary_emb(x, torch.arange(ref.SEQ)[None])
        for layer in self.model.layers.values():
            x = layer(x, position_embeddings=angles)
        return x if self.head is None else self.head(self.model.norm(x))
