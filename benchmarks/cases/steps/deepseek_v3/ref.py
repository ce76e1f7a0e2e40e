"""DeepSeek-V3: latent attention, and routed experts in their dense form, in which every expert sees every token."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

LAYERS, DENSE_LAYERS, DIM, HEADS, VOCAB, BATCH, SEQ = 2, 1, 16, 2, 23, 2, 5
Q_RANK, KV_RANK, PLAIN, ROTARY, VALUE = 12, 8, 6, 4, 6
HIDDEN, EXPERT_HIDDEN, EXPERTS, GROUPS, TOP_GROUPS, TOP_K = 20, 12, 8, 4, 2, 3


class Angles(NamedTuple):
    cos: torch.Tensor
    sin: torch.Tensor

    def rotate(self, x):
        a, b = x.chunk(2, -1)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], -1)


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = nn.Sequential(linear(DIM, Q_RANK), nn.RMSNorm(Q_RANK), linear(Q_RANK, HEADS * (PLAIN + ROTARY)))
        self.latent = linear(DIM, KV_RANK + ROTARY)
        self.kv = nn.Sequential(nn.RMSNorm(KV_RANK), linear(KV_RANK, HEADS * (PLAIN + VALUE)))
        self.out = linear(HEADS * VALUE, DIM)

    def forward(self, x, angles):
        q, q_rotary = self.q(x).unflatten(-1, (HEADS, -1)).transpose(1, 2).split([PLAIN, ROTARY], -1)
        latent, k_rotary = self.latent(x).split([KV_RANK, ROTARY], -1)
        k, v = self.kv(latent).unflatten(-1, (HEADS, -1)).transpose(1, 2).split([PLAIN, VALUE], -1)
        scores = q @ k.mT + angles.rotate(q_rotary) @ angles.rotate(k_rotary)[:, None].mT
        future = torch.ones(SEQ, SEQ, dtype=torch.bool).triu(1)
        weights = (scores * (PLAIN + ROTARY) ** -0.5).masked_fill(future, -torch.inf).softmax(-1)
        return self.out((weights @ v).transpose(1, 2).flatten(2))


class Mlp(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.gate, self.up, self.down = linear(DIM, hidden), linear(DIM, hidden), linear(hidden, DIM)

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router, self.shared = linear(DIM, EXPERTS), Mlp(EXPERT_HIDDEN)
        self.gate, self.up = (nn.Parameter(torch.randn(EXPERTS, DIM, EXPERT_HIDDEN) / DIM) for _ in range(2))
        self.down = nn.Parameter(torch.randn(EXPERTS, EXPERT_HIDDEN, DIM) / DIM)
        self.register_buffer("balance", torch.zeros(EXPERTS))

    def route(self, tokens):
        """The best experts of the best groups. The balancing bias counts for the choice alone."""
        scores = self.router(tokens).sigmoid()
        by_group = (scores.detach() + self.balance).unflatten(-1, (GROUPS, -1))
        best_groups = by_group.topk(2).values.sum(-1).topk(TOP_GROUPS).indices
        is_open = (best_groups[..., None] == torch.arange(GROUPS)).any(1)
        chosen = (by_group * is_open[..., None]).flatten(1).topk(TOP_K).indices
        weights = scores.gather(1, chosen)
        return chosen, 2.5 * weights / weights.sum(-1, keepdim=True)

    def forward(self, x):
        tokens = x.flatten(0, 1)
        chosen, weights = self.route(tokens)
        shares = ((chosen == torch.arange(EXPERTS)[:, None, None]) * weights).sum(-1, keepdim=True)
        outputs = (F.silu(tokens @ self.gate) * (tokens @ self.up)) @ self.down
        return (outputs * shares).sum(0).view_as(x) + self.shared(x)


class Layer(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.before_attention, self.attention = nn.RMSNorm(DIM), Attention()
        self.before_mlp, self.mlp = nn.RMSNorm(DIM), mlp

    def forward(self, x, angles):
        x = x + self.attention(self.before_attention(x), angles)
        return x + self.mlp(self.before_mlp(x))


class Model(nn.Module):
    def __init__(self, experts=Experts):
        super().__init__()
        self.embed, self.norm, self.head = nn.Embedding(VOCAB, DIM), nn.RMSNorm(DIM), linear(DIM, VOCAB)
        self.layers = nn.ModuleList(Layer(Mlp(HIDDEN) if n < DENSE_LAYERS else experts()) for n in range(LAYERS))

    def forward(self, tokens, targets):
        turns = torch.arange(SEQ)[:, None] * 10_000 ** -(torch.arange(0, ROTARY, 2) / ROTARY)
        x, angles = self.embed(tokens), Angles(turns.cos(), turns.sin())
        for layer in self.layers:
            x = layer(x, angles)
        return F.cross_entropy(self.head(self.norm(x)).flatten(0, 1), targets.flatten())


def get_init_inputs():
    return []


def get_inputs():
    return [torch.randint(VOCAB, (BATCH, SEQ)) for _ in range(2)]
